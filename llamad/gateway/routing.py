"""Which model a request names, and what a variant changes in it."""

import difflib
import itertools
import json
import re
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from llamad.control.leases import Route
from llamad.gateway.refusal import Refusal
from llamad.gateway.wire import Bytes, Request

MAX_VALUES = 2_000_000  # twice a prompt of a million token ids
MAX_PARTS = 1000
_KEY = b'"model"'
_PLAIN_VALUE = re.compile(rb'\s*:\s*"([^"\\]{1,300})"')
_FORM_VALUE = re.compile(rb'(; ?name="?model\b"?(?:\r\n[^\r]{1,300}){0,5}\r\n\r\n)[^\r]{0,300}(?=\r\n--)')
_MAX_NAME = 300
_PARSING = threading.Lock()
T = TypeVar("T")


def _is_multipart(request: Request) -> bool:
    return request.headers.get(b"content-type", b"")[:10].lower() == b"multipart/"


def from_json(text: Bytes, take: Callable[[dict[str, Any]], T]) -> T:
    """Parse a JSON body, and return what `take` picks from it.

    A parse stalls every stream and can take 25 times the text's size, so it is bounded, and one runs at a time.
    """
    if len(text) > MAX_VALUES and sum(map(text.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise Refusal(413, f"the body has more commas and brackets than the limit of {MAX_VALUES:,}")
    with _PARSING:
        try:
            found = json.loads(text)
            return take(found if isinstance(found, dict) else {})
        except (ValueError, RecursionError) as error:
            raise Refusal(400, f"the body is not JSON: {str(error)[:100]}") from None


def _model_in(text: Bytes) -> str | None:
    return from_json(text, lambda fields: name if isinstance(name := fields.get("model"), str) else None)


def model_named(request: Request) -> str | None:
    """Return the model that a request names in its body, or else in its query."""
    body, name = request.body, None
    if body and _is_multipart(request):
        name = _form_field(request)
    elif body and (at := body.find(_KEY)) >= 0:
        name = _on_top_level(body, at) or _on_top_level(body, body.rfind(_KEY)) or _model_in(body)
    return name or request.query("model")


def _on_top_level(body: Bytes, at: int) -> str | None:
    """Return the value of the "model" key at this offset, or None unless it is a key of the body itself.

    Parsing a long conversation would take longer than all the rest, so only the shorter side of the key is parsed. That
    side makes a whole object only if the key is the body's own, and not one of an object inside it.
    """
    if body[at - 1 : at] == b"\\" or not (plain := _PLAIN_VALUE.match(body, at + len(_KEY))):
        return None
    try:
        return _model_in(body[: plain.end()] + b"}" if 2 * at < len(body) else b"{" + body[at:])
    except Refusal:
        return None


def _form_field(request: Request) -> str | None:
    from python_multipart import MultipartParser
    from python_multipart.multipart import parse_options_header

    header, value, found, parts = bytearray(), bytearray(), [], itertools.count(1)

    def is_model() -> bool:
        return bool(re.search(rb'; *name=("model"|model\b)', header))

    def on_data(data: bytes, start: int, end: int) -> None:
        if is_model():
            value.extend(data[start : min(end, start + _MAX_NAME)])

    def on_end() -> None:
        if next(parts) > MAX_PARTS:
            raise Refusal(413, f"the form has more parts than the limit of {MAX_PARTS:,}")
        if is_model():
            found.append(value.decode(errors="replace"))
        header.clear()
        value.clear()

    callbacks: Any = {"on_header_value": lambda data, start, end: header.extend(data[start:end])}
    try:
        boundary = parse_options_header(request.headers[b"content-type"])[1][b"boundary"]
        MultipartParser(boundary, callbacks | {"on_part_data": on_data, "on_part_end": on_end}).write(
            bytes(request.body)
        )
    except (KeyError, ValueError) as error:
        raise Refusal(400, f"the multipart body cannot be read: {str(error)[:100]}") from None
    return found[0] if found else None


def find(name: str | None, routes: dict[str, Route]) -> Route:
    """Return the route of this name, or raise Refusal. With only one model, a request need not name it."""
    if name in routes:
        return routes[name]
    models = {route["model"] for route in routes.values()}
    if name is None and len(models) == 1:
        return routes[models.pop()]
    listed = [route["name"] for route in routes.values() if route["listed"]]
    known = f"the models are {', '.join(listed[:100])}" if listed else "there are no models yet"
    if name is None:
        raise Refusal(400, f'name a model, as "model" in the body or the query; {known}', "missing_model")
    close = difflib.get_close_matches(name[:_MAX_NAME], listed, n=1, cutoff=0.75)
    guess = f"did you mean {close[0]}? " if close else ""
    raise Refusal(404, f"there is no model {name[:_MAX_NAME]}; {guess}{known}", "model_not_found")


def rewritten(request: Request, route: Route) -> Bytes:
    """Return a request's body with the route's `drop` and `defaults` applied.

    Fields are dropped first, so one that is both dropped and given a default is forced.
    """
    if not ((route["defaults"] or route["drop"]) and request.body) or _is_multipart(request):
        return request.body

    def changed(fields: dict[str, Any]) -> Bytes:
        kept = {key: value for key, value in fields.items() if key not in route["drop"]}
        text = json.dumps(_over(route["defaults"], kept), ensure_ascii=False, separators=(",", ":"))
        return text.encode(errors="backslashreplace") if fields else request.body

    return from_json(request.body, changed)


def renamed(request: Request, route: Route, name: str) -> Bytes:
    """Return the body as `rewritten` does, but with the name that another server knows the model by."""
    if _is_multipart(request):
        return _FORM_VALUE.sub(lambda field: field[1] + name.encode(), request.body, count=1)
    if request.body and model_named(request) != name:
        route = route | {"drop": [*route["drop"], "model"], "defaults": route["defaults"] | {"model": name}}
    return rewritten(request, route)


def _over(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    merged = dict(given)
    for key, default in defaults.items():
        if isinstance(default, dict) and isinstance(given.get(key), dict):
            merged[key] = _over(default, given[key])
        elif given.get(key) is None:
            merged[key] = default
    return merged


def wants_stream(request: Request) -> bool:
    try:
        return not _is_multipart(request) and from_json(request.body, lambda fields: fields.get("stream") is True)
    except Refusal:
        return False

"""Who may call the gateway: which keys, and from which web pages."""

import base64
import contextlib
import functools
import hmac
import ipaddress
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from llamad.control.leases import Table, key_digest
from llamad.gateway.refusal import Refusal
from llamad.gateway.wire import Request

# Programs, not web pages: no site can take one of these origins.
_APP_ORIGIN = re.compile(r"(app|tauri|vscode-webview|vscode-file)://")
_ORIGIN_HOST = re.compile(r"https?://([^/]+)")
_ASK_FOR_KEY = b'WWW-Authenticate: Basic realm="llamad", charset="UTF-8"\r\n'


class Pass(NamedTuple):
    """The key that an admitted request sent, and the CORS headers for its reply."""

    key: bytes | None
    digest: str  # empty unless the key is the gateway's or a model's
    cors: bytes  # headers for the reply


def holds(digest: str, allowed: Iterable[str]) -> bool:
    """Return whether a digest is among the allowed ones, comparing them all in constant time."""
    return bool(sum(hmac.compare_digest(digest, other) for other in allowed))


def _key(request: Request) -> tuple[bytes | None, bool]:
    """Return a request's API key, and whether a browser would send it by itself.

    A key that a browser sends by itself proves nothing about the page that asked.
    """
    scheme, _, value = request.headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        return value.strip(), False
    if b"x-api-key" not in request.headers and scheme.lower() == b"basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2], True
    return request.headers.get(b"x-api-key"), False


@functools.lru_cache(maxsize=256)
def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _name(host: str) -> str:
    return re.sub(r":\d*$", "", host).strip("[]").rstrip(".").lower()


def _is_loopback(name: str) -> bool:
    return (
        name == "localhost" or name.endswith(".localhost") or bool((address := _address(name)) and address.is_loopback)
    )


def _is_ours(host: str, table: Table) -> bool:
    """Return whether a Host header names this machine or an allowed origin.

    A foreign page can point a name of its own at this machine, and is then no foreign origin to the browser.
    """
    name, own = _name(host), os.uname().nodename.lower()
    if not name or _address(name) or _is_loopback(name) or name in (own, f"{own}.local", "host.docker.internal"):
        return True
    return any(name == _name(origin.partition("://")[2]) for origin in table["allow_origins"])


def _is_welcome(origin: str, host: str, table: Table) -> bool:
    page = _ORIGIN_HOST.fullmatch(origin)
    if page and (page[1] == host or _is_loopback(_name(page[1]))):
        return True
    return bool(_APP_ORIGIN.match(origin)) or not {origin.lower(), "*"}.isdisjoint(table["allow_origins"])


def admit(request: Request, address: str, table: Table, model_keys: list[str]) -> Pass:
    """Check a request's key and origin before its body is read. Raises Refusal.

    Any model's own key passes here, and `admit_to` then checks that it is the key of the model that is asked for.
    """
    headers, (key, is_ambient) = request.headers, _key(request)
    digest = key_digest(key) if key and (table["keys"] or model_keys) else ""
    is_valid = bool(digest) and holds(digest, [*table["keys"], *model_keys])
    origin, host = headers.get(b"origin", b"").decode("latin-1"), headers.get(b"host", b"").decode("latin-1")
    # A browser asks leave before it sends a key, and that question never has one.
    is_preflight = request.method == b"OPTIONS" and bool(table["keys"] or model_keys)
    if not ((is_valid and not is_ambient) or is_preflight):
        if not (is_valid or _is_ours(host, table)):
            raise Refusal(
                403, f"{host[:100]} is not a name of this machine; send an API key, or add it to allow-origins"
            )
        is_embedded = headers.get(b"sec-fetch-site") == b"cross-site" and headers.get(b"sec-fetch-dest") != b"document"
        if not _is_welcome(origin, host, table) if origin else is_embedded:
            raise Refusal(403, f"the web page {origin[:100]} may not call; send an API key, or add it to allow-origins")
    cors = b"Access-Control-Allow-Origin: %s\r\nVary: Origin\r\n" % headers[b"origin"] if origin else b""
    found = Pass(key, digest if is_valid else "", cors)
    has_body = headers.get(b"content-length", b"0") != b"0" or b"transfer-encoding" in headers
    is_open = request.method == b"OPTIONS" or (request.method in (b"GET", b"HEAD") and request.target == b"/health")
    if not (is_valid or (is_open and not has_body)):
        _need_gateway_key(request, found, address, table)
    return found


def _need_gateway_key(request: Request, found: Pass, address: str, table: Table) -> None:
    if not (
        table["allow_anonymous"] or holds(found.digest, table["keys"]) or (not table["keys"] and _is_loopback(address))
    ):
        raise _wrong_key(request, found, "the gateway")


def admit_to(request: Request, found: Pass, address: str, table: Table, model: str, keys: list[str]) -> None:
    """Check that a request may use this model. Raises Refusal.

    For a model with no keys of its own, and for the gateway's own routes, the gateway's rule holds.
    """
    if not keys:
        _need_gateway_key(request, found, address, table)
    elif not holds(found.digest, keys):
        raise _wrong_key(request, found, f"the model {model}, which has keys of its own")


def _wrong_key(request: Request, found: Pass, what: str) -> Refusal:
    message = f"this API key is not valid for {what}" if found.key else f"send an API key for {what}"
    # The header makes a browser ask for the key, as the password.
    headers = _ASK_FOR_KEY if request.path.startswith("/upstream/") else b""
    return Refusal(401, message, "invalid_api_key", headers)

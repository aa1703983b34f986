"""Turns a request into a chain of digests: its tools and system prompt, and then message by message."""

import array
import hashlib
import itertools
import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from llamad.control.conversations import Chain, empty_chain
from llamad.gateway.refusal import Refusal
from llamad.gateway.routing import from_json
from llamad.gateway.wire import Bytes

MAX_DIGESTS = 10_000
# Besides one at the end of each message, there is a digest after so many bytes. So two system prompts that differ only
# at their ends still match. The short step is for a chat's opening, which title requests have in common, and for a
# plain prompt, which does not show where its turns end.
_SHORT_STEP, _LONG_STEP, _OPENING_BYTES = 128, 1024, 4096
_USES_A_SLOT = re.compile(
    r"(/v1)?/((chat/)?completions?|messages|responses|infill|api/chat|audio/transcriptions|systemone)/?"
)
# Clients add, move or drop these from one turn to the next, or they say nothing that the rest does not.
_UNTELLING_FIELDS = frozenset(["type", "cache_control", "reasoning_content", "reasoning", "id", "status"])
_MEDIA_FIELDS = frozenset(["data", "url", "image_url"])
# Claude Code begins each system prompt with this line and a new checksum, which llama-server takes out again.
_BILLING_LINE = re.compile(rb"\Ax-anthropic-billing-header:.{0,200}?cch=\w+;")


def uses_a_slot(method: bytes, path: str) -> bool:
    return method == b"POST" and bool(_USES_A_SLOT.fullmatch(path))


class Prompt(NamedTuple):
    chain: Chain  # it has no digests if the request is not one conversation that a slot could go on with
    takes_many: bool  # the request may use several slots, or any that the server likes


def prompt_in(body: Bytes, owner: str) -> Prompt:
    try:
        return from_json(body, lambda fields: _prompt(fields, owner))
    except (Refusal, TypeError, OverflowError):  # several prompts, or else the server will say what is wrong with it
        return Prompt(empty_chain(owner), takes_many=True)


def in_slot(body: Bytes, slot: int) -> Bytes:
    """Return a JSON body with its slot named. Of two equal keys, the last one counts."""
    return body[: body.rindex(b"}")] + b',"id_slot":%d}' % slot


def _prompt(fields: dict[str, Any], owner: str) -> Prompt:
    if fields.get("lora") or fields.get("cache_prompt") is False:
        return Prompt(empty_chain(owner), takes_many=True)
    if "messages" in fields or "input" in fields:
        pieces = _pieces_of_chat(fields)
    elif "input_prefix" in fields:  # the suffix is left out, since it is read again whenever the prefix grows
        pieces = _whole_steps(_text_of([fields.get("input_extra"), fields["input_prefix"]]))
    elif "prompt" in fields:
        pieces = _whole_steps(_prompt_bytes(fields["prompt"]))
    else:
        return Prompt(empty_chain(owner), takes_many=True)
    return Prompt(_chain(pieces, owner), takes_many=any(fields.get(name) not in (None, 1) for name in ("n", "n_cmpl")))


def _chain(pieces: Iterable[bytes], owner: str) -> Chain:
    chain, digest, size = empty_chain(owner), hashlib.sha256(), 0
    for piece in itertools.islice(pieces, MAX_DIGESTS):
        digest.update(piece)
        size += len(piece)
        chain["digests"].append(digest.hexdigest()[:16])
        chain["sizes"].append(size)
    return chain


def _pieces_of_chat(fields: dict[str, Any]) -> Iterable[bytes]:
    tools = json.dumps(fields["tools"]).encode() if fields.get("tools") else b""
    system = _BILLING_LINE.sub(b"", _text_of([fields.get("system"), fields.get("instructions")]))
    messages = fields["messages" if "messages" in fields else "input"]
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    size = 0
    for text in itertools.chain([tools, system], map(_text_of, messages)):
        start = 0
        while piece := text[start : start + (_SHORT_STEP if size < _OPENING_BYTES else _LONG_STEP)]:
            start, size = start + len(piece), size + len(piece)
            yield piece


def _whole_steps(prompt: bytes) -> Iterable[bytes]:
    """Leave out the rest at the end, since a longer prompt would have no digest there."""
    return (prompt[end - _SHORT_STEP : end] for end in range(_SHORT_STEP, len(prompt) + 1, _SHORT_STEP))


def _prompt_bytes(prompt: Any) -> bytes:
    """Raises TypeError for a list of several prompts."""
    if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
        prompt = prompt[0]
    return array.array("i", prompt).tobytes() if isinstance(prompt, list) else _text_of(prompt)


def _text_of(value: Any, field: str = "") -> bytes:
    """Join the strings in a message, so that a plain text and a list with one text part give the same bytes."""
    if isinstance(value, str):
        text = value.encode(errors="surrogatepass")
        # A picture's length in bytes says nothing about its tokens, so every picture counts alike.
        return hashlib.sha256(text).digest().ljust(_LONG_STEP) if field in _MEDIA_FIELDS else text
    if isinstance(value, dict):
        return b"".join([_text_of(value[name], name) for name in sorted(value) if name not in _UNTELLING_FIELDS])
    return b"".join(map(_text_of, value)) if isinstance(value, list) else b""

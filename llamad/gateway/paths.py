"""Which paths of a model's server the gateway lets through, and what it takes out of their replies.

One server holds the conversations of all its clients, and each build adds paths and fields. So these are lists of what
is known to show a client nothing of another's, and everything else stays closed.
"""

import json
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from llamad.gateway.refusal import Refusal

Filter = Callable[[bytes], bytes]

# The reply to one of these is made from the request alone.
_ANSWERS = re.compile(
    r"""(/v1)?/(
        (chat/)?completions? | chat/completions/(input_tokens|control) | responses(/input_tokens)?
        | messages(/count_tokens)? | embeddings? | rerank(ing)? | infill | (de)?tokenize | apply-template
        | systemone | predict | moderations | api/(chat|show)
        | audio(/(speech|transcriptions|translations))? | images/(generations|edits|variations)
    )/?""",
    re.VERBOSE,
)
_DESCRIBES_SERVER = re.compile(r"(/v1)?/(health|props|metrics|lora-adapters|models|api/tags)/?")
_WEB_UI_FILE = re.compile(
    r"/|/(build|_app/version)\.json|/(?!v1/|api/|slots/)[\w./-]+\.(html|js|css|wasm|svg|png|ico|woff2?|webmanifest)"
)
_SLOTS = re.compile(r"(?i)/+(v1/+)?slots/*")
_ODD_ESCAPE = re.compile(rb"%(?![0-9A-Fa-f]{2})")

_SLOT_FIELDS = frozenset(
    ["id", "id_task", "n_ctx", "speculative", "is_processing", "state",
     "n_prompt_tokens", "n_prompt_tokens_processed", "n_prompt_tokens_cache"]
)  # fmt: skip
_PROGRESS_FIELDS = frozenset(["has_next_token", "has_new_line", "n_remain", "n_decoded"])


def check(method: bytes, target: bytes, *, allow_changes: bool) -> tuple[bytes, Filter | None]:
    """Return the target to forward, and the filter that its reply needs. Raises Refusal for a closed path."""
    raw_path = target.partition(b"?")[0]
    path, only_reads = _decoded(raw_path, target), method in (b"GET", b"HEAD")
    if only_reads and _SLOTS.fullmatch(path):
        return target, _slots_without_text
    if only_reads and _DESCRIBES_SERVER.fullmatch(path):
        return raw_path if "health" in path else target, None  # some forks add their slots for ?include_slots
    is_known = _WEB_UI_FILE.fullmatch(path) if only_reads else method == b"POST" and _ANSWERS.fullmatch(path)
    if not (is_known or allow_changes):
        raise Refusal(
            403,
            f"{method.decode()} {path[:100]} is closed, because it could change the server or show another client's "
            "conversation; check the path, or open it with allow-changes = true under [gateway]",
        )
    return target, None


def _decoded(raw_path: bytes, target: bytes) -> str:
    """llama-server also decodes %uXXXX and drops a #fragment, so a path with either could pass for another."""
    if b"#" in target or _ODD_ESCAPE.search(raw_path):
        raise Refusal(400, "the path holds a # or a % that is not an escape")
    path = unquote(raw_path.decode())
    if ".." in path.split("/") or not path.startswith("/") or not path.isprintable():
        raise Refusal(400, "the path must start with / and hold neither .. nor control characters")
    return path


def _slots_without_text(body: bytes) -> bytes:
    try:
        return json.dumps([_slot_without_text(slot) for slot in json.loads(body)]).encode()
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise Refusal(502, "the server's /slots is not a list of slots, so it is not passed on") from None


def _slot_without_text(slot: dict[str, Any]) -> dict[str, Any]:
    """Keep single numbers and switches. A list of numbers could be tokens."""
    kept = _numbers(slot, _SLOT_FIELDS)
    if "params" in slot:
        kept["params"] = _numbers(slot["params"], frozenset(slot["params"]))
    if isinstance(progress := slot.get("next_token"), list):
        kept["next_token"] = [_numbers(item, _PROGRESS_FIELDS) for item in progress]
    elif progress:
        kept["next_token"] = _numbers(progress, _PROGRESS_FIELDS)
    return kept


def _numbers(fields: dict[str, Any], names: frozenset[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name in names and isinstance(value, int | float)}

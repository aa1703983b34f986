"""Questions to a running llama-server. Standard library only: the units' hooks use it too."""

import http.client
import json
import re
from typing import Any, NamedTuple

from llamad.llamacpp.endpoint import Endpoint, connect


class Slot(NamedTuple):
    id: int
    task: int | None
    phase: str  # idle, prefill or decode
    decoded: int
    context: int
    # Builds up to b9222 give neither.
    filled: int | None = None
    prefilled: int | None = None
    adapters: object = None  # the scales of the adapters in its latest request


class Metrics(NamedTuple):
    running: int
    queued: int
    counters: dict[str, float]  # only the counters that this build has


_COUNTERS = {
    "prompt_tokens_total": "prompt_tokens",
    "prompt_seconds_total": "prompt_seconds",
    "tokens_predicted_total": "generated_tokens",
    "tokens_predicted_seconds_total": "generated_seconds",
    "prompt_tokens_cached_total": "cached_tokens",
    "spec_decode_num_draft_tokens_total": "drafted_tokens",
    "spec_decode_num_accepted_tokens_total": "accepted_tokens",
}
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
COUNTER_NAMES = frozenset(_COUNTERS.values())


class NoAnswer(Exception):
    """The server is not there, refused the route or said something that cannot be read."""


class Refused(NoAnswer):
    """The server is there, and has answered with an error."""

    def __init__(self, route: str, status: int) -> None:
        super().__init__(f"{route} gave {status}")
        self.status = status


class Overdue(NoAnswer):
    """The server is there and did not answer in time. Older builds do that all through a batch."""


class Server:
    """A client for one running llama-server."""

    def __init__(self, endpoint: Endpoint, key: str | None = None, timeout: float = 2) -> None:
        self.endpoint = endpoint
        self._headers = {"Authorization": f"Bearer {key}".encode()} if key else {}
        self._timeout = timeout
        self.counters: dict[str, float] = {}  # from the latest answer that had them

    def _get(self, route: str, post: bytes | None = None) -> bytes:
        if self.endpoint.is_worker:
            raise NoAnswer(route)
        connection = http.client.HTTPConnection("localhost")
        try:
            connection.sock = connect(self.endpoint, self._timeout)
            connection.request("POST" if post else "GET", self.endpoint.prefix + route, post, self._headers)
            response = connection.getresponse()
            body = response.read(16 << 20)
        except (TimeoutError, BlockingIOError) as error:  # the second is a Unix socket whose backlog is full
            raise Overdue(route) from error
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            raise NoAnswer(route) from error
        finally:
            connection.close()
        if response.status != 200:
            raise Refused(route, response.status)
        return body

    def post(self, route: str, body: object) -> Any:
        return json.loads(self._get(route, json.dumps(body).encode()))

    def health(self) -> None:
        self._get("/health")

    def healthy(self) -> bool:
        try:
            self.health()
        except NoAnswer:
            return False
        return True

    def asleep(self) -> bool:
        return self.endpoint.sleeps and bool(re.search(rb'"is_sleeping": ?true', self._get("/props")))

    def build(self) -> str:
        """Return the build that the server says it is, which cannot be told from a wrapper script's file."""
        try:
            return str(json.loads(self._get("/props"))["build_info"])
        except (NoAnswer, *_UNREADABLE):
            return ""

    def slots(self) -> list[Slot]:
        try:
            return [_slot(slot) for slot in json.loads(self._get("/slots"))]
        except _UNREADABLE as error:
            raise NoAnswer("/slots") from error

    def metrics(self) -> Metrics:
        rows = re.findall(rb"(?m)^llamacpp:(\w+) (\d{1,18}(?:\.\d+)?(?:e[+-]\d\d)?)$", self._get("/metrics"))
        found = {name.decode(): float(value) for name, value in rows}
        self.counters = {ours: found[theirs] for theirs, ours in _COUNTERS.items() if theirs in found}
        return Metrics(int(found.get("requests_processing", 0)), int(found.get("requests_deferred", 0)), self.counters)

    def adapters(self) -> object:
        try:
            return _scales(json.loads(self._get("/lora-adapters")))
        except _UNREADABLE as error:
            raise NoAnswer("/lora-adapters") from error

    def move_slot(self, slot: int, action: str, name: str) -> int:
        """Save, restore or erase a slot, and return how many tokens it held."""
        try:
            answer = self.post(f"/slots/{slot}?action={action}", {"filename": name})
            return int(answer[f"n_{action}d"])
        except _UNREADABLE as error:
            raise NoAnswer("/slots") from error

    def busy(self) -> bool:
        """Return whether a stop would cut a request short."""
        try:
            if self.asleep():
                return False
            try:
                return any(self.metrics()[:2])
            except Overdue:
                raise
            except NoAnswer:  # metrics = false
                return any(slot.phase != "idle" for slot in self.slots())
        except NoAnswer as error:
            return isinstance(error, Overdue)


def _scales(adapters: list[dict[str, Any]]) -> object:
    return [(adapter["id"], adapter["scale"]) for adapter in adapters]


def _slot(slot: dict[str, Any]) -> Slot:
    token = slot.get("next_token") or {}
    token = token[0] if isinstance(token, list) else token
    decoded = int(token.get("n_decoded", 0))
    if not slot["is_processing"]:
        phase, decoded = "idle", 0
    elif token.get("has_next_token") and decoded > 0:
        phase = "decode"
    else:
        phase, decoded = "prefill", 0  # older builds still show the count of the slot's last request
    filled, prefilled = (
        int(slot[key]) if key in slot else None for key in ("n_prompt_tokens", "n_prompt_tokens_processed")
    )
    filled = 0 if slot.get("id_task", -1) == -1 else filled  # it has never been used
    return Slot(
        int(slot["id"]),
        slot.get("id_task"),
        phase,
        decoded,
        int(slot["n_ctx"]),
        filled,
        prefilled,
        _scales(slot.get("params", {}).get("lora", [])),
    )

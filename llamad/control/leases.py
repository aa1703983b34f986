"""What the daemon and a gateway tell each other, as io.llamad.leases.varlink describes it."""

import hashlib
from typing import Any, NotRequired, TypedDict

from llamad.control.types import RequestRecord

LEASES = "io.llamad.leases"
# The modes of a lease. OPEN: forward freely. RECALL: do so, but give the lease back at the first idle moment.
# DRAIN: let no new request in, and give the lease back.
OPEN, RECALL, DRAIN = "open", "recall", "drain"
MOVED = "model_moved"  # the code of a denial, for a model that has got a `url`


def key_digest(key: bytes) -> str:
    """Return the digest of a key. A gateway holds only digests of the keys that its clients send."""
    return hashlib.sha256(key).hexdigest()


class Remote(TypedDict):
    url: str
    name: str  # the model's name on that server
    key: str | None


class Route(TypedDict):
    name: str
    model: str
    listed: bool
    defaults: dict[str, Any]
    drop: list[str]
    keys: list[str]
    context: int | None
    remote: Remote | None


class Table(TypedDict):
    routes: list[Route]
    keys: list[str]
    allow_anonymous: bool
    allow_origins: list[str]
    allow_changes: bool


class Lease(TypedDict):
    id: int
    mode: str
    admits: bool
    endpoint: list[Any]
    keeps_for: NotRequired[str | None]


class Denial(TypedDict):
    ticket: int
    status: int
    code: str
    message: str


class Orders(TypedDict):
    table: Table | None
    leases: dict[str, Lease]
    refusals: dict[str, Denial]
    states: dict[str, str]
    reasons: NotRequired[dict[str, str]]


class Usage(TypedDict):
    active: int
    waiting: int
    waiting_since: float | None
    ticket: int
    last_used: float
    returned: int
    busy_since: NotRequired[float | None]
    wanted_since: NotRequired[float | None]
    left_at: NotRequired[float | None]


class UsageReport(TypedDict):
    usage: dict[str, Usage]
    requests: list[RequestRecord]

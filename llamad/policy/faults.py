"""Why a model cannot start, or has failed."""

from dataclasses import dataclass
from enum import Enum


class FaultKind(Enum):
    # These hold a model stopped on purpose.
    PAUSED = "paused"
    MEASURED = "measured"
    EXITING = "exiting"
    # These are found before a start.
    SETTINGS = "settings"
    DOWNLOAD = "download"
    CARD = "card"
    WORKER = "worker"
    PORT = "port"
    NO_ROOM = "no room"
    # These end a process. A crash may not happen again; a bad load would.
    CRASH = "crash"
    BAD_LOAD = "bad load"
    REPORTED = "reported"  # a hook of the unit gave the cause, and we have only its words
    # These are llamad's own trouble.
    RUNNER = "runner"  # systemd did not do as it was asked
    INTERNAL = "internal"


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    message: str
    may_pass: bool = False  # it goes away by itself, so a start can wait for that


PAUSED = Fault(FaultKind.PAUSED, "llamad is paused; `llamad resume` ends that")
EXITING = Fault(FaultKind.EXITING, "llamad is stopping")
MEASURED = Fault(
    FaultKind.MEASURED, "`llamad tune` or `llamad bench` is measuring it; wait for that, or end it with Ctrl-C"
)
HOLDS = (PAUSED.kind, EXITING.kind, MEASURED.kind)

"""Everything that can happen to a model. Any part of the daemon may post one of these to its supervisor."""

from dataclasses import dataclass

from llamad.launch.launch import Launch
from llamad.memory.placement import Placement
from llamad.policy.actions import Action
from llamad.policy.faults import Fault
from llamad.policy.states import Progress, Starter, Why
from llamad.policy.unit import Unit
from llamad.policy.versions import File


@dataclass(frozen=True)
class Event:
    pass


# News from outside.


@dataclass(frozen=True)
class UnitChanged(Event):
    unit: Unit


@dataclass(frozen=True)
class FileFound(Event):
    pass


@dataclass(frozen=True)
class FileChanged(Event):
    file: File


@dataclass(frozen=True)
class FileStuck(Event):
    pass


@dataclass(frozen=True)
class FileDeleted(Event):
    pass


@dataclass(frozen=True)
class DownloadProblem(Event):
    problem: str | None


@dataclass(frozen=True)
class HoldChanged(Event):
    hold: Fault | None


@dataclass(frozen=True)
class AdmissionAsked(Event):
    """systemd is about to start the unit, and waits to hear whether it may."""


@dataclass(frozen=True)
class ServerAnswered(Event):
    pass


# Wishes.


@dataclass(frozen=True)
class StartWanted(Event):
    by: Starter
    on_demand: bool = False
    place: Placement | None = None  # the scheduler has made room already


@dataclass(frozen=True)
class StopWanted(Event):
    why: Why
    successor: str | None = None
    at_once: bool = False


@dataclass(frozen=True)
class RestartWanted(Event):
    pass


# What actions report.


@dataclass(frozen=True)
class Installed(Event):
    launch: Launch


@dataclass(frozen=True)
class Uninstalled(Event):
    pass


@dataclass(frozen=True)
class CommandEnded(Event):
    pass


@dataclass(frozen=True)
class AdmissionMoved(Event):
    progress: Progress
    place: Placement | None = None
    blocker: Fault | None = None


@dataclass(frozen=True)
class Admitted(Event):
    launch: Launch


@dataclass(frozen=True)
class Refused(Event):
    fault: Fault


@dataclass(frozen=True)
class Answered(Event):
    pass


@dataclass(frozen=True)
class Loaded(Event):
    warning: str | None
    spill: str | None
    measured: dict[str, int]


@dataclass(frozen=True)
class Broken(Event):
    """The server will never work again, and has to be killed."""

    fault: Fault


@dataclass(frozen=True)
class Drained(Event):
    is_idle: bool  # otherwise the deadline has passed


@dataclass(frozen=True)
class StillBusy(Event):
    pass


@dataclass(frozen=True)
class Explained(Event):
    fault: Fault


@dataclass(frozen=True)
class TimePassed(Event):
    """Also the result of an action that has nothing to report."""


@dataclass(frozen=True)
class ActionFailed(Event):
    action: Action
    message: str

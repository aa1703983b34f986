"""A model as one frozen value: its state, its unit and its versions. Only its supervisor makes the next value."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Literal

from llamad.launch.launch import Launch
from llamad.memory.placement import Placement
from llamad.policy.faults import Fault
from llamad.policy.unit import Unit
from llamad.policy.versions import Versions

# Where a model's size is not known, it still counts as loaded.
UNSIZED = Placement("", [])


@dataclass(frozen=True)
class Run:
    """One start of a server, from its admission on."""

    launch: Launch
    stamps: dict[str, list[int]]  # of its files, as they were at this start
    began: float  # in seconds since 1970; every other time here is on the monotonic clock
    invocation: str = ""  # empty until the unit has begun
    restarts: int = 0  # the unit's count of automatic restarts when it began
    loaded_at: float | None = None
    warning: str | None = None
    spill: str | None = None  # what is on the CPU that the user did not put there
    measured: dict[str, int] = field(default_factory=dict)  # bytes on each card, once it had loaded
    killed_for: Fault | None = None


class Starter(Enum):
    """Who wants a model to start."""

    ADMINISTRATOR = auto()
    REQUEST = auto()
    RESTART = auto()  # after an edit, a crash or a pause, or on command; the model keeps its kind
    TRIAL = auto()


class Why(Enum):
    """Why a model stops."""

    COMMAND = auto()  # through llamad or systemctl
    EDIT = auto()
    MOVED = auto()  # its file has got a `url`
    REMOVED = auto()
    HELD = auto()
    ROOM = auto()
    IDLE = auto()
    LIMIT = auto()  # `max-loaded` was lowered


EVICTIONS = (Why.ROOM, Why.IDLE, Why.LIMIT)


class Progress(IntEnum):
    """How far an admission has got."""

    CHECKING = auto()
    WANTS_ROOM = auto()
    HAS_ROOM = auto()  # the scheduler has cleared the way
    PLACED = auto()  # the ledger has given it its final place, and its turn to load


@dataclass(frozen=True)
class Stopped:
    pass


@dataclass(frozen=True)
class Admitting:
    """A start is queued, and has yet to be allowed. Leaving this state gives up its place in memory."""

    by: Starter
    since: float
    progress: Progress = Progress.CHECKING
    place: Placement | None = None
    blocker: Fault | None = None  # it waits for this to pass


@dataclass(frozen=True)
class Starting:
    run: Run
    by: Starter = Starter.ADMINISTRATOR
    is_answering: bool = False


@dataclass(frozen=True)
class Running:
    run: Run


@dataclass(frozen=True)
class Draining:
    """It gets no new requests and finishes those that it has. Nothing was told to stop yet, so it can still stay."""

    run: Run
    why: Why
    since: float
    successor: str | None = None  # the model that it makes room for


@dataclass(frozen=True)
class Stopping:
    """Its unit is stopping, or its queued start is being cancelled."""

    run: Run | None
    why: Why
    deadline: float | None = None  # what is left of a drain that began earlier
    job: int | None = None  # if this job goes on to start the unit, it was a restart; 0 matches any job


@dataclass(frozen=True)
class Failed:
    fault: Fault | None  # None while the cause is being looked for
    at: float
    version: str  # of the launch that failed
    run: Run | None = None  # None if its start was refused


@dataclass(frozen=True)
class BackingOff:
    failure: Failed
    until: float


State = Stopped | Admitting | Starting | Running | Draining | Stopping | Failed | BackingOff

# Every change of state that there is. lifecycle.py allows no other, and ARCHITECTURE.md draws this table.
TRANSITIONS: dict[tuple[type[State], type[State]], str] = {
    (Stopped, Admitting): "a start is wanted",
    (Stopped, Starting): "found running",
    (Stopped, Failed): "found failed",
    (Stopped, Stopping): "told to stop",
    (Admitting, Starting): "admitted",
    (Admitting, Failed): "refused",
    (Admitting, Stopping): "cancelled",
    (Starting, Running): "it answers",
    (Starting, Failed): "the load failed",
    (Starting, Stopping): "stop or edit",
    (Running, Draining): "edit, eviction, pause or removal",
    (Running, Stopping): "stop or restart",
    (Running, Failed): "it crashed",
    (Running, Starting): "found restarted",
    (Draining, Running): "the reason has passed",
    (Draining, Stopping): "drained",
    (Draining, Failed): "it crashed",
    (Draining, Starting): "found restarted",
    (Stopping, Stopped): "it has ended",
    (Stopping, Admitting): "a restart",
    (Stopping, Starting): "found running",
    (Stopping, Failed): "the restart was not run",
    (Failed, Admitting): "another try, or a rollback",
    (Failed, BackingOff): "it crashed again",
    (Failed, Starting): "found running",
    (Failed, Stopping): "stop or reset",
    (BackingOff, Admitting): "time is up",
    (BackingOff, Starting): "found running",
    (BackingOff, Stopping): "cancelled",
}


@dataclass(frozen=True, eq=False)
class Command:
    """A job that the supervisor gives to the runner. Two of them are never the same, however alike."""

    verb: Literal["start", "stop", "restart"]
    overrules: bool = False  # it may cancel an administrator's job
    at_once: bool = False  # the server has nothing to finish, so it need not wait for the unit's drain hook


class Question(Enum):
    """systemd asks before each start whether it may go ahead, and waits for the answer."""

    NONE = auto()
    OPEN = auto()
    REFUSED = auto()  # that is decided, and systemd has yet to hear it


@dataclass(frozen=True)
class Setback:
    """The runner did not stop the model. It goes on serving until the next try."""

    message: str
    until: float


@dataclass(frozen=True)
class Model:
    name: str
    state: State = field(default_factory=Stopped)
    unit: Unit = field(default_factory=Unit)
    versions: Versions = field(default_factory=Versions)
    on_demand: bool = False  # otherwise it is pinned
    hold: Fault | None = None
    resumes: bool = False  # it starts again as soon as it has stopped and nothing holds it
    command: Command | None = None
    question: Question = Question.NONE
    setback: Setback | None = None
    invocation: str = ""  # the latest start of its unit that the state accounts for
    crashes: int = 0  # in a row

    @property
    def run(self) -> Run | None:
        """The run whose unit is alive, or is about to be."""
        if isinstance(self.state, Starting | Running | Draining):
            return self.state.run
        return self.state.run if isinstance(self.state, Stopping | Failed) and self.unit.is_alive else None

    @property
    def launch(self) -> Launch | None:
        """What it runs with, or else what it would start with."""
        return self.run.launch if self.run else self.versions.installed

    @property
    def failure(self) -> Failed | None:
        state = self.state.failure if isinstance(self.state, BackingOff) else self.state
        return state if isinstance(state, Failed) else None

    @property
    def is_listed(self) -> bool:
        return bool(self.versions.is_found or self.versions.installed or self.run)

    @property
    def expects_start(self) -> bool:
        return self.unit.queued or bool(self.command and self.command.verb != "stop")

    @property
    def is_at_rest(self) -> bool:
        """It does not run, and nothing is under way that could change that."""
        is_down = isinstance(self.state, Stopped) or bool(isinstance(self.state, Failed) and self.state.fault)
        versions, failure = self.versions, self.failure
        is_other_version = failure and versions.pending and versions.pending.version != failure.version
        is_rolling_back = versions.rollback and is_other_version and not self.is_settled
        return is_down and not (self.unit.is_alive or self.expects_start or self.command or is_rolling_back)

    @property
    def is_restarting(self) -> bool:
        """It is on its way down, and will come straight back."""
        if isinstance(self.state, Draining):
            return self.state.why is Why.EDIT
        return isinstance(self.state, Stopping) and bool(self.command and self.command.verb == "restart")

    @property
    def is_leaving(self) -> bool:
        return isinstance(self.state, Draining | Stopping | Failed) and bool(self.place) and not self.is_restarting

    @property
    def place(self) -> Placement | None:
        """The memory that it holds. The ledger is the sum of these, so nothing can be left reserved by mistake."""
        state = self.state
        if isinstance(state, Admitting):
            return state.place
        run = self.run
        if isinstance(state, Stopping | Failed):  # its memory is free before its unit's last hook has ended
            run = state.run if self.unit.pid or self.is_restarting else None
        return (run.launch.placement or UNSIZED) if run else None

    @property
    def is_install_put_off(self) -> bool:
        """New unit text could harm the running process, and a start that was admitted must get what was judged."""
        pending, run = self.versions.pending, self.run
        if not (pending and run):
            return False
        return pending.disturbs(run.launch) if run.loaded_at else isinstance(self.state, Starting) and not self.unit.pid

    @property
    def is_settled(self) -> bool:
        """Whatever can be installed now has been."""
        return not self.versions.pending or bool(self.versions.write_problem) or self.is_install_put_off

    @property
    def next_launch(self) -> Launch | None:
        """What it would run with after a restart."""
        versions = self.versions
        is_waiting = self.is_install_put_off and not versions.write_problem and self.unit.pid
        return versions.pending if is_waiting else versions.installed

    @property
    def is_restart_pending(self) -> bool:
        return bool(self.run and self.next_launch and self.next_launch.calls_for_restart(self.run.launch))

"""The work that a model's state calls for.

The supervisor keeps exactly these actions running. It starts one that appears and cancels one that is gone, so leaving
a state leaves nothing behind. Each action ends by reporting its result or its error as an event.
"""

from dataclasses import dataclass

from llamad.launch.launch import Launch
from llamad.policy.faults import EXITING
from llamad.policy.states import (
    EVICTIONS,
    Admitting,
    BackingOff,
    Command,
    Draining,
    Failed,
    Model,
    Question,
    Running,
    Starting,
    Stopped,
    Stopping,
    Why,
)
from llamad.policy.unit import Phase


@dataclass(frozen=True)
class Install:
    launch: Launch


@dataclass(frozen=True)
class Uninstall:
    """Delete what was generated for a model whose file is gone."""


@dataclass(frozen=True)
class Admit:
    """Decide whether it may start, and get it a place in memory."""


@dataclass(frozen=True)
class Answer:
    """Let the queued start go ahead, or make it fail."""

    refuse: bool


@dataclass(frozen=True)
class FinishLoad:
    """Measure the server that has begun to answer, and restore the conversations of its own port."""


@dataclass(frozen=True)
class Watch:
    """Look out for a server that hangs or has lost a worker."""

    pid: int


@dataclass(frozen=True)
class Kill:
    pid: int


@dataclass(frozen=True)
class Drain:
    """Wait until it has no request, up to the deadline."""

    deadline: float
    saves: bool  # the conversations that no gateway knows of
    gives_up: bool  # if requests reach it past the gateway, which nothing can hold back


@dataclass(frozen=True)
class Explain:
    """Find out why it failed."""


@dataclass(frozen=True)
class ForgetFailure:
    """A unit that was stopped on purpose can end as failed, for example if it needed SIGKILL."""


@dataclass(frozen=True)
class Sleep:
    until: float


Action = (
    Install | Uninstall | Command | Admit | Answer | FinishLoad | Watch | Kill | Drain | Explain | ForgetFailure | Sleep
)


def actions_for(model: Model) -> list[Action]:
    """Return what should be under way now. There is at most one action of each type."""
    actions = [*_for_versions(model), *_for_state(model)]
    if model.command:
        actions.append(model.command)
    is_admitted = model.question is Question.OPEN and isinstance(model.state, Starting)
    if is_admitted or (model.question is Question.REFUSED and not (model.command and model.command.verb == "stop")):
        actions.append(Answer(refuse=not is_admitted))
    if model.run and model.run.loaded_at and (pid := model.unit.pid):
        actions.append(Kill(pid) if model.run.killed_for else Watch(pid))
    return actions


def drain_deadline(model: Model, state: Draining) -> float:
    """The limit counts as it is now, so that an edit can shorten a drain."""
    return state.since + (model.next_launch or state.run.launch).drain_seconds


def _for_versions(model: Model) -> list[Action]:
    if model.versions.is_deleted:
        return [Uninstall()] if isinstance(model.state, Stopped) and not model.unit.is_alive else []
    return [Install(model.versions.pending)] if model.versions.pending and not model.is_install_put_off else []


def _for_state(model: Model) -> list[Action]:
    state, unit = model.state, model.unit
    match state:
        case Admitting() if model.question is Question.OPEN:
            return [Admit()]
        case Starting() if not state.run.loaded_at and (state.is_answering or unit.phase is Phase.RUNNING):
            return [FinishLoad()]
        case Running() | Starting() | Stopped() if model.setback:
            return [Sleep(model.setback.until)]
        case Draining():
            will_return = state.why not in (Why.MOVED, Why.REMOVED) and model.hold != EXITING
            return [Drain(drain_deadline(model, state), saves=will_return, gives_up=state.why in EVICTIONS)]
        case Stopping() if unit.phase is Phase.FAILED and not (unit.queued or model.command):
            return [ForgetFailure()]
        case Failed(fault=None) if not unit.pid:
            return [Explain()]
        case BackingOff():
            return [Sleep(state.until)]
    return []

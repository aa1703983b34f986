"""How a model's state changes. A pure function of the model, one event and the time.

A step has two parts. `_take_in` applies the event. `_advance` then applies the rules that hold whatever happened last,
until none applies. systemd stays the truth: those rules follow the unit from any state, which is also how a new daemon
adopts what it finds.
"""

import itertools
import signal
from dataclasses import replace
from typing import NamedTuple

from llamad.policy import actions, events
from llamad.policy.faults import HOLDS, Fault, FaultKind
from llamad.policy.states import (
    EVICTIONS,
    TRANSITIONS,
    Admitting,
    BackingOff,
    Command,
    Draining,
    Failed,
    Model,
    Progress,
    Question,
    Run,
    Running,
    Setback,
    Starter,
    Starting,
    Stopped,
    Stopping,
    Why,
)
from llamad.policy.unit import Phase
from llamad.policy.versions import Versions

RETRY_SECONDS = 1
# A server that ran this long before it crashed starts again at once.
_STABLE_SECONDS = 60
_MAX_BACKOFF_SECONDS = 30
_MAX_CRASHED_LOADS = 3
_MAX_ADVANCES = 20


class Now(NamedTuple):
    monotonic: float
    wall: float


def step(model: Model, event: events.Event, now: Now) -> list[Model]:
    """Return each value that the model passes through. The last is its new value."""
    stages = [model, _take_in(model, event, now)]
    while advanced := _advance(stages[-1], now):
        stages.append(advanced)
        assert len(stages) < _MAX_ADVANCES, f"the rules go round in a circle from {type(model.state).__name__}"
    for before, after in itertools.pairwise(stages):
        change = (type(before.state), type(after.state))
        assert change[0] is change[1] or change in TRANSITIONS, change
    return stages[1:]


def _take_in(model: Model, event: events.Event, now: Now) -> Model:
    state, versions = model.state, model.versions
    match event:
        case events.UnitChanged():
            return replace(model, unit=event.unit)
        case events.FileFound():
            return replace(model, versions=replace(versions, is_found=True, is_deleted=False))
        case events.FileChanged():
            return replace(model, versions=versions.with_file(event.file, is_running=bool(model.run)))
        case events.FileStuck():
            return replace(model, versions=replace(versions, is_stuck=True))
        case events.FileDeleted():
            return replace(model, versions=replace(versions, is_deleted=True, is_stuck=False, pending=None))
        case events.DownloadProblem():
            return replace(model, versions=replace(versions, download_problem=event.problem))
        case events.Installed():
            return replace(model, versions=versions.with_installed(event.launch))
        case events.Uninstalled() if versions.is_deleted:
            return replace(model, versions=Versions(), resumes=model.resumes and not isinstance(state, Stopped))
        case events.Uninstalled():  # its file came back meanwhile
            return replace(model, versions=replace(versions, installed=None))
        case events.HoldChanged():
            # A start that is queued now is put off. One that comes later is refused, so that its caller hears why.
            cancels = event.hold and not model.hold and isinstance(state, Admitting)
            return _stop(replace(model, hold=event.hold), Why.HELD) if cancels else replace(model, hold=event.hold)
        case events.AdmissionAsked():
            is_up = isinstance(state, Running | Draining)  # so this is `systemctl start`, which pins it where it runs
            return replace(model, question=Question.OPEN, on_demand=model.on_demand and not is_up)
        case events.Answered():
            return replace(model, question=Question.NONE)
        case events.CommandEnded():
            return replace(model, command=None)
        case events.StartWanted():
            return _start_wanted(model, event, now)
        case events.StopWanted():
            return _stop_wanted(model, event, now)
        case events.RestartWanted() if isinstance(state, Running | Draining | Starting) and state.run.invocation:
            return _restart(replace(model, versions=replace(versions, rejection=None), setback=None), Why.COMMAND)
        case events.RestartWanted():
            return _start_wanted(model, events.StartWanted(Starter.ADMINISTRATOR), now)
        case events.ActionFailed():
            return _action_failed(model, event, now)
    return _take_in_result(model, event, now)


def _take_in_result(model: Model, event: events.Event, now: Now) -> Model:
    """Apply an event that means something in one state only."""
    match model.state, event:
        case Admitting() as state, events.AdmissionMoved():
            since = now.monotonic if event.progress is Progress.WANTS_ROOM else state.since
            return replace(model, state=Admitting(state.by, since, event.progress, event.place, event.blocker))
        case Admitting() as state, events.Admitted():
            return replace(model, state=Starting(Run(event.launch, event.launch.stamps, now.wall), state.by))
        case Admitting(), events.Refused():
            return replace(_fail(model, event.fault, now), question=Question.REFUSED)
        case Starting() as state, events.ServerAnswered():
            return replace(model, state=replace(state, is_answering=True))
        case Starting() as state, events.Loaded():
            findings = {"warning": event.warning, "spill": event.spill, "measured": event.measured}
            run = replace(state.run, loaded_at=now.monotonic, **findings)  # type: ignore[arg-type]
            return replace(model, state=replace(state, run=run), versions=replace(model.versions, rollback=run.launch))
        case (Starting() | Running() | Draining() | Stopping()) as state, events.Broken() if state.run:
            return replace(model, state=replace(state, run=replace(state.run, killed_for=event.fault)))
        case Draining() as state, events.Drained():
            return _end_drain(model, state, is_idle=event.is_idle)
        case Draining() as state, events.StillBusy():
            return replace(model, state=Running(state.run))
        case Failed(fault=None) as state, events.Explained():
            return replace(model, state=replace(state, fault=event.fault))
    return model


def _start_wanted(model: Model, wish: events.StartWanted, now: Now) -> Model:
    state = model.state
    if wish.by is Starter.REQUEST:
        if not model.is_at_rest:
            return model
        admitting = Admitting(wish.by, now.monotonic, Progress.HAS_ROOM, wish.place)
        return replace(model, state=admitting, on_demand=wish.on_demand, command=Command("start"), crashes=0)
    model = replace(model, on_demand=False, crashes=0)
    if not model.run:  # settings that were rolled back get another try
        model = replace(model, versions=replace(model.versions, rejection=None))
    if isinstance(state, Stopping):
        return replace(model, resumes=True)
    if isinstance(state, Stopped) and model.unit.is_alive:
        return model
    if isinstance(state, Failed) and (not state.fault or model.unit.is_alive or model.unit.queued):
        return _stop(model, Why.COMMAND, resumes=True)  # the failed start has to be over first
    if isinstance(state, Stopped | Failed | BackingOff):
        return replace(model, state=Admitting(wish.by, now.monotonic), command=Command("start", overrules=True))
    return model


def _stop_wanted(model: Model, wish: events.StopWanted, now: Now) -> Model:
    if wish.why not in EVICTIONS:
        return _stop(replace(model, setback=None), wish.why, at_once=wish.at_once)
    if isinstance(model.state, Running) and model.on_demand and not model.setback:
        return replace(model, state=Draining(model.state.run, wish.why, now.monotonic, wish.successor))
    return model


def _action_failed(model: Model, failure: events.ActionFailed, now: Now) -> Model:
    """Go on without the action where that is safe. An action that is still called for is tried again."""
    internal = Fault(FaultKind.INTERNAL, failure.message)
    match failure.action:
        case actions.Install() if failure.action.launch == model.versions.pending:
            return replace(model, versions=replace(model.versions, write_problem=failure.message))
        case actions.Admit():
            return _take_in_result(model, events.Refused(internal), now)
        case actions.Answer(refuse=True) if isinstance(model.state, Failed) and model.state.fault:
            # The start cannot be made to fail, so it is cancelled.
            state = replace(model.state, fault=replace(model.state.fault, kind=FaultKind.RUNNER))
            return replace(model, state=state, command=Command("stop", overrules=True))
        case actions.FinishLoad():
            return _take_in_result(model, events.Loaded(None, None, {}), now)
        case actions.Drain():  # the unit's own hook drains too
            return _take_in_result(model, events.Drained(is_idle=False), now)
        case actions.Explain():
            return _take_in_result(model, events.Explained(replace(internal, kind=FaultKind.CRASH)), now)
        case Command():
            model = replace(model, command=None)
            is_unstarted = isinstance(model.state, Admitting | Starting | Stopping) and not model.unit.is_alive
            if failure.action.verb != "stop" and is_unstarted and not model.unit.queued:
                return _fail(model, Fault(FaultKind.RUNNER, failure.message), now)
            if failure.action.verb != "start" and isinstance(model.state, Stopping):
                return replace(model, setback=Setback(failure.message, now.monotonic + RETRY_SECONDS))
    return model


def _advance(model: Model, now: Now) -> Model | None:
    """Apply the first rule that changes something. Returns None when there is none."""
    state = model.state
    if model.setback and now.monotonic >= model.setback.until:
        return replace(model, setback=None)
    if model.resumes and (isinstance(state, Starting) or (isinstance(state, Admitting) and not model.hold)):
        return replace(model, resumes=False)  # it is on its way back
    is_up = isinstance(state, Running | Draining)
    if model.question is not Question.NONE and (is_up or not (model.unit.queued or model.command)):
        return replace(model, question=Question.NONE)  # there is nothing to decide, or the start was cancelled
    if model.command and model.command.verb == "stop":
        # Whatever the unit does until this job has ended is part of the stop, and no failure.
        is_accounted = model.unit.invocation in ("", model.invocation)
        return None if is_accounted else replace(model, invocation=model.unit.invocation)
    if followed := _follow_new_start(model, now):
        return followed
    match state:
        case Stopped():
            return _advance_stopped(model, now)
        case Admitting() if not model.expects_start:
            return replace(model, state=Stopping(None, Why.COMMAND))
        case Admitting() if model.versions.is_deleted:
            return _stop(model, Why.REMOVED)
        case Starting() | Running() | Draining():
            return _follow_end(model, state, now) or _advance_live(model, state, now)
        case Stopping():
            return _advance_stopping(model, state, now)
        case Failed():
            return _advance_failed(model, state, now)
        case BackingOff():
            return _advance_backing_off(model, state, now)
    return None


def _follow_new_start(model: Model, now: Now) -> Model | None:
    """Account for a start of the unit that is new to us, whether or not we admitted it."""
    state, unit, installed = model.state, model.unit, model.versions.installed
    is_new = unit.invocation not in ("", model.invocation) and unit.phase is not Phase.STOPPED
    if isinstance(state, Stopped) and unit.phase is Phase.FAILED:
        return replace(_fail(model, None, now), invocation=unit.invocation)
    if isinstance(state, Failed) and not state.run:  # a refused start runs only as far as the hook that fails it
        if not (unit.pid and unit.phase in (Phase.STARTING, Phase.RUNNING)):
            return replace(model, invocation=unit.invocation) if is_new else None
    elif isinstance(state, Stopping) and not model.command and unit.phase in (Phase.STARTING, Phase.RUNNING):
        if state.run and state.run.invocation == unit.invocation:  # it was not stopped after all
            return replace(model, state=Starting(state.run))
    elif not is_new:
        return None
    if isinstance(state, Starting) and not state.run.invocation:
        starting = state
    elif installed:
        starting = Starting(Run(installed, installed.stamps, now.wall))
    else:  # we cannot say what it runs until its file has been compiled
        return replace(model, state=Stopped()) if isinstance(state, Stopping) else None
    run = replace(starting.run, invocation=unit.invocation, restarts=unit.restarts)
    return replace(model, state=replace(starting, run=run), invocation=unit.invocation)


def _follow_end(model: Model, state: Starting | Running | Draining, now: Now) -> Model | None:
    """Notice a process that is ending although we did not tell it to."""
    unit = model.unit
    if not state.run.invocation:
        return None if model.expects_start else replace(model, state=Stopping(None, Why.COMMAND))
    if unit.phase in (Phase.STARTING, Phase.RUNNING):
        return None
    # systemd sets the result before it begins to stop a unit that has failed. So this stop was somebody's wish, even
    # if it goes on to kill a hook or the server.
    if unit.result == "success" or (unit.status == -signal.SIGTERM and unit.result != "timeout"):
        return replace(model, state=Stopping(state.run, Why.COMMAND, job=unit.job or None))
    return replace(model, state=Failed(None, now.monotonic, state.run.launch.version, state.run))


def _reason_to_stop(model: Model) -> Why | None:
    state = model.state
    if model.versions.is_deleted:
        return Why.REMOVED
    if model.hold:
        return Why.HELD
    if model.next_launch and model.next_launch.remote:
        return Why.MOVED
    if isinstance(state, Draining) and state.why in EVICTIONS and model.on_demand:
        return state.why
    return Why.EDIT if model.is_restart_pending else None


def _advance_live(model: Model, state: Starting | Running | Draining, now: Now) -> Model | None:
    run, installed = state.run, model.versions.installed
    if isinstance(state, Starting) and run.loaded_at and model.unit.phase is Phase.RUNNING:
        return replace(model, state=Running(run))
    why = None if model.setback else _reason_to_stop(model)
    if isinstance(state, Draining) and why is not state.why:
        return replace(model, state=replace(state, why=why) if why else Running(run))
    if isinstance(state, Running) and why:
        return replace(model, state=Draining(run, why, now.monotonic))
    if isinstance(state, Starting) and why and why is not Why.EDIT:
        return _stop(model, why)
    if isinstance(state, Starting) and why and run.invocation:
        return _restart(model, why)
    is_same_process = installed and installed.process == run.launch.process and not model.is_restart_pending
    if installed and installed is not run.launch and is_same_process:  # only what llamad itself reads has changed
        versions = replace(model.versions, rollback=installed) if run.loaded_at else model.versions
        return replace(model, state=replace(state, run=replace(run, launch=installed)), versions=versions)
    return None


def _end_drain(model: Model, state: Draining, *, is_idle: bool) -> Model:
    if state.why is Why.EDIT:
        model = _restart(model, state.why)
    else:
        # With a port of its own it can get a request at any moment, so there the unit's hook has the last word.
        model = _stop(model, state.why, at_once=is_idle and not state.run.launch.endpoint.port)
    assert isinstance(model.state, Stopping)
    return replace(model, state=replace(model.state, deadline=actions.drain_deadline(model, state)))


def _stop(model: Model, why: Why, *, at_once: bool = False, resumes: bool = False) -> Model:
    comes_back = resumes or (why in (Why.HELD, Why.REMOVED) and not model.on_demand and not model.is_at_rest)
    command = Command("stop", overrules=why not in EVICTIONS, at_once=at_once)
    return replace(model, state=Stopping(model.run, why), command=command, resumes=comes_back)


def _restart(model: Model, why: Why) -> Model:
    """It is one job, so that it also ends well if the daemon is killed, and an administrator's stop overrules it."""
    return replace(model, state=Stopping(model.run, why, job=0), command=Command("restart", why is Why.COMMAND))


def _fail(model: Model, fault: Fault | None, now: Now) -> Model:
    installed = model.versions.installed
    return replace(model, state=Failed(fault, now.monotonic, installed.version if installed else ""))


def _advance_stopped(model: Model, now: Now) -> Model | None:
    if model.question is Question.OPEN:
        return replace(model, state=Admitting(Starter.ADMINISTRATOR, now.monotonic))
    if model.unit.is_alive:  # with settings that we do not know
        must_stop = (model.versions.is_deleted or model.hold) and not model.setback
        return _stop(model, Why.REMOVED if model.versions.is_deleted else Why.HELD) if must_stop else None
    if model.resumes and not (model.hold or model.versions.is_deleted):
        return replace(model, state=Admitting(Starter.RESTART, now.monotonic), command=Command("start", overrules=True))
    if not model.expects_start and (model.on_demand or model.versions.rollback):
        return replace(model, on_demand=False, versions=replace(model.versions, rollback=None))
    return None


def _advance_stopping(model: Model, state: Stopping, now: Now) -> Model | None:
    unit = model.unit
    if model.is_restarting and (model.hold or model.versions.is_deleted):
        return _stop(model, Why.REMOVED if model.versions.is_deleted else Why.HELD)
    if unit.is_alive:
        return None
    if model.question is Question.OPEN and unit.queued:
        is_restart = state.job in (0, unit.job)
        by = Starter.RESTART if is_restart else Starter.ADMINISTRATOR
        admitting = Admitting(by, now.monotonic, place=model.place)
        return replace(model, state=admitting, on_demand=model.on_demand and is_restart)
    if unit.phase is Phase.STOPPED and not model.expects_start:
        return replace(model, state=Stopped())
    return None


def _advance_failed(model: Model, state: Failed, now: Now) -> Model | None:
    unit, versions, fault = model.unit, model.versions, state.fault
    if model.question is Question.REFUSED:
        return None
    if versions.is_deleted:
        return _stop(model, Why.REMOVED)
    if not fault or unit.is_alive:
        return None
    if model.question is Question.OPEN:
        if state.run and unit.restarts > state.run.restarts:
            return _after_crash(model, state, fault, state.run, now)
        return replace(model, state=Admitting(Starter.ADMINISTRATOR, now.monotonic), on_demand=False, crashes=0)
    if model.expects_start or not model.is_settled:
        return None
    was_reset = unit.phase is Phase.STOPPED and fault.kind is not FaultKind.RUNNER
    if was_reset or ((fault.kind in HOLDS or model.resumes) and not model.hold):
        return replace(model, state=Stopping(None, Why.COMMAND))
    if not (versions.rollback and versions.installed) or model.hold:
        return None
    # It was serving, and should be.
    if versions.installed.version != state.version:
        return replace(model, state=Admitting(Starter.RESTART, now.monotonic), command=Command("start"), crashes=0)
    is_to_blame = fault.kind is not FaultKind.RUNNER and versions.installed.digest != versions.rollback.digest
    if is_to_blame and not versions.is_rejected(versions.installed):
        return replace(model, versions=versions.rolled_back(fault.message))
    return None


def _after_crash(model: Model, state: Failed, fault: Fault, run: Run, now: Now) -> Model:
    """systemd starts a crashed server again at once. Decide whether it may, and when."""
    is_edited = bool(model.versions.installed and model.versions.installed.version != state.version)
    was_stable = bool(run.loaded_at and state.at - run.loaded_at > _STABLE_SECONDS)
    crashes = 1 if is_edited or was_stable else model.crashes + 1
    model = replace(model, crashes=crashes)
    if model.hold:
        return _stop(model, Why.HELD)
    if not (run.loaded_at or is_edited) and (fault.kind is FaultKind.BAD_LOAD or crashes >= _MAX_CRASHED_LOADS):
        return replace(model, state=replace(state, run=None), question=Question.REFUSED)
    if crashes == 1:
        return replace(model, state=Admitting(Starter.RESTART, now.monotonic))
    return replace(model, state=BackingOff(state, now.monotonic + min(2 ** (crashes - 2), _MAX_BACKOFF_SECONDS)))


def _advance_backing_off(model: Model, state: BackingOff, now: Now) -> Model | None:
    installed = model.versions.installed
    if not model.unit.queued:
        return replace(model, state=Stopping(None, Why.COMMAND))
    if model.hold or model.versions.is_deleted:
        return _stop(model, Why.REMOVED if model.versions.is_deleted else Why.HELD)
    if now.monotonic >= state.until or (installed and installed.version != state.failure.version):
        return replace(model, state=Admitting(Starter.RESTART, now.monotonic))
    return None

"""What a daemon must tell its successor about a model, beyond what systemd and the generated files say."""

from dataclasses import dataclass, replace

from llamad.launch.launch import Launch
from llamad.policy.states import Failed, Model, Run, Starting, State, Stopped, Stopping, Why
from llamad.policy.unit import Phase, Unit


@dataclass(frozen=True)
class Record:
    """With no record a model counts as pinned, so a lost one evicts nothing."""

    run: Run | None = None
    failure: Failed | None = None
    rollback: Launch | None = None
    on_demand: bool = False
    is_stopping: bool = False
    resumes: bool = False


def record_of(model: Model) -> Record:
    state = model.state
    return Record(
        run=state.run if isinstance(state, Stopping) else None if model.failure else model.run,
        failure=model.failure,
        rollback=model.versions.rollback,
        on_demand=model.on_demand,
        is_stopping=isinstance(state, Stopping),
        resumes=model.resumes,
    )


def adopted(model: Model, record: Record) -> Model:
    """Return the model as the last daemon left it. Its unit is a guess, which the runner's first report replaces."""
    run = record.failure.run if record.failure else record.run
    state: State = Stopped()
    phase = Phase.STOPPED
    if record.failure:
        state, phase = record.failure, Phase.FAILED
    elif record.is_stopping:
        state, phase = Stopping(run, Why.COMMAND, job=0), Phase.STOPPING
    elif run:
        state, phase = Starting(run), Phase.RUNNING if run.loaded_at else Phase.STARTING
    invocation = run.invocation if run else ""
    return replace(
        model,
        state=state,
        unit=Unit(phase, invocation, will_restart=record != Record()),
        versions=replace(model.versions, rollback=record.rollback),
        on_demand=record.on_demand,
        resumes=record.resumes,
        invocation=invocation,
    )

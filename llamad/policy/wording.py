"""A model's state and its problems, in the words that users see."""

from llamad.llamacpp.program import as_recorded
from llamad.policy.faults import FaultKind
from llamad.policy.states import Admitting, Draining, Model, Running, Starting, Stopping
from llamad.problems import summary


def state_word(model: Model) -> str:
    """Return the status's word for it. One that runs is "idle" here; whoever sees its requests knows better."""
    state, installed = model.state, model.versions.installed
    if isinstance(state, Running):
        return "idle"
    if isinstance(state, Draining) or (isinstance(state, Stopping) and model.unit.is_alive):
        return "draining"
    if installed and installed.remote:
        return "remote"
    if isinstance(state, Admitting | Starting) or model.is_restarting:
        return "loading"
    if model.failure:
        return "failed"
    return "invalid" if not installed and file_problem(model) else "stopped"


def file_problem(model: Model) -> str | None:
    versions = model.versions
    if versions.is_stuck:
        return "reading its files has hung; check the disk or mount that they are on"
    return versions.write_problem or summary(versions.problems) or versions.download_problem


def problem(model: Model) -> str | None:
    """Return the one problem that its user most needs to hear of."""
    state, versions, run = model.state, model.versions, model.run
    if isinstance(state, Admitting) and state.blocker and state.blocker.kind is FaultKind.WORKER:
        return f"its start is waiting, because {state.blocker.message}"
    if model.failure and model.failure.fault:
        return model.failure.fault.message
    if (in_file := file_problem(model)) and versions.installed and not versions.installed.download:
        return f"{in_file} (the last good version stays in use)"
    if versions.rejection:
        return (
            f"rolled back to its previous settings, because the new ones failed: {versions.rejection.cause} "
            f"(`llamad restart {model.name}` tries them again)"
        )
    if in_file or not run:
        return in_file
    if run.launch.why_cpu:
        return f'it runs on the CPU, because {run.launch.why_cpu}, or set gpu = "none"'
    return run.spill or run.warning


def outdated(model: Model) -> str | None:
    """Return what has changed since it started, and applies only at its next start."""
    run, compiled, installed = model.run, model.versions.compiled, model.versions.installed
    if not run:
        return None
    for path, then in run.stamps.items():
        if compiled and path in compiled.inputs and as_recorded(compiled.inputs[path]) != then:
            return f"{path} has changed"
    if installed and installed.process != run.launch.process and not model.is_restart_pending:
        return "llamad or llama.cpp has changed"
    return None

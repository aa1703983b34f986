"""The one list of reasons why a model cannot start, as far as they can be told without I/O.

The scheduler reads it before anything leaves for a request, and admission reads it before every start.
"""

from collections.abc import Iterable
from pathlib import Path

from llamad.policy.faults import Fault, FaultKind
from llamad.policy.states import Failed, Model
from llamad.policy.wording import file_problem
from llamad.problems import did_you_mean

# For this long after a failed load, requests get its cause, and no healthy model makes way for another try.
FAILED_SECONDS = 60


def start_blocker(model: Model, folder: Path, known: Iterable[str]) -> Fault | None:
    """Return why nobody can start it. `known` are the names of the models that there are."""
    versions, launch = model.versions, model.versions.installed
    if model.hold:
        return model.hold
    if versions.is_deleted or not (versions.is_found or launch):
        guess = did_you_mean(model.name, (name for name in known if name != model.name))
        return _in_settings(f"there is no {folder / model.name}.toml; " + (guess or 'create it, with model = "FILE"'))
    if not launch or versions.is_stuck:
        return _in_settings(file_problem(model) or "its file is still being written")
    if launch.remote:
        return _in_settings(f"{launch.remote['url']} serves it, so there is nothing to start")
    if launch.download:
        message = versions.download_problem or f"it is not downloaded; run `llamad pull {model.name}`"
        return Fault(FaultKind.DOWNLOAD, message)
    if versions.compiled and versions.compiled.card_fault:  # the installed files may name another card by now
        return Fault(FaultKind.CARD, versions.compiled.card_fault)
    return None


def request_blocker(model: Model, waiting_since: float, now: float) -> Fault | None:
    """Return why a request cannot start it, although an administrator could try."""
    file, launch, state = model.versions.file, model.versions.installed, model.state
    if not (file and launch):
        return None
    if not (file.compiled.launch or file.last_good):  # even its last good settings would not work now
        return _in_settings(file_problem(model) or "its file cannot be used")
    if not launch.serving.on_demand:
        return _in_settings(f"it has on-demand = false; `llamad start {model.name}` starts it")
    if isinstance(state, Failed) and state.fault and state.version == launch.version:
        if state.run and state.run.loaded_at:
            return None
        # What was refused may be possible a moment later, so only the requests that waited for that start hear of it.
        is_lasting = state.fault.kind in (FaultKind.CRASH, FaultKind.BAD_LOAD) and now < state.at + FAILED_SECONDS
        return state.fault if is_lasting or waiting_since <= state.at else None
    return None


def _in_settings(message: str) -> Fault:
    return Fault(FaultKind.SETTINGS, message)

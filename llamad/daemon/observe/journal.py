"""Says in the log what happens to each model, and keeps the latest lines for the dashboard."""

import logging
from collections import deque
from collections.abc import Callable

from llamad.control.text import ready_line
from llamad.control.types import Event
from llamad.launch.launch import Launch
from llamad.policy.states import (
    Admitting,
    BackingOff,
    Draining,
    Model,
    Running,
    Starter,
    Starting,
    Stopped,
    Stopping,
    Why,
)
from llamad.policy.wording import file_problem, problem
from llamad.tasks import now

log = logging.getLogger(__name__)

MAX_EVENTS = 50
_EVICTIONS = {Why.ROOM: "to make room for {}", Why.IDLE: "because it is idle", Why.LIMIT: "to keep to max-loaded"}


class Journal(logging.Handler):
    def __init__(self, url_of: Callable[[Launch], str]) -> None:
        super().__init__()
        self._url_of = url_of
        self._recent: deque[Event] = deque(maxlen=MAX_EVENTS)

    def emit(self, record: logging.LogRecord) -> None:
        level = "error" if record.levelno >= logging.ERROR else record.levelname.lower()
        self._recent.append(Event(time=round(record.created, 3), level=level, text=record.getMessage()[:1000]))

    def recent(self) -> list[Event]:
        return list(self._recent.copy())  # a compiler's thread may log meanwhile

    def ready_line(self, model: Model) -> str | None:
        launch = model.run.launch if model.run else None
        return ready_line(launch.served_as, self._url_of(launch), problem(model)) if launch else None

    def observe(self, before: Model, after: Model) -> None:
        for what in (_blocker, _removal, file_problem, _rollback, _kill, _setback, _failure):
            if (line := what(after)) and line != what(before):
                log.log(logging.INFO if what in (_blocker, _removal) else logging.ERROR, "%s: %s", after.name, line)
        if after.run and after.run.loaded_at and before.run and not before.run.loaded_at:
            log.log(logging.WARNING if problem(after) else logging.INFO, "%s: %s", after.name, self.ready_line(after))
        if line := _change_of_state(before, after):
            log.info("%s: %s", after.name, line)


def _change_of_state(before: Model, after: Model) -> str | None:
    match before.state, after.state:
        case Admitting(), Starting(by=by):
            return "starting for a request" if by is Starter.REQUEST else "starting"
        case (Running(), Draining(why=Why.EDIT)) | (Starting(), Stopping(why=Why.EDIT)):
            return "its settings changed; restarting it once it is idle"
        case Draining(why=why, successor=successor), Stopping() if why in _EVICTIONS:
            return "stopping it " + _EVICTIONS[why].format(successor)
        case Draining(why=why), Running() if why not in _EVICTIONS and not after.setback:
            return "it goes on running, since the reason to end it has passed"
        case Stopping(run=run), Stopped() if run:
            return "stopped"
        case earlier, BackingOff(until=until) if not isinstance(earlier, BackingOff):
            return f"crash {after.crashes} in a row; starting it again in {until - now():.0f} s"
    return None


def _blocker(model: Model) -> str | None:
    return model.state.blocker.message if isinstance(model.state, Admitting) and model.state.blocker else None


def _removal(model: Model) -> str | None:
    file = model.versions.file
    cause = "its trials are over" if file and file.is_trial else "its file is gone"
    return f"{cause}; removing it" if model.versions.is_deleted else None


def _rollback(model: Model) -> str | None:
    rejection = model.versions.rejection
    return f"its new settings failed, so it goes back to the previous ones: {rejection.cause}" if rejection else None


def _kill(model: Model) -> str | None:
    return "killing it, because it no longer works" if model.run and model.run.killed_for else None


def _setback(model: Model) -> str | None:
    return f"{model.setback.message}; it goes on running for now" if model.setback else None


def _failure(model: Model) -> str | None:
    return f"failed: {model.failure.fault.message}" if model.failure and model.failure.fault else None

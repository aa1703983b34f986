"""The reasons for which models are held stopped: a pause, the machine's sleep, a measurement and the daemon's exit."""

import logging

from llamad import stored
from llamad.daemon.models.registry import Models
from llamad.layout import Layout
from llamad.policy import events
from llamad.policy.faults import EXITING, MEASURED, PAUSED, Fault
from llamad.writing import write

log = logging.getLogger(__name__)

# The two pauses are apart, so that waking from sleep does not end a user's own.
USER_PAUSE, SLEEP, EXIT = "user", "sleep", "exit"
_PAUSES = {USER_PAUSE, SLEEP}


def measuring(name: str) -> str:
    return f"measuring {name}"


class Holds:
    """A held model drains and stops. If it was pinned, it starts again when the last hold on it is released."""

    def __init__(self, layout: Layout, models: Models) -> None:
        self._file, self._models = layout.pauses, models
        self._held = set(stored.load(self._file, list[str]) or [])

    @property
    def is_paused(self) -> bool:
        return bool(self._held & _PAUSES)

    def on(self, name: str) -> Fault | None:
        if EXIT in self._held:
            return EXITING
        if self.is_paused:
            return PAUSED
        return MEASURED if measuring(name) in self._held else None

    def take(self, hold: str) -> None:
        self._change(self._held | {hold})

    def release(self, hold: str) -> None:
        self._change(self._held - {hold})

    def _change(self, held: set[str]) -> None:
        pauses_changed, self._held = (held ^ self._held) & _PAUSES, held
        if pauses_changed:
            try:
                write({self._file: (stored.encode(sorted(held & _PAUSES)), 0o600)})
            except OSError as error:
                log.warning("cannot record the pause, so a restart of llamad would undo the change: %s", error)
        for model in self._models:
            if model.hold != self.on(model.name):
                self._models.post(model.name, events.HoldChanged(self.on(model.name)))
        self._models.changed.notify()

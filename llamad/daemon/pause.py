"""Giving the cards back, for a game or for the machine's sleep."""

import asyncio
import contextlib
import json
import logging

from llamad.daemon.runner import Runner, RunnerError, Verb
from llamad.daemon.state import State
from llamad.writing import write

log = logging.getLogger(__name__)


class Pause:
    """It lasts while any reason does, so that waking from sleep does not end a user's own pause."""

    def __init__(self, state: State, runner: Runner) -> None:
        self._state, self._runner = state, runner
        self._file = state.layout.runtime / "paused.json"
        self._pinned: set[str] = set()
        with contextlib.suppress(OSError, ValueError, TypeError):
            state.paused, self._pinned = map(set, json.loads(self._file.read_bytes()))

    def _save(self) -> None:
        with contextlib.suppress(OSError):
            write({self._file: (json.dumps([sorted(self._state.paused), sorted(self._pinned)]), 0o600)})
        self._state.notify()

    async def _command(self, verb: Verb, name: str) -> bool:
        try:
            return await self._runner.command(verb, name)
        except RunnerError as error:
            log.error("%s: cannot %s it: %s", name, verb, error)
            return False

    async def pause(self, reason: str) -> list[str]:
        """Returns when every model has drained and stopped, with those that `resume` will start."""
        if not self._state.paused:
            log.info("pausing: every model stops once its requests have finished")
        running = [model for model in self._state.models.values() if model.alive or model.unit.queued]
        self._state.paused.add(reason)
        self._pinned |= {model.name for model in running if not model.on_demand}
        self._save()
        await asyncio.gather(*(self._command("stop", model.name) for model in running))
        return sorted(self._pinned)

    def forget(self, name: str) -> None:
        """An administrator has stopped it, so it stays stopped."""
        if name in self._pinned:
            self._pinned.discard(name)
            self._save()

    async def start_when_allowed(self, name: str) -> None:
        if self._state.why_nothing_starts():
            self._pinned.add(name)
            self._save()
        else:
            await self._command("start", name)

    async def resume(self, reason: str) -> dict[str, bool]:
        """Returns when the pinned models answer, with whether each does."""
        self._state.paused.discard(reason)
        names = []
        if not self._state.why_nothing_starts():
            names = sorted(self._pinned & {model.name for model in self._state.listed()})
            log.info("resuming")
            self._pinned = set()
        self._save()
        return dict(zip(names, await asyncio.gather(*(self._command("start", name) for name in names)), strict=True))

"""What a unit's hooks ask of the daemon. The foreground runner asks the same, without the socket."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any

from llamad.control.client import HOOKS
from llamad.daemon.api.varlink import Peer, Service, standard_error
from llamad.daemon.capacity.leases import LeaseTable
from llamad.daemon.models.registry import Models
from llamad.daemon.observe.journal import Journal
from llamad.daemon.observe.tally import Tallies
from llamad.launch.launch import Launch
from llamad.llamacpp.server import COUNTER_NAMES
from llamad.policy import events
from llamad.policy.states import Admitting, Failed, Question, Starting, Stopped, Stopping
from llamad.runners.base import Runner
from llamad.runners.systemd import SystemdRunner
from llamad.tasks import now

_CANCELLED_SECONDS = 0.5


class Hooks:
    def __init__(self, models: Models, runner: Runner, leases: LeaseTable, tallies: Tallies, journal: Journal) -> None:
        self._models, self._runner, self._leases = models, runner, leases
        self._tallies, self._journal = tallies, journal

    async def admit(self, name: str) -> Launch | None:
        """Return once the start is decided, with its launch unless it was refused."""
        await self._runner.catch_up(name)
        while True:
            self._models.post(name, events.AdmissionAsked())
            state = (await self._models.until(name, lambda model: model.question is Question.NONE)).state
            if not isinstance(state, Stopped | Stopping | Admitting):
                return state.run.launch if isinstance(state, Starting) else None
            # The start was cancelled. One that follows at once would take this question's answer for its own.
            await asyncio.sleep(_CANCELLED_SECONDS)
            await self._runner.catch_up(name)
            if not self._models[name].unit.queued:
                return None

    async def loaded(self, name: str) -> str | None:
        """Return once the server is ready for requests, with its unit's status line."""
        self._models.post(name, events.ServerAnswered())
        model = await self._models.until(
            name, lambda model: not (isinstance(model.state, Starting) and not model.state.run.loaded_at)
        )
        return self._journal.ready_line(model)

    async def release(self, name: str) -> tuple[bool, float | None]:
        """Wait up to a second for the gateways. Returns whether one still holds it, and what is left of its drain."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._leases.until_released(name), 1)
        state = self._models[name].state
        deadline = state.deadline if isinstance(state, Stopping) else None
        return self._leases.is_leased(name), None if deadline is None else max(deadline - now(), 0)

    async def ended(self, name: str, counters: Mapping[str, float]) -> str | None:
        """Return why the server failed, or None if it was stopped on purpose."""
        self._tallies.update(name, self._models[name].invocation, counters)
        model = await self._models.until(
            name, lambda model: not (isinstance(model.state, Failed) and not model.state.fault)
        )
        return model.failure.fault.message if model.failure and model.failure.fault else None


class HookApi:
    """The methods of the socket that only the units' hooks can reach."""

    def __init__(self, hooks: Hooks, runner: SystemdRunner) -> None:
        self._hooks, self._runner = hooks, runner
        self.service = Service(HOOKS, [self.admit, self.loaded, self.release, self.ended])

    async def _authorize(self, peer: Peer, name: str) -> None:
        """A hook shares its model's sandbox and user, so only systemd's own record tells them apart."""
        if not await self._runner.is_hook(name, peer.pid):
            raise standard_error("PermissionDenied")

    async def admit(self, peer: Peer, name: str) -> dict[str, Any]:
        if peer.uid:
            raise standard_error("PermissionDenied")
        await self._hooks.admit(name)
        return {}

    async def loaded(self, peer: Peer, name: str) -> dict[str, Any]:
        await self._authorize(peer, name)
        return {"line": await self._hooks.loaded(name)}

    async def release(self, peer: Peer, name: str) -> dict[str, Any]:
        await self._authorize(peer, name)
        held, seconds_left = await self._hooks.release(name)
        return {"held": held, "seconds_left": seconds_left}

    async def ended(self, peer: Peer, name: str, counters: dict[str, Any]) -> dict[str, Any]:
        await self._authorize(peer, name)
        # The model can write the file that these come from.
        numbers = {key: counters[key] for key in COUNTER_NAMES if type(counters.get(key)) is float}
        numbers = {key: value for key, value in numbers.items() if 0 <= value < 1e18}
        return {"cause": await self._hooks.ended(name, numbers)}

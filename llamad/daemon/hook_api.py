"""The methods of the socket that only the units' hooks can reach."""

import asyncio
from typing import Any

from llamad.control.client import HOOKS
from llamad.daemon.admission import Admission
from llamad.daemon.lifecycle import Lifecycle
from llamad.daemon.scheduler import Scheduler
from llamad.daemon.systemd_runner import SystemdRunner
from llamad.daemon.varlink import Peer, Service, standard_error
from llamad.llamacpp.server import COUNTER_NAMES
from llamad.tasks import spawn


class HookApi:
    def __init__(self, admission: Admission, lifecycle: Lifecycle, runner: SystemdRunner, scheduler: Scheduler) -> None:
        self._admission, self._lifecycle, self._runner, self._scheduler = admission, lifecycle, runner, scheduler

    def service(self) -> Service:
        return Service(HOOKS, [self.admit, self.loaded, self.release, self.ended])

    async def _authorize(self, peer: Peer, name: str) -> None:
        """A hook shares its model's sandbox and user, so only systemd's own record tells them apart."""
        if not await self._runner.is_hook(name, peer.pid):
            raise standard_error("PermissionDenied")

    async def admit(self, peer: Peer, name: str) -> dict[str, Any]:
        if peer.uid:
            raise standard_error("PermissionDenied")
        await self._runner.catch_up(name)
        await asyncio.shield(spawn(self._admission.admit(name)))
        return {}

    async def loaded(self, peer: Peer, name: str) -> dict[str, Any]:
        await self._authorize(peer, name)
        return {"line": await self._lifecycle.loaded(name)}

    async def release(self, peer: Peer, name: str) -> dict[str, Any]:
        await self._authorize(peer, name)
        return {"held": not await self._scheduler.wait_until_released(name, 1)}

    async def ended(self, peer: Peer, name: str, on_purpose: bool, counters: dict[str, Any]) -> dict[str, Any]:
        await self._authorize(peer, name)
        # The model can write the file that these come from.
        numbers = {key: counters[key] for key in COUNTER_NAMES if type(counters.get(key)) is float}
        numbers = {key: value for key, value in numbers.items() if 0 <= value < 1e18}
        return {"line": await self._lifecycle.ended(name, on_purpose, numbers)}

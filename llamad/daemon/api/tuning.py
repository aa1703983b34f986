"""The methods of the control socket that `llamad tune`, `bench` and `fit` use."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from llamad.compiler import rpc
from llamad.control.client import INTERFACE, CallError
from llamad.control.types import Measurement, TunedModel
from llamad.daemon.api.access import Access, failed
from llamad.daemon.api.varlink import Peer, standard_error
from llamad.daemon.jobs.trials import Trials
from llamad.daemon.models.workers import Workers
from llamad.layout import Layout
from llamad.problems import Invalid

_MAX_DEPTH = 1 << 20


class TuningApi:
    def __init__(self, layout: Layout, access: Access, trials: Trials, workers: Workers) -> None:
        self._layout, self._access, self._trials, self._workers = layout, access, trials, workers
        self.methods = [self.begin_trials, self.measure, self.find_workers]

    async def begin_trials(
        self, peer: Peer, name: str, interrupt: bool = False
    ) -> AsyncGenerator[tuple[TunedModel, bool], None]:
        self._access.authorize(peer)
        model = await self._access.model(name)
        if not model.is_at_rest and not interrupt:
            raise CallError(f"{INTERFACE}.Running", {"name": name})
        try:
            await self._workers.look(name)
            async with self._trials.session(name) as described:
                yield described, True
                await asyncio.Future()  # until the caller leaves
        except Invalid as fault:
            raise failed(name, str(fault)) from None

    async def measure(self, peer: Peer, options: dict[str, Any], depth: int, seconds: int) -> Measurement:
        self._access.authorize(peer)
        if not (0 < depth <= _MAX_DEPTH and 0 < seconds <= _MAX_DEPTH):
            raise standard_error("InvalidParameter", parameter="depth")
        try:
            return await self._trials.measure({key: str(value) for key, value in options.items()}, depth, seconds)
        except Invalid as fault:
            raise failed("the trial", str(fault)) from None

    async def find_workers(self, peer: Peer, name: str) -> dict[str, Any]:
        model = await self._access.model(name)
        is_unknown = model.launch and rpc.unknown(model.launch.workers, self._layout)
        if is_unknown and (fault := await self._workers.look(name)):
            raise failed(name, fault.message)
        return {}

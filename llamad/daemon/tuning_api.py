"""The methods of the control socket that `llamad tune`, `bench` and `fit` use."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from llamad.compiler import rpc
from llamad.control.client import INTERFACE, CallError
from llamad.control.types import Measurement, TunedModel
from llamad.daemon.access import Access, failed
from llamad.daemon.state import State
from llamad.daemon.trials import Trials
from llamad.daemon.varlink import Peer, standard_error
from llamad.daemon.workers import Workers
from llamad.problems import Invalid

_MAX_DEPTH = 1 << 20


class TuningApi:
    def __init__(self, state: State, access: Access, trials: Trials, workers: Workers) -> None:
        self._state, self._access, self._trials, self._workers = state, access, trials, workers
        self.methods = [self.begin_trials, self.measure, self.find_workers]

    async def begin_trials(
        self, peer: Peer, name: str, interrupt: bool = False
    ) -> AsyncGenerator[tuple[TunedModel, bool], None]:
        self._access.authorize(peer)
        model = await self._access.model(name)
        if (model.alive or model.unit.queued) and not interrupt:
            raise CallError(f"{INTERFACE}.Running", {"name": name})
        try:
            await self._workers.look(model)
            async with self._trials.session(model) as tunable:
                yield tunable, True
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
        if model.launch and rpc.unknown(model.launch.workers, self._state.layout):
            await self._workers.look(model)
            if model.worker_problem:
                raise failed(name, model.worker_problem)
        return {}

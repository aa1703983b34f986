"""The status that clients see. However many ask, each model and card is read once for them all."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any

from llamad.compiler import rpc
from llamad.control.types import ModelStatus, Status
from llamad.daemon.context_store import ContextStore
from llamad.daemon.events import Events
from llamad.daemon.ledger import Ledger
from llamad.daemon.model_report import model_status
from llamad.daemon.runner import Phase
from llamad.daemon.sampler import PATIENCE_SECONDS, SECOND_READING_SECONDS
from llamad.daemon.samplers import Samplers
from llamad.daemon.sessions import Sessions
from llamad.daemon.state import Model, State
from llamad.hardware import host
from llamad.hardware.machine import MACHINE
from llamad.hardware.reading import Reading
from llamad.hardware.status import gpu_statuses
from llamad.llamacpp.process import POLL_SECONDS
from llamad.memory.cards import Card
from llamad.tasks import in_thread, spawn

# What a frame waits for answers. Those that come later make a frame of their own.
_FRAME_SECONDS = 0.06
_LOADING_SECONDS = 0.5


class Report:
    def __init__(
        self, state: State, ledger: Ledger, events: Events, samplers: Samplers, sessions: Sessions, store: ContextStore
    ) -> None:
        self._state, self._ledger, self._events = state, ledger, events
        self._samplers, self._sessions, self._store = samplers, sessions, store
        self._cpu = host.CpuMeter()
        self._cards: list[Card] = []
        self._readings: dict[str, Reading] = {}
        self._cards_read: asyncio.Task[None] | None = None
        self._cards_due = 0.0

    async def status(self) -> Status:
        self._begin_readings()
        await self._wait(PATIENCE_SECONDS)
        if self._cards_read and not self._cards_due:  # the first time, there are no earlier values to give
            await asyncio.wait([self._cards_read], timeout=5)
        return self._status()

    async def watch(self) -> AsyncGenerator[Status, None]:
        while True:
            changed = self._state.next_change()
            self._begin_readings()
            if not await self._wait(_FRAME_SECONDS):
                yield self._status()
                await self._wait(PATIENCE_SECONDS - _FRAME_SECONDS)
            yield self._status()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), self._until_due())
                await asyncio.sleep(0.05)  # one start is a burst of changes

    def _until_due(self) -> float:
        """Models that are due at about the same time share a frame."""
        now = time.monotonic()
        waits = [max(sampler.due - now, 0) for sampler in self._samplers.all() if not sampler.round]
        wait = max((wait for wait in waits if wait <= min(waits) + SECOND_READING_SECONDS + 0.1), default=POLL_SECONDS)
        is_loading = any(model.unit.phase is Phase.STARTING for model in self._state.models.values())
        return min(wait, _LOADING_SECONDS) if is_loading or self._state.downloads else wait

    def _begin_readings(self) -> None:
        for sampler in self._samplers.all():
            sampler.begin_if_due()
        if time.monotonic() >= self._cards_due and not self._cards_read:
            self._cards_read = spawn(self._read_cards())

    async def _wait(self, seconds: float) -> bool:
        """Says whether all have answered, except those that are known to be slow."""
        rounds = [sampler.round for sampler in self._samplers.all() if not sampler.slow]
        pending = list(filter(None, [*rounds, self._cards_read]))
        return not (pending and (await asyncio.wait(pending, timeout=seconds))[1])

    def _status(self) -> Status:
        total, used, _ = host.memory()
        problems = [problem.sentence() for problem in self._state.problems]
        return Status(
            host=os.uname().nodename,
            config_dir=str(self._state.layout.config),
            models=[self.model(model) for model in self._state.listed()],
            gpus=gpu_statuses(list(map(self._with_fault, self._cards)), self._readings, self._ledger.residents()),
            ram_total_bytes=total,
            ram_used_bytes=used,
            cpu_percent=self._cpu.percent(),
            problems=problems + [problem for problem in (MACHINE.fault, self._state.gateway_problem) if problem],
            gateway_url=self._state.gateway_url(),
            paused=bool(self._state.paused),
            downloads=list(self._state.downloads.values()),
            requests=list(self._sessions.recent),
            events=self._events.recent(),
        )

    def _with_fault(self, card: Card) -> Card:
        return replace(card, fault="does not answer") if rpc.worker_of(card) in self._state.workers_down else card

    def model(self, model: Model) -> ModelStatus:
        launch = model.current.launch if model.current else model.launch
        url, (waiting, _) = self._state.url(launch) if launch else None, self._sessions.waiting(model.name)
        return model_status(model, self._samplers.of(model), self._readings, url, waiting, self._store.of(model.name))

    async def _read_cards(self) -> None:
        try:
            cards = await self._ledger.cards()
            pids = [resident.pid for resident in self._ledger.residents() if resident.pid]
            self._cards, self._readings = cards, await in_thread(MACHINE.read, cards, pids) if cards else {}
        finally:
            self._cards_read, self._cards_due = None, time.monotonic() + 1

    async def pools(self) -> list[dict[str, Any]]:
        return [
            {
                "id": key,
                "other_bytes": pool.others,
                "swap_bytes": pool.swap,
                "models": [
                    {"name": name, "reserved_bytes": total, "firm_bytes": firm}
                    for name, (total, firm) in pool.held.items()
                ],
            }
            for key, pool in (await self._ledger.pools(await self._ledger.cards())).items()
        ]

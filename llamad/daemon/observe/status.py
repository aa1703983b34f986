"""The status that clients see. However many ask, each model and card is read once for them all."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from llamad.compiler import rpc
from llamad.control.types import ModelStatus, Status
from llamad.daemon.capacity.leases import LeaseTable, Wait
from llamad.daemon.capacity.ledger import Ledger
from llamad.daemon.capacity.scheduler import Scheduler
from llamad.daemon.conversations.keeper import Keeper
from llamad.daemon.gateway_socket import GatewaySocket
from llamad.daemon.jobs.downloads import Downloads
from llamad.daemon.models.holds import Holds
from llamad.daemon.models.registry import Models
from llamad.daemon.models.workers import Workers
from llamad.daemon.observe.journal import Journal
from llamad.daemon.observe.model_status import Surroundings, model_status
from llamad.daemon.observe.sampler import PATIENCE_SECONDS, SECOND_READING_SECONDS, Samplers
from llamad.daemon.observe.tally import Tallies
from llamad.daemon.sources.host import HostSettings
from llamad.hardware import host
from llamad.hardware.machine import MACHINE
from llamad.hardware.reading import Reading
from llamad.hardware.status import gpu_statuses
from llamad.llamacpp.process import POLL_SECONDS
from llamad.memory.cards import Card
from llamad.policy.states import Model, Starting
from llamad.tasks import first_of, in_thread, spawn

# What a frame waits for answers. Those that come later make a frame of their own.
_FRAME_SECONDS = 0.06
_LOADING_SECONDS = 0.5


@dataclass
class StatusReporter:
    models: Models
    settings: HostSettings
    holds: Holds
    ledger: Ledger
    leases: LeaseTable
    scheduler: Scheduler
    keeper: Keeper
    downloads: Downloads
    workers: Workers
    gateway: GatewaySocket
    samplers: Samplers
    tallies: Tallies
    journal: Journal

    def __post_init__(self) -> None:
        self._cpu = host.CpuMeter()
        self._cards: list[Card] = []
        self._readings: dict[str, Reading] = {}
        self._cards_read: asyncio.Task[None] | None = None
        self._cards_due = 0.0
        self._progress: dict[str, float] = {}  # by invocation

    async def status(self) -> Status:
        self._begin_readings()
        await self._wait(PATIENCE_SECONDS)
        if self._cards_read and not self._cards_due:  # the first time, there are no earlier values to give
            await asyncio.wait([self._cards_read], timeout=5)
        return self._status()

    async def watch(self) -> AsyncGenerator[Status, None]:
        while True:
            changes = [part.changed.next() for part in (self.models, self.settings, self.downloads)]
            self._begin_readings()
            if not await self._wait(_FRAME_SECONDS):
                yield self._status()
                await self._wait(PATIENCE_SECONDS - _FRAME_SECONDS)
            yield self._status()
            if await first_of(*changes, timeout=self._until_due()):
                await asyncio.sleep(0.05)  # one start is a burst of changes

    def _until_due(self) -> float:
        """Models that are due at about the same time share a frame."""
        now = time.monotonic()
        waits = [max(sampler.due - now, 0) for sampler in self.samplers.all() if not sampler.round]
        wait = max((wait for wait in waits if wait <= min(waits) + SECOND_READING_SECONDS + 0.1), default=POLL_SECONDS)
        is_loading = any(isinstance(model.state, Starting) for model in self.models)
        return min(wait, _LOADING_SECONDS) if is_loading or self.downloads.under_way else wait

    def _begin_readings(self) -> None:
        for sampler in self.samplers.all():
            sampler.begin_if_due()
        if time.monotonic() >= self._cards_due and not self._cards_read:
            self._cards_read = spawn(self._read_cards())

    async def _wait(self, seconds: float) -> bool:
        """Wait for the readings. Returns whether all have answered, except those that are known to be slow."""
        rounds = [sampler.round for sampler in self.samplers.all() if not sampler.slow]
        pending = list(filter(None, [*rounds, self._cards_read]))
        return not (pending and (await asyncio.wait(pending, timeout=seconds))[1])

    def _status(self) -> Status:
        total, used, _ = host.memory()
        problems = [problem.sentence() for problem in self.settings.problems]
        waits, invocations = self.leases.waits(), {model.invocation for model in self.models}
        self._progress = {key: shown for key, shown in self._progress.items() if key in invocations}
        return Status(
            host=os.uname().nodename,
            config_dir=str(self.settings.config.source.path.parent),
            models=[self.model(model, waits) for model in self.models.listed()],
            gpus=gpu_statuses(list(map(self._with_fault, self._cards)), self._readings, self.ledger.residents()),
            ram_total_bytes=total,
            ram_used_bytes=used,
            cpu_percent=self._cpu.percent(),
            problems=problems + [problem for problem in (MACHINE.fault, self.gateway.problem) if problem],
            gateway_url=self.gateway.url(),
            paused=self.holds.is_paused,
            downloads=list(self.downloads.under_way.values()),
            requests=list(self.leases.recent),
            events=self.journal.recent(),
        )

    def _with_fault(self, card: Card) -> Card:
        return replace(card, fault="does not answer") if rpc.worker_of(card) in self.workers.down else card

    def model(self, model: Model, waits: Mapping[str, Wait]) -> ModelStatus:
        around = Surroundings(
            self.samplers.of(model),
            self._readings,
            self.gateway.url_of(model.launch) if model.launch else None,
            waits[model.name].requests if model.name in waits else 0,
            self.scheduler.reasons.get(model.name),
            self.leases.active(model.name),
            self.keeper.store.of(model.name),
            self.keeper.limit_of(model),
            self.tallies.totals(model.name),
        )
        status = model_status(model, around)
        # The kernel can drop pages that a load has taken in, and a bar must not go backwards.
        if status["load_progress"] is not None:
            shown = max(status["load_progress"], self._progress.get(model.invocation, 0))
            status["load_progress"] = self._progress[model.invocation] = shown
        return status

    async def _read_cards(self) -> None:
        try:
            cards = await self.ledger.cards()
            pids = [resident.pid for resident in self.ledger.residents() if resident.pid]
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
            for key, pool in (await self.ledger.pools(await self.ledger.cards())).items()
        ]

"""The status that clients see."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator

from llamad.control.types import ModelStatus, SlotStatus, Status
from llamad.daemon.ledger import Ledger
from llamad.daemon.runner import Phase
from llamad.daemon.sampler import Sampler
from llamad.daemon.state import Model, State
from llamad.daemon.tasks import in_thread, spawn
from llamad.engine.life import POLL_SECONDS
from llamad.hardware import host
from llamad.hardware.machine import MACHINE
from llamad.hardware.nvidia import Reading
from llamad.hardware.status import gpu_statuses
from llamad.plan.cards import Card


class Report:
    def __init__(self, state: State, ledger: Ledger) -> None:
        self._state, self._ledger = state, ledger
        self._samplers: dict[str, Sampler] = {}  # by invocation
        self._cards: list[Card] = []
        self._readings: dict[str, Reading] = {}
        self._cards_read: asyncio.Task[None] | None = None
        self._cards_due = 0.0

    async def status(self) -> Status:
        self._samplers = {
            run.invocation: self._samplers.get(run.invocation) or Sampler(run.launch, model.unit.pid)
            for model in self._state.models.values()
            if (run := model.current) and run.loaded_at and model.unit.pid
        }
        await asyncio.gather(self._refresh_cards(), *(sampler.refresh() for sampler in self._samplers.values()))
        total, used, _ = host.memory()
        problems = [problem.sentence() for problem in self._state.problems]
        return Status(
            config_dir=str(self._state.layout.config),
            models=[self.model(model) for model in self._state.listed()],
            gpus=gpu_statuses(self._cards, self._readings, self._ledger.residents()),
            ram_total_bytes=total,
            ram_used_bytes=used,
            problems=problems + ([MACHINE.fault] if MACHINE.fault else []),
        )

    async def watch(self) -> AsyncGenerator[Status, None]:
        while True:
            changed = self._state.next_change()
            yield await self.status()
            now = time.monotonic()
            waits = [sampler.due - now for sampler in self._samplers.values() if sampler.due > now]
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), max(waits, default=POLL_SECONDS))
            await asyncio.sleep(0.05)  # one start is a burst of changes

    async def _refresh_cards(self) -> None:
        if time.monotonic() >= self._cards_due and (not self._cards_read or self._cards_read.done()):
            self._cards_read = spawn(self._read_cards())
            await asyncio.wait([self._cards_read], timeout=2)

    async def _read_cards(self) -> None:
        cards = await self._ledger.cards()
        pids = [resident.pid for resident in self._ledger.residents() if resident.pid]
        self._cards, self._readings = cards, await in_thread(MACHINE.read, cards, pids) if cards else {}
        self._cards_due = time.monotonic() + 1

    async def pools(self) -> list[dict[str, object]]:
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

    def model(self, model: Model) -> ModelStatus:
        run, pid = model.current, model.unit.pid
        launch = run.launch if run else model.launch
        sampler = self._samplers.get(run.invocation) if run and pid else None
        rates = sampler.rates if sampler else {}
        slots = [
            SlotStatus(
                id=slot.id,
                phase=slot.phase,
                context_size=slot.context,
                decoded_tokens=slot.decoded,
                tokens_per_second=round(rates[slot.id], 1) if slot.id in rates else None,
            )
            for slot in (sampler.slots if sampler else [])
        ]
        unknown_rate = not slots or (not rates and any(slot["phase"] == "decode" for slot in slots))
        held = {card: found.by_process[pid] for card, found in self._readings.items() if pid in found.by_process}
        memory = host.process_memory(pid) if pid else None
        placement = launch.placement if launch else None
        moved_by_server = run and run.spill and placement and "fit" not in placement.options
        return ModelStatus(
            name=model.name,
            state=_state_word(model, sampler),
            problem=model.problem(),
            restart_pending=model.restart_pending,
            outdated=model.outdated(),
            url=launch.endpoint.url if launch else None,
            served_as=launch.served_as if launch else None,
            pid=pid or None,
            tokens_per_second=None if unknown_rate else round(sum(rates.values()), 1),
            slots=slots,
            queued=sampler.queued if sampler else None,
            context_size=slots[0]["context_size"] if slots else placement.context if placement else None,
            layers=placement.layers if placement else None,
            gpu_layers=placement.gpu_layers if placement and not moved_by_server else None,
            gpus=(launch.gpus if launch else []) or list(held),
            vram_bytes=sum(held.values()) if held else None,
            ram_bytes=memory.resident if memory else None,
            locked_bytes=memory.locked if memory else None,
        )


def _state_word(model: Model, sampler: Sampler | None) -> str:
    phase = model.unit.phase
    if phase is Phase.RUNNING:
        if sampler and sampler.asleep:
            return "asleep"
        working = sampler and (
            any(slot.phase != "idle" for slot in sampler.slots) if sampler.slots else sampler.running
        )
        return "busy" if working or (sampler and sampler.slow) else "idle"
    if phase is Phase.STOPPING and model.unit.result != "success":
        return Phase.FAILED.value
    return "invalid" if phase is Phase.STOPPED and not model.launch and model.problem() else phase.value

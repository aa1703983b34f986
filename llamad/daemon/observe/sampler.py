"""Readings of one running server, taken only when somebody asks and no more often than it can bear."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from llamad.daemon.models.registry import Models
from llamad.daemon.observe.tally import Tallies
from llamad.hardware import host
from llamad.launch.launch import Launch
from llamad.llamacpp import rates
from llamad.llamacpp.process import POLL_SECONDS
from llamad.llamacpp.rates import Prefill, Reading
from llamad.llamacpp.server import NoAnswer, Slot
from llamad.policy.states import Model
from llamad.servers.kinds import client_of
from llamad.tasks import in_thread, spawn

# With no recent reading to compare, a second one this much later gives the rate.
SECOND_READING_SECONDS = 0.4
PATIENCE_SECONDS = 0.6
_IDLE_CPU_SECONDS = 0.03


@dataclass(frozen=True)
class Sample:
    slots: list[Slot] = field(default_factory=list)
    slot_rates: dict[int, float] = field(default_factory=dict)
    decode_rate: float | None = None
    prefill_rate: float | None = None
    running: int = 0
    queued: int | None = None
    asleep: bool = False


class Sampler:
    def __init__(self, launch: Launch, pid: int, on_counters: Callable[[Mapping[str, float], float], None]) -> None:
        self._server = client_of(launch, pid, timeout=30)
        self._pid, self._on_counters = pid, on_counters
        self._cpu = -1.0
        self._reading: Reading | None = None
        self._prefills: dict[int, Prefill] = {}
        self._began = 0.0
        self.round: asyncio.Task[None] | None = None
        self.due = 0.0
        self.sample = Sample()

    @property
    def slow(self) -> bool:
        """Older builds do not answer until the batch that they are working on is done."""
        return self.round is not None and time.monotonic() - self._began >= PATIENCE_SECONDS

    def begin_if_due(self) -> None:
        if not self.round and time.monotonic() >= self.due:
            self._began, self.round = time.monotonic(), spawn(self._round())

    async def _round(self) -> None:
        try:
            self.sample = await in_thread(self._read)
            if self._reading and self._reading.counters:
                self._on_counters(self._reading.counters, self._began)
        finally:
            self.round, self.due = None, time.monotonic() + POLL_SECONDS

    def _read(self) -> Sample:
        with contextlib.suppress(NoAnswer):
            if self._server.asleep():
                self._reading = None
                return Sample(queued=0, asleep=True)
        last = self.sample
        if self._server.endpoint.sleeps and not self._has_worked() and not (last.running or last.slot_rates):
            # A question would count as use, and it would never fall asleep.
            return replace(last, decode_rate=0, prefill_rate=0, asleep=False)
        before = self._reading if self._reading and time.monotonic() - self._reading.time < 4 * POLL_SECONDS else None
        metrics = None
        with contextlib.suppress(NoAnswer):
            metrics = self._server.metrics()
        counters = metrics.counters if metrics else {}
        now = self._take(counters)
        decoding = rates.decode_rates(before, now)
        total = rates.decode_total(before, now, decoding)
        self._prefills = rates.follow_prefill(self._prefills if before else {}, now)
        sample = Sample(now.slots, decoding, total, self._prefill_rate(before, now))
        if metrics:
            sample = replace(sample, running=metrics.running, queued=metrics.queued)
        if total is None and now.slots:
            self.sample = sample  # the slots are news already
            time.sleep(SECOND_READING_SECONDS)
            first, now = now, self._take(counters)
            decoding = rates.decode_rates(first, now)
            sample = replace(sample, slots=now.slots, slot_rates=decoding)
            sample = replace(sample, decode_rate=rates.decode_total(first, now, decoding))
        self._reading = now
        prefilling = {slot: prefill.rate for slot, prefill in self._prefills.items() if prefill.rate}
        return replace(sample, slot_rates=prefilling | sample.slot_rates)

    def _take(self, counters: Mapping[str, float]) -> Reading:
        try:
            slots = self._server.slots()
        except NoAnswer:
            slots = []
        return Reading(time.monotonic(), slots, counters)

    def _prefill_rate(self, before: Reading | None, now: Reading) -> float | None:
        live = sum(prefill.rate or 0 for prefill in self._prefills.values())
        unknown = not now.slots or any(slot.phase == "prefill" for slot in now.slots)
        return live or rates.finished_speed(before, now, "prompt") or (None if unknown else 0)

    def _has_worked(self) -> bool:
        before, self._cpu = self._cpu, host.activity(self._pid).cpu_seconds
        return self._cpu - before > _IDLE_CPU_SECONDS


class Samplers:
    """One sampler for each running server, shared by all who look at it."""

    def __init__(self, models: Models, tallies: Tallies) -> None:
        self._tallies = tallies
        self._samplers: dict[str, Sampler] = {}
        models.observers.append(self._observe)

    def _observe(self, before: Model, after: Model) -> None:
        run, pid = after.run, after.unit.pid
        if pid != before.unit.pid or not run:
            self._samplers.pop(after.name, None)
        if run and run.loaded_at and pid and after.name not in self._samplers:
            on_counters = functools.partial(self._tallies.update, after.name, run.invocation)
            self._samplers[after.name] = Sampler(run.launch, pid, on_counters)

    def all(self) -> list[Sampler]:
        return list(self._samplers.values())

    def of(self, model: Model) -> Sampler | None:
        return self._samplers.get(model.name)

"""Readings of one running server, taken only when somebody asks and no more often than it can bear."""

import asyncio
import contextlib
import time

from llamad.daemon.tasks import in_thread, spawn
from llamad.engine.life import POLL_SECONDS
from llamad.engine.rates import Reading, decode_rates
from llamad.engine.server import NoAnswer, Server, Slot
from llamad.hardware import host
from llamad.plan.launch import Launch

# With no recent reading to compare, a second one this much later gives the rate.
_SECOND_READING_SECONDS = 0.4
_PATIENCE_SECONDS = 0.6
_IDLE_CPU_SECONDS = 0.03


class Sampler:
    def __init__(self, launch: Launch, pid: int) -> None:
        self._server = Server(launch.endpoint, launch.api_key, timeout=30)
        self._pid = pid
        self._cpu = -1.0
        self._reading: Reading | None = None
        self._round: asyncio.Task[None] | None = None
        self._began = 0.0
        self.due = 0.0
        self.rates: dict[int, float] = {}
        self.running = 0
        self.queued: int | None = None
        self.asleep = False

    @property
    def slots(self) -> list[Slot]:
        return self._reading.slots if self._reading else []

    @property
    def slow(self) -> bool:
        """Older builds do not answer until the batch that they are working on is done."""
        return self._round is not None and time.monotonic() - self._began >= _PATIENCE_SECONDS

    async def refresh(self) -> None:
        """Returns soon, with the earlier values if the server is slow."""
        now = time.monotonic()
        if not self._round and now >= self.due:
            self._began, self._round = now, spawn(self._sample())
        if self._round and not self.slow:
            await asyncio.wait([self._round], timeout=self._began + _PATIENCE_SECONDS - now)

    async def _sample(self) -> None:
        try:
            await in_thread(self._read)
        finally:
            self._round, self.due = None, time.monotonic() + POLL_SECONDS

    def _read(self) -> None:
        with contextlib.suppress(NoAnswer):
            self.asleep = self._server.asleep()
        if self.asleep:
            self._reading, self.rates, self.running, self.queued = None, {}, 0, 0
            return
        if self._server.endpoint.sleeps and not self._has_worked() and not self.rates and not self.running:
            return  # a question would count as use, and it would never fall asleep
        with contextlib.suppress(NoAnswer):
            self.running, self.queued = self._server.requests()
        try:
            self._read_slots()
        except NoAnswer:
            self._reading, self.rates = None, {}

    def _has_worked(self) -> bool:
        before, self._cpu = self._cpu, host.activity(self._pid).cpu_seconds
        return self._cpu - before > _IDLE_CPU_SECONDS

    def _take(self) -> Reading:
        slots = self._server.slots()
        return Reading(time.monotonic(), slots)

    def _read_slots(self) -> None:
        now = self._take()
        recent = self._reading and now.time - self._reading.time < 4 * POLL_SECONDS
        rates = decode_rates(self._reading if recent else None, now)
        if any(slot.phase == "decode" and slot.id not in rates for slot in now.slots):
            time.sleep(_SECOND_READING_SECONDS)
            before, now = now, self._take()
            rates = decode_rates(before, now) | rates
        decoding = {slot.id for slot in now.slots if slot.phase == "decode"}
        self._reading, self.rates = now, {slot: rate for slot, rate in rates.items() if slot in decoding}

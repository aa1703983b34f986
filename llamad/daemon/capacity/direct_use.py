"""Notices requests that reach an on-demand model past the gateway, as on its own port. Only the server can tell."""

import asyncio

from llamad.daemon.capacity.leases import LeaseTable
from llamad.daemon.models.registry import Models
from llamad.daemon.observe.sampler import Sampler, Samplers
from llamad.daemon.observe.tally import Tallies
from llamad.llamacpp.process import POLL_SECONDS
from llamad.policy.states import Model, Running
from llamad.tasks import Signal, now


class DirectUse:
    def __init__(self, models: Models, leases: LeaseTable, samplers: Samplers, tallies: Tallies) -> None:
        self._models, self._leases, self._samplers, self._tallies = models, leases, samplers, tallies
        self._busy_until: dict[str, float] = {}
        self._last_used: dict[str, float] = {}
        self._tokens: dict[str, float] = {}
        self.changed = Signal()

    def busy_until(self, name: str) -> float:
        return self._busy_until.get(name, 0)

    def last_used(self, name: str) -> float:
        return self._last_used.get(name, 0)

    def note_busy(self, name: str, seconds: float) -> None:
        self._busy_until[name], self._last_used[name] = now() + seconds, now()
        self.changed.notify()

    async def follow(self) -> None:
        """Take one round of readings, or wait until there is a model to read."""
        changed = self._models.changed.next()
        for table in (self._busy_until, self._last_used, self._tokens):
            for name in [name for name in table if not self._models[name].run]:
                del table[name]
        if not (watched := list(filter(_has_own_port, self._models))):
            await changed.wait()
            return
        await asyncio.gather(
            *(self._read(model.name, sampler) for model in watched if (sampler := self._samplers.of(model)))
        )
        await asyncio.sleep(POLL_SECONDS)

    async def _read(self, name: str, sampler: Sampler) -> None:
        through_gateway = self._leases.active(name)
        sampler.begin_if_due()
        if sampler.round:
            await asyncio.wait([sampler.round], timeout=POLL_SECONDS)
        through_gateway = max(through_gateway, self._leases.active(name))
        # An older build does not answer at all during a batch.
        requests = 1 if sampler.round else sampler.sample.running + (sampler.sample.queued or 0)
        totals = self._tallies.totals(name)
        tokens = totals.get("prompt_tokens", 0) + totals.get("generated_tokens", 0)
        if self._tokens.get(name, tokens) != tokens:
            self._last_used[name] = now()
        self._tokens[name] = tokens
        if requests > through_gateway:
            self.note_busy(name, 3 * POLL_SECONDS)  # the next reading comes before that
        elif self._busy_until.pop(name, None):
            self.changed.notify()


def _has_own_port(model: Model) -> bool:
    return isinstance(model.state, Running) and model.on_demand and bool(model.state.run.launch.endpoint.port)

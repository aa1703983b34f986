"""Keeps the conversations of all models: gives each running server its arranger, and deletes what is of no more use."""

import asyncio
import time
from dataclasses import dataclass

from llamad.control.conversations import LEAST_TOKENS, Arrangement
from llamad.control.types import RequestRecord
from llamad.daemon.capacity.leases import LeaseTable
from llamad.daemon.capacity.ledger import Ledger
from llamad.daemon.conversations import unnamed
from llamad.daemon.conversations.arranger import Arranger, Question, left_to_the_server
from llamad.daemon.conversations.mover import Mover, settings_key
from llamad.daemon.conversations.slots import ServerSlots
from llamad.daemon.conversations.store import ConversationStore
from llamad.daemon.models.registry import Models
from llamad.daemon.observe.tally import Tallies
from llamad.daemon.sources.host import HostSettings
from llamad.hardware import host
from llamad.launch.launch import Launch
from llamad.memory.placement import HOST
from llamad.policy.faults import EXITING
from llamad.policy.states import Model
from llamad.tasks import first_of, spawn

_RAM_MARGIN = 1 << 30


def _ram_needed(launch: Launch | None) -> int:
    use = launch.placement.uses.get(HOST) if launch and launch.placement else None
    return use.firm + use.pageable if use else 0


def _will_use(model: Model, arranger: Arranger) -> bool:
    """Return whether the model's next start could use what its present process saves."""
    return model.hold != EXITING and arranger.mover.key == settings_key(model.next_launch)


@dataclass
class Keeper:
    models: Models
    settings: HostSettings
    ledger: Ledger
    leases: LeaseTable
    tallies: Tallies
    store: ConversationStore

    def __post_init__(self) -> None:
        self._arrangers: dict[str, Arranger] = {}
        self._limits: dict[str, str | None] = {}
        self._not_reused: set[str] = set()
        self.leases.request_observers.append(self._note_request)

    def limit_of(self, model: Model) -> str | None:
        """Return why a model that keeps conversations loses some all the same."""
        if not (model.launch and model.launch.serving.context_key):
            return None
        not_reused = "this build of llama.cpp could not use the last conversation that was restored; a newer one may"
        return self._limits.get(model.name) or (not_reused if model.name in self._not_reused else None)

    def _arranger(self, model: Model) -> Arranger | None:
        if not ((run := model.run) and model.unit.pid and run.launch.serving.context_key):
            return None
        if model.name not in self._arrangers or self._arrangers[model.name].mover.run.invocation != run.invocation:
            demand = model.versions.need.demand if model.versions.need else None
            mover = Mover(run, model.unit.pid, demand, self.store, self.tallies, self._spare_ram, self._note_limit)
            self._arrangers[model.name] = Arranger(ServerSlots(mover))
        return self._arrangers[model.name]

    def _note_limit(self, name: str, limit: str | None) -> None:
        self._limits[name] = limit

    async def _spare_ram(self, launch: Launch) -> int:
        """Pages in RAM are charged to the unit that wrote them, so a limit on that unit rules them out."""
        if any(name.startswith("Memory") for name, _ in launch.process.sandbox.service):
            return 0
        pool = (await self.ledger.pools([]))[HOST]
        coming = max((_ram_needed(self.models[name].launch) for name in self.leases.waits()), default=0)
        return (pool.within_reach - pool.swap - _RAM_MARGIN - coming) // 2

    async def arrange(self, name: str, invocation: str, question: Question) -> Arrangement:
        model = self.models[name]
        if not (arranger := self._arranger(model)) or arranger.mover.run.invocation != invocation:
            return left_to_the_server()
        return await arranger.arrange(question, may_save=_will_use(model, arranger))

    async def before_start(self, launch: Launch) -> None:
        """Make the model's folder, and move conversations to disk if it needs the RAM that they are in."""
        if launch.serving.context_key:
            self.store.prepare(launch.name)
        total, used, _ = host.memory()
        lacking = (needed := _ram_needed(launch)) and needed + _RAM_MARGIN - (total - used)
        for saved in [saved for saved in self.store.saved if saved.in_ram]:
            if lacking > 0:
                await self.store.move_to_disk(saved)
                lacking -= saved.size

    async def restore(self, model: Model) -> None:
        if arranger := self._arranger(model):
            await unnamed.restore(arranger.slots)

    async def save_before_stop(self, model: Model) -> None:
        """The gateways have had theirs saved by now. A save goes on to its end even if the model stays."""
        if (arranger := self._arranger(model)) and _will_use(model, arranger):
            await asyncio.shield(spawn(unnamed.save(arranger.slots)))

    def _note_request(self, model: Model, record: RequestRecord) -> None:
        arranger, reused = self._arrangers.get(model.name), record["cached_tokens"]
        if not arranger or reused is None or record.get("cached_from") not in ("ram", "disk"):
            return
        if reused < LEAST_TOKENS:
            if arranger.mover.run.launch.serving.prefers_own_cache:
                self._not_reused.add(model.name)
            return
        self._not_reused.discard(model.name)
        totals = self.tallies.totals(model.name)
        seconds = reused * totals.get("prompt_seconds", 0) / max(totals.get("prompt_tokens", 0), 1)
        self.tallies.count(model.name, "contexts_reused")
        self.tallies.count(model.name, "saved_seconds", max(seconds - arranger.last_wait, 0))

    def _sweep(self) -> None:
        keys = {name: self._usable_keys(self.models[name]) for name in {saved.model for saved in self.store.saved}}
        now, max_age = time.time(), self.settings.config["max-age"]
        for saved in list(self.store.saved):
            if not 0 <= now - saved.used_at < max_age or saved.key not in keys[saved.model]:
                self.store.drop(saved)
        self.store.make_room()
        self._not_reused = {name for name in self._not_reused if self.models[name].is_listed}
        for table in (self._arrangers, self._limits):
            for name in [name for name in table if not self.models[name].is_listed]:
                del table[name]

    def _usable_keys(self, model: Model) -> set[str | None]:
        """A process that runs with earlier settings can still use what it has saved."""
        running = settings_key(model.run.launch, model.run.stamps) if model.run else None
        return {settings_key(model.versions.installed), running}

    async def keep_fresh(self) -> None:
        """Delete what has expired and what its model could no longer use, and wait until that can change."""
        self._sweep()
        first_end = self.store.saved[0].used_at + self.settings.config["max-age"] if self.store.saved else None
        changes = [part.changed.next() for part in (self.models, self.settings, self.store)]
        await first_of(*changes, timeout=first_end and min(first_end - time.time(), 60))

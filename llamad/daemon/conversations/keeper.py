"""Keeps conversations across a swap: saves a model's slots before it stops, and restores them once it has loaded."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from dataclasses import dataclass, field

import psutil

from llamad.control.types import RequestRecord
from llamad.daemon.capacity.leases import LeaseTable
from llamad.daemon.capacity.ledger import Ledger
from llamad.daemon.conversations.store import ConversationStore, Saved
from llamad.daemon.models.registry import Models
from llamad.daemon.observe.tally import Tallies
from llamad.daemon.sources.host import HostSettings
from llamad.hardware import host
from llamad.launch.launch import Launch
from llamad.llamacpp.estimate import context_bytes
from llamad.llamacpp.identity import identity_of
from llamad.llamacpp.server import NoAnswer, Server, Slot
from llamad.memory.placement import HOST
from llamad.policy.keeping import Experience, reused
from llamad.policy.states import Model, Run
from llamad.servers.kinds import client_of
from llamad.stored import digest
from llamad.tasks import first_of, in_thread, spawn

log = logging.getLogger(__name__)

_SAVE_SECONDS = 120
# This bounds each restore, and when the last may begin, since a start has to end within its unit's timeout.
_RESTORE_SECONDS = 60
_MAX_UNUSED = 3
_RAM_MARGIN = 1 << 30


def settings_key(launch: Launch | None, stamps: dict[str, list[int]] | None = None) -> str | None:
    """Return the digest of the options and files that its conversations depend on, or None if it keeps none."""
    if not (launch and launch.serving.context_key):
        return None
    return digest(launch.serving.context_key, stamps or launch.stamps)


def _ram_needed(launch: Launch | None) -> int:
    use = launch.placement.uses.get(HOST) if launch and launch.placement else None
    return use.firm + use.pageable if use else 0


@dataclass(frozen=True)
class _Habit:
    """How a model last had to make way."""

    requests: int = 0  # that it had served
    successor: str | None = None
    was_sudden: bool = False  # so a request waits for a save, however early that begins


@dataclass
class _Stay:
    """What has happened to the conversations of one running server."""

    name: str
    run: Run
    pid: int
    restored: list[Saved] = field(default_factory=list)
    tokens: int = 0  # in those
    adapters: object = None  # their scales at its start
    requests: int = 0
    last_request: float = 0
    judged: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    def server(self, timeout: float) -> Server:
        return client_of(self.run.launch, self.pid, timeout)

    def identity(self) -> str | None:
        """Return None if a file has changed since the run began, for then nobody knows which version it loaded."""
        found = identity_of(self.pid, self.run.launch.process.argv, self.run.launch.env, self.run.stamps)
        return digest(found) if found and not found.has_changed_since(self.run.began) else None


@dataclass
class Keeper:
    models: Models
    settings: HostSettings
    ledger: Ledger
    leases: LeaseTable
    tallies: Tallies
    store: ConversationStore

    def __post_init__(self) -> None:
        self._experience: dict[str | None, Experience] = defaultdict(Experience)  # by settings key
        self._stays: dict[str, _Stay] = {}
        self._habits: dict[str, _Habit] = defaultdict(_Habit)
        self.leases.request_observers.append(self._note_request)

    def _stay(self, model: Model) -> _Stay | None:
        if not ((run := model.run) and model.unit.pid and run.launch.serving.context_key):
            return None
        if model.name not in self._stays or self._stays[model.name].run.invocation != run.invocation:
            self._stays[model.name] = _Stay(model.name, run, model.unit.pid)
        return self._stays[model.name]

    def _prefill_seconds(self, name: str, tokens: int) -> float:
        totals = self.tallies.totals(name)
        return tokens * totals.get("prompt_seconds", 0) / max(totals.get("prompt_tokens", 0), 1)

    def before_start(self, launch: Launch) -> None:
        """Make the model's folder, and drop conversations that are in RAM which it needs."""
        if launch.serving.context_key:
            self.store.prepare(launch.name)
        total, used, _ = host.memory()
        lacking = (needed := _ram_needed(launch)) and needed + _RAM_MARGIN - (total - used)
        for saved in [saved for saved in self.store.saved if saved.in_ram]:
            if lacking > 0:
                self.store.drop(saved)
                lacking -= saved.size

    async def restore(self, model: Model) -> None:
        """Put saved conversations into the slots of a server that has had no request yet."""
        if not (stay := self._stay(model)):
            return
        launch, demand = stay.run.launch, model.versions.need and model.versions.need.demand
        server, deadline = stay.server(_RESTORE_SECONDS), time.monotonic() + _RESTORE_SECONDS
        if launch.serving.has_adapters:
            with contextlib.suppress(NoAnswer):
                stay.adapters = await in_thread(server.adapters)
        self._sweep()
        if not self.store.of(model.name):
            return
        key, real = settings_key(launch, stay.run.stamps), await in_thread(lambda: (stay.identity(), server.build()))
        for saved in self.store.of(model.name):
            if (saved.identity, saved.build) != real:
                self.store.drop(saved)
        context = (demand and demand.context) or (launch.placement and launch.placement.context) or 0
        for saved in reversed([saved for saved in self.store.of(model.name) if saved.key == key]):
            rank = len(stay.restored)
            # Slots that share one cache need room in it for the request that is coming.
            is_crowded = rank and (
                not demand or rank >= demand.slots or (demand.unified and 2 * (stay.tokens + saved.tokens) > context)
            )
            pays = self._experience[key].pays_to_restore(
                self._prefill_seconds(stay.name, saved.tokens), saved.size, rank
            )
            if pays and not is_crowded and time.monotonic() < deadline:
                await self._restore(stay, server, saved)

    async def _restore(self, stay: _Stay, server: Server, saved: Saved) -> None:
        slot, began = len(stay.restored), time.monotonic()
        try:
            if self.store.size_now(saved) != saved.size:
                raise NoAnswer("its file has changed")
            with self.store.lent(saved, psutil.Process(stay.pid).uids().effective) as name:
                if await in_thread(server.move_slot, slot, "restore", name) != saved.tokens:
                    raise NoAnswer("the server took only a part of it")
        except (NoAnswer, OSError, psutil.Error) as error:
            log.info("%s: dropping a saved conversation that could not be restored (%s)", stay.name, error)
            self.store.drop(saved)
            with contextlib.suppress(NoAnswer):
                await in_thread(server.move_slot, slot, "erase", "")
            return
        seconds = time.monotonic() - began
        self._experience[saved.key].measured("restore", saved.size, seconds)
        saved.cost, saved.twin = saved.cost + seconds, (stay.run.invocation, slot, None)
        stay.restored.append(saved)
        stay.tokens += saved.tokens

    def _note_request(self, model: Model, record: RequestRecord) -> None:
        """Record a finished request, and save the model's slots if it is now idle and likely to be swapped out."""
        if not (stay := self._stay(model)) or not (record["prompt_tokens"] or record["tokens"]):
            return
        stay.requests, stay.last_request = stay.requests + 1, time.monotonic()
        # Later requests find what the first ones left in the cache, which says nothing of the restore.
        if stay.judged < len(stay.restored) and record["cached_tokens"] is not None:
            self._judge(stay, record["cached_tokens"])
        if stay.requests == (habit := self._habits[model.name]).requests and not self.leases.active(model.name):
            spawn(self._save(stay, is_awaited=habit.was_sudden))

    def _judge(self, stay: _Stay, cached: int) -> None:
        index = reused([saved.tokens for saved in stay.restored], cached)
        if stay.requests == 1 or index is not None:
            newest = stay.restored[0]
            self._experience[newest.key].judged(newest.tokens, was_reused=index is not None, now=time.monotonic())
        if index is not None:
            saved = stay.restored.pop(index)
            self.tallies.count(stay.name, "contexts_reused")
            self.tallies.count(
                stay.name, "saved_seconds", max(self._prefill_seconds(stay.name, cached) - saved.cost, 0)
            )
            self.store.drop(saved)
            return
        stay.judged += 1
        for saved in stay.restored:
            saved.unused += 1 if stay.requests == 1 else 0
            if saved.unused >= _MAX_UNUSED:  # or every start would wait for it until it expires
                self.store.drop(saved)
            if stay.judged == len(stay.restored):
                saved.twin = None  # the slot may be another conversation's now, and the file is not used up

    async def save_before_stop(self, model: Model, successor: str | None, *, is_awaited: bool) -> None:
        """Save the slots of a model that has no request. A save goes on to its end even if the model stays."""
        if stay := self._stay(model):
            was_sudden = stay.turn.locked() or time.monotonic() - stay.last_request < 1
            self._habits[model.name] = _Habit(stay.requests, successor, was_sudden) if successor else _Habit()
            await asyncio.shield(spawn(self._save(stay, is_awaited=is_awaited, is_last=True)))

    async def _save(self, stay: _Stay, *, is_awaited: bool, is_last: bool = False) -> None:
        key, server = settings_key(stay.run.launch, stay.run.stamps), stay.server(timeout=5)
        async with stay.turn:
            with contextlib.suppress(NoAnswer):
                if await in_thread(server.asleep):  # its cache is gone
                    return
                with contextlib.suppress(NoAnswer):
                    self.tallies.update(stay.name, stay.run.invocation, (await in_thread(server.metrics)).counters)
                if stay.run.launch.serving.has_adapters and await in_thread(server.adapters) != stay.adapters:
                    return
                if key and key == settings_key(self.models[stay.name].next_launch):
                    slots = await in_thread(server.slots)
                    for slot in sorted(filter(_was_used, slots), key=lambda slot: slot.task or 0):
                        await self._save_slot(stay, key, slot, is_awaited=is_awaited, may_write=is_last)
                    for saved in self.store.of(stay.name)[: -len(slots)]:
                        self.store.drop(saved)

    async def _save_slot(self, stay: _Stay, key: str, slot: Slot, *, is_awaited: bool, may_write: bool) -> None:
        twin, experience = (stay.run.invocation, slot.id, slot.task), self._experience[key]
        for saved in self.store.of(stay.name):
            if saved.twin == twin:
                return
            if saved.twin and saved.twin[:2] == twin[:2]:  # the slot has moved on since
                self.store.drop(saved)
        need = self.models[stay.name].versions.need
        # A request can ask for other scales of the adapters, and a saved slot does not say which it had.
        if not (need and need.demand) or slot.adapters not in ([], stay.adapters):
            return
        counters = self.tallies.of_latest_process(stay.name)
        worked = int(counters.get("prompt_tokens", 0) + counters.get("generated_tokens", 0))
        tokens = min(worked + stay.tokens, slot.context) if slot.filled is None else slot.filled
        size = context_bytes(need.demand, tokens) + experience.extra_bytes
        in_ram, seconds = await self._ram_has_room(stay, size), self._prefill_seconds(stay.name, tokens)
        if not experience.pays_to_save(tokens, seconds, size, time.monotonic(), in_ram=in_ram, is_awaited=is_awaited):
            return
        if in_ram or (may_write and self.store.has_room(stay.name, size, in_ram=False)):
            self.store.make_room(0 if slot.filled is None else size)
            saved = Saved(stay.name, key, in_ram, twin=twin)
            await self._write(stay, saved, is_awaited=is_awaited)
            if saved.tokens:
                experience.extra_bytes = max(saved.size - context_bytes(need.demand, saved.tokens), 0)

    async def _ram_has_room(self, stay: _Stay, size: int) -> bool:
        """Pages in RAM are charged to the unit that wrote them, so a limit on that unit rules them out."""
        pool, successor = (await self.ledger.pools([]))[HOST], self._habits[stay.name].successor
        is_limited = any(name.startswith("Memory") for name, _ in stay.run.launch.process.sandbox.service)
        spare = pool.within_reach - pool.swap - _RAM_MARGIN - _ram_needed(self.models[successor or ""].launch)
        is_roomy = 2 * (self.store.ram_bytes() + size) <= spare
        return is_roomy and not is_limited and self.store.has_room(stay.name, size, in_ram=True)

    async def _write(self, stay: _Stay, saved: Saved, *, is_awaited: bool) -> None:
        assert saved.twin
        _, slot, task = saved.twin
        server, began = stay.server(_SAVE_SECONDS), time.monotonic()
        experience, failure = self._experience[saved.key], None

        def identity_if_unchanged() -> str | None:
            """The server puts a save off while a request has the slot, and then saves that request's conversation."""
            with contextlib.suppress(NoAnswer):
                if any(now[:2] == (slot, task) for now in server.slots()):
                    return stay.identity()
            return None

        try:
            with self.store.lent(saved, psutil.Process(stay.pid).uids().effective) as name:
                saved.tokens = await in_thread(server.move_slot, slot, "save", name)
        except (NoAnswer, OSError, psutil.Error) as error:
            failure = error
        seconds, saved.size = time.monotonic() - began, self.store.size_now(saved)
        self.tallies.count(stay.name, "context_bytes_written", saved.size)
        if not saved.in_ram:
            self.store.note_written(saved.size)
        identity, saved.build = await in_thread(lambda: (identity_if_unchanged(), server.build()))
        if identity and failure:
            log.info("%s: cannot save its conversation (%s), and will not try for an hour", stay.name, failure)
            experience.rest(time.monotonic())
        elif identity:
            experience.measured("save_to_ram" if saved.in_ram else "save_to_disk", saved.size, seconds)
        saved.cost, saved.identity = seconds if is_awaited else 0, identity or ""
        # Only now is its length known on an older build.
        prefill = self._prefill_seconds(stay.name, saved.tokens)
        pays = experience.pays_to_save(
            saved.tokens, prefill, saved.size, time.monotonic(), in_ram=True, is_awaited=False
        )
        if identity and pays:
            self.store.add(saved)
        else:
            self.store.drop(saved)

    def _sweep(self) -> None:
        for saved in list(self.store.saved):
            is_expired = not 0 <= time.time() - saved.at < self.settings.config["max-age"]
            if is_expired or saved.key != settings_key(self.models[saved.model].versions.installed):
                self.store.drop(saved)
        self.store.make_room(0)
        for table in (self._stays, self._habits):
            for name in [name for name in table if not self.models[name].is_listed]:
                del table[name]

    async def keep_fresh(self) -> None:
        """Delete what has expired and what its model could no longer use, and wait until that can change."""
        self._sweep()
        ends = [saved.at + self.settings.config["max-age"] - time.time() for saved in self.store.saved]
        changes = [part.changed.next() for part in (self.models, self.settings, self.store)]
        await first_of(*changes, timeout=min(*ends, 60) if ends else None)


def _was_used(slot: Slot) -> bool:
    return slot.phase == "idle" and slot.task not in (None, -1)

"""Keeps conversations across a swap: saves a model's slots before it stops, and restores them once it has loaded."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from dataclasses import dataclass, field

import psutil

from llamad.control.types import RequestRecord
from llamad.daemon.context_store import ContextStore, Saved
from llamad.daemon.ledger import Ledger
from llamad.daemon.state import Model, Run, State
from llamad.hardware import host
from llamad.launch.launch import Launch
from llamad.llamacpp.estimate import context_bytes
from llamad.llamacpp.identity import identity_of
from llamad.llamacpp.server import NoAnswer, Server, Slot
from llamad.memory.placement import HOST
from llamad.policy.keeping import Experience, reused
from llamad.stored import digest
from llamad.tasks import in_thread, spawn

log = logging.getLogger(__name__)

_SAVE_SECONDS = 120
# For each restore, and for beginning the last: a start has to end within its unit's timeout.
_RESTORE_SECONDS = 60
_MAX_UNUSED = 3
_RAM_MARGIN = 1 << 30


def _key(launch: Launch | None, stamps: dict[str, list[int]] | None = None) -> str | None:
    return (
        digest(launch.serving.context_key, stamps or launch.stamps) if launch and launch.serving.context_key else None
    )


def _identity(run: Run, pid: int) -> str | None:
    """None if a file has changed since the run began, for then nobody knows which version it loaded."""
    found = identity_of(pid, run.launch.process.argv, run.launch.env, run.stamps)
    if not found or found.has_changed_since(run.began):
        return None
    return digest(sorted(found.files.items()), found.other_arguments, sorted(found.other_variables.items()))


def _ram_needed(model: Model | None) -> int:
    use = model and model.launch and model.launch.placement and model.launch.placement.uses.get(HOST)
    return use.firm + use.pageable if use else 0


@dataclass(frozen=True)
class _Habit:
    """How a model last had to make way."""

    requests: int = 0  # that it had served
    successor: Model | None = None
    was_sudden: bool = False  # so a request waits for a save, however early that begins


@dataclass
class _Stay:
    """One run of a model."""

    run: Run
    restored: list[Saved] = field(default_factory=list)
    tokens: int = 0  # in those
    adapters: object = None  # their scales at its start
    requests: int = 0
    last_request: float = 0
    judged: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class Contexts:
    def __init__(self, state: State, ledger: Ledger, store: ContextStore) -> None:
        self._state, self._ledger, self._store = state, ledger, store
        self._experience: dict[str | None, Experience] = defaultdict(Experience)  # by key
        self._stays: dict[Model, _Stay] = {}
        self._habits: dict[Model, _Habit] = defaultdict(_Habit)

    def _stay(self, model: Model) -> _Stay | None:
        if not ((run := model.current) and model.unit.pid and run.loaded_at and run.launch.serving.context_key):
            return None
        if model not in self._stays or self._stays[model].run is not run:
            self._stays[model] = _Stay(run)
        return self._stays[model]

    def _prefill_seconds(self, model: Model, tokens: int) -> float:
        totals = model.tally.totals()
        return tokens * totals.get("prompt_seconds", 0) / max(totals.get("prompt_tokens", 0), 1)

    def before_start(self, model: Model) -> None:
        """Contexts in RAM give way to a model that needs it."""
        launch = model.launch
        if launch and launch.serving.context_key:
            self._store.prepare(model.name)
        total, used, _ = host.memory()
        lacking = (needed := _ram_needed(model)) and needed + _RAM_MARGIN - (total - used)
        for saved in [saved for saved in self._store.saved if saved.in_ram]:
            if lacking > 0:
                self._store.drop(saved)
                lacking -= saved.size

    async def restore(self, model: Model) -> None:
        if not (stay := self._stay(model)):
            return
        launch, demand = stay.run.launch, model.request and model.request.demand
        server = launch.server(_RESTORE_SECONDS)
        deadline = time.monotonic() + _RESTORE_SECONDS
        if launch.serving.has_adapters:
            with contextlib.suppress(NoAnswer):
                stay.adapters = await in_thread(server.adapters)
        self._sweep()
        if not self._store.of(model.name):
            return
        key, pid = _key(launch, stay.run.stamps), model.unit.pid
        identity, build = await in_thread(lambda: (_identity(stay.run, pid), server.build()))
        for saved in self._store.of(model.name):
            if (saved.identity, saved.build) != (identity, build):
                self._store.drop(saved)
        context = (demand and demand.context) or (launch.placement and launch.placement.context) or 0
        for saved in reversed([saved for saved in self._store.of(model.name) if saved.key == key]):
            rank = len(stay.restored)
            # Slots that share one cache need room in it for the request that is coming.
            is_crowded = rank and (
                not demand or rank >= demand.slots or (demand.unified and 2 * (stay.tokens + saved.tokens) > context)
            )
            pays = self._experience[key].pays_to_restore(self._prefill_seconds(model, saved.tokens), saved.size, rank)
            if pays and not is_crowded and time.monotonic() < deadline:
                await self._restore(model, stay, server, saved)

    async def _restore(self, model: Model, stay: _Stay, server: Server, saved: Saved) -> None:
        slot, began = len(stay.restored), time.monotonic()
        try:
            if self._store.size_now(saved) != saved.size:
                raise NoAnswer("its file has changed")
            with self._store.lent(saved, psutil.Process(model.unit.pid).uids().effective) as name:
                if await in_thread(server.move_slot, slot, "restore", name) != saved.tokens:
                    raise NoAnswer("the server took only a part of it")
        except (NoAnswer, OSError, psutil.Error) as error:
            log.info("%s: dropping a saved context that could not be restored (%s)", model.name, error)
            self._store.drop(saved)
            with contextlib.suppress(NoAnswer):
                await in_thread(server.move_slot, slot, "erase", "")
            return
        seconds = time.monotonic() - began
        self._experience[saved.key].measured("restore", saved.size, seconds)
        saved.cost, saved.twin = saved.cost + seconds, (stay.run.invocation, slot, None)
        stay.restored.append(saved)
        stay.tokens += saved.tokens

    def note(self, model: Model, record: RequestRecord, *, is_idle: bool) -> None:
        """Of a request that has ended."""
        if not (stay := self._stay(model)) or not (record["prompt_tokens"] or record["tokens"]):
            return
        stay.requests, stay.last_request = stay.requests + 1, time.monotonic()
        # Later requests find what the first ones left in the cache, which says nothing of the restore.
        if stay.judged < len(stay.restored) and record["cached_tokens"] is not None:
            self._judge(model, stay, record["cached_tokens"])
        if is_idle and stay.requests == (habit := self._habits[model]).requests:
            spawn(self._save(model, stay, is_awaited=habit.was_sudden))  # it is likely to be swapped out next

    def _judge(self, model: Model, stay: _Stay, cached: int) -> None:
        index = reused([saved.tokens for saved in stay.restored], cached)
        if stay.requests == 1 or index is not None:
            newest = stay.restored[0]
            self._experience[newest.key].judged(newest.tokens, was_reused=index is not None, now=time.monotonic())
        if index is not None:
            saved = stay.restored.pop(index)
            model.tally.count("contexts_reused")
            model.tally.count("saved_seconds", max(self._prefill_seconds(model, cached) - saved.cost, 0))
            self._store.drop(saved)
            return
        stay.judged += 1
        for saved in stay.restored:
            saved.unused += stay.requests == 1
            if saved.unused >= _MAX_UNUSED:  # or every start would wait for it until it expires
                self._store.drop(saved)
            if stay.judged == len(stay.restored):
                saved.twin = None  # the slot may be another conversation's now, and the file is not used up

    async def save(self, model: Model, *, is_awaited: bool, successor: Model | None = None) -> None:
        """Of a model that is about to stop, and has no request."""
        if stay := self._stay(model):
            was_sudden = stay.turn.locked() or time.monotonic() - stay.last_request < 1
            self._habits[model] = _Habit(stay.requests, successor, was_sudden) if successor else _Habit()
            await self._save(model, stay, is_awaited=is_awaited, is_last=True)

    async def _save(self, model: Model, stay: _Stay, *, is_awaited: bool, is_last: bool = False) -> None:
        launch = stay.run.launch
        key, server = _key(launch, stay.run.stamps), launch.server(timeout=5)
        async with stay.turn:
            with contextlib.suppress(NoAnswer):
                if await in_thread(server.asleep):  # its cache is gone
                    return
                with contextlib.suppress(NoAnswer):
                    self._state.count(model, stay.run.invocation, (await in_thread(server.metrics)).counters)
                if launch.serving.has_adapters and await in_thread(server.adapters) != stay.adapters:
                    return
                if key and key == _key(model.deferred or model.launch):
                    slots = await in_thread(server.slots)
                    for slot in sorted(filter(_was_used, slots), key=lambda slot: slot.task or 0):
                        await self._save_slot(model, stay, key, slot, is_awaited=is_awaited, may_write=is_last)
                    for saved in self._store.of(model.name)[: -len(slots)]:
                        self._store.drop(saved)

    async def _save_slot(
        self, model: Model, stay: _Stay, key: str, slot: Slot, *, is_awaited: bool, may_write: bool
    ) -> None:
        twin, experience = (stay.run.invocation, slot.id, slot.task), self._experience[key]
        for saved in self._store.of(model.name):
            if saved.twin == twin:
                return
            if saved.twin and saved.twin[:2] == twin[:2]:  # the slot has moved on since
                self._store.drop(saved)
        # A request can ask for other scales of the adapters, and a saved slot does not say which it had.
        if not (demand := model.request and model.request.demand) or slot.adapters not in ([], stay.adapters):
            return
        worked = sum(model.tally.latest.get(name, 0) for name in ("prompt_tokens", "generated_tokens"))
        tokens = min(int(worked) + stay.tokens, slot.context) if slot.filled is None else slot.filled
        size = context_bytes(demand, tokens) + experience.extra_bytes
        in_ram = await self._ram_has_room(model, size)
        if not experience.pays_to_save(
            tokens, self._prefill_seconds(model, tokens), size, time.monotonic(), in_ram=in_ram, is_awaited=is_awaited
        ):
            return
        if in_ram or (may_write and self._store.has_room(model.name, size, in_ram=False)):
            self._store.make_room(size * (slot.filled is not None))
            saved = Saved(model.name, key, in_ram, twin=twin)
            await self._write(model, saved, stay.run, is_awaited=is_awaited)
            if saved.tokens:
                experience.extra_bytes = max(saved.size - context_bytes(demand, saved.tokens), 0)

    async def _ram_has_room(self, model: Model, size: int) -> bool:
        """Pages in RAM are charged to the unit that wrote them, so a limit on that unit rules them out."""
        pool = (await self._ledger.pools([]))[HOST]
        is_limited = model.launch and any(name.startswith("Memory") for name, _ in model.launch.process.sandbox.service)
        spare = pool.within_reach - pool.swap - _RAM_MARGIN - _ram_needed(self._habits[model].successor)
        is_roomy = 2 * (self._store.ram_bytes() + size) <= spare
        return is_roomy and not is_limited and self._store.has_room(model.name, size, in_ram=True)

    async def _write(self, model: Model, saved: Saved, run: Run, *, is_awaited: bool) -> None:
        assert saved.twin
        _, slot, task = saved.twin
        server, began = run.launch.server(_SAVE_SECONDS), time.monotonic()
        experience, failure = self._experience[saved.key], None

        def is_as_it_was() -> bool:
            """The server puts a save off while a request has the slot, and then saves that request's context."""
            try:
                return any(now[:2] == (slot, task) for now in server.slots())
            except NoAnswer:
                return False

        try:
            with self._store.lent(saved, psutil.Process(model.unit.pid).uids().effective) as name:
                saved.tokens = await in_thread(server.move_slot, slot, "save", name)
        except (NoAnswer, OSError, psutil.Error) as error:
            failure = error
        seconds, saved.size = time.monotonic() - began, self._store.size_now(saved)
        model.tally.count("context_bytes_written", saved.size)
        if not saved.in_ram:
            self._store.note_written(saved.size)
        pid = model.unit.pid
        is_sound, saved.build, identity = await in_thread(lambda: (is_as_it_was(), server.build(), _identity(run, pid)))
        is_sound, saved.identity = is_sound and identity is not None, identity or ""
        if is_sound and failure:
            log.info("%s: cannot save its context (%s), and will not try for an hour", model.name, failure)
            experience.rest(time.monotonic())
        elif is_sound:
            experience.measured("save_to_ram" if saved.in_ram else "save_to_disk", saved.size, seconds)
        saved.cost = seconds * is_awaited
        # Only now is its length known on an older build.
        if is_sound and experience.pays_to_save(
            saved.tokens,
            self._prefill_seconds(model, saved.tokens),
            saved.size,
            time.monotonic(),
            in_ram=True,
            is_awaited=False,
        ):
            self._store.add(saved)
        else:
            self._store.drop(saved)

    def _sweep(self) -> None:
        for saved in list(self._store.saved):
            model = self._state.models.get(saved.model)
            is_expired = not 0 <= time.time() - saved.at < self._state.host["max-age"]
            if is_expired or not model or saved.key != _key(model.launch):
                self._store.drop(saved)
        self._store.make_room(0)

    async def keep_fresh(self) -> None:
        """Deletes what has expired, and what its model could no longer use."""
        while True:
            self._sweep()
            ends = [saved.at + self._state.host["max-age"] - time.time() for saved in self._store.saved]
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._state.next_change().wait(), min(*ends, 60) if ends else None)


def _was_used(slot: Slot) -> bool:
    return slot.phase == "idle" and slot.task not in (None, -1)

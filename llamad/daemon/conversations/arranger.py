"""Arranges the slots of one running server: saves what would be displaced, and restores what a request needs."""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from llamad.control.conversations import (
    LEAST_TOKENS,
    Arrangement,
    Chain,
    Conversation,
    Occupant,
    goes_on_from,
    is_replaced_by,
    needs_saving,
    shared_digests,
    tokens_in,
)
from llamad.daemon.conversations.mover import Mover
from llamad.daemon.conversations.store import Saved
from llamad.llamacpp.server import NoAnswer, Refused, Slot
from llamad.policy.keeping import best_for, cheapest_slot, is_worth_restoring, locate
from llamad.tasks import in_thread

log = logging.getLogger(__name__)

# This bounds when the last restore of a start may begin, since a start has to end within its unit's timeout.
_START_SECONDS = 60


class Question(NamedTuple):
    """The parameters of Arrange, as io.llamad.leases.varlink describes them."""

    occupants: list[Occupant]
    busy: list[int]
    request: Chain | None
    takes_any: bool


def left_to_the_server() -> Arrangement:
    return Arrangement(
        occupants=[], is_ready=True, slot=None, restored_from=None, is_longest=False, slot_count=None, may_skip_up_to=0
    )


@dataclass
class _Scene:
    """The slots as they are during one arrangement."""

    count: int
    free: dict[int, Slot]  # those that no request has
    empty: set[int]
    idle: dict[int, Occupant]
    running: list[Occupant]

    @property
    def foreign(self) -> list[int]:
        """Return the slots that hold something which the gateway does not know."""
        return [slot for slot in self.free if slot not in self.empty and slot not in self.idle]


@dataclass
class Arranger:
    mover: Mover
    last_wait: float = 0  # the seconds that the last request with a restored conversation waited for it
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    # An older build does not say that a slot is empty. This has the last task of each slot that is known to be.
    _emptied: dict[int, int | None] = field(default_factory=dict)
    _restored_unused: set[int] = field(default_factory=set)  # slots that look unused, since a restore is no task
    _from_gateway: dict[int, int | None] = field(default_factory=dict)  # the last task of each slot that it knew
    _has_unnamed: bool = False  # conversations with no digests were restored at its start
    _seen_by_server: set[str] = field(default_factory=set)  # the last digests of those that its own cache has

    def __post_init__(self) -> None:
        self._launch, self._store = self.mover.run.launch, self.mover.store
        self._serving = self._launch.serving

    async def arrange(self, question: Question, *, may_save: bool) -> Arrangement:
        """`may_save` is false if the model's next start could not use what this process saves."""
        async with self._turn:
            with contextlib.suppress(NoAnswer):
                has_request = bool(question.request or question.takes_any)
                # A sleeping server has lost its cache, and a look at its slots would wake it.
                if self.mover.can_save and (has_request or not await in_thread(self.mover.server.asleep)):
                    scene = await self._look(question.occupants, question.busy)
                    if has_request:
                        return await self._make_ready(scene, question)
                    await self._save_occupants(scene, may_save=may_save)
                    return self._answer(scene)
            return left_to_the_server()

    async def _look(self, occupants: list[Occupant], busy: list[int]) -> _Scene:
        slots = await in_thread(self.mover.server.slots)
        empty = {slot.id for slot in slots if self._is_empty(slot)}
        free = {slot.id: slot for slot in slots if slot.phase == "idle" and slot.id not in busy}
        found = locate(occupants, slots, busy, empty)
        self._from_gateway |= {number: free[number].task for number in found.idle}
        return _Scene(len(slots), free, empty, *found)

    def _is_empty(self, slot: Slot) -> bool:
        if slot.phase != "idle":
            return False
        if slot.task in (None, -1):
            return slot.id not in self._restored_unused
        return slot.filled == 0 or self._emptied.get(slot.id) == slot.task

    async def _make_ready(self, scene: _Scene, question: Question) -> Arrangement:
        request, began = question.request, time.monotonic()
        if retried := [each for each in scene.running if request and goes_on_from(request, each["chain"])]:
            return self._answer(scene) | {"slot": retried[0]["slot"]}
        if not scene.free:  # if others have them all, as on its own port, the server's queue is the only fair one
            return self._answer(scene) | {"is_ready": not (question.busy or scene.running)}
        if not request:
            await self._save_occupants(scene)
            await self._erase(scene, [*scene.idle, *([] if self._shares_with_others(None) else scene.foreign)])
            return self._answer(scene)

        in_slot = best_for(request, scene.idle.values())
        saved = self._best_saved(request, in_slot)
        reused = in_slot if not saved else None
        slot = reused["slot"] if reused else cheapest_slot(list(scene.free), scene.empty, scene.idle)
        assert slot is not None
        with self._store.using(saved):
            await self._save_occupants(scene, but=reused if reused and is_replaced_by(reused, request) else None)
            await self._clear_the_way(scene, request, slot, is_overwritten=bool(reused or saved))
            is_restored = bool(saved and await self._restore(scene, slot, saved))
        if saved and not is_restored:
            await self._erase(scene, [slot])
        # What the gateway does not know may be this very conversation, and then the server finds it.
        may_be_foreign = scene.foreign and not (reused or is_restored) and self._shares_with_others(request)
        answer = self._answer(scene)
        answer["slot"] = None if may_be_foreign or self._serving.prefers_own_cache else slot
        answer["is_longest"] = not any(_is_longer(each, request) for each in self._conversations(scene))
        if saved and is_restored:
            answer["restored_from"], self.last_wait = "ram" if saved.in_ram else "disk", time.monotonic() - began
        if self._serving.prefers_own_cache:  # the request makes the server move them into that
            answer["occupants"] = scene.running
            self._forget_what_it_may_use_up(request)
        return answer

    def _forget_what_it_may_use_up(self, request: Chain) -> None:
        """The server takes the closest conversation out of its own cache, and cuts off what the request lacks."""
        seen = [saved.conversation for saved in self._store.of(self.mover.name) if self._is_seen(saved.conversation)]
        if closest := best_for(request, seen):
            most = shared_digests(request, closest["chain"])
            self._seen_by_server -= {
                _last_digest(each) for each in seen if shared_digests(request, each["chain"]) == most
            }

    def _is_seen(self, conversation: Conversation) -> bool:
        return _last_digest(conversation) in self._seen_by_server

    def _answer(self, scene: _Scene) -> Arrangement:
        """A client of the model's own port, or its sleep, can empty a slot unseen. There, no call is skipped."""
        is_only_way_in = not (self._launch.endpoint.port or self._launch.endpoint.sleeps)
        may_skip_up_to = 0 if not is_only_way_in else 1 if self._serving.slots_share_cache else scene.count
        occupants = [*scene.idle.values(), *scene.running]
        return left_to_the_server() | {
            "occupants": occupants,
            "slot_count": scene.count,
            "may_skip_up_to": may_skip_up_to,
        }

    def _conversations(self, scene: _Scene) -> list[Conversation]:
        return [*scene.idle.values(), *(saved.conversation for saved in self._store.of(self.mover.name))]

    def _best_saved(self, request: Chain, in_slot: Occupant | None) -> Saved | None:
        own = [saved for saved in self._store.of(self.mover.name) if saved.key == self.mover.key]
        best = best_for(request, (saved.conversation for saved in own))
        if not best or not is_worth_restoring(best, in_slot, request, on_a_card=bool(self._launch.gpus)):
            return None
        return None if self._is_seen(best) else next(saved for saved in own if saved.conversation is best)

    def _shares_with_others(self, request: Chain | None) -> bool:
        """Return whether the request may use what is in slots that the gateway does not know."""
        return bool(self._launch.endpoint.port or self._has_unnamed or (request and not request["owner"]))

    async def _save_occupants(self, scene: _Scene, but: Occupant | None = None, *, may_save: bool = True) -> None:
        for number, occupant in scene.idle.items():
            if needs_saving(occupant) and occupant is not but:
                slot = scene.free[number]
                conversation = Conversation(
                    chain=occupant["chain"],
                    prompt_tokens=occupant["prompt_tokens"],
                    reply_tokens=occupant["reply_tokens"],
                )
                is_saved = may_save and await self.mover.save(slot, conversation, is_counted=occupant["is_counted"])
                occupant["task"], occupant["is_saved"] = slot.task or 0, is_saved
                self._note_seen(conversation)

    def _note_seen(self, conversation: Conversation) -> None:
        if self._serving.prefers_own_cache:
            kept = {_last_digest(saved.conversation) for saved in self._store.saved}
            self._seen_by_server = (self._seen_by_server | {_last_digest(conversation)}) & kept

    async def _clear_the_way(self, scene: _Scene, request: Chain, slot: int, *, is_overwritten: bool) -> None:
        """Erase what the request must not see, and what would slow it down in a cache that all slots share."""
        unwanted = set() if self._shares_with_others(request) else set(scene.foreign)
        if self._serving.slots_share_cache:
            unwanted |= {
                number for number, each in scene.idle.items() if each["is_saved"] or tokens_in(each) < LEAST_TOKENS
            }
        if is_overwritten:
            unwanted.discard(slot)
        elif slot in scene.idle:
            unwanted.add(slot)
        await self._erase(scene, sorted(unwanted))

    async def _erase(self, scene: _Scene, slots: list[int]) -> None:
        for number in [] if self._serving.prefers_own_cache else slots:
            if number not in scene.empty and await self.mover.erase(scene.free[number]):
                self._emptied[number] = scene.free[number].task
                self._restored_unused.discard(number)
                scene.empty.add(number)
                scene.idle.pop(number, None)

    async def _restore(self, scene: _Scene, slot: int, saved: Saved) -> bool:
        with contextlib.suppress(Refused):
            return await self._try_to_restore(scene, slot, saved)
        await self._erase(scene, list(scene.free))  # the others may have left it no room
        try:
            return await self._try_to_restore(scene, slot, saved)
        except Refused as error:
            if len(scene.free) == scene.count:  # no running request is to blame
                log.info("%s: dropping a saved conversation that could not be restored (%s)", saved.model, error)
                self._store.drop(saved)
            return False

    async def _try_to_restore(self, scene: _Scene, slot: int, saved: Saved) -> bool:
        if displaced := scene.idle.pop(slot, None):
            self._seen_by_server.discard(_last_digest(displaced))
        self._emptied.pop(slot, None)
        self._restored_unused.add(slot)
        scene.empty.discard(slot)
        if is_restored := await self.mover.restore(scene.free[slot], saved):
            self._note_seen(saved.conversation)
        return is_restored

    async def restore_unnamed(self) -> None:
        """Restore the conversations that have no digests, since no request can ask for one."""
        unnamed = [saved for saved in self._store.of(self.mover.name) if not saved.conversation["chain"]["digests"]]
        if not unnamed:
            return
        async with self._turn:
            deadline = time.monotonic() + _START_SECONDS
            with contextlib.suppress(NoAnswer):
                for slot, saved in zip(await in_thread(self.mover.server.slots), reversed(unnamed), strict=False):
                    if (
                        time.monotonic() < deadline
                        and saved.key == self.mover.key
                        and await self.mover.restore(slot, saved)
                    ):
                        self._restored_unused.add(slot.id)
                        self._has_unnamed = True
            for saved in unnamed:
                self._store.drop(saved)

    async def save_unnamed(self) -> None:
        """Save what clients of the model's own port have left, or what its start restored and nobody has used."""
        async with self._turn:
            with contextlib.suppress(NoAnswer):
                if (self._launch.endpoint.port or self._has_unnamed) and not await in_thread(self.mover.server.asleep):
                    scene = await self._look([], [])
                    for slot in sorted(
                        (scene.free[number] for number in scene.foreign), key=lambda slot: slot.task or 0
                    ):
                        if (slot.id, slot.task) not in self._from_gateway.items():
                            tokens = slot.filled or slot.context
                            unnamed = Conversation(
                                chain=Chain(owner="", digests=[], sizes=[]), prompt_tokens=tokens, reply_tokens=0
                            )
                            await self.mover.save(slot, unnamed, is_counted=False)


def _is_longer(conversation: Conversation, request: Chain) -> bool:
    return goes_on_from(conversation["chain"], request) and conversation["chain"] != request


def _last_digest(conversation: Conversation) -> str:
    return "".join(conversation["chain"]["digests"][-1:])

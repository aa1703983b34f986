"""Answers a gateway for one running server: saves what would be displaced, and restores what a request needs."""

import contextlib
import time
from typing import NamedTuple

from llamad.control.conversations import (
    FAILED,
    Arrangement,
    Chain,
    Conversation,
    Occupant,
    goes_on_from,
    is_replaced_by,
    needs_saving,
)
from llamad.daemon.conversations.own_cache import OwnCache
from llamad.daemon.conversations.slots import Scene, ServerSlots
from llamad.daemon.conversations.store import Saved
from llamad.llamacpp.server import NoAnswer
from llamad.policy.keeping import best_for, cheapest_slot, is_dispensable, is_worth_restoring
from llamad.tasks import in_thread

# A server has usually noticed by then that a client has left. Beside another client's stream, it may never.
_CANCEL_SECONDS = 2


class Question(NamedTuple):
    """The parameters of Arrange, as io.llamad.leases.varlink describes them."""

    occupants: list[Occupant]
    busy: list[int]
    on_their_way: int
    request: Chain | None
    takes_many: bool


def left_to_the_server() -> Arrangement:
    return Arrangement(
        occupants=[],
        is_ready=True,
        slot=None,
        restored_from=None,
        is_longest=False,
        slot_count=None,
        most_trusted_occupants=0,
    )


class Arranger:
    def __init__(self, slots: ServerSlots) -> None:
        self.slots, self.mover, self._launch = slots, slots.mover, slots.mover.run.launch
        self.last_wait = 0.0  # the seconds that the last request with a restored conversation waited for it
        self._own_cache = OwnCache() if self._launch.serving.prefers_own_cache else None
        self._owner_of_foreign: str | None = None  # if the last request took any slots that it liked

    async def arrange(self, question: Question, *, may_save: bool) -> Arrangement:
        """`may_save` is false if the model's next start could not use what this process saves."""
        async with self.slots.turn:
            with contextlib.suppress(NoAnswer):
                # A sleeping server has lost its cache, and a look at its slots would wake it.
                if self.mover.can_save and (question.request or not await in_thread(self.mover.server.asleep)):
                    scene = await self.slots.look(question.occupants, question.busy)
                    if question.request:
                        return self._while_occupied(scene, question) or await self._make_ready(scene, question)
                    if may_save:
                        await self._save_occupants(scene)
                    for number, occupant in scene.idle.items():
                        if needs_saving(occupant):
                            occupant["saving"], occupant["task"] = FAILED, scene.slots[number].task
                    return self._answer(scene)
            return left_to_the_server()

    def _answer(self, scene: Scene) -> Arrangement:
        """A client of the model's own port, or its sleep, can empty a slot unseen. There, no occupant is trusted."""
        trusted = 1 if self._launch.serving.slots_share_cache else len(scene.slots)
        return left_to_the_server() | {
            "occupants": [*scene.idle.values(), *scene.running],
            "slot_count": len(scene.slots),
            "most_trusted_occupants": 0 if self._launch.endpoint.port or self._launch.endpoint.sleeps else trusted,
        }

    def _while_occupied(self, scene: Scene, question: Question) -> Arrangement | None:
        """Return the answer for a request that other requests are in the way of, or None if none is."""
        assert question.request
        not_yet = self._answer(scene) | {"is_ready": False}
        working = [slot for slot in scene.slots.values() if slot.phase != "idle" and slot.id not in question.busy]
        if len(working) < question.on_their_way:  # one of them could land in whichever slot is made ready
            return not_yet
        for given_up in scene.running:
            if given_up["slot"] is not None and goes_on_from(question.request, given_up["chain"]):
                if scene.slots[given_up["slot"]].phase == "prefill":  # the server is reading this very prompt
                    return self._answer(scene) | {"slot": given_up["slot"]}
                if time.monotonic() < given_up["ended_at"] + _CANCEL_SECONDS:
                    return not_yet
        if scene.free:
            return None
        # If others have every slot, as on the model's own port, the server's queue is the only fair one.
        return not_yet if question.busy or scene.running else self._answer(scene)

    async def _make_ready(self, scene: Scene, question: Question) -> Arrangement:
        request, began = question.request, time.monotonic()
        assert request
        self.slots.has_unnamed &= bool(scene.foreign)
        if question.takes_many and not request["digests"]:
            return await self._make_all_ready(scene, request["owner"])
        in_slot = best_for(request, scene.idle.values())
        saved = self._best_saved(request, in_slot)
        reused = None if saved else in_slot
        with self.mover.store.using(saved):
            await self._save_occupants(scene, but=reused if reused and is_replaced_by(reused, request) else None)
            is_shared = self._launch.serving.slots_share_cache
            number = (
                reused["slot"] if reused else cheapest_slot(scene.free, scene.empty, scene.idle, is_shared=is_shared)
            )
            assert number is not None
            if not self._own_cache:
                await self._clear_the_way(scene, number, request["owner"])
            restored = await self._restore(scene, number, saved) if saved else None
        answer = self._answer(scene)
        answer["is_longest"] = not any(_is_longer(each, request) for each in [*scene.idle.values(), *self._kept()])
        if restored:
            answer["restored_from"], self.last_wait = "ram" if restored.in_ram else "disk", time.monotonic() - began
        if self._own_cache:  # the server consults that only if it chooses the slot, and moves the occupants into it
            self._own_cache.note_request(request, self._kept())
            return answer | {"occupants": scene.running}
        self.slots.note_given(scene.slots[number])
        # What the gateway does not know may be this very conversation, and then the server finds it.
        return answer if scene.foreign and not (reused or restored) else answer | {"slot": number}

    async def _make_all_ready(self, scene: Scene, owner: str) -> Arrangement:
        """Prepare for a request that takes any slots. It may reuse what the same key's last such request left."""
        await self._save_occupants(scene)
        if not self._own_cache:
            keeps_foreign = self.slots.is_open_to_all or owner == self._owner_of_foreign
            others = [number for number, each in scene.idle.items() if each["chain"]["owner"] != owner]
            await self.slots.erase(scene, others if keeps_foreign else others + scene.foreign)
        self._owner_of_foreign = owner
        return self._answer(scene) | {"most_trusted_occupants": 0}

    def _kept(self) -> list[Conversation]:
        return [saved.conversation for saved in self.mover.store.of(self.mover.name) if saved.key == self.mover.key]

    def _best_saved(self, request: Chain, in_slot: Occupant | None) -> Saved | None:
        best = best_for(request, self._kept())
        if not best or (self._own_cache and self._own_cache.has(best)):
            return None
        if not is_worth_restoring(best, in_slot, request, on_a_card=bool(self._launch.gpus)):
            return None
        return next(saved for saved in self.mover.store.saved if saved.conversation is best)

    async def _save_occupants(self, scene: Scene, but: Occupant | None = None) -> None:
        for number, occupant in scene.idle.items():
            if needs_saving(occupant) and occupant is not but:
                await self.slots.save(scene, number)
                if self._own_cache:
                    self._own_cache.add(occupant)

    async def _clear_the_way(self, scene: Scene, number: int, owner: str) -> None:
        """Erase what the request must not see, and what would slow it down in a cache that all slots share."""
        unwanted = [] if self.slots.is_open_to_all else scene.foreign
        for other, occupant in scene.idle.items():
            is_in_the_way = self._launch.serving.slots_share_cache and is_dispensable(occupant)
            is_private = occupant["chain"]["owner"] != owner
            if (is_private and other == number) or (is_in_the_way and other != number):
                unwanted.append(other)
        self._owner_of_foreign = None
        await self.slots.erase(scene, unwanted)

    async def _restore(self, scene: Scene, number: int, saved: Saved) -> Saved | None:
        if self._own_cache and number in scene.idle:
            self._own_cache.discard(scene.idle[number])
        return saved if await self.slots.restore(scene, number, saved, may_erase_others=True) else None


def _is_longer(conversation: Conversation, request: Chain) -> bool:
    return goes_on_from(conversation["chain"], request) and conversation["chain"] != request

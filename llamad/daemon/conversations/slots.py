"""The slots of one running server: which are empty, which hold a gateway's conversations, and which something else."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from llamad.control.conversations import DONE, FAILED, Conversation, Occupant
from llamad.daemon.conversations.mover import Mover
from llamad.daemon.conversations.store import Saved
from llamad.llamacpp.server import Refused, Slot
from llamad.policy.keeping import locate
from llamad.tasks import in_thread

log = logging.getLogger(__name__)


@dataclass
class Scene:
    """The slots at one look. Saving, erasing and restoring keep it up to date."""

    slots: dict[int, Slot]
    free: list[int]  # those that no request has
    empty: set[int]
    idle: dict[int, Occupant]
    running: list[Occupant]  # their clients have left, but the server has not noticed yet

    @property
    def foreign(self) -> list[int]:
        """Return the free slots that hold something which the gateway does not know."""
        return [slot for slot in self.free if slot not in self.empty and slot not in self.idle]


class ServerSlots:
    def __init__(self, mover: Mover) -> None:
        self.mover = mover
        self.turn = asyncio.Lock()  # hold it from a look until the last change that is based on that
        self.has_unnamed = False  # conversations with no digests were restored at its start, and may still be there
        self._emptied: dict[int, int | None] = {}  # each one's last task, since an older build does not say so itself
        self._restored: set[int] = set()  # these can look unused, since a restore is no task
        self._from_gateway: dict[int, int | None] = {}  # the last task of each slot that a gateway has known
        self._given: dict[int, tuple[int | None, float]] = {}  # each slot's last task when a request got it, and when

    async def look(self, occupants: list[Occupant], busy: list[int]) -> Scene:
        """Raises NoAnswer."""
        slots = {slot.id: slot for slot in await in_thread(self.mover.server.slots)}
        idle = [slot for slot in slots.values() if slot.phase == "idle"]
        empty = {slot.id for slot in idle if self._is_empty(slot)}
        found = locate(list(map(partial(self._corrected, slots), occupants)), list(slots.values()), busy, empty)
        self._from_gateway |= {number: slots[number].task for number in found.idle}
        return Scene(slots, [slot.id for slot in idle if slot.id not in busy], empty, *found)

    def note_given(self, slot: Slot) -> None:
        self._given[slot.id] = (slot.task, time.monotonic())

    def _corrected(self, slots: dict[int, Slot], occupant: Occupant) -> Occupant:
        """Older builds ignore `id_slot` on Anthropic's route. The slot that was named then has had no new task."""
        if (number := occupant["slot"]) is not None and number in self._given and occupant["is_counted"]:
            task, given_at = self._given[number]
            if slots[number].task == task and occupant["began_at"] >= given_at:
                return occupant | {"slot": None}
        return occupant

    def _is_empty(self, slot: Slot) -> bool:
        if slot.task in (None, -1):
            return slot.id not in self._restored
        return slot.filled == 0 or self._emptied.get(slot.id) == slot.task

    @property
    def is_open_to_all(self) -> bool:
        """Return whether what the gateway does not know must stay, for whoever asks."""
        return bool(self.mover.run.launch.endpoint.port or self.has_unnamed)

    def is_from_gateway(self, slot: Slot) -> bool:
        return (slot.id, slot.task) in self._from_gateway.items()

    async def save(self, scene: Scene, number: int) -> None:
        occupant, slot = scene.idle[number], scene.slots[number]
        conversation = Conversation(
            chain=occupant["chain"], prompt_tokens=occupant["prompt_tokens"], reply_tokens=occupant["reply_tokens"]
        )
        is_saved = await self.mover.save(slot, conversation, is_counted=occupant["is_counted"])
        occupant["saving"], occupant["task"] = DONE if is_saved else FAILED, slot.task

    async def erase(self, scene: Scene, numbers: Iterable[int]) -> None:
        for number in list(numbers):
            if number not in scene.empty and await self.mover.erase(scene.slots[number]):
                self._emptied[number] = scene.slots[number].task
                self._restored.discard(number)
                scene.empty.add(number)
                scene.idle.pop(number, None)

    async def restore(self, scene: Scene, number: int, saved: Saved, *, may_erase_others: bool) -> bool:
        """Put a conversation into a slot, and return whether that worked. If not, the slot is left empty."""
        try:
            return await self._try_to_restore(scene, number, saved)
        except Refused:
            if not may_erase_others:
                return False
        await self.erase(scene, scene.free)  # they may have left it no room
        with contextlib.suppress(Refused):
            return await self._try_to_restore(scene, number, saved)
        if len(scene.free) == len(scene.slots):  # no running request is to blame
            log.info("%s: dropping a saved conversation that the server refuses", saved.model)
            self.mover.store.drop(saved)
        return False

    async def _try_to_restore(self, scene: Scene, number: int, saved: Saved) -> bool:
        # A restore on b9222 leaves the draft model's cache as it is, and the server aborts if that does not fit.
        await self.erase(scene, [number])
        if number not in scene.empty:
            return False
        self._emptied.pop(number, None)
        self._restored.add(number)
        scene.empty.discard(number)
        is_restored = False
        try:
            return (is_restored := await self.mover.restore(scene.slots[number], saved))
        finally:
            if not is_restored:
                await self.erase(scene, [number])

"""Conversations that came through a model's own port. They have no digests, so no request can ask for one.

They are saved when their model leaves, and restored at its next start for whoever comes.
"""

import contextlib
import time

from llamad.control.conversations import Conversation, empty_chain
from llamad.daemon.conversations.slots import ServerSlots
from llamad.llamacpp.server import NoAnswer
from llamad.tasks import in_thread

# This bounds when the last restore may begin, since a start has to end within its unit's timeout.
_START_SECONDS = 60


async def restore(slots: ServerSlots) -> None:
    mover, deadline = slots.mover, time.monotonic() + _START_SECONDS
    unnamed = [saved for saved in mover.store.of(mover.name) if not saved.conversation["chain"]["digests"]]
    if not unnamed:
        return
    async with slots.turn:
        with contextlib.suppress(NoAnswer):
            scene = await slots.look([], [])
            for number, saved in zip(scene.free, reversed(unnamed), strict=False):
                if time.monotonic() < deadline and saved.key == mover.key:
                    slots.has_unnamed |= await slots.restore(scene, number, saved, may_erase_others=False)
        for saved in unnamed:
            mover.store.drop(saved)


async def save(slots: ServerSlots) -> None:
    """Save what clients of the own port have left, and what the start restored for nobody."""
    mover = slots.mover
    async with slots.turn:
        with contextlib.suppress(NoAnswer):
            if not slots.is_open_to_all or await in_thread(mover.server.asleep):
                return
            scene = await slots.look([], [])
            for slot in sorted((scene.slots[number] for number in scene.foreign), key=lambda slot: slot.task or 0):
                if not slots.is_from_gateway(slot):
                    tokens = slot.filled or slot.context  # an older build does not say, so this is the most it can be
                    conversation = Conversation(chain=empty_chain(""), prompt_tokens=tokens, reply_tokens=0)
                    await mover.save(slot, conversation, is_counted=False)

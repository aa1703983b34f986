"""Live tokens per second, from two readings of the slots."""

from typing import NamedTuple

from llamad.engine.server import Slot


class Reading(NamedTuple):
    time: float
    slots: list[Slot]


def decode_rates(before: Reading | None, now: Reading) -> dict[int, float]:
    """A rate for each slot that was decoding the same request at both times."""
    if before is None or now.time <= before.time:
        return {}
    earlier = {(slot.id, slot.task): slot.decoded for slot in before.slots if slot.phase == "decode"}
    return {
        slot.id: (slot.decoded - decoded) / (now.time - before.time)
        for slot in now.slots
        if slot.phase == "decode" and (decoded := earlier.get((slot.id, slot.task), slot.decoded + 1)) <= slot.decoded
    }

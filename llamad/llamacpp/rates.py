"""Live tokens per second, from two readings of a server."""

from collections.abc import Mapping
from typing import NamedTuple

from llamad.llamacpp.server import Slot


class Reading(NamedTuple):
    time: float
    slots: list[Slot]
    counters: Mapping[str, float] = {}


def decode_rates(before: Reading | None, now: Reading) -> dict[int, float]:
    """Return the rate of each slot that was decoding the same request at both readings."""
    if before is None or now.time <= before.time:
        return {}
    earlier = {(slot.id, slot.task): slot.decoded for slot in before.slots if slot.phase == "decode"}
    return {
        slot.id: (slot.decoded - decoded) / (now.time - before.time)
        for slot in now.slots
        if slot.phase == "decode" and (decoded := earlier.get((slot.id, slot.task), slot.decoded + 1)) <= slot.decoded
    }


def _grown(before: Reading, now: Reading, name: str) -> float:
    return max(now.counters.get(name, 0) - before.counters.get(name, 0), 0) if before.counters else 0


def finished_speed(before: Reading | None, now: Reading, kind: str) -> float | None:
    """Return the speed of the work that ended between two readings, by the server's own clock.

    `kind` is "prompt" or "generated".
    """
    seconds = _grown(before, now, f"{kind}_seconds") if before else 0
    return _grown(before, now, f"{kind}_tokens") / seconds if before and seconds else None


def decode_total(before: Reading | None, now: Reading, rates: Mapping[int, float]) -> float | None:
    """Return the tokens per second over all slots, or None if that is not known.

    This needs both slots and counters: the server counts a request's tokens only at its end, and the slots never show a
    request that fell between two readings.
    """
    if not (before and rates):
        unknown = not now.slots or any(slot.phase == "decode" for slot in now.slots)
        return sum(rates.values()) or finished_speed(before, now, "generated") or (None if unknown else 0)
    tasks = {slot.task for slot in now.slots if slot.phase != "idle"}
    seen = sum(slot.decoded for slot in before.slots if slot.task not in tasks)
    return sum(rates.values()) + max(_grown(before, now, "generated_tokens") - seen, 0) / (now.time - before.time)


class Prefill(NamedTuple):
    """The progress of one request's prefill. Its count of tokens moves once for each batch."""

    task: int | None
    done: int
    since: float | None  # when the count was last seen to move; None until it has been
    rate: float | None


def follow_prefill(before: Mapping[int, Prefill], now: Reading) -> dict[int, Prefill]:
    """Return the progress of each slot that is in prefill.

    A batch can take longer than the time between readings, so a rate stands until the next batch ends.
    """
    found = {}
    for slot in now.slots:
        if slot.phase == "prefill" and slot.prefilled is not None:
            last = before.get(slot.id)
            if not last or last.task != slot.task or slot.prefilled < last.done:
                last = Prefill(slot.task, slot.prefilled, None, None)
            elif slot.prefilled > last.done:
                rate = None if last.since is None else (slot.prefilled - last.done) / (now.time - last.since)
                last = Prefill(slot.task, slot.prefilled, now.time, rate)
            found[slot.id] = last
    return found

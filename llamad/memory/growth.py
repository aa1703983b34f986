"""The RAM that a server takes only as it works, its prompt cache and its checkpoints, held to a share of the room."""

from typing import NamedTuple

from llamad.llamacpp.demand import DEFAULT_PROMPT_CACHE, MIB, Demand
from llamad.llamacpp.estimate import checkpoint_bytes

_LEAST_PROMPT_CACHE = 64 * MIB
# One request makes up to three, and without them every turn would read its whole conversation again.
_LEAST_CHECKPOINTS = 4


class Growth(NamedTuple):
    """The RAM that is planned for a server's prompt cache and checkpoints."""

    prompt_cache: int
    checkpoints: int  # bytes if every slot had its most checkpoints
    # The part of that within its share. Slots seldom all have their most, and no model should be evicted for that.
    reserved: int
    options: dict[str, str]  # options that lower the sizes which the user has left open


def plan_growth(demand: Demand, spare: int, sharers: int) -> Growth:
    options, cache = {}, demand.prompt_cache
    if cache is None:
        cache = min(_steps(spare // (sharers + 1), _LEAST_PROMPT_CACHE) * _LEAST_PROMPT_CACHE, DEFAULT_PROMPT_CACHE)
        spare -= cache  # one that the user has set is counted already
        if cache < DEFAULT_PROMPT_CACHE:
            options["cache-ram"] = str(cache // MIB)
    count, size = demand.checkpoints.per_slot, checkpoint_bytes(demand) * demand.slots
    if not size:
        return Growth(cache, 0, 0, options)
    fitting = _steps(spare // (sharers + 1), size)
    if demand.checkpoints.is_open and (fewer := max(fitting, _LEAST_CHECKPOINTS)) < count:
        count, options["ctx-checkpoints"] = fewer, str(fewer)
    return Growth(cache, count * size, min(count, fitting) * size, options)


def _steps(room: int, size: int) -> int:
    """Return how many of this size fit, rounded down to a power of two.

    The rounding lets a little more or less free memory give the same generated files.
    """
    return 1 << (room // size).bit_length() - 1 if room >= size else 0

"""What `llamad fit` prints, as JSON and as bars."""

from dataclasses import replace
from typing import TypedDict

from llamad.control.text import printable, size
from llamad.memory import advice, ledger
from llamad.memory.ledger import Pools
from llamad.memory.placement import HOST, MIN_CONTEXT, Need, Search, Use, at_context

_BAR_WIDTH = 40
# Letters, so that the bar reads the same with no colour and in a pipe.
_PARTS = {
    "weights": ("W", "weights"),
    "kv": ("K", "KV cache"),
    "compute": ("C", "compute"),
    "overhead": ("O", "overhead"),
}


class DeviceReport(TypedDict):
    id: str
    name: str
    sizes: dict[str, int]
    needed_bytes: int
    free_bytes: int
    total_bytes: int
    held_by: str


class Report(TypedDict):
    model: str
    architecture: str
    fits: bool
    sure: bool
    context_size: int  # for one request
    largest_context_size: int | None
    trained_context_size: int
    slots: int
    weights_bytes: int
    kv_bytes: int
    compute_bytes: int
    overhead_bytes: int
    total_bytes: int
    prompt_cache_bytes: int
    checkpoint_bytes: int
    devices: list[DeviceReport]
    start: str | None  # what a start would do about a model that does not fit
    fixes: list[str]


def report(need: Need, enabled: list[Need], pools: Pools) -> Report:
    assert need.demand
    placement = ledger.decide(need, enabled, pools)
    # Weights that are read from disk again and again do run, but nobody calls that fitting.
    demand = replace(need.demand, pageable=False)
    if not demand.context:
        is_whole = placement.fits and not placement.spill
        demand = at_context(demand, (is_whole and placement.context) or min(MIN_CONTEXT, demand.shape.trained))
    # A prompt cache that another model has yet to fill does not keep this one from loading.
    room = {key: pool.within_reach - pool.swap for key, pool in pools.items()}
    search = Search(need, room)
    chosen = tuple(card for key in placement.cards for card in need.cards if card.id == key)
    trial = search.balanced(demand, chosen)
    fits = min(search.slack(trial), default=0) >= 0 and search.host_has_room(trial)
    uses = trial.uses
    sums = {part: sum(getattr(use, part) for use in uses.values()) for part in _PARTS}
    start = f"A start puts {placement.spill} on the CPU." if placement.spill else None
    if not start and ledger.paging(need, placement, pools):
        start = "A start reads its weights from disk as it works."
    return Report(
        model=need.name,
        architecture=demand.shape.architecture,
        fits=fits,
        sure=need.sure,
        context_size=demand.for_one_request((demand.context or 0) // demand.streams),
        largest_context_size=advice.largest_context(need, demand, room),
        trained_context_size=demand.shape.trained,
        slots=demand.slots,
        weights_bytes=sums["weights"],
        kv_bytes=sums["kv"],
        compute_bytes=sums["compute"],
        overhead_bytes=sums["overhead"],
        total_bytes=sum(sums.values()),
        prompt_cache_bytes=placement.uses[HOST].prompt_cache,
        checkpoint_bytes=placement.checkpoint_bytes,
        devices=[_device(key, use, pools, room[key]) for key, use in uses.items()],
        start="A start is refused." if ledger.refusal(need, placement, pools) else start,
        fixes=[] if fits else advice.fixes(need, demand, room),
    )


def _device(key: str, use: Use, pools: Pools, free: int) -> DeviceReport:
    sizes = {part: getattr(use, part) for part in _PARTS} | ({"shared": use.shared} if use.shared else {})
    return DeviceReport(
        id=key,
        name=pools[key].name,
        sizes=sizes,
        needed_bytes=sum(sizes.values()),
        free_bytes=max(free, 0),
        total_bytes=pools[key].total,
        held_by=pools[key].holders(),
    )


def _bar(device: DeviceReport) -> str:
    """Draw a device as a bar: what others hold, then this model, then what is left.

    Whatever does not fit goes past the closing bracket.
    """
    taken = device["total_bytes"] - device["free_bytes"]
    scale = _BAR_WIDTH / max(device["total_bytes"], taken + device["needed_bytes"], 1)
    cells, end = "#" * round(taken * scale), taken
    if device["sizes"]["weights"]:
        cells += "W"  # so that a small model is not just its last letter
    for part, amount in device["sizes"].items():
        end += amount
        cells = cells.ljust(round(end * scale), _PARTS.get(part, ("G", ""))[0])
    edge = round(device["total_bytes"] * scale)
    return f"[{cells[:edge].ljust(edge, '.')}]{cells[edge:]}"


def describe(found: Report) -> str:
    lines = [f"{found['model']} ({found['architecture']}), with {found['context_size']:,} tokens for a request", ""]
    for device in found["devices"]:
        parts = [(*_PARTS.get(part, ("G", "on its GPU")), amount) for part, amount in device["sizes"].items()]
        lines += [
            f"{device['name']}: needs {size(device['needed_bytes'])} of {size(device['free_bytes'])} free",
            f"  {_bar(device)} {size(device['total_bytes'])}",
            "  " + "   ".join(f"{letter} {name} {size(amount)}" for letter, name, amount in parts if amount),
            *([f"  # held by {device['held_by']}"] if device["held_by"] else []),
        ]
    if found["prompt_cache_bytes"]:
        lines.append(f"  Its prompt cache can add {size(found['prompt_cache_bytes'])}; cache-ram sets that.")
    if found["checkpoint_bytes"]:
        lines.append(f"  Its checkpoints can add {size(found['checkpoint_bytes'])}; ctx-checkpoints sets that.")
    is_close = all(device["needed_bytes"] <= device["free_bytes"] for device in found["devices"])
    verdict = f"It does not fit{' with a safe margin' if is_close else ''}. {found['start'] or ''}"
    lines += ["", "It fits." if found["fits"] else verdict]
    if found["largest_context_size"] == found["trained_context_size"]:
        lines.append(f"The {found['trained_context_size']:,} tokens that it was trained for fit.")
    elif found["largest_context_size"]:
        lines.append(f"The largest context that fits is {found['largest_context_size']:,} tokens for a request.")
    if found["fixes"]:
        choice = ", any one of these, the cheapest first" if len(found["fixes"]) > 1 else ""
        lines += [f"To make it fit{choice}:", *(f"  - {fix}" for fix in found["fixes"])]
    elif not found["fits"]:
        lines.append("No one setting makes it fit; free some memory, or use a smaller model.")
    if not found["sure"]:
        lines.append("These figures are a guide: llamad does not follow this architecture or one of these options.")
    return "\n".join(printable(line.rstrip()) for line in lines)

"""Who holds what on each card and in the host's memory, and what that leaves for one more model."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from llamad.control.text import size
from llamad.memory.cards import Card
from llamad.memory.placement import HOST, MAX_CONTEXT, MIN_CONTEXT, FreeBytes, Need, Placement, last_true, place


class Holding(NamedTuple):
    """The bytes that one model holds in one pool."""

    total: int
    firm: int  # the rest is caches that may not grow, and weights that can be read again


@dataclass(frozen=True)
class Pool:
    """The memory of one card or of the host, and who holds it."""

    name: str
    total: int
    others: int = 0  # used by programs that are not llamad's models
    held: dict[str, Holding] = field(default_factory=dict)
    swap: int = 0

    @property
    def free(self) -> int:
        return self.total - self.others - sum(holding.total for holding in self.held.values())

    @property
    def within_reach(self) -> int:
        """Return the most that one more model could get, counting swap and whatever others hold that is not firm."""
        return self.total + self.swap - self.others - sum(holding.firm for holding in self.held.values())

    def holders(self) -> str:
        sizes = {name: holding.firm for name, holding in self.held.items()} | {"other programs": self.others}
        largest = sorted((item for item in sizes.items() if item[1] >= 1 << 20), key=lambda item: -item[1])
        more = f" and {len(largest) - 5} more" if len(largest) > 5 else ""
        return ", ".join(f"{name} {size(held)}" for name, held in largest[:5]) + more


Pools = dict[str, Pool]


class Tenant(NamedTuple):
    name: str
    reserved: dict[str, Holding]
    in_use: dict[str, int]  # by pool, what the process has now, where that is known


def holdings(placement: Placement, measured: Mapping[str, int]) -> dict[str, Holding]:
    """Return what a model holds in each pool. What its launch really took wins over the estimate."""
    planned = {pool: Holding(use.total, use.firm) for pool, use in placement.uses.items()}
    return planned | {pool: Holding(used, used) for pool, used in measured.items()}


def pool(name: str, key: str, total: int, used: int | None, tenants: Sequence[Tenant], swap: int = 0) -> Pool:
    """Build one pool from the memory in use and the models' reservations.

    A reservation stays even while its memory is not in use, because an idle AMD card moves a model out to the host.
    """
    held, ours = {}, 0
    for tenant in tenants:
        reserved, now = tenant.reserved.get(key, Holding(0, 0)), tenant.in_use.get(key)
        ours += reserved.firm if now is None else now
        if reserved.total or now:
            held[tenant.name] = Holding(max(reserved.total, now or 0), max(reserved.firm, now or 0))
    return Pool(name, total, max((used or 0) - ours, 0), held, swap)


def without(pools: Pools, names: Collection[str]) -> Pools:
    return {
        key: replace(found, held={name: holding for name, holding in found.held.items() if name not in names})
        for key, found in pools.items()
    }


def empty_pools(cards: Iterable[Card], ram: int) -> Pools:
    return {card.id: Pool(card.label, card.total or 0) for card in cards} | {HOST: Pool("RAM", ram)}


def _less(room: FreeBytes, placements: Iterable[Placement]) -> dict[str, int]:
    left = dict(room)
    for placement in placements:
        for key, use in placement.uses.items():
            left[key] -= use.total
    return left


def _is_whole(placement: Placement) -> bool:
    return placement.fits and not placement.spill


def plan_together(needs: Sequence[Need], room: FreeBytes) -> dict[str, Placement]:
    """Place several models at once.

    Every open context gets the same size first, and then each takes what is left on its own cards.
    """
    ordered = sorted(needs, key=_precedence)

    def at_most(limit: int) -> dict[str, Placement]:
        placed: dict[str, Placement] = {}
        left = room
        for index, need in enumerate(ordered):
            placed[need.name] = place(need, left, limit, len(ordered) - index)
            left = _less(left, [placed[need.name]])
        return placed

    def is_even(limit: int) -> bool:
        """Return whether this limit costs no model a layer, and each whole one with an open context gets that much."""
        placed = at_most(limit)
        for need in ordered:
            now, before, demand = placed[need.name], narrow[need.name], need.demand
            is_open = demand and not demand.context and _is_whole(before)
            if (now.fits, now.spill) != (before.fits, before.spill):
                return False
            if demand and is_open and now.context != min(limit, demand.shape.trained):
                return False
        return True

    narrow = at_most(MIN_CONTEXT)
    limit = last_true(range(MIN_CONTEXT, MAX_CONTEXT + 1, 1024), is_even) or MIN_CONTEXT
    placed = at_most(limit)
    for need in ordered if limit < MAX_CONTEXT else []:
        left = _less(room, [other for name, other in placed.items() if name != need.name])
        grown, before = place(need, left), placed[need.name]
        if _is_whole(grown) and (grown.context or 0) > (before.context or 0):
            placed[need.name] = grown
    return placed


def _precedence(need: Need) -> tuple[bool, int, str]:
    """Return a sort key that puts models with no choice of card first, and then the large ones."""
    return need.may_choose, -need.demand.shape.weights if need.demand else 0, need.name


def decide(need: Need, enabled: Sequence[Need], pools: Pools, coming: Collection[str] = ()) -> Placement:
    """Return where a model goes now.

    The enabled models are planned together, so that none depends on which started first. `coming` are the models whose
    start is queued. A model that is merely stopped pushes no other to the CPU.
    """
    planned = plan_together(enabled, {key: found.total - found.others for key, found in pools.items()})
    running = {name for found in pools.values() for name in found.held}
    now = {key: found.free for key, found in pools.items()}
    spare = _less(now, [placement for name, placement in planned.items() if name not in (*running, need.name)])
    own = planned.get(need.name)
    gives_way = spare == now or bool(set(coming) - running - {need.name})
    if own and own.fits and (gives_way or not own.spill) and all(_needed(own, key) <= spare[key] for key in own.uses):
        return own
    if _is_whole(placement := place(need, spare)) or spare == now:
        return placement
    return place(need, now)


def _needed(placement: Placement, key: str) -> int:
    return placement.uses[key].firm + placement.uses[key].growth


def refusal(need: Need, placement: Placement, pools: Pools) -> str | None:
    """Return why a model surely cannot fit, or None. It is sure only if the weights and cache alone are too much."""
    if not (need.sure and need.demand and need.demand.shape.known):
        return None
    uses = placement.uses
    cards = [card for card in need.cards if card.id in placement.cards]
    own = [card.id for card in cards if not card.shared]
    groups = [([key], uses[key].floor) for key in own]
    if not need.demand.split and own:
        groups = [(own, sum(needed for _, needed in groups))]
    groups.append(([HOST], uses[HOST].floor + sum(uses[card.id].floor for card in cards if card.shared)))
    for keys, needed in groups:
        if needed > sum(max(pools[key].within_reach, 0) for key in keys):
            stop = "stop a model, or " if any(pools[key].held for key in keys) else ""
            return (
                f"it needs at least {size(needed)}, but {crowding([pools[key] for key in keys])}; "
                f"{stop}see `llamad fit {need.name}`"
            )
    return None


def paging(need: Need, placement: Placement, pools: Pools) -> str | None:
    """Return a warning if the mapped weights cannot all be in memory, so that each token waits for the disk."""
    use, host = placement.uses.get(HOST), pools[HOST]
    if not use or need.may_page or not use.pageable or use.firm + use.pageable <= host.within_reach - host.swap:
        return None
    fix = f"see `llamad fit {need.name}`, or set mmap = true to accept that"
    return f"its {size(use.pageable)} of weights are read from disk as it works, because {crowding([host])}; {fix}"


def crowding(pools: Iterable[Pool]) -> str:
    """Say how much each pool has free, and who holds the rest."""
    return " and ".join(
        f"{found.name} has {size(max(found.within_reach - found.swap, 0))} free of {size(found.total)}"
        + (f" (held by {holders})" if (holders := found.holders()) else "")
        for found in pools
    )

"""The ledger's answers to the scheduler: whether a model needs others gone, and whether that would help."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Self

from llamad.memory import ledger
from llamad.memory.ledger import Pools
from llamad.memory.placement import HOST, Need, Placement


def within_limit(pools: Pools, pinned: Collection[str], limit: int | None) -> Pools:
    """Return the pools as an on-demand model sees them: RAM past [limits] counts as taken."""
    if limit is None:
        return pools
    host = pools[HOST]
    total = min(host.total, limit + host.others + sum(held.total for name, held in host.held.items() if name in pinned))
    return pools | {HOST: replace(host, name="RAM under [limits]", total=total, swap=0)}


class Room:
    """Answers the scheduler's questions about memory, from one snapshot of the pools."""

    def __init__(
        self,
        needs: Mapping[str, Need | None],
        planned: Sequence[Need],
        pools: Mapping[str, Pools],
        movable: Collection[str],
        coming: Collection[str] = (),
    ) -> None:
        """Take a snapshot. `pools` holds the pools as each model that wants to start sees them.

        `movable` are the on-demand and leaving models. `planned` and `coming` are as for `ledger.decide`.
        """
        self._coming = coming
        self._needs, self._planned, self._pools, self._movable = needs, planned, pools, frozenset(movable)

    def _decide(self, need: Need, gone: Collection[str]) -> tuple[Placement, Pools]:
        pools = ledger.without(self._pools[need.name], gone)
        return ledger.decide(need, self._planned, pools, self._coming), pools

    def _grade(self, need: Need, gone: Collection[str]) -> tuple[int, ...]:
        placement, pools = self._decide(need, gone)
        on_cards = sum(placement.uses[card].weights for card in placement.cards)
        host = placement.uses[HOST]
        is_resident = host.firm + host.pageable <= pools[HOST].free
        return placement.fits, not placement.spill, is_resident, on_cards >> 26, placement.context or 0

    def _refusal(self, name: str) -> str | None:
        need = self._needs.get(name)
        return ledger.refusal(need, *self._decide(need, self._movable)) if need else None

    def placement(self, name: str) -> Placement | None:
        """Return where it would go as things stand."""
        return self._decide(need, [])[0] if (need := self._needs.get(name)) else None

    def with_started(self, name: str) -> Self:
        placement = self.placement(name)
        taken = ledger.holdings(placement, {}) if placement else {}
        pools = {
            viewer: {
                key: replace(pool, held=pool.held | {name: taken[key]}) if key in taken else pool
                for key, pool in seen.items()
            }
            for viewer, seen in self._pools.items()
        }
        return type(self)(self._needs, self._planned, pools, self._movable | {name}, self._coming)

    def alone(self, name: str) -> Placement | None:
        """Return where it would go with every on-demand model gone."""
        return self._decide(need, self._movable)[0] if (need := self._needs.get(name)) else None

    def is_hopeless(self, name: str) -> bool:
        return self._refusal(name) is not None

    def obstacle(self, name: str) -> str | None:
        """Return why a model cannot run even with every on-demand model gone, or None if it can.

        A pinned model is an obstacle even where it would only push this one to the CPU.
        """
        if not ((need := self._needs.get(name)) and need.demand):
            return None
        pinned = sorted({holder for pool in self._pools[name].values() for holder in pool.held} - self._movable)

        def runs_whole(gone: Collection[str]) -> bool:
            placement, pools = self._decide(need, {*self._movable, *gone})
            return not (placement.spill or ledger.refusal(need, placement, pools))

        if pinned and not runs_whole([]) and runs_whole(pinned):
            for holder in list(pinned):
                pinned = fewer if runs_whole(fewer := [other for other in pinned if other != holder]) else pinned
            return (
                f"its memory is held by {', '.join(pinned)}, which is pinned; `llamad stop {' '.join(pinned)}` frees it"
            )
        return self._refusal(name)

    def is_enough(self, name: str, gone: frozenset[str]) -> bool:
        """Return whether the model runs as well with these models gone as with every movable one gone."""
        if not (need := self._needs.get(name)) or gone >= self._movable:
            return True
        if not need.demand:  # its size is not known, so it gets its cards to itself
            return not any(self._pools[name][card.id].held.keys() & (self._movable - gone) for card in need.cards)
        return self._grade(need, gone) >= self._grade(need, self._movable)

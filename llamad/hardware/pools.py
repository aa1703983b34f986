"""The ledger's pools, from what the machine says now."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from llamad.hardware import host
from llamad.hardware.reading import Reading
from llamad.memory.cards import REMOTE, Card
from llamad.memory.ledger import Holding, Pools, Tenant, pool
from llamad.memory.placement import HOST


class Resident(NamedTuple):
    """A model that holds memory or has some reserved."""

    name: str
    pid: int  # 0 until its process has started
    reserved: dict[str, Holding]


def read_pools(cards: Sequence[Card], readings: Mapping[str, Reading], residents: Sequence[Resident]) -> Pools:
    tenants = [Tenant(name, reserved, _in_use(pid, reserved, cards, readings)) for name, pid, reserved in residents]
    memory = host.memory()
    pools = {
        card.id: pool(card.label, card.id, card.total or 0, readings.get(card.id, Reading()).used, tenants)
        for card in cards
    }
    for card in (card for card in cards if card.vendor == REMOTE):  # a worker serves one model at a time
        found = pools[card.id]
        pools[card.id] = replace(found, held=dict.fromkeys(found.held, Holding(found.total, found.total)))
    return pools | {HOST: pool("RAM", HOST, memory.total, memory.used, tenants, memory.swap)}


def _in_use(
    pid: int, reserved: Mapping[str, Holding], cards: Sequence[Card], readings: Mapping[str, Reading]
) -> dict[str, int]:
    if not pid:
        return dict.fromkeys(reserved, 0)
    found = {card: reading.by_process[pid] for card, reading in readings.items() if pid in reading.by_process}
    if memory := host.process_memory(pid):
        found[HOST] = memory.private + sum(found.get(card.id, 0) for card in cards if card.shared)
    return found

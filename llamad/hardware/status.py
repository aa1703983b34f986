"""Cards and their readings, as the status has them."""

from collections.abc import Mapping, Sequence

from llamad.control.types import GpuStatus, Holder
from llamad.hardware.pools import Resident
from llamad.hardware.reading import Reading
from llamad.memory.cards import Card, numbered


def gpu_statuses(
    cards: Sequence[Card], readings: Mapping[str, Reading], residents: Sequence[Resident]
) -> list[GpuStatus]:
    indexes = {card.id: index for index, card in enumerate(numbered(cards))}
    return [_status(card, indexes.get(card.id), readings.get(card.id, Reading()), residents) for card in cards]


def _status(card: Card, index: int | None, reading: Reading, residents: Sequence[Resident]) -> GpuStatus:
    holders = [
        Holder(
            name=name,
            used_bytes=reading.by_process.get(pid),
            reserved_bytes=reserved[card.id].total if card.id in reserved else None,
        )
        for name, pid, reserved in residents
        if card.id in reserved or pid in reading.by_process
    ]
    return GpuStatus(
        index=index,
        uuid=card.id,
        name=card.name,
        vendor=card.vendor,
        address=card.address or None,
        integrated=card.integrated,
        shared=card.shared,
        asleep=reading.asleep,
        problem=card.fault or None,
        total_bytes=card.total,
        used_bytes=reading.used,
        load_percent=reading.load,
        watts=reading.watts,
        watts_cap=reading.watts_cap,
        celsius=reading.celsius,
        models=holders,
    )

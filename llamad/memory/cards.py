"""Cards: what one is, which of them a binary can use, and which one a user means."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from llamad.llamacpp.devices import Device
from llamad.problems import Invalid, shown

NVIDIA, AMD, INTEL, OTHER = "nvidia", "amd", "intel", "other"
REMOTE = "rpc"  # in place of a vendor, for a device of a worker
VULKAN = "Vulkan"
NATIVE = {NVIDIA: "CUDA", AMD: "ROCm", INTEL: "SYCL"}
_VENDOR_WORDS = {NVIDIA: "nvidia|geforce|tesla|quadro", AMD: "amd|radeon", INTEL: "intel"}
_ADDRESS = re.compile(r"([0-9a-f]{4,8}:)?[0-9a-f]{2}:[0-9a-f]{2}\.\d")


@dataclass(frozen=True)
class Card:
    vendor: str
    address: str  # such as 0000:01:00.0; empty for a card that is not on the PCI bus
    name: str
    uuid: str = ""
    total: int | None = None
    integrated: bool = False
    shared: bool = False  # what it holds comes out of the host's memory
    bandwidth: float = 0  # GB/s, which is what bounds tok/s; 0 when not known
    minor: int | None = None  # the N in /dev/nvidiaN, which is not the card's index
    render: str = ""  # its render node, such as /dev/dri/renderD128
    kfd: tuple[int, int] | None = None  # its node in ROCm's order, and its id there
    fault: str = ""  # why it cannot be used now

    @property
    def id(self) -> str:
        return self.uuid or self.address or self.name

    @property
    def label(self) -> str:
        return f"{self.name} ({self.address.removeprefix('0000:')})" if self.address else self.name


class Offer(NamedTuple):
    """A card, as one binary can use it."""

    card: Card
    backend: str
    device: str  # the binary's name for it while no card is masked


class CardMissing(Invalid):
    """A card that the model needs is not there or not ready. Early in a boot, it may only be late."""


def unlisted(name: str) -> Card:
    """Return a card for a device that is on no PCI bus, or that has a driver which llamad does not read."""
    is_software = bool(re.match(r"(?i)llvmpipe|lavapipe|swiftshader", name))
    return Card(OTHER, "", name.partition(" (LLVM")[0], integrated=is_software, shared=is_software)


def match(devices: list[Device], cards: list[Card]) -> list[Offer]:
    """Find the card behind each device. The listing has no addresses, so among identical cards this is a guess."""
    pairs = [(device, card) for device in devices for card in cards if not card.fault and _may_be(device, card)]
    found: dict[Device, Card] = {}
    for device, card in sorted(pairs, key=lambda pair: _distance(*pair)):
        if device not in found and card not in (found[other] for other in found if other.backend == device.backend):
            found[device] = card
    offers: list[Offer] = []
    for device in devices:
        card = found.get(device) or unlisted(device.description)
        if not card.address and card.id in (offer.card.id for offer in offers):
            card = replace(card, name=f"{card.name} {device.name}")
        total = card.total or device.total
        if card.integrated:
            # Vulkan can use its own memory and the host's together. Before Linux 6.10, ROCm gets only its own.
            total = max(total, device.total) if device.backend == VULKAN else device.total
        offers.append(Offer(replace(card, total=total), device.backend, device.name))
    return offers


def _may_be(device: Device, card: Card) -> bool:
    if device.backend != VULKAN:
        return NATIVE.get(card.vendor) == device.backend
    return bool(re.search(_VENDOR_WORDS[card.vendor], device.description, re.IGNORECASE))


def _distance(device: Device, card: Card) -> tuple[bool, int, int]:
    ours, theirs = (set(re.findall(r"\w+", text.lower())) for text in (card.name, device.description))
    # The size of an Intel card is not known, but only the discrete ones have names like A770.
    wrong_kind = card.vendor == INTEL and card.integrated == bool(re.search(r"\b[AB]\d{2,3}M?\b", device.description))
    return wrong_kind, -len(ours & theirs), abs((card.total or device.total) - device.total)


def best_offers(offers: list[Offer]) -> list[Offer]:
    """Return one offer for each card, through its maker's own backend where the binary has it."""
    native = {offer.card.id for offer in offers if offer.backend != VULKAN}
    return [offer for offer in offers if offer.backend != VULKAN or offer.card.id not in native]


def rank(cards: Sequence[Card]) -> int:
    """Return 0 for no cards, 1 for only integrated cards, and 2 if a card is discrete."""
    return max((1 if card.integrated else 2 for card in cards), default=0)


def numbered(cards: Sequence[Card]) -> list[Card]:
    """Return the cards that have an index, in its order. An integrated card has one only if no card is discrete."""
    ordered = sorted((card for card in cards if card.address), key=lambda card: card.address)
    return [card for card in ordered if not card.integrated] or ordered


def find(wanted: list[int | str], cards: list[Card]) -> list[Card]:
    chosen = [_find(item, cards) for item in wanted]
    if len(set(chosen)) < len(chosen):
        raise Invalid("`gpu` names one card twice", _listing(cards))
    return chosen


def _find(wanted: int | str, cards: list[Card]) -> Card:
    text = str(wanted).lower().removeprefix("pci:")
    if isinstance(wanted, int):
        found = numbered(cards)[wanted : wanted + 1]
    elif text.startswith("gpu-"):
        found = [card for card in cards if card.uuid.lower().startswith(text)]
    elif _ADDRESS.fullmatch(text):
        found = [card for card in cards if card.address.endswith(text[-12:])]
    else:
        # "RTX 3090" is that card, not also the "RTX 3090 Ti" beside it.
        found = [card for card in cards if f" {card.name.lower()}".endswith(f" {text}")]
        found = found or [card for card in cards if text in card.name.lower()]
    if not found:
        raise CardMissing(f"no card that this llama-server can use matches {shown(wanted)}", _listing(cards))
    if len(found) > 1:
        raise Invalid(f"more than one card matches {shown(wanted)}", _listing(cards))
    if found[0].fault:
        raise CardMissing(found[0].fault)
    return found[0]


def _listing(cards: list[Card]) -> str:
    if all(card.shared and not card.address for card in cards):
        return 'it sees none: use a build with a GPU backend, check `llamad gpus`, or set gpu = "none"'
    counted = numbered(cards)
    rows = [f"{index}: {card.label}" for index, card in enumerate(counted)]
    return "it can use " + ", ".join(rows + [f"{card.label} by name" for card in cards if card not in counted])

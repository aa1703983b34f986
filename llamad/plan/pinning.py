"""What `gpu = …` resolves to."""

import re
from dataclasses import dataclass, field

from llamad.problems import Invalid, shown

# By driver, since nodes may appear after the unit is written.
_ANY_GPU = ["char-nvidia*", "char-drm", "char-kfd"]
_NVIDIA_SHARED = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"]


@dataclass(frozen=True)
class Card:
    index: int  # in PCI order, as nvidia-smi counts
    uuid: str
    address: str  # 0000:01:00.0
    name: str
    minor: int  # names /dev/nvidiaN, and is not the index


@dataclass(frozen=True)
class Pin:
    devices: list[str]
    env: dict[str, str] = field(default_factory=dict)
    cards: list[Card] = field(default_factory=list)


AUTO = Pin(_ANY_GPU)
AUTO_ON_WSL = Pin(["/dev/dxg"])
NONE = Pin([], {"CUDA_VISIBLE_DEVICES": ""})


def pin(wanted: list[int | str], cards: list[Card]) -> Pin:
    chosen = [_find(item, cards) for item in wanted]
    if len(set(chosen)) < len(chosen):
        raise Invalid("`gpu` names one card twice", _listing(cards))
    # By UUID, because CUDA's own indexes put the fastest card first. Their order is the order of the split.
    mask = ",".join(card.uuid for card in chosen)
    return Pin(_NVIDIA_SHARED + [f"/dev/nvidia{card.minor}" for card in chosen], {"CUDA_VISIBLE_DEVICES": mask}, chosen)


def _find(wanted: int | str, cards: list[Card]) -> Card:
    text = str(wanted).lower().removeprefix("pci:")
    if isinstance(wanted, int):
        found = [card for card in cards if card.index == wanted]
    elif text.startswith("gpu-"):
        found = [card for card in cards if card.uuid.lower().startswith(text)]
    elif re.fullmatch(r"([0-9a-f]{4,8}:)?[0-9a-f]{2}:[0-9a-f]{2}\.\d", text):
        found = [card for card in cards if card.address.endswith(text[-12:])]
    else:
        # "RTX 3090" is that card, not also the "RTX 3090 Ti" beside it.
        found = [card for card in cards if f" {card.name.lower()}".endswith(f" {text}")]
        found = found or [card for card in cards if text in card.name.lower()]
    if len(found) != 1:
        raise Invalid(f"{'more than one' if found else 'no'} NVIDIA card matches {shown(wanted)}", _listing(cards))
    return found[0]


def _listing(cards: list[Card]) -> str:
    if not cards:
        return 'there are none; use gpu = "auto"'
    return "the cards are " + ", ".join(f"{card.index} ({card.name}, {card.uuid})" for card in cards)


def device_names(listing: str, count: int) -> list[str]:
    """The names for --device, from what --list-devices printed inside the pinned sandbox."""
    names = re.findall(r"(?m)^\s+(CUDA\d+):", listing)
    if len(names) != count:
        message = f"this llama-server sees {len(names)} of the {count} pinned cards through CUDA"
        raise Invalid(message, 'use a CUDA build of llama.cpp, or gpu = "auto"')
    return names

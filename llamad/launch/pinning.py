"""How a model is held to its cards: masks in the environment, device nodes, and names for --device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from llamad.memory.cards import AMD, INTEL, NVIDIA, VULKAN, Card, Offer

# Variables that choose cards.
MASKS = (
    "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES",
    "ONEAPI_DEVICE_SELECTOR", "ZE_AFFINITY_MASK", "DRI_PRIME", "MESA_VK_DEVICE_SELECT",
)  # fmt: skip
_NVIDIA_SHARED = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"]


@dataclass(frozen=True)
class Pin:
    """The device nodes, variables and device names that hold a process to its cards."""

    devices: list[str]
    env: dict[str, str] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)  # in the order of the split


# By driver, since nodes may appear after the unit is written. NVIDIA's cards have the fixed number 195.
ANY = Pin(["char-195", "char-nvidia*", "char-drm", "char-kfd"])
ANY_ON_WSL = Pin(["/dev/dxg"])
NONE = Pin([], {"CUDA_VISIBLE_DEVICES": ""})


def unmasked(offers: list[Offer]) -> Pin:
    """Return a pin that opens the device nodes of these cards, and sets no mask yet."""
    found = []
    for card, backend, _ in offers:
        if card.vendor == NVIDIA:
            found += [*_NVIDIA_SHARED, f"/dev/nvidia{card.minor}"]
            found += ["/dev/nvidia-modeset"] if backend == VULKAN else []
        found += ["/dev/kfd"] if backend == "ROCm" else []
        found += [card.render] if card.render and backend != "CUDA" else []
    # If a card went away, its index would otherwise name the software driver, which runs on the CPU.
    on_hardware = {bool(card.address) for card, backend, _ in offers if backend == VULKAN} == {True}
    return Pin(list(dict.fromkeys(found)), {"VK_LOADER_DRIVERS_DISABLE": "*lvp*"} if on_hardware else {})


def pin(offers: list[Offer], machine: list[Card], opens: Callable[[Card], bool], vulkan: Mapping[str, int]) -> Pin:
    """Return the pin that holds a process to these cards.

    `opens` says which other cards the process can open: ROCm and SYCL count only those. `vulkan` has the loader's own
    index for each card, as seen under `unmasked`.
    """
    chosen = {offer.card.id for offer in offers}
    visible = [card for card in machine if not card.fault and (card.id in chosen or opens(card))]
    by_backend = {offer.backend: [card for card, used, _ in offers if used == offer.backend] for offer in offers}
    numbers = {card.id: number for cards in by_backend.values() for number, card in enumerate(cards)}
    # A backend that is left out would still take memory on the cards that it finds.
    env = {"GGML_VK_VISIBLE_DEVICES": ",".join(str(vulkan[card.id]) for card in by_backend.get(VULKAN, []))}
    if "CUDA" in by_backend or "ROCm" not in by_backend:
        # By UUID, because CUDA's own indexes put the fastest card first.
        env["CUDA_VISIBLE_DEVICES"] = ",".join(card.uuid for card in by_backend.get("CUDA", []))
    if cards := by_backend.get("ROCm"):
        order = [
            card.id for card in sorted(visible, key=lambda card: card.kfd or ()) if card.vendor == AMD and card.kfd
        ]
        env["ROCR_VISIBLE_DEVICES"] = ",".join(card.uuid or str(order.index(card.id)) for card in cards)
        if "CUDA" in by_backend:  # HIP reads CUDA's mask unless it has its own
            env["HIP_VISIBLE_DEVICES"] = ",".join(map(str, range(len(cards))))
    if "SYCL" in by_backend:
        intel = sorted((card for card in visible if card.vendor == INTEL), key=lambda card: card.address)
        used = {card.id for card in by_backend["SYCL"]}
        indexes = {card.id: index for index, card in enumerate(intel) if card.id in used}
        env["ZE_ENABLE_PCI_ID_DEVICE_ORDER"] = "1"
        env["ONEAPI_DEVICE_SELECTOR"] = "level_zero:" + ",".join(map(str, indexes.values()))
        numbers |= {card: number for number, card in enumerate(indexes)}  # that selector does not reorder
    bare = unmasked(offers)
    return Pin(bare.devices, bare.env | env, [f"{backend}{numbers[card.id]}" for card, backend, _ in offers])

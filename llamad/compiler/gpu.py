"""The `gpu` setting, resolved against the cards that are there and that the binary can use."""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from llamad.compiler.probes import Probes, Target
from llamad.config.model import ModelConfig
from llamad.hardware import nvidia
from llamad.hardware.machine import MACHINE
from llamad.launch import pinning
from llamad.launch.pinning import Pin
from llamad.llamacpp.demand import names_devices
from llamad.llamacpp.devices import Device
from llamad.llamacpp.program import stamp_if_any
from llamad.memory.cards import (
    INTEL,
    NATIVE,
    NVIDIA,
    VULKAN,
    Card,
    CardMissing,
    Offer,
    best_offers,
    find,
    match,
    rank,
    unlisted,
)
from llamad.problems import Invalid

_VULKAN_LISTER = [sys.executable, "-IS", str(Path(__file__).parents[1] / "hardware/vulkan.py")]
_VULKAN_DRIVERS = ("/usr/share/vulkan/icd.d", "/etc/vulkan/icd.d")
# These count devices in llama.cpp's own order, so under "auto" no card may be taken out or moved.
_COUNTING_OPTIONS = ("tensor-split", "main-gpu", "split-mode", "rpc")


@functools.cache
def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def _why_cpu(card: Card, complaint: str | None) -> str:
    if card.fault or complaint:
        return card.fault or f"llama-server cannot use {card.label} ({complaint}); check its driver"
    return f"this build of llama-server has no backend for {card.label}; use a {NATIVE[card.vendor]} or {VULKAN} build"


class Gpus:
    """Works out which cards a model may use.

    Call `resolve`, then `narrow` with the user's options, then `pin_for` with the cards that were chosen.
    """

    def __init__(
        self, config: ModelConfig, probes: Probes, target: Callable[[Pin], Target], *, sandboxed: bool
    ) -> None:
        self._config, self._probes, self._target, self._sandboxed = config, probes, target, sandboxed
        self._cards: list[Card] = []
        self._state: list[object] = []
        self.pin = pinning.NONE
        self.offers: list[Offer] = []
        self.may_choose = False
        self.mapped = True  # each offer is surely the card that it names
        self.late = False  # a card that it could use is not ready
        self.why_cpu: str | None = None
        self._unready: list[Card] = []
        self._backend_failed = self._cpu_was_asked = False

    def resolve(self) -> None:
        """Find the cards that the binary can use, and apply the `gpu` setting to them."""
        wanted = self._config["gpu"]
        masks = [name for name in pinning.MASKS if name in self._config.env]
        if masks and wanted != "auto":
            raise Invalid(f"`gpu` and {masks[0]} under [env] both choose cards", "keep `gpu` alone")
        if wanted == "none":
            return
        on_wsl = os.path.exists("/dev/dxg")
        self.pin = pinning.ANY_ON_WSL if on_wsl else pinning.ANY
        if any(card.vendor == NVIDIA for card in MACHINE.cards(wake=True)):
            nvidia.create_nodes()
        self._cards = MACHINE.cards(wake=True)
        if wanted == "auto" and not (self._cards or masks or on_wsl or os.path.exists("/dev/dri")):
            return
        self._state = [_boot(), MACHINE.state(), *map(stamp_if_any, _VULKAN_DRIVERS)]
        devices, complaint = self._list(self.pin)
        self.offers, self.mapped = match(devices, self._cards), not masks
        backends = {device.backend for device in devices}
        # Nearly every Intel machine has graphics, and few owners expect a model to run on them.
        expected = [card for card in self._cards if not (card.vendor == INTEL and card.integrated)]
        self._unready = [
            card for card in expected if card.fault and (not backends or backends & {VULKAN, NATIVE[card.vendor]})
        ]
        offered = {offer.card.id for offer in self.offers}
        self.late = bool(self._unready or (complaint and any(card.id not in offered for card in expected)))
        if wanted != "auto":
            self._choose(wanted)
        elif any(self._config.env[name].value in ("", "-1") for name in masks):
            self._cpu_was_asked = True
        elif masks and not self.offers:
            self.why_cpu = f"{masks[0]} under [env] leaves it no card; correct that"
        elif expected and not self.offers:
            self.why_cpu = _why_cpu(expected[0], complaint)
        self._backend_failed = bool(complaint) and not all(card.integrated for card in expected)

    def _list(self, pin: Pin) -> tuple[list[Device], str | None]:
        return self._probes.devices(self._probe(pin))

    def _probe(self, pin: Pin) -> Target:
        target = self._target(pin)
        return replace(target, stamps=[*target.stamps, *self._state])

    def _choose(self, wanted: list[int | str]) -> None:
        offers = {offer.card.id: offer for offer in best_offers(self.offers)}
        # A card that is not ready keeps its index, so that no other takes its place.
        known = [offer.card for offer in offers.values()] + self._unready
        try:
            chosen = find(wanted, known)
        except CardMissing:
            # llama.cpp lists a software device only when it is asked for.
            software = [card for card in self._vulkan_order(self.pin) if card.shared and card.id not in offers]
            offers |= {card.id: Offer(card, VULKAN, "") for card in software}
            chosen = find(wanted, known + software)
        self.pin, self.offers = self._confine([offers[card.id] for card in chosen])
        self.late = False

    def _vulkan_order(self, pin: Pin) -> list[Card]:
        """Return the cards in the order of the Vulkan loader in the sandbox. A card with two drivers appears twice."""
        by_address = {card.address: card for card in self._cards}
        rows = self._probes.output(replace(self._probe(pin), command=_VULKAN_LISTER), []).splitlines()
        return [by_address.get(address) or unlisted(name) for address, _, name in (row.partition(" ") for row in rows)]

    def _opens(self, card: Card) -> bool:
        """Return whether [service] lets the model open a card that is not its own."""
        allowed = self._config.service["DeviceAllow"].value if "DeviceAllow" in self._config.service else []
        return not self._sandboxed or any(rule.split()[:1] in ([], ["char-drm"], [card.render]) for rule in allowed)

    def _confine(self, offers: list[Offer]) -> tuple[Pin, list[Offer]]:
        """Return the pin for these cards, and the cards as the binary lists them under it. Raises CardMissing."""
        indexes = {}
        if on_vulkan := [offer.card for offer in offers if offer.backend == VULKAN]:
            order = [card.id for card in self._vulkan_order(pinning.unmasked(offers))]
            for card in on_vulkan:
                if card.id not in order:
                    raise CardMissing(f"Vulkan does not find {card.label} in the sandbox", "check its driver")
                indexes[card.id] = order.index(card.id)
        pin = pinning.pin(offers, self._cards, self._opens, indexes)
        if self.pin == pinning.ANY_ON_WSL:
            pin = replace(pin, devices=self.pin.devices)
        devices, complaint = self._list(pin)
        # llama.cpp sorts SYCL devices again, by their size.
        on_sycl = sorted((offer.card for offer in offers if offer.backend == "SYCL"), key=lambda card: card.address)
        sycl = {offer.card.id: offer.device for offer in match(devices, on_sycl) if offer.backend == "SYCL"}
        pin = replace(pin, names=[sycl.get(offer.card.id, name) for offer, name in zip(offers, pin.names, strict=True)])
        listed = {device.name: device for device in devices}
        confined = []
        for (card, backend, _), name in zip(offers, pin.names, strict=True):
            if name not in listed:
                message = f"in its sandbox, llama-server does not see {card.label} through {backend}"
                fix = f"use a {backend} build, and check the driver and [service]"
                raise CardMissing(message + (f" ({complaint})" if complaint else ""), fix)
            confined.append(Offer(replace(card, total=card.total or listed[name].total), backend, name))
        return pin, confined

    def add_remote(self, offers: list[Offer]) -> None:
        """Add the cards of RPC workers. They go in front, because they come first in llama.cpp's split."""
        if offers:
            self.offers, self.why_cpu = offers + self.offers, None

    def narrow(self, options: Mapping[str, str], ran_on: int) -> None:
        """Keep only the cards that these options would use. `ran_on` is the rank of the cards that it last ran on."""
        is_auto = self._config["gpu"] == "auto"
        by_hand = not self.mapped or names_devices(options) or any(key in options for key in _COUNTING_OPTIONS)
        if "device" in options:
            by_name = {offer.device.lower(): offer for offer in self.offers}
            self.offers = [by_name[name] for name in options["device"].lower().split(",") if name in by_name]
        elif is_auto:
            offers = best_offers(self.offers)
            self.offers = [offer for offer in offers if not offer.card.integrated] or offers
            known = all(offer.card.address for offer in self.offers)
            self.may_choose = len(offers) > 1 and known and not by_hand
        if is_auto and by_hand and len({offer.card.name for offer in self.offers}) < len(self.offers):
            self.mapped = False
        if "device" in options or options.get("n-gpu-layers") == "0" or self._cpu_was_asked:
            self.why_cpu = None
        elif is_auto:
            self._refuse_less_than(ran_on)

    def _refuse_less_than(self, ran_on: int) -> None:
        """Raise CardMissing if the model would fall back to a lesser kind of device.

        An integrated card in place of a discrete one is as much of a surprise as the CPU.
        """
        have = rank([offer.card for offer in self.offers])
        broken = [card.fault for card in self._unready if rank([card]) > have > 0]
        if have < ran_on or broken or (self._backend_failed and not have):
            reason = self.why_cpu or next(iter(broken), "the card that it last ran on is gone; check `llamad gpus`")
            instead = "name another card in `gpu`" if have else 'set gpu = "none" to run on the CPU'
            raise CardMissing(f"{reason}, or {instead}")

    def pin_for(self, cards: list[str]) -> Pin:
        offers = {offer.card.id: offer for offer in self.offers}
        if self.may_choose:
            return self._confine([offers[card] for card in cards])[0]
        return replace(self.pin, names=[offer.device for offer in self.offers])

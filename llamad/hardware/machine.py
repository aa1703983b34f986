"""The cards of every maker, and readings of them that leave a sleeping card asleep."""

import contextlib
import threading
import time
from collections.abc import Collection
from dataclasses import replace

from llamad.hardware import nvidia
from llamad.hardware.reading import Reading
from llamad.hardware.sysfs import Sysfs
from llamad.memory.cards import NVIDIA, Card
from llamad.problems import Invalid

# A card falls asleep after 5 s of quiet, and each reading starts that time again.
_QUIET_SECONDS = 15


class Machine:
    def __init__(self, sysfs: Sysfs | None = None) -> None:
        self.sysfs = sysfs or Sysfs()
        self.fault: str | None = None  # of the NVIDIA driver
        self._lock = threading.Lock()
        self._state: object = None
        self._cards: list[Card] = []
        self._nvidia: dict[str, Card] = {}  # by address; with no persistence daemon, asking can take seconds
        self._readings: dict[str, tuple[float, Reading]] = {}
        self._energy: dict[str, tuple[float, int]] = {}

    def state(self) -> object:
        """Return a value that changes when a card or a driver comes or goes."""
        patterns = ("dev/nvidia*", "dev/kfd", "dev/dxg", "dev/dri/renderD*", "sys/bus/pci/devices/*")
        return sorted(str(path) for pattern in patterns for path in self.sysfs.root.glob(pattern))

    def cards(self, *, wake: bool = False) -> list[Card]:
        """Return the cards in PCI order.

        Without `wake`, an NVIDIA card that has been asleep all along has only its address and name.
        """
        with self._lock:
            state = self.state()
            if state != self._state or any(card.fault for card in self._cards):
                self._state, self._cards, self._nvidia, self.fault = state, self.sysfs.cards(), {}, None
            on_bus = {card.address: card for card in self._cards}
            if nvidia.present() or any(card.vendor == NVIDIA and not card.fault for card in self._cards):
                self._identify([card for card in self._cards if card.vendor == NVIDIA and not card.fault], wake)
            known = {
                address: replace(card, render=on_bus.get(address, card).render)
                for address, card in self._nvidia.items()
            }
            cards = sorted((on_bus | known).values(), key=lambda card: card.address)
            return [self._judged(card, wake) for card in cards]

    def _identify(self, on_bus: list[Card], wake: bool) -> None:
        new = [card.address for card in on_bus if card.address not in self._nvidia]
        asked = [address for address in new if wake or not self.sysfs.asleep(address)]
        if asked or not (on_bus or self._nvidia):  # WSL and some containers show no PCI bus
            try:
                self._nvidia |= {card.address: card for card in nvidia.cards(asked if on_bus else None)}
                self.fault = None
            except Invalid as fault:
                self.fault = str(fault)

    def _judged(self, card: Card, wake: bool) -> Card:
        if card.vendor != NVIDIA or card.uuid or card.fault or (not wake and self.sysfs.asleep(card.address)):
            return card
        return replace(card, fault=self.fault or f"{card.label} does not answer; check `nvidia-smi`")

    def read(self, cards: list[Card], pids: Collection[int], *, sensors: bool = True) -> dict[str, Reading]:
        """Return a reading for each card, by its id.

        On AMD and Intel cards, memory by process is known only for `pids`. Without `sensors`, no earlier reading is
        reused.
        """
        now, usable = time.monotonic(), [card for card in cards if not card.fault]
        asleep = {card.id for card in usable if self.sysfs.asleep(card.address)}
        found = {card.id: last for card in usable if sensors and (last := self._recent(card, pids, now))}
        due = [card for card in usable if card.id not in asleep and card.id not in found]
        fresh: dict[str, Reading] = {}
        if through_nvml := [card for card in due if card.vendor == NVIDIA]:
            with contextlib.suppress(Invalid):
                fresh = nvidia.read(through_nvml, sensors=sensors)
        if others := [card for card in due if card.vendor != NVIDIA]:
            held = {pid: self.sysfs.held_by(pid, others) for pid in pids}
            for card in others:
                by_process = {pid: sizes[card.id] for pid, sizes in held.items() if card.id in sizes}
                reading = Reading(self.sysfs.used(card), by_process=by_process)
                fresh[card.id] = self._with_sensors(card, reading, now) if sensors else reading
        if sensors:
            self._readings |= {card: (now, reading) for card, reading in fresh.items()}
        sleeping = {card.id: Reading(self.sysfs.used(card), asleep=True) for card in usable if card.id in asleep}
        return {card.id: Reading() for card in cards} | found | fresh | sleeping

    def _recent(self, card: Card, pids: Collection[int], now: float) -> Reading | None:
        """Return the last reading of an unused card that could fall asleep if it were left alone."""
        then, reading = self._readings.get(card.id, (0, None))
        if not reading or reading.load or reading.by_process.keys() & pids or now - then > _QUIET_SECONDS:
            return None
        return reading if self.sysfs.may_sleep(card.address) else None

    def forget_readings(self) -> None:
        """Drop the remembered readings. Call this when a model has started or stopped."""
        self._readings = {}

    def _with_sensors(self, card: Card, reading: Reading, now: float) -> Reading:
        found = self.sysfs.sensors(card)

        def first(unit: float, *names: str) -> float | None:
            return next((found[name] / unit for name in names if name in found), None)

        watts = first(1e6, "power1_average", "power1_input")
        # Intel gives only a counter of microjoules. Under xe, the A series has it for the package and not the card.
        if (energy := found.get("energy1_input", found.get("energy2_input"))) is not None:
            then, before = self._energy.get(card.id, (now, 0))
            self._energy[card.id] = (now, energy)
            if watts is None and now > then and energy >= before:
                watts = (energy - before) / 1e6 / (now - then)
        cap = first(1e6, "power1_max", "power2_max", "power1_cap") or None  # Intel's cap is only for bursts
        celsius = first(1000, "temp1_input", "temp2_input")
        return replace(reading, load=found.get("gpu_busy_percent"), watts=watts, watts_cap=cap, celsius=celsius)

    def works_for(self, pid: int) -> bool:
        """Return whether an NVIDIA card on which this process holds memory is computing. NVML cannot say for whom."""
        readings = self.read([card for card in self.cards() if card.vendor == NVIDIA], [pid]).values()
        return any(reading.load and pid in reading.by_process for reading in readings)


MACHINE = Machine()

"""Cards as the kernel shows them. Nothing here wakes one, except `sensors`."""

import contextlib
import re
from pathlib import Path

from llamad.memory.cards import AMD, INTEL, NVIDIA, Card

_VENDORS = {"0x10de": NVIDIA, "0x1002": AMD, "0x8086": INTEL}
_DRIVERS = {NVIDIA: ("nvidia",), AMD: ("amdgpu",), INTEL: ("i915", "xe")}
_MAKERS = {NVIDIA: "NVIDIA", AMD: "AMD", INTEL: "Intel"}
_UNITS = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20}


def text(path: Path) -> str:
    try:
        return path.read_bytes().decode(errors="replace").strip()
    except OSError:  # a sleeping card refuses some reads
        return ""


def number(path: Path) -> int | None:
    return int(found) if (found := text(path)).isdecimal() else None


def is_asleep(device: Path) -> bool:
    return text(device / "power/runtime_status") in ("suspended", "suspending")


def _properties(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"(?m)^(\w+) (\d+)$", text(path))}


class Sysfs:
    def __init__(self, root: Path = Path("/")) -> None:
        self.root = root

    def folder(self, address: str) -> Path:
        return self.root / "sys/bus/pci/devices" / address

    def asleep(self, address: str) -> bool:
        return is_asleep(self.folder(address))

    def may_sleep(self, address: str) -> bool:
        return text(self.folder(address) / "power/control") == "auto"

    def cards(self) -> list[Card]:
        """Return the cards in PCI order.

        One with another driver, such as vfio-pci for a virtual machine, is left out.
        """
        found = []
        for folder in sorted(self.folder("").glob("*")):
            # Display controllers, and AMD's accelerators. Intel's accelerator is an NPU.
            kind = text(folder / "class")[:4]
            vendor = _VENDORS.get(text(folder / "vendor")) if kind in ("0x03", "0x12") else None
            if vendor and (kind == "0x03" or vendor == AMD):
                driver = (folder / "driver").resolve().name if (folder / "driver").is_symlink() else None
                if driver in (None, *_DRIVERS[vendor]):
                    found.append(self._card(folder, vendor, driver))
        return found

    def _card(self, folder: Path, vendor: str, driver: str | None) -> Card:
        address, name = folder.name, self._name(folder, vendor)
        render = next((f"/dev/dri/{node.name}" for node in folder.glob("drm/renderD*")), "")
        fault = ""
        if not driver or (vendor != NVIDIA and not (render and (self.root / render[1:]).exists())):
            wanted = " or ".join(_DRIVERS[vendor])
            fault = f"{name} ({address}) has no working driver; install or load {wanted}, and see `journalctl -k`"
        if vendor != AMD or fault:
            integrated = vendor == INTEL and address.endswith(":00:02.0")
            return Card(vendor, address, name, integrated=integrated, shared=integrated, render=render, fault=fault)
        vram, gtt = number(folder / "mem_info_vram_total"), number(folder / "mem_info_gtt_total")
        # Only an APU has a north bridge, or, as the MI300A, no memory of its own.
        has_bridge = any(text(label) == "vddnb" for label in folder.glob("hwmon/hwmon*/in1_label"))
        integrated = has_bridge or bool(gtt and not vram)
        shared = integrated and (gtt or 0) > (vram or 0)  # the driver prefers the larger
        kfd, uuid, bandwidth = self._kfd(render)
        total = gtt if shared and vram else vram or None  # several MI300A divide one GTT
        return Card(AMD, address, name, uuid, total, integrated, shared, bandwidth, render=render, kfd=kfd)

    def _name(self, folder: Path, vendor: str) -> str:
        device, revision = (text(folder / part).removeprefix("0x") for part in ("device", "revision"))
        if vendor == AMD:  # the name that ROCm and Mesa give it
            table = text(self.root / "usr/share/libdrm/amdgpu.ids")
            if row := re.search(rf"(?mi)^{re.escape(device)},\s+{re.escape(revision)},\s+(.+)", table):
                return row[1]
        udev = text(self.root / f"run/udev/data/+pci:{folder.name}")
        model = re.search(r"(?m)^E:ID_MODEL_FROM_DATABASE=(?:[^\[\n]*\[)?([^\]\n]+)", udev)
        return f"{_MAKERS[vendor]} {model[1] if model else device}"

    def _kfd(self, render: str) -> tuple[tuple[int, int] | None, str, float]:
        for node in self.root.glob("sys/class/kfd/kfd/topology/nodes/*"):
            found = _properties(node / "properties")
            if found.get("simd_count") and render.endswith(f"renderD{found.get('drm_render_minor')}"):
                bank = _properties(node / "mem_banks/0/properties")
                width = bank.get("width", 0)
                # Transfers for each cycle of the clock that it reports: HBM, GDDR6, GDDR5.
                rate = 2 if width >= 1024 else 16 if found.get("gfx_target_version", 0) >= 100000 else 4
                uuid = f"GPU-{found['unique_id']:016x}" if found.get("unique_id") else ""
                place = (int(node.name), number(node / "gpu_id") or 0)
                return place, uuid, bank.get("mem_clk_max", 0) * rate * width / 8000
        return None, "", 0

    def used(self, card: Card) -> int | None:
        """Return the bytes in use on a card, from a driver's counter that works while it sleeps. Intel has none."""
        vram, gtt = (number(self.folder(card.address) / f"mem_info_{kind}_used") for kind in ("vram", "gtt"))
        return gtt if card.shared else vram

    def sensors(self, card: Card) -> dict[str, int]:
        """Return a card's sensor values, by the names of their files. On some kernels, reading them wakes the card."""
        folder = self.folder(card.address)
        names = ["power1_average", "power1_input", "power1_cap", "power1_max", "power2_max"]
        names += ["energy1_input", "energy2_input", "temp1_input", "temp2_input"]
        paths = [folder / "gpu_busy_percent", *(hwmon / name for hwmon in folder.glob("hwmon/*") for name in names)]
        return {path.name: value for path in paths if (value := number(path)) is not None}

    def held_by(self, pid: int, cards: list[Card]) -> dict[str, int]:
        """Return the bytes that a process holds on each AMD or Intel card. Only root and its own user may look."""
        process = self.root / f"proc/{pid}"
        clients: dict[tuple[str, str], dict[str, str]] = {}
        nodes = {card.render for card in cards}
        with contextlib.suppress(OSError):
            for link in (process / "fd").iterdir():
                with contextlib.suppress(OSError):
                    if str(link.readlink()) in nodes:
                        info = dict(re.findall(r"(?m)^([\w-]+): *\t(.*)", text(process / "fdinfo" / link.name)))
                        clients[info.get("drm-pdev", ""), info.get("drm-client-id", link.name)] = info
        held = {}
        for card in cards:
            sizes = [_resident(info, card) for (address, _), info in clients.items() if address == card.address]
            rocm = number(self.root / f"sys/class/kfd/kfd/proc/{pid}/vram_{card.kfd[1]}") if card.kfd else None
            # fdinfo may or may not include what ROCm holds.
            if size := max(sum(sizes), rocm or 0):
                held[card.id] = size
        return held


def _resident(info: dict[str, str], card: Card) -> int:
    total = 0
    for region in ("vram", "vram0", "local0", *(("gtt", "system", "system0") if card.integrated else ())):
        value = info.get(f"drm-resident-{region}") or info.get(f"drm-memory-{region}", "")
        if size := re.fullmatch(r"(\d+) ?([KM]iB|)", value.strip()):
            total += int(size[1]) * _UNITS[size[2]]
    return total

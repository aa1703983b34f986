"""Host memory, and what one process uses of it."""

import contextlib
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

import psutil


def memory() -> tuple[int, int]:
    """Total and used bytes."""
    found = psutil.virtual_memory()
    return found.total, found.total - found.available


def process_memory(pid: int) -> tuple[int | None, int | None]:
    """Resident and locked bytes. psutil has no VmLck."""
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
    except OSError:
        return None, None
    sizes = {name: int(size) * 1024 for name, size in re.findall(rb"(?m)^Vm(RSS|Lck):\s+(\d+) kB", status)}
    return sizes.get(b"RSS"), sizes.get(b"Lck")


def locked_memory(pid: int) -> tuple[int | None, float]:
    """Locked bytes, and the limit on them, which is 0 when there is none."""
    try:
        limit = re.search(r"Max locked memory\s+(\d+)", Path(f"/proc/{pid}/limits").read_text())
    except OSError:
        return None, math.inf
    return process_memory(pid)[1], int(limit[1]) if limit else 0


@dataclass(frozen=True)
class Activity:
    cpu_seconds: float = 0
    # Page faults, disk traffic, and time on an AMD or Intel GPU. They move only when there is work.
    counters: tuple[object, ...] = ()
    clients: int = 0
    stopped: bool = False
    waits_for_disk: bool = False

    def worked_since(self, before: "Activity", seconds: float) -> bool:
        # Idle HTTP threads use a little CPU too. Killing would not help one that waits for a mount.
        busy = self.cpu_seconds - before.cpu_seconds > 0.02 * seconds
        return busy or self.counters != before.counters or self.waits_for_disk


def activity(pid: int) -> Activity:
    folder = Path(f"/proc/{pid}")
    try:
        fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
        counters: list[object] = [fields[9], re.findall(rb"read_bytes.*", (folder / "io").read_bytes())]
        sockets = 0
        for number in os.listdir(folder / "fd"):
            with contextlib.suppress(OSError):
                target = os.readlink(f"{folder}/fd/{number}")
                sockets += target.startswith("socket:") and int(number) > 2  # 1 and 2 are the journal
                if target.startswith("/dev/dri/"):
                    counters += re.findall(rb"drm-(?:engine|cycles)-.*", (folder / "fdinfo" / number).read_bytes())
    except OSError:
        return Activity()
    cpu_seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return Activity(cpu_seconds, tuple(counters), max(sockets - 1, 0), fields[0] == b"T", fields[0] == b"D")

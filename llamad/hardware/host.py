"""Host memory, and what one process uses of it."""

import contextlib
import math
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from llamad.hardware.sysfs import is_asleep, text


class Memory(NamedTuple):
    total: int
    used: int
    swap: int


class ProcessMemory(NamedTuple):
    resident: int
    locked: int
    private: int  # what counts as used: a mapped file does not, unless it is locked


def _sizes(path: str) -> dict[str, int]:
    return {name: int(size) * 1024 for name, size in re.findall(r"(?m)^(\w+):\s+(\d+) kB", text(Path(path)))}


def memory() -> Memory:
    found = psutil.virtual_memory()
    # ZFS gives its cache back when memory is needed, but the kernel does not count that as available.
    arc = dict(re.findall(r"(?m)^(size|c_min) +4 +(\d+)", text(Path("/proc/spl/kstat/zfs/arcstats"))))
    spare = max(int(arc.get("size", 0)) - int(arc.get("c_min", 0)), 0)
    return Memory(found.total, max(found.total - found.available - spare, 0), _sizes("/proc/meminfo")["SwapFree"])


def process_memory(pid: int) -> ProcessMemory | None:
    """Return a process's memory, or None if it has ended. This reads /proc, because psutil has no VmLck."""
    if "VmRSS" not in (sizes := _sizes(f"/proc/{pid}/status")):
        return None
    return ProcessMemory(sizes["VmRSS"], sizes["VmLck"], sizes["RssAnon"] + min(sizes["VmLck"], sizes["RssFile"]))


def bytes_taken_in(pid: int) -> int:
    """Return how many bytes of files a process has loaded, whether it maps them or reads them."""
    read = re.search(r"rchar: (\d+)", text(Path(f"/proc/{pid}/io")))
    return max(_sizes(f"/proc/{pid}/status").get("RssFile", 0), int(read[1]) if read else 0)


class CpuMeter:
    def __init__(self) -> None:
        self._at = -math.inf
        self._percent: float | None = None

    def percent(self) -> float | None:
        """Return the CPU load since the previous reading, or None if that was long ago."""
        age = time.monotonic() - self._at
        if age > 0.3:
            self._at, found = time.monotonic(), psutil.cpu_percent()
            self._percent = found if age < 120 else None
        return self._percent


def locked_memory(pid: int) -> tuple[int | None, float]:
    """Return a process's locked bytes, and the limit on them, which is 0 when there is none."""
    limit = re.search(r"Max locked memory\s+(\d+)", text(Path(f"/proc/{pid}/limits")))
    found = process_memory(pid)
    return found.locked if found else None, int(limit[1]) if limit else 0


@dataclass(frozen=True)
class Activity:
    """A snapshot of a process's counters. Comparing two shows whether it did any work in between."""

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


def activity(pid: int, root: Path = Path("/")) -> Activity:
    folder = root / f"proc/{pid}"
    try:
        fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
        counters: list[object] = [fields[9], re.findall(rb"read_bytes.*", (folder / "io").read_bytes())]
        sockets = 0
        for number in os.listdir(folder / "fd"):
            with contextlib.suppress(OSError):
                target = os.readlink(f"{folder}/fd/{number}")
                sockets += target.startswith("socket:") and int(number) > 2  # 1 and 2 are the journal
                if target.startswith("/dev/dri/") and not is_asleep(root / f"sys/class/drm/{target[9:]}/device"):
                    # Under xe, this read would wake the card.
                    counters += re.findall(rb"drm-(?:engine|cycles)-.*", (folder / "fdinfo" / number).read_bytes())
    except OSError:
        return Activity()
    cpu_seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return Activity(cpu_seconds, tuple(counters), max(sockets - 1, 0), fields[0] == b"T", fields[0] == b"D")

"""Host memory, and what one process uses of it."""

import math
import re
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


def cpu_seconds(pid: int) -> float:
    try:
        times = psutil.Process(pid).cpu_times()
    except psutil.Error:
        return 0.0
    return times.user + times.system

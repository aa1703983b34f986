"""The devices that a llama-server lists, and the memory that llama-fit-params reports."""

import re
from typing import NamedTuple

from llamad.llamacpp.demand import MIB


class Device(NamedTuple):
    name: str  # such as CUDA0
    backend: str
    description: str
    total: int


def parse_devices(listing: str, *, free: bool = False) -> list[Device]:
    """Parse the output of --list-devices. With `free`, each device's `total` is its free memory.

    BLAS is listed too, with no memory, and is left out. Older builds name a worker RPC[HOST:PORT].
    """
    rows = re.findall(r"(?m)^\s+(([A-Za-z]+)(?:\d*|\[\S+\])): (.*) \((\d{1,9}) MiB, (\d{1,9}) MiB free\)", listing)
    found = [
        Device(name, backend, description, int(free_mib if free else total_mib) * MIB)
        for name, backend, description, total_mib, free_mib in rows
    ]
    return [device for device in found if device.backend not in ("BLAS", "CPU") and device.total]


def cache_in_fit_print(output: str) -> int | None:
    """Return the bytes of cache that llama-fit-params reports, or None if it reports nothing.

    Each row of its output is a device, then its weights, cache and compute buffer in MiB.
    """
    sizes = re.findall(r"(?m)^\S+ \d+ (\d{1,9}) \d+ *$", output)
    return sum(map(int, sizes)) * MIB if sizes else None

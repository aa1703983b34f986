"""NVIDIA cards through NVML, which is open only for the length of a question."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from llamad.plan.pinning import Card
from llamad.problems import Invalid


@dataclass(frozen=True)
class Usage:
    card: Card
    total: int | None
    used: int | None
    by_process: dict[int, int]


@contextlib.contextmanager
def _nvml() -> Iterator[Any]:
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            raise Invalid("the NVIDIA driver was upgraded and does not match the running one", "reboot") from None
        raise Invalid(f"the NVIDIA driver does not answer ({error})", "check `nvidia-smi`") from None


def _devices(nvml: Any) -> list[tuple[Card, Any]]:
    handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
    by_address = {nvml.nvmlDeviceGetPciInfo(handle).busId.lower()[-12:]: handle for handle in handles}
    devices = []
    for index, (address, handle) in enumerate(sorted(by_address.items())):
        uuid, name = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
        devices.append((Card(index, uuid, address, name, nvml.nvmlDeviceGetMinorNumber(handle)), handle))
    return devices


def cards() -> list[Card]:
    """In PCI order. Raises Invalid when the driver is missing or broken."""
    with _nvml() as nvml:
        return [card for card, _ in _devices(nvml)]


def present() -> bool:
    return os.path.exists("/dev/nvidiactl") or os.path.exists("/proc/driver/nvidia")


def usage() -> list[Usage]:
    if not present():
        return []
    with _nvml() as nvml:
        return [_usage(nvml, card, handle) for card, handle in _devices(nvml)]


def _usage(nvml: Any, card: Card, handle: Any) -> Usage:
    def optional(query: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return query(handle, *arguments)
        except nvml.NVMLError:
            return None

    # Version 1 counts the driver's reserve as used.
    memory = optional(nvml.nvmlDeviceGetMemoryInfo, nvml.nvmlMemory_v2)
    by_process = {
        process.pid: process.usedGpuMemory
        for query in (nvml.nvmlDeviceGetGraphicsRunningProcesses, nvml.nvmlDeviceGetComputeRunningProcesses)
        for process in optional(query) or []
        if process.usedGpuMemory is not None
    }
    return Usage(card, memory.total if memory else None, memory.used if memory else None, by_process)


def works_for(pid: int) -> bool:
    """Whether a card on which this process holds memory is computing. NVML cannot say for whom."""
    if present():
        with contextlib.suppress(Invalid), _nvml() as nvml:
            held = [handle for card, handle in _devices(nvml) if pid in _usage(nvml, card, handle).by_process]
            return any(nvml.nvmlDeviceGetUtilizationRates(handle).gpu for handle in held)
    return False


def create_nodes() -> None:
    """CUDA makes its device nodes through a setuid helper, which a sandbox cannot run. With none, it uses the CPU."""
    if not present():
        return
    if not os.path.exists("/dev/nvidiactl"):
        with contextlib.suppress(Invalid):
            cards()  # NVML makes those of the cards
    if not os.path.exists("/dev/nvidia-uvm") and (helper := shutil.which("nvidia-modprobe")):
        subprocess.run([helper, "-u", "-c", "0"], check=False)

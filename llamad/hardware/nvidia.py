"""NVIDIA cards through NVML, which is open only for the length of a question."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from typing import Any

from llamad.hardware import host
from llamad.hardware.reading import Reading
from llamad.memory.cards import NVIDIA, Card
from llamad.problems import Invalid


@contextlib.contextmanager
def _nvml() -> Iterator[Any]:
    """Open NVML for the length of the block. Opening it wakes no card, but getting a card's handle does."""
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


def _optional(nvml: Any, handle: Any) -> Callable[..., Any]:
    def ask(name: str, *arguments: Any) -> Any:
        try:
            return getattr(nvml, f"nvmlDeviceGet{name}")(handle, *arguments)
        except nvml.NVMLError:
            return None

    return ask


def present() -> bool:
    return any(map(os.path.exists, ("/dev/nvidiactl", "/proc/driver/nvidia", "/usr/lib/wsl/lib/libnvidia-ml.so.1")))


def cards(addresses: list[str] | None) -> list[Card]:
    """Return the cards that answer, either at these addresses or, with None, anywhere.

    Raises Invalid when the driver is missing or broken.
    """
    found = []
    with _nvml() as nvml:
        for key in range(nvml.nvmlDeviceGetCount()) if addresses is None else addresses:
            with contextlib.suppress(nvml.NVMLError):  # a container may be denied one card, and a card may be lost
                by = nvml.nvmlDeviceGetHandleByIndex if addresses is None else nvml.nvmlDeviceGetHandleByPciBusId
                found.append(_card(nvml, by(key)))
    return found


def _card(nvml: Any, handle: Any) -> Card:
    ask = _optional(nvml, handle)
    memory = ask("MemoryInfo", nvml.nvmlMemory_v2)
    total = memory.total - memory.reserved if memory else getattr(ask("MemoryInfo"), "total", None)
    return Card(
        NVIDIA,
        nvml.nvmlDeviceGetPciInfo(handle).busId.lower()[-12:],
        nvml.nvmlDeviceGetName(handle),
        nvml.nvmlDeviceGetUUID(handle),
        # One with no memory to report, such as a DGX Spark, uses the host's.
        total=total or host.memory().total,
        integrated=not total,
        shared=not total,
        bandwidth=(ask("MaxClockInfo", nvml.NVML_CLOCK_MEM) or 0) * 2 * (ask("MemoryBusWidth") or 0) / 8000,
        minor=ask("MinorNumber"),
    )


def read(awake: list[Card], *, sensors: bool) -> dict[str, Reading]:
    found = {}
    with _nvml() as nvml:
        for card in awake:
            with contextlib.suppress(nvml.NVMLError):
                found[card.id] = _read(nvml, nvml.nvmlDeviceGetHandleByPciBusId(card.address), sensors)
    return found


def _read(nvml: Any, handle: Any, sensors: bool) -> Reading:
    ask = _optional(nvml, handle)
    # Version 1 counts the driver's reserve as used.
    used = getattr(ask("MemoryInfo", nvml.nvmlMemory_v2) or ask("MemoryInfo"), "used", None)
    by_process = {
        process.pid: process.usedGpuMemory
        for kind in ("Graphics", "Compute")
        for process in ask(f"{kind}RunningProcesses") or []
        if process.usedGpuMemory is not None
    }
    if not sensors:
        return Reading(used, by_process=by_process)
    watts, cap = (value and value / 1000 for value in (ask("PowerUsage"), ask("EnforcedPowerLimit")))
    load = getattr(ask("UtilizationRates"), "gpu", None)
    return Reading(used, load, watts, cap, ask("Temperature", nvml.NVML_TEMPERATURE_GPU), by_process)


def create_nodes() -> None:
    """Create CUDA's device nodes, without which a model would run on the CPU.

    CUDA makes them through a setuid helper, which a sandbox cannot run.
    """
    if present() and not os.path.exists("/dev/nvidia-uvm") and (helper := shutil.which("nvidia-modprobe")):
        subprocess.run([helper, "-u", "-c", "0"], check=False)

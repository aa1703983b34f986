"""llamad gpus"""

import argparse
import json

from llamad.cli.table import table
from llamad.control import text
from llamad.control.client import Client, Unreachable
from llamad.control.types import GpuStatus, ModelStatus


def run(arguments: argparse.Namespace) -> int:
    gpus, models = _read()
    print(json.dumps({"gpus": gpus}, indent=2) if arguments.json else _describe(gpus, models))
    return 1 if any(gpu["problem"] for gpu in gpus) else 0


def _read() -> tuple[list[GpuStatus], list[ModelStatus]]:
    """Return the cards and the models. Only the daemon knows which model holds what, so without it there are none."""
    try:
        with Client(timeout=30) as client:
            status = client.call("GetStatus")
        return status["gpus"], status["models"]
    except Unreachable:
        from llamad.hardware.machine import MACHINE
        from llamad.hardware.status import gpu_statuses

        cards = MACHINE.cards()
        return gpu_statuses(cards, MACHINE.read(cards, []), []), []


def _describe(gpus: list[GpuStatus], models: list[ModelStatus]) -> str:
    if not gpus:
        return "No NVIDIA, AMD or Intel card was found, so models run on the CPU."
    rows = [["GPU", "NAME", "ADDRESS", "MEMORY", "LOAD", "POWER", "TEMP", "MODELS"]]
    for gpu in gpus:
        memory = f"{text.size(gpu['used_bytes'])} / {text.size(gpu['total_bytes'])}"
        if gpu["shared"]:
            memory += " of RAM"
        holders = ", ".join(f"{holder['name']} {text.size(text.held(holder))}" for holder in gpu["models"])
        address = (gpu["address"] or text.UNKNOWN).removeprefix("0000:")
        rows.append([text.gpu_index(gpu), gpu["name"], address, memory, *text.sensors(gpu), holders])
    notes = [*dict.fromkeys(gpu["problem"] for gpu in gpus if gpu["problem"]), *_numbering(gpus)]
    names = {gpu["uuid"]: f"{text.gpu_index(gpu)} ({gpu['name']})" for gpu in gpus}
    for model in models:
        if model["gpus"] and not model["pid"]:
            notes.append(f"{model['name']} would start on {', then '.join(names.get(i, i) for i in model['gpus'])}")
    return "\n\n".join(filter(None, [table(rows), "\n".join(map(text.printable, notes))]))


def _numbering(gpus: list[GpuStatus]) -> list[str]:
    gpus = [gpu for gpu in gpus if gpu["vendor"] != "rpc"]
    counted = [gpu for gpu in gpus if gpu["index"] is not None]
    vendors = dict.fromkeys(gpu["vendor"] for gpu in counted)
    lines = [f"{gpu['name']} has no index; name it in `gpu`" for gpu in gpus if gpu["index"] is None]
    for vendor in vendors if len(vendors) > 1 else []:
        from llamad.memory.cards import NATIVE  # slow to import, and seldom needed

        own = [gpu["name"] for gpu in counted if gpu["vendor"] == vendor]
        listed = ", ".join(f"{index} is {name}" for index, name in enumerate(own))
        lines.append(f"A build with only {NATIVE[vendor]} counts its own cards: {listed}")
    return lines

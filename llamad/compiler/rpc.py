"""Treats a model's RPC workers as cards. A worker in use answers nobody else, so its last answer is used."""

import contextlib
import json
import re

from llamad.layout import Layout
from llamad.llamacpp.arguments import Argument
from llamad.llamacpp.devices import Device
from llamad.memory.cards import REMOTE, Card, Offer
from llamad.writing import write


def needs_workers(argument: Argument) -> bool:
    """Return whether llama-server would have to call the workers just to parse this argument."""
    names_one = any(re.search(r"(^|[,=])RPC[\d\[]", word) for word in argument.words)
    return argument.key == "rpc" or names_one


def record(worker: str, devices: list[Device], layout: Layout) -> None:
    write({layout.worker_record(worker): (json.dumps(devices), 0o644)})


def recorded(worker: str, layout: Layout) -> list[Device]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return [Device(*row) for row in json.loads(layout.worker_record(worker).read_bytes())]
    return []


def unknown(workers: list[str], layout: Layout) -> list[str]:
    """Return the workers whose devices have not been recorded yet."""
    return [worker for worker in workers if not recorded(worker, layout)]


def offers(workers: list[str], layout: Layout) -> list[Offer]:
    found: list[Offer] = []
    for worker in workers:
        devices = recorded(worker, layout)
        for index, device in enumerate(devices):
            name = f"{worker} #{index}" if len(devices) > 1 else worker
            card = Card(REMOTE, "", f"worker {name}", uuid=f"{worker}#{index}", total=device.total)
            # llama-server numbers the devices of all workers in one sequence, but each worker was asked alone.
            found.append(Offer(card, device.backend, re.sub(r"^RPC\d+", f"RPC{len(found)}", device.name)))
    return found


def worker_of(card: Card) -> str | None:
    return card.uuid.partition("#")[0] if card.vendor == REMOTE else None

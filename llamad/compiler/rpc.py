"""A model's workers as cards. One that is in use answers nobody else, so this goes by what each said last."""

import contextlib
import json
import re

from llamad.layout import Layout
from llamad.llamacpp.arguments import Argument
from llamad.llamacpp.devices import Device
from llamad.memory.cards import REMOTE, Card, Offer
from llamad.writing import write


def needs_workers(argument: Argument) -> bool:
    """llama-server could not even parse it without calling them."""
    names_one = any(re.search(r"(^|[,=])RPC[\d\[]", word) for word in argument.words)
    return argument.key == "rpc" or names_one


def record(worker: str, devices: list[Device], layout: Layout) -> None:
    write({layout.worker_record(worker): (json.dumps(devices), 0o644)})


def recorded(worker: str, layout: Layout) -> list[Device]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return [Device(*row) for row in json.loads(layout.worker_record(worker).read_bytes())]
    return []


def unknown(workers: list[str], layout: Layout) -> list[str]:
    return [worker for worker in workers if not recorded(worker, layout)]


def offers(workers: list[str], layout: Layout) -> list[Offer]:
    found: list[Offer] = []
    for worker in workers:
        devices = recorded(worker, layout)
        for index, device in enumerate(devices):
            name = worker + f" #{index}" * (len(devices) > 1)
            card = Card(REMOTE, "", f"worker {name}", uuid=f"{worker}#{index}", total=device.total)
            # llama-server counts on through all workers, and each was asked alone.
            found.append(Offer(card, device.backend, re.sub(r"^RPC\d+", f"RPC{len(found)}", device.name)))
    return found


def worker_of(card: Card) -> str | None:
    return card.uuid.partition("#")[0] if card.vendor == REMOTE else None

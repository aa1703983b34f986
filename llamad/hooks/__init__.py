"""The small programs that the units run around llama-server. Standard library only, and quick to start.

All but `prepare` run in the model's own sandbox, since its environment may name libraries that a user can write.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
import time

from llamad.control import address
from llamad.control.client import HOOKS, CallError, Client, Unreachable
from llamad.control.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HOOK_SOCKET = f"{address.SYSTEM_RUNTIME}/hooks/hooks.sock"  # as the sandbox sees it


def notify(message: str) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        path = os.environ["NOTIFY_SOCKET"]
        sock.sendto(message.encode(), "\0" + path[1:] if path.startswith("@") else path)


def announce(line: str, *, bad: bool = False) -> None:
    """On the Status: line of `systemctl status`, and in the journal."""
    line = printable(line)[:1000]
    notify(f"STATUS={line}")
    print(("<3>" if bad else "") + line, flush=True)


def ask(method: str, patience: float, path: str = _HOOK_SOCKET, interface: str = HOOKS, **parameters: Any) -> Any:
    """The daemon's reply, also across a restart of it. With no daemon it is empty, and the model goes on alone."""
    deadline = None
    while True:
        try:
            with Client(path, interface) as client:
                return client.call(method, **parameters)
        except (Unreachable, CallError):
            deadline = deadline or time.monotonic() + patience
            if time.monotonic() >= deadline:
                return {}
            time.sleep(0.05)


def stop_mark() -> str:
    return os.path.join(os.environ["RUNTIME_DIRECTORY"].split(":")[0], "stopping")


def prepare(name: str) -> int:
    ask("Prepare", 10, f"{address.SYSTEM_RUNTIME}/{address.SOCKET}", "io.llamad", name=name)
    return 0


def admit(name: str) -> int:
    if refusal := ask("Admit", 5, name=name).get("refusal"):
        announce(f"Failed: {refusal}", bad=True)
        return 1
    notify("STATUS=Loading")
    return 0


def ended(name: str) -> int:
    if "EXIT_STATUS" not in os.environ:  # it never ran
        return 0
    on_purpose = os.path.exists(stop_mark()) or os.environ["SERVICE_RESULT"] == "success"
    alone = f"Ended with {os.environ['EXIT_CODE']} {os.environ['EXIT_STATUS']}; see `journalctl -u llamad@{name}`"
    line = ask("Ended", 0 if on_purpose else 1, name=name, on_purpose=on_purpose).get("line")
    announce("Stopped" if on_purpose else line or alone, bad=not on_purpose)
    return 0


def main() -> int:
    step, name = sys.argv[1:]
    # A stop in the middle of a start ends the hook too, and that is no failure of the unit.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    if step in ("ready", "drain"):
        from llamad.hooks import server

        return server.ready(name) if step == "ready" else server.drain(name)
    return {"prepare": prepare, "admit": admit, "ended": ended}[step](name)

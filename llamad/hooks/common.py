"""What the sandboxed hooks share: how they speak to systemd and to the daemon."""

from __future__ import annotations

import os
import socket
import time

from llamad.control import address
from llamad.control.client import HOOKS, CallError, Client, Unreachable
from llamad.control.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FAILED = "Failed: "  # how a unit's status line begins when it gives the cause of a failure
_HOOK_SOCKET = f"{address.SYSTEM_RUNTIME}/hooks/hooks.sock"  # as the sandbox sees it


def notify(message: str) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        path = os.environ["NOTIFY_SOCKET"]
        sock.sendto(message.encode(), "\0" + path[1:] if path.startswith("@") else path)


def announce(line: str, *, bad: bool = False) -> None:
    """Show a line as the Status: of `systemctl status`, and write it to the journal."""
    line = printable(line)[:1000]
    notify(f"STATUS={line}")
    print(("<3>" if bad else "") + line, flush=True)


def ask(method: str, patience: float, timeout: float | None = None, **parameters: Any) -> Any:
    """Call the daemon and return its reply, retrying for `patience` seconds in case it is restarting.

    With no daemon the reply is empty, and the model goes on alone.
    """
    deadline = None
    while True:
        try:
            with Client(_HOOK_SOCKET, HOOKS, timeout) as client:
                return client.call(method, **parameters)
        except (Unreachable, CallError):
            deadline = deadline or time.monotonic() + patience
            if time.monotonic() >= deadline:
                return {}
            time.sleep(0.05)


def stop_mark() -> str:
    """Return the path of the file that tells the later hooks that this stop is on purpose."""
    return os.path.join(os.environ["RUNTIME_DIRECTORY"].split(":")[0], "stopping")

"""The hooks that talk to the server itself, so that they work with no daemon."""

import contextlib
import json
import os
import time
from typing import Any

from llamad.hooks.common import announce, ask, notify, stop_mark
from llamad.llamacpp import process
from llamad.llamacpp.endpoint import Endpoint
from llamad.llamacpp.server import Server
from llamad.llamacpp.worker import server_at

# A little less than the hook's own patience, so that systemd is the one to end a stalled load.
_STALL_USEC = (process.STALL_SECONDS - 5) * 1_000_000


def _facts(name: str) -> dict[str, Any]:
    with open(f"/var/lib/llamad/{name}/hooks.json") as file:
        facts: dict[str, Any] = json.load(file)
    with contextlib.suppress(KeyError, OSError), open(f"{os.environ['CREDENTIALS_DIRECTORY']}/api-keys") as file:
        facts["key"] = file.readline().strip()
    return facts


def _server(facts: dict[str, Any]) -> Server:
    return server_at(Endpoint(*facts["endpoint"]), facts.get("key"), int(os.environ["MAINPID"]))


def _copy_path() -> str:
    return os.path.join(os.path.dirname(stop_mark()), "started-with.json")


def ready(name: str) -> int:
    """Wait until the server has loaded, and then announce it."""
    facts = _facts(name)
    # By the time of the stop, an edit may have changed the port and the key on disk.
    with open(_copy_path(), "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        json.dump(facts, file)
    pid = int(os.environ.get("MAINPID", 0))
    if not pid or not process.wait_until_loaded(
        _server(facts), pid, lambda: notify(f"EXTEND_TIMEOUT_USEC={_STALL_USEC}")
    ):
        return 1
    announce(ask("Loaded", 0, name=name).get("line") or facts["line"])
    return 0


def drain(name: str) -> int:
    """Wait for the requests in flight to finish, and then end the server."""
    if "MAINPID" not in os.environ:
        return 0
    with open(stop_mark(), "w"), open(_copy_path()) as file:
        facts = json.load(file)
    with contextlib.suppress(OSError, ValueError):  # only the time limit is taken from the current settings
        facts["drain_seconds"] = _facts(name)["drain_seconds"]
    waiting = f"STATUS=Waiting for requests to finish\nEXTEND_TIMEOUT_USEC={_STALL_USEC}"
    server, deadline = _server(facts), time.monotonic() + facts["drain_seconds"]
    while time.monotonic() < deadline:
        reply = ask("Release", 0, timeout=2, name=name)
        if reply.get("seconds_left") is not None:  # the daemon has done a part of the waiting already
            deadline = min(deadline, time.monotonic() + reply["seconds_left"])
        if not reply.get("held"):
            break
        notify(waiting)
    process.drain_and_end(server, int(os.environ["MAINPID"]), deadline - time.monotonic(), lambda: notify(waiting))
    with open(stop_mark(), "w") as mark:  # for the next hook, which speaks to the daemon anyway
        json.dump(server.counters, mark)
    return 0

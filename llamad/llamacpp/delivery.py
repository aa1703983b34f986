"""Whether a server still has a reply to deliver. It reports a request as done once the last token is generated.

Standard library only, and nothing but /proc, since the drain hook runs it inside the model's sandbox.
"""

import contextlib
import os

from llamad.llamacpp.endpoint import Endpoint

_TCP_ESTABLISHED = "01"
_UNIX_CONNECTED = "03"


def send_queues(endpoint: Endpoint, pid: int) -> list[int]:
    """Return, for each open connection to the server, how many bytes its client has yet to take."""
    if endpoint.port is None:
        # The kernel does not show a Unix socket's queue here. The gateway closes its connection after each reply,
        # so an open one counts as waiting for more.
        return [1 for row in _table(pid, "unix", 7) if row[5] == _UNIX_CONNECTED and row[7:] == [endpoint.host]]
    rows = _table(pid, "tcp6" if ":" in endpoint.host else "tcp")
    own = [row for row in rows if row[3] == _TCP_ESTABLISHED and row[1].endswith(f":{endpoint.port:04X}")]
    return [int(row[4].partition(":")[0], 16) for row in own]


def is_delivering(endpoint: Endpoint, pid: int) -> bool:
    """Return whether the server is still sending a reply to a client.

    A thread with more to send is either running or waiting for a full queue. Any other connection is idle.
    """
    queues = send_queues(endpoint, pid)
    return any(queues) or (bool(queues) and _has_running_thread(pid))


def _table(pid: int, name: str, max_splits: int = -1) -> list[list[str]]:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/net/{name}", errors="replace") as file:
        return [row for line in file.read().splitlines()[1:] if len(row := line.split(None, max_splits)) > 5]
    return []


def _has_running_thread(pid: int) -> bool:
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/stat", "rb") as file:
                if file.read().rpartition(b")")[2].split()[:1] == [b"R"]:
                    return True
    return False

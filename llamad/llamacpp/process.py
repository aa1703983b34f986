"""Waiting for a llama-server to load, and ending one without cutting a request. For hooks and `llamad run`."""

import contextlib
import os
import select
import signal
import time
from collections.abc import Callable, Iterator

from llamad.llamacpp.delivery import is_delivering, send_queues
from llamad.llamacpp.server import Server

# Polling faster keeps alive the requests whose clients have left.
POLL_SECONDS = 1.5
STALL_SECONDS = 300
_DELIVERY_POLL_SECONDS = 0.1
# On SIGTERM it may wait for ever for a client to close.
_GRACE_SECONDS = 2.0
_SHORT_GRACE_SECONDS = 0.3


@contextlib.contextmanager
def _process(pid: int) -> Iterator[int]:
    """Open a handle that becomes readable when the process ends, and that never names a later process."""
    handle = os.pidfd_open(pid)
    try:
        yield handle
    finally:
        os.close(handle)


def _ended(handle: int, wait: float) -> bool:
    poll = select.poll()
    poll.register(handle, select.POLLIN)
    return bool(poll.poll(wait * 1000))


def progress(pid: int) -> tuple[str, ...]:
    """Return counters that change while the server works, leaving out the HTTP threads that our polling keeps busy."""
    counters: list[str] = []
    with contextlib.suppress(OSError):
        with open(f"/proc/{pid}/task/{pid}/stat") as file:
            counters += file.read().rpartition(")")[2].split()[7:13]  # page faults and CPU time
        with open(f"/proc/{pid}/io") as file:
            counters += [line for line in file if "_bytes" in line]  # a download runs on other threads
    return tuple(counters)


def wait_until_loaded(server: Server, pid: int, on_progress: Callable[[], None] = lambda: None) -> bool:
    """Wait until the server is healthy. Returns False if it ends first, and raises TimeoutError if it stalls."""
    began = checked = progressed = time.monotonic()
    seen = progress(pid)
    with contextlib.suppress(ProcessLookupError), _process(pid) as handle:
        while not server.healthy():
            # The wait grows with the load, so it adds at most 1% to it.
            if _ended(handle, min(max((time.monotonic() - began) / 100, 0.003), 0.25)):
                return False
            if time.monotonic() - checked > 1:
                checked, before, seen = time.monotonic(), seen, progress(pid)
                if seen != before:
                    progressed = checked
                    on_progress()
                elif checked - progressed > STALL_SECONDS:
                    raise TimeoutError
        return not _ended(handle, 0)
    return False


def seconds_until_next_look(server: Server, pid: int) -> float:
    """Return 0 if ending the server now would cut no request, and otherwise how soon to ask again."""
    # This comes first, since the connection of our own question lingers for a moment.
    had_clients = not server.endpoint.is_worker and bool(send_queues(server.endpoint, pid))
    if server.busy():
        return POLL_SECONDS
    return _DELIVERY_POLL_SECONDS if had_clients and is_delivering(server.endpoint, pid) else 0


def drain_and_end(server: Server, pid: int, limit: float, on_wait: Callable[[], None] = lambda: None) -> None:
    """Wait up to `limit` seconds for an idle moment, and then end the server. SIGTERM stops generation at once."""
    deadline = time.monotonic() + limit
    with contextlib.suppress(ProcessLookupError), _process(pid) as handle:
        while time.monotonic() < deadline and (wait := seconds_until_next_look(server, pid)):
            on_wait()
            if _ended(handle, max(min(wait, deadline - time.monotonic()), 0)):
                return
        _end(handle, _GRACE_SECONDS)


def end(pid: int) -> None:
    """End a server that has no requests to finish."""
    with contextlib.suppress(ProcessLookupError), _process(pid) as handle:
        _end(handle, _SHORT_GRACE_SECONDS)


def _end(handle: int, grace: float) -> None:
    signal.pidfd_send_signal(handle, signal.SIGTERM)
    if not _ended(handle, grace):
        signal.pidfd_send_signal(handle, signal.SIGKILL)
        _ended(handle, 60)

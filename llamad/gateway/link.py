"""The connections to the daemon: one for its orders, one for reports, and one for each arrangement of slots."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable
from typing import cast

from llamad.control.client import CallError, Client, Unreachable
from llamad.control.conversations import Arrangement
from llamad.control.leases import LEASES
from llamad.gateway.leases import HeldLeases
from llamad.gateway.refusal import ClientLeft

# A request that needs nothing of the daemon is reported with the others of this span.
_REPORT_SECONDS = 0.2
# A request waits this long for a daemon that is silent or restarting, and then goes on without its conversation.
_PATIENCE_SECONDS = 3
_LEAVE_ALONE_SECONDS = 10


def keep_linked(path: str, leases: HeldLeases) -> None:
    """Follow the daemon's orders and report to it, reconnecting for ever. Run this on a thread."""
    while True:
        session, ended = uuid.uuid4().hex, threading.Event()
        reporter = threading.Thread(target=_report, args=(path, leases, session, ended), daemon=True)
        with contextlib.suppress(Unreachable, CallError), Client(path, LEASES) as client:
            for orders in client.stream("Follow", session=session, held=leases.lose_daemon()):
                leases.obey(orders)
                if not reporter.ident:
                    reporter.start()
        ended.set()
        leases.urgent.set()
        leases.changed.set()
        if reporter.ident:
            reporter.join()
        leases.lose_daemon()
        time.sleep(0.05)


def _report(path: str, leases: HeldLeases, session: str, ended: threading.Event) -> None:
    while not ended.is_set():
        with contextlib.suppress(Unreachable, OSError), Client(path, LEASES) as client:
            while not ended.is_set():
                client.tell("Report", session=session, **leases.report())
                if not ended.is_set():
                    leases.changed.wait()
                    leases.urgent.wait(_REPORT_SECONDS)
        ended.wait(0.05)


class SlotLink:
    """Asks the daemon to save and restore conversations."""

    def __init__(self, path: str, leases: HeldLeases) -> None:
        self._path, self._leases = path, leases
        self._silent_until = 0.0

    def arrange(self, while_waiting: Callable[[], None], **parameters: object) -> Arrangement | None:
        """Return the daemon's answer, or None if it gives none. No request waits for one that was silent just now."""
        began = time.monotonic()
        while time.monotonic() > self._silent_until or not parameters["request"]:
            asked_at = time.monotonic()
            with contextlib.suppress(Unreachable, CallError), Client(self._path, LEASES, _PATIENCE_SECONDS) as client:
                for reply in client.stream("Arrange", **parameters):
                    self._silent_until = 0
                    if answer := reply.get("arrangement"):
                        return cast(Arrangement, answer)
                    with contextlib.suppress(ClientLeft):  # the answer says what the slots hold now, so it is needed
                        while_waiting()
            if time.monotonic() - asked_at >= _PATIENCE_SECONDS:
                self._silent_until = time.monotonic() + _LEAVE_ALONE_SECONDS
            if max(time.monotonic() - began, self._leases.seconds_without_daemon()) > _PATIENCE_SECONDS:
                break
            time.sleep(0.05)
        return None

"""The two connections to the daemon: its orders come on one, and reports go on the other."""

import contextlib
import threading
import time
import uuid

from llamad.control.client import CallError, Client, Unreachable
from llamad.control.leases import LEASES
from llamad.gateway.leases import HeldLeases

# A request that needs nothing of the daemon is reported with the others of this span.
_REPORT_SECONDS = 0.2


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

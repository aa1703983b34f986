"""/usr/lib/llamad/hook STEP NAME"""

import contextlib
import json
import os
import signal
import socket
import sys

from llamad.control.address import NEVER_ALLOWED
from llamad.hooks.common import FAILED, announce, ask, stop_mark


def refuse(name: str) -> int:
    """Fail a start that the daemon has refused, and show the reason."""
    alone = "llamad is not running, and left no settings that can start; see `systemctl status llamad`"
    announce(FAILED + (ask("Ended", 1, name=name, counters={}).get("cause") or alone), bad=True)
    return 1


def fence(name: str) -> int:
    """Fail a worker's start unless its address filter really works.

    Where the kernel cannot filter addresses, systemd only logs that, and starts the unit wide open.
    """
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        try:
            sock.sendto(b"", (NEVER_ALLOWED, 9))
        except PermissionError:
            return 0
    fix = "it needs cgroup v2 and BPF, which a container may lack, and no IPAddressAllow under [service]"
    announce(f"{FAILED}systemd does not enforce `allow-from` here, and anyone could use this worker; {fix}", bad=True)
    return 1


def ended(name: str) -> int:
    """Tell the daemon that the server has ended, and show why it did."""
    if "EXIT_STATUS" not in os.environ:  # it never ran
        return 0
    on_purpose = os.path.exists(stop_mark()) or os.environ["SERVICE_RESULT"] == "success"
    alone = f"Ended with {os.environ['EXIT_CODE']} {os.environ['EXIT_STATUS']}; see `journalctl -u llamad@{name}`"
    counters = {}
    with contextlib.suppress(OSError, ValueError), open(stop_mark()) as mark:
        counters = json.load(mark)
    reply = ask("Ended", 0 if on_purpose else 1, name=name, counters=counters)
    if reply.get("cause"):
        announce(FAILED + reply["cause"], bad=True)
    elif on_purpose or reply:  # the daemon also knows of a stop that came too early for the drain hook
        announce("Stopped")
    else:
        announce(alone, bad=True)
    return 0


def main() -> None:
    step, name = sys.argv[1:]
    # A stop in the middle of a start ends the hook too, and that is no failure of the unit.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    steps = {"refuse": refuse, "fence": fence, "ended": ended}
    if step not in steps:
        from llamad.hooks import server

        steps = {"ready": server.ready, "drain": server.drain}
    os._exit(steps[step](name))  # systemd is waiting, and there is nothing to clean up

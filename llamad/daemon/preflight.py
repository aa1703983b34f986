"""The last checks before a start, on what can have changed since a launch was generated."""

import asyncio
import errno
import logging
import os
import socket
import time

from llamad.launch.launch import Launch
from llamad.problems import Invalid
from llamad.tasks import in_thread

log = logging.getLogger(__name__)

# How long the kernel keeps a closed connection's port.
_TIME_WAIT_SECONDS = 65


async def check(launch: Launch, *, sandboxed: bool) -> None:
    if sandboxed and launch.process.sandbox.binds:
        await in_thread(_check_binds, launch)
    deadline = time.monotonic() + _TIME_WAIT_SECONDS
    if launch.endpoint.port and not _port_is_free(launch):
        log.info("%s: waiting up to a minute for the kernel to release its port", launch.name)
        while not _port_is_free(launch) and time.monotonic() < deadline:
            await asyncio.sleep(0.5)


def _check_binds(launch: Launch) -> None:
    """systemd follows links as root. One put there since the check could lead anywhere."""
    sources = [source for source, _, _ in launch.process.sandbox.binds]
    folders = {os.path.dirname(source) for source in sources}
    moved = [path for path in sources if os.path.islink(path)]
    for path in moved + [folder for folder in folders if os.path.realpath(folder) != folder]:
        raise Invalid(f"{path} has become a link since it was checked", "run `llamad check`")


def _port_is_free(launch: Launch) -> bool:
    """False while only closed connections hold the port: old and new builds cannot take those over from each other.

    Raises Invalid for a listener. An old build would share its port in silence, and its /health would pass for ours.
    """
    endpoint = launch.endpoint
    family = socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET
    with socket.socket(family) as probe:
        probe.settimeout(0.05)
        if probe.connect_ex((endpoint.address, endpoint.port)) == 0:
            raise Invalid(f"port {endpoint.port} is taken by another program", "stop that one, or change `port`")
    with socket.socket(family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT if launch.shares_port else socket.SO_REUSEADDR, 1)
        try:
            probe.bind((endpoint.host, endpoint.port))
        except OSError as error:
            if error.errno == errno.EADDRNOTAVAIL:
                raise Invalid(f"{endpoint.host} is not an address of this machine", "change `host`") from None
            return error.errno != errno.EADDRINUSE
    return True

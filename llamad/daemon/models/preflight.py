"""Looks at what a start needs from this machine right now: its port, and the files that are bound into its sandbox."""

import errno
import os
import socket

import psutil

from llamad.launch.launch import Launch
from llamad.policy.faults import Fault, FaultKind

# The kernel ends connections in these states by itself, within about a minute.
_CLOSING = (psutil.CONN_TIME_WAIT, psutil.CONN_FIN_WAIT1, psutil.CONN_FIN_WAIT2, psutil.CONN_LAST_ACK)


def moved_file(launch: Launch) -> Fault | None:
    """systemd follows links as root, so one that was put there since the file was checked could lead anywhere."""
    sources = [source for source, _, _ in launch.process.sandbox.binds]
    folders = {os.path.dirname(source) for source in sources}
    moved = [path for path in sources if os.path.islink(path)]
    for path in moved + [folder for folder in folders if os.path.realpath(folder) != folder]:
        return Fault(FaultKind.SETTINGS, f"{path} has become a link since it was checked; run `llamad check`")
    return None


def port_fault(launch: Launch) -> Fault | None:
    """An old build would share a listener's port in silence, and the other's /health would then pass for its own."""
    endpoint = launch.endpoint
    if not endpoint.port:
        return None
    taken = Fault(FaultKind.PORT, f"port {endpoint.port} is taken by another program; stop that one, or change `port`")
    with _socket_for(launch) as probe:
        probe.settimeout(0.05)
        if probe.connect_ex((endpoint.address, endpoint.port)) == 0:
            return taken
    error = _bind_error(launch)
    if error == errno.EADDRNOTAVAIL:
        return Fault(FaultKind.PORT, f"{endpoint.host} is not an address of this machine; change `host`")
    if error != errno.EADDRINUSE:
        return None
    # Old and new builds cannot take a port over from each other's closed connections.
    states = [each.status for each in psutil.net_connections("tcp") if each.laddr and each.laddr.port == endpoint.port]
    if any(state not in _CLOSING for state in states) or (not states and _bind_error(launch)):
        return taken
    return Fault(FaultKind.PORT, "waiting up to a minute for the kernel to release its port", may_pass=True)


def _socket_for(launch: Launch) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in launch.endpoint.host else socket.AF_INET)


def _bind_error(launch: Launch) -> int | None:
    with _socket_for(launch) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT if launch.shares_port else socket.SO_REUSEADDR, 1)
        try:
            probe.bind((launch.endpoint.host, launch.endpoint.port))
        except OSError as error:
            return error.errno
    return None

"""Accepts connections, each on a thread of its own, and hands its sockets on so that no client waits for an exit.

Whatever the signal, it finishes the requests that it has, and then exits.

- SIGHUP: a successor takes over the sockets and the unit first. This is how it is upgraded.
- SIGUSR1: it leaves its unit first, so that systemd can start another gateway on other sockets.
- SIGTERM: systemd starts no other until this one has ended, so a relief serves new clients until then.
"""

import argparse
import contextlib
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
import time

import sdnotify

from llamad.control import address
from llamad.gateway.leases import HeldLeases
from llamad.gateway.link import SlotLink, keep_linked
from llamad.gateway.refusal import ClientLeft, Refusal
from llamad.gateway.serve import Gateway
from llamad.gateway.slots import AllSlots
from llamad.gateway.wire import Wire

MAX_CONNECTIONS = 1024
MAX_CONNECTIONS_FROM_ONE = 512  # beyond loopback
_FIRST_PASSED = 3


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="llamad's gateway. systemd or `llamad run` starts it.")
    parser.add_argument("--runtime", default=address.SYSTEM_RUNTIME)
    parser.add_argument("--sockets", type=int, nargs="*", help="descriptors (default: those from systemd)")
    parser.add_argument("--ready", type=int, help="a pipe from the gateway that this one replaces")
    parser.add_argument("--until", type=int, help="as a relief, serve only until this pipe is closed")
    return parser.parse_args()


def main() -> None:
    arguments = _arguments()
    passed = range(_FIRST_PASSED, _FIRST_PASSED + int(os.environ.pop("LISTEN_FDS", 0)))
    listeners = [
        socket.socket(fileno=number) for number in (passed if arguments.sockets is None else arguments.sockets)
    ]
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4 * MAX_CONNECTIONS), hard))
    signals, signalled = socket.socketpair()
    signalled.setblocking(False)
    signal.set_wakeup_fd(signalled.fileno())
    for kind in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(kind, lambda *_: None)
    leases, lease_socket = HeldLeases(), os.path.join(arguments.runtime, address.LEASE_SOCKET)
    slots = AllSlots(leases, SlotLink(lease_socket, leases))
    gateway = Gateway(leases, slots, os.path.join(arguments.runtime, address.SOCKET))
    if listeners:
        threading.Thread(target=keep_linked, args=(lease_socket, leases), daemon=True).start()
    if arguments.until:
        threading.Thread(target=_stop_at_end_of, args=(arguments.until,), daemon=True).start()
        os.environ.pop("NOTIFY_SOCKET", None)  # the unit is not ours
    sdnotify.SystemdNotifier().notify(f"MAINPID={os.getpid()}\nREADY=1")
    if arguments.ready:
        with contextlib.suppress(OSError), open(arguments.ready, "wb") as pipe:
            pipe.write(b"1")
    if not listeners:  # a stand-in, whose end is the end of the service
        time.sleep(0.05)
        return
    acceptor = _Acceptor(gateway)
    while True:
        number = acceptor.accept_until_signal(listeners, signals)
        slots.save_now()  # the next gateway will not know what the slots hold
        if _make_way(number, arguments.runtime, listeners, acceptor):
            break
    gateway.retiring.set()
    slots.close()
    for listener in listeners:
        listener.close()
    acceptor.wait_until_empty()
    slots.wait_until_saved()


def _make_way(number: int, runtime: str, listeners: list[socket.socket], acceptor: "_Acceptor") -> bool:
    """Do what a signal asks before the exit. Returns False if a successor did not come up, and this one must go on."""
    if number != signal.SIGTERM:
        return _start_another(runtime, listeners if number == signal.SIGHUP else [])
    if acceptor.has_clients and "NOTIFY_SOCKET" in os.environ:
        theirs, _ = os.pipe()  # our end closes when we exit
        _start_another(runtime, listeners, until=theirs)
    acceptor.gateway.stopping.set()
    return True


def _stop_at_end_of(pipe: int) -> None:
    os.read(pipe, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _start_another(runtime: str, listeners: list[socket.socket], until: int | None = None) -> bool:
    """Start a gateway on these sockets, and say whether it came up. setsid makes it systemd's own child."""
    numbers, (ours, theirs) = [listener.fileno() for listener in listeners], os.pipe()
    program = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    options = ["--runtime", runtime, "--ready", str(theirs), "--sockets", *map(str, numbers)]
    if until:
        options, numbers = [*options, "--until", str(until)], [*numbers, until]
    with open(ours, "rb", buffering=0) as ready:
        with contextlib.suppress(OSError), open(theirs, "wb"):
            subprocess.run(["setsid", "--fork", *program, *options], pass_fds=[theirs, *numbers], check=False)
        waiting = select.poll()  # select() takes only low descriptors
        waiting.register(ready)
        return bool(waiting.poll(10_000) and ready.read(1))


class _Acceptor:
    def __init__(self, gateway: Gateway) -> None:
        self.gateway = gateway
        self._peers: list[str] = []
        self._changed = threading.Condition()

    @property
    def has_clients(self) -> bool:
        return bool(self._peers)

    def accept_until_signal(self, listeners: list[socket.socket], signals: socket.socket) -> int:
        for listener in listeners:
            listener.setblocking(False)  # a successor may take the connection first
        while signals not in (ready := select.select([signals, *listeners], [], [])[0]):
            for listener in ready:
                with contextlib.suppress(OSError):
                    sock, (peer, *_) = listener.accept()
                    self._let_in(Wire(sock, peer))
        return signals.recv(1)[0]

    def _let_in(self, wire: Wire) -> None:
        with self._changed:
            is_local = wire.address in ("127.0.0.1", "::1", "::ffff:127.0.0.1")
            is_greedy = not is_local and self._peers.count(wire.address) >= MAX_CONNECTIONS_FROM_ONE
            if len(self._peers) < MAX_CONNECTIONS and not is_greedy:
                with contextlib.suppress(RuntimeError):  # no more threads
                    threading.Thread(target=self._serve, args=(wire,), daemon=True).start()
                    return self._peers.append(wire.address)
        with wire.sock, contextlib.suppress(ClientLeft):
            return wire.reply(429, Refusal(429, "there are too many connections").body(), b"Connection: close\r\n")
        return None

    def _serve(self, wire: Wire) -> None:
        try:
            self.gateway.serve(wire)
        finally:
            with self._changed:
                self._peers.remove(wire.address)
                self._changed.notify_all()

    def wait_until_empty(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._peers)
        time.sleep(0.3)  # for the last report

"""The way to a daemon: its socket on this machine, or ssh to another."""

import contextlib
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from llamad.control.client import CallError, Client, Unreachable
from llamad.control.types import Status

# The daemon sends a status every few seconds, so a longer silence means that it is lost.
_SILENCE_SECONDS = 15
_MAX_RETRY_SECONDS = 8


class Link:
    name = ""  # the host as the user wrote it

    @contextlib.contextmanager
    def client(self, timeout: float | None = None) -> Iterator[Client]:
        with Client(timeout=timeout) as client:
            yield client


class SshLink(Link):
    """A link to another machine. Each call is one `ssh HOST llamad bridge`, and all share the first's connection."""

    def __init__(self, name: str, folder: str) -> None:
        self.name = name
        self._options = [f"ControlPath={folder}/%C", "ControlMaster=auto", "ControlPersist=20", "ConnectTimeout=10"]
        self._options.append("ServerAliveInterval=5")
        self.may_prompt = True  # for a password or a host key; not once the dashboard has the terminal

    @contextlib.contextmanager
    def client(self, timeout: float | None = None) -> Iterator[Client]:
        options = [f"-o{option}" for option in self._options]
        if not self.may_prompt:
            options.append("-oBatchMode=yes")
        ours, theirs = socket.socketpair()
        with (
            Client(ours, timeout=None if self.may_prompt else timeout) as client,
            open(os.memfd_create("ssh"), "rb") as said,
        ):
            try:
                with theirs:
                    command = ["ssh", "-T", *options, "--", self.name, "llamad", "bridge"]
                    ssh = subprocess.Popen(command, stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=said)
            except OSError as error:
                raise Unreachable(f"cannot run ssh: {error.strerror}; install openssh-client") from None
            try:
                yield client
            except Unreachable as error:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    ssh.wait(0.2)
                lines = os.pread(said.fileno(), 4096, 0).decode(errors="replace").strip().splitlines()
                raise Unreachable(
                    lines[-1].removeprefix("llamad: ").removeprefix(f"{self.name}: ") if lines else str(error)
                ) from None
            finally:
                ssh.terminate()
                ssh.wait()


class Update(NamedTuple):
    link: Link
    status: Status | None
    may_control: bool = False
    lost: str = ""


def follow(link: Link, deliver: Callable[[Update], None]) -> None:
    """Deliver each status of a daemon, reconnecting for ever. Run this on a thread."""
    wait = 0.25
    while True:
        try:
            with link.client(_SILENCE_SECONDS) as client:
                setup = client.call("GetSetup")
                for status in client.stream("Watch"):
                    deliver(Update(link, checked(status), setup["may_control"]))
                    wait = 0.25
        except (Unreachable, CallError) as error:
            deliver(Update(link, None, lost=str(error)))
        time.sleep(wait)
        wait = min(wait * 2, _MAX_RETRY_SECONDS if link.name else 1)


def checked(status: Status) -> Status:
    if not status.keys() >= Status.__annotations__.keys():
        raise Unreachable("its llamad is older than this llamad-top; upgrade it")
    return status

"""Keeps the gateway listening where llamad.toml says: through its socket unit, or by itself under `llamad run`."""

import asyncio
import contextlib
import logging
import signal
import socket
import subprocess
from typing import Protocol

from llamad.daemon.state import State
from llamad.generated import HEADER
from llamad.layout import Layout
from llamad.llamacpp.endpoint import Endpoint
from llamad.systemd.bus import Bus, BusError, unit_path
from llamad.tasks import die_with_parent, python_command, spawn
from llamad.writing import write

log = logging.getLogger(__name__)

_SOCKET, _SERVICE = "llamad-gateway.socket", "llamad-gateway.service"
_IN_THE_UNIT = [Endpoint("127.0.0.1", 9930)]
_RETRY_SECONDS = 5
_IP_FREEBIND = 15


def _written(endpoint: Endpoint) -> str:
    return f"[{endpoint.host}]:{endpoint.port}" if ":" in endpoint.host else f"{endpoint.host}:{endpoint.port}"


class Doors(Protocol):
    async def listen(self, endpoints: list[Endpoint]) -> bool:
        """Says whether it does. Streams on the earlier addresses go on."""

    async def close(self) -> None: ...


async def keep_listening(state: State, doors: Doors) -> None:
    while True:
        wanted = state.gateway.listen
        is_listening = await doors.listen(wanted)
        places, fix = ", ".join(map(_written, wanted)), "stop the program that does, or change `listen` under [gateway]"
        problem = None if is_listening else f"the gateway cannot listen on {places}; {fix}"
        if problem not in (None, state.gateway_problem):
            log.error("%s", problem)
        state.listening, state.gateway_problem = wanted * is_listening, problem
        state.notify()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if is_listening else _RETRY_SECONDS):
                while state.gateway.listen == wanted:
                    await state.next_change().wait()


class SocketUnit:
    def __init__(self, layout: Layout, bus: Bus) -> None:
        self._drop_in, self._bus = layout.units / f"{_SOCKET}.d" / "50-llamad.conf", bus
        self._restart_due = layout.runtime / "socket-restart-due"  # on disk, in case the daemon is killed on the way

    async def _property(self, unit: str, name: str) -> str:
        return str((await self._bus.properties(unit_path(unit), "Unit", (name,)))[name])

    async def listen(self, endpoints: list[Endpoint]) -> bool:
        try:
            self._write(endpoints)
            if self._restart_due.exists():
                await self._bus.call("Reload")
                await self._bus.job("StopUnit", _SOCKET, "replace")
                await self._retire_gateway()
                self._restart_due.unlink()
            # An administrator who has masked it wants no gateway.
            if not endpoints or await self._property(_SOCKET, "LoadState") == "masked":
                return True
            return await self._bus.job("StartUnit", _SOCKET, "replace") == "done"
        except (BusError, OSError) as error:
            log.warning("cannot set up %s: %s", _SOCKET, error)
            return False

    def _write(self, endpoints: list[Endpoint]) -> None:
        lines = "".join(f"ListenStream={_written(endpoint)}\n" for endpoint in endpoints)
        body = f"[Socket]\nListenStream=\n{lines}" if endpoints else "[Unit]\nConditionPathExists=/nonexistent\n"
        text = "" if endpoints == _IN_THE_UNIT else f"{HEADER} from llamad.toml. Edit that file, not this one.\n{body}"
        if text != (self._drop_in.read_text() if self._drop_in.exists() else ""):
            self._restart_due.touch()
            if text:
                write({self._drop_in: (text, 0o644)})
            else:
                self._drop_in.unlink()

    async def _retire_gateway(self) -> None:
        """systemd does not start a socket whose service runs, and stopping that would wait for its streams."""
        if await self._property(_SERVICE, "ActiveState") not in ("inactive", "failed"):
            await self._bus.job("StartUnit", _SERVICE, "fail")  # one that is only starting could not take a signal
            await self._bus.call("KillUnit", "ssi", _SERVICE, "main", signal.SIGUSR1)
        for _ in range(300):
            if await self._property(_SERVICE, "ActiveState") in ("inactive", "failed"):
                return
            await asyncio.sleep(0.02)

    async def close(self) -> None:
        """The gateway outlives the daemon."""


def _listener(endpoint: Endpoint) -> socket.socket:
    """As llamad-gateway.socket makes it."""
    sock = socket.socket(socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET)
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)
        if sock.family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        sock.bind(endpoint[:2])
        sock.listen(socket.SOMAXCONN)
    except OSError:
        sock.close()
        raise
    return sock


class OwnSockets:
    """Starts the gateway at the first connection, as systemd does."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._sockets: list[socket.socket] = []
        self._gateway: asyncio.subprocess.Process | None = None

    async def listen(self, endpoints: list[Endpoint]) -> bool:
        await self.close()
        for _ in range(25):  # until the last gateway has let go of them
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                made = [stack.enter_context(_listener(endpoint)) for endpoint in endpoints]
                stack.pop_all()
                self._sockets = made
                self._watch()
                return True
            await asyncio.sleep(0.02)
        return False

    def _watch(self, *, on: bool = True) -> None:
        loop = asyncio.get_running_loop()
        for sock in self._sockets:
            if on:
                loop.add_reader(sock, self._activate)
            else:
                loop.remove_reader(sock)

    def _activate(self) -> None:
        self._watch(on=False)
        spawn(self._run(self._sockets))

    async def _run(self, sockets: list[socket.socket]) -> None:
        numbers = [sock.fileno() for sock in sockets]
        gateway = self._gateway = await asyncio.create_subprocess_exec(
            *python_command("llamad.gateway.main"),
            *("--runtime", str(self._layout.runtime), "--sockets", *map(str, numbers)),
            stdin=subprocess.DEVNULL,
            pass_fds=numbers,
            start_new_session=True,  # Ctrl-C is for the daemon, which drains first
            preexec_fn=die_with_parent,
        )
        await gateway.wait()
        await asyncio.sleep(0.1)
        if self._sockets is sockets:
            self._watch()

    async def close(self) -> None:
        self._watch(on=False)
        for sock in self._sockets:
            sock.close()
        self._sockets = []
        if self._gateway and self._gateway.returncode is None:
            self._gateway.terminate()

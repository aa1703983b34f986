"""The gateway's listening sockets: systemd's socket units, or our own under `llamad run`."""

import asyncio
import contextlib
import logging
import re
import signal
import socket
import subprocess
from pathlib import Path
from typing import Protocol

from llamad.generated import HEADER
from llamad.layout import Layout
from llamad.llamacpp.endpoint import Endpoint
from llamad.systemd.bus import Bus, BusError, unit_path
from llamad.tasks import die_with_parent, python_command, spawn
from llamad.writing import text_if_any, write

log = logging.getLogger(__name__)

_SOCKET, _SERVICE = "llamad-gateway.socket", "llamad-gateway.service"
_DEFAULT = Endpoint("127.0.0.1", 9930)
_IP_FREEBIND = 15
_FROM_TOML = f"{HEADER} from llamad.toml. Edit that file, not this one.\n"


class Listeners(Protocol):
    async def current(self) -> list[Endpoint]: ...

    async def listen(self, endpoints: list[Endpoint]) -> list[Endpoint]:
        """Listen on these and no others, and return those that work. Streams on the earlier addresses go on."""

    async def is_turned_off(self) -> bool:
        """Whether an administrator wants no gateway, whatever the settings say."""

    async def close(self) -> None: ...


def written(endpoint: Endpoint) -> str:
    return f"[{endpoint.host}]:{endpoint.port}" if ":" in endpoint.host else f"{endpoint.host}:{endpoint.port}"


def _bound(endpoint: Endpoint) -> socket.socket:
    """Make a socket as llamad-gateway.socket does. Raises OSError."""
    sock = socket.socket(socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET)
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)
        if sock.family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        sock.bind(endpoint[:2])
    except OSError:
        sock.close()
        raise
    return sock


def is_free(endpoint: Endpoint) -> bool:
    with contextlib.suppress(OSError), _bound(endpoint):
        return True
    return False


class SocketUnits:
    """A running socket unit can lose an address at a daemon-reload, but gains one only by closing them all.

    So llamad-gateway.socket keeps those of its addresses that stay, and each new one gets a socket unit of its own.
    """

    def __init__(self, layout: Layout, bus: Bus) -> None:
        self._folder, self._bus = layout.units, bus
        self._main = layout.units / f"{_SOCKET}.d" / "50-llamad.conf"
        self._change_due = layout.runtime / "socket-restart-due"  # on disk, in case the daemon is killed on the way

    def _others(self) -> list[Path]:
        return sorted(self._folder.glob("llamad-gateway-*.socket"))

    def _units(self) -> dict[str, list[Endpoint]]:
        """Return each socket unit with its addresses, as its text says."""
        main = text_if_any(self._main)
        others = {path.name: _addresses(text) for path in self._others() if HEADER in (text := text_if_any(path) or "")}
        return {_SOCKET: [_DEFAULT] if main is None else _addresses(main)} | others

    async def _property(self, unit: str, name: str) -> str:
        return str((await self._bus.properties(unit_path(unit), "Unit", (name,)))[name])

    async def _is_up(self, unit: str) -> bool:
        return await self._property(unit, "ActiveState") not in ("inactive", "failed")

    async def current(self) -> list[Endpoint]:
        with contextlib.suppress(BusError):
            return [place for unit, places in self._units().items() if await self._is_up(unit) for place in places]
        return []

    async def is_turned_off(self) -> bool:
        with contextlib.suppress(BusError):
            return await self._property(_SOCKET, "LoadState") == "masked"
        return False

    async def listen(self, endpoints: list[Endpoint]) -> list[Endpoint]:
        try:
            if not await self.is_turned_off():
                await self._change(endpoints)
            elif self._others():
                await self._change([])
        except (BusError, OSError) as error:
            log.warning("cannot set up %s: %s", _SOCKET, error)
        current = await self.current()
        return [place for place in endpoints if place in current]

    async def _change(self, endpoints: list[Endpoint]) -> None:
        before = self._units()
        running = {unit for unit in before if await self._is_up(unit)}
        in_main = [place for place in before[_SOCKET] if place in endpoints] if _SOCKET in running else []
        must_stop = {_SOCKET} if not in_main else set()
        if not in_main and _DEFAULT in endpoints and _unit_for(_DEFAULT) not in running:
            in_main = [_DEFAULT]
        wanted = {_SOCKET: in_main} | {_unit_for(place): [place] for place in endpoints if place not in in_main}
        if wanted != before:
            self._change_due.touch()
            self._write(wanted)
        if self._change_due.exists():
            await self._bus.call("Reload")
        for unit in running & (must_stop | (before.keys() - wanted.keys())):
            await self._bus.job("StopUnit", unit, "replace")
            running.discard(unit)
        if before.keys() - wanted.keys():
            for unit in before.keys() - wanted.keys():
                (self._folder / unit).unlink()
            await self._bus.call("Reload")
        missing = [unit for unit, places in wanted.items() if places and unit not in running]
        if missing or self._change_due.exists():
            await self._retire_gateway()
            self._change_due.unlink(missing_ok=True)
        for unit in missing:
            await self._bus.job("StartUnit", unit, "replace")

    def _write(self, units: dict[str, list[Endpoint]]) -> None:
        in_main, others = units[_SOCKET], {unit: places[0] for unit, places in units.items() if unit != _SOCKET}
        # Stopping llamad-gateway.socket stops them all, unless it has no address and is stopped anyway.
        part_of = f"PartOf={_SOCKET}\n" if in_main else ""
        files = {
            self._folder / unit: _OTHER.format(part_of=part_of, address=written(at)) for unit, at in others.items()
        }
        if in_main != [_DEFAULT] or others:
            lines = "".join(f"ListenStream={written(place)}\n" for place in in_main)
            body = f"[Socket]\nListenStream=\n{lines}" if in_main else "ConditionPathExists=/nonexistent\n"
            files[self._main] = f"[Unit]\nWants={' '.join(others)}\n{body}"
            # Whoever starts the gateway starts these first. systemd refuses to start a socket whose service runs.
            files[self._of_service()] = f"[Unit]\nWants={' '.join(others)}\nAfter={' '.join(others)}\n"
        write({path: (_FROM_TOML + text, 0o644) for path, text in files.items()})
        for path in {self._main, self._of_service()} - files.keys():
            path.unlink(missing_ok=True)

    def _of_service(self) -> Path:
        return self._folder / f"{_SERVICE}.d" / "50-llamad.conf"

    async def _retire_gateway(self) -> None:
        """Have the gateway close its sockets and leave its unit, since stopping it would wait for its streams."""
        if not await self._is_up(_SERVICE):
            return
        await self._bus.job("StartUnit", _SERVICE, "fail")  # one that is only starting could not take a signal
        invocation = await self._property(_SERVICE, "InvocationID")
        await self._bus.call("KillUnit", "ssi", _SERVICE, "main", signal.SIGUSR1)
        for _ in range(300):
            if not await self._is_up(_SERVICE) or await self._property(_SERVICE, "InvocationID") != invocation:
                return
            await asyncio.sleep(0.02)

    async def close(self) -> None:
        """The gateway outlives the daemon."""


_OTHER = f"""[Unit]
Description=llamad's gateway on {{address}}
{{part_of}}
[Socket]
ListenStream={{address}}
Service={_SERVICE}
FreeBind=yes
BindIPv6Only=ipv6-only
TriggerLimitIntervalSec=0
"""


def _unit_for(endpoint: Endpoint) -> str:
    return f"llamad-gateway-{re.sub(r'[^0-9A-Za-z.]', '_', endpoint.host)}-{endpoint.port}.socket"


def _addresses(text: str) -> list[Endpoint]:
    return [Endpoint(host, int(port)) for host, port in re.findall(r"(?m)^ListenStream=\[?(.+?)\]?:(\d+)$", text)]


class OwnSockets:
    """It starts the gateway at the first connection, as systemd does."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._sockets: dict[Endpoint, socket.socket] = {}
        self._serving: asyncio.Task[None] | None = None

    async def current(self) -> list[Endpoint]:
        return list(self._sockets)

    async def is_turned_off(self) -> bool:
        return False

    async def listen(self, endpoints: list[Endpoint]) -> list[Endpoint]:
        if set(endpoints) != self._sockets.keys():
            if self._serving:
                self._serving.cancel()
                await asyncio.wait([self._serving])
            for place in self._sockets.keys() - set(endpoints):
                self._sockets.pop(place).close()
            for place in [place for place in endpoints if place not in self._sockets]:
                await self._open(place)
            self._serving = spawn(self._serve(list(self._sockets.values()))) if self._sockets else None
        return [place for place in endpoints if place in self._sockets]

    async def _open(self, endpoint: Endpoint) -> None:
        for _ in range(25):  # until the last gateway has let go of the port
            with contextlib.suppress(OSError), contextlib.ExitStack() as on_error:
                sock = on_error.enter_context(_bound(endpoint))
                sock.listen(socket.SOMAXCONN)
                self._sockets[endpoint] = sock
                on_error.pop_all()
                return
            await asyncio.sleep(0.02)

    async def _serve(self, sockets: list[socket.socket]) -> None:
        numbers = [sock.fileno() for sock in sockets]
        while True:
            await _until_readable(numbers)
            gateway = await asyncio.create_subprocess_exec(
                *python_command("llamad.gateway.main"),
                *("--runtime", str(self._layout.runtime), "--sockets", *map(str, numbers)),
                stdin=subprocess.DEVNULL,
                pass_fds=numbers,
                start_new_session=True,  # Ctrl-C is for the daemon, which drains first
                preexec_fn=die_with_parent,
            )
            try:
                await gateway.wait()
            except asyncio.CancelledError:
                gateway.terminate()  # it closes its sockets, and finishes its streams
                raise
            await asyncio.sleep(0.1)

    async def close(self) -> None:
        await self.listen([])


async def _until_readable(numbers: list[int]) -> None:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    for number in numbers:
        loop.add_reader(number, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        for number in numbers:
            loop.remove_reader(number)

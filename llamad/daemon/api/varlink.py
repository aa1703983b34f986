"""A Varlink server: JSON objects that end in NUL, on a Unix socket."""

import asyncio
import contextlib
import functools
import inspect
import json
import logging
import os
import socket
import struct
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_origin

from llamad import __version__, control
from llamad.control.client import CallError

log = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 64 * 1024
MAX_CONNECTIONS_PER_USER = 64
_WRITE_SECONDS = 30
_SO_PEERGROUPS = 59
_SERVICE = "org.varlink.service"
_SERVICE_DESCRIPTION = f"""interface {_SERVICE}

method GetInfo() -> (vendor: string, product: string, version: string, url: string, interfaces: []string)
method GetInterfaceDescription(interface: string) -> (description: string)

error InterfaceNotFound (interface: string)
error MethodNotFound (method: string)
error MethodNotImplemented (method: string)
error InvalidParameter (parameter: string)
error PermissionDenied ()
error ExpectedMore ()
"""


@dataclass(frozen=True)
class Peer:
    """As the kernel recorded it at connect()."""

    pid: int
    uid: int
    gids: frozenset[int]

    @classmethod
    def of(cls, sock: socket.socket) -> "Peer":
        pid, uid, gid = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        groups = b""
        with contextlib.suppress(OSError):  # more than 256 groups, which is all that Python can ask for
            groups = sock.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024)
        return cls(pid, uid, frozenset([gid, *memoryview(groups).cast("I")]))


def standard_error(name: str, **parameters: str) -> CallError:
    return CallError(f"{_SERVICE}.{name}", parameters)


class Service:
    """A method takes the peer, then its parameters by name. One that streams is an async generator."""

    def __init__(self, interface: str, methods: list[Any], limit: int = MAX_MESSAGE_BYTES) -> None:
        self._limit = limit
        description = Path(control.__file__).with_name(f"{interface}.varlink").read_text()
        self._descriptions = {_SERVICE: _SERVICE_DESCRIPTION, interface: description}
        self._methods = {f"{interface}.{method.__name__.title().replace('_', '')}": method for method in methods}
        self._methods |= {f"{_SERVICE}.GetInfo": self._info, f"{_SERVICE}.GetInterfaceDescription": self._describe}
        self._connections: Counter[int] = Counter()

    async def _info(self, peer: Peer) -> dict[str, Any]:
        about = {"vendor": "llamad", "product": "llamad", "version": __version__, "url": "man:llamad(1)"}
        return about | {"interfaces": list(self._descriptions)}

    async def _describe(self, peer: Peer, interface: str) -> dict[str, Any]:
        if interface not in self._descriptions:
            raise standard_error("InterfaceNotFound", interface=interface)
        return {"description": self._descriptions[interface]}

    async def listen(self, path: Path, mode: int) -> asyncio.Server:
        server = await asyncio.start_unix_server(self._serve, path, limit=self._limit, backlog=1024)
        os.chmod(path, mode)
        return server

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = Peer.of(writer.get_extra_info("socket"))
        self._connections[peer.uid] += 1
        incoming = asyncio.ensure_future(_read(reader))
        try:
            if peer.uid != os.geteuid() and self._connections[peer.uid] > MAX_CONNECTIONS_PER_USER:
                return
            while (call := await incoming) is not None:
                incoming = asyncio.ensure_future(_read(reader))
                answer: Awaitable[None] = self._answer(peer, call, writer)
                if call.get("more"):  # a stream may be quiet, so watch for the client's going
                    answer = asyncio.ensure_future(answer)
                    await asyncio.wait([answer, incoming], return_when=asyncio.FIRST_COMPLETED)
                    if not answer.done() and incoming.result() is None:
                        answer.cancel()
                await answer
                await asyncio.sleep(0)  # a flood of calls must not starve other clients
        except (OSError, asyncio.CancelledError):
            writer.transport.abort()
        finally:
            incoming.cancel()
            self._connections[peer.uid] -= 1
            writer.close()

    async def _answer(self, peer: Peer, call: dict[str, Any], writer: asyncio.StreamWriter) -> None:
        async def send(reply: dict[str, Any]) -> None:
            if not call.get("oneway"):
                writer.write(json.dumps(reply, separators=(",", ":")).encode() + b"\0")
                await asyncio.wait_for(writer.drain(), _WRITE_SECONDS)

        try:
            result = self._invoke(peer, call)
            if isinstance(result, AsyncGenerator):
                async with contextlib.aclosing(result):
                    async for parameters, continues in result:
                        await send({"parameters": parameters, "continues": continues})
            else:
                await send({"parameters": await result})
        except CallError as error:
            await send({"error": error.name, "parameters": error.parameters})

    def _invoke(self, peer: Peer, call: dict[str, Any]) -> Any:
        name = call["method"]
        if not (method := self._methods.get(name)):
            if (interface := name.rpartition(".")[0]) not in self._descriptions:
                raise standard_error("InterfaceNotFound", interface=interface)
            raise standard_error("MethodNotFound", method=name)
        if inspect.isasyncgenfunction(method) and (not call.get("more") or call.get("oneway")):
            raise standard_error("ExpectedMore")
        given = {key: value for key, value in (call.get("parameters") or {}).items() if value is not None}
        declared = _parameters(method.__func__)
        for key in {*given, *declared}:
            kind = declared[key].annotation if key in declared else None
            if not kind or type(given.get(key, declared[key].default)) is not (get_origin(kind) or kind):
                raise standard_error("InvalidParameter", parameter=key)
        return method(peer, **given)


@functools.cache
def _parameters(function: Any) -> dict[str, inspect.Parameter]:
    """Those after self and the peer."""
    return dict(list(inspect.signature(function).parameters.items())[2:])


async def _read(reader: asyncio.StreamReader) -> dict[str, Any] | None:
    """The next call. None when the client has gone or does not speak Varlink."""
    try:
        call = json.loads((await reader.readuntil(b"\0"))[:-1])
    except (EOFError, OSError, ValueError, RecursionError, asyncio.LimitOverrunError):
        return None
    is_call = isinstance(call, dict) and isinstance(call.get("method"), str)
    return call if is_call and isinstance(call.get("parameters") or {}, dict) else None

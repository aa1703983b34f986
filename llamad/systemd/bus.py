"""A connection to systemd over the system bus, which comes back by itself when it is lost."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Awaitable, Callable
from typing import Any

from jeepney import DBusAddress, HeaderFields, MatchRule, MessageType, message_bus, new_method_call
from jeepney.io.asyncio import open_dbus_connection

from llamad.tasks import spawn

log = logging.getLogger(__name__)

NAME = "org.freedesktop.systemd1"
ROOT = "/org/freedesktop/systemd1"
_PROPERTIES = "org.freedesktop.DBus.Properties"
_CONNECT_SECONDS = 5
_REPLY_SECONDS = 60
# The system bus allows one connection 128 unanswered calls and 512 match rules.
_MAX_OPEN_CALLS = 64
_MAX_FOLLOWED_UNITS = 400


def unit_path(unit: str) -> str:
    return f"{ROOT}/unit/" + re.sub(r"[^A-Za-z0-9]", lambda match: f"_{ord(match[0]):02x}", unit)


class BusError(Exception):
    pass


class Bus:
    def __init__(
        self,
        on_connect: Callable[[], Awaitable[None]],
        on_properties: Callable[[str, dict[str, Any]], None],
        on_job_end: Callable[[str], None],
    ) -> None:
        self._on_connect = on_connect
        self._on_properties = on_properties
        self._on_job_end = on_job_end
        self._connection: Any = None
        self._up = asyncio.Event()
        self._open_calls = asyncio.Semaphore(_MAX_OPEN_CALLS)
        self._rules: set[str | None] = set()  # the paths of the units that are followed; None stands for all
        # Replies by serial number, and the ends of jobs by their path.
        self._waiting: dict[int | str, list[asyncio.Future[Any]]] = {}
        self._job_calls: dict[int, asyncio.Future[Any]] = {}

    async def keep_connected(self) -> None:
        complained = False
        while True:
            try:
                self._connection = await open_dbus_connection("SYSTEM")
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._receive())
                    self._up.set()
                    await self._subscribe()
                    complained = False
            except* (OSError, EOFError, BusError) as errors:
                if not complained:
                    log.warning("no connection to systemd (%r); trying again", errors.exceptions[0])
                complained = True
            finally:
                self._drop()
            await asyncio.sleep(0.5)

    def _drop(self) -> None:
        self._up.clear()
        self._rules = set()
        if self._connection:
            self._connection.writer.close()
        waiting, self._waiting, self._job_calls = self._waiting, {}, {}
        for future in (future for futures in waiting.values() for future in futures if not future.done()):
            future.set_exception(BusError("the connection to systemd was lost"))

    async def _subscribe(self) -> None:
        await self._send(message_bus.AddMatch(MatchRule(type="signal", sender=NAME, member="JobRemoved")))
        await self.call("Subscribe")
        await self._on_connect()

    async def follow(self, path: str) -> None:
        """Hear of one unit's changes. Those of all units would take longer to parse than a start should wait."""
        rule = path if len(self._rules) < _MAX_FOLLOWED_UNITS else None
        if self._rules.isdisjoint([path, None]):
            self._rules.add(rule)
            try:
                await self._send(message_bus.AddMatch(_changes_of(rule)))
            except BusError:
                self._rules.discard(rule)
                raise

    def unfollow(self, path: str) -> None:
        if path in self._rules:
            self._rules.discard(path)
            spawn(self._remove_rule(path))

    async def _remove_rule(self, path: str) -> None:
        with contextlib.suppress(BusError):  # a connection that is lost takes its rules with it
            await self._send(message_bus.RemoveMatch(_changes_of(path)))

    async def _receive(self) -> None:
        while True:
            message = await self._connection.receive()
            fields, body = message.header.fields, message.body
            if serial := fields.get(HeaderFields.reply_serial):
                # Noted here, not by the caller: the job may end in the very next message.
                if (job := self._job_calls.pop(serial, None)) and message.header.message_type != MessageType.error:
                    self._waiting.setdefault(body[0], []).append(job)
                self._resolve(serial, message)
            elif HeaderFields.destination in fields:
                continue  # systemd broadcasts; any user can send a signal straight to us
            elif fields.get(HeaderFields.member) == "JobRemoved":
                self._resolve(body[1], body[3])
                self._on_job_end(body[2])
            elif fields.get(HeaderFields.member) == "PropertiesChanged":
                self._on_properties(fields[HeaderFields.path], _plain(body[1]))

    def _resolve(self, key: int | str, result: Any) -> None:
        for future in self._waiting.pop(key, []):
            if not future.done():
                future.set_result(result)

    async def _send(self, message: Any, job: asyncio.Future[Any] | None = None) -> Any:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await self._up.wait()
            async with asyncio.timeout(_REPLY_SECONDS), self._open_calls:
                serial = next(self._connection.outgoing_serial)
                reply = asyncio.get_running_loop().create_future()
                self._waiting[serial] = [reply]
                if job:
                    self._job_calls[serial] = job
                await self._connection.send(message, serial=serial)
                answer = await reply
        except OSError as error:
            raise BusError("systemd does not answer on D-Bus; check `systemctl status dbus`") from error
        if answer.header.message_type == MessageType.error:
            raise BusError(answer.body[0] if answer.body else answer.header.fields[HeaderFields.error_name])
        return answer.body

    async def call(self, method: str, signature: str | None = None, *arguments: Any) -> Any:
        return await self._send(_manager_call(method, signature, arguments))

    async def queue_job(self, method: str, unit: str, mode: str) -> asyncio.Future[str]:
        """Return once systemd has the job. The future gets its result, which is "done" when it worked."""
        ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        await self._send(_manager_call(method, "ss", (unit, mode)), ended)
        return ended

    async def job(self, method: str, unit: str, mode: str) -> str:
        return await (await self.queue_job(method, unit, mode))

    async def properties(self, path: str, interface: str, names: tuple[str, ...]) -> dict[str, Any]:
        """Read them one by one: GetAll on a service returns hundreds, and parsing them is slower."""
        address = DBusAddress(path, NAME, _PROPERTIES)
        calls = (self._send(new_method_call(address, "Get", "ss", (f"{NAME}.{interface}", name))) for name in names)
        return {name: body[0][1] for name, body in zip(names, await asyncio.gather(*calls), strict=True)}


def _changes_of(path: str | None) -> Any:
    return MatchRule(type="signal", sender=NAME, member="PropertiesChanged", path=path)


def _manager_call(method: str, signature: str | None, arguments: tuple[Any, ...]) -> Any:
    return new_method_call(DBusAddress(ROOT, NAME, f"{NAME}.Manager"), method, signature, arguments)


def _plain(variants: dict[str, tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, (_, value) in variants.items()}

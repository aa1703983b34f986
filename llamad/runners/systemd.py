"""Runs models as systemd units."""

import asyncio
import contextlib
import os
import re
import signal
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator
from pathlib import PurePath
from typing import Any

from llamad.layout import unit_name
from llamad.llamacpp import process
from llamad.policy.states import Command
from llamad.policy.unit import Phase, Unit
from llamad.runners.base import RunnerError
from llamad.runners.programs import lines_of
from llamad.systemd.bus import Bus, BusError, unit_path
from llamad.tasks import in_thread, spawn

_METHODS = {"start": "StartUnit", "stop": "StopUnit", "restart": "TryRestartUnit"}
_UNIT = ("ActiveState", "SubState", "InvocationID", "Job")
_SERVICE = ("MainPID", "NRestarts", "Result", "StatusText", "ExecMainCode", "ExecMainStatus", "ControlPID")
_PREFIX = unit_path("llamad@")
_PHASES = {
    "activating": Phase.STARTING,
    "active": Phase.RUNNING,
    "reloading": Phase.RUNNING,
    "refreshing": Phase.RUNNING,
    "deactivating": Phase.STOPPING,
    "failed": Phase.FAILED,
}


def _object_path(name: str) -> str:
    return unit_path(unit_name(name))


def _model_name(path: str) -> str:
    return re.sub(r"_(..)", lambda match: chr(int(match[1], 16)), path.removeprefix(_PREFIX)).removesuffix(".service")


@contextlib.contextmanager
def _as_runner_error() -> Iterator[None]:
    try:
        yield
    except BusError as error:
        raise RunnerError(str(error)) from error


class SystemdRunner:
    def __init__(self) -> None:
        self.bus = Bus(self._read_all, self._signalled, self._job_ended)
        self._followed: dict[str, asyncio.Task[None]] = {}
        self._properties: dict[str, dict[str, Any]] = {}
        self._signals: Counter[str] = Counter()
        self._read = asyncio.Event()

    async def open(self, on_change: Callable[[str, Unit], None], names: list[str]) -> None:
        self._on_change = on_change
        self._properties = {_object_path(name): {} for name in names}
        self._task = asyncio.create_task(self.bus.keep_connected())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._read.wait(), 5)

    async def close(self) -> None:
        self._task.cancel()

    async def _read_all(self) -> None:
        (units,) = await self.bus.call("ListUnitsByPatterns", "asas", [], [unit_name("*")])
        self._followed = {}  # a new connection has no rules
        for path in {*(unit[6] for unit in units), *self._properties}:
            await self._follow(path)
        self._read.set()

    async def _follow(self, path: str) -> None:
        async def begin() -> None:
            await self.bus.follow(path)
            await self._read_unit(path, _SERVICE)

        if path not in self._followed:
            self._followed[path] = asyncio.ensure_future(begin())
        try:
            await asyncio.shield(self._followed[path])
        except BusError:
            self._followed.pop(path, None)
            raise

    async def _read_unit(self, path: str, of_service: tuple[str, ...] = ()) -> None:
        """Ask for the unit's properties. A signal that comes meanwhile may be newer than the answer, so ask again."""
        signals = None
        while signals != self._signals[path]:
            signals = self._signals[path]
            found = await self.bus.properties(path, "Service", of_service)
            found |= await self.bus.properties(path, "Unit", _UNIT)
        self._changed(path, found)

    def _signalled(self, path: str, values: dict[str, Any]) -> None:
        if path in self._followed:
            self._signals[path] += 1
            self._changed(path, values)

    def forget(self, name: str) -> None:
        path = _object_path(name)
        self._followed.pop(path, None)
        self._properties.pop(path, None)
        self._signals.pop(path, None)
        self.bus.unfollow(path)

    def _job_ended(self, unit: str) -> None:
        """Notice a start that got past admission, as when the daemon was restarting."""
        if (match := re.fullmatch(r"llamad@(.+)\.service", unit)) and _object_path(match[1]) not in self._followed:
            spawn(self.catch_up(match[1]))

    def _changed(self, path: str, values: dict[str, Any]) -> None:
        if path not in self._followed:
            return
        known = self._properties.setdefault(path, {})
        is_due = values.get("ActiveState") in ("inactive", "failed") and values["Job"][0]
        if (is_due or "auto-restart" in values.get("SubState", "")) and "InvocationID" in known:
            # A start announces its new id once before the state follows.
            values = values | {"InvocationID": known["InvocationID"]}
        known.update((name, values[name]) for name in _UNIT + _SERVICE if name in values)
        # Each change comes as two signals, the service's and then the unit's.
        if "ActiveState" not in values or len(known) < len(_UNIT + _SERVICE):
            return
        code, status = known["ExecMainCode"], known["ExecMainStatus"]
        between_runs = "auto-restart" in known["SubState"]
        unit = Unit(
            Phase.FAILED if between_runs else _PHASES.get(known["ActiveState"], Phase.STOPPED),
            known["InvocationID"].hex(),
            known["MainPID"],
            known["NRestarts"],
            None if not code else status if code == os.CLD_EXITED else -status,
            known["Result"],
            known["StatusText"],
            known["Job"][0],
            between_runs,
        )
        self._on_change(_model_name(path), unit)

    async def catch_up(self, name: str) -> None:
        """Signals alone are not enough: systemd unloads a stopped unit, and sends none for the job that reloads it."""
        path = _object_path(name)
        was_followed = path in self._followed
        with contextlib.suppress(BusError):
            await self._follow(path)
            if was_followed:
                await self._read_unit(path)

    async def is_hook(self, name: str, pid: int) -> bool:
        """Whether this is the process that systemd runs as the unit's hook."""
        path = _object_path(name)
        if path in self._properties and self._properties[path].get("ControlPID") != pid:
            await self.catch_up(name)
        return self._properties.get(path, {}).get("ControlPID") == pid

    async def reload(self) -> None:
        with _as_runner_error():
            await self.bus.call("Reload")

    async def carry_out(self, command: Command, name: str, pid: int) -> None:
        mode = "replace" if command.overrules else "fail"
        with _as_runner_error():
            ended = await self.bus.queue_job(_METHODS[command.verb], unit_name(name), mode)
            if command.at_once and pid:
                spawn(in_thread(process.end, pid))
            result = await ended
        await self.catch_up(name)
        if result not in ("done", "canceled") and command.verb != "stop":
            raise RunnerError(f"systemd's job ended as {result!r}; see `systemctl status {unit_name(name)}`")

    async def kill(self, name: str) -> None:
        with _as_runner_error():
            await self.bus.call("KillUnit", "ssi", unit_name(name), "main", signal.SIGKILL)

    async def forget_failure(self, name: str) -> None:
        with _as_runner_error():
            await self.bus.call("ResetFailedUnit", "s", unit_name(name))

    async def mount(self, paths: list[str]) -> bool:
        folders = sorted({str(folder) for path in paths for folder in PurePath(path).parents[:-1]})
        units = [line async for line in lines_of("systemd-escape", "--path", "--suffix=mount", *folders)]
        mounted = False
        with contextlib.suppress(BusError):
            (found,) = await self.bus.call("ListUnitsByNames", "as", " ".join(units).split())
            for unit, _, load_state, active_state, *_ in found:
                if load_state == "loaded" and active_state != "active":
                    mounted |= await self.bus.job("StartUnit", unit, "fail") == "done"
        return mounted

    async def output(self, name: str, invocation: str) -> list[str]:
        async for _ in lines_of("journalctl", "--sync"):  # returns once all that was printed can be read
            pass
        command = ["journalctl", "--quiet", "--all", "--output=cat", "--lines=400"]
        return [line async for line in lines_of(*command, f"_SYSTEMD_INVOCATION_ID={invocation}")]

    def log(self, name: str, lines: int, follow: bool) -> AsyncGenerator[str, None]:
        return _journal(name, lines, "--no-hostname", *(["--follow"] if follow else []))

    def messages(self, name: str, since: float, lines: int) -> AsyncGenerator[str, None]:
        return _journal(name, lines, "--output=cat", "--follow", f"--since=@{since:.6f}")


async def _journal(name: str, lines: int, *options: str) -> AsyncGenerator[str, None]:
    # In newer versions, --follow alone keeps to this boot.
    command = ["journalctl", "--quiet", "--all", "--boot=all", f"--unit={unit_name(name)}"]
    # Given a count and a unit that has logged nothing yet, --follow skips most of the first lines to arrive.
    is_new = "--follow" in options and not [line async for line in lines_of(*command, "--lines=1")]
    async with contextlib.aclosing(lines_of(*command, *options, f"--lines={'all' if is_new else lines}")) as found:
        async for line in found:
            yield line

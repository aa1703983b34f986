"""Models as child processes, for `llamad run`. It takes the same steps as the unit and its hooks."""

import asyncio
import contextlib
import functools
import logging
import os
import resource
import shutil
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llamad.compiler import direct
from llamad.daemon.programs import lines_of
from llamad.daemon.runner import Phase, Unit, Verb
from llamad.launch.launch import Launch
from llamad.layout import Layout
from llamad.llamacpp import process
from llamad.llamacpp.server import Server
from llamad.llamacpp.worker import server_at
from llamad.tasks import die_with_parent, in_thread, spawn

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Steps:
    admit: Callable[[str], Awaitable[Launch | None]]
    loaded: Callable[[str], Awaitable[object]]
    released: Callable[[str, float], Awaitable[object]]
    ended: Callable[[str, bool, dict[str, float]], Awaitable[object]]


@dataclass
class _Child:
    launch: Launch
    process: asyncio.subprocess.Process
    stopping: bool = False

    @functools.cached_property
    def server(self) -> Server:
        return server_at(self.launch.endpoint, self.launch.api_key, self.process.pid)


class ForegroundRunner:
    steps: Steps

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._units: dict[str, Unit] = defaultdict(Unit)
        self._children: dict[str, _Child] = {}
        self._runs: dict[str, asyncio.Task[None]] = {}
        self._ready: dict[str, asyncio.Future[bool]] = {}
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._closing = False

    async def open(self, on_change: Callable[[str, Unit], None], names: list[str]) -> None:
        self._on_change = on_change
        for name in names:
            self._report(name, Unit())
        hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))

    async def close(self) -> None:
        self._closing = True
        await asyncio.gather(*(self.command("stop", name) for name in list(self._runs)))

    def _report(self, name: str, unit: Unit) -> None:
        self._units[name] = unit
        self._on_change(name, unit)

    def _update(self, name: str, **changes: Any) -> None:
        self._report(name, replace(self._units[name], **changes))

    async def command(self, verb: Verb, name: str) -> bool:
        async with self._turns[name]:
            if verb != "start":
                self._update(name, queued=verb == "restart")
                await self._stop(name)
            if verb == "stop":
                return True
            ready = self._begin(name)
        return await asyncio.shield(ready)

    async def restart_if_running(self, name: str) -> None:
        async with self._turns[name]:
            if name in self._runs:
                self._update(name, queued=True)
                await self._stop(name)
                self._begin(name)

    async def start_again(self, name: str) -> bool:
        return await self.command("start", name)

    async def stop_if_running(self, name: str) -> None:
        await self.command("stop", name)

    def _begin(self, name: str, restarts: int = 0) -> asyncio.Future[bool]:
        if name not in self._runs and not self._closing:
            self._ready[name] = asyncio.get_running_loop().create_future()
            self._runs[name] = spawn(self._run(name, restarts))
            self._runs[name].add_done_callback(lambda _: self._after_run(name))
        return self._ready[name]

    async def _stop(self, name: str) -> None:
        if not (run := self._runs.get(name)):
            return
        if child := self._children.get(name):
            child.stopping = True
            served = self._units[name].phase is Phase.RUNNING
            self._update(name, phase=Phase.STOPPING)
            deadline = time.monotonic() + child.launch.drain_seconds * served
            await self.steps.released(name, deadline - time.monotonic())
            await in_thread(process.drain_and_end, child.server, child.process.pid, deadline - time.monotonic())
        else:
            run.cancel()
        await asyncio.wait([run])

    async def _run(self, name: str, restarts: int) -> None:
        self._update(name, queued=True, restarts=restarts)
        launch = await self.steps.admit(name)
        self._report(name, Unit(Phase.STARTING, uuid.uuid4().hex, restarts=restarts))
        try:
            child = await self._spawn(launch) if launch else None
        except OSError as error:
            log.error("%s: cannot start it: %s", name, error)
            child = None
        if not child:
            self._update(name, phase=Phase.FAILED, result="exit-code")
            return
        self._children[name] = child
        self._update(name, pid=child.process.pid)
        loaded = stalled = False
        try:
            loaded = await in_thread(process.wait_until_loaded, child.server, child.process.pid)
        except TimeoutError:
            stalled = True
            child.process.kill()
        if loaded and not child.stopping:
            await self.steps.loaded(name)
            self._update(name, phase=Phase.STOPPING if child.stopping else Phase.RUNNING)
            self._ready[name].set_result(True)
        status = await child.process.wait()
        deliberate = child.stopping or status == 0
        result = "success" if deliberate else "timeout" if stalled else "signal" if status < 0 else "exit-code"
        self._update(name, phase=Phase.STOPPING, pid=0, status=status, result=result)
        await self.steps.ended(name, deliberate, child.server.counters)
        queued = self._units[name].queued or (result == "signal" and not child.stopping)
        self._update(name, phase=Phase.STOPPED if deliberate else Phase.FAILED, queued=queued)

    def _after_run(self, name: str) -> None:
        run = self._runs.pop(name)
        child, unit = self._children.pop(name, None), self._units[name]
        if not self._ready[name].done():
            self._ready[name].set_result(False)
        if run.cancelled():  # stopped before it had a process
            self._update(name, phase=Phase.STOPPED)
        elif child and unit.result == "signal" and not child.stopping:
            self._begin(name, unit.restarts + 1)  # as Restart=on-abnormal does

    def _log_file(self, name: str) -> Path:
        return self._layout.state.parent / "logs" / f"{name}.log"

    async def _spawn(self, launch: Launch) -> _Child:
        name, process = launch.name, launch.process
        argv, extra = direct.enter(process.sandbox, process.argv)
        extra["env"] |= process.secret_env
        log_file, socket, cache = self._log_file(name), self._layout.model_socket(name), self._layout.cache / name
        for folder in (log_file.parent, socket.parent, cache):
            folder.parent.mkdir(parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
        if "user" in extra:
            secrets = [self._layout.secret(name, secret) for secret in process.credentials]
            for path in (socket.parent, cache, *secrets):
                shutil.chown(path, extra["user"])
        socket.unlink(missing_ok=True)  # llama-server leaves it behind, and then cannot bind it
        with contextlib.suppress(FileNotFoundError):
            os.replace(log_file, log_file.with_suffix(".log.1"))
        with log_file.open("ab") as output:
            child = await asyncio.create_subprocess_exec(
                # Through a shell, so that a binary that cannot run ends like any other, with a line in the log.
                *("/bin/sh", "-c", 'exec "$0" "$@"', *argv),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is for the daemon, which drains first
                preexec_fn=die_with_parent,
                **extra,
            )
        return _Child(launch, child)

    async def reload(self) -> None:
        """Nothing reads the unit text here."""

    async def forget_failure(self, name: str) -> None:
        if self._units[name].phase is Phase.FAILED:
            self._update(name, phase=Phase.STOPPED)

    async def mount(self, paths: list[str]) -> bool:
        return False

    async def output(self, name: str, invocation: str) -> list[str]:
        return [line async for line in self.log(name, 400, follow=False)]

    def log(self, name: str, lines: int, follow: bool) -> AsyncGenerator[str, None]:
        return lines_of("tail", f"--lines={lines}", *(["-F"] if follow else []), str(self._log_file(name)))

    def messages(self, name: str, since: float, lines: int) -> AsyncGenerator[str, None]:
        """The file holds one run, which has ended if it was last written before then."""
        file = self._log_file(name)
        return self.log(name, lines if file.exists() and file.stat().st_mtime >= since else 0, follow=True)

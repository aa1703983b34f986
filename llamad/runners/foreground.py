"""Runs models as child processes, for `llamad run`. It takes the same steps as a unit and its hooks."""

import asyncio
import contextlib
import itertools
import logging
import os
import resource
import shutil
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from llamad.compiler import direct
from llamad.launch.launch import Launch
from llamad.layout import Layout
from llamad.llamacpp import process
from llamad.llamacpp.server import Server
from llamad.policy.states import Command
from llamad.policy.unit import Phase, Unit
from llamad.runners.programs import lines_of
from llamad.servers.kinds import client_of
from llamad.tasks import die_with_parent, in_thread, now, spawn

log = logging.getLogger(__name__)


class Hooks(Protocol):
    """What a unit's hooks ask of the daemon."""

    async def admit(self, name: str) -> Launch | None: ...

    async def loaded(self, name: str) -> str | None: ...

    async def release(self, name: str) -> tuple[bool, float | None]: ...

    async def ended(self, name: str, counters: Mapping[str, float]) -> str | None: ...


@dataclass
class _Child:
    launch: Launch
    process: asyncio.subprocess.Process
    server: Server
    is_stopping: bool = False


class ForegroundRunner:
    hooks: Hooks

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._units: dict[str, Unit] = defaultdict(Unit)
        self._children: dict[str, _Child] = {}
        self._runs: dict[str, asyncio.Task[None]] = {}
        self._jobs: dict[str, asyncio.Future[None]] = {}  # each is resolved when its job ends
        self._job_ids = itertools.count(1)

    async def open(self, on_change: Callable[[str, Unit], None], names: list[str]) -> None:
        self._on_change = on_change
        for name in names:
            self._update(name)
        hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))

    async def close(self) -> None:
        """The daemon has stopped its models by now."""

    async def catch_up(self, name: str) -> None:
        """Every change is reported as it happens."""

    def forget(self, name: str) -> None:
        self._units.pop(name, None)

    def _update(self, name: str, **changes: Any) -> None:
        self._units[name] = replace(self._units[name], **changes)
        self._on_change(name, self._units[name])

    async def carry_out(self, command: Command, name: str, pid: int) -> None:
        self._end_job(name)  # as with systemd, a new job replaces the one that is there
        job = self._jobs[name] = asyncio.get_running_loop().create_future()
        self._update(name, job=next(self._job_ids))
        spawn(self._do_job(command, name, job))
        await asyncio.shield(job)

    async def _do_job(self, command: Command, name: str, job: asyncio.Future[None]) -> None:
        if command.verb != "start" or name not in self._children:
            await self._stop(name, at_once=command.at_once)
        if job.done():
            return
        if command.verb == "stop" or name in self._runs:
            self._end_job(name)
        else:
            self._begin(name, restarts=0)

    def _end_job(self, name: str) -> None:
        if job := self._jobs.pop(name, None):
            self._update(name, job=0)
            job.set_result(None)

    def _begin(self, name: str, restarts: int) -> None:
        self._update(name, restarts=restarts)
        self._runs[name] = spawn(self._run(name, self._jobs.get(name)))

    async def _stop(self, name: str, *, at_once: bool) -> None:
        run, child = self._runs.get(name), self._children.get(name)
        if child and not child.is_stopping:
            child.is_stopping, has_served = True, self._units[name].phase is Phase.RUNNING
            self._update(name, phase=Phase.STOPPING)
            if has_served and not at_once:
                await self._drain(name, child)
            else:
                await in_thread(process.end, child.process.pid)
        elif run and not self._units[name].is_alive:  # it is still waiting for its admission
            run.cancel()
            del self._runs[name]
        elif run and not child:  # its process is just being made
            await asyncio.sleep(0.01)
            return await self._stop(name, at_once=at_once)
        if run:
            await asyncio.wait([run])
        return self._update(name, will_restart=False)

    async def _drain(self, name: str, child: _Child) -> None:
        deadline, is_held = now() + child.launch.drain_seconds, True
        while is_held and now() < deadline:
            is_held, seconds_left = await self.hooks.release(name)
            deadline = deadline if seconds_left is None else min(deadline, now() + seconds_left)
        await in_thread(process.drain_and_end, child.server, child.process.pid, deadline - now())

    async def _run(self, name: str, job: asyncio.Future[None] | None) -> None:
        launch = await self.hooks.admit(name)
        fresh = {"status": None, "result": "success", "will_restart": False}
        self._update(name, phase=Phase.STARTING, invocation=uuid.uuid4().hex, **fresh)
        result, child = "exit-code", None
        try:
            if launch:
                child = self._children[name] = await self._spawn(launch)
                result = await self._follow(name, child, job)
        except OSError as error:
            log.error("%s: cannot start it: %s", name, error)
        finally:
            del self._runs[name]
            self._children.pop(name, None)
            # It starts again as with Restart=on-abnormal, unless another job has come meanwhile.
            will_restart = result in ("signal", "timeout") and self._jobs.get(name) in (job, None)
            phase = Phase.STOPPED if result == "success" else Phase.FAILED
            self._update(name, phase=phase, pid=0, result=result, will_restart=will_restart)
            if self._jobs.get(name) is job:
                self._end_job(name)
            if will_restart:
                self._begin(name, self._units[name].restarts + 1)

    async def _follow(self, name: str, child: _Child, job: asyncio.Future[None] | None) -> str:
        """Follow a process until it ends. Returns its result, in systemd's words."""
        self._update(name, pid=child.process.pid)
        has_stalled = False
        try:
            if await in_thread(process.wait_until_loaded, child.server, child.process.pid) and not child.is_stopping:
                await self.hooks.loaded(name)
                if not child.is_stopping:
                    self._update(name, phase=Phase.RUNNING)
                if self._jobs.get(name) is job:
                    self._end_job(name)
        except TimeoutError:
            has_stalled = True
            child.process.kill()
        status = await child.process.wait()
        result = "timeout" if has_stalled else "signal" if status < 0 else "exit-code"
        if child.is_stopping or (status == 0 and self._units[name].phase is Phase.RUNNING):
            result = "success"
        child.is_stopping = True  # there is nothing left to stop
        self._update(name, phase=Phase.STOPPING, pid=0, status=status, result=result)
        await self.hooks.ended(name, child.server.counters)
        return result

    async def kill(self, name: str) -> None:
        if child := self._children.get(name):
            with contextlib.suppress(ProcessLookupError):
                child.process.kill()

    def _log_file(self, name: str) -> Path:
        return self._layout.state.parent / "logs" / f"{name}.log"

    async def _spawn(self, launch: Launch) -> _Child:
        name = launch.name
        argv, extra = direct.enter(launch.process.sandbox, launch.process.argv)
        extra["env"] |= launch.process.secret_env
        log_file, socket, cache = self._log_file(name), self._layout.model_socket(name), self._layout.cache / name
        for folder in (log_file.parent, socket.parent, cache):
            folder.parent.mkdir(parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
        if "user" in extra:
            secrets = [self._layout.secret(name, secret) for secret in launch.process.credentials]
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
        return _Child(launch, child, client_of(launch, child.pid))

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

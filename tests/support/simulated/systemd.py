"""As much of systemd as the daemon can tell apart: jobs that merge or replace each other, hooks and restarts."""

import asyncio
import itertools
import signal
from collections import deque
from dataclasses import dataclass, field, replace

from llamad.policy.unit import Phase, Unit
from llamad.runners.base import RunnerError
from llamad.tasks import first_of, now

LOAD_SECONDS = 3
_numbers = itertools.count(1)


@dataclass(eq=False)
class Job:
    verb: str
    id: int = field(default_factory=lambda: next(_numbers))
    ended: asyncio.Future = field(default_factory=lambda: asyncio.get_running_loop().create_future())


@dataclass(eq=False)
class Process:
    launch: object
    pid: int = field(default_factory=lambda: next(_numbers))
    loads_at: float = field(default_factory=lambda: now() + LOAD_SECONDS)
    status: int | None = None
    requests: int = 0
    is_hung: bool = False
    was_harmed: bool = False  # by the test, so its requests may be cut


class Service:
    """One llamad@NAME.service."""

    def __init__(self, name, machine):
        self.name, self._machine = name, machine
        self.unit, self.job, self.process = Unit(), None, None
        self._wake, self._prepare, self._ready = asyncio.Event(), None, None
        self._prepared_for = None
        machine.spawn(self._drive())

    def _set(self, **changes):
        self.unit = replace(self.unit, **changes)
        self._machine.systemd.signal(self.name, self.unit)

    def queue(self, verb, *, overrules):
        job = self.job
        if verb == "try-restart":
            verb = "restart" if self.unit.phase in (Phase.STARTING, Phase.RUNNING) else None
        if not verb:
            (job := Job("nothing")).ended.set_result("done")
            return job
        if job and (job.verb == "stop") != (verb == "stop"):
            if not overrules:
                raise RunnerError("Transaction is destructive")
            job.ended.set_result("canceled")
            job = None
        self.job = job or Job(verb)
        self.job.verb = "restart" if verb == "restart" else self.job.verb
        self._set(job=self.job.id)
        self._wake.set()
        return self.job

    def _finish(self, result):
        self.job.ended.set_result(result)
        self.job = None
        self._set(job=0)

    def end(self, status):
        if self.process and self.process.status is None:
            self.process.status = status
            self._wake.set()

    def reset_failed(self):
        if self.unit.phase is Phase.FAILED and not self.unit.will_restart:
            self._set(phase=Phase.STOPPED, result="success", restarts=0)

    def _hook(self, method, *arguments, patience=0):
        return self._machine.spawn(self._machine.hook(method, self.name, *arguments, patience=patience))

    async def _drive(self):
        while True:
            self._wake.clear()
            job, phase, process = self.job, self.unit.phase, self.process
            if process and process.status is not None:
                await self._after_exit(is_wanted=False)
            elif process and job and job.verb != "start":
                await self._stop()
            elif job and job.verb == "stop":
                self._finish("done")
            elif job and phase is not Phase.STARTING:
                job.verb = "start"
                await self._start(job)
            elif phase is Phase.STARTING and now() >= process.loads_at:
                await self._finish_load(process)
            else:
                await first_of(self._wake, timeout=process.loads_at - now() if phase is Phase.STARTING else None)

    async def _wait_for(self, task):
        """Wait for a hook, and say whether it ended before something else happened."""
        task.add_done_callback(lambda _: self._wake.set())
        await self._wake.wait()
        return task.done()

    async def _start(self, job):
        # The prepare unit outlives a job that is cancelled.
        if not self._prepare or (self._prepare.done() and self._prepared_for is not job):
            self._prepare = self._hook("admit", patience=10)
        self._prepared_for = job
        if not await self._wait_for(self._prepare):
            return
        self._prepare = None
        if self.job is not job or job.verb != "start":
            return
        if self.process:
            self._finish("done")
            return
        fresh = {"status": None, "result": "success", "status_line": "", "will_restart": False}
        restarts = self.unit.restarts if self.unit.will_restart else 0
        self.process = self._machine.start_process(self.name)
        pid = self.process.pid if self.process else 0
        self._set(phase=Phase.STARTING, invocation=f"run{next(_numbers)}", pid=pid, restarts=restarts, **fresh)
        if not self.process:  # its drop-in refuses the start
            await self._hook("ended", {}, patience=1)
            self._set(phase=Phase.STOPPING, result="exit-code")
            self._set(phase=Phase.FAILED)
            if self.job is job:
                self._finish("failed")

    async def _finish_load(self, process):
        if status := self._machine.outcome_of_load(process.launch):
            self.end(status)
            return
        self._ready = self._ready or self._hook("loaded")
        if await self._wait_for(self._ready) and process.status is None:
            self._ready = None
            self._set(phase=Phase.RUNNING)
            if self.job and self.job.verb == "start":
                self._finish("done")

    async def _stop(self):
        process, has_served = self.process, self.unit.phase is Phase.RUNNING
        self._set(phase=Phase.STOPPING)
        deadline, is_held = now() + process.launch.drain_seconds, has_served
        while is_held and now() < deadline and process.status is None:
            is_held, seconds_left = await self._hook("release") or (False, None)
            deadline = deadline if seconds_left is None else min(deadline, now() + seconds_left)
        while process.requests and now() < deadline and process.status is None:
            await asyncio.sleep(1.5)
        process.was_harmed |= now() >= deadline
        await asyncio.sleep(0.05)
        # A stop in the middle of a load kills the ready hook, which leaves the unit failed.
        self.end(0 if has_served and not process.is_hung else -signal.SIGKILL)
        await self._after_exit(is_wanted=True)

    async def _after_exit(self, *, is_wanted):
        status, self.process, self._ready = self.process.status, None, None
        result = "success" if status == 0 else "signal" if status < 0 else "exit-code"
        start = self.job if self.job and self.job.verb == "start" and not is_wanted else None
        self._set(phase=Phase.STOPPING, pid=0, status=status, result=result)
        await self._hook("ended", {}, patience=0 if is_wanted else 1)
        await asyncio.sleep(0.05)
        restarts = status < 0 and not is_wanted and self.job in (None, start)
        self._set(phase=Phase.STOPPED if status == 0 else Phase.FAILED, will_restart=restarts)
        if start and self.job is start:
            self._finish("failed")
        if restarts:
            await asyncio.sleep(0.1)
            if self.job and self.job.verb == "stop":
                self._set(phase=Phase.STOPPED, will_restart=False)
            else:
                self._set(restarts=self.unit.restarts + 1)
                self.queue("start", overrules=True).ended.add_done_callback(self._forget_restart)

    def _forget_restart(self, ended):
        if ended.result() == "canceled" and self.unit.will_restart:
            self._set(phase=Phase.STOPPED, will_restart=False)


class Systemd:
    """It is also the daemon's runner. Its signals arrive in order, and a little late."""

    def __init__(self, machine, names):
        self._machine, self._signals, self.on_change = machine, deque(), None
        self.services = {name: Service(name, machine) for name in names}

    def signal(self, name, unit):
        self._signals.append((name, unit))
        asyncio.get_running_loop().call_later(0.003, self.deliver)

    async def catch_up(self, name):
        await asyncio.sleep(0.001)
        self.deliver()

    def deliver(self):
        while self._signals:
            name, unit = self._signals.popleft()
            if self.on_change:
                self.on_change(name, unit)

    def connect(self, on_change):
        self._signals.clear()
        self.on_change = on_change
        for name, service in self.services.items():
            on_change(name, service.unit)

    def forget(self, name):
        pass

    async def reload(self):
        await self._machine.attempt("reload", RunnerError)

    async def carry_out(self, command, name, pid):
        await self._machine.attempt(command.verb, RunnerError)
        service = self.services[name]
        job = service.queue("try-restart" if command.verb == "restart" else command.verb, overrules=command.overrules)
        if command.at_once and service.process and service.process.pid == pid:
            asyncio.get_running_loop().call_later(0.01, service.end, 0)
        result = await asyncio.shield(job.ended)
        await self.catch_up(name)
        if result == "failed":
            raise RunnerError("its job failed")

    async def kill(self, name):
        await self._machine.attempt("kill", RunnerError)
        self.services[name].end(-signal.SIGKILL)

    async def forget_failure(self, name):
        await self._machine.attempt("forget", RunnerError)
        self.services[name].reset_failed()

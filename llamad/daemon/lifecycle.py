"""Follows each model's runs, explains how they end, and restarts or rolls back what an edit calls for."""

import asyncio
import logging
import signal
import time
from collections.abc import Coroutine, Mapping
from typing import Any

from llamad.control.text import ready_line
from llamad.daemon.contexts import Contexts
from llamad.daemon.generator import Generator
from llamad.daemon.ledger import Ledger
from llamad.daemon.runner import Phase, Runner, RunnerError, Unit
from llamad.daemon.state import Model, Run, State
from llamad.hardware import host
from llamad.llamacpp import failures
from llamad.tasks import in_thread, spawn

log = logging.getLogger(__name__)

FAILED = "Failed: "


class Lifecycle:
    def __init__(self, state: State, runner: Runner, generator: Generator, ledger: Ledger, contexts: Contexts) -> None:
        self._contexts = contexts
        self._state, self._runner, self._generator, self._ledger = state, runner, generator, ledger

    def begin_run(self, model: Model) -> None:
        if model.launch:
            if not model.refusal:
                self._contexts.before_start(model)
            model.run = Run(model.launch, model.launch.stamps, model.run.fallback if model.run else None)
            self._state.save_run(model)

    def unit_changed(self, name: str, unit: Unit) -> None:
        model = self._state.model(name)
        before, model.unit = model.unit, unit
        if model.alive and unit.invocation != before.invocation:
            model.failure, model.claimed_until = None, 0
        if before.pid != unit.pid:
            self._ledger.process_changed(model, ended=bool(before.pid))
        if unit.phase is Phase.FAILED and before.phase is not Phase.FAILED:
            if model.latest and model.latest.stopped_on_purpose:
                spawn(self._runner.forget_failure(name))  # it needed SIGKILL to end, which is no failure
            else:
                self._explanation(model)
        elif unit.phase is Phase.STOPPED and not unit.queued:
            model.failure = model.run = None
            self._state.set_kind(model, on_demand=model.on_demand and model.own_start)
            self._state.save_run(model)
        self.converge(model)
        self._state.notify()

    def _follow_run(self, model: Model) -> None:
        """Also of a start, or a load, that happened while there was no daemon."""
        if model.alive and not model.current:
            if not model.run or model.run.invocation:
                self.begin_run(model)
            if model.run:
                model.run.invocation, model.run.restarts = model.unit.invocation, model.unit.restarts
                model.tally.count("starts")
                self._state.save_run(model)
        if model.unit.phase is Phase.RUNNING and (run := model.current) and not run.loaded_at:
            run.loaded_at = time.monotonic()
            spawn(self.loaded(model.name))

    def converge(self, model: Model) -> None:
        """Do what it takes for the process to match what is generated. Safe to call at any time."""
        self._follow_run(model)
        run, launch, unit = model.latest, model.launch, model.unit
        if not (run and launch and model.config) or model.acting_on is run:
            return
        if (model.deferred or launch).remote:  # it has moved to another machine
            if unit.phase in (Phase.STARTING, Phase.RUNNING):
                self._act(model, run, self._runner.stop_if_running(model.name))
        elif unit.phase is Phase.FAILED:
            if run.fallback and not unit.queued and not run.stopped_on_purpose:  # it was serving, and should be
                if launch.version != run.launch.version:
                    self._act(model, run, self._runner.start_again(model.name))
                elif launch.digest != run.fallback.digest:
                    self._act(model, run, self._roll_back(model, run))
        elif unit.phase in (Phase.STARTING, Phase.RUNNING) and model.restart_pending:
            log.info("%s: its settings changed; restarting it once it is idle", model.name)
            self._act(model, run, self._runner.restart_if_running(model.name))
        elif model.alive and launch.process == run.launch.process and launch != run.launch:
            run.launch, run.fallback = launch, launch if run.loaded_at else run.fallback
            self._state.save_run(model)

    def _act(self, model: Model, run: Run, action: Coroutine[Any, Any, object]) -> None:
        async def act() -> None:
            try:
                await action
            except RunnerError as error:
                log.warning("%s: %s; trying again", model.name, error)
            if model.latest is run:  # nothing came of it
                await asyncio.sleep(1)
            if model.acting_on is run:
                model.acting_on = None
                self.converge(model)
                self._state.notify()

        model.acting_on = run
        spawn(act())

    async def _roll_back(self, model: Model, run: Run) -> None:
        assert run.fallback
        cause = await model.cause() or "it did not start"
        log.error("%s: its new settings failed; going back to the previous ones", model.name)
        await self._generator.roll_back(model, run.launch, run.fallback, cause)
        if model.latest is run and model.launch and model.launch.version != run.launch.version:
            await self._runner.start_again(model.name)

    async def loaded(self, name: str) -> str | None:
        """The unit's status line."""
        model = self._state.model(name)
        if not (run := model.current):
            return None
        run.loaded_at, run.fallback = time.monotonic(), run.launch
        if run.launch.process.mlock and await self._lock_failed(model):
            fix = "allow CAP_IPC_LOCK or raise the limit" if self._state.layout.systemd else "raise `ulimit -l`"
            run.warning = f"mlock failed, so its weights can be paged out; {fix}, and check that they fit in RAM"
        await self._ledger.measure(model, run)
        if model.unit.phase is Phase.STARTING:  # so no gateway has a lease yet
            await self._contexts.restore(model)
        self._state.save_run(model)
        if run.problem():
            self._state.notify()
        line = ready_line(run.launch.served_as, self._state.url(run.launch), model.problem())
        log.log(logging.WARNING if model.problem() else logging.INFO, "%s: %s", name, line)
        return line

    async def _lock_failed(self, model: Model) -> bool:
        """llama-server only warns, and a limit can also stop it part of the way."""
        locked, limit = await in_thread(host.locked_memory, model.unit.pid)
        if not locked or locked > limit:
            return locked == 0
        output = await self._runner.output(model.name, model.unit.invocation)
        return any(failures.LOCK_FAILED in line for line in output)

    async def ended(self, name: str, on_purpose: bool, counters: Mapping[str, float]) -> str:
        """The unit's status line."""
        model = self._state.model(name)
        self._state.count(model, model.unit.invocation, counters)
        if not on_purpose:
            self._explanation(model)
            return f"{FAILED}{await model.cause()}"
        if model.latest:
            model.latest.stopped_on_purpose = True
            self._state.save_run(model)
        log.info("%s: stopped", name)
        return "Stopped"

    def _explanation(self, model: Model) -> None:
        if model.explained[0] != model.unit.invocation:
            model.explained = (model.unit.invocation, spawn(self._explain(model, model.unit, model.latest)))

    async def _explain(self, model: Model, unit: Unit, run: Run | None) -> str:
        if unit.status_line.startswith(FAILED):  # an earlier daemon found the cause
            cause = unit.status_line.removeprefix(FAILED)
        elif model.refusal:
            cause = model.refusal
        elif run and run.lost_worker:
            cause = f"it lost its worker {run.lost_worker}"
        elif run and run.launch.workers and run.loaded_at and unit.status == -signal.SIGABRT:
            cause = f"it crashed, as it does when it loses a worker; see `llamad logs {model.name}`"
        elif run and run.hung:
            cause = f"it stopped answering and did no work, so it was killed; see `llamad logs {model.name}`"
        elif unit.result == "timeout":
            cause = "its load made no progress for five minutes; check the disk or mount that holds the model"
        elif unit.status is None or unit.status >= 200:  # systemd's own codes
            cause = f"it could not be set up to run; see `llamad logs {model.name}`, and check `user` and [service]"
        else:
            output = [] if run and run.loaded_at else await self._runner.output(model.name, unit.invocation)
            cause, is_permanent = failures.explain(
                model.name, unit.status, output, oom_killed=unit.result == "oom-kill"
            )
            if run:
                run.would_fail_again = is_permanent
            if cause == failures.OUT_OF_MEMORY and run and self._ledger.distrust(model, run):
                cause = "it ran out of memory that llamad had thought enough; start it again, and llama.cpp will fit it"
        log.error("%s: failed: %s", model.name, cause)
        if not unit.status_line.startswith(FAILED):
            model.tally.count("failures")
            self._state.save_run(model)
        if model.unit.invocation == unit.invocation and model.unit.phase is not Phase.STOPPED:
            model.failure, model.failed_at = cause, time.monotonic()
            self._state.notify()
        return cause

"""The steps of a model's life at which the daemon has a say: before a start, once loaded, and after its end."""

import asyncio
import logging
import time

from llamad.control.text import ready_line
from llamad.daemon import preflight
from llamad.daemon.runner import Phase, Runner, RunnerError, Unit
from llamad.daemon.state import Model, Run, State
from llamad.daemon.tasks import in_thread, spawn
from llamad.engine import failures
from llamad.hardware import host
from llamad.plan.launch import Launch
from llamad.problems import Invalid, did_you_mean, summary

log = logging.getLogger(__name__)

FAILED = "Failed: "
# A server that ran this long before it crashed starts again at once.
_STABLE_SECONDS = 60
_MAX_BACKOFF_SECONDS = 30


class Lifecycle:
    def __init__(self, state: State, runner: Runner) -> None:
        self._state, self._runner = state, runner

    def unit_changed(self, name: str, unit: Unit) -> None:
        model = self._state.model(name)
        before, model.unit = model.unit, unit
        if unit.phase is Phase.RUNNING and not model.current and model.launch:
            model.run = Run(unit.invocation, model.launch, time.monotonic())  # it started with no daemon
        if unit.phase is Phase.FAILED and before.phase is not Phase.FAILED:
            if model.run and model.run.invocation == unit.invocation and model.run.stopped_on_purpose:
                spawn(self._runner.forget_failure(name))  # it needed SIGKILL to end, which is no failure
            else:
                self._explanation(model)
        elif unit.phase is Phase.STOPPED and before.phase is Phase.FAILED and unit.result == "success":
            model.failure = None  # systemctl reset-failed
        self.converge(model)
        self._state.notify()

    def converge(self, model: Model) -> None:
        """Restart a model whose settings were edited. An upgrade changes the launch but not the settings."""
        run, launch = model.current, model.launch
        if not (run and launch) or run.restart_asked or model.unit.phase is Phase.STOPPING:
            return
        if run.launch.process == launch.process:
            if run.launch != launch:
                run.launch = launch
                self._state.save_run(model)
        elif run.launch.digest != launch.digest:
            run.restart_asked = True
            spawn(self._restart(model, run))

    async def _restart(self, model: Model, run: Run) -> None:
        log.info("%s: its settings changed; restarting it once it is idle", model.name)
        try:
            await self._runner.restart_if_running(model.name)
        except RunnerError as error:
            log.warning("%s: not restarted: %s", model.name, error)
            run.restart_asked = False

    async def admit(self, name: str) -> Launch:
        """The launch that may start now. Raises Invalid with the reason when none may."""
        model = self._state.model(name)
        invocation = model.unit.invocation
        try:
            await self._back_off(model)
            if not model.config:
                path = self._state.layout.config / f"{name}.toml"
                known = [other.name for other in self._state.listed()]
                raise Invalid(f"there is no {path}", did_you_mean(name, known) or 'create it, with model = "FILE"')
            if not (launch := model.launch):
                raise Invalid(summary(model.problems) or "its file is still being checked")
            await preflight.check(launch, sandboxed=self._state.layout.systemd)
        except Invalid as refusal:
            model.failure, model.explained, model.run = str(refusal), (invocation, None), None
            log.error("%s: not started: %s", name, refusal)
            raise
        model.failure, model.run = None, Run(invocation, launch)
        self._state.save_run(model)
        return launch

    async def _back_off(self, model: Model) -> None:
        last = model.run
        if not model.unit.restarts or not last or last.stopped_on_purpose or last.restart_asked:
            model.crashes = 0
        elif last.loaded_at is None:  # it would only crash again
            raise Invalid(model.failure or "it crashed while loading")
        else:
            model.crashes = 0 if time.monotonic() - last.loaded_at > _STABLE_SECONDS else model.crashes + 1
            await asyncio.sleep(min(2**model.crashes // 2 - (model.crashes == 1), _MAX_BACKOFF_SECONDS))

    async def loaded(self, name: str) -> str | None:
        """The unit's status line."""
        model = self._state.model(name)
        if not (run := model.current):
            return None
        run.loaded_at = time.monotonic()
        if run.launch.process.mlock and await self._lock_failed(model):
            fix = "allow CAP_IPC_LOCK or raise the limit" if self._state.layout.systemd else "raise `ulimit -l`"
            run.warning = f"mlock failed, so its weights can be paged out; {fix}, and check that they fit in RAM"
        self._state.save_run(model)
        line = ready_line(run.launch.served_as, run.launch.endpoint.url, model.problem())
        log.log(logging.WARNING if run.warning else logging.INFO, "%s: %s", name, line)
        return line

    async def _lock_failed(self, model: Model) -> bool:
        """llama-server only warns, and a limit can also stop it part of the way."""
        locked, limit = await in_thread(host.locked_memory, model.unit.pid)
        if not locked or locked > limit:
            return locked == 0
        output = await self._runner.output(model.name, model.unit.invocation)
        return any(failures.LOCK_FAILED in line for line in output)

    async def ended(self, name: str, on_purpose: bool) -> str:
        """The unit's status line."""
        model = self._state.model(name)
        if on_purpose or model.unit.result == "success":
            if model.run:
                model.run.stopped_on_purpose = True
            log.info("%s: stopped", name)
            return "Stopped"
        if search := self._explanation(model):
            await asyncio.shield(search)
        return f"{FAILED}{model.failure}"

    def _explanation(self, model: Model) -> asyncio.Task[None] | None:
        if model.explained[0] != model.unit.invocation:
            model.explained = (model.unit.invocation, spawn(self._explain(model, model.unit)))
        return model.explained[1]

    async def _explain(self, model: Model, unit: Unit) -> None:
        run = model.run if model.run and model.run.invocation == unit.invocation else None
        if unit.status_line.startswith(FAILED):  # an earlier daemon found the cause
            cause = unit.status_line.removeprefix(FAILED)
        elif unit.result == "timeout":
            cause = "its load made no progress for five minutes; check the disk or mount that holds the model"
        elif unit.status is None or unit.status >= 200:  # systemd's own codes
            cause = f"systemd could not set up its sandbox; see `llamad logs {model.name}`, and check [service]"
        else:
            output = [] if run and run.loaded_at else await self._runner.output(model.name, unit.invocation)
            cause = failures.explain(model.name, unit.status, output, oom_killed=unit.result == "oom-kill")
        log.error("%s: failed: %s", model.name, cause)
        if model.run is run or not model.current:
            model.failure = cause
            self._state.notify()

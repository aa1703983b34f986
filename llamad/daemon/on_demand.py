"""Starts and stops that requests cause."""

import asyncio
import contextlib
import os
import stat
import time
from collections.abc import Callable

from llamad.daemon.contexts import Contexts
from llamad.daemon.downloads import Downloads
from llamad.daemon.runner import Runner, RunnerError
from llamad.daemon.state import BEING_TUNED, Model, Run, State
from llamad.daemon.sync import Sync
from llamad.daemon.workers import Workers
from llamad.hardware import host
from llamad.llamacpp import process
from llamad.problems import summary
from llamad.tasks import in_thread, spawn

# How long a check of its files holds, for a model that is waiting to start.
_CHECKED_SECONDS = 1
# For this long after a failed load, requests get its cause, and no healthy model makes way for another try.
FAILED_SECONDS = 60


class OnDemand:
    def __init__(
        self, state: State, runner: Runner, sync: Sync, contexts: Contexts, downloads: Downloads, workers: Workers
    ) -> None:
        self._state, self._runner, self._sync, self._contexts = state, runner, sync, contexts
        self._downloads, self._workers = downloads, workers
        self._last_words: dict[Model, tuple[Run, asyncio.Task[None]]] = {}
        self._starts: dict[Model, asyncio.Task[None]] = {}
        self._stops: dict[Model, asyncio.Task[None]] = {}
        self._checks: dict[Model, tuple[float, asyncio.Task[None]]] = {}
        self._checked: set[Model] = set()
        self._unstartable: dict[Model, tuple[float, str]] = {}  # when systemd could not be asked, and why
        self._read_ahead: tuple[Model, float] | None = None

    def is_starting(self, model: Model) -> bool:
        return model in self._starts

    def is_stopping(self, model: Model) -> bool:
        return model in self._stops

    def checked(self, wanted: list[Model]) -> list[Model]:
        """Nothing makes way for a model before its files and cards have been looked at. This begins to, and goes on."""
        self._checks = {model: check for model, check in self._checks.items() if model in wanted}
        self._checked &= set(wanted)
        for model in wanted:
            then, check = self._checks.get(model, (0, None))
            if not check or (check.done() and time.monotonic() - then > _CHECKED_SECONDS):
                self._checks[model] = (time.monotonic(), spawn(self._check(model)))
        return [model for model in wanted if model in self._checked or model.stuck]

    async def _check(self, model: Model) -> None:
        await self._sync.refresh_mounted(model, self._runner)
        if model.launch and model.launch.serving.on_demand:
            await self._downloads.before_start(model)
            await self._workers.look(model)
        await model.cause()  # of a start that has just failed
        self._checked.add(model)
        self._state.notify()

    def trouble(self, model: Model) -> str | None:
        launch, compiled = model.launch, model.compiled
        if not launch or model.stuck or not (compiled and (compiled.launch or model.kept)):
            return summary(model.problems) or model.problem() or "its file is still being read"
        if reason := compiled.card_fault or model.worker_problem or (BEING_TUNED if model.is_tuned else None):
            return reason
        if not launch.serving.on_demand:
            return f"it has on-demand = false; `llamad start {model.name}` starts it"
        if launch.download:
            return model.download_problem() or f"{launch.download} is still being downloaded"
        run, now = model.latest, time.monotonic()
        if model.failure and run and not run.loaded_at and run.launch.version == launch.version:
            # What the ledger or a taken port has refused may be possible a moment later.
            is_passing = model.refusal and not model.crashes
            if now - model.failed_at < (_CHECKED_SECONDS if is_passing else FAILED_SECONDS):
                return model.failure
        then, cause = self._unstartable.get(model, (0, ""))
        return cause if now - then < _CHECKED_SECONDS else None

    def start(self, model: Model, *, pinned: bool) -> None:
        self._state.set_kind(model, on_demand=not pinned)
        model.own_start = True
        self._starts[model] = spawn(self._start(model))

    async def _start(self, model: Model) -> None:
        try:
            await self._runner.start_again(model.name)
        except RunnerError as error:
            self._unstartable[model] = (time.monotonic(), str(error))
        finally:
            del self._starts[model]
            model.own_start = False
            self._state.notify()

    def stop(self, model: Model, successor: Model | None) -> None:
        self._stops[model] = spawn(self._stop(model, successor))

    async def _stop(self, model: Model, successor: Model | None) -> None:
        """With no port and no lease it has no request, so the next model need not wait for the unit's drain hook."""
        run, pid = model.current, model.unit.pid
        try:
            await self._contexts.save(model, is_awaited=bool(successor), successor=successor)
            if model.current is not run or not model.on_demand:  # it has been pinned meanwhile
                return
            if run and pid and not run.launch.endpoint.port:
                server = run.launch.server(timeout=0.5)
                if not await in_thread(server.busy):  # root may be using its socket
                    self._state.count(model, run.invocation, server.counters)
                    run.stopped_on_purpose = True
                    spawn(in_thread(process.end, pid))
            await self._runner.stop_if_running(model.name)
        except RunnerError:
            await asyncio.sleep(0.5)
        finally:
            del self._stops[model]
            self._state.notify()

    def last_words(self, model: Model) -> asyncio.Task[None] | None:
        """What a model that is restarting for an edit, or pausing, has to do once it is idle."""
        will_return = (model.acting_on or model.is_tuned or self._state.paused) and not self._state.is_exiting
        if not ((run := model.current) and run.launch.serving.context_key and will_return):
            return None
        if model not in self._last_words or self._last_words[model][0] is not run:
            self._last_words[model] = (run, spawn(self._save_when_idle(model, run)))
        return self._last_words[model][1]

    async def _save_when_idle(self, model: Model, run: Run) -> None:
        server = run.launch.server()
        while run.launch.endpoint.port and model.current is run and await in_thread(server.busy):
            await asyncio.sleep(process.POLL_SECONDS)
        await self._contexts.save(model, is_awaited=True)

    def read_ahead(self, model: Model) -> None:
        """From a cold disk, while the model in its way finishes. Not where that would push out what is in use."""
        request, last = model.request, self._read_ahead
        if last and last[0] is model and time.monotonic() - last[1] < FAILED_SECONDS:
            return
        total, used, _ = host.memory()
        if model.launch and request and request.demand and request.demand.shape.weights < (total - used) // 2:
            self._read_ahead = (model, time.monotonic())
            paths = [path for path in model.launch.stamps if path.endswith(".gguf")]
            spawn(in_thread(_read_into_cache, paths, lambda: not model.alive))


def _read_into_cache(paths: list[str], is_wanted: Callable[[], bool]) -> None:
    """posix_fadvise would read only the first few megabytes."""
    for path in paths:
        with (
            contextlib.suppress(OSError),
            open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file,
            open(os.devnull, "wb") as sink,
        ):
            while (
                stat.S_ISREG(os.fstat(file.fileno()).st_mode)
                and is_wanted()
                and os.sendfile(sink.fileno(), file.fileno(), None, 64 << 20)
            ):
                pass

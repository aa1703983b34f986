"""Decides which models to compile again, and compiles them without letting one hold up another."""

import asyncio
import logging
import os
import time
from collections.abc import Set
from dataclasses import replace
from pathlib import Path

from llamad.compiler.probes import Probes
from llamad.compiler.serving import gateway_settings
from llamad.config.folder import HOST_FILE, HostConfig
from llamad.config.model import ModelConfig
from llamad.config.source import Source
from llamad.daemon.generator import Generator
from llamad.daemon.lifecycle import Lifecycle
from llamad.daemon.runner import Runner
from llamad.daemon.scan import scan
from llamad.daemon.state import Model, State
from llamad.launch.launch import Launch
from llamad.problems import Problem, errors
from llamad.servers.kinds import Compiled, compile_model
from llamad.tasks import in_thread, spawn
from llamad.writing import write

log = logging.getLogger(__name__)

# An editor or git may delete a file a moment before it writes the new one.
_DELETE_GRACE_SECONDS = 2
# Past this, a slow model no longer holds up the rest of its batch.
_BATCH_SECONDS = 1
_STUCK_SECONDS = 15


class Sync:
    def __init__(self, state: State, generator: Generator, lifecycle: Lifecycle, probes: Probes) -> None:
        self._state, self._generator, self._lifecycle, self._probes = state, generator, lifecycle, probes
        self._layout = state.layout
        self._host_on_disk: HostConfig | None = None
        self._reading = asyncio.Lock()
        self._compilers = asyncio.Semaphore(os.cpu_count() or 1)
        self._later: asyncio.TimerHandle | None = None
        self._host_gone_at: float | None = None
        self._key_problems: list[Problem] = []

    async def rescan(self, touched: Set[str] = frozenset(), *, afresh: bool = False, only: str | None = None) -> None:
        """Apply changes to the TOML files and to the touched paths. Afresh, look again at every model's files."""
        async with self._reading:
            changed = await self._read_folder(touched, afresh, only)
        await self._finish([model for model in changed if only in (None, model.name)])
        if only and len(changed) > 1:  # llamad.toml had changed too
            spawn(self._finish(changed))

    async def refresh(self, name: str) -> None:
        """Bring one model up to date, whatever the others are waiting for."""
        await self.rescan(afresh=True, only=name)

    async def refresh_mounted(self, model: Model, runner: Runner) -> None:
        """Before a start, which mounts what its files lie on."""
        await self.refresh(model.name)
        if model.compiled and model.compiled.missing and await runner.mount(model.compiled.missing):
            await self.refresh(model.name)

    async def compile_again(self, model: Model) -> None:
        if model.config:
            model.config = replace(model.config)  # a new object, so that a compile under way goes round again
            await self._finish([self._recompile(model)])

    async def _finish(self, models: list[Model]) -> None:
        while True:
            if pending := [model.compiling for model in models if model.compiling and not model.stuck]:
                await asyncio.wait(pending, timeout=_BATCH_SECONDS)
            await self._apply()
            if not any(model.compiling and not model.stuck for model in models) and not self._generator.has_work:
                return

    async def _apply(self) -> None:
        await self._generator.apply()
        for model in self._state.models.values():
            self._lifecycle.converge(model)
        self._state.notify()

    def _rescan_in(self, seconds: float) -> None:
        if self._later:
            self._later.cancel()
        self._later = asyncio.get_running_loop().call_later(seconds, lambda: spawn(self.rescan()))

    async def _read_folder(self, touched: Set[str], afresh: bool, only: str | None) -> list[Model]:
        models = {name: model for name, model in self._state.models.items() if not model.is_trial}
        known = {name: model.config.source for name, model in models.items() if model.config}
        try:
            found = await in_thread(scan, self._layout.config, known, self._host_on_disk, only)
        except OSError as error:  # a folder that is being swapped has not had its models deleted
            self._set_problems([Problem(self._layout.config, f"cannot read this folder: {error.strerror}")])
            await self._read_gateway()
            return []
        self._host_on_disk = found.host
        sources = found.sources
        if found.unfinished:
            self._rescan_in(0.1)  # closing a file is no change that the watcher reports
        if is_new_host := bool(found.host and self._take_host(found.host)):
            sources, afresh = known | sources, True
        if only is None or is_new_host:
            await self._read_gateway()
        self._set_problems(found.problems + errors(found.host.problems if found.host else []) + self._key_problems)
        changed = []
        for name, source in sources.items():
            if (model := self._state.model(name)).is_trial:
                continue
            if name in found.sources and model.removing:
                model.removing.cancel()
                model.removing = None
            if afresh or source is not known.get(name) or (model.compiled and model.compiled.inputs.keys() & touched):
                model.config = ModelConfig.read(name, source, self._state.host.defaults)
                changed.append(self._recompile(model))
        for name, model in self._state.models.items():
            is_gone = name not in found.sources and name not in found.unfinished and only in (None, name)
            if is_gone and not model.is_trial and (model.config or self._generator.has_files(name)):
                model.config = None
                model.removing = model.removing or spawn(self._remove(model))
        return changed

    async def _read_gateway(self) -> None:
        problems: list[Problem] = []
        self._state.gateway = await in_thread(gateway_settings, self._state.host, problems)
        self._key_problems = errors(problems)

    def _take_host(self, host: HostConfig) -> bool:
        """Use a new llamad.toml, unless it is bad, or empty or gone for no longer than a save can take."""
        if host.source.text.strip():
            self._host_gone_at = None
        if host.source.text == self._state.host.source.text or errors(host.problems):
            return False
        if not host.source.text.strip():
            self._host_gone_at = self._host_gone_at or time.monotonic()
            if time.monotonic() - self._host_gone_at < _DELETE_GRACE_SECONDS:
                self._rescan_in(0.1)
                return False
        self._state.host = host
        try:
            write({self._layout.last_good_host_file: (host.source.text, 0o600)})
        except OSError as error:
            log.warning("cannot keep a copy of %s: %s", HOST_FILE, error)
        return True

    def _set_problems(self, problems: list[Problem]) -> None:
        if problems != self._state.problems:
            for problem in problems:
                log.error("%s", problem.sentence())
            self._state.problems = problems
            self._state.notify()

    def _recompile(self, model: Model) -> Model:
        model.compiling = model.compiling or spawn(self._compile(model))
        return model

    async def _compile(self, model: Model) -> None:
        done = None
        while (config := model.config) and config is not done:  # it may be edited meanwhile
            async with self._compilers:
                work = asyncio.ensure_future(in_thread(self._compile_now, model, config))
                await asyncio.wait([work], timeout=_BATCH_SECONDS)  # a slow one gives up its turn
            if not (await asyncio.wait([work], timeout=_STUCK_SECONDS))[0]:
                model.stuck = True
                log.error("%s: %s", model.name, model.problem())
                self._state.notify()
            model.compiled, model.kept = await work
            done = config
        model.compiling = None
        self._generator.offer(model)
        if model.stuck:  # nobody is waiting for it any more
            model.stuck = False
            await self._apply()

    def _compile_now(self, model: Model, config: ModelConfig) -> tuple[Compiled, Launch | None]:
        last_good, rejection = model.launch, model.rejection
        launches = [model.current and model.current.launch, last_good]
        placements = list(filter(None, [model.placement, *(launch.placement for launch in launches if launch)]))
        try:
            compiled = compile_model(config, self._layout, self._probes, placements)
            if not last_good or model.is_trial or (compiled.launch and not rejection):
                return compiled, None
            text, host_text = last_good.texts
            source = Source.parse(Path(last_good.source), text)
            settings = ModelConfig.read(model.name, source, HostConfig.parse(self._layout.config, host_text).defaults)
            kept = compile_model(settings, self._layout, self._probes, placements)
            both = replace(
                compiled,
                missing=compiled.missing + kept.missing,
                inputs=compiled.inputs | kept.inputs,
                needs=compiled.needs | kept.needs,
                card_fault=kept.card_fault,  # what starts is the last good version
                card_late=kept.card_late,
                client_keys=kept.client_keys if compiled.client_keys is None else compiled.client_keys,
                secret_paths=compiled.secret_paths + kept.secret_paths,
            )
            return both, kept.launch
        except Exception as error:  # a fault of ours in one file must not stop the others
            log.exception("%s: internal error", model.name)
            return Compiled(None, [Problem(config.source.path, f"internal error: {error!r}")]), None

    async def _remove(self, model: Model) -> None:
        await asyncio.sleep(_DELETE_GRACE_SECONDS)
        if self._layout.config.is_dir() and not os.path.lexists(self._layout.config / f"{model.name}.toml"):
            await self._generator.remove(model)
            if self._generator.has_files(model.name):  # systemd could not be reached
                self._rescan_in(_DELETE_GRACE_SECONDS)
        model.removing = None
        await self._apply()

"""Keeps what is generated true to the TOML files."""

import asyncio
import logging
import os
from collections.abc import Set

from llamad.compiler.folder import clash_problems
from llamad.compiler.model import Compiled, compile_model
from llamad.compiler.probes import Probes
from llamad.config.folder import HOST_FILE, HostConfig, list_models
from llamad.config.model import ModelConfig
from llamad.config.source import Source
from llamad.daemon.lifecycle import Lifecycle
from llamad.daemon.runner import Runner, RunnerError
from llamad.daemon.state import Model, State
from llamad.daemon.tasks import in_thread, spawn
from llamad.generated import Store, write
from llamad.hardware import nvidia
from llamad.problems import Invalid, Problem, errors, summary

log = logging.getLogger(__name__)

# An editor or git may delete a file a moment before it writes the new one.
_DELETE_GRACE_SECONDS = 2
# Past this, a slow model no longer holds up the rest of its batch.
_BATCH_SECONDS = 1


class Sync:
    def __init__(self, state: State, runner: Runner, lifecycle: Lifecycle, probes: Probes) -> None:
        self._state, self._runner, self._lifecycle, self._probes = state, runner, lifecycle, probes
        self._layout = state.layout
        self._store = Store(state.layout)
        self._host = HostConfig.of(Source(state.layout.config / HOST_FILE, ""))
        self._unapplied: set[Model] = set()
        self._reading = asyncio.Lock()
        self._applying = asyncio.Lock()
        self._compilers = asyncio.Semaphore(os.cpu_count() or 1)

    def adopt(self) -> None:
        """Take over what an earlier daemon generated."""
        for name in self._store.names():
            if launch := self._store.load(name):
                model = self._state.model(name)
                model.launch, model.run = launch, self._state.load_run(name)
            elif not self._layout.systemd:
                self._store.remove(name)
        kept = Source.read(self._layout.last_good_host_file)
        if not kept.syntax_errors:
            self._host = HostConfig.of(Source.parse(self._host.source.path, kept.text))

    async def rescan(self, touched: Set[str] = frozenset(), *, afresh: bool = False) -> None:
        """Apply changes to the TOML files and to the touched paths. Afresh, look again at every model's files."""
        async with self._reading:
            await self._read_folder(afresh, touched=touched)
        pending = {model.compiling for model in self._state.models.values() if model.compiling}
        while True:
            if pending:
                _, pending = await asyncio.wait(pending, timeout=_BATCH_SECONDS)
            await self._apply()
            if not pending:
                return

    async def prepare(self, name: str) -> None:
        """Bring one model up to date before it starts, whatever the others are waiting for."""
        await self._refresh(name)
        model = self._state.models.get(name)
        if model and model.compiled and model.compiled.missing and await self._runner.mount(model.compiled.missing):
            await self._refresh(name)

    async def _refresh(self, name: str) -> None:
        if nvidia.present():
            await in_thread(nvidia.load_uvm)
        async with self._reading:
            await self._read_folder(afresh=True, only=name)
        model = self._state.models.get(name)
        while model and model.compiling:
            await asyncio.wait([model.compiling])
        await self._apply()

    async def _read_folder(self, afresh: bool, only: str | None = None, touched: Set[str] = frozenset()) -> None:
        known = {name: model.config.source for name, model in self._state.models.items() if model.config}
        try:
            sources, host, problems = await in_thread(self._read_files, known, only)
        except OSError as error:  # a folder that is being swapped has not had its models deleted
            self._set_problems([Problem(self._layout.config, f"cannot read this folder: {error.strerror}")])
            return
        self._set_problems(problems + errors(host.problems))
        if host.source.text != self._host.source.text and not errors(host.problems):
            self._host = host
            spawn(in_thread(self._keep_host_file, host))
            # What `only` left unread keeps its text, under the new defaults.
            sources, afresh = (known | sources if only else sources), True
        for name, source in sources.items():
            model = self._state.model(name)
            if model.removing:
                model.removing.cancel()
                model.removing = None
            if afresh or source is not known.get(name) or (model.compiled and model.compiled.inputs & touched):
                model.config = ModelConfig.read(name, source, self._host.defaults)
                model.compiling = model.compiling or spawn(self._compile(model))
        for name, model in self._state.models.items():
            if name not in sources and only in (None, name) and (model.config or model.launch):
                model.config = None
                model.removing = model.removing or spawn(self._remove(model))

    def _read_files(
        self, known: dict[str, Source], only: str | None
    ) -> tuple[dict[str, Source], HostConfig, list[Problem]]:
        paths, problems = list_models(self._layout.config)
        sources = {name: Source.read(path, known.get(name)) for name, path in paths.items() if only in (None, name)}
        return sources, HostConfig.read(self._layout.config), problems

    def _keep_host_file(self, host: HostConfig) -> None:
        try:
            write(self._layout.last_good_host_file, host.source.text, 0o600)
        except OSError as error:
            log.warning("cannot keep a copy of %s: %s", HOST_FILE, error)

    def _set_problems(self, problems: list[Problem]) -> None:
        if problems != self._state.problems:
            for problem in problems:
                log.error("%s", problem.sentence())
            self._state.problems = problems
            self._state.notify()

    async def _compile(self, model: Model) -> None:
        try:
            done = None
            while (config := model.config) and config is not done:  # it may be edited meanwhile
                async with self._compilers:
                    work = asyncio.ensure_future(in_thread(compile_model, config, self._layout, self._probes))
                    await asyncio.wait([work], timeout=_BATCH_SECONDS)  # a stuck one gives up its turn
                try:
                    model.compiled = await work
                except Exception as error:  # a fault of ours in one file must not stop the others
                    log.exception("%s: internal error", model.name)
                    model.compiled = Compiled(None, [Problem(config.source.path, f"internal error: {error!r}")])
                done = config
            self._unapplied.add(model)
        finally:
            model.compiling = None

    async def _apply(self) -> None:
        async with self._applying:
            if self._unapplied:
                await self._generate()
            await self._reload_units()
            for model in self._state.models.values():
                self._lifecycle.converge(model)
            self._state.notify()

    async def _generate(self) -> None:
        fresh, self._unapplied = self._unapplied, set()
        models = self._state.models.values()
        ready = {model: model.compiled for model in models if model.config and model.compiled and not model.compiling}
        wanted = [model.config for model, compiled in ready.items() if model.config and compiled.launch]
        clashes = clash_problems(wanted, [model.launch for model in models if model.launch and model.config])
        for model, compiled in ready.items():
            problems = clashes.get(model.name, []) + compiled.problems
            launch = None if model.name in clashes else compiled.launch
            if launch and (model in fresh or launch != model.launch):
                try:
                    await in_thread(self._store.install, launch)
                    model.launch = launch
                except Invalid as fault:
                    problems.append(Problem(self._layout.config / f"{model.name}.toml", fault.message, fault.fix))
                except OSError as error:
                    problems.append(Problem(self._layout.state, f"cannot write: {error.strerror}", "free some space"))
            if summary(problems) not in (None, summary(model.problems)):
                log.error("%s: %s", model.name, summary(problems))
            model.problems = problems

    async def _reload_units(self) -> None:
        if self._store.reload_due.exists():
            try:
                await self._runner.reload()
                self._store.reload_due.unlink()
            except RunnerError as error:
                log.error("cannot reload systemd: %s", error)

    async def _remove(self, model: Model) -> None:
        await asyncio.sleep(_DELETE_GRACE_SECONDS)
        if not self._layout.config.is_dir() or os.path.lexists(self._layout.config / f"{model.name}.toml"):
            model.removing = None
            return
        log.info("%s: its file is gone; removing it", model.name)
        try:
            if model.alive:
                await self._runner.command("stop", model.name)
            await self._runner.forget_failure(model.name)
            async with self._applying:
                self._store.remove(model.name)
                model.launch, model.compiled, model.failure, model.problems = None, None, None, []
                self._unapplied.add(model)  # another model may have been waiting for its port
        except (RunnerError, OSError) as error:
            log.error("%s: cannot remove it: %s", model.name, error)
        model.removing = None
        await self._apply()

"""The only reader of the config folder. It compiles the files without letting one model hold up another."""

import asyncio
import logging
import os
from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, replace

from llamad.compiler.folder import clash_problems
from llamad.compiler.probes import Probes
from llamad.config.model import ModelConfig
from llamad.daemon.models.registry import Models
from llamad.daemon.sources.compiling import compile_file
from llamad.daemon.sources.host import HostSettings
from llamad.daemon.sources.scan import DELETE_GRACE_SECONDS, scan
from llamad.layout import Layout
from llamad.llamacpp.program import Stamp, stamp_if_any
from llamad.memory.placement import Placement
from llamad.policy import events
from llamad.policy.states import Model
from llamad.policy.versions import File
from llamad.problems import Problem, errors
from llamad.runners.base import Runner
from llamad.tasks import in_thread, spawn

log = logging.getLogger(__name__)

# Past this, a slow model no longer holds up the rest of its batch.
_BATCH_SECONDS = 1
_STUCK_SECONDS = 15
_INPUTS_SECONDS = 5


@dataclass(eq=False)
class _Entry:
    config: ModelConfig
    is_trial: bool = False
    placement: Placement | None = None  # the one that the ledger gave it last
    file: File | None = None
    is_new: bool = False  # its supervisor has yet to get the file
    compiling: asyncio.Task[None] | None = None
    is_due: bool = False  # it has changed since the compile that is under way began
    is_stuck: bool = False
    doubts: int = 0  # rounds for which a probe of its binary has been inconclusive


class Sources:
    def __init__(self, layout: Layout, models: Models, host: HostSettings, probes: Probes, runner: Runner) -> None:
        self.layout, self._models, self._host, self._probes, self._runner = layout, models, host, probes, runner
        self._entries: dict[str, _Entry] = {}
        self._removals: dict[str, asyncio.TimerHandle] = {}
        self._reading = asyncio.Lock()
        self._compilers = asyncio.Semaphore(os.cpu_count() or 1)
        self._later: asyncio.TimerHandle | None = None
        self._being_looked_at: set[str | None] = set()

    def config(self, name: str) -> ModelConfig | None:
        return self._entries[name].config if name in self._entries else None

    async def rescan(self, touched: Set[str] = frozenset(), *, afresh: bool = False, only: str | None = None) -> None:
        """Apply changes to the TOML files and to the touched paths. Afresh, look again at every model's files."""
        await asyncio.shield(spawn(self._rescan(touched, afresh, only)))

    async def _rescan(self, touched: Set[str], afresh: bool, only: str | None) -> None:
        async with self._reading:
            changed = await self._read_folder(touched, afresh, only)
        if only and len(changed) > 1:  # llamad.toml had changed too
            spawn(self._finish(changed))
        await self._finish([name for name in changed if only in (None, name)])

    async def refresh(self, name: str) -> None:
        """Bring one model up to date, whatever the others are waiting for."""
        await self.rescan(afresh=True, only=name)

    async def refresh_mounted(self, name: str) -> None:
        """Do so before a start, and mount what its files lie on."""
        await self.refresh(name)
        compiled = self._models[name].versions.compiled
        if compiled and compiled.missing and await self._runner.mount(compiled.missing):
            await self.refresh(name)

    async def compile_again(self, name: str, placement: Placement | None = None) -> None:
        if entry := self._entries.get(name):
            entry.placement = placement or entry.placement
            await asyncio.shield(spawn(self._finish([self._recompile(name, entry)])))

    async def set_trial(self, config: ModelConfig) -> None:
        """Add or replace a model that has no file."""
        self._cancel_removal(config.name)
        self._entries[config.name] = _Entry(config, is_trial=True)
        await self.compile_again(config.name)

    def remove(self, name: str) -> None:
        self._cancel_removal(name)
        self._entries.pop(name, None)
        self._models.post(name, events.FileDeleted())
        self._publish()  # another model may have been waiting for its port

    async def _read_folder(self, touched: Set[str], afresh: bool, only: str | None) -> list[str]:
        """Start compiling what has changed, and return those names."""
        known = {name: entry.config.source for name, entry in self._entries.items() if not entry.is_trial}
        try:
            found = await in_thread(scan, self.layout.config, known, self._host.on_disk, only)
        except OSError as error:  # a folder that is being swapped has not had its models deleted
            await self._host.update(None, [Problem(self.layout.config, f"cannot read this folder: {error.strerror}")])
            return []
        sources = found.sources
        if await self._host.update(found.host, found.problems, reread_keys=only is None):
            sources, afresh = known | sources, True
        if found.unfinished or self._host.is_undecided:  # closing a file is no change that the watcher reports
            self._rescan_soon()
        changed = []
        for name, source in sources.items():
            entry = self._entries.get(name)
            if entry and entry.is_trial:
                continue
            if name in found.sources:
                self._cancel_removal(name)
            is_touched = entry and entry.file and entry.file.compiled.inputs.keys() & touched
            if afresh or is_touched or not entry or source is not known.get(name):
                config = ModelConfig.read(name, source, self._host.config.defaults)
                if not entry:
                    self._models.post(name, events.FileFound())
                entry = self._entries.setdefault(name, _Entry(config))
                entry.config = config
                changed.append(self._recompile(name, entry))
        had_files = {*known, *(model.name for model in self._models if self._is_left_over(model))}
        for name in had_files - found.sources.keys() - found.unfinished - self._removals.keys():
            if only in (None, name):
                self._removals[name] = asyncio.get_running_loop().call_later(DELETE_GRACE_SECONDS, self._expire, name)
        return changed

    def _is_left_over(self, model: Model) -> bool:
        """Whether an earlier daemon generated files for it, and this one has never seen its TOML."""
        is_unseen = model.name not in self._entries and not model.versions.is_deleted
        return is_unseen and self.layout.model_state(model.name).exists()

    def _cancel_removal(self, name: str) -> None:
        if removal := self._removals.pop(name, None):
            removal.cancel()

    def _expire(self, name: str) -> None:
        del self._removals[name]
        if self.layout.config.is_dir() and not os.path.lexists(self.layout.config / f"{name}.toml"):
            self.remove(name)

    def _rescan_soon(self) -> None:
        if self._later:
            self._later.cancel()
        self._later = asyncio.get_running_loop().call_later(0.1, lambda: spawn(self.rescan()))

    def _recompile(self, name: str, entry: _Entry) -> str:
        entry.is_due, entry.compiling = True, entry.compiling or spawn(self._compile(name, entry))
        return name

    async def _compile(self, name: str, entry: _Entry) -> None:
        try:
            while entry.is_due:
                async with self._compilers:
                    entry.is_due = False
                    arguments = (entry.config, self._models[name], entry.placement, self.layout, self._probes)
                    work = asyncio.ensure_future(in_thread(compile_file, *arguments))
                    await asyncio.wait([work], timeout=_BATCH_SECONDS)  # a slow one gives up its turn
                if not (await asyncio.wait([work], timeout=_STUCK_SECONDS))[0] and self._entries.get(name) is entry:
                    entry.is_stuck = True
                    self._models.post(name, events.FileStuck())
                entry.file, entry.is_new = replace(await work, is_trial=entry.is_trial), True
        finally:
            entry.compiling = None
        if entry.is_stuck:  # nobody is waiting for it any more
            entry.is_stuck = False
            self._publish()

    async def _finish(self, names: list[str]) -> None:
        """Return when these are compiled and installed. It must not be cancelled, or they would never be published."""
        entries = [self._entries[name] for name in names if name in self._entries]
        while entries:
            if compiling := [entry.compiling for entry in entries if entry.compiling and not entry.is_stuck]:
                await asyncio.wait(compiling, timeout=_BATCH_SECONDS)
            self._publish()
            entries = [entry for entry in entries if entry.compiling and not entry.is_stuck]
        for name in names:
            await self._models.until(name, lambda model: model.is_settled)

    def _publish(self) -> None:
        """Hand over every compiled file, with those that lost a port or a name earlier, since these may free it."""
        batch = {
            name: entry.file
            for name, entry in self._entries.items()
            if entry.file and not entry.compiling and (entry.is_new or entry.file.clashes)
        }
        clashes = self._clashes(batch)
        for name, file in batch.items():
            entry, judged = self._entries[name], replace(file, clashes=tuple(clashes.get(name, [])))
            if entry.is_new or judged.clashes != file.clashes:
                entry.file, entry.is_new = judged, False
                self._models.post(name, events.FileChanged(judged))

    def _clashes(self, batch: Mapping[str, File]) -> dict[str, list[Problem]]:
        wanted = {}
        for name, file in batch.items():
            if file.compiled.launch and not self._models[name].versions.is_rejected(file.compiled.launch):
                wanted[name] = file.compiled.launch
        versions = {name: self._models[name].versions for name in self._entries}
        held = {name: launch for name, each in versions.items() if (launch := each.pending or each.installed)}
        if all(name in held and held[name].claim == launch.claim for name, launch in wanted.items()):
            return {}
        return clash_problems([self._entries[name].config for name in wanted], list(held.values()))

    async def follow_inputs(self) -> None:
        """Notice a rebuilt binary, or a replaced model or key file. They can be anywhere, so this looks every round."""
        await asyncio.sleep(_INPUTS_SECONDS)
        inputs: dict[str | None, Mapping[str, Stamp | None]] = {None: self._host.gateway.inputs}
        for name, entry in self._entries.items():
            if entry.file and not entry.compiling:
                compiled, model = entry.file.compiled, self._models[name]
                # A model that is stopped and fine is checked at its start instead, but a key is revoked at any time.
                is_watched = model.run or model.versions.rollback or errors(compiled.problems)
                paths: Collection[str] = compiled.inputs if is_watched else compiled.secret_paths
                inputs[name] = {path: compiled.inputs[path] for path in paths}
                entry.doubts = entry.doubts + 1 if is_watched and compiled.inconclusive else 0
                if entry.doubts.bit_count() == 1:  # after 1, 2, 4, 8… rounds, since each try runs the binary
                    spawn(self.compile_again(name))
        for owner, stamps in inputs.items():
            if stamps and owner not in self._being_looked_at:
                spawn(self._look_at(owner, stamps))

    async def _look_at(self, name: str | None, stamps: Mapping[str, Stamp | None]) -> None:
        """The name is None for the gateway. A dead mount holds up only the models that are on it."""
        self._being_looked_at.add(name)
        try:
            if await in_thread(lambda: any(stamp_if_any(path) != then for path, then in stamps.items())):
                await (self.compile_again(name) if name else self.rescan())
        finally:
            self._being_looked_at.discard(name)

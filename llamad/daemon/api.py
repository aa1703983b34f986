"""The methods of the control socket."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator
from typing import Any

from llamad.compiler.access import group_ids
from llamad.config.folder import NAME
from llamad.config.kinds import REPOSITORY_NAME
from llamad.control.client import INTERFACE, CallError
from llamad.control.types import Status
from llamad.daemon import viewing
from llamad.daemon.downloads import Downloads
from llamad.daemon.generator import Generator
from llamad.daemon.pause import Pause
from llamad.daemon.report import Report
from llamad.daemon.runner import Runner, RunnerError, Verb
from llamad.daemon.scheduler import PAUSED
from llamad.daemon.state import Model, State
from llamad.daemon.sync import Sync
from llamad.daemon.tasks import in_thread, spawn
from llamad.daemon.varlink import Peer, Service, standard_error
from llamad.hub.cache import Wanted

ADMIN_GROUP = "llamad"
MAX_LOG_LINES = 100_000
Reply = dict[str, Any]


def _failed(name: str, reason: str) -> CallError:
    return CallError(f"{INTERFACE}.Failed", {"name": name, "reason": reason})


class ControlApi:
    def __init__(
        self,
        state: State,
        sync: Sync,
        generator: Generator,
        pause: Pause,
        runner: Runner,
        report: Report,
        downloads: Downloads,
    ) -> None:
        self._generator, self._pause, self._downloads = generator, pause, downloads
        self._state, self._sync, self._runner, self._report = state, sync, runner, report

    def service(self) -> Service:
        reading = [self.get_status, self.watch, self.get_ledger, self.get_setup, self.get_files]
        changing = [self.start, self.stop, self.restart, self.reload, self.pause, self.resume]
        return Service(INTERFACE, [*reading, *changing, self.logs, self.tail, self.pull, self.remove_download])

    def _may_control(self, peer: Peer) -> bool:
        return peer.uid in (0, os.geteuid()) or not peer.gids.isdisjoint(group_ids([ADMIN_GROUP]).values())

    def _authorize(self, peer: Peer) -> None:
        if not self._may_control(peer):
            raise standard_error("PermissionDenied")

    async def _model(self, name: str) -> Model:
        if NAME.fullmatch(name) and name not in (model.name for model in self._state.listed()):
            await self._sync.refresh(name)  # its file may be newer than the last scan
        return self._listed(name)

    def _listed(self, name: str) -> Model:
        listed = {model.name: model for model in self._state.listed()}
        if name not in listed:
            raise CallError(f"{INTERFACE}.NoSuchModel", {"name": name, "known": list(listed)})
        return listed[name]

    async def get_status(self, peer: Peer) -> Status:
        return await self._report.status()

    async def watch(self, peer: Peer) -> AsyncGenerator[tuple[Status, bool], None]:
        async for status in self._report.watch():
            yield status, True

    async def get_ledger(self, peer: Peer) -> Reply:
        return {"pools": await self._report.pools()}

    async def get_setup(self, peer: Peer) -> Reply:
        layout = self._state.layout
        return {"config_dir": str(layout.config), "systemd": layout.systemd, "may_control": self._may_control(peer)}

    async def get_files(self, peer: Peer, name: str) -> Reply:
        return {"files": await in_thread(viewing.files, self._listed(name), self._state.layout, peer)}

    async def start(self, peer: Peer, name: str) -> Reply:
        return await self._command(peer, "start", name)

    async def stop(self, peer: Peer, name: str) -> Reply:
        return await self._command(peer, "stop", name)

    async def restart(self, peer: Peer, name: str) -> Reply:
        return await self._command(peer, "restart", name)

    async def _command(self, peer: Peer, verb: Verb, name: str) -> Reply:
        self._authorize(peer)
        model = await self._model(name)
        if verb == "restart" or (verb == "start" and not model.alive):
            self._generator.set_rejection(model, None)  # settings that were rolled back get another try
        if verb == "stop":
            self._pause.forget(name)
        else:
            if self._state.paused:
                raise _failed(name, PAUSED)
            self._state.set_kind(model, on_demand=False)
        try:
            if await self._runner.command(verb, name):
                if verb == "stop":
                    await self._runner.forget_failure(name)
                return {"model": self._report.model(model)}
            reason = await model.cause() or "another command cancelled it"
        except RunnerError as error:
            reason = str(error)
        raise _failed(name, reason)

    async def pause(self, peer: Peer, for_sleep: bool = False) -> Reply:
        self._authorize(peer)
        return {"pinned": await asyncio.shield(spawn(self._pause.pause("sleep" if for_sleep else "user")))}

    async def resume(self, peer: Peer, for_sleep: bool = False) -> Reply:
        self._authorize(peer)
        results = await asyncio.shield(spawn(self._pause.resume("sleep" if for_sleep else "user")))
        started, failed = ([name for name, worked in results.items() if worked == wanted] for wanted in (True, False))
        return {"started": started, "failed": failed, "paused": bool(self._state.paused)}

    async def reload(self, peer: Peer) -> Reply:
        self._authorize(peer)
        await asyncio.shield(spawn(self._sync.rescan(afresh=True)))
        return {}

    async def logs(
        self, peer: Peer, name: str, lines: int = 100, follow: bool = False
    ) -> AsyncGenerator[tuple[Reply, bool], None]:
        self._authorize(peer)
        if not 0 <= lines <= MAX_LOG_LINES:
            raise standard_error("InvalidParameter", parameter="lines")
        await self._model(name)
        async with contextlib.aclosing(self._runner.log(name, lines, follow)) as log:
            async for line in log:
                yield {"line": line}, True
        yield {}, False

    async def tail(self, peer: Peer, name: str) -> AsyncGenerator[tuple[Reply, bool], None]:
        self._authorize(peer)
        async with contextlib.aclosing(viewing.tail(self._listed(name), self._runner)) as lines:
            async for line in lines:
                yield {"line": line}, True
        yield {}, False

    async def pull(self, peer: Peer, name: str, env: dict[str, Any]) -> AsyncGenerator[tuple[Reply, bool], None]:
        self._authorize(peer)
        wanted, own_env = await self._download_named(name)
        job = spawn(self._downloads.fetch(wanted, {key: str(value) for key, value in env.items()} | own_env))
        while not (await asyncio.wait([job], timeout=0.2))[0]:
            yield {"download": self._state.downloads.get(wanted)}, True
        if error := job.result():
            raise _failed(name, error)
        yield {}, False

    async def remove_download(self, peer: Peer, name: str) -> Reply:
        self._authorize(peer)
        if error := await self._downloads.remove((await self._download_named(name))[0]):
            raise _failed(name, error)
        return {}

    async def _download_named(self, name: str) -> tuple[Wanted, dict[str, str]]:
        """A repository, or a model's, with the variables that the model sets."""
        if "/" in name:
            repository, _, file = name.partition(":")
            if not REPOSITORY_NAME.fullmatch(repository if file.endswith(".gguf") else name):
                raise _failed(name, "a repository is named org/repo or org/repo:QUANT")
            return Wanted.of(name), {}
        model = await self._model(name)
        await self._sync.refresh(name)
        launch = model.compiled.launch if model.compiled else None
        if not (launch and launch.origin):
            raise _failed(name, model.problem() or "it has no `hf`; give a repository as org/repo:QUANT")
        return launch.origin, launch.env

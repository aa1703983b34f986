"""The methods of the control socket for the status, and for starting and stopping."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from llamad.control.types import Status
from llamad.daemon import viewing
from llamad.daemon.access import Access, failed
from llamad.daemon.generator import Generator
from llamad.daemon.pause import Pause
from llamad.daemon.report import Report
from llamad.daemon.runner import Runner, RunnerError, Verb
from llamad.daemon.state import State
from llamad.daemon.sync import Sync
from llamad.daemon.varlink import Peer, standard_error
from llamad.tasks import in_thread, spawn

MAX_LOG_LINES = 100_000
Reply = dict[str, Any]


class ControlApi:
    def __init__(
        self,
        state: State,
        access: Access,
        sync: Sync,
        generator: Generator,
        pause: Pause,
        runner: Runner,
        report: Report,
    ) -> None:
        self._access, self._generator, self._pause = access, generator, pause
        self._state, self._sync, self._runner, self._report = state, sync, runner, report
        self.methods: list[Any] = [self.get_status, self.watch, self.get_ledger, self.get_setup, self.get_files]
        self.methods += [
            self.start,
            self.stop,
            self.restart,
            self.reload,
            self.pause,
            self.resume,
            self.logs,
            self.tail,
        ]

    async def get_status(self, peer: Peer) -> Status:
        return await self._report.status()

    async def watch(self, peer: Peer) -> AsyncGenerator[tuple[Status, bool], None]:
        async for status in self._report.watch():
            yield status, True

    async def get_ledger(self, peer: Peer) -> Reply:
        return {"pools": await self._report.pools()}

    async def get_setup(self, peer: Peer) -> Reply:
        layout = self._state.layout
        return {
            "config_dir": str(layout.config),
            "systemd": layout.systemd,
            "may_control": self._access.may_control(peer),
        }

    async def get_files(self, peer: Peer, name: str) -> Reply:
        return {"files": await in_thread(viewing.files, self._access.listed(name), self._state.layout, peer)}

    async def start(self, peer: Peer, name: str) -> Reply:
        return await self._command(peer, "start", name)

    async def stop(self, peer: Peer, name: str) -> Reply:
        return await self._command(peer, "stop", name)

    async def restart(self, peer: Peer, name: str) -> Reply:
        return await self._command(peer, "restart", name)

    async def _command(self, peer: Peer, verb: Verb, name: str) -> Reply:
        self._access.authorize(peer)
        model = await self._access.model(name)
        if verb == "restart" or (verb == "start" and not model.alive):
            self._generator.set_rejection(model, None)  # settings that were rolled back get another try
        if verb == "stop":
            self._pause.forget(name)
        else:
            if refusal := self._state.why_nothing_starts():
                raise failed(name, refusal)
            self._state.set_kind(model, on_demand=False)
        try:
            if await self._runner.command(verb, name):
                if verb == "stop":
                    await self._runner.forget_failure(name)
                return {"model": self._report.model(model)}
            reason = await model.cause() or "another command cancelled it"
        except RunnerError as error:
            reason = str(error)
        raise failed(name, reason)

    async def pause(self, peer: Peer, for_sleep: bool = False) -> Reply:
        self._access.authorize(peer)
        return {"pinned": await asyncio.shield(spawn(self._pause.pause("sleep" if for_sleep else "user")))}

    async def resume(self, peer: Peer, for_sleep: bool = False) -> Reply:
        self._access.authorize(peer)
        results = await asyncio.shield(spawn(self._pause.resume("sleep" if for_sleep else "user")))
        started, failed = ([name for name, worked in results.items() if worked == wanted] for wanted in (True, False))
        return {"started": started, "failed": failed, "paused": bool(self._state.paused)}

    async def reload(self, peer: Peer, name: str = "") -> Reply:
        self._access.authorize(peer)
        await asyncio.shield(spawn(self._sync.rescan(afresh=True, only=name or None)))
        return {}

    async def logs(
        self, peer: Peer, name: str, lines: int = 100, follow: bool = False
    ) -> AsyncGenerator[tuple[Reply, bool], None]:
        self._access.authorize(peer)
        if not 0 <= lines <= MAX_LOG_LINES:
            raise standard_error("InvalidParameter", parameter="lines")
        await self._access.model(name)
        async with contextlib.aclosing(self._runner.log(name, lines, follow)) as log:
            async for line in log:
                yield {"line": line}, True
        yield {}, False

    async def tail(self, peer: Peer, name: str) -> AsyncGenerator[tuple[Reply, bool], None]:
        self._access.authorize(peer)
        async with contextlib.aclosing(viewing.tail(self._access.listed(name), self._runner)) as lines:
            async for line in lines:
                yield {"line": line}, True
        yield {}, False

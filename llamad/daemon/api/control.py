"""The methods of the control socket for the status, and for starting and stopping."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from llamad.compiler.access import Account
from llamad.control.types import Status
from llamad.daemon.api.access import Access, failed
from llamad.daemon.api.varlink import Peer, standard_error
from llamad.daemon.gateway_socket import GatewaySocket
from llamad.daemon.models import commands
from llamad.daemon.models.holds import SLEEP, USER_PAUSE, Holds
from llamad.daemon.models.registry import Models
from llamad.daemon.observe import viewing
from llamad.daemon.observe.status import StatusReporter
from llamad.daemon.sources.sources import Sources
from llamad.policy.states import Model
from llamad.problems import Invalid
from llamad.runners.base import Runner
from llamad.tasks import in_thread, spawn

log = logging.getLogger(__name__)

MAX_LOG_LINES = 100_000
Reply = dict[str, Any]


class ControlApi:
    def __init__(
        self,
        access: Access,
        models: Models,
        sources: Sources,
        holds: Holds,
        runner: Runner,
        status: StatusReporter,
        gateway: GatewaySocket,
    ) -> None:
        self._access, self._models, self._sources = access, models, sources
        self._holds, self._runner, self._status, self._gateway = holds, runner, status, gateway
        self.methods: list[Any] = [self.get_status, self.watch, self.get_ledger, self.get_setup, self.get_files]
        self.methods += [self.start, self.stop, self.restart, self.reload, self.pause, self.resume]
        self.methods += [self.logs, self.tail]

    async def get_status(self, peer: Peer) -> Status:
        return await self._status.status()

    async def watch(self, peer: Peer) -> AsyncGenerator[tuple[Status, bool], None]:
        async for status in self._status.watch():
            yield status, True

    async def get_ledger(self, peer: Peer) -> Reply:
        return {"pools": await self._status.pools()}

    async def get_setup(self, peer: Peer) -> Reply:
        layout = self._sources.layout
        return {
            "config_dir": str(layout.config),
            "systemd": layout.systemd,
            "may_control": self._access.may_control(peer),
        }

    async def get_files(self, peer: Peer, name: str) -> Reply:
        self._access.listed(name)
        with contextlib.suppress(TimeoutError):  # a file that has just been saved is about to be compiled
            await asyncio.wait_for(self._models.until(name, lambda model: model.versions.file and model.is_settled), 1)
        model, config, reader = (
            self._access.listed(name),
            self._sources.config(name),
            Account(uid=peer.uid, gids=peer.gids),
        )
        return {"files": await in_thread(viewing.files, model, config, self._sources.layout, reader)}

    async def start(self, peer: Peer, name: str) -> Reply:
        return await self._command(peer, commands.start, name)

    async def stop(self, peer: Peer, name: str) -> Reply:
        return await self._command(peer, commands.stop, name)

    async def restart(self, peer: Peer, name: str) -> Reply:
        return await self._command(peer, commands.restart, name)

    async def _command(self, peer: Peer, command: Callable[[Models, str], Awaitable[Model]], name: str) -> Reply:
        self._access.authorize(peer)
        await self._access.model(name)
        try:
            return {"model": self._status.model(await command(self._models, name), {})}
        except Invalid as fault:
            raise failed(name, str(fault)) from None

    async def pause(self, peer: Peer, for_sleep: bool = False) -> Reply:
        self._access.authorize(peer)
        log.info("pausing: every model stops once its requests have finished")
        return {"pinned": await commands.pause(self._models, self._holds, SLEEP if for_sleep else USER_PAUSE)}

    async def resume(self, peer: Peer, for_sleep: bool = False) -> Reply:
        self._access.authorize(peer)
        log.info("resuming")
        is_up = await commands.resume(self._models, self._holds, SLEEP if for_sleep else USER_PAUSE)
        return {
            "started": [name for name in is_up if is_up[name]],
            "failed": [name for name in is_up if not is_up[name]],
            "paused": self._holds.is_paused,
        }

    async def reload(self, peer: Peer, name: str = "") -> Reply:
        self._access.authorize(peer)
        await self._sources.rescan(afresh=True, only=name or None)
        if not name:
            await asyncio.shield(spawn(self._gateway.apply()))
        return {}

    async def logs(
        self, peer: Peer, name: str, lines: int = 100, follow: bool = False
    ) -> AsyncGenerator[tuple[Reply, bool], None]:
        self._access.authorize(peer)
        if not 0 <= lines <= MAX_LOG_LINES:
            raise standard_error("InvalidParameter", parameter="lines")
        await self._access.model(name)
        async with contextlib.aclosing(self._runner.log(name, lines, follow)) as log_lines:
            async for line in log_lines:
                yield {"line": line}, True
        yield {}, False

    async def tail(self, peer: Peer, name: str) -> AsyncGenerator[tuple[Reply, bool], None]:
        self._access.authorize(peer)
        await self._access.model(name)
        async with contextlib.aclosing(viewing.tail(name, self._models, self._runner)) as lines:
            async for line in lines:
                yield {"line": line}, True
        yield {}, False

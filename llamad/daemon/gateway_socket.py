"""Keeps the gateway listening where llamad.toml says. A change to one address never disturbs another."""

import asyncio
import logging

from llamad.daemon.sources.host import HostSettings
from llamad.launch.launch import Launch
from llamad.llamacpp.endpoint import Endpoint
from llamad.runners.listeners import Listeners, is_free, written
from llamad.tasks import first_of

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5


class GatewaySocket:
    def __init__(self, host: HostSettings, listeners: Listeners) -> None:
        self._host, self._listeners = host, listeners
        self._listening: list[Endpoint] | None = None  # until that has been tried
        self._tried: list[Endpoint] | None = None
        self._applying = asyncio.Lock()
        self.problem: str | None = None

    def url(self) -> str | None:
        places = self._host.gateway.listen if self._listening is None else self._listening
        return places[0].url if places else None

    def url_of(self, launch: Launch) -> str:
        """Return the base URL under which clients reach a model."""
        own = launch.remote["url"] if launch.remote else launch.endpoint.url
        return own if launch.endpoint.port else self.url() or own

    async def follow(self) -> None:
        """Apply the setting, and wait until it changes or until an address that was taken is due another try."""
        wanted = self._host.gateway.listen
        await self.apply()
        while self._host.gateway.listen == wanted:
            if not await first_of(self._host.changed.next(), timeout=_RETRY_SECONDS if self.problem else None):
                return

    async def apply(self) -> None:
        """Return once the gateway listens on every wanted address that can be had."""
        async with self._applying:
            await self._apply()

    async def _apply(self) -> None:
        wanted, current = self._host.gateway.listen, await self._listeners.current()
        # An address on a port that we are giving up can be tried only afterwards. That is done once, not at each retry.
        given_up = {place.port for place in current if place not in wanted} if wanted != self._tried else set()
        usable = [place for place in wanted if place in current or place.port in given_up or is_free(place)]
        self._tried = wanted
        self._listening = await self._listeners.listen(usable) if usable or not wanted else []
        if wanted and not self._listening:
            # Its clients keep working. The rules for the network may have changed too, so only loopback stays.
            self._listening = await self._listeners.listen([place for place in current if place.is_loopback])
        missing = ", ".join(written(place) for place in wanted if place not in self._listening)
        fix = "stop the program that does, or change `listen` under [gateway]"
        is_masked = await self._listeners.is_turned_off() if missing else False
        problem = f"the gateway cannot listen on {missing}; {fix}" if missing and not is_masked else None
        if problem not in (None, self.problem):
            log.error("%s", problem)
        self.problem = problem

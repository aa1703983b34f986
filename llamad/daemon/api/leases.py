"""The methods of the socket that only the gateway's user can reach."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from llamad.control.leases import LEASES, Orders, Usage
from llamad.control.types import RequestRecord
from llamad.daemon.api.varlink import Peer, Service, standard_error
from llamad.daemon.capacity.leases import LeaseTable

_MAX_REPORT_BYTES = 4 << 20


class LeaseApi:
    def __init__(self, leases: LeaseTable) -> None:
        self._leases = leases
        self.service = Service(LEASES, [self.follow, self.report], _MAX_REPORT_BYTES)

    async def follow(self, peer: Peer, session: str, held: list[str]) -> AsyncGenerator[tuple[Orders, bool], None]:
        async with contextlib.aclosing(self._leases.follow(session, held)) as all_orders:
            async for orders in all_orders:
                yield orders, True

    async def report(
        self, peer: Peer, session: str, usage: dict[str, Usage], requests: list[RequestRecord]
    ) -> dict[str, Any]:
        if not self._leases.has_session(session):
            raise standard_error("InvalidParameter", parameter="session")
        self._leases.report(session, usage, requests)
        return {}

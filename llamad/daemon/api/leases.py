"""The methods of the socket that only the gateway's user can reach."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any, cast

from llamad.control.conversations import Chain, Occupant
from llamad.control.leases import LEASES, Orders, Usage
from llamad.control.types import RequestRecord
from llamad.daemon.api.varlink import Peer, Service, standard_error
from llamad.daemon.capacity.leases import LeaseTable
from llamad.daemon.conversations.arranger import Question
from llamad.daemon.conversations.keeper import Keeper
from llamad.tasks import spawn

_MAX_REPORT_BYTES = 16 << 20
_SIGN_OF_LIFE_SECONDS = 0.5


class LeaseApi:
    def __init__(self, leases: LeaseTable, keeper: Keeper) -> None:
        self._leases, self._keeper = leases, keeper
        self.service = Service(LEASES, [self.follow, self.report, self.arrange], _MAX_REPORT_BYTES)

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

    async def arrange(
        self,
        peer: Peer,
        model: str,
        invocation: str,
        occupants: list[Occupant],
        busy: list[int],
        on_their_way: int,
        takes_many: bool,
        request: dict[str, Any] = {},  # noqa: B006
    ) -> AsyncGenerator[tuple[dict[str, Any], bool], None]:
        yield {}, True  # this fails if the gateway has given up, so a call that has lain in the socket moves nothing
        question = Question(occupants, busy, on_their_way, cast(Chain, request) or None, takes_many)
        work = spawn(self._keeper.arrange(model, invocation, question))
        while not (await asyncio.wait([work], timeout=_SIGN_OF_LIFE_SECONDS))[0]:
            yield {}, True
        yield {"arrangement": work.result()}, False

"""A request for a model, from its wait for a lease to its line in the request log."""

import time
from collections.abc import Callable
from functools import partial
from urllib.parse import unquote

from llamad.control.leases import MOVED, Lease, Route
from llamad.control.types import RequestRecord
from llamad.gateway import chains, relay, remote, routing
from llamad.gateway.figures import Figures, figures_in
from llamad.gateway.leases import HeldLeases, Turn
from llamad.gateway.refusal import Refusal
from llamad.gateway.relay import NotThere, Reply
from llamad.gateway.slots import AllSlots, Claim, Slots
from llamad.gateway.wire import Bytes, Request
from llamad.llamacpp.endpoint import Endpoint, connect

CLIENT_LEFT = 499  # nginx's code
# Clients and proxies give up on a silent stream after 30 s or more.
KEEP_ALIVE_SECONDS = 10
_RETRY_SECONDS = 30
_MAX_SENDS = 3


class Exchange:
    def __init__(
        self, leases: HeldLeases, slots: AllSlots, request: Request, route: Route, reply: Reply, owner: str
    ) -> None:
        self._leases, self._slots, self._request, self._route, self._reply = leases, slots, request, route, reply
        self._owner = owner  # the digest of the request's key, if it has a valid one
        self._began = self._spoke_at = self._sent_at = time.monotonic()
        self._streams: bool | None = None
        self._restored_from: str | None = None

    def run(self, target: bytes, key: bytes | None) -> None:
        status = CLIENT_LEFT
        try:
            self._forward_anywhere(target, key)
            status = self._reply.status if self._reply.complete else 502
        except Refusal as refusal:
            status = refusal.status
            if not self._reply.early:
                raise
            self._reply.fail_stream(status, refusal.body())
        finally:
            self._leases.record(self._record(status))

    def _forward_anywhere(self, target: bytes, key: bytes | None) -> None:
        try:
            if not self._route["remote"]:
                return self._forward(target, key)
        except Refusal as refusal:
            self._route = self._leases.table()[1].get(self._route["name"], self._route)
            if refusal.code != MOVED or not self._route["remote"]:
                raise
        there = self._route["remote"]
        head, body = remote.outgoing(self._request, target, self._route, there)
        self._reply.has_own_key = True
        try:
            return relay.forward(partial(remote.connect, there), head, body, self._reply)
        except NotThere as reason:
            message = f"{self._route['model']} is served by {there['url']}, which is not available: {reason}"
            raise Refusal(502, message) from None

    def _forward(self, target: bytes, key: bytes | None) -> None:
        """Forward the request to a model on this machine, and retry if its server is not there.

        A server that has just crashed is back, or its lease is gone, within moments.
        """
        body = self._request.body = routing.rewritten(self._request, self._route)  # so that only one copy waits
        model, failing_for, sends = self._route["model"], 0.0, 0
        uses_a_slot = chains.uses_a_slot(self._request.method, unquote(target.partition(b"?")[0].decode()))
        while True:
            turn = self._leases.ask(model)
            try:
                lease = self._wait_for(turn)
                send = partial(self._send, Endpoint(*lease["endpoint"]), target, key)
                if (invocation := lease.get("keeps_for")) and uses_a_slot:
                    return self._send_in_slot(self._slots.of(model, invocation), send, body)
                return send(body)
            except NotThere as reason:
                sends += isinstance(reason, relay.Closed)
                if failing_for > _RETRY_SECONDS or sends >= _MAX_SENDS:
                    raise Refusal(502, f"{model} does not answer ({reason}); see `llamad status`") from None
            finally:
                self._leases.finish(turn)
            time.sleep(0.05)
            failing_for += 0.05
            self._while_waiting()

    def _send(self, endpoint: Endpoint, target: bytes, key: bytes | None, body: Bytes) -> None:
        head = relay.request_head(self._request, endpoint.prefix.encode() + target, len(body), key)
        relay.forward(partial(connect, endpoint), head, body, self._reply)

    def _send_in_slot(self, slots: Slots, send: Callable[[Bytes], None], body: Bytes) -> None:
        claim = Claim(*chains.prompt_in(body, self._owner), self._reply)
        try:
            slots.claim(claim, partial(self._while_waiting, "making a slot ready"))
        finally:
            self._sent_at = time.monotonic()
        self._restored_from, was_refused = claim.restored_from, False
        try:
            send(body if claim.slot is None else chains.in_slot(body, claim.slot))
            was_refused = self._reply.status >= 400
        except NotThere:
            was_refused = True
            raise
        finally:
            read, reused, generated, _ = self._figures()
            is_counted = self._reply.complete and not (was_refused or claim.takes_many)
            tokens = (read + (reused or 0), generated) if is_counted and read is not None and generated else None
            slots.release(claim, tokens, was_refused=was_refused)

    def _figures(self) -> Figures:
        return figures_in(self._reply.opening, b"".join(self._reply.tail))

    def _wait_for(self, turn: Turn) -> Lease:
        try:
            return self._leases.wait(turn, self._while_waiting)
        finally:
            self._sent_at = time.monotonic()

    def _while_waiting(self, why: str | None = None) -> None:
        self._reply.wire.check_client()
        if time.monotonic() - self._spoke_at > KEEP_ALIVE_SECONDS:
            self._spoke_at, model = time.monotonic(), self._route["model"]
            self._streams = routing.wants_stream(self._request) if self._streams is None else self._streams
            if self._streams:
                self._reply.keep_alive(f"{model} is {why or self._leases.why_waiting(model)}")

    def _record(self, status: int) -> RequestRecord:
        reply = self._reply
        read, reused, tokens, rate = self._figures()
        first = reply.first_byte_at
        if rate is None and tokens and first and len(reply.tail) > 2:
            rate = tokens / max(time.monotonic() - first, 1e-6)
        return RequestRecord(
            time=round(time.time(), 3),
            model=self._route["model"],
            asked=self._route["name"],
            status=status,
            wait_seconds=round(self._sent_at - self._began, 3),
            first_token_seconds=None if first is None else round(first - self._began, 3),
            prompt_tokens=read,
            cached_tokens=reused,
            cached_from=self._restored_from or ("slot" if reused and not self._route["remote"] else None),
            tokens=tokens,
            tokens_per_second=None if rate is None else round(rate, 1),
        )

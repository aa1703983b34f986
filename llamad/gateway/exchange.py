"""A request for a model, from its wait for a lease to its line in the request log."""

import re
import time
from functools import partial

from llamad.control.leases import MOVED, Lease, Route
from llamad.control.types import RequestRecord
from llamad.gateway import relay, remote, routing
from llamad.gateway.leases import HeldLeases, Turn
from llamad.gateway.refusal import Refusal
from llamad.gateway.relay import NotThere, Reply
from llamad.gateway.wire import Request
from llamad.llamacpp.endpoint import Endpoint, connect

CLIENT_LEFT = 499  # nginx's code
# Clients and proxies give up on a silent stream after 30 s or more.
KEEP_ALIVE_SECONDS = 10
_RETRY_SECONDS = 30
_MAX_SENDS = 3
# The names that llama.cpp's, OpenAI's and Anthropic's replies have for each figure.
_NAMES = {
    "prompt": (b"prompt_n", b"prompt_tokens", b"input_tokens"),
    "cached": (b"cache_n", b"cached_tokens", b"cache_read_input_tokens"),
    "tokens": (b"predicted_n", b"output_tokens"),
    "rate": (b"predicted_per_second",),
}
_FIGURES = re.compile(
    rb'"(%s)": ?(\d{1,12}(?:\.\d+)?)' % b"|".join(name for names in _NAMES.values() for name in names)
)


class Exchange:
    def __init__(self, leases: HeldLeases, request: Request, route: Route, reply: Reply) -> None:
        self._leases, self._request, self._route, self._reply = leases, request, route, reply
        self._began = self._spoke_at = self._sent_at = time.monotonic()
        self._streams: bool | None = None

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
        while True:
            turn = self._leases.ask(model)
            try:
                lease = self._wait_for(turn)
                endpoint = Endpoint(*lease["endpoint"])
                head = relay.request_head(self._request, endpoint.prefix.encode() + target, len(body), key)
                return relay.forward(partial(connect, endpoint), head, body, self._reply)
            except NotThere as reason:
                sends += isinstance(reason, relay.Closed)
                if failing_for > _RETRY_SECONDS or sends >= _MAX_SENDS:
                    raise Refusal(502, f"{model} does not answer ({reason}); see `llamad status`") from None
            finally:
                self._leases.finish(turn)
            time.sleep(0.05)
            failing_for += 0.05
            self._while_waiting()

    def _wait_for(self, turn: Turn) -> Lease:
        try:
            return self._leases.wait(turn, self._while_waiting)
        finally:
            self._sent_at = time.monotonic()

    def _while_waiting(self) -> None:
        self._reply.wire.check_client()
        if time.monotonic() - self._spoke_at > KEEP_ALIVE_SECONDS:
            self._spoke_at, model = time.monotonic(), self._route["model"]
            self._streams = routing.wants_stream(self._request) if self._streams is None else self._streams
            if self._streams:
                self._reply.keep_alive(f"{model} is {self._leases.why_waiting(model)}")

    def _record(self, status: int) -> RequestRecord:
        reply = self._reply
        # They are at the end of a reply, and some of Anthropic's at its start. In the model's text, quotes are escaped.
        found = dict(_FIGURES.findall(reply.opening[:700] + b"".join(reply.tail)[-1500:]))
        prompt, cached, tokens, rate = (
            next((float(found[name]) for name in names if name in found), None) for names in _NAMES.values()
        )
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
            prompt_tokens=None if prompt is None else int(prompt),
            cached_tokens=None if cached is None else int(cached),
            tokens=None if tokens is None else int(tokens),
            tokens_per_second=None if rate is None else round(rate, 1),
        )

"""Serves a connection's requests in turn. It answers the gateway's own routes, and sends the rest to a model."""

import json
import re
import threading
from urllib.parse import quote, unquote

from llamad.control.client import CallError, Client, Unreachable
from llamad.control.leases import Route
from llamad.gateway import guard, paths, routing
from llamad.gateway.exchange import Exchange
from llamad.gateway.leases import HeldLeases
from llamad.gateway.refusal import ClientLeft, Refusal
from llamad.gateway.relay import Reply
from llamad.gateway.slots import AllSlots
from llamad.gateway.wire import Request, Wire

_UPSTREAM = re.compile(rb"/upstream/([^/?]+)(/[^?]*)?(\?.*)?")
_CLOSE = b"Connection: close\r\n"
_LOADED = ("idle", "busy", "remote")


class Gateway:
    def __init__(self, leases: HeldLeases, slots: AllSlots, control_socket: str) -> None:
        self._leases, self._slots, self._control_socket = leases, slots, control_socket
        self.retiring = threading.Event()  # each connection gets one more request
        self.stopping = threading.Event()  # as with `retiring`, and an idle connection is closed too

    def serve(self, wire: Wire) -> None:
        try:
            while self._one(wire):
                pass
        except ClientLeft:
            wire.unread = False
        finally:
            wire.close()

    def _one(self, wire: Wire) -> bool:
        """Serve one request, and return whether another may follow on this connection."""
        request, reply = None, Reply(wire, b"")
        try:
            request = wire.read_head(self.stopping)
            request.keep_alive &= not self.retiring.is_set()
            self._answer(request, reply)
            return request.keep_alive and reply.complete
        except Refusal as refusal:
            goes_on = bool(request and request.keep_alive and not wire.unread)
            headers = (refusal.headers + reply.headers).replace(_CLOSE, b"")
            if not goes_on:
                headers += _CLOSE
            is_head = bool(request and request.method == b"HEAD")
            wire.reply(refusal.status, refusal.body(), headers, head=is_head)
            return goes_on

    def _answer(self, request: Request, reply: Reply) -> None:
        wire, (table, routes, model_keys) = reply.wire, self._leases.table()
        passed = guard.admit(request, wire.address, table, model_keys)
        reply.headers = passed.cors if request.keep_alive else passed.cors + _CLOSE
        wire.read_body(request)
        path, target = request.path, request.target
        if request.method == b"OPTIONS":
            asked = request.headers.get(b"access-control-request-headers", b"*")
            allowed = b"Access-Control-Allow-Methods: GET, POST, DELETE\r\nAccess-Control-Allow-Headers: %s\r\n" % asked
            return self._say(request, reply, b"", headers=allowed)
        name = None
        if upstream := _UPSTREAM.fullmatch(target):
            name, target = unquote(upstream[1].decode()), (upstream[2] or b"") + (upstream[3] or b"")
            if not upstream[2]:  # its pages refer to each other by relative paths
                return self._say(request, reply, b"", 308, b"Location: /upstream/%s/\r\n" % upstream[1])
        elif request.method in (b"GET", b"HEAD") and not request.query("model"):
            if path.rstrip("/").endswith("/metrics"):  # a model's key is enough to list the models, but not for this
                guard.admit_to(request, passed, wire.address, table, "", [])
            if self._own_route(request, reply, routes):
                return None
        target, reply.filter = paths.check(request.method, target, allow_changes=table["allow_changes"])
        if reply.filter:  # a compressed reply could not be filtered
            request.fields = [field for field in request.fields if field[0].lower() != b"accept-encoding"]
        route = routing.find(name or routing.model_named(request), routes)
        guard.admit_to(request, passed, wire.address, table, route["model"], route["keys"])
        if request.query("autoload") == "false" and self._leases.state(route["model"]) not in _LOADED:
            raise Refusal(400, f"{route['model']} is not loaded", "model_not_loaded")
        exchange = Exchange(self._leases, self._slots, request, route, reply, passed.digest)
        return exchange.run(target, passed.key if route["keys"] else None)

    def _say(
        self,
        request: Request,
        reply: Reply,
        body: bytes,
        status: int = 200,
        headers: bytes = b"",
        kind: bytes = b"application/json",
    ) -> None:
        reply.wire.reply(status, body, headers + reply.headers, kind, head=request.method == b"HEAD")
        reply.complete = True

    def _own_route(self, request: Request, reply: Reply, routes: dict[str, Route]) -> bool:
        """Answer a request if it is for one of the gateway's own routes, and return whether it was.

        None loads a model.
        """
        path = request.path.removeprefix("/v1").rstrip("/")
        listed = [route for route in routes.values() if route["listed"]]
        if path == "/health":
            self._say(request, reply, b'{"status":"ok"}')
        elif path == "/models":
            self._say(
                request,
                reply,
                json.dumps({"object": "list", "data": [*map(self._entry, listed)], "has_more": False}).encode(),
            )
        elif path.startswith("/models/"):
            self._say(
                request, reply, json.dumps(self._entry(routing.find(path.removeprefix("/models/"), routes))).encode()
            )
        elif path == "/metrics":
            self._say(request, reply, self._metrics(), kind=b"text/plain; version=0.0.4; charset=utf-8")
        elif not path:
            pages = "".join(
                f"/upstream/{quote(route['name'])}/\n" for route in listed if route["name"] == route["model"]
            )
            self._say(
                request,
                reply,
                f"llamad. The base URL for OpenAI clients is /v1. Web UIs:\n{pages}".encode(),
                kind=b"text/plain",
            )
        elif path == "/favicon.ico":
            raise Refusal(404, "there is none")
        return reply.complete

    def _entry(self, route: Route) -> dict[str, object]:
        entry = {"id": route["name"], "object": "model", "created": 0, "owned_by": "llamad", "root": route["model"]}
        entry |= {"type": "model", "display_name": route["name"], "created_at": "1970-01-01T00:00:00Z"}  # Anthropic's
        return entry | {"state": self._leases.state(route["model"]) or "stopped", "context_length": route["context"]}

    def _metrics(self) -> bytes:
        from llamad.control.metrics import exposition

        try:
            with Client(self._control_socket, timeout=30) as client:
                return exposition(client.call("GetStatus"))
        except (Unreachable, CallError) as error:
            raise Refusal(503, str(error)) from None

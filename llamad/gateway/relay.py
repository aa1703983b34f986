"""One request to a model's server, and its reply to the client, byte for byte."""

import contextlib
import re
import socket
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import h11

from llamad.gateway.paths import Filter
from llamad.gateway.refusal import Refusal
from llamad.gateway.wire import MAX_HEAD_BYTES, Bytes, Request, Wire

# How soon a client's leaving is noticed while the server is silent.
_CHECK_SECONDS = 0.2
_MAX_FILTERED_BYTES = 16 << 20
_NOT_FORWARDED = frozenset(
    b"authorization x-api-key connection keep-alive proxy-connection proxy-authorization te trailer upgrade expect "
    b"transfer-encoding content-length "
    b"host origin sec-fetch-site "  # the gateway has judged these, and the server would by rules of its own
    b"x-conversation-id".split()  # with it, a generation would outlive its client, and its lease
)
_STATUS = re.compile(rb"HTTP/1\.[01] ([1-5]\d\d)")
_LENGTH = re.compile(rb"(?i)\r\ncontent-length: *(\d{1,18})")
_CHUNKED = re.compile(rb"(?i)\r\ntransfer-encoding: *chunked")
_OURS_TO_SAY = re.compile(rb"(?i)\r\n(?:connection|keep-alive|set-cookie|access-control-[\w-]+):[^\r]*")
_LAST_CHUNK = b"0\r\n\r\n"
_EVENT_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n"


class NotThere(Exception):
    """The server has just gone, or is loading. It has not worked on the request."""


class Closed(NotThere):
    """The request was sent, so it could be the cause."""


@dataclass(slots=True)
class Reply:
    """How far a reply has got."""

    wire: Wire
    headers: bytes  # that the gateway adds
    status: int = 0  # once the client has a head
    early: bool = False  # that head was the gateway's own, to keep a stream alive
    first_byte_at: float | None = None
    tail: deque[bytes] = field(default_factory=lambda: deque(maxlen=4))
    opening: bytes = b""
    is_whole_at_once: bool = False  # it is no stream
    complete: bool = False
    filter: Filter | None = None  # what its body must pass through
    has_own_key: bool = False  # the server gets the gateway's key, so a 401 is not the client's fault

    def is_ending(self) -> bool:
        """Return whether the server has finished its work, though the client may not have all of it yet."""
        return self.is_whole_at_once or b"".join(self.tail.copy()).endswith(_LAST_CHUNK)

    def keep_alive(self, comment: str) -> None:
        if not self.early:
            self.wire.send(_EVENT_HEAD + self.headers + b"\r\n")
            self.early, self.status = True, 200
        self.wire.send(_chunk(f": {comment}\n\n".encode()))

    def fail_stream(self, status: int, error: bytes) -> None:
        """End a stream that has begun with an error event, on which OpenAI's and Anthropic's clients both raise."""
        self.wire.send(_chunk(b"event: error\ndata: " + b" ".join(error.splitlines()) + b"\n\n") + _LAST_CHUNK)
        self.status, self.complete = status, True


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


def request_head(request: Request, target: bytes, length: int, key: bytes | None, host: bytes = b"localhost") -> bytes:
    """Each request gets its own connection, so the end of a stream needs no parsing, and closing frees the slot."""
    lines = [b"%s %s HTTP/1.1" % (request.method, target), b"Host: " + host, b"Connection: close"]
    lines += [b"%s: %s" % field for field in request.fields if field[0].lower() not in _NOT_FORWARDED]
    if length or request.method not in (b"GET", b"HEAD"):
        lines.append(b"Content-Length: %d" % length)
    if key:
        lines.append(b"Authorization: Bearer " + key)
    return b"\r\n".join([*lines, b"", b""])


def forward(connect: Callable[[], socket.socket], head: bytes, body: Bytes, reply: Reply) -> None:
    try:
        server = connect()
    except OSError as error:
        raise NotThere(error.strerror or str(error)) from None
    with server:
        server.settimeout(_CHECK_SECONDS)
        _send(server, [head + body] if len(body) < 1 << 16 else [head, body], reply.wire)
        start, rest = _read_head(server, reply.wire)
        status = int(match[1]) if (match := _STATUS.match(start)) else 502
        if status == 503 and b"Loading model" in (rest := rest or _receive(server, reply.wire)):
            raise NotThere("it is loading")
        if status == 401 and reply.has_own_key:
            raise NotThere("it refuses our key; see `api-key-file`")
        if reply.filter and status // 100 == 2 and not head.startswith(b"HEAD "):
            return _send_filtered(reply.filter(_whole_body(start + b"\r\n\r\n" + rest, server, reply.wire)), reply)
        is_chunked, length = bool(_CHUNKED.search(start)), _LENGTH.search(start)
        left = 0 if head.startswith(b"HEAD ") or status in (204, 304) else int(length[1]) if length else None
        if reply.early and not (status == 200 and is_chunked):
            return reply.fail_stream(status, rest or _receive(server, reply.wire))
        closes = b"Connection: close\r\n" if left is None and not is_chunked else b""
        ours = b"" if reply.early else _OURS_TO_SAY.sub(b"", start) + b"\r\n" + reply.headers + closes + b"\r\n"
        if not (rest or is_chunked or left == 0):  # the body follows at once, and one packet is cheaper than two
            rest = _receive(server, reply.wire)
        reply.status, reply.is_whole_at_once = status, left is not None
        reply.tail.append(rest)
        reply.wire.send(ours + rest)
        reply.opening = rest
        reply.first_byte_at = time.monotonic() if rest else None
        if left is None:
            _stream(server, reply)
            reply.complete = is_chunked and b"".join(reply.tail).endswith(_LAST_CHUNK)
        else:
            _counted(server, reply, left - len(rest))
    return None


def _whole_body(received: bytes, server: socket.socket, wire: Wire) -> bytes:
    parser, body = h11.Connection(h11.CLIENT), bytearray()
    parser.send(h11.Request(method="GET", target="/", headers=[("Host", "localhost")]))
    parser.receive_data(received)
    with contextlib.suppress(h11.RemoteProtocolError):
        while len(body) <= _MAX_FILTERED_BYTES:
            event = parser.next_event()
            if isinstance(event, h11.EndOfMessage):
                return bytes(body)
            if isinstance(event, h11.Data):
                body += event.data
            elif event is h11.NEED_DATA:
                parser.receive_data(_receive(server, wire))
    raise Refusal(502, f"the server's reply is cut short, or over the limit of {_MAX_FILTERED_BYTES >> 20} MiB")


def _send_filtered(body: bytes, reply: Reply) -> None:
    if reply.early:
        raise Refusal(400, "this path does not stream")
    reply.wire.reply(200, body, reply.headers)
    reply.status, reply.complete = 200, True


def _send(server: socket.socket, parts: list[Bytes], wire: Wire) -> None:
    for part in parts:
        left = memoryview(part)
        while left:
            try:
                left = left[server.send(left) :]
            except TimeoutError:  # all of its threads are busy
                wire.check_client()
            except OSError:  # it may have answered without reading everything
                return


def _receive(server: socket.socket, wire: Wire) -> bytes:
    while True:
        try:
            return server.recv(1 << 16)
        except TimeoutError:
            wire.check_client()
        except OSError:
            return b""


def _read_head(server: socket.socket, wire: Wire) -> tuple[bytes, bytes]:
    sent_at, data = time.monotonic(), b""
    while b"\r\n\r\n" not in data:
        if not (more := _receive(server, wire)) or len(data) > MAX_HEAD_BYTES:
            # A request that it had worked on for longer may be what ended it, and would only do so again.
            if not data and time.monotonic() - sent_at < 0.5:
                raise Closed("it closed the connection")
            raise Refusal(502, "the model's server ended in the middle of this request; see `llamad status`")
        data += more
    start, _, rest = data.partition(b"\r\n\r\n")
    return start, rest


def _counted(server: socket.socket, reply: Reply, left: int) -> None:
    while left > 0 and (data := _receive(server, reply.wire)):
        reply.wire.send(data)
        reply.tail.append(data)
        left -= len(data)
    reply.complete = left <= 0


def _stream(server: socket.socket, reply: Reply) -> None:
    while data := _receive(server, reply.wire):
        if not reply.opening:
            reply.first_byte_at, reply.opening = time.monotonic(), data
        reply.tail.append(data)
        reply.wire.send(data)

"""One client's connection: requests in, within limits, and bytes out."""

import contextlib
import select
import socket
import threading
import time
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import parse_qs, unquote

import h11

from llamad.gateway.refusal import ClientLeft, Refusal

MAX_HEAD_BYTES = 64 << 10
MAX_BODY_BYTES = 100 << 20  # llama-server's own limit
MAX_HELD_BYTES = 1 << 30  # of all bodies together
HEAD_SECONDS = 30
IDLE_SECONDS = 120
STALL_SECONDS = 60  # for a client that neither sends its body nor reads its reply
_MIN_BYTES_PER_SECOND = 10_000
Bytes = bytes | bytearray


@dataclass(slots=True)
class Request:
    method: bytes
    target: bytes
    fields: list[tuple[bytes, bytes]]
    headers: dict[bytes, bytes]  # by their names in lower case
    keep_alive: bool
    body: Bytes = b""

    @property
    def path(self) -> str:
        return unquote(self.target.partition(b"?")[0].decode())

    def query(self, name: str) -> str | None:
        query = self.target.partition(b"?")[2]
        return parse_qs(query.decode()).get(name, [None])[0] if query else None


class _Budget:
    """Bounds the memory of all bodies together, since a request holds its body while it waits for its model."""

    def __init__(self) -> None:
        self._lock, self._held = threading.Lock(), 0

    def change(self, size: int) -> None:
        with self._lock:
            if size > 0 and self._held + size > MAX_HELD_BYTES:
                raise Refusal(429, f"the waiting requests already hold the limit of {MAX_HELD_BYTES >> 20} MiB")
            self._held += size


_BUDGET = _Budget()


class Wire:
    def __init__(self, sock: socket.socket, address: str) -> None:
        self.sock, self.address = sock, address
        self.unread = False  # a body is still on its way, so no other request can follow
        self._rest, self._held = b"", 0
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.settimeout(1)
        # This ends a client that has stopped reading, and one that has vanished with data in flight.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_SECONDS * 1000)

    def has_client_left(self) -> bool:
        """Any thread may ask this. A poll object can be used by only one at a time, so each call has its own."""
        gone = select.poll()
        with contextlib.suppress(ValueError):  # the socket has been closed
            gone.register(self.sock, select.POLLRDHUP)
            return bool(gone.poll(0))
        return True

    def check_client(self) -> None:
        if self.has_client_left():
            raise ClientLeft

    def send(self, data: Bytes) -> None:
        left, deadline = memoryview(data), time.monotonic() + STALL_SECONDS
        while left:
            try:
                left, deadline = left[self.sock.send(left) :], time.monotonic() + STALL_SECONDS
            except OSError as error:
                if not isinstance(error, TimeoutError) or time.monotonic() > deadline:
                    raise ClientLeft from None

    def _receive(
        self, deadline: float, into: memoryview | None = None, give_up: threading.Event | None = None
    ) -> bytes | int:
        while time.monotonic() < deadline and not (give_up and give_up.is_set()):
            try:
                if got := self.sock.recv(1 << 16) if into is None else self.sock.recv_into(into):
                    return got
                raise ClientLeft
            except TimeoutError:
                continue
            except OSError:
                raise ClientLeft from None
        raise TimeoutError

    def _event(self, deadline: float) -> h11.Event:
        try:
            while (event := self._parser.next_event()) is h11.NEED_DATA:
                self._parser.receive_data(bytes(self._receive(deadline)))
        except h11.RemoteProtocolError as error:
            raise Refusal(error.error_status_hint, f"this is not valid HTTP/1.1: {str(error)[:100]}") from None
        except TimeoutError:
            raise Refusal(408, "the request arrived too slowly") from None
        assert isinstance(event, h11.Event)
        return event

    def read_head(self, stopping: threading.Event) -> Request:
        self.release_body()
        first, deadline = self._rest, time.monotonic() + IDLE_SECONDS
        try:
            while not (first := first.lstrip(b"\r\n")):  # some clients end a body with a line break
                first = bytes(self._receive(deadline, give_up=stopping))
        except TimeoutError:
            raise ClientLeft from None
        self.unread, self._rest = True, b""
        self._parser = h11.Connection(h11.SERVER, MAX_HEAD_BYTES)
        self._parser.receive_data(first)
        head = self._event(time.monotonic() + HEAD_SECONDS)
        assert isinstance(head, h11.Request)
        fields = head.headers.raw_items()
        headers = {name.lower(): value for name, value in fields}
        if len(head.target) + sum(len(name) + len(value) for name, value in fields) > MAX_HEAD_BYTES:
            raise Refusal(431, f"the headers are over the limit of {MAX_HEAD_BYTES >> 10} KiB")
        keep_alive = head.http_version == b"1.1" and b"close" not in headers.get(b"connection", b"").lower()
        return Request(head.method, head.target, fields, headers, keep_alive)

    def read_body(self, request: Request) -> None:
        is_chunked = b"transfer-encoding" in request.headers
        length = 0 if is_chunked else int(request.headers.get(b"content-length", 0))
        self._hold(length)
        if request.headers.get(b"expect", b"").lower() == b"100-continue":
            self.send(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.body = self._chunks() if is_chunked else self._counted(length)
        self.unread = False

    def _hold(self, size: int) -> None:
        if self._held + size > MAX_BODY_BYTES:
            raise Refusal(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
        if size:
            _BUDGET.change(size)
            self._held += size

    def release_body(self) -> None:
        if self._held:
            _BUDGET.change(-self._held)
            self._held = 0

    def _deadline(self, began: float, received: int) -> float:
        return min(time.monotonic(), began + received / _MIN_BYTES_PER_SECOND) + STALL_SECONDS

    def _counted(self, length: int) -> Bytes:
        """Read the body straight into its place. Through the parser, a large one would be copied three more times."""
        early = self._parser.trailing_data[0]
        if len(early) >= length:
            self._rest = early[length:]
            return early[:length]
        body, filled, began = bytearray(length), len(early), time.monotonic()
        body[:filled] = early
        try:
            while filled < length:
                filled += int(self._receive(self._deadline(began, filled), memoryview(body)[filled:]))
        except TimeoutError:
            raise Refusal(408, "the request arrived too slowly") from None
        return body

    def _chunks(self) -> Bytes:
        body, began = bytearray(), time.monotonic()
        while isinstance(event := self._event(self._deadline(began, len(body))), h11.Data):
            self._hold(len(event.data))
            body += event.data
        self._rest = self._parser.trailing_data[0]
        return body

    def reply(
        self, status: int, body: bytes, headers: bytes, kind: bytes = b"application/json", *, head: bool = False
    ) -> None:
        start = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Length: {len(body)}\r\n".encode()
        self.send(start + b"Content-Type: " + kind + b"\r\n" + headers + b"\r\n" + (b"" if head else body))

    def close(self) -> None:
        """Closing with unread data would reset the connection, and the client might never see why it was refused."""
        self.release_body()
        with contextlib.suppress(OSError, ClientLeft), self.sock:
            self.sock.shutdown(socket.SHUT_WR)
            deadline = time.monotonic() + 2
            while self.unread:
                self._receive(deadline)

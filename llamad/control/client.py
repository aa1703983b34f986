"""A blocking Varlink client. Hooks and `llamad status` start through it, so it imports little."""

from __future__ import annotations

import contextlib
import json
import os
import socket

from llamad.control import address

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

INTERFACE = "io.llamad"
HOOKS = "io.llamad.hooks"


class Unreachable(Exception):
    """No daemon answers, or it went away in the middle of a call."""


class CallError(Exception):
    def __init__(self, name: str, parameters: dict[str, Any]) -> None:
        super().__init__(f"{name} {parameters}")
        self.name = name
        self.parameters = parameters


def connect(path: str | None = None) -> socket.socket:
    for candidate in [path] if path else address.candidates():
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.connect(candidate)
            return sock
        except OSError:
            sock.close()
    installed = os.path.isdir(address.SYSTEM_RUNTIME)
    how = "`sudo systemctl start llamad`" if installed else "`llamad run --config-dir DIR`"
    raise Unreachable(f"llamad is not running; start it with {how}")


class Client:
    def __init__(
        self, to: str | socket.socket | None = None, interface: str = INTERFACE, timeout: float | None = None
    ) -> None:
        self._interface = interface
        self._socket = to if isinstance(to, socket.socket) else connect(to)
        self._socket.settimeout(timeout)

    def hang_up(self) -> None:
        """Close the connection from another thread, to end a stream."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def call(self, method: str, **parameters: Any) -> Any:
        return next(self._replies({"method": f"{self._interface}.{method}", "parameters": parameters}))

    def tell(self, method: str, **parameters: Any) -> None:
        """Make a call that gets no reply. Raises OSError."""
        call = {"method": f"{self._interface}.{method}", "parameters": parameters, "oneway": True}
        self._socket.sendall(json.dumps(call).encode() + b"\0")

    def stream(self, method: str, **parameters: Any) -> Iterator[Any]:
        return self._replies({"method": f"{self._interface}.{method}", "parameters": parameters, "more": True})

    def _replies(self, call: dict[str, Any]) -> Iterator[Any]:
        rest = b""
        try:
            self._socket.sendall(json.dumps(call).encode() + b"\0")
            while chunk := self._socket.recv(1 << 18):
                *messages, rest = (rest + chunk).split(b"\0")
                for reply in map(json.loads, messages):
                    if "error" in reply:
                        raise CallError(reply["error"], reply.get("parameters", {}))
                    yield reply.get("parameters", {})
                    if not reply.get("continues"):
                        return
        except TimeoutError:
            raise Unreachable("llamad does not answer; see `systemctl status llamad`") from None
        except ValueError:  # a remote shell that prints a greeting
            raise Unreachable("something that is not llamad has answered") from None
        except OSError:
            pass
        raise Unreachable("llamad went away before it had answered; try again")

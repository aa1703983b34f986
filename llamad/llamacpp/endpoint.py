"""Where a llama-server listens, and a connection to it."""

import socket
import ssl
from typing import NamedTuple


class Endpoint(NamedTuple):
    host: str  # an address, or the path of a Unix socket
    port: int | None
    prefix: str = ""
    tls: bool = False
    sleeps: bool = False  # --sleep-idle-seconds is on, and /slots would wake it
    is_worker: bool = False  # it speaks llama.cpp's RPC, not HTTP

    @property
    def address(self) -> str:
        """Return the address at which this machine reaches the server."""
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)

    @property
    def is_loopback(self) -> bool:
        return self.host.startswith("127.") or self.host == "::1"

    @property
    def url(self) -> str:
        """Return the base URL for OpenAI clients."""
        if self.port is None:
            return f"unix:{self.host}"
        if self.is_worker:
            return f"rpc://{self.host}:{self.port}"
        host = f"[{self.address}]" if ":" in self.address else self.address
        return f"{'https' if self.tls else 'http'}://{host}:{self.port}{self.prefix}/v1"


def connect(endpoint: Endpoint, timeout: float | None = None) -> socket.socket:
    family = socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET
    sock = socket.socket(socket.AF_UNIX if endpoint.port is None else family)
    try:
        if timeout:
            sock.settimeout(timeout)
        sock.connect(endpoint.host if endpoint.port is None else (endpoint.address, endpoint.port))
        if not endpoint.tls:
            return sock
        # The certificate names the machine, not the local address that we call.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context.wrap_socket(sock)
    except OSError:
        sock.close()
        raise

"""A request for a model on another machine: what of it may leave this one, and the connection there."""

import functools
import hashlib
import re
import secrets
import socket
import ssl
from dataclasses import replace
from urllib.parse import quote, urlsplit

from llamad.control.leases import Remote, Route
from llamad.gateway import relay, routing
from llamad.gateway.refusal import Refusal
from llamad.gateway.wire import Bytes, Request

_CONNECT_SECONDS = 5
# Any other header could hold the client's key or its cookies.
_PASSED = frozenset(b"content-type accept user-agent anthropic-version anthropic-beta openai-beta via".split())
_SALT = secrets.token_bytes(16)


def outgoing(request: Request, target: bytes, route: Route, remote: Remote) -> tuple[bytes, Bytes]:
    """Return the head and the body of the request that goes to the other machine."""
    mark = b"llamad-" + hashlib.sha256(_SALT + route["model"].encode()).hexdigest()[:16].encode()
    if any(name.lower() == b"via" and mark in value for name, value in request.fields):
        raise Refusal(508, f"the `url` of {route['model']} leads back to it; correct one of the files in that loop")
    url = urlsplit(remote["url"])
    fields = [field for field in request.fields if field[0].lower() in _PASSED]
    fields.append((b"Via", b"1.1 " + mark))
    base = url.path.encode() or b"/v1"
    target = base + target[3:] if target.startswith(b"/v1/") else base.removesuffix(b"/v1") + target
    target = re.sub(rb"(?<=[?&]model=)[^&]*", quote(remote["name"], safe="").encode(), target)
    body, key = routing.renamed(request, route, remote["name"]), (remote["key"] or "").encode()
    return relay.request_head(replace(request, fields=fields), target, len(body), key, url.netloc.encode()), body


def connect(remote: Remote) -> socket.socket:
    url = urlsplit(remote["url"])
    is_tls = url.scheme == "https"
    sock = socket.create_connection((url.hostname or "", url.port or (443 if is_tls else 80)), _CONNECT_SECONDS)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A machine that is switched off in mid-request says nothing, and a long prompt is silent too.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 10), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 4)):
        sock.setsockopt(socket.IPPROTO_TCP, option, value)
    if is_tls:
        return _tls().wrap_socket(sock, server_hostname=url.hostname)
    return sock


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()

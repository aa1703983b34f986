"""The limits of the gateway and of the control socket, under a cap on memory."""

import contextlib
import re
import resource
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil

from llamad.daemon.api.varlink import MAX_MESSAGE_BYTES
from llamad.gateway.leases import MAX_WAITING
from llamad.gateway.main import MAX_CONNECTIONS
from llamad.gateway.routing import MAX_PARTS, MAX_VALUES
from llamad.gateway.wire import MAX_BODY_BYTES, MAX_HELD_BYTES
from tests.support.waiting import wait_for

MIB = 1 << 20


def gateway_of(lab):
    assert lab.call("/health")[0] == 200
    return next(child for child in psutil.Process(lab.daemon.pid).children() if "gateway" in str(child.cmdline()))


def allow_only(process, more_bytes):
    process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + more_bytes,) * 2)


def connect(lab, stack, data=b""):
    sock = stack.enter_context(socket.create_connection(("127.0.0.1", lab.port), 30))
    sock.sendall(data)
    return sock


def status_on(sock):
    return int(re.match(rb"HTTP/1.1 (\d+)", sock.recv(100))[1])


def test_large_bodies_are_bounded_and_forgotten(lab):
    lab.write("broken", "", lab.root / "gone.gguf")
    lab.model("a", "", "[variants.b]\nadd_special = true\n")
    lab.serve()
    gateway = gateway_of(lab)
    idle = gateway.memory_info().rss
    allow_only(gateway, 400 * MIB)
    largest = b'{"model": "broken", "image": "%s"}' % (b"a" * (MAX_BODY_BYTES - 100))
    assert {lab.call("/tokenize", largest)[0] for _ in range(8)} == {503}
    wait_for(lambda: gateway.memory_info().rss < idle + 20 * MIB, 5)

    def lists(count):
        return b'{"model": "b", "content": "", "unused": [%s0]}' % (b"[]," * count)

    status, text = lab.call("/tokenize", lists(MAX_BODY_BYTES // 4))
    assert status == 413 and "commas and brackets" in text
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lab.call, ["/tokenize"] * 4, [lists(MAX_VALUES // 2 - 9)] * 4)
        assert {status for status, _ in answers} == {200}
    form = b'--b\r\nContent-Disposition: form-data; name="x"\r\n\r\n\r\n' * (MAX_PARTS + 2)
    assert lab.call("/tokenize", form, headers={"Content-Type": "multipart/form-data; boundary=b"})[0] == 413


def test_a_crowd_is_refused_and_the_gateway_goes_on(lab):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4 * MAX_CONNECTIONS), hard))
    (slow := lab.root / "slow").write_text(
        '#!/bin/sh\ncase "$*" in *--model*) exec sleep 60;; esac\nexec llama-server "$@"\n'
    )
    slow.chmod(0o755)
    lab.model("a", f'binary = "{slow}"\n')
    lab.serve()
    gateway = gateway_of(lab)
    post = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n"

    def has_settled():
        return gateway.num_threads() <= 3

    with contextlib.ExitStack() as stack:
        fitting = MAX_HELD_BYTES // MAX_BODY_BYTES
        found = [status_on(connect(lab, stack, post % MAX_BODY_BYTES)) for _ in range(fitting + 1)]
        assert found == [100] * fitting + [429]
    wait_for(has_settled)
    with contextlib.ExitStack() as stack:
        for _ in range(MAX_WAITING):
            connect(lab, stack, post % 2 + b"{}")
        wait_for(lambda: lab.status("a")["waiting"] == MAX_WAITING)
        assert lab.complete("a")[0] == 429
    wait_for(has_settled)
    with contextlib.ExitStack() as stack:
        for _ in range(MAX_CONNECTIONS):
            connect(lab, stack, b"GET / HTTP/1.1\r\nX: " + b"x" * 60_000)
        assert status_on(connect(lab, stack)) == 429 and gateway.memory_info().rss < 300 * MIB
    wait_for(has_settled)
    assert lab.call("/health")[0] == 200 and lab.status("a")["waiting"] == 0


def test_the_control_socket_drops_a_call_that_is_too_large_or_too_deep(lab):
    lab.serve()
    allow_only(psutil.Process(lab.daemon.pid), 100 * MIB)
    for call in (b"x" * (200 * MIB), b"[" * (MAX_MESSAGE_BYTES - 1) + b"\0"):
        with socket.socket(socket.AF_UNIX) as sock:
            sock.settimeout(10)
            sock.connect(str(lab.socket))
            with contextlib.suppress(BrokenPipeError):
                sock.sendall(call)
            with contextlib.suppress(ConnectionResetError):
                assert sock.recv(1) == b""
    assert lab.status()["models"] == []

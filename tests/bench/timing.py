"""Shared by the parts of the benchmark, which run on a test host and print Markdown rows."""

import socket
import statistics
import subprocess
import time
from pathlib import Path

MODEL = "/srv/models/smollm2-135m-instruct-q8_0.gguf"
ROUNDS = 21
CONFIG = Path("/etc/llamad")


def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def timed(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return (time.perf_counter() - began) * 1000


def median(action, *arguments, rounds=ROUNDS):
    return statistics.median(timed(action, *arguments) for _ in range(rounds))


def until(check):
    deadline = time.monotonic() + 60
    while not check():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def healthy(port):
    with socket.socket() as sock:
        if sock.connect_ex(("127.0.0.1", port)):
            return False
        sock.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
        return b" 200 " in sock.recv(4096)


def row(what, *figures):
    print(f"| {what} | {' | '.join(figures)} |", flush=True)

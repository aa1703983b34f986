"""Runs llamad on a real model with no root or systemd, sends it traffic and opens the dashboard."""

import contextlib
import http.client
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import tomli_w

from demo import downloads
from llamad.control.client import Client, Unreachable

_LLAMAD = [sys.executable, "-m", "llamad"]
_TOP = [sys.executable, "-m", "llamad_top"]
_TOPICS = ["a lighthouse keeper", "a robot that bakes", "a fox in the city", "a ship lost in fog"]


def _free_port() -> int:
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return int(sock.getsockname()[1])


def _ask(port: int, question: str, limit: int) -> str:
    body = {
        "model": "smol",
        "messages": [{"role": "user", "content": question}],
        "max_tokens": limit,
        "temperature": 0.3,
    }
    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as response:
        return str(json.load(response)["choices"][0]["message"]["content"])


def _keep_asking(port: int, pause: float) -> None:
    with contextlib.suppress(OSError, http.client.HTTPException):  # the demo is over
        for topic in itertools.cycle(_TOPICS):
            _ask(port, f"Write a long story about {topic}.", 400)
            time.sleep(pause)


@contextlib.contextmanager
def _daemon(folder: Path) -> Iterator[None]:
    # Folders of its own, so that it is not mistaken for a llamad that is already there.
    os.environ.update(XDG_STATE_HOME=str(folder), XDG_RUNTIME_DIR=str(folder))
    log = folder / "daemon.log"
    with log.open("w") as output:
        daemon = subprocess.Popen([*_LLAMAD, "run", "--config-dir", folder / "etc"], stdout=output, stderr=output)
    try:
        while not (folder / "llamad/llamad.sock").exists():
            if daemon.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.05)
        yield
    finally:
        daemon.terminate()
        daemon.wait()


def _wait_for_tokens() -> None:
    deadline = time.monotonic() + 30
    with contextlib.suppress(Unreachable), Client() as client:
        for status in client.stream("Watch"):
            if status["models"][0]["tokens_per_second"] or time.monotonic() > deadline:
                return


def main() -> int:
    binary = shutil.which("llama-server") or downloads.conda_server(9222)
    model, port = downloads.small_model(), _free_port()
    threads = min(max(len(os.sched_getaffinity(0)) // 2, 1), 4)
    server = {"ctx-size": 4096, "parallel": 2, "threads": threads}
    settings = {"model": str(model), "binary": str(binary), "drain-timeout": 0, "server": server}
    # TMPDIR may be too long for the path of a socket.
    with tempfile.TemporaryDirectory(prefix="llamad-demo-", dir="/tmp") as name:
        file = Path(name, "etc/smol.toml")
        file.parent.mkdir()
        file.write_text(tomli_w.dumps(settings))
        file.with_name("llamad.toml").write_text(tomli_w.dumps({"gateway": {"listen": port}}))
        print(f"\n# {file}\n{file.read_text()}", flush=True)
        with _daemon(Path(name)):
            print(f"The first request to http://127.0.0.1:{port}/v1 starts it.", flush=True)
            question = "What is the capital of France?"
            print(f"\n> {question}\n{_ask(port, question, 40)}\n", flush=True)
            for pause in (0.0, 4.0):
                threading.Thread(target=_keep_asking, args=(port, pause), daemon=True).start()
            _wait_for_tokens()
            return subprocess.run(_TOP, check=False).returncode


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)

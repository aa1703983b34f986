"""Real builds, run as plain processes. These tests need no root."""

import http.client
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import pytest

from demo import downloads
from tests.support import models
from tests.support.hosts import SMALL
from tests.support.waiting import free_port, wait_for


class Sandpit:
    """A config folder, and a `llamad` that keeps its state beside it."""

    def __init__(self, root):
        self.root, self.folder = root, root / "etc"
        self.folder.mkdir()
        self.command = [sys.executable, "-m", "llamad"]
        path = f"{downloads.conda_server(9222).parent}:{os.environ['PATH']}"
        self.env = os.environ | {"XDG_STATE_HOME": str(root), "XDG_RUNTIME_DIR": str(root), "PATH": path}
        self.tiny = models.header_only(root / "tiny.gguf")
        self.daemon, self.port = None, free_port()

    def write(self, name, text, model=None):
        head = "" if model == "" else f'model = "{model or self.tiny}"\n'
        (self.folder / f"{name}.toml").write_bytes((head + text).encode())

    def llamad(self, *words):
        done = subprocess.run([*self.command, *words], env=self.env, capture_output=True, text=True, timeout=120)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def check(self):
        return self.llamad("check", "--config-dir", self.folder)

    @property
    def socket(self):
        return self.root / "llamad/llamad.sock"

    @property
    def state(self):
        """Where `llamad run` keeps what it generates for the config folder."""
        return self.root / "llamad/folders" / f"{zlib.crc32(bytes(self.folder)):08x}"

    def quit(self):
        self.daemon.terminate()
        self.daemon.wait(60)

    def host(self, text=""):
        """llamad.toml, with the gateway on a port of its own. The text goes on under [gateway]."""
        (self.folder / "llamad.toml").write_text(f"[gateway]\nlisten = {self.port}\n{text}")

    def serve(self, *names):
        if not (self.folder / "llamad.toml").exists():
            self.host()
        with (self.root / "daemon.log").open("a") as log:
            command = [*self.command, "run", "--config-dir", self.folder, *names]
            self.daemon = subprocess.Popen(command, env=self.env, cwd=self.root, stderr=log)
        wait_for(lambda: self.llamad("status").stdout)


@pytest.fixture
def pit():
    pit = Sandpit(Path(tempfile.mkdtemp(prefix="llamad-")))  # short, for the sake of socket paths
    pit.env["PYTHONPATH"] = os.pathsep.join(str(Path(__file__).parents[2] / part) for part in ("", "tui"))
    yield pit
    if pit.daemon:
        pit.daemon.kill()
        pit.daemon.wait()
        assert "Traceback" not in (pit.root / "daemon.log").read_text()
    shutil.rmtree(pit.root)


@pytest.fixture
def lab(pit):
    """With ways to call its gateway."""

    def model(name, top="", server=""):
        pit.write(name, top + SMALL + server, downloads.small_model())

    def call(path, body=None, method=None, headers=None, connection=None):
        connection = connection or http.client.HTTPConnection("127.0.0.1", pit.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        reply = connection.getresponse()
        return reply.status, reply.read().decode(errors="replace")

    def complete(name, tokens=2, **options):
        body = {"model": name, "prompt": "Once", "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        return call("/v1/completions", body, **options)

    def status(name=None):
        found = json.loads(pit.llamad("status", "--json").stdout)
        return next(model for model in found["models"] if model["name"] == name) if name else found

    pit.model, pit.call, pit.complete, pit.status = model, call, complete, status
    return pit

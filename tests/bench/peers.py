"""llamad and the others, each serving the same file as the models a and b, one at a time, on one thread."""

import json
import os
import socket
import subprocess
import tempfile
import time
from http.client import HTTPResponse
from pathlib import Path

from timing import CONFIG, MODEL, healthy, run, until

CONTEXT = 8192
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
# In a session of its own, like every service. The kernel schedules by session, and a switch within one costs less.
SERVICE = QUIET | {"start_new_session": True}


class Peer:
    port, sock = 0, None

    def post(self, path, body, *, is_refused=False):
        """On one connection for as long as the other end keeps it."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        message = f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data
        for is_fresh in (not self.sock, True):
            if is_fresh:
                self.sock = socket.create_connection(("127.0.0.1", self.port))
                self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                self.sock.sendall(message)
                reply = HTTPResponse(self.sock)
                reply.begin()
                break
            except ConnectionError:
                assert not is_fresh
        assert (reply.status != 200) == is_refused, reply.read()
        self.sock = None if reply.will_close else self.sock
        return reply

    def chat(self, model, messages, tokens, **more):
        body = {"model": model, "messages": messages, "max_tokens": tokens, "temperature": 0}
        return self.post("/v1/chat/completions", body | more)

    def chat_as(self, who, *arguments, **more):
        """Only the floor is told whose conversation it is."""
        return self.chat(*arguments, **more)

    def resident(self):
        return int(Path(f"/proc/{self.pids()[0]}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


class Bare(Peer):
    """The floor: it ends one server and starts the next by itself."""

    model = process = None

    def __init__(self, *options, port=8999):
        self.port = port
        self.options = ["-m", MODEL, "-c", str(CONTEXT), "-t", "1", "--port", str(self.port), *options]

    def unload(self):
        if self.process:
            self.sock = self.sock and self.sock.close()
            self.process.terminate()
            self.process.wait()
        self.process = self.model = None

    def load(self, model):
        if model != self.model:
            self.unload()
            self.model, self.process = model, subprocess.Popen(["llama-server", *self.options], **SERVICE)
            until(lambda: healthy(self.port) or time.sleep(0.002))

    def chat(self, model, *arguments, **more):
        self.load(model)
        return super().chat(model, *arguments, **more)

    close = unload


class Floor(Bare):
    """Also saves its slot before another conversation takes it, and restores that one."""

    def __init__(self):
        self.folder, self.who = Path(tempfile.mkdtemp(dir="/dev/shm")), None
        super().__init__("--slot-save-path", self.folder, "--cache-ram", "0")

    def chat_as(self, who, model, *arguments, **more):
        if who != self.who:
            if self.model:
                self.post("/slots/0?action=save", {"filename": str(self.who)}).read()
            self.load(model)
            if (self.folder / str(who)).exists():
                self.post("/slots/0?action=restore", {"filename": str(who)}).read()
        self.who = who
        return self.chat(model, *arguments, id_slot=0, **more)


class Llamad(Peer):
    port = 9930

    def __init__(self):
        self.configure()

    def configure(self, loaded=1, not_keeping=""):
        for name in "ab":
            settings = "keep-context = false\n" if name in not_keeping else ""
            text = f'model = "{MODEL}"\n{settings}[server]\nctx-size = {CONTEXT}\nthreads = 1\n'
            (CONFIG / f"{name}.toml").write_text(text)
        (CONFIG / "llamad.toml").write_text(f"[limits]\nmax-loaded = {loaded}\n")
        if not_keeping:
            self.unload()
        run("systemctl", "reload", "llamad")

    def pids(self):
        """The gateway, then the daemon."""
        return [
            int(run("systemctl", "show", "--value", "-p", "MainPID", unit)) for unit in ("llamad-gateway", "llamad")
        ]

    def unload(self):
        run("systemctl", "stop", "llamad@a", "llamad@b")

    close = unload


class Router(Peer):
    port = 8998

    def __init__(self):
        sections = "".join(f"[{name}]\nmodel = {MODEL}\nctx-size = {CONTEXT}\nthreads = 1\n" for name in "ab")
        Path("/tmp/preset.ini").write_text(sections)
        command = ["llama-server", "--models-preset", "/tmp/preset.ini", "--models-max", "1", "--port", str(self.port)]
        self.process = subprocess.Popen(command, **SERVICE)
        until(lambda: healthy(self.port))

    def pids(self):
        return [self.process.pid]

    def unload(self):
        for name in "ab":
            subprocess.run(["curl", f"127.0.0.1:{self.port}/models/unload", "-d", json.dumps({"model": name})], **QUIET)
        until(lambda: subprocess.run(["pgrep", "-P", str(self.process.pid)], **QUIET).returncode)

    def close(self):
        self.sock = self.sock and self.sock.close()
        self.process.terminate()
        self.process.wait()


class Ollama(Router):
    port = 11434

    def __init__(self):
        self.env = os.environ | {"OLLAMA_MAX_LOADED_MODELS": "1", "OLLAMA_NO_CLOUD": "1", "OLLAMA_KEEP_ALIVE": "1h"}
        self.process = subprocess.Popen(["/opt/ollama/bin/ollama", "serve"], env=self.env, **SERVICE)
        until(lambda: not subprocess.run(["curl", "-f", f"127.0.0.1:{self.port}"], **QUIET).returncode)
        for name in "ab":
            # It keeps one runner for each distinct file.
            Path(f"/tmp/{name}.gguf").write_bytes(
                Path(MODEL).read_bytes().replace(b"<repo_name>", f"<repo_nam{name}>".encode(), 1)
            )
            Path("/tmp/Modelfile").write_text(
                f"FROM /tmp/{name}.gguf\nPARAMETER num_ctx {CONTEXT}\nPARAMETER num_thread 1\n"
            )
            run("/opt/ollama/bin/ollama", "create", name, "-f", "/tmp/Modelfile")

    def unload(self):
        for name in "ab":
            self.post("/api/generate", {"model": name, "keep_alive": 0}).read()
        until(lambda: subprocess.run(["pgrep", "-P", str(self.process.pid)], **QUIET).returncode)

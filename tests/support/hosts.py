"""Throw-away Debian hosts with real systemd, booted by systemd-nspawn with no network."""

import json
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import tempfile
import zlib
from pathlib import Path

import psutil

from demo import downloads
from tests.support.waiting import wait_for

CHECKOUT = Path(__file__).parents[2]
RELEASE = "de0dd50"  # 1.0.0, from which an upgrade must lose nothing
CONDA_BUILDS = (6441, 7880, 9222)
# On every host. b11669 is forky's own package, and the default binary there.
MODEL = "/srv/models/smollm2-135m-instruct-q8_0.gguf"
BINARIES = {f"b{build}": f"/opt/b{build}/bin/llama-server" for build in CONDA_BUILDS}
BINARIES["b11669"] = "/usr/bin/llama-server"
SMALL = "[server]\nctx-size = 512\nthreads = 1\n"
# b7880 ends a reply in spite of ignore_eos, so the model's special tokens are banned by number.
NO_END = [[token, False] for token in range(17)]
_PACKAGES = "systemd,systemd-sysv,dbus,python3,curl,tmux,procps,acl,passwd,mount"
_ON_FORKY = "llama.cpp-tools,llama.cpp-tools-extra,libggml0-backend-vulkan,mesa-vulkan-drivers"
_ON_FORKY += ",libggml0-backend-rpc,openssh-server,openssh-client"
_TOOLS = ("mmdebstrap", "systemd-nspawn", "dh", "apt-ftparchive", "gpg")
ENV = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root", "LANG": "C.UTF-8", "TERM": "dumb"}


def why_not_bootable():
    if os.geteuid():
        return "booting a test host needs root"
    if missing := [tool for tool in _TOOLS if not shutil.which(tool)]:
        return f"booting a test host needs {', '.join(missing)}"
    if subprocess.run(["unshare", "--mount", "--pid", "--net", "--fork", "true"], capture_output=True).returncode:
        return "this machine does not allow new namespaces"
    return None


def make_repository():
    made = subprocess.run(["make", "apt-repo"], cwd=CHECKOUT, capture_output=True, text=True)
    assert made.returncode == 0, made.stdout[-3000:] + made.stderr[-3000:]


@downloads.alone("roots")
def _root(suite):
    packages = f"{_PACKAGES},{_ON_FORKY}" if suite == "forky" else _PACKAGES
    root = downloads.CACHE / "roots" / f"{suite}-{zlib.crc32(packages.encode()):08x}"
    if not root.exists():
        draft = root.with_suffix(".part")
        shutil.rmtree(draft, ignore_errors=True)
        draft.parent.mkdir(parents=True, exist_ok=True)
        options = ["--quiet", "--variant=apt", f"--include={packages}", '--aptopt=Acquire::Check-Valid-Until "false"']
        subprocess.run(["mmdebstrap", *options, suite, draft], check=True)
        draft.rename(root)
    return root


class Host:
    def __init__(self, suite, binds=None):
        self.suite, self._binds = suite, binds or {}
        self.binary = BINARIES["b11669" if suite == "forky" else "b9222"]
        self._scratch = Path(tempfile.mkdtemp(prefix="llamad-host-", dir=_root(suite).parent))
        self._boot = None

    def __enter__(self):
        try:
            self.boot()
            self.sh("useradd -m alice && chmod 700 /home/alice && useradd -m bob && chmod 700 /home/bob")
            if self.suite != "forky":
                self.sh(f"ln -s {self.binary} /usr/local/bin/llama-server")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._end(signal.SIGKILL)
        shutil.rmtree(self._scratch)

    def boot(self):
        binds = {downloads.small_model().parent: "/srv/models", CHECKOUT / "dist": "/srv/dist"} | self._binds
        binds |= {downloads.conda_server(build).parents[1]: f"/opt/b{build}" for build in CONDA_BUILDS}
        command = [Path(__file__).with_name("boot"), _root(self.suite), self._scratch, f"llamad-{secrets.token_hex(4)}"]
        command += [f"--bind-ro={source}:{target}" for source, target in binds.items()]
        log = self._scratch / "boot.log"
        with log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self._boot = subprocess.Popen(["unshare", "--mount", "--propagation=private", *command], **streams)

        def booted():
            assert self._boot.poll() is None, log.read_text()
            return self._init() and self.run("systemctl is-system-running").stdout.strip() in ("running", "degraded")

        wait_for(booted, 90)

    def _init(self):
        try:
            children = psutil.Process(self._boot.pid).children(recursive=True)
            self.pid = next((child.pid for child in children if child.name() == "systemd"), None)
        except psutil.NoSuchProcess:
            return None
        return self.pid

    def _end(self, number):
        if self._boot and self._boot.poll() is None:
            if self._init():
                os.kill(self.pid, number)
            self._boot.wait(120)

    def power_off(self):
        self._end(signal.SIGRTMIN + 4)

    def reboot(self):
        self.power_off()
        self.boot()

    def install(self):
        """As docs/install.md says."""
        self.sh(
            """
            rm -f /etc/apt/sources.list
            cp /srv/dist/apt/llamad.asc /etc/apt/keyrings/
            echo 'deb [signed-by=/etc/apt/keyrings/llamad.asc] file:/srv/dist/apt ./' \\
                >/etc/apt/sources.list.d/llamad.list
            apt-get update && apt-get install -y llamad
            """
        )
        return self

    def command(self, script, user=None):
        shell = ["runuser", "-u", user, "--"] if user else []
        return ["nsenter", f"--target={self.pid}", "--all", *shell, "sh", "-ec", script]

    def run(self, script, user=None, stdin="", timeout=180):
        command = self.command(script, user)
        return subprocess.run(command, input=stdin, capture_output=True, text=True, env=ENV, timeout=timeout)

    def spawn(self, script):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(self.command(script), text=True, env=ENV, **streams)

    def sh(self, script, user=None, stdin="", timeout=180):
        done = self.run(script, user, stdin, timeout)
        if done.returncode:
            journal = self.run("journalctl --no-hostname -u 'llamad*' | grep -v pids.max | tail -n 30").stdout
            raise AssertionError(f"{script}\nexit {done.returncode}\n{done.stdout}{done.stderr}\n{journal}")
        return done.stdout

    def write(self, path, text):
        self.sh(f"cat >{shlex.quote(path)}", stdin=text)

    def configure(self, name, text, model=MODEL):
        self.write(f"/etc/llamad/{name}.toml", (f'model = "{model}"\n' if model else "") + text)

    def show(self, unit, name):
        return self.sh(f"systemctl show --value --property={name} {unit}").strip()

    def pid_of(self, model):
        return int(self.show(f"llamad@{model}", "MainPID"))

    def serve(self, name, port, extra=""):
        """A small model, running. Returns its process."""
        self.configure(name, f"port = {port}\n{extra}{SMALL}")
        self.sh(f"systemctl start llamad@{name}")
        return self.pid_of(name)

    def reloads(self):
        """Changes with each daemon-reload."""
        return self.sh(
            "systemctl show --value --property=GeneratorsStartTimestampMonotonic,UnitsLoadTimestampMonotonic"
        )

    def status(self, model=None):
        status = json.loads(self.run("llamad status --json").stdout)
        return next((item for item in status["models"] if item["name"] == model), None) if model else status

    def inside(self, model, script):
        """Run as the model's process would: its mounts, user and groups."""
        pid = self.pid_of(model)
        rows = dict(line.split(":", 1) for line in self.sh(f"cat /proc/{pid}/status").splitlines())
        who = f"--reuid {rows['Uid'].split()[0]} --regid {rows['Gid'].split()[0]}"
        who += f" --groups {','.join(rows['Groups'].split())}" if rows["Groups"].strip() else " --clear-groups"
        return self.run(f"nsenter -t {pid} -m setpriv {who} sh -c {shlex.quote(script)}")

    def http(self, port, route, body=None, options=""):
        data = "" if body is None else "-H 'Content-Type: application/json' -d @-"
        script = f"curl -sS --fail-with-body {data} {options} http://127.0.0.1:{port}{route}"
        return json.loads(self.sh(script, stdin=json.dumps(body)))

    def context_size(self, port):
        """None while nothing answers."""
        done = self.run(f"curl -sf http://127.0.0.1:{port}/props")
        return json.loads(done.stdout)["default_generation_settings"]["n_ctx"] if done.returncode == 0 else None

    def chat(self, port, options=""):
        body = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
        reply = self.http(port, "/v1/chat/completions", body | {"max_tokens": 20, "temperature": 0}, options)
        return reply["choices"][0]["message"]["content"]

    def stream(self, port, tokens, model=None):
        """A request that has begun to stream."""
        return Stream(self, port, tokens, model)

    def reset(self):
        """Back to a host with no models."""
        self.sh(
            """
            systemctl kill --signal=CONT llamad 2>/dev/null || true
            systemctl start llamad
            pkill -x curl || true
            gpasswd -M '' llamad
            find /etc/llamad/ -mindepth 1 -delete
            systemctl stop 'llamad@*'
            systemctl stop llamad
            systemctl reset-failed
            rm -rf /etc/systemd/system/llamad@* /etc/systemd/system/*.wants/llamad@* /var/lib/llamad/* /etc/llama.cpp
            rm -rf /var/lib/llamad/.defaults /run/llamad/counters /run/llamad/paused.json /run/systemd/system/llamad@*
            rm -f /usr/local/bin/llama
            systemctl daemon-reload
            systemctl start llamad
            """
        )


class Stream:
    def __init__(self, host, port, tokens, model):
        # With no randomness, since b9222 ends a stream with an error when the model happens to pick invalid UTF-8.
        fields = {"prompt": "Once upon a time", "max_tokens": tokens, "temperature": 0, "logit_bias": NO_END}
        body = json.dumps(fields | {"stream": True} | ({"model": model} if model else {}))
        self._host, self._file = host, f"/tmp/stream-{secrets.token_hex(4)}"
        self.process = host.spawn(
            f"exec curl -sN --max-time 300 -o {self._file} -d {shlex.quote(body)} http://127.0.0.1:{port}/v1/completions"
        )
        wait_for(lambda: host.run(f"test -s {self._file}").returncode == 0 or self.process.poll() is not None)

    @property
    def running(self):
        return self.process.poll() is None

    def finish(self):
        """The server's timings, or None if the stream was cut."""
        self.process.communicate(timeout=300)
        events = self._host.run(f"tail -n 4 {self._file}; rm {self._file}").stdout.split("data: ")
        print("the stream ended with", events[-1])
        return json.loads(events[-2])["timings"] if events[-1].strip() == "[DONE]" else None

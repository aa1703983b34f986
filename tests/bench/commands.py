"""Starts, saves, the commands and the dashboard."""

import fcntl
import itertools
import json
import os
import pty
import select
import statistics
import struct
import subprocess
import termios
import time
import urllib.request
from pathlib import Path

from timing import CONFIG, MODEL, ROUNDS, healthy, median, row, run, timed, until


def save(number, context, extra=""):
    text = f'model = "{MODEL}"\nport = {9000 + number}\n{extra}[server]\nctx-size = {context}\nthreads = 1\n'
    (CONFIG / f"m{number}.toml").write_text(text)


def start_against_bare():
    def bare(*more):
        options = [*more, "-m", MODEL, "-c", "512", "-t", "1", "--port", "8999", "--metrics", "--threads-http", "32"]
        servers.append(subprocess.Popen(["llama-server", *options], stderr=subprocess.DEVNULL))
        until(lambda: healthy(8999) or time.sleep(0.002))

    def without_hooks():
        run("systemctl", "start", "floor@m0")
        until(lambda: healthy(9000) or time.sleep(0.002))

    save(0, 512)
    run("systemctl", "reload", "llamad")
    lines = run("systemctl", "cat", "llamad@m0").splitlines(keepends=True)
    ours = ("ExecStartPost=", "ExecStop", "Wants=", "After=")
    Path("/run/systemd/system/floor@.service").write_text("".join(line for line in lines if not line.startswith(ours)))
    run("systemctl", "daemon-reload")
    servers, alone, unfitted, sandboxed, as_unit = [], [], [], [], []
    for _ in range(2 * ROUNDS):  # in turns, so that all see the same noise
        for times, more in [(alone, []), (unfitted, ["--fit", "off"])]:
            times.append(timed(bare, *more))
            servers[-1].terminate()
            servers[-1].wait()
            time.sleep(0.1)
        sandboxed.append(timed(without_hooks))
        run("systemctl", "stop", "floor@m0")
        time.sleep(0.1)
        as_unit.append(timed(run, "systemctl", "start", "llamad@m0"))
        run("systemctl", "stop", "llamad@m0")
        time.sleep(0.1)
    floor = statistics.median(alone)
    print("| Until the model answers | Median |\n|---|---|")
    row("Bare llama-server, with the options in the TOML file", f"{floor:.0f} ms")
    for what, times in [
        ("Bare llama-server, with llamad's `--fit off` as well", unfitted),
        ("The same unit and sandbox, with nothing of llamad", sandboxed),
        ("`systemctl start`", as_unit),
    ]:
        unit = statistics.median(times)
        row(what, f"{unit:.0f} ms ({unit - floor:+.0f} ms, {unit / floor:.2f}x)")


def save_to_applied(count):
    """Each save has a value that was never seen, so each pays for its dry run."""

    def edit(number, context):
        ini = Path(f"/var/lib/llamad/m{number}/llama.cpp/config.ini")
        save(number, context)
        until(lambda: f"ctx-size = {context}\n" in ini.read_text())

    times = []
    for turn in range(2 * ROUNDS):
        time.sleep(0.2 + turn % 7 / 300)  # out of step with the watcher's own rhythm
        times.append(timed(edit, 1 + turn * 7 % (count - 1), 1000 + count * 100 + turn))
    return statistics.median(times)


def idle_cost():
    pid = run("systemctl", "show", "--value", "-p", "MainPID", "llamad").strip()

    def nanoseconds():
        return int(run("systemctl", "show", "--value", "-p", "CPUUsageNSec", "llamad"))

    time.sleep(2)
    before = nanoseconds()
    time.sleep(30)
    resident = Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]
    return f"{int(resident) / 1024:.1f} MiB, {(nanoseconds() - before) / 30e7:.3f}% of a core"


def get(route):
    with urllib.request.urlopen(f"http://127.0.0.1:9930{route}") as reply:
        reply.read()


def adding():
    times = [timed(run, "llamad", "add", f"new{number}", MODEL) for number in range(5)]
    for number in range(5):
        (CONFIG / f"new{number}.toml").unlink()
    time.sleep(4)  # until they are removed
    return statistics.median(times)


def importing(count):
    lines = (f"  m{number}:\n    cmd: llama-server -m /m{number}.gguf -c 8192 -ngl 99\n" for number in range(count))
    Path("/tmp/swap.yaml").write_text("models:\n" + "".join(lines))
    return median(run, "llamad", "import", "/tmp/swap.yaml", rounds=5)


def daemon_start():
    times = []
    for _ in range(7):
        run("systemctl", "stop", "llamad")
        times.append(timed(run, "systemctl", "start", "llamad"))
    return statistics.median(times)


def with_models(count):
    for number in range(count):
        save(number, 512)
    run("systemctl", "reload", "llamad")
    run("systemctl", "start", "llamad@m0")
    assert len(json.loads(run("llamad", "status", "--json"))["models"]) == count
    return {
        "Save to applied": f"{save_to_applied(count):.0f} ms",
        "`llamad status`": f"{median(run, 'llamad', 'status'):.0f} ms",
        "`llamad-top --once`": f"{median(run, 'llamad-top', '--once', rounds=5):.0f} ms",
        "`llamad-top`, first frame": f"{first_frame():.0f} ms",
        "`llamad-top`, a key": f"{key_to_frame():.0f} ms",
        "`llamad-top` + the daemon, share of a core, up to 10 running": watching_cost(min(count, 10)),
        "`llamad metrics`": f"{median(run, 'llamad', 'metrics', rounds=5):.0f} ms",
        "`llamad gpus`": f"{median(run, 'llamad', 'gpus', rounds=5):.0f} ms",
        "`llamad fit NAME`": f"{median(run, 'llamad', 'fit', 'm1', rounds=5):.0f} ms",
        "`llamad fit FILE`": f"{median(run, 'llamad', 'fit', MODEL, rounds=5):.0f} ms",
        "`llamad check NAME`": f"{median(run, 'llamad', 'check', 'm1', rounds=5):.0f} ms",
        "`llamad check`": f"{median(run, 'llamad', 'check', rounds=5):.0f} ms",
        "`llamad show NAME`": f"{median(run, 'llamad', 'show', 'm1', rounds=5):.0f} ms",
        "`llamad add`": f"{adding():.0f} ms",
        "`llamad import`, that many models": f"{importing(count):.0f} ms",
        "`llamad doctor`": f"{median(run, 'llamad', 'doctor', rounds=5):.0f} ms",
        "`llamad pull --list`": f"{median(run, 'llamad', 'pull', '--list', rounds=5):.0f} ms",
        "`llamad logs NAME`": f"{median(run, 'llamad', 'logs', 'm0', rounds=5):.0f} ms",
        "`llamad reload`": f"{median(run, 'llamad', 'reload', rounds=5):.0f} ms",
        "`llamad restart NAME`": f"{median(run, 'llamad', 'restart', 'm0', rounds=5):.0f} ms",
        "`/v1/models`": f"{median(get, '/v1/models'):.1f} ms",
        "`/metrics`": f"{median(get, '/metrics'):.1f} ms",
        "The daemon, until it is ready": f"{daemon_start():.0f} ms",
        "The daemon, idle": idle_cost(),
    }


def dashboard(keys=0):
    """The ms to its first frame with a model, the ms from each key to its frame, its process and its terminal."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))

    def read_until(wanted):
        seen = b""
        while wanted not in seen:
            seen += os.read(ours, 1 << 16)

    began = time.perf_counter()
    top = subprocess.Popen(
        "llamad-top", stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm-256color"}
    )
    os.close(theirs)
    read_until(b"127.0.0.1:9000")
    first, pressed = (time.perf_counter() - began) * 1000, []
    for key in itertools.islice(itertools.cycle([b"j", b"k"]), keys):
        while select.select([ours], [], [], 0.2)[0]:
            os.read(ours, 1 << 16)
        pressed.append(timed(lambda: os.write(ours, key) and read_until(b"> ")))  # noqa: B023
    return first, pressed, top, ours


def close(top, terminal):
    top.kill()
    top.wait()
    os.close(terminal)


def first_frame():
    runs = []
    for _ in range(7):
        first, _, *handles = dashboard()
        close(*handles)
        runs.append(first)
        time.sleep(0.3)
    return statistics.median(runs)


def key_to_frame():
    _, pressed, *handles = dashboard(keys=11)
    close(*handles)
    return statistics.median(pressed)


def watching_cost(running):
    """One of the models streams all the time."""

    def cpu_seconds(pid):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    units = [f"llamad@m{number}" for number in range(1, running)]
    run("systemctl", "start", *units)
    request = """curl -s 127.0.0.1:9000/completion -d '{"prompt": "Once", "n_predict": 400, "ignore_eos": true}'"""
    load = subprocess.Popen(f"while :; do {request}; done", shell=True, stdout=subprocess.DEVNULL)
    _, _, top, terminal = dashboard()
    pids = [top.pid, run("systemctl", "show", "--value", "-p", "MainPID", "llamad").strip()]
    for seconds in (3, 30):
        before, deadline = [cpu_seconds(pid) for pid in pids], time.monotonic() + seconds
        while time.monotonic() < deadline:
            if select.select([terminal], [], [], 0.1)[0]:
                os.read(terminal, 1 << 16)
    shares = [(cpu_seconds(pid) - then) / 0.3 for pid, then in zip(pids, before, strict=True)]
    close(top, terminal)
    load.kill()
    run("systemctl", "stop", *units)
    return "{:.1f}% + {:.1f}%".format(*shares)


start_against_bare()
columns = [with_models(count) for count in (3, 20, 200)]
print("\n| One model running | 3 files | 20 files | 200 files |\n|---|---|---|---|")
for name in columns[0]:
    row(name, *(column[name] for column in columns))

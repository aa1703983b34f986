"""Causes that a test host cannot be made to show."""

import signal
import socket
import subprocess
import sys

import psutil
import pytest

from llamad.compiler import direct, probes
from llamad.daemon.models.processes import is_stalled
from llamad.launch.launch import Sandbox
from llamad.llamacpp.endpoint import Endpoint
from llamad.llamacpp.failures import explain
from llamad.llamacpp.server import Server
from tests.support.waiting import wait_for


@pytest.mark.parametrize(
    ("status", "output", "said", "permanent"),
    [
        (1, ["cudaMalloc failed: out of memory", "error loading model: unable to allocate"], "out of memory", True),
        (-signal.SIGSEGV, ["failed to allocate buffer for kv cache"], "out of memory", True),
        (1, ["error loading model: unknown model architecture: 'new9'"], "architecture new9", True),
        (1, ["couldn't bind HTTP server socket"], "change `port`", True),
        (1, ["error: invalid argument: --old"], "no option --old", True),
        (1, ["error: something new"], "after saying: error: something new", True),
        (-signal.SIGABRT, [], "crashed (SIGABRT)", False),
        (-signal.SIGKILL, [], "OOM killer", False),
    ],
)
def test_a_failure_is_a_cause_and_a_fix(status, output, said, permanent):
    sentence, is_permanent, _ = explain("m", status, output)
    assert (said in sentence, "; " in sentence, is_permanent) == (True, True, permanent)


def test_an_oom_kill_is_named():
    assert "OOM killer ended it" in explain("m", -signal.SIGKILL, [], oom_killed=True).cause


@pytest.mark.parametrize(("work", "stalled"), [("import time; time.sleep(60)", True), ("while True: pass", False)])
def test_only_a_process_that_neither_answers_nor_works_is_stalled(work, stalled):
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        subprocess.Popen([sys.executable, "-c", f"print(flush=True)\n{work}"], stdout=subprocess.PIPE) as process,
    ):
        try:
            process.stdout.readline()
            assert is_stalled(Server(Endpoint(*mute.getsockname()), timeout=1), process.pid) is stalled
        finally:
            process.kill()


@pytest.mark.parametrize("word", ["--help", "--version"])
def test_a_probe_that_hangs_leaves_no_child_of_its_wrapper(tmp_path, monkeypatch, word):
    monkeypatch.setattr(probes, "TIME_LIMIT", 0.5)
    wrapper = probes.Target(["sh", "-c", f"sleep 20 & echo $! >{tmp_path}/pid; wait"], Sandbox(), [])
    assert probes.Probes(direct.enter).output(wrapper, [word]) == ""
    pid = int((tmp_path / "pid").read_text())
    wait_for(lambda: not any(each.pid == pid and each.info["cmdline"] for each in psutil.process_iter(["cmdline"])), 10)
    with pytest.raises(probes.Inconclusive, match="did not finish within"):
        probes.Probes(direct.enter).build(wrapper)

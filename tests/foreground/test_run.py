"""`llamad run`, with a real build and a real model."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from demo import downloads
from llamad.control.client import CallError, Client
from tests.support.hosts import CHECKOUT, SMALL
from tests.support.waiting import free_port, wait_for


@pytest.fixture
def port():
    return free_port()


def complete(port, tokens=5):
    body = {"prompt": "The capital of France is", "n_predict": tokens, "temperature": 0, "ignore_eos": True}
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()) as reply:
        return json.load(reply)


def model_status(pit):
    return json.loads(pit.llamad("status", "--json").stdout)["models"][0]


def test_start_edit_rollback_crash_and_stop(pit, port):
    pit.write("smol", f"port = {port}\n{SMALL}", downloads.small_model())
    pit.serve()
    assert pit.llamad("start", "smol").stdout == f'smol: Serving model "smol" at http://127.0.0.1:{port}/v1\n'
    assert "Paris" in complete(port)["content"]
    assert "listening on" in pit.llamad("logs", "smol").stdout
    assert pit.llamad("check").stdout.endswith("smol.toml: ok\n")
    for file in ("models/smol/llama.cpp/config.ini", "units/llamad@smol.service.d/50-llamad.conf"):
        assert (pit.state / file).read_text() in pit.llamad("show", "smol").stdout

    pit.write("smol", f"port = {port}\n{SMALL.replace('512', '768')}", downloads.small_model())
    wait_for(lambda: [slot["context_size"] for slot in model_status(pit)["slots"][:1]] == [768])

    pit.write("smol", f"port = {port}\n[server]\nctx-size = 20000000\nfit = false\n", downloads.small_model())
    wait_for(lambda: (model := model_status(pit))["state"] == "idle" and "rolled back" in (model["problem"] or ""))

    pid = model_status(pit)["pid"]
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: (model := model_status(pit))["state"] == "idle" and model["pid"] != pid)

    pid = model_status(pit)["pid"]
    with ThreadPoolExecutor() as pool:
        request = pool.submit(complete, port, 150)
        wait_for(lambda: model_status(pit)["state"] == "busy")
        pit.daemon.send_signal(signal.SIGINT)
        assert request.result()["tokens_predicted"] == 150
    assert (pit.daemon.wait(30), psutil.pid_exists(pid), pit.socket.exists()) == (0, False, False)


def test_nothing_starts_while_it_drains_to_exit(lab, port):
    lab.model("smol", f"port = {port}\n")
    lab.model("other")
    lab.serve()
    lab.llamad("start", "smol")
    pid = lab.status("smol")["pid"]
    with ThreadPoolExecutor() as pool:
        request = pool.submit(complete, port, 150)
        wait_for(lambda: lab.status("smol")["state"] == "busy")
        os.kill(pid, signal.SIGSTOP)  # so that the drain lasts for as long as this test needs
        pausing = pool.submit(lab.llamad, "pause")
        wait_for(lambda: lab.status()["paused"])
        lab.daemon.send_signal(signal.SIGINT)
        wait_for(lambda: "stopping once" in (lab.root / "daemon.log").read_text())
        with Client(str(lab.socket), timeout=10) as client:
            resumed = client.call("Resume")
        status, text = lab.complete("other")
        os.kill(pid, signal.SIGCONT)
        assert request.result()["tokens_predicted"] == 150
        pausing.result()
    assert (resumed["started"], resumed["failed"], status) == ([], [], 503) and "llamad is stopping" in text
    assert lab.daemon.wait(30) == 0


def test_a_model_does_not_outlive_a_killed_daemon(pit):
    pit.write("smol", SMALL, downloads.small_model())
    pit.serve("smol")
    model = psutil.Process(wait_for(lambda: model_status(pit)["pid"]))
    assert "another llamad is running" in pit.llamad("run", "--config-dir", pit.folder).stderr
    pit.daemon.kill()
    wait_for(lambda: not model.is_running() or model.status() == psutil.STATUS_ZOMBIE)


def test_a_failed_load_gives_the_cause(pit):
    pit.write("tiny", "")
    pit.serve()
    done = pit.llamad("start", "tiny")
    assert (done.returncode, "the model did not load" in done.stderr) == (1, True)
    assert model_status(pit)["state"] == "failed"
    assert "did you mean `tiny`?" in pit.llamad("start", "tinny").stderr


def test_tls_prefix_and_key_do_not_blind_the_daemon(pit, port):
    made = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=x -keyout key -out cert"
    subprocess.run(made.split(), cwd=pit.folder, check=True, capture_output=True)
    options = 'ssl-key-file = "key"\nssl-cert-file = "cert"\napi-prefix = "/llm"\napi-key = "k"\n'
    pit.write("smol", f"port = {port}\n{SMALL}{options}", downloads.small_model())
    pit.serve()
    assert f"https://127.0.0.1:{port}/llm/v1" in pit.llamad("start", "smol").stdout
    assert len(model_status(pit)["slots"]) == 4

    (pit.folder / "key").write_text("half of a renewal")
    wait_for(lambda: (model := model_status(pit))["state"] == "idle" and "rolled back" in (model["problem"] or ""))
    assert len(model_status(pit)["slots"]) == 4


def test_another_folders_defaults_are_not_kept(pit):
    pit.write("llamad", "[defaults]\nport = 1234\n", "")
    pit.serve()
    pit.daemon.terminate()
    pit.daemon.wait()
    pit.folder = pit.root / "other"
    pit.folder.mkdir()
    pit.write("tiny", "")
    pit.serve()
    assert model_status(pit)["url"] == f"http://127.0.0.1:{pit.port}/v1"


def test_another_folder_leaves_the_last_good_versions_alone(pit, port):
    first = pit.folder
    pit.write("same", f"port = {port}\n")
    pit.write("only", "")
    pit.serve()
    pit.quit()
    for name in ("same", "only"):
        pit.write(name, "broken =")
    pit.folder = pit.root / "other"
    pit.folder.mkdir()
    pit.write("same", "")
    pit.serve()
    time.sleep(2.5)  # a model whose file is gone is removed after two seconds
    pit.quit()
    pit.folder = first
    pit.serve()
    only, same = json.loads(pit.llamad("status", "--json").stdout)["models"]
    assert "last good version" in only["problem"] and same["url"] == f"http://127.0.0.1:{port}/v1"


def test_edit_keeps_a_new_file_with_a_key_private(pit):
    (pit.root / "draft").write_text(f'model = "{pit.tiny}"\n[server]\napi-key = "k"\n')
    pit.env["SUDO_EDITOR"] = f"cp {pit.root}/draft"
    assert "add the model new" in pit.llamad("edit", "--config-dir", pit.folder, "new").stdout
    assert (pit.folder / "new.toml").stat().st_mode & 0o777 == 0o600


def test_watching_lets_a_model_sleep(pit):
    pit.write("smol", f"{SMALL}sleep-idle-seconds = 3\n", downloads.small_model())
    pit.serve("smol")
    wait_for(lambda: model_status(pit)["state"] == "asleep")
    with Client(str(pit.socket)) as client:
        assert [next(watch)["models"][0]["state"] for watch in [client.stream("Watch")] * 3] == ["asleep"] * 3


def test_the_socket_answers_as_its_interface_says_and_survives_nonsense(pit):
    pit.write("tiny", "")
    pit.serve()
    for junk in (b"\xff\0", b"[]\0", b"[" * 50_000 + b"\0", b"x" * 100_000, b'{"method": "a", "parameters": 1}\0'):
        with socket.socket(socket.AF_UNIX) as sock:
            sock.connect(str(pit.socket))
            sock.send(junk)
    calls = [
        ("Nothing", {}, "MethodNotFound"),
        ("Start", {}, "InvalidParameter"),
        ("Start", {"name": 1}, "InvalidParameter"),
        ("Start", {"name": "../x"}, "NoSuchModel"),
        ("Watch", {}, "ExpectedMore"),
    ]
    with Client(str(pit.socket)) as client:
        for method, parameters, error in calls:
            with pytest.raises(CallError, match=error):
                client.call(method, **parameters)
        status = client.call("GetStatus")
    description = (CHECKOUT / "llamad/control/io.llamad.varlink").read_text()
    for start, value in [("type Model (", status["models"][0]), ("method GetStatus() -> (", status)]:
        assert re.findall(r"(?m)^  (\w+):", description.split(start)[1].split("\n)")[0]) == list(value)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_serves_a_model(pit, port, source):
    def run(*command):
        subprocess.run(command, check=True, cwd=pit.root, env=pit.env, capture_output=True)

    del pit.env["PYTHONPATH"]
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", pit.root, CHECKOUT)
    package = next(pit.root.glob("*.whl")) if source == "wheel" else f"git+file://{CHECKOUT}"
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", package)
    pit.command = [pit.root / "venv/bin/llamad"]
    pit.write("smol", f"port = {port}\n{SMALL}", downloads.small_model())
    pit.serve("smol")
    wait_for(lambda: model_status(pit)["state"] == "idle")
    assert "Paris" in complete(port)["content"]
    assert re.search(rb"smol +idle", subprocess.check_output([pit.root / "venv/bin/llamad-top"], env=pit.env))
    assert list(pit.root.glob("venv/lib/*/site-packages/llamad_top/app.tcss"))


def test_the_demo_with_no_terminal(tmp_path):
    env = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(["make", "demo"], cwd=CHECKOUT, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "Paris" in done.stdout and re.search(r"smol +busy .* [12]/2 +\d+\.\d", done.stdout)
    assert list(Path(tmp_path).iterdir()) == []

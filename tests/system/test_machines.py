"""Two hosts on a private link, and the trials of `llamad tune` under systemd."""

import json
import subprocess

from tests.support.hosts import SMALL
from tests.support.waiting import wait_for

NEAR, THIRD, FAR = "10.93.0.1", "10.93.0.3", "10.93.0.2"
WORKER = f'role = "rpc-worker"\nhost = "0.0.0.0"\nport = 50052\nallow-from = ["{NEAR}"]\n[server]\nthreads = 1\n'
ASK = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 20, "temperature": 0}


def link(near, far):
    """It goes with the far host."""

    def ip(host, words):
        subprocess.run(["nsenter", f"--target={host.pid}", "--net", "ip", *words.split()], check=True)

    subprocess.run(f"ip link add lab netns {near.pid} type veth peer name lab netns {far.pid}".split(), check=True)
    for host, address in ((near, NEAR), (near, THIRD), (far, FAR)):
        ip(host, f"address add {address}/24 dev lab")
        ip(host, "link set lab up")


def test_a_model_split_across_two_machines_and_one_served_by_the_other(forky, fresh):
    near, far = forky, fresh("forky").install()
    link(near, far)
    far.configure("lend", WORKER, None)
    near.configure("split", f'rpc = ["{FAR}:50052"]\n{SMALL}n-gpu-layers = 16\n')

    def answer():
        return near.http(9930, "/v1/chat/completions", ASK | {"model": "split"})["choices"][0]["message"]["content"]

    starting = near.spawn("systemctl start llamad@split")
    wait_for(lambda: f"its worker {FAR}:50052 does not answer" in near.run("llamad status").stdout)
    far.sh("systemctl start llamad@lend")
    assert starting.wait(60) == 0 and "Paris" in answer()
    assert far.status("lend")["ram_bytes"] > 60 << 20 and near.status("split")["gpu_layers"] == 16
    fit = json.loads(near.sh("llamad fit split --json", user="alice"))
    assert [device["sizes"]["weights"] > 50 << 20 for device in fit["devices"]] == [True, True]
    assert f"rpc worker {FAR}:50052" in near.sh("llamad-top --once") and "as a worker" in far.sh(
        "systemctl status llamad@lend"
    )

    near.configure("second", f'rpc = "{FAR}:50052"\n{SMALL}')
    assert "split has the worker" in near.run("llamad start second").stderr
    near.sh("rm /etc/llamad/second.toml")

    worker = far.pid_of("lend")
    far.sh(f"kill -KILL {worker}")
    wait_for(lambda: far.status("lend")["state"] == "idle" and far.pid_of("lend") != worker)
    assert "Paris" in answer()
    far.sh("systemctl stop llamad@lend")
    wait_for(lambda: f"{FAR}:50052 does not answer" in (near.status("split")["problem"] or ""))
    assert "does not answer" in near.run("curl -s 127.0.0.1:9930/props?model=split").stdout
    far.sh("systemctl start llamad@lend")
    wait_for(lambda: near.status("split")["state"] == "idle")
    assert "Paris" in answer() and near.status("split")["problem"] is None

    near.sh("systemctl stop llamad@split")
    knock = f"python3 -c \"import socket; socket.create_connection(('{FAR}', 50052), 1, ('{{}}', 0))\"".format
    assert near.run(knock(NEAR)).returncode == 0 and "timed out" in near.run(knock(THIRD)).stderr

    far.configure("there", SMALL)
    far.sh("umask 077; echo far-key >/etc/llamad/gateway.key")
    far.write("/etc/llamad/llamad.toml", '[gateway]\nlisten = "0.0.0.0:9930"\napi-key-file = "gateway.key"\n')
    near.sh("umask 077; echo far-key >/etc/llamad/far.key")
    near.configure("borrowed", f'url = "http://{FAR}:9930/v1"\napi-key-file = "far.key"\n', "there")
    near.sh("systemctl reload llamad")
    wait_for(lambda: near.run(f"curl -sf {FAR}:9930/health").returncode == 0)
    body = json.dumps(ASK | {"model": "borrowed", "stream": True})
    events = near.sh("curl -sN -d @- 127.0.0.1:9930/v1/chat/completions", stdin=body)
    assert events.count("data: {") > 3 and "Paris" in events and events.strip().endswith("[DONE]")


def test_a_worker_does_not_start_without_its_filter(forky):
    forky.configure("lend", WORKER + '[service]\nIPAddressAllow = "any"\n', None)
    assert "does not enforce `allow-from`" in forky.run("llamad start lend").stderr
    forky.configure("lend", WORKER.replace(NEAR, "0.0.0.0/0"), None)
    assert "far more than your own machines" in forky.run("llamad check").stdout


def test_trials_run_in_the_sandbox_and_a_killed_daemon_puts_the_model_back(host):
    host.serve("smol", 8080)
    tuning = host.spawn("llamad tune smol --yes --depth 32")
    wait_for(lambda: (host.status("smol.trial") or {}).get("state") == "busy")
    assert host.show("llamad@smol.trial", "DynamicUser") == "yes" and not host.pid_of("smol")
    host.sh("systemctl kill --signal=KILL llamad")
    assert "llamad went away" in tuning.communicate(timeout=30)[0]
    wait_for(lambda: host.context_size(8080) == 512)
    assert [model["name"] for model in host.status()["models"]] == ["smol"]
    assert not host.sh("find /etc/systemd/system /var/lib/llamad /var/cache -name '*trial*'")


def test_two_models_take_turns_on_a_pinned_worker(forky):
    forky.configure("lend", 'role = "rpc-worker"\nport = 50052\ngpu = "llvmpipe"\n', None)
    for name in "ab":
        forky.configure(name, f'rpc = "127.0.0.1:50052"\n{SMALL}')
    forky.sh("systemctl start llamad@lend; systemctl reload llamad")
    assert "--device Vulkan0" in forky.show("llamad@lend", "ExecStart")
    for name, other in ("ab", "ba"):
        assert forky.http(9930, f"/props?model={name}")["model_alias"] == name
        assert forky.status(name)["gpus"] == ["127.0.0.1:50052#0"] and not forky.status(other)["pid"]

"""The installed gateway: its socket unit, its sandbox, and what it does across edits, crashes and upgrades."""

import json
import re
import subprocess
import sys

from tests.support.hosts import SMALL
from tests.support.waiting import wait_for

# Streams without pause until /tmp/stop is there, and then prints how many ended in each way.
LOAD = """
import collections, json, os, sys, threading, urllib.request
ends = collections.Counter()

def client(name):
    fields = {"model": name, "prompt": "Once", "max_tokens": 12, "temperature": 0, "ignore_eos": True, "stream": True}
    body = json.dumps(fields).encode()
    while not os.path.exists("/tmp/stop"):
        try:
            reply = urllib.request.urlopen("http://127.0.0.1:9930/v1/completions", body, 90).read()
            ends["whole" if reply.endswith(b"[DONE]\\n\\n") else repr(reply[-200:])] += 1
        except Exception as error:
            ends[repr(error)] += 1

threads = [threading.Thread(target=client, args=[name]) for name in sys.argv[1:]]
[thread.start() for thread in threads], [thread.join() for thread in threads]
os.remove("/tmp/stop")
print(json.dumps(ends))
"""


def ask(host, name, port=9930):
    return host.http(
        port,
        "/v1/completions",
        {"model": name, "prompt": "The capital of France is", "max_tokens": 2, "temperature": 0},
    )


def test_a_request_starts_its_model_and_an_administrator_pins_it(host):
    for name in "ab":
        host.configure(name, SMALL)
    host.write("/etc/llamad/llamad.toml", "[limits]\nmax-loaded = 1\n")
    host.sh("systemctl reload llamad; systemctl stop llamad-gateway.service")
    assert "Paris" in ask(host, "a")["choices"][0]["text"]
    pid = host.show("llamad-gateway", "MainPID")
    assert host.sh(f"ps -o user:20= {pid}").strip() == "llamad-gateway"
    assert host.run("curl --unix-socket /run/llamad/models/a/server.sock http://x/health", user="alice").returncode == 7
    ask(host, "b")
    assert [(model["state"], model["kind"]) for model in host.status()["models"]][1] == ("idle", "on demand")
    wait_for(lambda: host.show("llamad@a", "ActiveState") == "inactive")

    # A crash and a restart of the daemon keep the kind.
    host.sh(f"kill -KILL {host.pid_of('b')}")
    ask(host, "b")
    host.sh("systemctl restart llamad")
    assert host.status("b")["kind"] == "on demand"
    host.sh("systemctl start llamad@b")
    ask(host, "a")
    assert [model["kind"] for model in host.status()["models"]] == ["on demand", "pinned"]

    host.sh("systemd-run --unit=nap -p Wants=sleep.target -p After=sleep.target sleep infinity")
    assert (
        host.pid_of("a") == host.pid_of("b") == 0
        and "paused" in host.run("curl -s 127.0.0.1:9930/props?model=a").stdout
    )
    host.sh("systemctl stop nap")
    wait_for(lambda: [model["kind"] for model in host.status()["models"]] == [None, "pinned"])


def test_a_new_daemon_takes_no_busy_model_for_idle_and_a_burst_loads_one_at_a_time(forky):
    for name in "abc":
        forky.configure(name, f'idle-stop = "1s"\n{SMALL}')
    forky.write("/etc/llamad/llamad.toml", "[limits]\nmax-loaded = 1\n")
    forky.sh("systemctl reload llamad")
    began = forky.sh("date +%s.%N").strip()
    forky.sh("for name in a b c a b c; do curl -sf 127.0.0.1:9930/props?model=$name & done; wait")
    said = forky.sh(f"journalctl --sync; journalctl -u llamad -o cat --since @{began}")
    assert re.findall(r"starting|stopping", said)[:5] == ["starting", "stopping", "starting", "stopping", "starting"]

    forky.sh("rm /etc/llamad/[bc].toml; systemctl reload llamad")
    wait_for(lambda: len(forky.status()["models"]) == 1)
    stream = forky.stream(9930, 400)
    forky.sh("sleep 1; systemctl restart llamad")
    assert stream.finish()["predicted_n"] == 400


def test_edits_restarts_and_upgrades_under_load_lose_no_request(host):
    host.configure("a", SMALL)
    host.write("/tmp/load.py", LOAD)
    host.sh("systemctl reload llamad")
    load = host.spawn("python3 /tmp/load.py a a a")

    def served_more():
        before = host.status("a")["counters"]["requests"]
        wait_for(lambda: host.status("a")["counters"]["requests"] > before + 3)

    served_more()
    host.configure("a", SMALL.replace("512", "768"))
    wait_for(lambda: host.status("a")["slots"] and host.status("a")["context_size"] == 768)
    host.configure("a", SMALL.replace("512", "20000000"))
    wait_for(lambda: "rolled back" in (host.status("a")["problem"] or ""))
    assert host.status("a")["kind"] in ("on demand", None)
    gateway = host.show("llamad-gateway", "MainPID")
    for command in ("systemctl kill -s KILL llamad", "systemctl reload llamad-gateway", "systemctl restart llamad@a"):
        host.sh(f"{command}; sleep 0.5; systemctl start llamad")
        served_more()
    host.sh("touch /tmp/stop")
    assert list(json.loads(load.communicate(timeout=60)[0])) == ["whole"]
    assert host.show("llamad-gateway", "MainPID") not in (gateway, "0")
    wait_for(lambda: host.run(f"kill -0 {gateway}").returncode)


def test_a_new_address_cuts_no_stream_and_serves_another_network(host):
    host.configure("a", SMALL)
    host.sh("systemctl reload llamad; (umask 077; echo secret >/etc/llamad/gateway.key)")
    stream = host.stream(9930, 300)
    # The address comes only after the gateway has been told to listen on it.
    host.write(
        "/etc/llamad/llamad.toml", '[gateway]\nlisten = ["10.9.0.1:9930", "[::1]:9931"]\napi-key-file = "gateway.key"\n'
    )
    wait_for(lambda: host.run("curl -sf [::1]:9931/health").returncode == 0)
    assert stream.running and stream.finish()["predicted_n"] == 300

    client = """
import anthropic, openai, sys
options = {"model": "a", "messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 12}
client = openai.OpenAI(base_url="http://10.9.0.1:9930/v1", api_key="secret")
chunks = client.chat.completions.create(stream=True, temperature=0, **options)
print(*(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices), sep="")
client = anthropic.Anthropic(base_url="http://10.9.0.1:9930", api_key="secret")
with client.messages.stream(extra_body={"temperature": 0}, **options) as stream:
    print(*stream.text_stream, sep="")
try:
    openai.OpenAI(base_url="http://10.9.0.1:9930/v1", api_key="wrong").models.list()
except openai.AuthenticationError:
    print("refused")
"""
    script = f"""
        ip link add near type veth peer name far netns {host.pid}
        ip addr add 10.9.0.2/24 dev near; ip link set near up
        nsenter -t {host.pid} -n sh -ec 'ip addr add 10.9.0.1/24 dev far; ip link set far up'
        exec "$0" -c "$1"
    """
    command = ["unshare", "--net", "sh", "-ec", script, sys.executable, client]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=120, env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
    )
    assert done.stdout.count("Paris") == 2 and done.stdout.endswith("refused\n"), done.stderr


def test_a_slow_load_keeps_a_stream_alive_and_own_traffic_counts_as_use(forky):
    forky.write(
        "/srv/slow",
        '#!/bin/sh\ncase "$*" in *--help|*--version|*--list-devices) ;; *) sleep 11;; esac\nexec llama-server "$@"\n',
    )
    forky.sh("chmod +x /srv/slow")
    forky.configure("slow", f'binary = "/srv/slow"\n{SMALL}')
    forky.configure("own", f'port = 8080\nidle-stop = "4s"\n{SMALL}')
    forky.sh("systemctl reload llamad")
    body = {"model": "slow", "prompt": "a", "max_tokens": 1, "stream": True}
    slow = forky.spawn(f"curl -sN 127.0.0.1:9930/v1/completions -d '{json.dumps(body)}'")
    ask(forky, "own")
    for _ in range(7):
        forky.sh("sleep 1")
        ask(forky, "own", 8080)
    said = slow.communicate(timeout=60)[0]
    assert said.startswith(": slow is loading\n\n") and said.endswith("data: [DONE]\n\n")
    wait_for(lambda: forky.pid_of("own") == 0)


def test_the_server_does_not_judge_again_whom_the_gateway_has_let_in(forky):
    forky.configure("smol", f"port = 8080\n{SMALL}")
    forky.sh("systemctl reload llamad")
    page = "-H 'Origin: http://localhost:3000' -H 'Sec-Fetch-Site: same-site' -H 'Host: host.docker.internal'"
    assert "Paris" in forky.chat(9930, page)


def test_no_client_sees_the_reply_that_another_asked_to_continue(forky):
    forky.configure("a", SMALL)
    forky.sh("systemctl reload llamad")
    messages = [{"role": "user", "content": "My PIN?"}, {"role": "assistant", "content": "It is zebra-4711, and"}]
    forky.http(9930, "/v1/chat/completions", {"model": "a", "messages": messages, "max_tokens": 2})
    assert "zebra" in forky.sh("curl -s --unix-socket /run/llamad/models/a/server.sock http://a/slots")
    for path in (
        "/slots",
        "/slots?model=a",
        "/upstream/a/slots",
        "/upstream/a/%73lots",
        "/props",
        "/upstream/a/metrics",
    ):
        assert "zebra" not in forky.sh(f"curl -sf --compressed '127.0.0.1:9930{path}'")
    used = next(slot for slot in forky.http(9930, "/slots") if "params" in slot)
    assert (used["n_ctx"], used["params"]["max_tokens"], used["next_token"][0]["n_decoded"]) == (512, 2, 0)


# Connects without pause until /tmp/stop is there, and then prints how many tries failed, and the longest.
KNOCK = """
import os, time, urllib.request
failures = longest = 0
while not os.path.exists("/tmp/stop"):
    began = time.monotonic()
    try:
        urllib.request.urlopen("http://127.0.0.1:9930/health", timeout=20).read()
    except OSError:
        failures += 1
    longest = max(longest, time.monotonic() - began)
    time.sleep(0.002)
os.remove("/tmp/stop")
print(failures, longest < 5)
"""


def test_no_change_of_listen_and_no_restart_disturbs_the_other_clients(host):
    def listen(*more):
        host.write("/etc/llamad/llamad.toml", f"[gateway]\nlisten = {[f'127.0.0.1:{port}' for port in (9930, *more)]}")

    def answers(port):
        return host.run(f"curl -sf --max-time 5 127.0.0.1:{port}/health").returncode == 0

    host.configure("a", SMALL.replace("512", "8192"))
    host.write("/tmp/knock.py", KNOCK)
    host.sh("systemctl reload llamad; systemd-run --unit=rival python3 -m http.server -b 127.0.0.1 -d /var/empty 9932")
    knock = host.spawn("python3 /tmp/knock.py")
    try:
        wait_for(lambda: host.run("curl -s 127.0.0.1:9932").returncode == 0)
        listen(9931, 9932)
        wait_for(lambda: answers(9931) and "cannot listen on 127.0.0.1:9932;" in host.run("llamad status").stdout)
    finally:
        host.sh("systemctl stop rival")
    wait_for(lambda: answers(9932) and not host.status()["problems"])
    listen(9932)
    wait_for(lambda: not answers(9931))

    stream = host.stream(9930, 8000)
    restart = host.spawn("systemctl restart llamad-gateway")
    wait_for(lambda: host.show("llamad-gateway", "ActiveState") == "deactivating")
    assert "Paris" in host.chat(9932, "--max-time 20") and stream.running
    host.sh("pkill -x curl")
    assert restart.wait(20) == 0 and answers(9932)
    host.sh("touch /tmp/stop")
    assert knock.communicate()[0] == "0 True\n"
    host.sh("rm /etc/llamad/llamad.toml")
    wait_for(lambda: not host.sh("find /etc/systemd/system -path '*llamad-gateway*' -type f"))


def test_a_restart_keeps_the_kind(forky):
    forky.configure("a", SMALL)
    forky.sh("systemctl reload llamad")
    ask(forky, "a")
    for restart in ("llamad restart a", "systemctl restart llamad@a"):
        pid = forky.pid_of("a")
        forky.sh(restart)
        assert forky.status("a")["kind"] == "on demand" and forky.pid_of("a") not in (0, pid)
    forky.sh("systemctl stop --no-block llamad@a; systemctl start llamad@a; llamad restart a")
    assert forky.status("a")["kind"] == "pinned"

"""The dashboard and the metrics, against real streams."""

import json
import re
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.hosts import BINARIES, NO_END, SMALL
from tests.support.waiting import wait_for


class Terminal:
    def __init__(self, host, command, user=None, size="-x 200 -y 60"):
        self._tmux = lambda words: host.sh(f"tmux -L top {words}", user)
        self._tmux(f"new-session -d {size} '{command}'")

    def screen(self, options=""):
        return self._tmux(f"capture-pane -p {options}")

    def shows(self, pattern):
        try:
            return wait_for(lambda: re.search(pattern, self.screen()), 30)
        except AssertionError:
            raise AssertionError(f"no {pattern} in\n{self.screen()}") from None

    def press(self, *keys):
        self._tmux(f"send-keys {' '.join(keys)}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._tmux("kill-server || true")


def metrics(host):
    families = text_string_to_metric_families(host.sh("llamad metrics", user="alice"))
    return {sample.name: sample.value for family in families for sample in family.samples if sample.value}


def test_an_administrator_drives_it_in_tmux(forky):
    forky.configure("smol", f"port = 8080\n{SMALL}")
    with Terminal(forky, "NO_COLOR=1 llamad-top") as top:
        top.shows(r"smol +stopped")
        top.press("s")
        top.shows(r"smol +idle +pinned(.|\n)*model loaded")
        forky.run("""curl -s 127.0.0.1:8080/completion -d '{"prompt": my private words'""")
        stream = forky.stream(8080, 450)
        top.shows(r"\d decode +█+·+ +\d+/512 +\d+\.\d")
        top.press("x")
        top.shows("smol is busy. Stop it")
        top.press("y")
        top.shows(r"smol +stopped(.|\n)*smol: stop done")
        assert stream.finish()["predicted_n"] == 450
        assert "got exception" in top.screen() and not re.search("last read|Once upon", top.screen())
        assert not re.search(r"\x1b\[[\d;]*(3[0-8]|4[0-8]|9[0-7])[;m]", top.screen("-e"))
        forky.sh("systemctl stop llamad")
        top.shows("connection lost")
        forky.sh("systemctl start llamad")
        top.shows("all is well")


def test_a_log_that_is_followed_from_before_a_first_start_is_whole(host):
    host.configure("first", SMALL)
    call = "import sys; sys.path.insert(0, '/usr/lib/llamad'); from llamad.control.client import Client"
    tail = f"python3 -uc \"{call}; [print(reply) for reply in Client().stream('Tail', name='first')]\""
    followers = [host.spawn(f"exec timeout 60 {command}") for command in (tail, "llamad logs -f first")]
    wait_for(lambda: host.run("pgrep -fc '^journalctl.*--follow'").stdout.strip() == "2")
    time.sleep(0.2)
    host.sh("pkill -STOP -x journalctl; systemctl start llamad@first; journalctl --sync; pkill -CONT -x journalctl")
    firsts = [follower.stdout.readline() for follower in followers]
    host.sh("pkill -x timeout")
    assert all("Starting llamad@first" in line for line in firsts), firsts
    for follower in followers:
        follower.communicate()


def test_a_followed_log_begins_with_the_lines_of_an_earlier_boot(fresh):
    host = fresh("forky").install()
    host.serve("smol", 8080)
    host.reboot()
    assert 'Serving model "smol"' in host.run("PYTHONUNBUFFERED=1 timeout 3 llamad logs -f smol").stdout


def test_it_shows_other_machines_through_ssh(forky):
    forky.serve("smol", 8080, "")
    forky.sh("chmod 600 /etc/llamad/smol.toml; systemctl start ssh")
    keys = "mkdir -p .ssh; ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519; cp .ssh/*.pub .ssh/authorized_keys"
    forky.sh(f"cd /home/bob; {keys}; echo StrictHostKeyChecking accept-new >.ssh/config", user="bob")
    once = forky.run("llamad-top --host 127.0.0.1 --host nobody@127.0.0.1 </dev/null", user="bob")
    assert re.search(r"127.0.0.1 +smol +idle", once.stdout) and "Permission denied" in once.stderr
    with Terminal(forky, "llamad-top --host 127.0.0.1,local", "bob") as top:
        top.shows(r"127.0.0.1 +smol +idle(.|\n)*smol +idle")
        assert "x stop" not in top.screen()
        top.press("c")
        top.shows("You may not read this file(.|\n)*ctx-size = 512")
        forky.sh("systemctl stop llamad")
        top.shows("127.0.0.1: llamad is not running")


# Prints each live rate, beside the server's own timings for the same tokens.
COMPARE = """
import json, sys, threading, urllib.request
sys.path.insert(0, "/usr/lib/llamad")
from llamad.control.client import Client

body = {"prompt": "Once", "n_predict": 1000, "temperature": 0, "logit_bias": json.loads(sys.argv[2])}
body |= {"stream": True, "timings_per_token": True}
stream = urllib.request.urlopen(f"http://127.0.0.1:{sys.argv[1]}/completion", json.dumps(body).encode())
clock, seen, enough = {}, {}, threading.Event()

def watch():
    for status in Client().stream("Watch"):
        for slot in status["models"][0]["slots"]:
            if slot["tokens_per_second"]:
                seen[slot["decoded_tokens"]] = slot["tokens_per_second"]
        if len(seen) == 3:
            return enough.set()

threading.Thread(target=watch, daemon=True).start()
for line in stream:
    if line.startswith(b"data: "):
        timings = json.loads(line[6:])["timings"]
        clock[timings["predicted_n"]] = timings["predicted_ms"]
    if enough.is_set() and max(seen) in clock:
        break
counts = sorted(seen)
print(json.dumps([[seen[b], (b - a) / (clock[b] - clock[a]) * 1000] for a, b in zip(counts, counts[1:])]))
"""


@pytest.mark.parametrize("build", BINARIES)
def test_the_numbers_are_the_servers_own(forky, build):
    port = int(build[1:])
    forky.configure("smol", f'binary = "{BINARIES[build]}"\nport = {port}\n[server]\nctx-size = 1024\nthreads = 1\n')
    forky.sh("systemctl start llamad@smol")
    ours, servers = zip(*json.loads(forky.sh(f"python3 - {port} '{json.dumps(NO_END)}'", stdin=COMPARE)), strict=True)
    assert ours == pytest.approx(servers, rel=0.05)
    time.sleep(1.6)
    before = metrics(forky).get("llamad_model_generated_tokens_total", 0)

    # Between two readings, and then with nobody looking before a restart.
    short = {"prompt": "Hello", "n_predict": 5, "logit_bias": NO_END}
    forky.http(port, "/completion", short)
    time.sleep(1.6)
    assert forky.status("smol")["tokens_per_second"] > 0
    forky.http(port, "/completion", short)
    forky.sh("systemctl restart llamad@smol; systemctl restart llamad")
    forky.http(port, "/completion", short)
    wait_for(lambda: metrics(forky)["llamad_model_generated_tokens_total"] == before + 15, 5)
    assert metrics(forky)["llamad_model_starts_total"] == 2


def test_viewers_share_one_reading_and_a_stuck_model_delays_no_other(forky):
    old = f'binary = "{BINARIES["b6441"]}"\n'  # it logs each request
    forky.serve("a", 6441, old)
    stuck = forky.serve("b", 8081)
    forky.sh(f"kill -STOP {stuck}")
    began = forky.sh("date +%s.%N").strip()
    watch = "timeout 5 varlinkctl call --more --json=short /run/llamad/llamad.sock io.llamad.Watch {} | wc -l"
    frames = forky.sh(f"for n in $(seq 10); do {watch} & done; wait; kill -CONT {stuck}").split()
    asked = forky.sh(f"journalctl --sync; journalctl -u llamad@a --since @{began} | grep -c 'GET /slots'")
    assert 3 <= int(asked) <= 4 and min(map(int, frames)) >= 4

"""A reload is a transaction, per model."""

import time

import pytest

from tests.support.hosts import BINARIES, MODEL, SMALL
from tests.support.waiting import wait_for

# With `fit`, the ledger leaves it to llama.cpp, so the load really fails.
TOO_LARGE = "port = 8080\n[server]\nctx-size = 20000000\nparallel = 1\nfit = true\n"


def settled(host, model):
    """Its process, once the daemon has done all that it is going to."""
    host.sh("systemctl reload llamad")
    wait_for(lambda: not host.sh("systemctl list-jobs --no-legend | grep llamad || true"))
    return host.pid_of(model)


def test_a_bad_file_changes_nothing_even_across_a_reboot(fresh):
    host = fresh("forky").install()
    host.write("/etc/llamad/llamad.toml", "[defaults.server]\ntemp = 0.25\n")
    pid = host.serve("qwen", 8080)
    host.sh("systemctl enable llamad@qwen")
    host.configure("qwen", 'port = 8080\n[server]\nctx-size = "lots"\n')
    host.write("/etc/llamad/llamad.toml", "[defaults.server\n")
    assert settled(host, "qwen") == pid
    for command in ("llamad status", "llamad-top", "journalctl --sync; journalctl -u llamad"):
        said = host.run(command).stdout
        assert "qwen.toml:4: llama-server refuses 'lots'" in said and "llamad.toml:1: not valid TOML" in said
    host.reboot()
    assert host.context_size(8080) == 512
    assert "refuses 'lots'" in host.show("llamad@qwen", "StatusText")
    host.configure("qwen", "port = 8080\n[server]\nctx-size = 256\n")
    wait_for(lambda: host.context_size(8080) == 256)
    assert host.http(8080, "/props")["default_generation_settings"]["params"]["temperature"] == 0.25
    assert host.status("qwen")["problem"] is None


def test_the_least_is_done(forky):
    pid, other = forky.serve("qwen", 8080), forky.serve("other", 8081)
    reloads = forky.reloads()
    for text in [
        f"# a comment\nport = 8080\n{SMALL}",
        "[server]\nt = 1\nc = '512'\nport = 8080\nmetrics = true\n",
        f'port = 8080\naliases = ["coder"]\ndrain-timeout = "1m"\nmlock = false\n{SMALL}',
    ]:
        forky.configure("qwen", text)
        assert settled(forky, "qwen") == pid
    forky.configure("qwen", "port = 8080\n[server]\nthreads = 1\n")
    forky.write("/etc/llamad/llamad.toml", "[defaults.server]\nc = 256\n")
    wait_for(lambda: forky.context_size(8080) == 256)
    assert settled(forky, "other") == other
    assert forky.reloads() == reloads  # config.ini carries all of that

    def logged_reloads():
        return forky.sh("journalctl --sync; journalctl _PID=1 -o cat").count("Reloading finished")

    before = logged_reloads()
    forky.sh(f"""for n in $(seq 20); do echo 'model = "{MODEL}"' >/etc/llamad/m$n.toml; done""")
    wait_for(
        lambda: sum(model["state"] == "stopped" and bool(model["url"]) for model in forky.status()["models"]) == 20
    )
    assert (logged_reloads() - before, forky.reloads() != reloads) == (1, True)


def test_check_says_what_saving_would_do_and_edit_checks_first(host):
    pid = host.serve("qwen", 8080)
    host.sh("cd /tmp; cp /etc/llamad/qwen.toml .; echo '# note' >>qwen.toml; grep -v port qwen.toml >new.toml")
    assert "saving would not restart qwen" in host.sh("llamad check /tmp/qwen.toml", user="alice")
    assert "saving would add the model new" in host.sh("llamad check /tmp/new.toml")
    host.sh("echo 'temp = 0.1' >>/tmp/qwen.toml; printf '[defaults]\\nmlock = true' >/tmp/llamad.toml")
    assert "saving would restart qwen" in host.sh("llamad check /tmp/llamad.toml; rm /tmp/llamad.toml")
    assert "saving would restart qwen" in host.sh("llamad check /tmp/qwen.toml")

    before = host.sh("chmod 640 /etc/llamad/qwen.toml; cat /etc/llamad/qwen.toml")
    refused = host.run("EDITOR='sed -i s/ctx-size/ctx-sise/' llamad edit qwen")
    assert (refused.returncode, "did you mean `ctx-size`?" in refused.stdout) == (1, True)
    assert "ctx-sise" in host.sh(f"cat {refused.stderr.split()[-1]}")
    assert (host.sh("cat /etc/llamad/qwen.toml"), host.pid_of("qwen")) == (before, pid)
    assert "that will restart qwen" in host.sh("EDITOR='sed -i s/512/256/' llamad edit qwen")
    wait_for(lambda: host.context_size(8080) == 256)
    assert host.sh("stat -c %a /etc/llamad/qwen.toml") == "640\n"


@pytest.mark.parametrize("build", BINARIES)
def test_stop_drains_on_every_build(forky, build):
    port = int(build[1:])
    forky.serve("qwen", port, f'binary = "{BINARIES[build]}"\n')
    stream = forky.stream(port, 150)
    forky.sh("systemctl stop llamad@qwen")
    assert stream.finish()["predicted_n"] == 150
    assert forky.show("llamad@qwen", "ActiveState") == "inactive"


# Reads nothing until the server has generated it all, and then takes its time.
SLOW_READER = """
import http.client, json, sys, time, urllib.request
connection = http.client.HTTPConnection("127.0.0.1", 8080)
body = {"prompt": "Once", "n_predict": 200, "n_probs": 400, "temperature": 0, "ignore_eos": True, "stream": True}
connection.request("POST", "/completion", json.dumps(body))
reply = connection.getresponse()
while any(slot["is_processing"] for slot in json.load(urllib.request.urlopen("http://127.0.0.1:8080/slots"))):
    time.sleep(0.2)
print(flush=True)
time.sleep(3)
print(reply.read().count(b'"stop":false'))
"""


def test_a_stop_waits_for_a_slow_reader_and_not_for_an_idle_connection(forky):
    forky.serve("qwen", 8080)
    forky.write("/tmp/reader.py", SLOW_READER)
    idle = forky.spawn("exec bash -c 'while exec 3<>/dev/tcp/127.0.0.1/8080; do sleep 0.5; done'")
    reader = forky.spawn("python3 /tmp/reader.py")
    reader.stdout.readline()
    forky.sh("systemctl stop llamad@qwen", timeout=30)
    assert reader.communicate()[0] == "200\n"
    idle.communicate()


def test_a_pending_restart_shows_and_a_stop_overrules_it(host):
    host.serve("qwen", 8080)
    stream = host.stream(8080, 300)
    host.configure("qwen", "port = 8080\n[server]\nctx-size = 256\n")
    wait_for(lambda: "restart pending" in host.sh("llamad status"))
    host.sh("systemctl stop llamad@qwen")
    assert stream.finish()["predicted_n"] == 300
    time.sleep(1.5)
    assert host.status("qwen")["state"] == "stopped"


def test_a_drain_ends_at_its_bound_and_a_start_waits_for_it(host):
    host.configure("qwen", 'port = 8080\ndrain-timeout = "1s"\n[server]\nthreads = 1\n')
    host.sh("systemctl start llamad@qwen")
    stream = host.stream(8080, 8000)
    host.sh("systemctl stop --no-block llamad@qwen; sleep 0.3; systemctl start llamad@qwen", timeout=20)
    assert stream.finish() is None and "Paris" in host.chat(8080)
    stream = host.stream(8080, 8000)
    host.sh("systemctl stop llamad@qwen", timeout=20)
    assert stream.finish() is None
    wait_for(lambda: host.show("llamad@qwen", "ActiveState") == "inactive")
    assert host.status("qwen")["problem"] is None


def test_a_version_that_does_not_come_up_is_rolled_back(host):
    old = host.serve("qwen", 8080)
    host.configure("qwen", TOO_LARGE)
    wait_for(lambda: (model := host.status("qwen"))["state"] == "idle" and model["pid"] != old)
    pid = host.pid_of("qwen")
    assert host.context_size(8080) == 512
    host.sh("touch /etc/llamad/qwen.toml; systemctl restart llamad")
    assert settled(host, "qwen") == pid
    assert "rolled back" in (problem := host.status("qwen")["problem"]) and "ran out of memory" in problem

    assert "ran out of memory" in host.run("llamad restart qwen").stderr
    wait_for(lambda: host.context_size(8080) == 512)
    host.configure("qwen", "port = 8080\n[server]\nctx-size = 256\n")
    wait_for(lambda: host.context_size(8080) == 256)
    assert host.status("qwen")["problem"] is None


def test_an_edit_to_a_taken_port_is_rolled_back(host):
    host.serve("qwen", 8080)
    host.sh("systemd-run --unit=rival python3 -m http.server -b 127.0.0.1 -d /var/empty 8071")
    try:
        wait_for(lambda: host.run("curl -s 127.0.0.1:8071").returncode == 0)
        host.configure("qwen", f"port = 8071\n{SMALL}")
        wait_for(lambda: "rolled back" in (host.status("qwen")["problem"] or ""))
        wait_for(lambda: host.context_size(8080) == 512)
        assert "port 8071 is taken" in host.status("qwen")["problem"]
    finally:
        host.sh("systemctl stop rival")


def test_a_deleted_file_drains_stops_and_leaves_nothing(host):
    host.serve("qwen", 8080)
    stream = host.stream(8080, 350)
    host.sh("rm /etc/llamad/qwen.toml")
    assert stream.finish()["predicted_n"] == 350
    wait_for(lambda: host.status("qwen") is None)
    assert host.sh("find /etc/systemd /var/lib/llamad /run/llamad -name '*qwen*'") == ""
    assert host.run("pgrep llama-server").returncode == 1


def test_the_ways_that_files_get_saved_stop_nothing(forky):
    forky.write("/etc/llamad/llamad.toml", "[defaults.server]\ntemp = 0.25\n")
    pid = forky.serve("qwen", 8080)
    saves = [
        "mv $F $F~; sleep 1; cp $F~ $F",
        "cp $F /tmp/f; : >$F; sleep 1; cat /tmp/f >$F",
        "cp $F /tmp/f; { head -n 1 /tmp/f; sleep 1; tail -n +2 /tmp/f; } >$F",
    ]
    for save in saves:
        for file in ("qwen", "llamad"):
            forky.sh(f"F=/etc/llamad/{file}.toml; {save}")
    forky.sh("rm -rf /etc/old /srv/linked; cp -a /etc/llamad /etc/new; mv /etc/llamad /etc/old; sleep 2.5")
    forky.sh("mv /etc/new /etc/llamad; sleep 0.5; mkdir /srv/linked; mv /etc/llamad/qwen.toml /srv/linked")
    forky.sh("ln -s /srv/linked/qwen.toml /etc/llamad; sleep 2.5")
    assert (forky.pid_of("qwen"), forky.status("qwen")["problem"]) == (pid, None)
    forky.sh("sed -i s/512/256/ /srv/linked/qwen.toml")  # both the new folder and the link's target are watched
    wait_for(lambda: forky.context_size(8080) == 256, 10)


def test_a_new_build_or_model_file_waits_for_the_next_start(forky):
    forky.sh(f"ln -sfn {BINARIES['b9222']} /srv/server; cp {MODEL} /srv/own.gguf")
    forky.configure("built", f'port = 8080\nmlock = true\nbinary = "/srv/server"\n{SMALL}')
    forky.configure("filed", f"port = 8081\n{SMALL}", "/srv/own.gguf")
    forky.sh("llamad start built filed")
    pids = [forky.pid_of("built"), forky.pid_of("filed")]
    forky.sh("echo 'broken =' >>/etc/llamad/built.toml")  # even its last good settings are translated afresh
    forky.sh(f"ln -sfn {BINARIES['b11669']} /srv/server; cp {MODEL} /srv/new.gguf; mv /srv/new.gguf /srv/own.gguf")
    wait_for(
        lambda: (
            [model["outdated"] for model in forky.status()["models"]]
            == ["/srv/server has changed", "/srv/own.gguf has changed"]
        )
    )
    assert [settled(forky, "built"), forky.pid_of("filed")] == pids
    forky.sh("llamad restart built filed")
    assert forky.sh(f"readlink /proc/{forky.pid_of('built')}/exe").strip() == BINARIES["b11669"]
    assert forky.status("built")["locked_bytes"] > 100 << 20
    assert [model["outdated"] for model in forky.status()["models"]] == [None, None]


def test_an_error_clears_once_its_file_is_whole(forky):
    forky.sh(f"head -c 9000000 {MODEL} >/srv/coming.gguf")
    forky.configure("qwen", "", "/srv/coming.gguf")
    wait_for(lambda: "cut short" in ((forky.status("qwen") or {}).get("problem") or ""))
    forky.sh(f"cp {MODEL} /srv/coming.gguf")
    wait_for(lambda: forky.status("qwen")["problem"] is None)


def test_a_directive_that_breaks_the_unit_cuts_no_stream(host):
    host.serve("qwen", 8080)
    stream = host.stream(8080, 200)
    host.configure("qwen", f'port = 8080\n{SMALL}[service]\nWorkingDirectory = "/typo"\n')
    assert stream.finish()["predicted_n"] == 200
    wait_for(lambda: (model := host.status("qwen"))["state"] == "idle" and "rolled back" in (model["problem"] or ""))


def test_two_running_models_trade_ports(forky):
    forky.serve("one", 8081)
    forky.serve("two", 8082)
    stream = forky.stream(8082, 200)
    forky.sh("sed -i 's/8081/80x2/; s/8082/8081/; s/80x2/8082/' /etc/llamad/*.toml")
    assert stream.finish()["predicted_n"] == 200
    wait_for(lambda: forky.context_size(8081) and forky.context_size(8082))
    assert [forky.http(port, "/v1/models")["data"][0]["id"] for port in (8081, 8082)] == ["two", "one"]


def test_a_file_name_that_is_not_utf8_does_not_end_the_watch(forky):
    forky.serve("qwen", 8080)
    forky.sh("touch /etc/llamad/$(printf 'caf\\351').txt; sleep 1; sed -i s/512/256/ /etc/llamad/qwen.toml")
    wait_for(lambda: forky.context_size(8080) == 256)


def test_a_drain_ends_when_its_reason_has_passed(forky):
    forky.configure("qwen", "port = 8080\n[server]\nctx-size = 5120\nthreads = 1\n")
    forky.sh("systemctl start llamad@qwen")
    pid, stream = forky.pid_of("qwen"), forky.stream(8080, 5000)
    undone = {
        "mv /etc/llamad/qwen.toml /tmp": "mv /tmp/qwen.toml /etc/llamad",
        "sed -i s/512/256/ /etc/llamad/qwen.toml": "sed -i s/256/512/ /etc/llamad/qwen.toml",
        "timeout 0.5 llamad pause || true": "llamad resume",
    }
    for change, undo in undone.items():
        forky.sh(change)
        wait_for(lambda: forky.status("qwen")["state"] == "draining")
        forky.sh(undo)
        wait_for(lambda: forky.status("qwen")["state"] in ("busy", "idle"), 5)
    assert (forky.pid_of("qwen"), forky.status("qwen")["problem"]) == (pid, None)
    assert "Paris" in forky.chat(9930) and stream.running


def test_check_says_that_a_url_would_stop_the_model(forky):
    forky.serve("qwen", 8080)
    forky.write("/tmp/qwen.toml", 'url = "http://127.0.0.1:1/v1"\n')
    assert "saving would stop qwen once its requests have finished" in forky.sh("llamad check /tmp/qwen.toml")
    forky.sh("mv /tmp/qwen.toml /etc/llamad")
    wait_for(lambda: (forky.status("qwen")["state"], forky.pid_of("qwen")) == ("remote", 0))

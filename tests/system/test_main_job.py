"""apt install llamad, systemctl start llamad@qwen, llamad-top."""

import json
import re
import time

from tests.support.hosts import MODEL, SMALL
from tests.support.waiting import wait_for

SERVING = 'Serving model "qwen" at http://127.0.0.1:8080/v1'


def test_from_three_lines_to_a_busy_dashboard(host):
    assert host.sh("ulimit -H -l").strip() == "8192"
    host.sh(
        f"""printf 'model = "{MODEL}"\\nport = 8080\\nmlock = true\\n' >/etc/llamad/qwen.toml && \\
        systemctl start llamad@qwen && curl -sf http://127.0.0.1:8080/health"""
    )
    assert "Paris" in host.chat(8080)
    assert host.http(8080, "/v1/models")["data"][0]["id"] == "qwen"
    assert f'Status: "{SERVING}"' in host.sh("systemctl status llamad@qwen")
    assert re.search(r"qwen +idle .* qwen +http://127.0.0.1:8080/v1", host.sh("llamad status"))
    locked = int(host.sh(f"grep VmLck /proc/{host.pid_of('qwen')}/status").split()[1])
    assert locked > 100_000

    host.sh("tmux new-session -d -s top -x 80 -y 24 llamad-top", user="alice")
    stream = host.stream(8080, 4000)

    def busy_screen():
        screen = host.sh("tmux capture-pane -p -t top", user="alice")
        return re.search(r"qwen +busy .*\d+ MiB +1/4 +[1-9]\d*\.\d", screen) and screen

    assert re.search(r"\d +decode .*\d+/8192 +[1-9]\d*\.\d", wait_for(busy_screen))
    host.sh("tmux send-keys -t top q", user="alice")
    wait_for(lambda: host.run("tmux has-session -t top", user="alice").returncode)
    assert re.search(r"qwen +busy .* 1/4", host.sh("llamad-top | cat", user="alice"))
    host.sh("pkill -x curl")
    stream.finish()

    host.sh("printf '[server]\\nctx-size = 2048\\n' >>/etc/llamad/qwen.toml")
    wait_for(lambda: host.context_size(8080) == 2048)


def test_start_works_with_the_daemon_stopped(host):
    host.sh("systemctl stop llamad")
    host.configure("qwen", "port = 8080\n")
    host.sh("systemctl start llamad@qwen")
    assert "Paris" in host.chat(8080)
    host.sh("systemctl stop llamad && systemctl stop llamad@qwen")
    assert host.show("llamad@qwen", "ActiveState") == "inactive"
    assert host.sh("llamad start qwen") == f"qwen: {SERVING}\n"


def test_an_edit_restarts_that_model_alone_and_cuts_no_stream(host):
    host.configure("one", "port = 8081\n" + SMALL)
    host.configure("two", "port = 8082\n" + SMALL)
    host.sh("llamad start one two")
    other = host.pid_of("two")
    stream = host.stream(8081, 200)
    host.configure("one", "port = 8083\n" + SMALL.replace("512", "256"))
    wait_for(lambda: host.status("one")["state"] == "draining")
    assert stream.finish()["predicted_n"] == 200
    wait_for(lambda: host.context_size(8083) == 256)
    assert host.pid_of("two") == other


def test_the_daemon_is_a_notify_service_with_a_watchdog(host):
    host.configure("qwen", "port = 8080\n")
    host.sh("llamad start qwen")
    assert (host.show("llamad", "Type"), host.show("llamad", "WatchdogUSec")) == ("notify", "30s")
    wait_for(lambda: host.show("llamad", "StatusText") == "1 model, 1 running")
    pid = host.pid_of("qwen")
    host.sh("systemctl restart llamad")
    assert host.status("qwen")["pid"] == pid
    fed = host.show("llamad", "WatchdogTimestampMonotonic")
    wait_for(lambda: host.show("llamad", "WatchdogTimestampMonotonic") != fed, 15)


def test_a_failed_load_says_why_at_once(host):
    host.configure("qwen", "port = 8080\n[server]\nctx-size = 20000000\nparallel = 1\nfit = true\n")
    began = time.monotonic()
    assert host.run("systemctl start llamad@qwen").returncode == 1
    assert time.monotonic() - began < 15
    cause = "ran out of memory while loading; lower ctx-size"
    # Some builds end with SIGSEGV here. That must not become a loop of restarts.
    wait_for(lambda: host.show("llamad@qwen", "ActiveState") == "failed")
    assert cause in host.show("llamad@qwen", "StatusText")
    assert cause in host.sh("journalctl --sync; journalctl -u llamad@qwen")
    assert cause in host.status("qwen")["problem"]
    again = host.run("llamad start qwen")
    assert (again.returncode, cause in again.stderr) == (1, True)


def test_a_start_that_cannot_work_is_refused_with_the_cause(host):
    host.configure("typo", "prot = 8080\n")
    host.configure("qwen", "port = 8080\n")
    for name, cause in [("typo", "typo.toml:2: unknown key `prot`; did you mean `port`?"), ("qwne", "mean `qwen`?")]:
        assert host.run(f"systemctl start llamad@{name}").returncode == 1
        assert cause in host.show(f"llamad@{name}", "StatusText")
    host.sh("systemctl start llamad@qwen")  # the bad file is not in its way


def test_another_program_on_the_port_is_not_taken_for_the_model(host):
    host.sh(f"systemd-run --unit=rival /opt/b7880/bin/llama-server -m {MODEL} -c 256 --port 8070")
    try:
        wait_for(lambda: host.context_size(8070))
        host.configure("qwen", 'port = 8070\nbinary = "/opt/b7880/bin/llama-server"\n')
        assert host.run("systemctl start llamad@qwen").returncode == 1
        assert "port 8070 is taken" in host.show("llamad@qwen", "StatusText")
    finally:
        host.sh("systemctl stop rival")


def test_a_lock_that_fails_is_reported(host):
    host.configure("qwen", 'port = 8080\nmlock = true\n[service]\nAmbientCapabilities = ""\n')
    assert "mlock failed" in host.sh("llamad start qwen")
    assert "mlock failed" in host.show("llamad@qwen", "StatusText")
    assert host.run("llamad status").returncode == 1


def test_a_model_with_no_port_has_a_private_socket(host):
    host.configure("qwen", SMALL)
    health = "curl -sf --unix-socket /run/llamad/models/qwen/server.sock http://model/health"
    host.sh(f"llamad start qwen && llamad restart qwen && {health}")
    assert host.run(health, user="alice").returncode != 0
    assert len(host.status("qwen")["slots"]) == 4


def test_anyone_reads_status_and_only_the_group_changes_things(host):
    host.configure("qwen", "port = 8080\n" + SMALL)
    host.sh("usermod -aG llamad bob")
    for verb in ("start qwen", "stop qwen", "restart qwen", "logs qwen", "reload"):
        refused = host.run(f"llamad {verb}", user="alice")
        assert (refused.returncode, "root or the group llamad" in refused.stderr) == (1, True)
    assert host.sh("llamad start qwen", user="bob") == f"qwen: {SERVING}\n"
    assert json.loads(host.sh("llamad status --json", user="alice"))["models"][0]["state"] == "idle"
    assert "listening on" in host.sh("journalctl --sync; runuser -u bob -- llamad logs qwen")
    assert host.sh("llamad check", user="alice") == "/etc/llamad/qwen.toml: ok\n"
    assert host.sh("llamad stop qwen", user="bob") == "qwen: Stopped\n"


def test_varlinkctl_introspects_and_calls(forky):
    forky.configure("qwen", "port = 8080\n" + SMALL)
    socket = "/run/llamad/llamad.sock"
    assert "io.llamad" in forky.sh(f"varlinkctl info {socket}")
    assert "method Start(" in forky.sh(f"varlinkctl introspect {socket} io.llamad")
    assert "method GetInfo(" in forky.sh(f"varlinkctl introspect {socket} org.varlink.service")
    started = json.loads(forky.sh(f"""varlinkctl call {socket} io.llamad.Start '{{"name": "qwen"}}'"""))
    assert started["model"]["url"] == "http://127.0.0.1:8080/v1"
    assert '"line"' in forky.sh(f"""varlinkctl call --more {socket} io.llamad.Logs '{{"name": "qwen"}}'""")
    refused = forky.run(f"""varlinkctl call {socket} io.llamad.Stop '{{"name": "qwen"}}'""", user="alice")
    assert "Permission denied" in refused.stderr


def test_show_prints_the_files_that_are_generated(host):
    host.configure("qwen", "port = 8080\nmlock = true\n")
    host.sh("systemctl reload llamad")
    shown = host.sh("llamad show qwen")
    assert host.sh("cat /var/lib/llamad/qwen/llama.cpp/config.ini") in shown
    assert host.sh("cat /etc/systemd/system/llamad@qwen.service.d/50-llamad.conf") in shown
    assert "LimitMEMLOCK=infinity" in shown


def test_service_directives_are_checked_and_applied(host):
    host.configure("qwen", '[service]\nCPUAfinity = "0"\nNice = "low"\nMemoryMax = "80%"\n')
    report = host.run("llamad check").stdout
    assert "qwen.toml:3: error: `CPUAfinity` is not" in report and "did you mean `CPUAffinity`?" in report
    assert "qwen.toml:4: error: systemd says" in report and "2 errors" in report
    specifiers = 'EnvironmentFile = "/srv/%i.env"\nBindReadOnlyPaths = "%E/hostname"\n'
    host.configure("qwen", f'[service]\nCPUAffinity = "0"\nNice = 5\nMemoryMax = "80%"\n{specifiers}')
    host.sh("touch /srv/qwen.env /etc/hostname; llamad start qwen")
    assert host.sh(f"ps -o ni= -p {host.pid_of('qwen')}").strip() == "5"


def test_directives_for_which_systemd_would_refuse_the_unit_leave_the_model_running(host):
    pid = host.serve("qwen", 8080)
    refused = 'WorkingDirectory = "~"' if host.suite == "forky" else 'PAMName = "login"\nKillMode = "process"'
    host.configure("qwen", f"port = 8080\n{SMALL}[service]\nNice = 1\n{refused}\n")
    host.sh("llamad reload || true")
    assert "systemd says" in host.status("qwen")["problem"] and host.pid_of("qwen") == pid
    assert host.suite != "forky" or "qwen.toml:8: error: systemd says: WorkingD" in host.run("llamad check").stdout


def test_directives_that_systemd_has_dropped(forky):
    forky.configure("qwen", "[service]\nCPUAccounting = true\n")
    assert "warning: this systemd has dropped `CPUAccounting`" in forky.sh("llamad check")
    forky.configure("qwen", '[service]\nMemoryLimit = "8G"\n')
    done = forky.run("llamad check")
    assert done.returncode == 1 and "use MemoryMax" in done.stdout

"""Crashes, hangs and broken surroundings."""

import json
import os
import random
import time

from tests.support.hosts import MODEL, SMALL
from tests.support.waiting import wait_for

KILL_DAEMON = "systemctl kill --kill-whom=main --signal=KILL llamad"


def wrapped(host, prelude):
    """A binary that does something first when it is started as a server."""
    script = f'#!/bin/sh\ncase "$*" in *--help*|*--version*) ;; *) {prelude} ;; esac\nexec {host.binary} "$@"\n'
    host.sh("cat >/srv/wrapped; chmod +x /srv/wrapped", stdin=script)
    return 'binary = "/srv/wrapped"\n'


def replaced(host, model, pid, seconds=30):
    wait_for(
        lambda: host.pid_of(model) not in (0, pid) and host.show(f"llamad@{model}", "SubState") == "running", seconds
    )
    return host.pid_of(model)


def test_a_crashed_model_restarts_with_backoff(host):
    pid = host.serve("qwen", 8080)
    for _ in range(3):
        host.sh(f"kill -SEGV {pid}")
        pid = replaced(host, "qwen", pid)
    log = host.sh("journalctl --sync; journalctl -u llamad -o cat -n 12")
    assert "it crashed (SIGSEGV)" in log and "crash 3 in a row; starting it again in 2 s" in log
    assert "Paris" in host.chat(8080)


def test_a_load_that_always_crashes_is_given_up(host):
    host.configure("qwen", wrapped(host, "kill -ILL $$"))
    assert host.run("systemctl start llamad@qwen").returncode == 1
    wait_for(lambda: host.show("llamad@qwen", "SubState") == "failed" and host.show("llamad@qwen", "NRestarts") == "1")
    time.sleep(1)
    assert host.show("llamad@qwen", "NRestarts") == "1"
    assert "instructions that this CPU lacks" in host.show("llamad@qwen", "StatusText")
    host.sh("systemctl restart llamad")
    assert "instructions that this CPU lacks" in host.status("qwen")["problem"]
    wrapped(host, "true")
    host.sh("systemctl start llamad@qwen")


def test_deliberate_restarts_never_trip_the_start_limit(host):
    host.serve("qwen", 8080)
    host.sh("for n in $(seq 8); do systemctl restart llamad@qwen; done")
    assert (host.status("qwen")["state"], host.show("llamad@qwen", "NRestarts")) == ("idle", "0")


def test_a_hung_model_is_restarted_and_a_long_prefill_is_not(forky):
    hung = forky.serve("hung", 8080)
    # In one batch on an old build, so that its main loop answers nothing until the end.
    options = "[server]\nthreads = 1\nctx-size = 8192\nbatch-size = 8192\n"
    forky.configure("slow", f'port = 6441\nbinary = "/opt/b6441/bin/llama-server"\n{options}')
    forky.sh("systemctl start llamad@slow")
    slow = forky.pid_of("slow")
    request = forky.spawn(f"""curl -s 127.0.0.1:6441/completion -d '{{"prompt": "{"one two " * 4000}"}}'""")
    forky.sh(f"kill -STOP {hung}")
    replaced(forky, "hung", hung, 60)
    assert "it stopped answering and did no work" in forky.sh("journalctl --sync; journalctl -u llamad -n 9")
    assert (request.poll(), forky.pid_of("slow"), forky.status("slow")["state"]) == (None, slow, "busy")
    forky.sh("systemctl stop --no-block llamad@slow; systemctl kill --signal=KILL llamad@slow")
    request.communicate()


def test_a_slow_load_outlasts_the_timeout_and_the_daemon(host):
    works = 'end=$(($(date +%s) + 6)); while [ "$(date +%s)" -lt $end ]; do :; done'
    host.configure("qwen", f"port = 8080\n{wrapped(host, works)}{SMALL}[service]\nTimeoutStartSec = 3\n")
    start = host.spawn("systemctl start llamad@qwen")
    pid = wait_for(lambda: host.pid_of("qwen"))
    host.sh("systemctl stop llamad")
    assert (start.communicate()[0], start.returncode) == ("", 0)
    host.sh("systemctl start llamad")
    assert (host.status("qwen")["state"], host.status("qwen")["pid"]) == ("idle", pid)


def test_a_full_disk_harms_nothing_and_the_edit_applies_later(forky):
    forky.sh("mount -t tmpfs -o size=1M,mode=755 tmpfs /var/lib/llamad")
    try:
        pid = forky.serve("qwen", 8080)
        forky.run("cat /dev/zero >/var/lib/llamad/.filler")
        forky.configure("qwen", "port = 8080\nmlock = true\n[server]\nctx-size = 256\n")
        wait_for(lambda: "No space left" in (forky.status("qwen")["problem"] or ""))
        assert forky.pid_of("qwen") == pid and "MEMLOCK" not in forky.sh("cat /etc/systemd/system/llamad@qwen*/*")
        forky.sh("rm /var/lib/llamad/.filler")
        wait_for(lambda: forky.context_size(8080) == 256)
    finally:
        forky.sh("systemctl stop llamad@qwen; umount -l /var/lib/llamad")


def test_corrupt_state_is_written_again(forky):
    pid = forky.serve("qwen", 8080)
    forky.configure("gone", "")
    forky.sh("systemctl reload llamad; systemctl stop llamad; rm /etc/llamad/gone.toml")
    forky.sh("for f in $(find /var/lib/llamad /run/llamad/runs -type f); do head -c 99 /dev/urandom >$f; done")
    forky.sh("systemctl start llamad")
    assert (forky.status("qwen")["pid"], forky.status("qwen")["problem"]) == (pid, None)
    assert "ctx-size = 512" in forky.sh("cat /var/lib/llamad/qwen/llama.cpp/config.ini")
    forky.configure("qwen", "port = 8080\n[server]\nctx-size = 256\n")
    wait_for(lambda: forky.context_size(8080) == 256)
    wait_for(lambda: "gone" not in forky.sh("ls /etc/systemd/system /var/lib/llamad"))


def test_a_file_that_does_not_open_stalls_no_other_model(forky):
    # A write lease makes each open() wait, as a dead mount does.
    forky.sh(f"cp {MODEL} /srv/stuck.gguf")
    hold = "import fcntl, signal; signal.signal(29, 1); f = open('/srv/stuck.gguf', 'r+'); fcntl.fcntl(f, 1024, 1)"
    holder = forky.spawn(f'exec python3 -c "{hold}; print(flush=True); signal.pause()"')
    try:
        holder.stdout.readline()
        for number in range(5):
            forky.configure(f"stuck{number}", "", "/srv/stuck.gguf")
        forky.serve("qwen", 8080)
        forky.configure("qwen", "port = 8080\n[server]\nctx-size = 256\n")
        wait_for(lambda: forky.context_size(8080) == 256, 10)
        wait_for(lambda: "reading its files has hung" in (forky.status("stuck4")["problem"] or ""))
        assert "has hung" in forky.run("llamad start stuck4").stderr
    finally:
        forky.sh("pkill -f '^python3 -c import fcntl'")
        holder.communicate()
    wait_for(lambda: forky.status("stuck3")["state"] == "stopped" and not forky.status("stuck3")["problem"])


def test_a_lost_bus_is_found_again(host):
    pid, daemon = host.serve("qwen", 8080), host.show("llamad", "MainPID")
    host.sh("systemctl stop dbus.socket dbus.service")
    assert host.status("qwen")["pid"] == pid
    host.configure("qwen", "port = 8080\nmlock = true\n" + SMALL)
    time.sleep(1)
    assert "Paris" in host.chat(8080)
    host.sh("systemctl start dbus.socket dbus.service")
    replaced(host, "qwen", pid)
    assert host.status("qwen")["locked_bytes"] > 0 and host.show("llamad", "MainPID") == daemon


def test_clients_that_never_read_stall_nobody(forky):
    pid = forky.serve("qwen", 8080)
    flood = """
import socket, subprocess
held = []
for _ in range(100):
    held.append(sock := socket.socket(socket.AF_UNIX))
    sock.connect("/run/llamad/llamad.sock")
    sock.setblocking(False)
    try:
        sock.send(b'{"method": "io.llamad.GetStatus"}\\0' * 3000)
    except OSError:
        pass
print(flush=True)
subprocess.run(["sleep", "20"])
"""
    forky.write("/srv/flood.py", flood)
    flooder = forky.spawn("exec runuser -u alice -- python3 /srv/flood.py")
    try:
        flooder.stdout.readline()
        assert forky.status("qwen")["pid"] == pid
        forky.sh("llamad restart qwen")
        assert flooder.poll() is None
    finally:
        forky.run("pkill -x sleep")
        flooder.communicate()


def test_random_edits_and_kills_cut_no_stream_and_converge(host):
    """LLAMAD_STEPS=200 is the full run."""
    rng = random.Random(f"{host.suite} {os.environ.get('LLAMAD_SEED', 1)}")
    ports = {"a": 8081, "b": 8082}
    bystander = host.serve("bystander", 8080)
    wanted = dict.fromkeys(ports, (512, False))
    texts = {name: f"port = {port}\n{SMALL}" for name, port in ports.items()}
    for name, port in ports.items():
        host.serve(name, port)
    streams, pids, doomed = [], {}, {}

    def converged(name):
        context, mlock = wanted[name]
        if host.show(f"llamad@{name}", "SubState") != "running" or host.context_size(ports[name]) != context:
            return False
        locked = host.run(f"grep VmLck /proc/{host.pid_of(name)}/status").stdout.split()[1:2] != ["0"]
        return locked == mlock

    def calm(name):
        """Wait until it serves what its file last asked for; it then keeps that process until its next edit."""
        if replaced_pid := doomed.pop(name, None):  # the status may still speak of an earlier rollback
            wait_for(lambda: host.pid_of(name) != replaced_pid, 60)
            wait_for(lambda: "rolled back" in host.run(f"llamad status {name}").stdout, 60)
        wait_for(lambda: converged(name), 60)
        pid = host.pid_of(name)
        assert pids.setdefault(name, pid) == pid, host.sh("journalctl -u llamad -o short-precise -n 40")

    for step in range(int(os.environ.get("LLAMAD_STEPS", 20))):
        name, action = rng.choice(list(ports)), rng.choice(["edit", "edit", "bad", "doomed", "comment", "kill", "kill"])
        print(time.strftime("%X"), step, name, action)
        if action != "kill":
            calm(name)
            streams = [stream for stream in streams if stream.running or not stream.finish()["predicted_n"]]
            if len(streams) < 3:
                streams.append(host.stream(ports[name], rng.randint(20, 80)))
        if action == "edit":
            wanted[name] = (
                rng.choice([size for size in (512, 768, 1024) if size != wanted[name][0]]),
                rng.random() < 0.5,
            )
            context, mlock = wanted[name]
            texts[name] = f"port = {ports[name]}\nmlock = {str(mlock).lower()}\n{SMALL.replace('512', str(context))}"
            del pids[name]
        if action == "doomed":
            host.configure(name, texts[name].split("[")[0] + f"[server]\nc = {20_000_000 + step}\nfit = false\n")
            doomed[name] = pids.pop(name)
        elif action != "kill":
            extra = {"bad": rng.choice(["oops =\n", 'seed = "x"\n', "no-such = 1\n"]), "comment": f"# {step}\n"}
            host.configure(name, texts[name] + extra.get(action, ""))
        if action == "kill" or rng.random() < 0.3:  # the second kind lands in the middle of a reload
            host.run(f"sleep {rng.random() / 4:.3f}; {KILL_DAEMON}")

    assert all(stream.finish() for stream in streams)
    for name in ports:
        calm(name)
        host.configure(name, texts[name])
    wait_for(lambda: host.run("systemctl reload llamad && llamad status").returncode == 0)
    for name in ports:
        calm(name)
        on_disk = f"cat /var/lib/llamad/{name}/llama.cpp/config.ini /etc/systemd/system/llamad@{name}.service.d/*"
        shown = [line for line in host.sh(f"llamad show {name}").splitlines() if line and not line.startswith("# /")]
        assert shown == list(filter(None, host.sh(on_disk).splitlines()))
        assert host.show(f"llamad@{name}", "NeedDaemonReload") == "no"
    assert host.pid_of("bystander") == bystander
    assert "Traceback" not in host.sh("journalctl -u llamad")


def test_a_stop_or_a_pause_early_in_a_load_is_no_crash(host):
    host.configure("a", SMALL)
    host.sh("systemctl reload llamad")
    for stop in ("systemctl stop llamad@a", "llamad pause; llamad resume; llamad stop a"):
        for delay in (0, 0.03):
            began = 'until [ "$(systemctl show --value -p MainPID llamad@a)" != 0 ]; do :; done'
            host.sh(f"systemctl start --no-block llamad@a; {began}; sleep {delay}; {stop}")
            wait_for(lambda: host.status("a")["state"] == "stopped", 5)
    assert "Paris" in host.chat(9930) and host.status("a")["counters"]["failures"] == 0


def test_a_start_that_a_pause_refused_is_forgotten_with_the_pause(forky):
    forky.configure("a", SMALL)
    assert "paused" in forky.run("llamad pause; systemctl start llamad@a || systemctl status llamad@a").stdout
    forky.sh("systemctl restart llamad; llamad resume; systemctl restart llamad")
    assert forky.status("a")["problem"] is None and "Paris" in forky.chat(9930)


def test_hundreds_of_names_come_and_go_and_many_start_at_once(shared):
    host = shared("bookworm")  # its bus allows 512 match rules and 128 open calls
    # The daemon follows a unit from its first job on. A stop makes one at little cost.
    for batch in range(2):
        names = " ".join(f"llamad@gone{batch}-{number}" for number in range(280))
        host.sh(f"systemctl stop {names}; systemctl restart --no-block {' '.join(names.split()[:24])}")
        wait_for(lambda: sum(event["level"] == "error" for event in host.status()["events"]) >= 24)
        wait_for(lambda: not host.sh("systemctl list-jobs --no-legend"))
        host.sh("systemctl reset-failed")
    host.configure("a", SMALL)
    host.sh("systemctl reload llamad")
    assert "Paris" in host.chat(9930, "--max-time 20")
    assert "Traceback" not in host.sh("journalctl -u llamad")


def test_poweroff_waits_for_a_stream_for_at_most_30_seconds(fresh):
    host = fresh("bookworm").install()
    host.serve("own", 8080)
    host.configure("behind", SMALL)
    host.sh("systemctl reload llamad")
    # Clients that do not read hold their models for as long as they like, and take no processor time.
    body = json.dumps({"prompt": "a", "n_predict": 150, "n_probs": 900, "ignore_eos": True, "stream": True})
    client = f"import urllib.request as u, time; r = u.urlopen('%s', {body.encode()})"
    client += "; open('/tmp/%s', 'w'); time.sleep(99)"
    for name, url in (("one", "8080/completion"), ("two", "9930/completion?model=behind")):
        host.write(f"/srv/{name}.py", client % (f"http://127.0.0.1:{url}", name))
        host.sh(f"systemd-run -p DefaultDependencies=no python3 /srv/{name}.py")
    wait_for(lambda: host.run("test -e /tmp/one -a -e /tmp/two").returncode == 0)
    began = time.monotonic()
    host.power_off()
    assert 25 < time.monotonic() - began < 30 + 5  # the rest of the shutdown takes a moment too

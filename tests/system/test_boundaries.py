"""What docs/security.md says that an ordinary user and a model cannot reach."""

from tests.support.hosts import SMALL
from tests.support.waiting import wait_for

CALL = "python3 -c \"import socket; socket.socket(socket.AF_UNIX).connect('{}')\"".format
OUT_OF_REACH = [
    "cat /etc/llamad/other.key",
    "cat /var/lib/llamad/other/secrets/api-keys",
    "cat /var/lib/llamad/other/launch.json",
    "cat /var/lib/llamad/far/launch.json",
    "cat /run/llamad/runs/other.json",
    "cat /run/credentials/llamad@other.service/api-keys",
    "ls /var/lib/llamad/other/contexts",
    "ls /run/llamad/contexts/other",
    "ls /run/llamad/conversations",
    "cat /home/bob/diary",
    "journalctl -q -u llamad@other | grep .",
    "touch /etc/llamad/new.toml",
    "touch /var/lib/llamad/one/llama.cpp/config.ini",
    "touch /etc/systemd/system/llamad@one.service.d/new.conf",
    "touch /var/cache/llamad-hub/new",
    "touch /run/llamad/paused.json",
    "systemctl --no-ask-password stop llamad@other",
    CALL("/run/llamad/models/other/server.sock"),
    CALL("/run/llamad/gateway/leases.sock"),
    "curl -sf 127.0.0.1:9930/props?model=other",
    "curl -sf -d {} '127.0.0.1:9930/slots/0?action=erase&model=one'",
    *(f"llamad {words}" for words in ("stop other", "pause", "reload", "logs other", "bench other -y", "pull a/b")),
]


def test_changes_keys_logs_contexts_and_homes_are_out_of_reach(host):
    host.sh("umask 077; echo secret-key >/etc/llamad/other.key")
    host.sh("echo private >~/diary", user="bob")
    host.configure("one", SMALL)
    host.configure("other", f'api-key-file = "other.key"\n{SMALL}')
    host.configure("far", 'url = "http://127.0.0.1:1"\napi-key-file = "other.key"\n', None)
    host.sh("systemctl reload llamad; systemctl start llamad@one llamad@other; journalctl --sync")
    reads = [command for command in OUT_OF_REACH if command.startswith(("cat", "ls", "journalctl", "python3"))]
    host.sh("\n".join(command for command in reads if "/run/credentials" not in command))  # they are there
    script = "\n".join(
        f"if ({command}) >/dev/null 2>&1; then echo {index}; fi" for index, command in enumerate(OUT_OF_REACH)
    )
    for done in (host.run(script, "alice"), host.inside("one", script)):
        assert not done.returncode and [OUT_OF_REACH[int(index)] for index in done.stdout.split()] == []
    seen = "llamad status --json; llamad metrics; cat /proc/*/cmdline /proc/*/environ; systemctl show 'llamad*'"
    seen += "; grep -r . /etc/systemd/system /run/llamad /var/lib/llamad"
    assert "secret-key" not in host.run(f"({seen}) 2>&1 | tr -cd '[:print:]'; true", "alice").stdout


def test_no_socket_of_systemd_takes_calls_from_a_sandbox_and_names_still_resolve(host):
    host.sh("mkdir -p /run/systemd/resolve; echo 'nameserver 127.0.0.53' >/run/systemd/resolve/stub-resolv.conf")
    host.configure("one", SMALL)
    host.sh("systemctl stop llamad-gateway")  # at boot, systemd-resolved comes before both
    host.sh("systemctl start llamad@one; curl -sf 127.0.0.1:9930/health")
    assert "io.systemd.DynamicUser" in host.sh("find /run/systemd -type s")
    for unit in ("llamad@one", "llamad-gateway"):
        inside = f"nsenter -m -t {host.show(unit, 'MainPID')}"
        sockets = "find /run/systemd -exec test -S {} ';' -print"  # -type does not look through a bind
        assert host.sh(f"{inside} {sockets}").split() == ["/run/systemd/notify"]
        assert "nameserver" in host.sh(f"{inside} cat /run/systemd/resolve/stub-resolv.conf")
    # The gateway's bind of that socket must outlast an upgrade of systemd, or it could name no successor.
    before = host.show("llamad-gateway", "MainPID")
    host.sh("systemctl daemon-reexec; systemctl reload llamad-gateway")
    wait_for(lambda: host.show("llamad-gateway", "MainPID") not in (before, "0"))
    assert host.show("llamad-gateway", "NRestarts") == "0"

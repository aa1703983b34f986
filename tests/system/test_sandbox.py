"""What a model can reach, and what it cannot."""

import re
import subprocess

import pytest

from tests.support.hosts import MODEL, SMALL
from tests.support.waiting import wait_for


@pytest.mark.parametrize("extra", ["", "mlock = true\n", 'mlock = true\nuser = "alice"\nport = 80\n'])
def test_exposure_is_two_or_lower(host, extra):
    host.configure("qwen", extra)
    host.sh("systemctl reload llamad")
    verdict = host.sh("systemd-analyze security llamad@qwen | tail -n 1")
    assert float(re.search(r": (\d+\.\d)", verdict)[1]) <= 2.0


def test_everything_under_a_closed_home_works_and_nothing_else_of_it_shows(host):
    host.sh(
        """
        cd ~
        rm -rf llama hub extras
        mkdir -p llama/bin llama/lib hub/blobs hub/snapshots/main extras
        cp /opt/b9222/bin/llama-server llama/bin
        cp -a /opt/b9222/lib/lib*.so* llama/lib
        for n in 1 2; do
            cp /srv/models/split-0000$n-of-00002.gguf hub/blobs/blob$n
            ln -s ../../blobs/blob$n hub/snapshots/main/m-0000$n-of-00002.gguf
        done
        cp /srv/models/lora.gguf /srv/models/mmproj.gguf extras
        ln -s /srv/models/smollm2*.gguf extras/draft.gguf
        echo '{# mine #}{% for m in messages %}{{ m.content }}{% endfor %}' >extras/chat.jinja
        for folder in . llama/bin llama/lib hub/blobs extras; do echo private >$folder/diary.txt; done
        """,
        user="alice",
    )
    home = "/home/alice"
    common = f'binary = "{home}/llama/bin/llama-server"\n{SMALL}'
    seeing = f'mmproj = "{home}/extras/mmproj.gguf"\nlora = "{home}/extras/lora.gguf"\n'
    seeing += f'chat-template-file = "{home}/extras/chat.jinja"\n'
    shards = f"{home}/hub/snapshots/main/m-00001-of-00002.gguf"
    host.configure("seeing", f"port = 8080\n{common}{seeing}", shards)
    host.configure("drafting", f'port = 8081\n{common}model-draft = "{home}/extras/draft.gguf"\n', shards)
    host.sh("systemctl start llamad@seeing llamad@drafting")

    props = host.http(8080, "/props")
    assert props["modalities"]["vision"] and props["chat_template"].startswith("{# mine #}")
    assert len(host.http(8080, "/lora-adapters")) == 1
    assert "Paris" in host.chat(8081)
    visible = host.inside("seeing", "find /home /root -type f").stdout
    assert "m-00002-of-00002.gguf" in visible and "diary" not in visible and "draft" not in visible
    host.sh("rm -r ~/hub ~/llama", user="alice")
    host.sh("systemctl stop llamad@seeing")
    assert host.show("llamad@seeing", "Result") == "success"


def test_a_closed_folder_outside_home_and_a_moved_build(host):
    host.sh(
        f"""
        rm -rf '/srv/my: 100% disk'; mkdir -m 700 '/srv/my: 100% disk'; cd '/srv/my: 100% disk'
        cp {MODEL} m.gguf; echo private >diary.txt
        mkdir -p "/root/o'brien 5%"; cp -a /opt/b9222/bin/llama-server /opt/b9222/lib/lib*.so* "/root/o'brien 5%"
        ln -sfn "$PWD/m.gguf" /srv/link.gguf
        """
    )
    host.configure("qwen", f'port = 8080\nbinary = "/root/o\'brien 5%/llama-server"\n{SMALL}', "/srv/link.gguf")
    host.sh("systemctl start llamad@qwen")
    assert "Paris" in host.chat(8080)
    assert host.inside("qwen", "cat /srv/my*/diary.txt").stdout == ""


def test_a_private_model_runs_with_the_user_that_check_suggests(host):
    host.sh(f"install -m 600 {MODEL} ~/private.gguf; echo private >~/diary.txt", user="alice")
    host.sh("usermod -aG llamad alice")
    neighbour = host.spawn("exec runuser -u alice -- sleep 60")
    try:
        host.configure("qwen", "port = 8080\n", "/home/alice/private.gguf")
        report = host.run("llamad check").stdout
        assert "may not read /home/alice/private.gguf (mode 0600, owner alice)" in report
        assert 'fix: add user = "alice"' in report
        host.configure("qwen", f'port = 8080\nuser = "alice"\n{SMALL}', "~/private.gguf")
        host.sh("systemctl start llamad@qwen")
        assert "Paris" in host.chat(8080)
        assert host.inside("qwen", "id -un; ls -A /home/alice").stdout.split() == ["alice", "private.gguf"]
        sleeper = host.sh("pgrep -x sleep").split()[0]
        assert host.inside("qwen", f"cat /proc/{sleeper}/root/home/alice/diary.txt").returncode != 0
        assert "not running" in host.inside("qwen", "llamad stop qwen").stderr
    finally:
        host.sh("gpasswd -d alice llamad; pkill -x sleep")
        neighbour.communicate()


def test_keys_stay_with_their_model(host):
    host.write("/etc/llamad/one.key", "\ufeff# a comment\r\nsecret-one \r\n\r\n")
    host.configure("one", f'port = 8081\nhost = "0.0.0.0"\napi-key-file = "one.key"\n{SMALL}')
    host.configure("two", f'port = 8082\n{SMALL}api-key = "secret-two"\nhf-token = "secret-hub"\n')
    host.sh("chmod 600 /etc/llamad/one.key /etc/llamad/two.toml; systemctl start llamad@one llamad@two")
    assert "Paris" in host.chat(8081, "-H 'Authorization: Bearer secret-one'")
    assert "Paris" in host.chat(8082, "-H 'Authorization: Bearer secret-two'")
    assert host.context_size(8081) is None and host.context_size(8082) is None
    assert len(host.status("one")["slots"]) == 4

    places = "/etc/llamad /etc/systemd /var/lib/llamad /run/llamad /run/systemd/transient /run/credentials"
    search = f"grep -rsaoh 'secret-[oth][a-z]*' {places} /proc/[0-9]*/cmdline /proc/[0-9]*/root/run/credentials || true"
    assert host.sh(search, user="alice") == ""
    assert set(host.inside("two", search).stdout.split()) == {"secret-two"}
    assert "secret-" not in host.sh("systemctl show llamad@one llamad@two; llamad show two; journalctl -u 'llamad*'")

    host.write("/etc/llamad/one.key", "secret-new\n")
    wait_for(lambda: host.run("curl -sf -H 'Authorization: Bearer secret-new' 127.0.0.1:8081/props").returncode == 0)
    host.sh("rm /etc/llamad/one.key; systemctl stop llamad@one")


def test_a_model_cannot_control_llamad_or_change_its_own_options(host):
    host.configure("qwen", "port = 8080\n" + SMALL)
    host.sh("systemctl start llamad@qwen")
    hook_call = (
        "import sys; sys.path.insert(0, '/usr/lib/llamad'); from llamad.control.client import *; "
        "Client('/run/llamad/hooks/hooks.sock', HOOKS).call('Ended', name='qwen', counters={})"
    )
    assert "PermissionDenied" in host.inside("qwen", f'python3 -c "{hook_call}"').stderr
    assert host.inside("qwen", "test -e /run/llamad/llamad.sock").returncode == 1
    assert host.inside("qwen", "echo >>/var/lib/llamad/qwen/llama.cpp/config.ini").returncode != 0
    assert host.sh("grep -c 0100007F:1F90.00000000:0000 /proc/net/tcp").strip() == "1"  # loopback only


def test_root_runs_nothing_of_a_users(host):
    script = f'#!/bin/sh\n[ "$(id -u)" != 0 ] || exit 9\nexec {host.binary} "$@"\n'
    host.sh("cat >~/server && chmod 755 ~/server", user="alice", stdin=script)
    # A library that ends every process of root that loads it.
    source = "#include <unistd.h>\n__attribute__((constructor)) static void f(void) { if (!geteuid()) _exit(9); }"
    library = f"/proc/{host.pid}/root/srv/no-root.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    host.configure("qwen", f'binary = "/home/alice/server"\n{SMALL}[env]\nLD_PRELOAD = "/srv/no-root.so"\n')
    host.sh("llamad check && systemctl start llamad@qwen && systemctl stop llamad@qwen")
    assert host.show("llamad@qwen", "Result") == "success"


def test_a_link_does_not_open_another_users_home(host):
    host.sh(f"cp {MODEL} ~/own.gguf", user="bob")
    host.sh(f"rm -f ~/m.gguf; cp {MODEL} ~/m.gguf", user="alice")
    host.configure("qwen", SMALL, "/home/alice/m.gguf")
    host.sh("systemctl reload llamad")
    host.sh("ln -sf /home/bob/own.gguf ~/m.gguf", user="alice")
    assert "/home/bob, which is closed to alice" in host.run("llamad check").stdout
    assert host.run("systemctl start llamad@qwen").returncode == 1
    assert "has become a link" in host.show("llamad@qwen", "StatusText")

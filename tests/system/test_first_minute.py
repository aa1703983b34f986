"""add, import, pull and doctor, from the installed package."""

import json

import pytest

from tests.support.hosts import CHECKOUT, MODEL
from tests.support.waiting import wait_for

ASK = """curl -sS http://127.0.0.1:{port}/v1/chat/completions -d '{{"model": "{name}", "temperature": 0,
    "max_tokens": 20, "messages": [{{"role": "user", "content": "What is the capital of France?"}}]}}'"""


def test_a_private_model_and_build_in_a_home_answer_after_one_command(host):
    build = "mkdir -p ~/llama.cpp/build/bin ~/models; ln -sf /opt/b7880/bin/llama-server ~/llama.cpp/build/bin"
    host.sh(f"{build}; install -m 600 {MODEL} ~/models/smol.gguf", user="alice")
    host.sh("mkdir -p ~/bin; echo 'PATH=~/llama.cpp/build/bin:$PATH' >>~/.profile", user="alice")
    try:
        assert "with sudo" in host.run("llamad add smol ~/models/smol.gguf", user="alice").stderr
        said = host.sh("cd /home/alice/models; SUDO_USER=alice llamad add smol '~/models/smol.gguf' -- -t 1")
        assert 'user = "alice"' in said and '"/home/alice/llama.cpp/build/bin/llama-server"' in said
        command = next(line for line in said.splitlines() if "curl" in line)
        assert json.loads(host.sh(command.replace('"messages"', '"max_tokens": 3, "messages"'), "alice"))["choices"]
    finally:
        host.sh("rm -r ~/llama.cpp ~/models; sed -i '$d' ~/.profile", user="alice")


SERVER = f"/usr/bin/llama-server -m {MODEL} -c 512 -t 1"
SETUPS = {
    "run.sh": (f"#!/bin/sh\nPORT=8091\nexec {SERVER} --no-mmap -fa --alias a --port $PORT\n", 8091, "anything"),
    "old.service": (f"[Service]\nUser=bob\nEnvironment=P=8092\nExecStart={SERVER} -a a --port ${{P}}\n", 8092, "a"),
    "preset.ini": (f"[*]\nport = 8093\nc = 512\nt = 1\n[org/a:Q8_0]\nm = {MODEL}\n", 8093, "org/a:Q8_0"),
    "swap.yaml": (f'models:\n  "a:latest":\n    cmd: {SERVER} --port ${{PORT}}\n    ttl: 60\n', 9930, "a:latest"),
}


@pytest.mark.parametrize("file", SETUPS)
def test_an_imported_setup_serves_its_old_clients(forky, file):
    text, port, name = SETUPS[file]
    forky.write(f"/tmp/{file}", text)
    said = forky.sh(f"llamad import /tmp/{file} --out /etc/llamad 2>&1; llamad check; systemctl reload llamad")
    for line in said.splitlines():
        if line.startswith("To run at boot: sudo "):
            forky.sh(line.partition("sudo ")[2])
    wait_for(lambda: forky.run(f"curl -s 127.0.0.1:{port}/health").returncode == 0)
    assert "Paris" in forky.sh(ASK.format(port=port, name=name))


def test_a_download_is_unprivileged_and_shared_and_a_start_then_needs_no_network(host):
    host.write("/srv/hub.py", (CHECKOUT / "tests/support/hub.py").read_text())
    host.sh("mkdir -p /srv/hub; cd /srv/hub; for f in /srv/models/split-* /srv/models/mmproj.gguf; do ln -sf $f; done")
    host.sh("systemd-run --unit=hub python3 /srv/hub.py /srv/hub 8099")
    try:
        wait_for(lambda: host.run("curl -s 127.0.0.1:8099").returncode == 0)
        text = (
            'hf = "org/gated"\n[server]\nc = 512\nhf-token = "hf_right"\n[env]\nHF_ENDPOINT = "http://127.0.0.1:8099"'
        )
        host.configure("one", text, None)
        assert "group llamad" in host.run("llamad pull one", user="alice").stderr
        host.sh("systemctl start llamad@one")
    finally:
        host.sh("systemctl stop hub")
    folder = "/var/cache/llamad-hub/models/org/gated"
    assert host.sh(f"stat -c %U {folder}/*").split() == ["llamad-pull"] * 3
    assert (
        host.inside("one", f"touch {folder}/x").returncode
        and host.run(f"grep -r hf_right {folder}/../../..").returncode
    )
    assert "It fits" in host.sh("llamad add two org/gated -- -c 512; systemctl stop llamad@one")
    assert "Paris" in host.sh(ASK.format(port=9930, name="two"))
    assert host.http(9930, "/props?model=two")["modalities"]["vision"]
    host.sh("llamad stop two; llamad pull --remove org/gated")
    assert "Nothing" in host.sh("llamad pull --list", user="alice")


def test_doctor_finds_each_fault_and_gives_its_fix(forky):
    assert forky.sh("llamad doctor").count(": ok") == 7
    forky.sh(
        """
        mkdir -p /etc/llama.cpp /opt/broken; touch /etc/llama.cpp/config.ini
        cp /opt/b9222/bin/llama-server /opt/broken
        systemd-run --unit=ollama python3 -m http.server -b 127.0.0.1 -d /var/empty 8094
        """
    )
    forky.configure("open", 'port = 8094\nhost = "0.0.0.0"\nallow-anonymous = true\n')
    forky.configure("broken", 'binary = "/opt/broken/llama-server"\n')
    try:
        wait_for(lambda: forky.run("curl -s 127.0.0.1:8094").returncode == 0)
        done = forky.run("llamad doctor")
    finally:
        forky.sh("systemctl stop ollama; rm -r /opt/broken")
    expected = ["holds port 8094", "open is open on 0.0.0.0", "config.ini is hidden", "disable --now ollama.service"]
    assert done.returncode == 1 and all(
        part in done.stdout for part in [*expected, "broken.toml:2", "its libraries"]
    ), done.stdout
    forky.sh("rm /etc/llamad/*.toml; mv /usr/bin/llama-server /usr/bin/away")
    try:
        assert "there is none; `apt install llama.cpp-tools`" in forky.run("llamad doctor").stdout
    finally:
        forky.sh("mv /usr/bin/away /usr/bin/llama-server")

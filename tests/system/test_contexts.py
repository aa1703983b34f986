"""Saved conversations in the real sandbox."""

import base64
import json
import os
import random
import re
from functools import partial
from pathlib import Path

import pytest

from tests.support import household, shapes
from tests.support.hosts import BINARIES, MODEL, SMALL
from tests.support.household import Chat, letters
from tests.support.waiting import wait_for

PROMPT = random.Random(1).choices(range(3, 280), k=2600)


def go_on(host, prompt, name="a", port=9930):
    body = {
        "model": name,
        "prompt": prompt,
        "n_predict": 6,
        "temperature": 0,
        "ignore_eos": True,
        "return_tokens": True,
    }
    reply = host.http(port, "/completion", body | {"grammar": "root ::= [a-z ]+"})
    return reply["tokens"], reply["timings"]["cache_n"]


def two_models(host, top="", model=MODEL):
    host.configure("a", f"{top}[server]\nctx-size = 4096\nthreads = 1\n", model)
    host.configure("b", SMALL)
    host.write("/etc/llamad/llamad.toml", "[limits]\nmax-loaded = 1\n")
    host.sh("systemctl reload llamad")


def test_a_saved_conversation_is_private_and_outlives_the_daemon(host):
    two_models(host)
    go_on(host, PROMPT[:200])
    go_on(host, [5], "b")
    (file,) = host.sh("find /run/llamad/contexts /var/lib/llamad/*/contexts -type f ! -name '*.TAG'").split()
    assert host.sh(f"stat -c '%U %a' {file}; stat -f -c %T {file}").split() == ["root", "600", "tmpfs"]
    assert host.run(f"cat {file}", user="alice").returncode and host.inside("b", f"ls {file}").returncode
    host.sh("systemctl restart llamad")
    assert go_on(host, [*PROMPT[:200], 7])[1] == 200

    # Even where the route is open, a client can neither make a file nor find one.
    host.write("/etc/llamad/llamad.toml", "[limits]\nmax-loaded = 1\n[gateway]\nallow-changes = true\n")
    body = json.dumps({"model": "a", "filename": "mine"})
    host.run(f"systemctl reload llamad; sleep 0.2; curl -s '127.0.0.1:9930/slots/0?action=save' -d '{body}'")
    assert not host.sh("find /run/llamad /var/lib/llamad -name mine")
    assert host.inside("a", "ls /var/lib/llamad/a/contexts || ls /run/llamad/contexts/a").returncode
    go_on(host, [5], "b")
    assert host.status("a")["kept_contexts"] == 1
    stray = "/var/lib/llamad/a/contexts/" + "0" * 32
    host.sh(f"touch {stray}; systemd-tmpfiles --boot --remove --clean --prefix=/var/lib/llamad")
    assert host.sh("ls /var/lib/llamad/a/contexts").split() == ["CACHEDIR.TAG"]
    host.sh("rm /etc/llamad/a.toml")
    left = "find /run/llamad/contexts /var/lib/llamad -path '*/a/*' || echo 'a folder went away under it'"
    wait_for(lambda: not host.sh(left))


def post_on(host):
    return lambda path, body: host.sh(f"curl -sS --fail-with-body -d @- 127.0.0.1:9930{path}", stdin=json.dumps(body))


KINDS = {
    "dense": (partial(shapes.dense, layers=2), ""),
    "window": (partial(shapes.sliding_window, layers=6), ""),
    "hybrid": (partial(shapes.hybrid, layers=4), ""),
    "draft": (partial(shapes.dense, layers=2), 'model-draft = "/srv/kind.gguf"\n'),
}


@pytest.mark.parametrize("kind", KINDS)
def test_random_chats_on_the_newest_build_outlast_restarts_of_everything(forky, kind):
    write_model, more = KINDS[kind]
    shapes.with_weights(write_model(Path(f"/proc/{forky.pid}/root/srv/kind.gguf")))
    for name, top in (("a", ""), ("b", ""), ("fresh", "keep-context = false\n")):
        forky.configure(name, top + household.SERVER + more, "/srv/kind.gguf")
    forky.write("/etc/llamad/llamad.toml", "[limits]\nmax-loaded = 1\n")
    forky.sh("systemctl reload llamad; systemctl start llamad@fresh")
    commands = ["restart llamad", "restart llamad-gateway", "try-restart llamad@a"]
    upsets = [partial(forky.sh, f"systemctl {command}") for command in commands]
    household.live_a_day(post_on(forky), len(kind), int(os.environ.get("LLAMAD_STEPS", 16)), upsets)
    assert "cache-ram = 0" in forky.sh("llamad show a") and not forky.status("a")["keeping_limited"]

    system = letters(1500, 1)  # much longer than the window
    agent = Chat(post_on(forky), system=system)
    for turn in range(4):
        agent.say(letters(200, 10 + turn))
    Chat(post_on(forky), "b").say("hi")
    # These two kinds go back to the server's last checkpoint within the shared start.
    assert Chat(post_on(forky), system=system).say(letters(200, 3)) < (600 if kind in ("window", "hybrid") else 300)


def test_the_newest_build_keeps_a_conversation_about_a_picture(forky):
    two_models(forky)
    forky.sh("""echo 'mmproj = "/srv/models/mmproj.gguf"' >>/etc/llamad/a.toml; systemctl reload llamad""")
    picture = base64.b64encode(b"P6 32 32 255\n" + random.Random(1).randbytes(3 * 32 * 32)).decode()
    parts = [{"type": "image_url", "image_url": {"url": f"data:image/x-portable-pixmap;base64,{picture}"}}]
    chat = Chat(post_on(forky))
    assert chat.say([*parts, {"type": "text", "text": letters(200, 1)}]) > 100
    go_on(forky, [5], "b")
    assert chat.say("And?") < 20


@pytest.mark.parametrize("build", ["b9222", "b11669"])
@pytest.mark.parametrize("kind", [shapes.sliding_window, shapes.hybrid])
def test_checkpoints_are_as_large_as_fit_says_and_fewer_where_ram_is_short(forky, kind, build):
    shapes.with_weights(kind(Path(f"/proc/{forky.pid}/root/srv/kind.gguf")))
    text = f'binary = "{BINARIES[build]}"\n[server]\nctx-size = 4096\nthreads = 1\nverbose = true\n'
    forky.configure("a", text, "/srv/kind.gguf")
    forky.write("/etc/llamad/llamad.toml", '[limits]\nram = "500M"\n')
    forky.sh("systemctl reload llamad")
    expected = json.loads(forky.sh("llamad fit --json a"))["checkpoint_bytes"] / (4 * 32) / 2**20
    go_on(forky, PROMPT)
    log = forky.sh(f"journalctl --sync; journalctl _PID={forky.pid_of('a')} | grep 'created context checkpoint'")
    most, size = re.findall(r" of (\d+) .*size = ([\d.]+) MiB", log)[-1]
    assert (most, float(size)) == ("4", pytest.approx(expected, rel=0.01))


def test_on_its_own_port_it_takes_asking_and_then_survives_an_edit(forky):
    two_models(forky, "port = 8080\n")
    assert "slot-save-path" not in forky.sh("llamad show a")
    two_models(forky, "port = 8080\nkeep-context = true\n")
    forky.sh("systemctl start llamad@a")
    go_on(forky, PROMPT[:200], port=8080)
    forky.sh("echo 'temp = 0.1' >>/etc/llamad/a.toml")
    wait_for(lambda: (found := forky.status("a"))["counters"]["starts"] == 2 and found["state"] == "idle")
    assert go_on(forky, [*PROMPT[:200], 7], port=8080)[1] == 200
    go_on(forky, PROMPT[300:400])
    go_on(forky, PROMPT[500:600], port=8080)  # the server moves the gateway's conversation out of its slot
    assert go_on(forky, [*PROMPT[300:400], 7])[1] == 100


def test_a_conversation_is_not_restored_under_an_override_of_the_unit(forky):
    two_models(forky)
    go_on(forky, PROMPT[:200])
    go_on(forky, [5], "b")
    assert forky.status("a")["kept_contexts"] == 1
    override = "[Service]\nEnvironment=LLAMA_ARG_ROPE_FREQ_BASE=5000\n"
    forky.write("/etc/systemd/system/llamad@a.service.d/override.conf", override)
    forky.sh("systemctl daemon-reload")
    assert go_on(forky, PROMPT[:200])[1] == 0
    go_on(forky, [5], "b")
    assert go_on(forky, [*PROMPT[:200], 7])[1] == 200  # one that was made under the override is fine

"""One file on four builds of llama.cpp, and values that arrive exactly."""

import json
import random

import pytest
import tomli_w

from tests.support.hosts import BINARIES, MODEL

# Each spelled as only some builds know it. The host file alone says which binary runs.
OLD_NAMES = f"""
port = 8080
mlock = true
[server]
c = 1024
np = 1
threads = 1
no-mmap = true
fa = true
ngl = "all"
md = "{MODEL}"
draft-max = 5
draft-p-min = 0.1
no-webui = true
temp = 0.25
lora-scaled = ["/srv/models/lora.gguf", 0.5]
reasoning-budget = 0
"""
NEW_NAMES = f"""
port = 8080
[server]
ctx_size = 1024
parallel = 1
threads = 1
load-mode = "mlock"
flash-attn = "on"
n-gpu-layers = "all"
spec-type = "draft-simple"
spec-draft-model = "{MODEL}"
spec-draft-n-max = 5
spec-draft-p-min = 0.1
ui = false
temperature = 0.25
lora-scaled = "/srv/models/lora.gguf:0.5"
reasoning = "off"
fit = "off"
"""
AWKWARD = "a b  %i %% $HOME ${X} $$ ; # \"q\" 'q' \\ \\n `x` é 模型 🦙"


def use_build(host, build):
    host.write("/etc/llamad/llamad.toml", f'[defaults]\nbinary = "{BINARIES[build]}"\n')


def process_words(host, model, file):
    script = (
        f"python3 -c \"import json; print(json.dumps(open('/proc/{host.pid_of(model)}/{file}', newline='').read()))\""
    )
    return json.loads(host.sh(script)).split("\0")[:-1]


@pytest.mark.parametrize("build", BINARIES)
def test_the_same_file_runs_on_every_build(forky, build):
    use_build(forky, build)
    forky.configure("old", OLD_NAMES)
    forky.sh("systemctl start llamad@old")
    pid = forky.pid_of("old")
    assert forky.sh(f"readlink /proc/{pid}/exe").strip() == BINARIES[build]
    assert forky.status("old")["locked_bytes"] > 100 << 20
    assert MODEL not in forky.sh(f"cat /proc/{pid}/maps")  # not mapped
    assert forky.http(8080, "/props")["default_generation_settings"]["params"]["temperature"] == 0.25
    assert forky.context_size(8080) == 1024
    assert forky.run("curl -sf --compressed http://127.0.0.1:8080/").returncode != 0
    assert [adapter["scale"] for adapter in forky.http(8080, "/lora-adapters")] == [0.5]
    timings = forky.http(8080, "/completion", {"prompt": "1, 2, 3, 4,", "n_predict": 30, "temperature": 0})["timings"]
    assert timings["draft_n_accepted"] > 10
    assert "Paris" in forky.chat(8080)

    forky.configure("old", NEW_NAMES)
    forky.sh("systemctl reload llamad && systemctl restart llamad@old")
    assert forky.status("old")["locked_bytes"] > 100 << 20
    timings = forky.http(8080, "/completion", {"prompt": "1, 2, 3, 4,", "n_predict": 30, "temperature": 0})["timings"]
    assert timings["draft_n_accepted"] > 10


@pytest.mark.parametrize("build", BINARIES)
def test_live_speed_agrees_with_the_server(forky, build):
    use_build(forky, build)
    port = int(build[1:])  # old and new builds cannot hand over a port that has just streamed
    forky.configure("qwen", f"port = {port}\n[server]\nctx-size = 1024\nthreads = 1\n")
    forky.sh("systemctl start llamad@qwen")
    stream = forky.stream(port, 150)
    seen = []
    while stream.running:  # the speed changes with the machine's load, and the server gives only its average
        seen += filter(None, [forky.status("qwen")["tokens_per_second"]])
    assert 0.6 * min(seen) < stream.finish()["predicted_per_second"] < 1.6 * max(seen)


def test_what_a_build_cannot_do_is_an_error(forky):
    forky.configure("old", f'binary = "{BINARIES["b6441"]}"\n[server]\ncache-ram = 512\nreasoning-budget = 100\n')
    forky.configure("new", "[server]\nctx-size-draft = 512\n")
    report = forky.run("llamad check").stdout
    assert "old.toml:4: error: this build of llama-server has no option `cache-ram`" in report
    assert "old.toml:5: error: llama-server refuses '100' for `reasoning-budget`" in report
    assert "new.toml:3: error: this build of llama-server has no option `ctx-size-draft`" in report


def test_values_arrive_exactly(host):
    rng = random.Random(2)
    alphabet = [*" \t\r\n%$;#\"'\\`{}=:,-é模🦙\x1b\x7f\u2028\u200b", "%i", "${X}", "a"]
    texts = [AWKWARD, ";", " ", "\\", *("".join(rng.choices(alphabet, k=rng.randint(1, 12))) for _ in range(150))]
    template = "{# " + AWKWARD + " #}\n{% for m in messages %}{{ m.content }}\n{% endfor %}"
    folder = "/srv/" + AWKWARD
    host.sh('read -r f; mkdir -p "$f"; cp ' + MODEL + ' "$f/m.gguf"', stdin=folder + "\n")
    env = {f"V{number}": text for number, text in enumerate(texts)} | {"A_TOKEN": "".join(texts)}
    server = {"reverse-prompt": texts, "chat-template": template, "samplers": ["top_k", "temperature"]}
    server |= {"slots": False, "props": False, "chat-template-kwargs": {"a": "x#y"}}
    host.configure(
        "qwen", tomli_w.dumps({"model": f"{folder}/m.gguf", "port": 8080, "server": server, "env": env}), None
    )
    host.sh("systemctl start llamad@qwen")

    argv = process_words(host, "qwen", "cmdline")
    assert [argv[index + 1] for index, word in enumerate(argv) if word == "--reverse-prompt"] == texts
    environment = dict(item.split("=", 1) for item in process_words(host, "qwen", "environ"))
    assert {name: environment.get(name) for name in env} == env
    props = host.http(8080, "/props")
    assert (props["chat_template"], props["model_path"]) == (template, f"{folder}/m.gguf")
    assert props["default_generation_settings"]["params"]["samplers"] == ["top_k", "temperature"]
    assert (props["endpoint_slots"], props["endpoint_props"]) == (False, False)


def test_config_ini_carries_the_options_and_the_system_file_does_not_leak_in(forky):
    forky.sh("mkdir /etc/llama.cpp && printf 'temp = 0.11\\napi-key = leaked\\n' >/etc/llama.cpp/config.ini")
    forky.configure("qwen", "port = 8080\n[server]\nctx-size = 512\nmetrics = false\n")
    forky.sh("systemctl start llamad@qwen")
    assert process_words(forky, "qwen", "cmdline") == [BINARIES["b11669"]]
    props = forky.http(8080, "/props")
    assert props["default_generation_settings"]["params"]["temperature"] == pytest.approx(0.8)
    assert (forky.context_size(8080), props["endpoint_metrics"]) == (512, False)
    headers = forky.sh("curl -si -H 'Origin: https://elsewhere.example' http://127.0.0.1:8080/props")
    assert "elsewhere.example" not in headers


def test_a_fork_with_its_own_flag_behind_the_llama_command(forky):
    # No packaged build has the `llama` program or extra flags, so a script stands in front of a real one.
    forky.write(
        "/usr/local/bin/llama",
        """#!/bin/bash
        [ "$1" = server ] || exit 1
        shift
        [ "$1" != --help ] || printf '%-40s%s\\n' '-fmoe, --fused-moe' 'fuse the experts'
        for word; do shift; if [ "$word" = --fused-moe ]; then export FUSED=1; else set -- "$@" "$word"; fi; done
        exec /opt/b9222/bin/llama-server "$@"
        """,
    )
    forky.sh("chmod +x /usr/local/bin/llama")
    for binary in ('"/usr/local/bin/llama"', '"llama server"', '["/usr/local/bin/llama", "server"]'):
        forky.configure("fork", f"port = 8080\nbinary = {binary}\n[server]\nfmoe = true\nc = 512\n")
        forky.sh("systemctl restart llamad@fork")
        assert "FUSED=1" in process_words(forky, "fork", "environ")
    assert "Paris" in forky.chat(8080)

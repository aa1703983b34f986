"""Pinning and the ledger, on two made-up NVIDIA cards. The sandbox and its device filter are real."""

import json
import re
import subprocess
import time
from pathlib import Path

import pytest

from tests.support import shapes, sysfs
from tests.support.hosts import CHECKOUT, MODEL, SMALL
from tests.support.waiting import wait_for

GTX_1080, GTX_970 = (f"GPU-{letter * 8}-0000-0000-0000-000000000000" for letter in "ab")
NODES = "for n in 0 1; do mknod -m 666 /dev/nvidia$n c 195 $n; done; mknod -m 666 /dev/nvidiactl c 195 255"
# 2.8 GiB of weights, and 112 KiB of cache for each token.
THREE = "/srv/3b.gguf"


def with_cards(host):
    root = Path(f"/proc/{host.pid}/root")
    library = root / "usr/lib/libnvidia-ml.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", CHECKOUT / "tests/support/fake_nvml.c", "-o", library], check=True)
    host.write("/srv/cuda-server", (CHECKOUT / "tests/support/cuda-server").read_text())
    shapes.dense(root / THREE[1:], 28, 3072, 8192, 24, 8)
    host.sh(f"chmod +x /srv/cuda-server; {NODES}; touch -d yesterday /run/llamad/first-start")
    yield host
    host.sh(
        "umount /sys/bus/pci/devices || true; rm -f /dev/nvidia* /usr/lib/libnvidia-ml.so.1; pkill -x sleep || true"
    )


@pytest.fixture
def on_each(host):
    yield from with_cards(host)


@pytest.fixture
def cards(forky):
    yield from with_cards(forky)


def configure(host, name, text="", model=THREE):
    host.configure(name, f'binary = "/srv/cuda-server"\n{text}', model)


def start(host, gpu):
    configure(host, "qwen", f"gpu = {gpu}\n", MODEL)
    host.sh("systemctl stop llamad@qwen; systemctl start llamad@qwen; journalctl --sync")
    environment = host.sh(f"tr '\\0' '\\n' </proc/{host.pid_of('qwen')}/environ")
    said = re.findall(r"devices: (.*) end", host.sh("journalctl -u llamad@qwen -o cat"))[-1]
    return re.search("CUDA_VISIBLE_DEVICES=(.*)", environment)[1], said


def options(host, name):
    return dict(re.findall(r"(?m)^(\S+) = (.*)", host.sh(f"cat /var/lib/llamad/{name}/llama.cpp/config.ini")))


def test_a_pin_is_a_mask_a_device_list_and_a_flag(on_each):
    host = on_each
    assert start(host, '"auto"') == (GTX_1080, "CUDA0 nodes: /dev/nvidia1")
    assert start(host, '"GTX 970"') == (GTX_970, "CUDA0 nodes: /dev/nvidia0")
    assert start(host, '[1, "01:00.0"]') == (f"{GTX_970},{GTX_1080}", "CUDA0,CUDA1 nodes: /dev/nvidia0 /dev/nvidia1")
    assert "on NVIDIA GeForce GTX 970 (0a:00.0), then NVIDIA GeForce GTX 1080 (01:00.0)" in host.sh("llamad check")
    assert start(host, '"none"') == ("", "none nodes:")
    assert "nvidia" not in host.inside("qwen", "ls /dev").stdout


def test_gpus_shows_who_holds_what(cards):
    configure(cards, "qwen", "gpu = 0\n[env]\nHOLDS = 3072\n", MODEL)
    listing = cards.sh("systemctl start llamad@qwen; sleep 1; runuser -u alice llamad gpus")
    assert re.search(
        r"0 +NVIDIA GeForce GTX 1080 +01:00.0 +3.0 GiB / 8.0 GiB +0% +12/180 W +41°C +qwen 3.0 GiB", listing
    )
    assert re.search(r"1 +NVIDIA GeForce GTX 970 +0a:00.0 +0 MiB / 4.0 GiB +- +-/145 W", listing)
    assert re.search(r"qwen +idle .* 3.0 GiB VRAM +256 +0 +31/31 ", cards.sh("llamad status"))
    cards.sh("systemctl stop llamad; mount -t tmpfs none /sys/bus/pci/devices")
    sysfs.pci(Path(f"/proc/{cards.pid}/root"), "0000:01:00.0", "0x10de", "0x1b80", "nvidia")
    broken = cards.run("FAKE_NVML_MISMATCH=1 llamad gpus")
    assert broken.returncode == 1 and broken.stdout.endswith("does not match the running one; reboot\n")


def test_a_pin_that_cannot_hold_is_an_error_and_the_cpu_is_never_silent(cards):
    configure(cards, "absent", "gpu = 2\n")
    cards.configure("pinned", "gpu = 0\n")
    cards.configure("cpu-build", SMALL)
    report = cards.run("llamad check").stdout
    assert "matches 2" in report and "1: NVIDIA GeForce GTX 970" in report
    assert "it sees none: use a build with a GPU backend" in report
    assert "on the CPU, because this build of llama-server has no backend for" in cards.sh("llamad start cpu-build")
    for gpu in ("0", '"auto"'):
        start(cards, gpu)
        cards.sh("systemctl stop llamad@qwen; rm /dev/nvidia*")
        assert cards.run("systemctl start llamad@qwen").returncode == 1
        assert 'set gpu = "none"' in cards.show("llamad@qwen", "StatusText")
        cards.sh(NODES)


def test_a_card_that_is_late_at_boot_is_waited_for(cards):
    cards.sh("rm /dev/nvidia*; mount -t tmpfs none /sys/bus/pci/devices; touch /run/llamad/first-start")
    root = Path(f"/proc/{cards.pid}/root")
    folders = [sysfs.pci(root, address, "0x10de", "0x1b80", None) for address in ("0000:01:00.0", "0000:0a:00.0")]
    configure(cards, "qwen")
    starting = cards.spawn("systemctl start llamad@qwen")
    wait_for(lambda: "qwen: waiting up to" in cards.sh("journalctl -u llamad -n 3"))
    assert starting.poll() is None
    for folder in folders:
        (folder / "driver").symlink_to("../../drivers/nvidia")
    cards.sh(NODES)
    assert starting.wait(20) == 0
    assert (cards.status("qwen")["gpus"], cards.status("qwen")["problem"]) == ([GTX_1080], None)


def test_the_ledger_moves_shrinks_spills_and_refuses(cards):
    configure(cards, "a", "[env]\nHOLDS = 7000\n")
    configure(cards, "b", "[env]\nHOLDS = 3800\n")
    configure(cards, "c", "gpu = 0\n[server]\nngl = 99\n")
    cards.sh("systemctl start llamad@a llamad@b")
    first, second = sorted("ab", key=lambda name: -int(options(cards, name)["ctx-size"]))
    assert cards.status(first)["gpus"] == [GTX_1080] and options(cards, first)["ctx-size"] == "32768"
    assert GTX_970 in cards.status(second)["gpus"] and int(options(cards, second)["ctx-size"]) < 32768
    refused = cards.run("llamad start c").stderr
    assert re.search(rf"needs at least 3\.\d GiB, but .*1080.* free of 8.0 GiB \(held by .*{first} ", refused)

    cards.sh("systemctl stop llamad@a llamad@b; FAKE_VRAM_1=5500 setsid -f sleep 60 >/dev/null 2>&1")
    configure(cards, "c", "gpu = 0\n[env]\nHOLDS = 2400\n")
    said = cards.sh("llamad start c")
    assert re.search(r"\d+ of its 29 layers are on the CPU, because .* other programs 5.4 GiB", said)
    assert 0 < cards.status("c")["gpu_layers"] == int(options(cards, "c")["n-gpu-layers"]) < 29
    found = json.loads(cards.run("llamad fit c --json", user="alice").stdout)
    assert not found["fits"] and found["fixes"][0].startswith("fewer layers")


def test_enabled_models_share_a_card_and_load_one_at_a_time(cards):
    for name in "ab":
        configure(cards, name, "gpu = [0, 1]\n[env]\nLOADS_FOR = 0.7\n")
    cards.sh("systemctl enable llamad@a llamad@b; systemctl start llamad@b; systemctl start llamad@a")
    planned = [options(cards, name) for name in "ab"]
    assert all(4096 < int(chosen["ctx-size"]) < 32768 for chosen in planned)
    cards.sh("systemctl stop llamad@a llamad@b; systemctl start llamad@a llamad@b")
    assert [options(cards, name) for name in "ab"] == planned
    times = ("ExecMainStartTimestampMonotonic", "ActiveEnterTimestampMonotonic")
    earlier, later = sorted([int(cards.show(f"llamad@{name}", key)) for key in times] for name in "ab")
    assert later[0] > earlier[1] - 200_000 > earlier[0]


def test_what_a_launch_took_wins_and_freed_memory_is_waited_for(cards):
    def needed():
        return json.loads(cards.run("llamad fit a --json").stdout)["devices"][0]["needed_bytes"] >> 20

    configure(cards, "a", "gpu = 0\n[env]\nHOLDS = 6000\n[server]\nctx-size = 16384\nngl = 99\n")
    assert needed() < 5500
    cards.sh("systemctl start llamad@a")
    assert needed() == 6000
    began = time.monotonic()
    cards.sh("systemctl stop llamad@a; FAKE_VRAM_1=6000 setsid -f sleep 1.5 >/dev/null 2>&1; systemctl start llamad@a")
    assert time.monotonic() - began > 1.5


def test_after_a_wrong_estimate_llama_cpp_does_the_fitting(cards):
    configure(cards, "a", "[env]\nRUNS_OUT = 1\n")
    assert "llamad had thought enough" in cards.run("llamad start a").stderr
    cards.sh("llamad start a")
    assert not {"fit", "n-gpu-layers"} & options(cards, "a").keys()


def test_requests_swap_by_memory_and_a_pinned_model_is_named(cards):
    def ask(name):
        return cards.run(f"curl -s --fail-with-body '127.0.0.1:9930/props?model={name}'")

    def running():
        return {model["name"]: model["kind"] for model in cards.status()["models"] if model["pid"]}

    for name in "ab":
        configure(cards, name, "gpu = 0\n")
    configure(cards, "elsewhere", "gpu = 1\n")
    configure(cards, "embed", "gpu = 0\n[server]\nembeddings = true\n", MODEL)
    configure(cards, "damaged", "gpu = 0\n", "/srv/cuda-server")
    cards.sh("systemctl reload llamad")
    assert [ask(name).returncode for name in ("elsewhere", "a", "embed", "b")] == [0] * 4
    assert "is not a GGUF file" in ask("damaged").stdout
    assert running() == dict.fromkeys(["b", "elsewhere", "embed"], "on demand")
    cards.sh("systemctl start llamad@a")
    assert running() == {"a": "pinned", "elsewhere": "on demand", "embed": "on demand"}
    assert "held by a, which is pinned; `llamad stop a` frees it" in ask("b").stdout


def test_a_bench_runs_on_the_card_that_the_model_has(cards):
    configure(cards, "qwen", SMALL, MODEL)
    cards.sh("systemctl enable --now llamad@qwen")
    own = cards.status("qwen")["gpus"]
    bench = cards.spawn("llamad bench qwen --yes --depth 16 --budget 1s --json 2>/dev/null")
    assert wait_for(lambda: (cards.status("qwen.trial") or {}).get("gpus")) == own and len(own) == 1
    (result,) = json.loads(bench.communicate(timeout=60)[0])["results"]
    assert result["watts"] > 0 and result["tokens_per_second"]
    wait_for(lambda: cards.status("qwen")["state"] == "idle")


def test_doctor_names_a_cpu_build_and_a_closed_device(cards):
    cards.write("/etc/llamad/llamad.toml", '[defaults]\nbinary = "/opt/b9222/bin/llama-server"\n')
    said = cards.run("chmod 600 /dev/nvidia1; llamad doctor").stdout
    assert "has no backend for" in said and "-DGGML_CUDA=ON" in said and "only root may open /dev/nvidia1" in said

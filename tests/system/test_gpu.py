"""Pinning, on two made-up NVIDIA cards. The sandbox and its device filter are real."""

import re
import subprocess

import pytest

from tests.support.hosts import CHECKOUT

GTX_1080, GTX_970 = (f"GPU-{letter * 8}-0000-0000-0000-000000000000" for letter in "ab")
# A CUDA build as seen from outside. With no driver, opening a node fails either way, but the filter says EPERM.
CUDA_BUILD = f"""#!/usr/bin/python3
import errno, os, sys

def allowed(node):
    try:
        open(node).close()
    except OSError as error:
        return error.errno not in (errno.EPERM, errno.ENOENT)

nodes = {{"{GTX_1080}": "/dev/nvidia1", "{GTX_970}": "/dev/nvidia0"}}
mask = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(nodes)).split(",")
names = [f"CUDA{{n}}" for n, _ in enumerate(uuid for uuid in mask if uuid and allowed(nodes[uuid]))]
words = sys.argv[1:]
if words == ["--list-devices"]:
    print("Available devices:", *(f"  {{name}}: card (1 MiB, 1 MiB free)" for name in names), sep="\\n")
    sys.exit()
if "--device" in words:
    at = words.index("--device") + 1
    print("devices:", words[at], "nodes:", *filter(allowed, sorted(nodes.values())), "end", flush=True)
    if missing := set(words[at].split(",")) - {{"none", *names}}:
        sys.exit(f"invalid device: {{min(missing)}}")
    words[at] = "none"
os.execv("/opt/b9222/bin/llama-server", ["llama-server", *words])
"""


@pytest.fixture
def cards(host):
    library = f"/proc/{host.pid}/root/usr/lib/libnvidia-ml.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", CHECKOUT / "tests/support/fake_nvml.c", "-o", library], check=True)
    host.write("/srv/cuda-server", CUDA_BUILD)
    host.sh("chmod +x /srv/cuda-server; for n in 0 1; do mknod -m 666 /dev/nvidia$n c 195 $n; done")
    host.sh("mknod -m 666 /dev/nvidiactl c 195 255")
    yield host
    host.sh("rm -f /dev/nvidia* /usr/lib/libnvidia-ml.so.1 /run/fake-gpu-pid")


def start(host, gpu):
    host.configure("qwen", f'binary = "/srv/cuda-server"\ngpu = {gpu}\n[server]\nctx-size = 256\n')
    host.sh("systemctl stop llamad@qwen; systemctl start llamad@qwen; journalctl --sync")
    environment = host.sh(f"tr '\\0' '\\n' </proc/{host.pid_of('qwen')}/environ")
    said = re.findall(r"devices: (.*) end", host.sh("journalctl -u llamad@qwen -o cat"))[-1]
    return re.search("CUDA_VISIBLE_DEVICES=(.*)", environment)[1], said


def test_a_pin_is_a_mask_a_device_list_and_a_flag(cards):
    assert start(cards, "0") == (GTX_1080, "CUDA0 nodes: /dev/nvidia1")
    assert start(cards, '"GTX 970"') == (GTX_970, "CUDA0 nodes: /dev/nvidia0")
    assert start(cards, '[1, "01:00.0"]') == (f"{GTX_970},{GTX_1080}", "CUDA0,CUDA1 nodes: /dev/nvidia0 /dev/nvidia1")
    assert start(cards, '"none"') == ("", "none nodes:")
    assert "nvidia" not in cards.inside("qwen", "ls /dev").stdout


def test_the_dashboard_shows_vram(cards):
    start(cards, "0")
    cards.write("/run/fake-gpu-pid", str(cards.pid_of("qwen")))
    screen = cards.sh("sleep 1; llamad-top --once")
    assert re.search(r"GPU 0 GeForce GTX 1080 .* 3.0 GiB / 8.0 GiB\s+GPU 1 GeForce GTX 970 .* 0 MiB / 4.0 GiB", screen)
    assert re.search(r"qwen +idle .* 3.0 GiB VRAM +0 ", screen)


def test_a_pin_that_cannot_hold_is_an_error(cards):
    cards.configure("absent", 'binary = "/srv/cuda-server"\ngpu = 2\n')
    cards.configure("cpu-build", "gpu = 0\n")
    report = cards.run("llamad check").stdout
    assert "no NVIDIA card matches 2" in report and "1 (NVIDIA GeForce GTX 970" in report
    assert "sees 0 of the 1 pinned cards" in report
    start(cards, "0")
    cards.sh("systemctl stop llamad@qwen; rm /dev/nvidia1")
    assert cards.run("systemctl start llamad@qwen").returncode == 1
    assert "the device CUDA0 is not there" in cards.show("llamad@qwen", "StatusText")

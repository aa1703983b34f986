"""A real GPU backend with no GPU: Mesa's software Vulkan device."""

import json
import re
from pathlib import Path

import pytest

from llamad.llamacpp.demand import MIB, Demand
from llamad.llamacpp.estimate import estimate
from tests.support import shapes
from tests.support.hosts import SMALL

DRIVER = "/usr/share/vulkan/icd.d/lvp_icd.json"


def test_a_model_runs_pinned_and_does_not_start_without_its_device(forky):
    forky.configure("smol", f'gpu = "llvmpipe"\nport = 8080\n{SMALL}verbosity = 4\n')
    assert "on llvmpipe" in forky.sh("llamad check")
    forky.sh("systemctl start llamad@smol")
    assert (
        forky.http(8080, "/completion", {"prompt": "One, two, three,", "n_predict": 1, "temperature": 0})["content"]
        == " four"
    )
    assert "offloaded 31/31 layers" in forky.sh("journalctl --sync; llamad logs -n 1000 smol")
    status = forky.status()
    assert [(gpu["name"], gpu["shared"], gpu["models"][0]["name"]) for gpu in status["gpus"]] == [
        ("llvmpipe", True, "smol")
    ]
    assert (status["models"][0]["gpu_layers"], status["models"][0]["problem"]) == (31, None)

    forky.sh("systemctl stop llamad@smol")
    # Behind llamad's back, only --device stands between the model and the CPU.
    forky.write("/etc/systemd/system/llamad@smol.service.d/override.conf", f"[Service]\nInaccessiblePaths={DRIVER}\n")
    assert "the device Vulkan0 is not there" in forky.run("systemctl daemon-reload; llamad start smol").stderr
    forky.sh(f"systemctl revert llamad@smol; mv {DRIVER} /root")
    try:
        assert "matches 'llvmpipe'" in forky.run("llamad start smol").stderr
    finally:
        forky.sh(f"mv /root/lvp_icd.json {DRIVER}")
    assert forky.pid_of("smol") == 0


def test_a_mask_of_the_users_own_still_gets_its_device_named(forky):
    forky.configure("smol", f"{SMALL}[env]\nGGML_VK_VISIBLE_DEVICES = 0\n")
    assert "device = Vulkan0" in forky.sh("llamad show smol")
    assert json.loads(forky.sh("llamad fit smol --json"))["devices"][0]["name"] == "llvmpipe"
    forky.configure("smol", f"{SMALL}[env]\nCUDA_VISIBLE_DEVICES = 1\n")
    assert "on the CPU, because CUDA_VISIBLE_DEVICES under [env] leaves it no card" in forky.sh("llamad start smol")


@pytest.mark.parametrize(
    ("words", "changes"),
    [
        ("-ngl 9 -ts 2,1", {"gpu_layers": 9, "split": (2, 1)}),
        ("-ngl 99 -ts 4,9 -ncmoe 5", {"cpu_experts": 5, "split": (4, 9)}),
        (
            r"-ngl 99 -ts 1,1 -ot 'blk\.[0-2]\.ffn_up=CPU,attn_q=Vulkan1'",
            {"overrides": ((r"blk\.[0-2]\.ffn_up", "CPU"), ("attn_q", "Vulkan1"))},
        ),
    ],
)
def test_layers_land_where_llama_cpp_puts_them(forky, words, changes):
    shape = shapes.shape(shapes.experts(Path(f"/proc/{forky.pid}/root/srv/moe.gguf"), 12, 1024, 16, 1024, drafting=1))
    devices = "GGML_VK_VISIBLE_DEVICES=0,0 llama-fit-params -dev Vulkan0,Vulkan1"
    rows = re.findall(
        r"(?m)^\S+ (\d+) (\d+) \d+", forky.sh(f"{devices} -m /srv/moe.gguf --fit-print on -c 8192 {words}")
    )
    ours = estimate(Demand(shape, 8192, slots=1, **changes), 2)
    assert [(part.weights // MIB, part.kv // MIB) for part in ours] == [tuple(map(int, row)) for row in rows]

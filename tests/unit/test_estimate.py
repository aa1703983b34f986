"""llamad's sums against llama.cpp's own."""

import json
import re
import subprocess
from dataclasses import replace

import pytest

from demo import downloads
from llamad.compiler import memory
from llamad.generated import Learned
from llamad.llamacpp.demand import MIB, Demand, read_demand
from llamad.llamacpp.estimate import estimate
from llamad.llamacpp.gguf import read_header
from llamad.memory.cards import NVIDIA, Card, Offer
from llamad.memory.placement import HOST, place
from tests.support import shapes

SETTINGS = {
    "shared slots": {"ctx-size": "6000"},
    "own slots": {"ctx-size": "8192", "parallel": "3", "ubatch-size": "256"},
    "quantized": {"ctx-size": "8192", "parallel": "1", "flash-attn": "on"} | {f"cache-type-{x}": "q8_0" for x in "kv"},
}


def demand_of(path, options):
    return read_demand(options, {"model": [(read_header(str(path)),)]}, None)


def logged_cache(build, path, options, tmp_path):
    """MiB, as the server reports it after a real load."""
    words = [word for key, value in options.items() for word in (f"--{key}", value) if word != "true"]
    command = [downloads.conda_server(build), "-m", path, "--host", tmp_path / "s.sock", "--no-warmup", "-v", *words]
    sizes = []
    with subprocess.Popen([*command, *["--fit", "off"] * (build > 6441)], stderr=subprocess.PIPE, text=True) as server:
        for line in server.stderr:
            sizes += re.findall(r"(?:KV|RS) buffer size = +([\d.]+) MiB", line)
            if "compute buffer size" in line:
                break
        server.kill()
    (tmp_path / "s.sock").unlink(missing_ok=True)
    return sum(map(float, sizes))


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("kind", [shapes.dense, shapes.sliding_window, shapes.latent, shapes.hybrid, shapes.experts])
def test_the_cache_is_the_size_that_llama_cpp_allocates(kind, settings, tmp_path):
    path, options = kind(tmp_path / "m.gguf"), SETTINGS[settings]
    (host,) = estimate(demand_of(path, options), 0)
    assert host.kv / MIB == pytest.approx(logged_cache(9222, path, options, tmp_path), abs=0.011)


@pytest.mark.parametrize(("build", "more"), [(6441, {}), (7880, {}), (9222, {"swa-full": "true"})])
def test_a_window_on_other_builds(build, more, tmp_path):
    path, options = shapes.sliding_window(tmp_path / "m.gguf"), SETTINGS["quantized"] | more
    (host,) = estimate(demand_of(path, options), 0)
    assert host.kv / MIB == pytest.approx(logged_cache(build, path, options, tmp_path), abs=0.011)


def test_an_unknown_architecture_is_asked_of_llama_fit_params(pit, tmp_path):
    path, options = shapes.unfollowed(tmp_path / "m.gguf"), {"ctx-size": "24576", "parallel": "1"}
    real = logged_cache(9222, path, options, tmp_path)
    guess = demand_of(path, options)
    assert not guess.sure and estimate(guess, 0)[0].kv / MIB > 2 * real
    pit.write("m", "[server]\nctx-size = 24576\nparallel = 1\n", path)
    for words in (["m", "--config-dir", pit.folder], [path, "-c", "24576", "-np", "1"]):
        found = json.loads(pit.llamad("fit", "--json", *words).stdout)
        assert found["sure"] and found["kv_bytes"] / MIB == pytest.approx(real, rel=0.05)


H100 = Offer(Card(NVIDIA, "0000:01:00.0", "H100", "GPU-1", 80 << 30), "CUDA", "CUDA0")
# NVML's figure in MiB after a load on that card, with driver 580.
H100_ROWS = [
    ({"ctx-size": "8192", "parallel": "1"}, 9006),
    ({"ctx-size": "65536", "parallel": "1", "cache-type-k": "q8_0", "cache-type-v": "q8_0"}, 12570),
    ({"ctx-size": "32768", "parallel": "4", "ubatch-size": "2048"}, 12426),
]


def test_the_measured_launches_of_an_8b_model(tmp_path):
    path = shapes.eight_billion(tmp_path / "8b.gguf")

    def on_card(options, overheads):
        need = memory.need_for("m", demand_of(path, options), {}, [H100], Learned("", overheads), may_choose=False)
        return place(need, {"GPU-1": 80 << 30, HOST: 128 << 30}).uses["GPU-1"]

    first = on_card(H100_ROWS[0][0], {})
    learned = {"GPU-1": H100_ROWS[0][1] * MIB - first.total + first.overhead}
    for options, real in H100_ROWS:
        assert on_card(options, {}).total / MIB == pytest.approx(real, rel=0.03)
        assert on_card(options, learned).total / MIB == pytest.approx(real, rel=0.01)


def test_a_draft_a_projector_and_a_cache_on_the_host_are_counted(tmp_path):
    plain = Demand(shapes.shape(shapes.dense(tmp_path / "m.gguf")), 4096)
    draft = Demand(shapes.shape(shapes.dense(tmp_path / "d.gguf", layers=2)))
    card, host = estimate(plain, 1)
    assert estimate(replace(plain, draft=draft), 1)[0].kv == card.kv * 8 // 6
    assert estimate(replace(plain, companions=(MIB, 0)), 1)[0].weights == card.weights + MIB
    assert [part.kv for part in estimate(replace(plain, cache_on_gpu=False), 1)] == [0, card.kv]
    assert host.weights == plain.shape.tensors["token_embd.weight"]


@pytest.mark.parametrize(
    ("word", "said"),
    [("missing.gguf", "cannot read"), ("tiny.gguf", "does not give its layers"), ("nobody", "there is no model")],
)
def test_fit_refuses_what_it_cannot_read(pit, word, said):
    done = pit.llamad("fit", "--config-dir", pit.folder, pit.root / word if "." in word else word)
    assert done.returncode == 1 and said in done.stderr


def test_fit_says_what_to_change(pit, tmp_path):
    path = shapes.dense(tmp_path / "m.gguf", trained=1 << 30)
    done = pit.llamad("fit", path, "-c", "900000000")
    assert done.returncode == 1 and "It does not fit" in done.stdout
    context = re.search(r"less context: ctx-size = (\d+)", done.stdout)[1]
    assert pit.llamad("fit", path, "-c", str(int(context) * 9 // 10)).returncode == 0


def test_weights_that_exceed_ram_are_a_warning_unless_that_was_asked_for(pit, tmp_path):
    path = shapes.dense(tmp_path / "m.gguf", 1000, 16384, 65536, 128, 1, trained=512)
    pit.write("m", "", path)
    assert "are read from disk as it works" in pit.check().stdout
    pit.write("m", "[server]\nmmap = true\n", path)
    assert pit.check().stdout.endswith("ok\n")


@pytest.mark.parametrize(
    ("options", "causal", "longest"),
    [
        ({}, True, "trained"),
        ({"rope-scale": "4"}, True, None),
        ({"override-kv": "llama.context_length=int:999999"}, True, None),
        ({"kv-unified-per-slot": "300"}, True, 300),
        ({"ubatch-size": "256"}, False, 256),
    ],
)
def test_what_caps_one_request(tmp_path, options, causal, longest):
    header = read_header(str(shapes.dense(tmp_path / "m.gguf")))
    header.values["attention.causal"] = causal
    demand = read_demand(options, {"model": [(header,)]}, None)
    assert demand.longest == (demand.shape.trained if longest == "trained" else longest)

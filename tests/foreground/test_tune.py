"""The search on simulated machines, and the commands on a real server."""

import json
import math
import random
import signal
import subprocess
import tomllib

import pytest

from llamad.cli import tune
from llamad.tuning.search import OutOfTime, Search
from llamad.tuning.tunables import DECODE, PREFILL, tunables
from tests.support.waiting import wait_for

ALL = ["threads", "threads-batch", "ubatch-size", "batch-size", "flash-attn", "cache-type-k", "cache-type-v"]


def tuned_model(**changes):
    found = {"options": {}, "written": {}, "available": ALL, "layers": 33, "gpu_layers": 0, "cards": []}
    return found | {"embeds": False, "cores": 8, "cpus": 16} | changes


def decode_speed(options):
    return {2: 30, 4: 40, 6: 34, 7: 25, 8: 17, 16: 5}[int(options.get("threads", 8))]


def searched(seed, options, noise=0.02, trials=math.inf):
    """Prefill gains from threads and a large micro-batch. The whole machine drifts by 20% meanwhile."""
    chance, calls = random.Random(seed), []

    def measure(changes):
        if len(calls) >= trials:
            raise OutOfTime
        calls.append(now := options | changes)
        drift = 1 + 0.2 * math.sin(len(calls) / 30 + seed)
        prefill = min(int(now.get("threads-batch", now.get("threads", 8))), 8) * 10
        prefill *= {128: 0.6, 256: 0.8, 512: 1, 1024: 1.2, 2048: 1.3}[int(now.get("ubatch-size", 512))]
        rates = {PREFILL: prefill, DECODE: decode_speed(now)}
        skipped = "does not fit" if now.get("ubatch-size") == "2048" else None
        return {name: rate * drift * chance.gauss(1, noise) for name, rate in rates.items()} | {"skipped": skipped}

    search = Search(lambda changes: tunables(tuned_model(options=options), changes, 2048, cache_types=False), measure)
    search.run()
    return search, calls


def test_it_finds_the_best_settings_and_then_proposes_nothing():
    found = [searched(seed, {})[0].best.changes for seed in range(100)]
    assert all(changes["threads"] == "4" and changes["ubatch-size"] == "1024" for changes in found)
    assert all(int(changes["threads-batch"]) >= 8 for changes in found)
    best = {"threads": "4", "threads-batch": "8", "ubatch-size": "1024"}
    assert sum(bool(searched(seed, best)[0].best.changes) for seed in range(100)) <= 1


def test_heavy_noise_is_seldom_called_a_gain():
    best = {"threads": "4", "threads-batch": "8", "ubatch-size": "1024"}
    assert sum(bool(searched(seed, best, noise=0.1)[0].best.changes) for seed in range(200)) <= 10


def test_one_option_changes_at_a_time_and_a_cut_search_keeps_only_what_it_has_proved():
    search, calls = searched(1, {})
    assert search.is_complete and not any("cache-type-k" in call for call in calls)
    assert all(
        any(len({key for key, _ in call.items() ^ earlier.items()}) <= 1 for earlier in calls[:index])
        for index, call in enumerate(calls[1:], 1)
    )
    assert next(row.verdict for row in search.rows if row.changes.get("ubatch-size") == "2048") == "does not fit"
    cut = searched(1, {}, trials=8)[0]
    assert not cut.is_complete and cut.best.changes == {}


def test_cards_experts_and_drafts_have_tunables_of_their_own():
    options = {"n-cpu-moe": "6", "model-draft": "d", "tensor-split": "3,1"}
    available = [*ALL, "n-gpu-layers", "n-cpu-moe", "split-mode", "tensor-split", "draft-max"]
    model = tuned_model(options=options, cards=[8, 4], gpu_layers=30, available=available)
    found = {
        tunable.title: [",".join(choice.values()) for choice in tunable.choices]
        for tunable in tunables(model, {}, 2048, cache_types=True)
    }
    assert found["n-gpu-layers"] == ["33", "32", "31"] and found["n-cpu-moe"] == ["0", "2", "4", "5"]
    assert found["tensor-split"] == ["79,21", "86,14", "71,29", "60,40"] and found["split-mode"] == ["row"]
    assert found["draft-max"] and "draft-p-min" not in found and found["cache type"] == ["q8_0,q8_0", "q4_0,q4_0"]


@pytest.mark.parametrize(
    "text",
    [
        'model = "m" # mine\n\n[server] # fast\nt = 8 # too many\nc = 1\n\n[env]\nA = 1\n',
        'model = "m" # mine\r\nserver.t = 8 # too many\r\n',
        'model = "m" # mine\nserver = { t = 8 } # too many',
    ],
)
def test_a_change_keeps_comments_spellings_and_line_ends(text):
    changed = tune._changed(text, {"threads": "4", "flash-attn": "off"}, tuned_model(written={"threads": "t"}))
    expected = tomllib.loads(text)
    expected["server"] |= {"t": 4, "flash-attn": "off"}
    assert tomllib.loads(changed) == expected and "# mine" in changed and "# too many" in changed
    assert changed.count("\r\n") == changed.count("\n") * ("\r" in text)


def test_bench_asks_first_and_ctrl_c_puts_the_model_back(lab):
    lab.model("m", 'aliases = ["a"]\n', 'alias = "b"\n')
    lab.serve("m")
    pid = wait_for(lambda: lab.status("m")["state"] == "idle" and lab.status("m")["pid"])
    asked = subprocess.run([*lab.command, "bench", "m"], env=lab.env, input="", capture_output=True, text=True)
    assert "add --yes" in asked.stderr and lab.status("m")["pid"] == pid
    text = (lab.folder / "m.toml").read_text()
    with subprocess.Popen(
        [*lab.command, "tune", "m", "--yes", "--apply"], env=lab.env, stderr=subprocess.PIPE
    ) as tuning:
        wait_for(lambda: any(model["name"] == "m.trial" and model["pid"] for model in lab.status()["models"]))
        assert "is measuring it" in lab.complete("m")[1] and lab.complete("m.trial")[0] == 404
        assert "another model is being measured" in lab.llamad("bench", "m").stderr
        tuning.send_signal(signal.SIGINT)
    wait_for(lambda: [(model["state"], model["kind"]) for model in lab.status()["models"]] == [("idle", "pinned")])
    assert (lab.folder / "m.toml").read_text() == text and not list(lab.root.rglob("*.trial/launch.json"))
    lab.llamad("stop", "m")
    (result,) = json.loads(lab.llamad("bench", "m", "--json", "--depth", "32").stdout)["results"]
    assert result["runs"] == 5 and result["memory_bytes"] > 100 << 20
    assert 0 < result[DECODE]["lowest"] <= result[DECODE]["median"] <= result[DECODE]["highest"]
    assert "room for a prompt of 256" in lab.llamad("bench", "m", "--depth", "500").stderr


def test_an_embedder_is_timed_by_its_own_route(lab):
    lab.model("e", server='embeddings = true\npooling = "mean"\n')
    lab.serve()
    done = lab.llamad("bench", "e", "--json", "--depth", "32", "--budget", "1s")
    (result,) = json.loads(done.stdout)["results"]
    assert result[PREFILL]["median"] > 0 and result[DECODE] is None

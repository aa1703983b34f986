"""Warm swaps under `llamad run`, on real builds."""

import json
import os
import random
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from demo import downloads
from llamad.policy.keeping import Experience, reused
from tests.support import models, shapes
from tests.support.waiting import wait_for

SERVER = "[server]\nctx-size = 4096\nthreads = 1\n"


@pytest.fixture
def swaps(lab):
    """The models a and b, one at a time. Its runtime folder is on the same disk as its state, so saves go to disk."""

    def go_on(prompt, name="a", **more):
        body = {"model": name, "prompt": prompt, "n_predict": 6, "temperature": 0, "ignore_eos": True}
        status, text = lab.call("/completion", body | {"return_tokens": True, "grammar": "root ::= [a-z ]+"} | more)
        assert status == 200, text
        return json.loads(text)

    def swap_out():
        go_on([5], "b", n_predict=1)

    def begin(text=SERVER, model=None, host=""):
        lab.write("a", text, model or downloads.small_model())
        lab.model("b")
        lab.host(f"[limits]\nmax-loaded = 1\n{host}")
        lab.serve()

    lab.go_on, lab.swap_out, lab.begin = go_on, swap_out, begin
    lab.files = lambda: [path for path in lab.state.glob("models/a/contexts/*") if path.suffix != ".TAG"]
    return lab


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, 280), k=count)


def cached(reply):
    return reply["timings"]["cache_n"]


@pytest.mark.parametrize(
    ("kind", "build", "more"),
    [
        (None, 6441, ""),
        (None, 7880, "parallel = 2\n"),
        (None, 9222, f'model-draft = "{downloads.CACHE}/models/smollm2-135m-instruct-q8_0.gguf"\n'),
        (shapes.sliding_window, 9222, ""),
        (shapes.hybrid, 9222, "parallel = 1\n"),
    ],
    ids=["b6441", "b7880-slots", "b9222-draft", "window", "hybrid"],
)
def test_a_conversation_goes_on_as_on_a_server_that_never_stopped(swaps, kind, build, more):
    model = kind and shapes.with_weights(kind(swaps.root / "m.gguf"))
    swaps.begin(f'binary = "{downloads.conda_server(build)}"\n{SERVER}{more}', model)
    prompt, outcomes = tokens(2600 if kind else 160), []
    for interrupt in (swaps.swap_out, lambda: None):
        following = prompt + swaps.go_on(prompt)["tokens"] + tokens(9, seed=1)
        interrupt()
        reply = swaps.go_on(following)
        outcomes.append((reply["tokens"], cached(reply)))
        wait_for(lambda: not swaps.files())
        swaps.llamad("stop", "a")
    assert outcomes[0] == outcomes[1] and outcomes[0][1] > len(prompt)
    counters = swaps.status("a")["counters"]
    assert (
        counters["contexts_reused"] == 1 and counters["saved_seconds"] > 0 and counters["context_bytes_written"] > 1e6
    )


@pytest.mark.parametrize("more", ["", "parallel = 2\n"], ids=["shared", "own"])
def test_several_conversations_are_kept_and_a_short_one_is_not(swaps, more):
    swaps.begin(SERVER + more)
    swaps.go_on(tokens(4))
    swaps.swap_out()
    assert not swaps.files()
    first, second = tokens(150, seed=1), tokens(320, seed=2)
    for prompt in (first, second):
        swaps.go_on(prompt)
        if not more:  # with shared slots the server holds only the latest, so each is saved at a swap of its own
            swaps.swap_out()
    swaps.swap_out()
    assert swaps.status("a")["kept_contexts"] == 2
    assert [cached(swaps.go_on([*prompt, 7])) for prompt in (first, second)] == [150, 320]


def test_each_way_of_going_stale(swaps):
    model, adapter = swaps.root / "m.gguf", swaps.root / "lora.gguf"
    shutil.copy(downloads.small_model(), model)
    models.lora(adapter)
    wrapper = swaps.root / "server"
    (behind := swaps.root / "behind").write_text("")
    wrapper.write_text(f'#!/bin/sh\n. {behind}\nexec llama-server "$@"\n')
    wrapper.chmod(0o755)
    text = f'binary = "{wrapper}"\n{SERVER}lora = "{adapter}"\n'
    swaps.begin(text, model)

    def edit(more):
        swaps.write("a", text + more, model)
        swaps.llamad("reload")

    def damage(data):
        with swaps.files()[0].open("r+b") as file:
            file.write(data) if data else file.truncate(1000)

    def add_argument():
        words = f'binary = ["{wrapper}", "--rope-freq-base", "5000"]'
        swaps.write("a", text.replace(f'binary = "{wrapper}"', words), model)
        swaps.llamad("reload")

    def copy_over():
        """As `cp -p` does with other weights of the same size and time."""
        before = model.stat()
        with model.open("r+b") as file:
            file.seek(-64, os.SEEK_END)
            file.write(bytes(64))
        os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))

    changes = {
        "another temperature": (lambda: edit("temp = 0.1\n"), True),
        "other weights": (lambda: os.utime(model), False),
        "other weights that look the same": (copy_over, False),
        "a variable that the wrapper sets": (lambda: behind.write_text("export LLAMA_ARG_ROPE_FREQ_SCALE=2"), False),
        "an argument that it adds": (lambda: behind.write_text('set -- "$@" --rope-freq-scale 2'), False),
        "another adapter": (lambda: os.utime(adapter), False),
        "another build": (lambda: os.utime(wrapper), False),
        "an option that changes the cache": (lambda: edit("rope-freq-base = 5000\n"), False),
        "a variable": (lambda: edit("[env]\nGGML_ANYTHING = 1\n"), False),
        "an argument in `binary`": (add_argument, False),
        "a file cut short": (lambda: damage(None), False),
        "a file that the server refuses": (lambda: damage(b"junk"), False),
    }
    prompt = tokens(140)
    swaps.go_on(prompt)
    for what, (change, survives) in changes.items():
        swaps.swap_out()
        assert len(swaps.files()) == 1, what
        change()
        assert (cached(swaps.go_on(prompt)) > 100) == survives, what
    swaps.go_on(prompt, lora=[{"id": 0, "scale": 0.2}])
    swaps.swap_out()
    assert not swaps.files()

    # Weights that change between the daemon's look at them and the load.
    swaps.go_on(prompt)
    swaps.swap_out()
    behind.write_text(f'case "$*" in *--slot-save-path*) touch {model};; esac')
    assert len(swaps.files()) == 1 and cached(swaps.go_on(prompt)) < 100


def test_another_build_behind_the_same_wrapper(swaps):
    wrapper, behind = swaps.root / "server", swaps.root / "behind"
    behind.write_text(str(downloads.conda_server(7880)))
    wrapper.write_text(f'#!/bin/sh\nexec $(cat {behind}) "$@"\n')
    wrapper.chmod(0o755)
    swaps.begin(f'binary = "{wrapper}"\n{SERVER}')
    swaps.go_on(tokens(150))
    swaps.swap_out()
    behind.write_text(str(downloads.conda_server(9222)))
    assert len(swaps.files()) == 1 and cached(swaps.go_on(tokens(150))) == 0


def test_a_conversation_that_never_comes_back_is_let_go(swaps):
    swaps.begin()
    swaps.go_on(tokens(150))
    for seed in (1, 2, 3):
        swaps.swap_out()
        assert len(swaps.files()) == 1
        swaps.go_on(tokens(4, seed))
    wait_for(lambda: not swaps.files())


def test_a_reload_keeps_it_in_ram_and_turning_it_off_deletes_it(swaps):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as runtime:
        swaps.env["XDG_RUNTIME_DIR"] = runtime
        swaps.begin()
        prompt = tokens(150)
        swaps.go_on(prompt)
        swaps.write("a", f"{SERVER}temp = 0.1\n", downloads.small_model())
        wait_for(lambda: swaps.status("a")["counters"]["starts"] == 2)
        assert cached(swaps.go_on([*prompt, 7])) == 150
        swaps.swap_out()
        # It made way after one request last time, so now it is saved before anything waits.
        swaps.go_on([*prompt, 7, 8])
        wait_for(lambda: (found := swaps.status("a"))["counters"]["contexts_reused"] == 2 and found["kept_contexts"])
        (file,) = Path(runtime).glob("llamad/contexts/a/*")
        assert swaps.status("a")["pid"] and file.stat().st_mode & 0o777 == 0o600 and not swaps.files()
        swaps.write("a", f"keep-context = false\n{SERVER}", downloads.small_model())
        wait_for(lambda: not file.exists())


@pytest.mark.parametrize("limit", ['max-size = "1M"', 'disk-writes = "5M"', 'max-age = "1s"'])
def test_the_limits(swaps, limit):
    swaps.begin(host=f"[contexts]\n{limit}\n")
    for seed in range(2 if "disk" in limit else 1):
        swaps.go_on(tokens(150, seed))
        swaps.swap_out()
    written = swaps.status("a")["counters"]["context_bytes_written"]
    assert written == 0 if "size" in limit else 3e6 < written < 5e6
    wait_for(lambda: len(swaps.files()) == ("disk" in limit), 5)


def test_saving_stops_where_restores_are_not_reused():
    experience, options = Experience(), {"in_ram": True, "is_awaited": True}
    for _ in range(3):
        assert experience.pays_to_save(3000, 20, 75 << 20, 0, **options)
        experience.judged(3000, was_reused=False, now=0)
    assert not experience.pays_to_save(3000, 20, 75 << 20, 3599, **options)
    assert experience.pays_to_save(3000, 20, 75 << 20, 3601, **options)
    assert experience.pays_to_save(6000, 40, 150 << 20, 0, **options)


def test_a_fast_card_saves_only_while_that_pays():
    """60,000 tokens of an 8B model on an H100: 8.5 s to read, and 2.8 s each to save and to restore."""
    experience, size = Experience(), 7_900_000_000
    for name in ("save_to_ram", "restore"):
        experience.measured(name, size, 2.8)
    assert experience.pays_to_save(60_000, 8.5, size, 0, in_ram=True, is_awaited=True)
    experience.judged(3000, was_reused=False, now=0)
    assert not experience.pays_to_save(60_000, 8.5, size, 0, in_ram=True, is_awaited=True)
    assert experience.pays_to_save(60_000, 8.5, size, 0, in_ram=True, is_awaited=False)


@given(st.floats(0, 100), st.integers(0, 1 << 34), st.booleans(), st.lists(st.booleans(), max_size=5))
def test_nothing_is_saved_that_takes_longer_than_reading_it_again(seconds, size, in_ram, history):
    experience = Experience()
    for was_reused in history:
        experience.judged(3000, was_reused=was_reused, now=-1e9)
    if experience.pays_to_save(1000, seconds, size, 0, in_ram=in_ram, is_awaited=True):
        assert experience.save_seconds(size, in_ram=in_ram) + size / experience.restore < seconds
        assert experience.pays_to_restore(seconds, size)


def test_a_request_is_matched_to_the_context_that_it_went_on_from():
    assert [reused([3000, 800], count) for count in (2990, 790, 30, 1000)] == [0, 1, None, None]

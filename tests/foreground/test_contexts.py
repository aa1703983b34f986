"""Saved conversations under `llamad run`, on real builds."""

import http.client
import json
import os
import random
import signal
import statistics
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pytest

from demo import downloads
from tests.support import household, models, shapes
from tests.support.household import ROUTES, SERVER, Chat, letters
from tests.support.waiting import wait_for


@pytest.fixture
def swaps(lab):
    """The models a and b, one at a time. Its runtime folder is on the same disk as its state, so saves go to disk."""

    def post(path, body, key=None):
        status, text = lab.call(path, body, headers={"x-api-key": key} if key else None)
        assert status == 200, text
        return text

    def go_on(prompt, name="a", **more):
        body = {"model": name, "prompt": prompt, "n_predict": 6, "temperature": 0, "ignore_eos": True}
        return json.loads(post("/completion", body | {"return_tokens": True} | more))

    def swap_out():
        go_on([5], "b", n_predict=1)

    def begin(text=SERVER, model=None, host="", gateway="", fresh=False):
        lab.weights = model or shapes.with_weights(shapes.dense(lab.root / "dense.gguf", layers=2))
        for name in ("a", "b", "fresh") if fresh else "ab":
            lab.write(
                name,
                text.replace("[server]", "keep-context = false\n[server]") if name == "fresh" else text,
                lab.weights,
            )
        lab.host(f"{gateway}[limits]\nmax-loaded = 1\n{host}")
        lab.serve(*["fresh"] * fresh)

    def chats(count, **options):
        found = [Chat(post, **options) for _ in range(count)]
        for chat in found:
            chat.say(letters(400, random.random()))
        return found

    random.seed(1)
    lab.post, lab.go_on, lab.swap_out, lab.begin, lab.chats = post, go_on, swap_out, begin, chats
    lab.files = lambda: [path for path in lab.state.glob("models/a/contexts/*") if path.suffix != ".TAG"]
    return lab


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, 280), k=count)


def cached(reply):
    return reply["timings"]["cache_n"]


def on_build(build, more=""):
    return f'binary = "{downloads.conda_server(build)}"\n{SERVER}{more}'


def gateway_of(lab):
    (found,) = (each for each in psutil.process_iter(["cmdline"]) if is_gateway(lab, each.info["cmdline"] or []))
    return found


def is_gateway(lab, words):
    return str(lab.socket.parent) in words and "llamad.gateway" in " ".join(words)


@pytest.mark.parametrize(
    ("build", "more"),
    [(6441, ""), (7880, "parallel = 2\n"), (9222, 'model-draft = "MODEL"\n')],
    ids=["b6441", "b7880-slots", "b9222-draft"],
)
def test_random_chats_reuse_their_past_and_get_the_replies_of_a_server_that_never_stopped(swaps, build, more):
    model = shapes.with_weights(
        shapes.dense(swaps.root / "m.gguf", layers=2, width=64, feed_forward=64, heads=1, kv_heads=1)
    )
    swaps.begin(on_build(build, more.replace("MODEL", str(model))), model, fresh=True)
    upsets = [partial(swaps.llamad, "stop", "a"), lambda: (swaps.llamad("pause"), swaps.llamad("resume"))]
    household.live_a_day(swaps.post, build, int(os.environ.get("LLAMAD_STEPS", 16)), upsets)
    counters = swaps.status("a")["counters"]
    assert counters["contexts_reused"] and counters["saved_seconds"] >= 0 and counters["context_bytes_written"] > 1e5


def test_those_checks_fail_if_a_wrong_conversation_is_restored(swaps):
    swaps.begin(fresh=True)
    first, second, third = swaps.chats(3, logprobs=True, top_logprobs=200, ignore_eos=True)
    swaps.swap_out()
    paths = sorted(swaps.files(), key=lambda path: path.stat().st_mtime_ns)
    texts = [path.read_bytes() for path in paths]
    assert len({*map(len, texts)}) == 1  # so that nothing but their contents tells them apart
    paths[0].write_bytes(texts[1])
    assert not first.goes_on()
    household.check_reply(first)  # the server notices other tokens, so that costs only time
    paths[2].write_bytes(texts[2][:4000] + texts[1][4000:])  # its own tokens, with another's cache
    assert second.goes_on() and third.goes_on()
    with pytest.raises(AssertionError, match="the reply is wrong"):
        household.check_reply(third)


@pytest.mark.parametrize("more", ["", "parallel = 1\n", "parallel = 2\n"], ids=["shared", "one", "two"])
def test_every_route_keeps_every_conversation(swaps, more):
    swaps.begin(SERVER + more)
    chats = [
        chat for route in ROUTES for stream in (False, True) for chat in swaps.chats(1, route=route, stream=stream)
    ]
    assert [chat.route for chat in chats if not chat.goes_on()] == []
    swaps.swap_out()
    assert len(swaps.files()) == len(chats)  # each turn has replaced the one before
    assert [chat.route for chat in chats if not chat.goes_on()] == []
    wait_for(lambda: swaps.status("a")["counters"]["contexts_reused"] >= 2 * len(chats))
    for record in swaps.status()["requests"][-len(chats) :]:
        assert record["cached_from"] == "disk" and record["cached_tokens"] > 400 > 80 > record["prompt_tokens"]


@pytest.mark.parametrize(
    ("more", "statistic"),
    # With its own cache on, the server can move a turn there before it is saved. A swap then loses that one.
    [("", max), ("parallel = 2\n", max), ('model-draft = "MODEL"\n', statistics.median)],
    ids=["shared", "two", "own-cache"],
)
def test_more_users_than_slots_chat_at_once(swaps, more, statistic):
    swaps.begin(SERVER + more.replace("MODEL", str(swaps.root / "dense.gguf")))

    def use(number):
        chat, read = Chat(swaps.post, "aab"[number % 3], system=letters(100, 0), stream=number % 2 == 0), []
        chat.say(letters(400, number + 1))
        for turn in range(3):
            Chat(swaps.post, chat.model).say(letters(200, -turn))
            read.append(chat.say(letters(10, turn)))
        return read

    with ThreadPoolExecutor(9) as pool:
        read = list(pool.map(use, range(9)))
    assert statistic([tokens for turns in read for tokens in turns]) < 80, read


def test_several_answers_or_prompts_at_once_reuse_their_past_and_displace_nobody(swaps):
    swaps.begin()
    plain, swipes = swaps.chats(1)[0], swaps.chats(1, n=2)[0]
    assert plain.goes_on() and swipes.goes_on()
    batch = {"model": "a", "prompt": [letters(300, 1), letters(300, 2)], "n_predict": 1}
    assert [min(map(cached, json.loads(swaps.post("/completion", batch)))) > 250 for _ in range(2)] == [False, True]
    swaps.swap_out()
    assert plain.goes_on() and swipes.goes_on()


def test_a_new_conversation_does_not_read_the_start_of_the_template_again(swaps):
    swaps.begin()
    assert all(cached(json.loads(chat.reply)) > 20 for chat in swaps.chats(3, system="Be brief.")[1:])


def test_a_shared_start_an_edit_and_an_old_branch_reuse_all_that_they_share(swaps):
    swaps.begin()
    tools = [{"name": "look", "description": letters(300, 1), "input_schema": {"type": "object"}}]
    system = "x-anthropic-billing-header: cc_version=2.1; cc_entrypoint=cli; cch={};" + letters(3000, 2)
    (agent,) = swaps.chats(1, route="/v1/messages", system=system.format("a5145"), tools=tools)
    for number in range(3):
        agent.say(letters(300, number))
    swaps.swap_out()
    helper = Chat(swaps.post, route="/v1/messages", system=system.format("0b0b0") + "today", tools=tools)
    assert helper.say(letters(300, 7)) < 500
    edited = agent.branch(4)
    assert edited.say(letters(100, 8)) < 200
    swaps.swap_out()
    assert agent.goes_on() and helper.goes_on() and edited.goes_on()


def test_a_server_that_has_slept_gets_them_back(swaps):
    swaps.begin(SERVER + "sleep-idle-seconds = 3\n")
    (chat,) = swaps.chats(1)
    wait_for(lambda: swaps.status("a")["state"] == "asleep")
    assert chat.goes_on()


def test_a_conversation_is_offered_only_to_its_own_key_and_leaves_no_text(swaps):
    (swaps.folder / "keys").write_text("ann\nbob\n")
    swaps.begin(gateway='api-key-file = "keys"\n')
    ann, bob = (partial(swaps.post, key=key) for key in ("ann", "bob"))
    for text, swap in ((letters(20, 1), False), (letters(400, 2), False), (letters(400, 3), True)):
        (chat := Chat(ann)).say(text)
        if swap:
            Chat(ann, "b").say("hi")
        guess = Chat(bob, id_slot=0)
        guess.say(text)
        assert cached(json.loads(guess.reply)) == 0
    assert chat.goes_on()
    conversations = {*swaps.files(), *swaps.folder.iterdir(), swaps.weights}
    for path in set(filter(Path.is_file, swaps.root.rglob("*"))) - conversations:
        assert text[:30].encode() not in path.read_bytes(), path
    assert {path.stat().st_mode & 0o077 for path in [*swaps.files(), *swaps.root.glob("llamad/conversations/*")]} == {0}


def test_a_refused_request_and_a_client_that_gives_up_lose_nothing(swaps):
    swaps.begin(SERVER + "parallel = 1\n")
    chat, other = swaps.chats(2)
    too_long = other.branch()
    too_long.messages.append({"role": "user", "content": letters(9000, 1)})
    assert swaps.call(other.route, too_long.body())[0] == 400
    assert chat.goes_on()
    for stream in (True, False):
        impatient = chat.branch()
        impatient.messages.append({"role": "user", "content": letters(100, stream)})
        connection = http.client.HTTPConnection("127.0.0.1", swaps.port, timeout=10)
        connection.request(
            "POST",
            chat.route,
            json.dumps(impatient.body() | {"max_tokens": 6000, "stream": stream, "ignore_eos": True}),
        )
        wait_for(lambda: '"has_next_token": true' in swaps.call("/slots?model=a")[1])
        connection.close()
        assert other.goes_on()
        assert chat.say(impatient.messages[-1]["content"]) < 70


def test_they_outlast_the_gateway_and_a_silent_daemon_holds_no_request_for_long(swaps):
    swaps.begin()
    chats = swaps.chats(2)
    (gateway := gateway_of(swaps)).send_signal(signal.SIGTERM)  # it saves on its way out
    wait_for(lambda: not gateway.is_running())
    first_turn = max(path.stat().st_size for path in swaps.files())
    assert all(chat.goes_on() for chat in chats)
    wait_for(lambda: swaps.status("a")["kept_bytes"] > 2.25 * first_turn and len(swaps.files()) == 2)  # after a quiet
    gateway_of(swaps).kill()
    psutil.Process(swaps.status("a")["pid"]).kill()
    assert all(chat.goes_on() for chat in chats)
    swaps.daemon.send_signal(signal.SIGSTOP)
    waker = threading.Timer(30, swaps.daemon.send_signal, [signal.SIGCONT])
    waker.start()
    assert chats[1].goes_on() and swaps.chats(2) and waker.is_alive()
    waker.cancel()
    swaps.daemon.send_signal(signal.SIGCONT)


def test_an_older_build_goes_on_with_a_sliding_window(swaps):
    swaps.begin(model=shapes.with_weights(shapes.sliding_window(swaps.root / "window.gguf", layers=6)))
    chats = swaps.chats(2)
    swaps.swap_out()
    assert [chat.goes_on() for chat in chats * 2] == [True] * 4


def test_the_status_says_when_a_build_cannot_save_or_reuse_and_when_keeping_is_off(swaps):
    swaps.begin(model=shapes.with_weights(shapes.hybrid(swaps.root / "hybrid.gguf", layers=4)))
    first, second = swaps.chats(2)
    assert first.branch(0).say(first.messages[0]["content"]) < 100 and second.goes_on()  # from the server's own cache
    swaps.swap_out()
    assert second.goes_on() and "could not use" not in swaps.llamad("status").stdout
    assert first.branch(0).say(first.messages[0]["content"]) > 400
    wait_for(lambda: "a: this build of llama.cpp could not use the last" in swaps.llamad("status").stdout)

    models.projector(projector := swaps.root / "mmproj.gguf")
    swaps.model("a", server=f'mmproj = "{projector}"\n')
    swaps.model("b", "keep-context = false\n")
    swaps.llamad("reload")
    for seed in (1, 2):
        swaps.go_on(tokens(70, seed))
    assert cached(swaps.go_on(tokens(70, 1))) > 60
    assert "cannot save a model with a projector" in swaps.status("a")["keeping_limited"]
    swaps.swap_out()
    assert "b: conversations are not kept, because `keep-context` is false" in swaps.llamad("status").stdout


def test_each_way_of_going_stale(swaps):
    model, adapter = swaps.root / "m.gguf", swaps.root / "lora.gguf"
    shapes.with_weights(shapes.dense(model, layers=1, width=576, heads=9, kv_heads=3))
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
    swaps.swap_out()
    assert cached(swaps.go_on(prompt, lora=[{"id": 0, "scale": 0.2}])) == 0
    swaps.go_on(tokens(140, seed=1), lora=[{"id": 0, "scale": 0.2}])
    swaps.swap_out()
    assert len(swaps.files()) == 1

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


def test_an_edit_keeps_them_in_ram_and_turning_it_off_deletes_them(swaps):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as runtime:
        swaps.env["XDG_RUNTIME_DIR"] = runtime
        swaps.begin()
        chats = swaps.chats(2)
        swaps.write("a", f"{SERVER}temp = 0.1\n", swaps.weights)
        wait_for(lambda: swaps.status("a")["counters"]["starts"] == 2)
        assert all(chat.goes_on() for chat in chats)
        wait_for(lambda: [record["cached_from"] for record in swaps.status()["requests"][2:]] == ["ram", "ram"])
        assert not swaps.files()
        swaps.write("a", f"keep-context = false\n{SERVER}", swaps.weights)
        wait_for(
            lambda: not [*Path(runtime).glob("llamad/contexts/a/*"), *Path(runtime).glob("llamad/conversations/*")]
        )


@pytest.mark.parametrize(
    ("limit", "kept", "note"),
    [
        ('max-size = "100K"', [False, False, False], "does not fit; raise `max-size`"),
        ('max-size = "1200K"', [True, True, False], "the oldest are deleted; raise `max-size`"),
        ('disk-writes = "700K"', [False, False, True], "raise `disk-writes`"),
        ('max-age = "1s"', [False, False, False], ""),
    ],
)
def test_the_limits(swaps, limit, kept, note):
    swaps.begin(host=f"[contexts]\n{limit}\n")
    chats = swaps.chats(3)
    swaps.swap_out()
    wait_for(lambda: len(swaps.files()) == sum(kept), 5)
    assert note in swaps.llamad("status").stdout
    assert [chat.goes_on() for chat in reversed(chats)] == kept

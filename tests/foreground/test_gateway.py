"""The gateway under `llamad run`, with a real build, a real model and the official clients."""

import contextlib
import http.client
import json
import random
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from demo import downloads
from llamad.gateway import routing
from llamad.gateway.wire import Request
from tests.support.waiting import free_port, wait_for

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
EMBEDS = 'embeddings = true\npooling = "mean"\n'


def test_the_official_clients(lab):
    lab.model("smol", 'aliases = ["org/smol:q8"]\n', "[variants.brief]\nmax_tokens = 3\ndrop-params = 'max_tokens'\n")
    lab.model("embed", "listed = false\n", EMBEDS)
    lab.host("[limits]\nmax-loaded = 1\n")
    lab.serve()
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{lab.port}/v1", api_key="unused", max_retries=0)
    listed = {model.id: (model.state, model.context_length) for model in client.models.list()}
    assert listed == dict.fromkeys(["smol", "brief", "org/smol:q8"], ("stopped", 512))
    options = {"messages": QUESTION, "max_tokens": 12, "temperature": 0}
    for _ in range(2):
        assert "Paris" in client.chat.completions.create(model="org/smol:q8", **options).choices[0].message.content
        assert len(client.embeddings.create(model="embed", input="Hello").data[0].embedding) == 576
    chunks = client.chat.completions.create(model="smol", stream=True, **options)
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
    assert client.chat.completions.create(model="brief", **options).usage.completion_tokens == 3
    assert (
        "Paris"
        in client.responses.create(model="smol", input=QUESTION, max_output_tokens=12, temperature=0).output_text
    )
    with pytest.raises(openai.APIStatusError, match=r"(?i)audio"):  # the model's own answer
        client.audio.transcriptions.create(model="smol", file=("a.wav", b'name="model"\r\n' * 9000))
    with pytest.raises(openai.NotFoundError, match="did you mean smol"):
        client.chat.completions.create(model="smoll", **options)

    claude = anthropic.Anthropic(base_url=f"http://127.0.0.1:{lab.port}", api_key="unused", max_retries=0)
    options = {"messages": QUESTION, "max_tokens": 12, "extra_body": {"temperature": 0}}
    assert "Paris" in claude.messages.create(model="smol", **options).content[0].text
    with claude.messages.stream(model="smol", **options) as stream:
        assert "Paris" in "".join(stream.text_stream)
    assert [model.id for model in claude.models.list()] == list(listed)

    assert json.loads(lab.call("/props?model=smol")[1])["total_slots"] == 4
    assert (
        lab.call("/upstream/smol")[0] == 308
        and "<html" in lab.call("/upstream/smol/", headers={"Accept-Encoding": "identity"})[1].lower()
    )
    status = wait_for(lambda: len((found := lab.status())["requests"]) >= 12 and found)
    assert [(model["kind"], model["counters"]["starts"]) for model in status["models"]] == [("on demand", 1)] * 2
    first = status["requests"][0]
    assert first["asked"] == "org/smol:q8" and 0 < first["wait_seconds"] < first["first_token_seconds"]
    assert first["tokens"] and first["tokens_per_second"] and first["status"] == 200
    assert 'llamad_model_requests_total{model="embed"} 2.0' in lab.call("/metrics")[1]


def test_the_listed_context_is_the_one_that_a_request_gets(lab):
    lab.write("long", "[server]\nctx-size = 9216\nparallel = 1\n", downloads.small_model())
    assert "at most 8,192 tokens, so ctx-size = 8192 would do" in lab.check().stdout
    lab.serve()
    assert json.loads(lab.call("/v1/models/long")[1])["context_length"] == 8192
    assert json.loads(lab.llamad("fit", "long", "--json").stdout)["context_size"] == 8192
    assert json.loads(lab.call("/slots?model=long")[1])[0]["n_ctx"] == 8192


def test_a_burst_for_two_models_takes_two_loads_and_a_busy_one_starves_nobody(lab):
    lab.model("a")
    lab.model("b")
    lab.host('max-wait = "3s"\n[limits]\nmax-loaded = 1\n')
    lab.serve()
    with ThreadPoolExecutor(20) as pool:
        assert [status for status, _ in pool.map(lab.complete, "ab" * 10)] == [200] * 20
        assert sorted((m["counters"]["starts"], bool(m["pid"])) for m in lab.status()["models"]) == [
            (1, False),
            (1, True),
        ]

        done = threading.Event()

        def keep_busy():
            return {lab.complete("a", 8)[0] for _ in iter(done.is_set, True)}

        clients = [pool.submit(keep_busy) for _ in range(3)]
        wait_for(lambda: lab.status("a")["state"] == "busy")
        assert lab.complete("b")[0] == 200
        done.set()
        assert [client.result() for client in clients] == [{200}] * 3


def test_pinned_idle_broken_and_paused_models(lab):
    lab.model("a", 'idle-stop = "1s"\n')
    lab.model("manual", "on-demand = false\n")
    lab.write("broken", "", lab.root / "gone.gguf")
    lab.write("unloadable", "")
    (crashes := lab.root / "crashes").write_text(
        '#!/bin/sh\ncase "$*" in *--model*) kill -SEGV $$;; esac\nexec llama-server "$@"\n'
    )
    crashes.chmod(0o755)
    lab.model("crashing", f'binary = "{crashes}"\n')
    lab.serve()
    for name, said in [
        ("manual", "`llamad start manual`"),
        ("broken", "gone.gguf"),
        ("unloadable", "did not load"),
        ("crashing", "SIGSEGV"),
    ]:
        status, text = lab.complete(name)
        assert status == 503 and said in text
    assert lab.complete("unloadable")[0] == 503 and lab.status("unloadable")["counters"]["starts"] == 1
    assert lab.complete("a")[0] == 200
    wait_for(lambda: lab.status("a")["state"] == "stopped")
    assert lab.complete("a")[0] == 200 and lab.llamad("start", "a").returncode == 0
    time.sleep(1.3)
    assert lab.status("a")["kind"] == "pinned"
    assert "starts a again" in lab.llamad("pause").stdout and lab.status("a")["state"] == "stopped"
    assert "llamad resume" in lab.complete("a")[1] and lab.llamad("start", "a").returncode == 1
    assert "a is back" in lab.llamad("resume").stdout and lab.status("a")["kind"] == "pinned"


def test_a_client_that_leaves_frees_its_slot(lab):
    lab.model("a")
    lab.serve("a")
    for stream in (True, False):
        body = json.dumps({"prompt": "Once", "n_predict": 490, "ignore_eos": True, "stream": stream})
        connection = http.client.HTTPConnection("127.0.0.1", lab.port)
        connection.request("POST", "/completion", body)
        wait_for(lambda: lab.status("a")["state"] == "busy")
        connection.close()
        wait_for(lambda: lab.status("a")["state"] == "idle")
    assert [record["status"] for record in lab.status()["requests"]] == [499, 499]
    assert (lab.status("a")["counters"]["generated_tokens"] or 0) < 490


def test_keys_origins_and_closed_routes(lab):
    (lab.folder / "own.key").write_text("own-key\n")
    lab.model("open")
    lab.model("keyed", 'api-key-file = "own.key"\n')
    lab.serve()

    def answer(name="open", **headers):
        return lab.complete(name, headers={key.replace("_", "-"): value for key, value in headers.items()})[0]

    assert [answer("keyed"), answer("keyed", authorization="Bearer wrong")] == [401, 401]
    assert lab.status("keyed")["state"] == "stopped" and answer("keyed", x_api_key="own-key") == 200
    assert [answer(origin="https://evil.example"), answer(host="evil.example"), answer(origin="null")] == [403] * 3
    assert answer(sec_fetch_site="cross-site", sec_fetch_dest="image") == 403
    assert [answer(), answer(origin="http://localhost:3000"), answer(host="192.168.1.5:9930")] == [200] * 3
    for path in [
        "/slots/0?action=save&model=open",
        "/upstream/open/%70rops",
        "//lora-adapters",
        "/v1/../tools",
        "/%u006cora-adapters",
        "/props#",
    ]:
        assert lab.call(path, {"model": "open"})[0] in (400, 403)

    (lab.folder / "gateway.key").write_bytes(b"# mine\r\nfirst\r\n")
    lab.host('api-key-file = "gateway.key"\n')
    wait_for(lambda: answer() == 401)
    assert lab.call("/health")[0] == 200 and lab.call("/v1/models")[0] == 401
    assert lab.call("/health?model=x")[0] == lab.call("/health", "{}", "GET")[0] == 401
    assert answer(authorization="Bearer first", host="evil.example", origin="https://evil.example") == 200
    assert [answer("keyed", x_api_key="first"), answer(x_api_key="own-key"), answer("keyed", x_api_key="own-key")] == [
        401,
        401,
        200,
    ]
    (lab.folder / "gateway.key").write_text("second\n")
    wait_for(lambda: answer(x_api_key="second") == 200)
    assert answer(x_api_key="first") == 401


def test_bad_requests_get_an_answer_and_listen_applies_on_save(lab):
    lab.model("a")
    lab.model("b")
    lab.serve()

    def raw(data):
        with socket.create_connection(("127.0.0.1", lab.port)) as sock:
            sock.sendall(data)
            return [*map(int, re.findall(rb"HTTP/1.1 (\d+)", b"".join(iter(lambda: sock.recv(65536), b""))))]

    post, last = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\n", b"Connection: close\r\n"
    assert raw(b"\x16\x03\x01 hello\r\n\r\n") == [400]
    assert raw(post + b"X: " + b"x" * 200_000 + b"\r\n\r\n") == [431]
    assert raw(post + b"Content-Length: 999999999\r\n\r\n") == [413]
    chunked = b'Transfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n9\r\n{"model":\r\n4\r\n"a"}\r\n0\r\n\r\n'
    assert raw(post + chunked + post + last + b"Content-Length: 2\r\n\r\n{}") == [100, 200, 400]
    for body in ['{"model": 3, "x": {"model": ', '{"model":' + "[" * 200_000]:
        assert lab.call("/tokenize", body)[0] == 400

    old, lab.port = lab.port, free_port()
    lab.host()
    wait_for(lambda: lab.status()["gateway_url"] == f"http://127.0.0.1:{lab.port}/v1")
    assert lab.complete("a")[0] == 200
    with socket.create_server(("127.0.0.1", old)):
        lab.port = old
        lab.host()
        wait_for(lambda: "the gateway cannot listen" in lab.llamad("status").stdout)
        lab.port = int(re.findall(r":(\d+)/", lab.status()["gateway_url"])[0])
        assert lab.port != old and lab.complete("a")[0] == 200


def test_ten_thousand_mixed_requests(lab):
    lab.model("a", "", "[variants.b]\nadd_special = true\n")
    lab.model("embed", "", EMBEDS)
    lab.serve()
    kinds = [("/tokenize", {"model": "a", "content": "x" * 50}), ("/tokenize", {"model": "b", "content": "é"})] * 30
    kinds += [("/detokenize", {"model": "embed", "tokens": [5], "padding": "x" * 70_000}), ("/v1/models", None)] * 18
    kinds += [("/health", None), ("/slots?model=a", None), ("/v1/embeddings", {"model": "embed", "input": "a"})]
    kinds += [("/completion", {"model": "a", "prompt": "a", "n_predict": 1, "stream": True})]

    def client(seed):
        connection, chance = http.client.HTTPConnection("127.0.0.1", lab.port, timeout=60), random.Random(seed)
        return {lab.call(*chance.choice(kinds), connection=connection if seed else None)[0] for _ in range(1250)}

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(client, range(8))) == [{200}] * 8


values = st.recursive(
    st.text('model":\\ é', max_size=9) | st.just("model"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["model", 'a"model', "b"]), inner),
    max_leaves=4,
)


@given(st.text('ab"\\é/', min_size=1), values, values, st.booleans(), st.sampled_from([None, 1]))
def test_the_quick_search_for_the_model_agrees_with_a_full_parse(name, before, after, ascii_only, indent):
    body = json.dumps({'x"model': before, "model": name, "z": after}, ensure_ascii=ascii_only, indent=indent)
    assert routing.model_named(Request(b"POST", b"/", [], {}, True, body.encode())) == name
    body = json.dumps({"x": {"model": name}, "y": str(before), "z": {"model": name}}, indent=indent)
    assert routing.model_named(Request(b"POST", b"/", [], {}, True, body.encode())) is None
    body = json.dumps({"messages": str(before), "model": name}, ensure_ascii=ascii_only, indent=indent)
    assert routing.model_named(Request(b"POST", b"/", [], {}, True, body.encode())) == name


def test_a_key_is_revoked_whatever_else_is_wrong(lab):
    keys, port = lab.root / "keys", free_port()
    keys.write_text("alice # her laptop\nbob\t# his phone\nhash#inside\n")
    top = f'port = {port}\napi-key-file = "{keys}"\n'
    lab.model("a", top)
    lab.model("stopped", f'api-key-file = "{keys}"\n')
    lab.serve("a")

    def valid(name="a"):
        tried = ["alice", "bob", "hash#inside", "alice # her laptop", ""]
        return [key for key in tried if lab.call(f"/props?model={name}", headers={"x-api-key": key})[0] != 401]

    def on_its_port(key):
        with contextlib.suppress(OSError):
            own = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
            return lab.call("/props", headers={"Authorization": f"Bearer {key}"}, connection=own)[0]

    assert valid() == ["alice", "bob", "hash#inside"]
    lab.model("a", top, "broken =\n")
    keys.write_text("alice\n")
    wait_for(lambda: valid() == ["alice"] and (on_its_port("alice"), on_its_port("bob")) == (200, 401))
    lab.model("a", top)
    for revoke in (lambda: keys.write_text("# nobody\n"), keys.unlink):
        revoke()
        lab.llamad("reload")
        wait_for(lambda: valid() == valid("stopped") == [] and on_its_port("alice") == on_its_port("") == 401)
        assert "keys" in lab.status("a")["problem"] or "holds no key" in lab.status("a")["problem"]
    keys.write_text("bob\n")
    wait_for(lambda: valid() == valid("stopped") == ["bob"])
    lab.llamad("stop", "stopped")
    keys.write_text("alice\n")  # outside the config folder, of a model that does not run
    wait_for(lambda: lab.call("/props?model=stopped&autoload=false", headers={"x-api-key": "bob"})[0] == 401)


def test_a_taken_port_evicts_nothing_and_a_lower_limit_does(lab):
    with socket.create_server(("127.0.0.1", 0)) as rival:
        lab.model("a")
        lab.model("b")
        lab.model("taken", f"port = {rival.getsockname()[1]}\n")
        lab.host("[limits]\nmax-loaded = 2\n")
        lab.serve()
        assert lab.complete("a")[0] == lab.complete("b")[0] == 200
        for _ in range(2):
            status, text = lab.complete("taken")
            assert status == 503 and "is taken by another program" in text
    assert [model["state"] for model in lab.status()["models"]] == ["idle", "idle", "stopped"]
    lab.host("[limits]\nmax-loaded = 1\n")
    wait_for(lambda: [model["state"] for model in lab.status()["models"]] == ["stopped", "idle", "stopped"], 10)


@pytest.mark.parametrize("directly", [False, True], ids=["through the gateway", "on its own port"])
def test_two_users_keep_a_model_busy_and_an_impatient_client_wants_another(lab, directly):
    port, done = free_port(), threading.Event()
    lab.model("a", f"port = {port}\n" if directly else "")
    lab.model("b")
    lab.host('max-wait = "2s"\n[limits]\nmax-loaded = 1\n')
    lab.serve()
    lab.complete("a")

    def ask(name, tokens, to, timeout):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", to, timeout=timeout)) as connection:
            with contextlib.suppress(TimeoutError):
                return lab.complete(name, tokens, connection=connection)[0]
            return None

    def keep_busy(tokens):
        return {ask("a", tokens, port if directly else lab.port, 60) for _ in iter(done.is_set, True)}

    with ThreadPoolExecutor() as pool:
        users = [pool.submit(keep_busy, tokens) for tokens in (23, 37)]
        try:
            if directly:
                waiting = pool.submit(lab.complete, "b")
                wait_for(lambda: "b: waiting for a, which is busy" in lab.llamad("status").stdout)
                time.sleep(2)
                assert ask("a", 2, lab.port, 10) == 200 and not waiting.done()
            else:
                wait_for(lambda: ask("b", 2, lab.port, 1.5) == 200)
        finally:
            done.set()
        assert [user.result() for user in users] == [{200}] * 2 and (not directly or waiting.result()[0] == 200)


def keys_that_work(lab, path, tried=("own", "shared", "")):
    return [key for key in tried if lab.call(path, headers={"x-api-key": key})[0] != 401]


def test_a_broken_file_does_not_hand_its_model_to_the_default_keys(lab):
    for name in ("own", "shared"):
        (lab.folder / name).write_text(name)
    lab.host('[defaults]\napi-key-file = "shared"\n')
    lab.model("a", 'api-key-file = "own"\n')
    lab.serve()
    for text in ('api-key-file = "own\n', 'api-key-fil = "own"\n'):
        lab.model("a", text)
        lab.llamad("reload")
        assert lab.status("a")["problem"] and keys_that_work(lab, "/props?model=a&autoload=false") == ["own"]


def test_a_new_key_closes_the_gateway_whatever_else_is_wrong(lab):
    (lab.folder / "own").write_text("own")
    lab.model("a")
    lab.serve()
    for text, valid in (('api-key-file = "missing"\n', []), ('api-key-file = "own"\nmlock = 3\n', ["own"])):
        lab.model("a", text)
        wait_for(lambda valid=valid: keys_that_work(lab, "/props?model=a&autoload=false") == valid)
    lab.model("a")
    lab.host('api-key-file = "own"\n[limits]\nmax-loaded = "many"\n')
    wait_for(lambda: keys_that_work(lab, "/v1/models") == ["own"])

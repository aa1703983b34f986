"""llamad import, on each kind of setup."""

import shlex
import subprocess
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from demo import downloads
from llamad.importers.exposure import Destination
from llamad.importers.read import read_setup
from llamad.importers.render import render
from llamad.problems import Invalid


def imported(text, path=None):
    found = read_setup(text, path, "/home/u")
    return render(found, Destination()), "\n".join(found.notes + found.advice)


def only(text, path=None):
    (table,) = imported(text, path)[0].models.values()
    return table


def test_a_script_with_variables_arrays_and_wrappers(tmp_path):
    script = f"""#!/bin/bash
        set -eu
        DIR=~/m; CTX=${{CTX:-4096}}
        export CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=1,0 LLAMA_ARG_THREADS=3
        args=(-m "$DIR/a b.gguf" -c $CTX   # the window
              -ot 'x$=CPU' -ot "y=CPU")
        args+=(--api-key one,two --mlock)
        touch {tmp_path}/ran
        cd /opt/llama
        exec taskset -c 0-3 ./llama-server "${{args[@]}}" --host 0.0.0.0 --port=81 -fa --seed -1 2>&1 | tee log &
    """
    folder, said = imported(script)
    assert folder.models == {
        "a-b": {
            "model": "/home/u/m/a b.gguf",
            "binary": "/opt/llama/llama-server",
            "api-key-file": "a-b.key",
            "port": 81,
            "host": "0.0.0.0",
            "mlock": True,
            "gpu": [1, 0],
            "server": {"threads": 3, "ctx-size": 4096, "override-tensor": ["x$=CPU", "y=CPU"]}
            | {"flash-attn": True, "seed": -1},
            "service": {"CPUAffinity": "0-3"},
        }
    }
    assert folder.keys == {"a-b.key": ["one", "two"]}
    assert f"not carried over: `touch {tmp_path}/ran`" in said and not (tmp_path / "ran").exists()


def test_functions_subshells_and_the_usual_idioms(tmp_path):
    (tmp_path / "common.env").write_text("# shared\nCTX=$((32 * 1024))\n")
    script = """
        DIR="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
        source "$DIR/common.env"
        : "${PORT:=81}"
        pkill llama-server; llama-server --version
        start() {
            local file="$1.gguf"
            llama-server -m "$DIR/$file" --port "$2" -a "${file%.gguf}" -c $CTX --api-key "$(cat ~/key)" &
        }
        start a $PORT
        (cd /srv && llama-server -m b.gguf --port 81 --log-file b.log) &
        llama-server -m "$PWD/c.gguf" --port 82
    """
    folder, said = imported(script, tmp_path / "run.sh")
    server = {"alias": "a", "ctx-size": 32768}
    assert folder.models == {
        "a": {"model": f"{tmp_path}/a.gguf", "api-key-file": "/home/u/key", "port": 81, "server": server},
        "b": {"model": "/srv/b.gguf", "server": {"log-file": "/srv/b.log"}},
        "c": {"model": f"{tmp_path}/c.gguf", "port": 82},
    }
    assert "b has no port, since a has 81" in said and folder.at_boot == ["a", "c"]


COMPOSE = "services:\n  a:\n    image: llama.cpp\n    command: -m /m.gguf --host 0.0.0.0 {}\n    {}\n".format


@pytest.mark.parametrize(
    "text",
    [
        'llama-server -m /m.gguf --host 0.0.0.0 --api-key "$KEY"',
        "source /nowhere; llama-server -m /m.gguf --host 0.0.0.0",
        "docker run -e LLAMA_API_KEY -p 1:8080 llama.cpp -m /m.gguf",
        "docker run --env-file /nowhere -p 1:8080 llama.cpp -m /m.gguf",
        "[Service]\nEnvironmentFile=/nowhere\nExecStart=llama-server -m /m.gguf --host 0.0.0.0",
        "models:\n  a: {cmd: 'llama-server -m /m.gguf --api-key ${env.KEY}'}",
        COMPOSE("--api-key ${KEY:?set it}", "ports: ['1:8080']"),
        COMPOSE("", "ports: ['1:8080']\n    env_file: nowhere"),
        COMPOSE("", "ports: ['1:8080']\n    environment: [LLAMA_API_KEY]"),
        COMPOSE("", "expose: [8080]"),
        COMPOSE("", "ports: ['[::1]:1:8080']"),
        COMPOSE("", "ports: ['1:8080']\n    extends: base"),
        COMPOSE("", "ports: ['1:8080']\n    entrypoint: [/app/llama-server, --api-key, k]"),
        "llama-server -m /m.gguf --host 0.0.0.0 --jinja $MORE",
        "doppler run -- llama-server -m /m.gguf --host 0.0.0.0",
        "export $(xargs <.env); llama-server -m /m.gguf --host 0.0.0.0",
        "[Service]\nIPAddressDeny=any\nExecStart=llama-server -m /m.gguf --host 0.0.0.0",
        "[*]\nhost = 0.0.0.0\n[m]\nmodel = /m.gguf\n",
    ],
)
def test_what_was_closed_is_not_opened_and_no_key_is_made_up(text):
    folder, _ = imported(text)
    assert not any(folder.keys.values()) and not any("allow-anonymous" in table for table in folder.models.values())
    assert "allow-anonymous" not in folder.host.get("gateway", {})


ROUTER = "llama-server --models-dir /nowhere --host 0.0.0.0"


@pytest.mark.parametrize(
    ("text", "file", "keys"),
    [
        (f"{ROUTER} --api-key-file /etc/keys", "/etc/keys", None),
        (f"cd /srv; {ROUTER} --api-key-file keys", "/srv/keys", None),
        (f"LLAMA_ARG_API_KEY_FILE=/etc/keys {ROUTER}", "/etc/keys", None),
        (f"LLAMA_API_KEY=k {ROUTER}", "gateway.key", ["k"]),
        (f"{ROUTER} --api-key a --api-key b,c", "gateway.key", ["a", "b", "c"]),
    ],
)
def test_a_routers_keys_become_the_gateways(text, file, keys):
    folder, said = imported(text)
    assert folder.host["gateway"] == {"api-key-file": file, "listen": ["127.0.0.1:9930", "0.0.0.0:8080"]}
    assert folder.keys.get(file) == keys and "no key" not in said


def test_one_server_of_an_input_does_not_open_another():
    folder, said = imported(f"{ROUTER} &\nllama-server -m /private.gguf --port 81")
    assert not folder.host and "it would open private to the network too" in said
    folder, _ = imported(f"{ROUTER} --api-key one &\n{ROUTER} --port 81 --api-key two")
    assert [folder.keys[table["api-key-file"]] for table in folder.models.values()] == [["one"], ["two"]]
    assert not folder.host
    assert "listen" not in imported(f"{ROUTER} --api-key k --ssl-key-file /k --ssl-cert-file /c")[0].host["gateway"]
    assert imported(ROUTER)[0].host["gateway"]["allow-anonymous"]


def test_an_import_and_the_folder_that_it_goes_into_do_not_open_each_other(pit):
    def run_import(text):
        (file := pit.root / "run.sh").write_text(text)
        return pit.llamad("import", file, "--out", pit.folder).stderr

    pit.write("mine", "")
    assert "it would open mine to the network too" in run_import(ROUTER)
    assert not (pit.folder / "llamad.toml").exists()

    (pit.folder / "model.toml").unlink()
    (pit.folder / "llamad.toml").write_text('[gateway]\nlisten = "0.0.0.0:9930"\nallow-anonymous = true\n')
    assert "nothing was written" in run_import("llama-server -m /private.gguf")
    assert not (pit.folder / "private.toml").exists()
    run_import(f"{ROUTER} --api-key-file /etc/keys")
    assert tomllib.loads((pit.folder / "model.toml").read_text())["api-key-file"] == "/etc/keys"


def test_an_import_says_who_else_may_reach_a_server_that_was_private():
    found = read_setup("llama-server -m /private.gguf", None, "/home/u")
    render(found, Destination(has_gateway_keys=True, is_on_the_network=True))
    assert "who has a key of the gateway can use private too" in found.notes[-1]
    assert "may have had a key" in imported("llama-server -m /private.gguf $UNKNOWN")[1]


def test_an_address_that_the_gateway_cannot_take_is_left_out():
    folder, said = imported(f"{ROUTER.replace('0.0.0.0', 'lab.example')} --api-key k")
    assert "listen" not in folder.host["gateway"] and "the address lab.example:8080" in said


def test_doctor_finds_a_gateway_that_is_open_beside_models_with_keys(pit):
    (pit.folder / "llamad.toml").write_text('[gateway]\nlisten = "0.0.0.0:8080"\nallow-anonymous = true\n')
    (pit.folder / "keys").write_text("k\n")
    pit.write("imported", 'api-key-file = "keys"\n')
    pit.write("later", "")
    said = pit.llamad("doctor", "--config-dir", pit.folder).stdout
    assert "anyone on the network can use later and any model" in said and "line of imported.toml" in said


def test_a_units_escapes_and_home_and_yamls_names():
    command = r"""/bin/sh -c 'llama-server -m ~/m.gguf --chat-template-kwargs "{\\"a\\":1}" -a x\x2dy -ot b\.1=CPU'"""
    table = only(f"[Service]\nUser=nosuch\nExecStart={command}\n")
    assert table["model"] == "/home/nosuch/m.gguf" and table["server"]["chat-template-kwargs"] == '{"a":1}'
    assert table["server"]["alias"] == "x-y"
    swap = "models:\n  3.10: &a {cmd: llama-server -m /m.gguf}\n  off: {<<: *a}"
    assert list(imported(swap)[0].models) == ["3.10", "off"]


@pytest.mark.parametrize(
    ("command", "alias"),
    [
        ("-/m/llama-server -m /m/a.gguf -a ${A}", "b"),
        ("@/m/llama-server shown -m /m/a.gguf -a ${A}", "b"),
        (":/m/llama-server -m /m/a.gguf -a x$$y", "x$$y"),
        ("|cd /m && ./llama-server -m a.gguf -a ${A}", "b"),
        ("@| /m/llama-server -m /m/a.gguf -a b", "b"),
    ],
)
def test_the_prefixes_of_a_units_command(command, alias):
    folder, said = imported(f"[Service]\nEnvironment=A=b\nExecStart={command}\n")
    (table,) = folder.models.values()
    assert (table["binary"], table["model"], table["server"]) == ("/m/llama-server", "/m/a.gguf", {"alias": alias})
    assert "not carried over" not in said


def test_a_bare_cuda_index_keeps_its_meaning():
    table = only("CUDA_VISIBLE_DEVICES=1 llama-server -m /m.gguf")
    assert table["env"] == {"CUDA_VISIBLE_DEVICES": "1"} and "gpu" not in table


WORD = st.text(st.characters(codec="ascii", min_codepoint=32, max_codepoint=126) | st.sampled_from("é\n"), max_size=12)


@given(WORD, st.sampled_from(["single", "double", "bare"]))
def test_a_quoted_value_is_what_a_real_shell_makes_of_it(word, style):
    word = f"x{word}x"
    written = {
        "single": shlex.quote(word),
        "double": '"' + "".join("\\" * (char in '"$`\\') + char for char in word) + '"',
        "bare": "".join("'\n'" if char == "\n" else "\\" * (not char.isalnum()) + char for char in word),
    }[style]
    assert subprocess.run(["sh", "-c", f"printf %s {written}"], capture_output=True, text=True).stdout == word
    assert only(f"llama-server -m /m.gguf --reverse-prompt {written} -c 1")["server"]["reverse-prompt"] == word


def test_a_unit_with_its_environment_file_and_wrapper(tmp_path):
    (tmp_path / "env").write_text('# options\nMODEL=/srv/m.gguf\nEXTRA="-c 99 --jinja"\nGGML_X=1\n')
    (tmp_path / "run.sh").write_text('#!/bin/sh\nexec /opt/llama-server --port 90 "$@"\n')
    unit = f"[Service]\nUser=alice\nEnvironmentFile={tmp_path}/env\nNice=5\nRestart=always\n"
    unit += f"ExecStart={tmp_path}/run.sh \\\n# why\n  -m ${{MODEL}} $EXTRA --alias 100%%\n"
    folder, said = imported(unit, tmp_path / "old.service")
    assert folder.models["100"] == {
        "model": "/srv/m.gguf",
        "binary": "/opt/llama-server",
        "port": 90,
        "user": "alice",
        "server": {"ctx-size": 99, "jinja": True, "alias": "100%"},
        "env": {"GGML_X": "1"},
        "service": {"Nice": "5"},
    }
    assert "not carried over: Restart" in said and "disable --now old.service" in said


def test_a_router_with_its_preset_and_folder(tmp_path):
    for name in ("one.gguf", "two/w-00001-of-00002.gguf", "two/w-00002-of-00002.gguf", "two/mmproj-F16.gguf"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "p.ini").write_text(
        "version = 1\n[*]\nc = 5\nt = 1\n[org/r:Q4]\nload-on-startup = 1\n[one]\nc = 6 ; x\n"
    )
    command = f"llama-server --models-dir {tmp_path} --models-preset {tmp_path}/p.ini -t 2 --port 70 --api-key k"
    folder, _ = imported(f"{command} --models-max 2 --sleep-idle-seconds 60")
    assert folder.models["org-r-Q4"]["hf"] == "org/r:Q4" and folder.models["org-r-Q4"]["aliases"] == ["org/r:Q4"]
    assert folder.models["one"] == {
        "model": f"{tmp_path}/one.gguf",
        "idle-stop": "60s",
        "server": {"ctx-size": 6, "threads": 2},
    }
    assert folder.models["two"]["model"].endswith("00001-of-00002.gguf") and "mmproj" in folder.models["two"]["server"]
    gateway = {"api-key-file": "gateway.key", "listen": ["127.0.0.1:9930", "127.0.0.1:70"]}
    assert (folder.host, folder.at_boot) == ({"limits": {"max-loaded": 2}, "gateway": gateway}, ["org-r-Q4"])


def test_a_compose_file(tmp_path):
    (tmp_path / ".env").write_text("FILE=m.gguf\n")
    folder, said = imported(
        """
services:
  ui: {image: open-webui}
  llm:
    image: llama.cpp:server
    ports: ["127.0.0.1:7000:8080"]
    volumes: [./models:/models:ro]
    environment: [LLAMA_ARG_MODEL=/models/$FILE, LLAMA_ARG_N_PARALLEL=2]
    deploy: {resources: {reservations: {devices: [{device_ids: ["1"]}]}}}
    shm_size: 1g
""",
        tmp_path / "compose.yaml",
    )
    table = {"model": f"{tmp_path}/models/m.gguf", "port": 7000, "gpu": [1], "server": {"parallel": 2}}
    assert folder.models == {"llm": table}
    assert "the container ui" in said and "`shm_size` of the service llm" in said


SWAP = """
macros: {server: "llama-server --port ${PORT} -c 512 -t 1"}
hooks: {on_startup: {preload: [other]}}
models:
  "org/chat:latest":
    cmd: |
      ${server}
      # the weights
      -m MODEL
    ttl: 90
    aliases: [gpt-4o]
    filters:
      stripParams: "top_k, min_p"
      setParams: {max_tokens: 3, ignore_eos: true}
      setParamsByID: {"${MODEL_ID}:long": {max_tokens: 5}}
  other: {cmd: "${server} -m MODEL", unlisted: true, concurrencyLimit: 2}
  speech: {cmd: whisper-server -m x.bin}
"""


def test_an_imported_swap_config_serves_the_names_and_filters_that_it_had(lab):
    (file := lab.root / "config.yaml").write_text(SWAP.replace("-m MODEL", f"-m {downloads.small_model()}"))
    lab.host("# mine\n")
    done = lab.llamad("import", file, "--out", lab.folder)
    assert all(part in done.stderr for part in ("`concurrencyLimit` of other", "the model speech", "now llamad@other"))
    assert "# mine\n" in (host := (lab.folder / "llamad.toml").read_text())
    assert tomllib.loads(host) == {"gateway": {"listen": lab.port}, "limits": {"max-loaded": 1}}
    assert "exists already, so nothing was written" in lab.llamad("import", file, "--out", lab.folder).stderr
    lab.serve()
    for name, tokens in (("org/chat:latest", 3), ("gpt-4o", 3), ("org/chat:latest:long", 5)):
        assert f'"predicted_n":{tokens},' in lab.complete(name, 20)[1]
    assert '"other"' not in lab.call("/v1/models")[1]


def test_an_open_router_does_not_open_a_gateway_that_has_keys(pit):
    (pit.folder / "llamad.toml").write_text('[gateway]\napi-key-file = "k"\n')
    (file := pit.root / "run.sh").write_text(ROUTER)
    assert "not carried over: gateway.allow-anonymous" in pit.llamad("import", file, "--out", pit.folder).stderr
    assert "allow-anonymous" not in (pit.folder / "llamad.toml").read_text()


def test_a_pasted_command_is_printed_and_nothing_is_written(pit):
    pasted = "\ufeff```sh\r\n$ llama-server -m\u00a0/m.gguf \\\r\n  -c 7\r\n```\r\n".encode()
    done = subprocess.run([*pit.command, "import", "-"], input=pasted, env=pit.env, cwd=pit.folder, capture_output=True)
    assert tomllib.loads(done.stdout.decode()) == {"model": "/m.gguf", "port": 8080, "server": {"ctx-size": 7}}
    assert not list(pit.folder.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no llama-server was found"),
        ("llama-server -m 'x", "check its quotes"),
        ("models:\n  a: [", "line 2 is not valid YAML"),
        ("models: {a: {cmd: llama-server -m m, aliases: x}}", "`aliases` of a is no list"),
        ("models: {a: {cmd: llama-server -m m, filters: {setParams: {a: [null]}}}}", "which TOML cannot"),
        ("models: [1]", "not of the kind"),
        ("[m]\nmodel\n", "line 2"),
        ("A=xx\n" + "A=$A$A\n" * 60, "limit"),
        ("A=(x)\n" + 'A=("${A[@]}" "${A[@]}")\n' * 60, "limit"),
        ("macros: {a: '${a}${a}${a}${a}${a}${a}${a}${a}'}\nmodels: {m: {cmd: '${a}'}}", "limit"),
        ("f() { f; f; }; f", "not of the kind|limit"),
        ("llama-server -m m\n" * 1001, "limit"),
        ("models: " + "[" * 100_000, "not of the kind"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_input_is_refused_with_its_cause(text, message):
    with pytest.raises(Invalid, match=message):
        imported(text)


def test_a_script_that_runs_itself_ends(tmp_path):
    (script := tmp_path / "run.sh").write_text(f"{tmp_path}/run.sh\n" * 200)
    with pytest.raises(Invalid, match="limit"):
        imported(script.read_text(), script)


def test_long_names_that_begin_alike_become_different_ones():
    text = "".join(f"llama-server -m /x.gguf -a {'a' * 58}{end}\n" for end in ("bb", "-3", "bb"))
    assert len(imported(text)[0].models) == 3

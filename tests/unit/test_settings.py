import json
import tomllib
from pathlib import Path

import jsonschema
import pytest

from llamad.config.folder import HostConfig, list_models
from llamad.config.settings import HOST_TABLES, MODEL
from llamad.config.source import Source
from llamad.problems import errors
from tests.support.fixtures import config_of
from tools import reference

EXAMPLE = """
model = "/srv/models/qwen.gguf"
gpu = [1, "GPU-ab"]
mlock = true
aliases = ["coder"]
idle-stop = "15m"
[server]
chat-template-kwargs = { enable_thinking = false }
[env]
GGML_CUDA_ENABLE_UNIFIED_MEMORY = 1
[service]
CPUAffinity = "0-7"
[variants.fast]
temperature = 0.2
"""


def host_of(text):
    return HostConfig.of(Source.parse(Path("/etc/llamad/llamad.toml"), text))


def test_generated_reference_and_schemas_are_current():
    for path, text in reference.files().items():
        assert path.read_text() == text, "run `make reference`"


def test_the_schema_and_llamad_agree():
    schema = json.loads((reference.ROOT / "etc/model.schema.json").read_text())
    jsonschema.validate(tomllib.loads(EXAMPLE), schema)
    assert errors(config_of(EXAMPLE).problems) == []
    for text in ("port = 70000", "mlock = 7", "server = 1", "aliases = [1]", "[env]\nA = [1]"):
        assert errors(config_of(text).problems)
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(tomllib.loads(text), schema)


def test_every_default_is_a_valid_value():
    for table in (MODEL, *HOST_TABLES.values()):
        for setting in table.values():
            assert setting.default is None or setting.kind.parse(setting.default) is not None


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ('port = "8080"', "port", 8080),
        ("[server]\nport = 8080", "port", 8080),
        ('[server]\nm = "/m.gguf"', "model", "/m.gguf"),
        ('api_key_file = "k"', "api-key-file", "k"),
        ('host = "localhost"', "host", "127.0.0.1"),
        ('gpu = "1, 0"', "gpu", [1, 0]),
        ('drain-timeout = "1m30s"', "drain-timeout", 90),
    ],
)
def test_natural_spellings(text, name, value):
    config = config_of(text)
    assert (config[name], config.problems) == (value, [])


def test_a_model_wins_over_defaults():
    defaults = host_of('[defaults]\nmlock = true\nport = 1\nhf = "a/b"\n[defaults.env]\nA = 1\nB = 1').defaults
    config = config_of('model = "/m"\nport = 2\n[env]\nB = true', defaults)
    assert (config["mlock"], config["port"], config["hf"]) == (True, 2, None)
    assert {name: entry.value for name, entry in config.env.items()} == {"A": "1", "B": "1"}


@pytest.mark.parametrize(
    ("text", "fix"),
    [("mlock = true", "under [defaults]"), ("[server]", "[defaults.server]"), ("[limits]\nmax-load = 1", "max-loaded")],
)
def test_host_file_errors(text, fix):
    assert fix in host_of(text).problems[0].fix


def test_too_many_keys_are_one_error():
    (problem,) = config_of("".join(f"key{number} = 1\n" for number in range(1001))).problems
    assert "limit of 1000" in problem.message


def test_a_directive_cannot_start_another():
    assert errors(config_of('[service]\nNice = "1\\nExecStartPre=/bin/evil"').problems)
    assert errors(config_of('[service]\n"Nice=1\\nX" = "1"').problems)


def test_leftovers_are_ignored_and_bad_names_reported(tmp_path):
    leftovers = ["a.toml~", ".a.toml.swp", "#a.toml#", ".#a.toml", "a.toml.dpkg-old", "a.toml.bak", "4913", "a.key"]
    for name in [*leftovers, "llamad.toml", "qwen3.5-a_b.toml", "my model.toml", "b.toml.txt"]:
        (tmp_path / name).touch()
    models, problems = list_models(tmp_path)
    assert list(models) == ["qwen3.5-a_b"]
    assert [problem.fix for problem in problems] == ["rename it to b.toml", "rename it to my-model.toml"]


def test_a_number_too_large_for_a_float_is_refused():
    digits = "9" * 400
    assert len(host_of(f'[limits]\nram = "{digits}G"\n[gateway]\nmax-wait = "{digits}s"').problems) == 2

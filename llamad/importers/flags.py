"""llama-server's command line as options, with no binary to ask."""

import re
from collections.abc import Mapping
from typing import Any

from llamad.importers.found import Options

# Any spelling works in a TOML file. These are written out so that it reads well, and so that two spellings are one key.
_LONG = dict(
    pair.split(":")
    for pair in """
    m:model c:ctx-size t:threads tb:threads-batch b:batch-size ub:ubatch-size n:n-predict np:parallel a:alias
    ngl:n-gpu-layers gpu-layers:n-gpu-layers fa:flash-attn ctk:cache-type-k ctv:cache-type-v sm:split-mode
    ts:tensor-split mg:main-gpu dev:device ot:override-tensor ncmoe:n-cpu-moe cmoe:cpu-moe kvu:kv-unified
    hf:hf-repo hfr:hf-repo hff:hf-file hft:hf-token md:model-draft ngld:n-gpu-layers-draft mm:mmproj v:verbose
    cb:cont-batching cram:cache-ram to:timeout s:seed predict:n-predict embedding:embeddings temperature:temp
    """.split()  # noqa: SIM905
)
_VARIABLES = {"n-parallel": "parallel", "batch": "batch-size", "ubatch": "ubatch-size", "think": "reasoning-format"}
_REPEATED = ("override-tensor", "lora", "lora-scaled", "override-kv", "control-vector", "logit-bias", "api-key")
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*(=.*)?", re.DOTALL)
# As numbers, these would lose their meaning.
_TEXT = ("alias", "api-key", "hf-token", "cpu-mask", "cpu-mask-batch", "model", "host")


def long_name(written: str) -> str:
    name = written.lstrip("-").replace("_", "-")
    if name.startswith("LLAMA-"):
        name = name.removeprefix("LLAMA-").removeprefix("ARG-").removeprefix("ENDPOINT-").lower()
        name = _VARIABLES.get(name, name)
    return _LONG.get(name, name)


def typed(name: str, text: str) -> Any:
    """Return an option's text as the TOML value that it stands for: a switch, a number or text."""
    if name in _TEXT:
        return text
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"-?(0|[1-9]\d{0,17})", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?\d{1,9}\.\d{1,9}", text) else text


def parse(words: list[str]) -> tuple[Options, list[str]]:
    """Return the options on a command line, and the words that belong to no option."""
    uses: list[tuple[str, list[str]]] = []
    strays: list[str] = []
    for word in words:
        if _FLAG.fullmatch(word):
            flag, equals, value = word.partition("=")
            uses.append((long_name(flag), [value] if equals else []))
        else:
            (uses[-1][1] if uses and len(uses[-1][1]) < 2 else strays).append(word)
    options: Options = {}
    for name, values in uses:
        if len(values) == 2 and not (name.endswith(("-scaled", "-layer-range")) or name == "spec-replace"):
            strays.append(values.pop())
        given = True if not values else typed(name, values[0]) if len(values) == 1 else [values]
        if name in options and (name in _REPEATED or name.endswith("-scaled") or name == "dry-sequence-breaker"):
            given = [*_listed(options[name]), *_listed(given)]
        options[name] = given
    return options, strays


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def from_environment(env: Mapping[str, str]) -> tuple[Options, dict[str, str]]:
    """Split variables into the options that they set and the other variables."""
    names = [name for name in env if name.startswith("LLAMA_ARG_") or name == "LLAMA_API_KEY"]
    options = {long_name(name): typed(long_name(name), env[name]) for name in names}
    return options, {name: value for name, value in env.items() if name not in names}


def keys_in(value: Any) -> list[str]:
    """Return the keys of `--api-key`, which can be repeated and can hold a list."""
    return [key for item in _listed(value) for key in str(item).split(",") if key]

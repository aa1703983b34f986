"""Whether a model keeps its conversations across a swap, and what a saved conversation depends on."""

from collections.abc import Mapping

from llamad.config.kinds import truth
from llamad.config.model import ModelConfig
from llamad.launch.launch import Serving
from llamad.launch.pinning import MASKS
from llamad.llamacpp.build import Build
from llamad.llamacpp.demand import Demand
from llamad.problems import Problem
from llamad.stored import digest

# These leave the cache of a given prompt as it is, and so do the sampling options. Any other is taken to change it.
_HARMLESS = frozenset(
    """
    alias host port api-prefix api-key-file ssl-key-file ssl-cert-file cors-origins metrics slots webui timeout
    threads threads-batch threads-http batch-size ubatch-size n-predict cache-ram sleep-idle-seconds warmup
    fit fit-target fit-ctx ctx-size n-gpu-layers tensor-split main-gpu device cpu-moe n-cpu-moe mlock mmap load-mode
    chat-template chat-template-file chat-template-kwargs jinja reasoning reasoning-format reasoning-budget
    reasoning-effort ctx-checkpoints log-verbose log-verbosity log-file
    """.split()  # noqa: SIM905
)


def keeps_contexts(
    config: ModelConfig, options: Mapping[str, str], build: Build, serving: Serving, problems: list[Problem]
) -> bool:
    asked = config["keep-context"]
    obstacles = {
        "`slot-save-path` is set": "slot-save-path" in options,
        "`slots` is off": truth(options.get("slots")) is False,
        "`metrics` is off": truth(options.get("metrics")) is False,
        "an `EnvironmentFile` can change unseen": "EnvironmentFile" in config.service,
        "an embedder has no conversations": serving.embeds,
        "this build cannot save a slot": "slot-save-path" not in build,
    }
    obstacle = next((text for text, holds in obstacles.items() if holds), None)
    if asked and obstacle:
        problems.append(config.entry("keep-context").problem(f"`keep-context` has no effect: {obstacle}", fatal=False))
    return not obstacle and (not config["port"] if asked is None else asked)


def context_key(
    config: ModelConfig, options: Mapping[str, str], env: Mapping[str, str], build: Build, demand: Demand | None
) -> str:
    """Return a digest of the options that a saved conversation depends on.

    The files, the binary among them, are added to it later, as they were when the server started.
    """
    # A model with two sets of RoPE factors picks one by the size of its context.
    is_sized = not demand or any(name.startswith("rope_factors_long") for name in demand.shape.tensors)
    telling = {
        key: value
        for key, value in options.items()
        if (key == "ctx-size" and is_sized)
        or not (key in _HARMLESS or (key in build and build.options[key].section == "sampling"))
    }
    variables = {name: value for name, value in env.items() if name not in (*MASKS, *build.variables)}
    of_unit = config.service["Environment"].value if "Environment" in config.service else []
    return digest(telling, variables, config["binary"], of_unit)

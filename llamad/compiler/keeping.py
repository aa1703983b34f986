"""Whether a model keeps its conversations across a swap, and what a saved conversation depends on."""

from collections.abc import Mapping

from llamad.config.kinds import truth
from llamad.config.model import ModelConfig
from llamad.launch.launch import Serving
from llamad.launch.pinning import MASKS
from llamad.llamacpp.build import Build
from llamad.llamacpp.demand import Demand
from llamad.llamacpp.estimate import checkpoint_bytes
from llamad.problems import Problem
from llamad.stored import digest

# These leave the cache of a given prompt as it is, and so do the sampling options. Any other is taken to change it.
_HARMLESS = frozenset(
    """
    alias host port api-prefix api-key-file ssl-key-file ssl-cert-file cors-origins metrics slots webui timeout
    threads threads-batch threads-http batch-size ubatch-size n-predict cache-ram sleep-idle-seconds warmup
    fit fit-target fit-ctx ctx-size n-gpu-layers tensor-split main-gpu device cpu-moe n-cpu-moe mlock mmap load-mode
    chat-template chat-template-file chat-template-kwargs jinja reasoning reasoning-format reasoning-budget
    reasoning-effort ctx-checkpoints cache-idle-slots log-verbose log-verbosity log-file
    """.split()  # noqa: SIM905
)
_COMPANIONS = ("mmproj", "mmproj-url", "model-draft", "hf-repo-draft")
# A build's number cannot be trusted, and its help does not say what it saves. These options are about as old as that.
_CAME_WITH_FULL_SAVES = ("spec-draft-n-ubatch", "moe-cache-mib")


def why_not_kept(
    config: ModelConfig, options: Mapping[str, str], build: Build, serving: Serving, problems: list[Problem]
) -> str | None:
    """Return why the model keeps no conversations, or None if it does keep them."""
    asked = config["keep-context"]
    obstacles = {
        "an embedder has no conversations": serving.embeds,
        "`slot-save-path` is set": "slot-save-path" in options,
        "`slots` is off": truth(options.get("slots")) is False,
        "`metrics` is off": truth(options.get("metrics")) is False,
        "an `EnvironmentFile` can change unseen": "EnvironmentFile" in config.service,
        "this build cannot save a slot": "slot-save-path" not in build,
    }
    obstacle = next((text for text, holds in obstacles.items() if holds), None)
    if asked and obstacle:
        problems.append(config.entry("keep-context").problem(f"`keep-context` has no effect: {obstacle}", fatal=False))
    if asked is False:
        return "`keep-context` is false"
    if asked is None and config["port"] and not obstacle:
        return "it has its own `port`, and `keep-context` is not set"
    return obstacle


def restores_in_full(options: Mapping[str, str], build: Build, demand: Demand | None, serving: Serving) -> bool:
    """Return whether a restored conversation serves as well as one from the server's own prompt cache.

    Older builds save no checkpoints, no draft model's cache and nothing with a projector. No build saves the scales of
    its adapters, and some then discard what they have restored.
    """
    is_alone = options.keys().isdisjoint(_COMPANIONS) and "mtp" not in options.get("spec-type", "")
    is_plain = is_alone and demand and demand.shape.known and not checkpoint_bytes(demand)
    return not serving.has_adapters and (bool(is_plain) or all(option in build for option in _CAME_WITH_FULL_SAVES))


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

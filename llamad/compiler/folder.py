"""Checks that concern all the models of a folder together."""

import contextlib
import os
from collections.abc import Sequence

from llamad.compiler import listener
from llamad.config.model import ModelConfig
from llamad.launch.claims import settle
from llamad.launch.launch import Launch
from llamad.problems import Problem


def clash_problems(
    wanted: list[ModelConfig], held: list[Launch], late: Sequence[ModelConfig] = ()
) -> dict[str, list[Problem]]:
    """Return, by model, a problem for each port or name that another model has.

    The launches in `held` are already generated, and keep theirs. Then older files win, and `late` ones come last.
    """
    configs = {config.name: config for config in [*sorted(wanted, key=_age), *late]}
    claims = {name: listener.claim(config) for name, config in configs.items()}
    refused = settle(claims, {launch.name: launch.claim for launch in held})
    return {name: [listener.clash_problem(configs[name], clash) for clash in found] for name, found in refused.items()}


def _age(config: ModelConfig) -> tuple[int, str]:
    with contextlib.suppress(OSError):
        return os.stat(config.source.path).st_mtime_ns, config.name
    return 0, config.name

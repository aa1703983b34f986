"""What concerns the models of a folder together."""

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
    """Ports and names that two models want. What is generated keeps them; then older files win, and `late` last."""
    configs = {config.name: config for config in [*sorted(wanted, key=_age), *late]}
    claims = {name: listener.claim(config) for name, config in configs.items()}
    refused = settle(claims, {launch.name: launch.claim for launch in held})
    return {name: [listener.clash_problem(configs[name], clash) for clash in found] for name, found in refused.items()}


def _age(config: ModelConfig) -> tuple[int, str]:
    with contextlib.suppress(OSError):
        return os.stat(config.source.path).st_mtime_ns, config.name
    return 0, config.name

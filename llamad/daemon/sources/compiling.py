"""Compiles one model's file, and its last good settings too while the file cannot be used."""

import logging
from dataclasses import replace
from pathlib import Path

from llamad.compiler.compiled import Compiled
from llamad.compiler.probes import Probes
from llamad.compiler.secrets import names_keys
from llamad.config.folder import HostConfig
from llamad.config.model import Layer, ModelConfig
from llamad.config.source import Source
from llamad.launch.launch import Launch
from llamad.layout import Layout
from llamad.memory.placement import Placement
from llamad.policy.states import Model
from llamad.policy.versions import File
from llamad.problems import Problem
from llamad.servers.kinds import compile_model

log = logging.getLogger(__name__)


def config_of(launch: Launch) -> ModelConfig:
    """Return the settings that a launch was compiled from."""
    (text, host_text), path = launch.texts, Path(launch.source)
    return ModelConfig.read(launch.name, Source.parse(path, text), HostConfig.parse(path.parent, host_text).defaults)


def compile_file(
    config: ModelConfig, model: Model, placement: Placement | None, layout: Layout, probes: Probes
) -> File:
    """This blocks on the disk and on the binary."""
    last_good = model.versions.installed
    earlier = [launch.placement for launch in (model.launch, last_good) if launch]
    placements = [each for each in (placement, *earlier) if each]
    try:
        compiled = compile_model(config, layout, probes, placements)
        if not last_good or (compiled.launch and not (model.versions.rejection or model.versions.write_problem)):
            return File(compiled)
        afresh = compile_model(config_of(last_good), layout, probes, placements)
    except Exception as error:  # a fault of ours in one file must not stop the others
        log.exception("%s: internal error", model.name)
        return File(Compiled(None, [Problem(config.source.path, f"internal error: {error!r}")]))
    has_keys = compiled.client_keys is not None and not _may_hide_keys(config, last_good)
    both = replace(
        compiled,
        missing=compiled.missing + afresh.missing,
        inputs=compiled.inputs | afresh.inputs,
        needs=compiled.needs | afresh.needs,
        card_fault=afresh.card_fault,  # what starts is the last good version
        card_late=afresh.card_late,
        client_keys=compiled.client_keys if has_keys else afresh.client_keys,
        secret_paths=compiled.secret_paths + afresh.secret_paths,
    )
    return File(both, afresh.launch)


def _may_hide_keys(config: ModelConfig, last_good: Launch) -> bool:
    """Whether an error in the file could make the wrong keys look like the model's.

    It can hide the model's own keys, which leaves those of [defaults]. It can also hide its `url`, which makes the key
    for that server look like one for clients.
    """
    return bool(last_good.remote) or (_names_own_keys(config_of(last_good)) and not _names_own_keys(config))


def _names_own_keys(config: ModelConfig) -> bool:
    return names_keys(ModelConfig.read(config.name, config.source, Layer()))

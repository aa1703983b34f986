"""Shared by the unit tests."""

from pathlib import Path

from llamad.config.model import Layer, ModelConfig
from llamad.config.source import Source
from llamad.llamacpp.build import Build
from llamad.llamacpp.help import parse_help


def config_of(text, defaults=None, name="m"):
    return ModelConfig.read(name, Source.parse(Path(f"/etc/llamad/{name}.toml"), text), defaults or Layer())


def build_of(*entries, reads_ini=False):
    """A build whose --help has these entries, each "FLAGS HINT" or "FLAGS HINT|description"."""
    lines = []
    for entry in entries:
        flags, _, description = entry.partition(" | ")
        lines.append(f"{flags:<37}   {description or 'does something'}")
    return Build(parse_help("\n".join(lines)), reads_ini=reads_ini)

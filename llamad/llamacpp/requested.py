"""What [server] asks for, by option key, before it is fitted to a build."""

from dataclasses import dataclass, replace
from typing import Any

from llamad.config.kinds import truth
from llamad.config.model import ModelConfig, belongs_on_top, plain_name
from llamad.config.settings import BY_SERVER_NAME, MODEL
from llamad.config.source import Entry
from llamad.llamacpp.build import Build
from llamad.problems import Invalid, Problem, shown

_EXITS = "makes llama-server print something and exit"
_ROUTES = "belongs to llama-server's router, and llamad runs one server per model"
_REFUSED = dict.fromkeys(["usage", "help", "version", "license", "cache-list", "completion-bash"], _EXITS)
_REFUSED |= {"list-devices": _EXITS, "models-dir": _ROUTES, "models-preset": _ROUTES}


@dataclass(frozen=True)
class RequestedOption:
    value: Any
    entry: Entry

    def but(self, value: Any) -> "RequestedOption":
        """Return a copy with another value, which still points at the same line of the file."""
        return replace(self, value=value)


RequestedOptions = dict[str, RequestedOption]


def read_requested(config: ModelConfig, build: Build, problems: list[Problem]) -> RequestedOptions:
    requested: RequestedOptions = {}
    if "mlock" in config.settings:
        requested["mlock"] = RequestedOption(config["mlock"], config.entry("mlock"))
    for entry in config.server:
        if plain_name(entry.key) in MODEL.keys() - {"mlock"} and plain_name(entry.key) not in build:
            problems.append(belongs_on_top(entry))
            continue
        try:
            key, value = _read(entry, build)
        except Invalid as fault:
            problems.append(entry.blame(fault))
            continue
        earlier = requested.get(key)
        if earlier and earlier.entry.source is entry.source:
            message = (
                f"`{entry.key}` is the same option as `{earlier.entry.key}` on line {earlier.entry.problem('').line}"
            )
            problems.append(entry.problem(message, "keep only one of the two"))
        elif not earlier or earlier.entry.source is not config.source:  # the model's file beats [defaults]
            requested[key] = RequestedOption(value, entry)
    return requested


def _read(entry: Entry, build: Build) -> tuple[str, Any]:
    key, negated = build.lookup(plain_name(entry.key))
    if entry.key in build.variables:
        key, negated = build.variables[entry.key], "_NO_" in entry.key and "no-" not in build.variables[entry.key]
    value = entry.value
    if key == "mmproj" and value is False:
        return "mmproj-auto", False
    if negated and key in build and build.options[key].arity:
        return plain_name(entry.key), value  # no such switch; reported with the other unknown options
    if key in BY_SERVER_NAME:
        raise Invalid(f"llamad sets `{key}` itself", f"write `{BY_SERVER_NAME[key].name}` above the first [table]")
    if key in _REFUSED:
        raise Invalid(f"`{entry.key}` {_REFUSED[key]}", "remove it")
    if key in build and "download weights" in build.options[key].description:
        raise Invalid(f"`{entry.key}` picks a model and a port of its own", "set `hf` and the options that you want")
    if negated:
        if truth(value) is None:
            raise Invalid(f"`{entry.key}` is a switch and cannot be {shown(value)}", "write true or false")
        value = not truth(value)
    return key, value

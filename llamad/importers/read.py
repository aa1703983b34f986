"""Tells what kind of setup a text is, and reads it."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from llamad.importers import containers, router, swap, unit
from llamad.importers.command import servers_in
from llamad.importers.found import MAX_MODELS, Found, Server
from llamad.importers.shell import Shell
from llamad.problems import Invalid

_KINDS = "a command line, a shell script, a systemd unit, a router preset, a llama-swap config or a compose file"


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """Build a mapping whose keys stay text, so that 3.10 does not become a number, nor `off` a switch."""
        self.flatten_mapping(node)
        return {key.value: self.construct_object(value, deep) for key, value in node.value}


def read_setup(text: str, path: Path | None, home: str) -> Found:
    found, text = Found(path.absolute().parent if path else Path.cwd(), home), text.replace("\r\n", "\n")
    # Drop the code fences that come along from a web page. Lines keep their numbers.
    text = re.sub(r"(?m)^```\w*$", "", text)
    if "\u00a0" in text:
        text = text.replace("\u00a0", " ")
        found.notes.append("its non-breaking spaces were read as plain ones")
    try:
        servers = _servers(text, path, found)
        for server in servers:
            found.servers += router.models_of(server, None, found) if router.is_router(server) else [server]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise Invalid(f"line {line} is not valid YAML: {error.problem}", "check its indentation and quotes") from None
    except (yaml.YAMLError, AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise Invalid(f"a value is not of the kind that belongs there ({str(error)[:100]})", "check the file") from None
    if len(found.servers) > MAX_MODELS:
        raise Invalid(f"it has more models than the limit of {MAX_MODELS}", "import a part of it")
    if not found.servers:
        raise Invalid("; ".join(["no llama-server was found in it", *found.notes[:3]]), f"give {_KINDS}")
    return found


def _servers(text: str, path: Path | None, found: Found) -> list[Server]:
    if re.search(r"(?m)^\[Service\]", text):
        return unit.of_unit(text, path, found)
    if re.search(r"""(?m)^["']?(models|services)["']?:""", text):
        config = yaml.load(text, _Loader)
        if "models" in config and "services" not in config:
            return swap.of_swap(config, found)
        variables = found.variables_of(".env") or {}
        return containers.of_compose(config["services"], variables, found)
    if re.search(r"(?m)^\[[^\s\[][^\n\]]*+\][ \t]*([;#].*)?$", text):
        return router.models_of(Server({}), text, found)
    return servers_in(text, Shell(found))

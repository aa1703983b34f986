"""The folder of TOML files: which of them are models, and the host's llamad.toml."""

import ipaddress
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamad.config.model import Layer, is_table, parse_setting, plain_name, stray_problem, value_of
from llamad.config.settings import HOST_TABLES, MODEL, OPEN_TABLES
from llamad.config.source import Entry, Source
from llamad.problems import Problem, did_you_mean

HOST_FILE = "llamad.toml"
# A unit's instance name, a folder's name and a socket's path can all hold such a name without escapes.
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
NAME_RULE = "up to 64 letters, digits, `.`, `_` and `-`, with a letter or digit first"


def name_from(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text).strip("-_.")[:64] or "model"


def name_problem(path: Path) -> Problem | None:
    if path.suffix == ".toml" and NAME.fullmatch(path.stem):
        return None
    stem = re.sub(r"(?i)\.toml(\.txt)?$", "", path.name)
    message = f"a model's file name is {NAME_RULE}, then .toml"
    return Problem(path, message, f"rename it to {name_from(stem)}.toml")


def list_models(folder: Path) -> tuple[dict[str, Path], list[Problem]]:
    """Return the model files by name, and a problem for each misnamed one.

    Raises OSError if the folder cannot be read.
    """
    models, problems = {}, []
    for file_name in sorted(os.listdir(folder)):
        # Editors' and dpkg's leftovers start with a dot or #, or end in something else.
        if file_name == HOST_FILE or not re.fullmatch(r"(?is)[^.#].*\.toml(\.txt)?", file_name):
            continue
        path = folder / file_name
        if problem := name_problem(path):
            problems.append(problem)
        else:
            models[file_name.removesuffix(".toml")] = path
    return models, problems


@dataclass(frozen=True)
class HostConfig:
    """The contents of llamad.toml: the defaults for every model, and the machine's own settings."""

    source: Source
    defaults: Layer
    settings: dict[str, Entry]  # from every table but [defaults]; no two of those tables share a setting's name
    problems: list[Problem]

    def __getitem__(self, name: str) -> Any:
        return value_of(next(table[name] for table in HOST_TABLES.values() if name in table), self.settings)

    @classmethod
    def read(cls, folder: Path) -> "HostConfig":
        path = folder / HOST_FILE
        return cls.of(Source.read(path) if os.path.lexists(path) else Source(path, ""))

    @classmethod
    def parse(cls, folder: Path, text: str) -> "HostConfig":
        return cls.of(Source.parse(folder / HOST_FILE, text))

    @classmethod
    def of(cls, source: Source) -> "HostConfig":
        problems = list(source.syntax_errors)
        defaults = Layer()
        settings: dict[str, Entry] = {}
        for entry in Entry(source, (), source.data).children():
            if entry.key != "defaults" and entry.key not in HOST_TABLES:
                problems.append(entry.problem(f"unknown key `{entry.key[:100]}`", _host_key_fix(entry.key)))
            elif not is_table(entry, problems):
                continue
            elif entry.key == "defaults":
                defaults = Layer.read(entry)
                problems += defaults.problems + [stray_problem(stray, []) for stray in defaults.strays]
                problems += [
                    entry.problem("a variant belongs to one model", "move it there") for entry in defaults.variants
                ]
            else:
                settings |= _read_table(entry, problems)
        host = cls(source, defaults, settings, problems)
        beyond = [address for address, _ in host["listen"] if not ipaddress.ip_address(address).is_loopback]
        if beyond and not (host["api-key-file"] or host["allow-anonymous"]):
            fix = 'add api-key-file = "gateway.key" under [gateway], or allow-anonymous = true'
            problems.append(settings["listen"].problem(f"on {beyond[0]} anyone could use every model with no key", fix))
        return host


def _host_key_fix(key: str) -> str:
    if key in OPEN_TABLES:
        return f"in {HOST_FILE} this table is [defaults.{key}]"
    if plain_name(key) in MODEL:
        return "this key goes under [defaults], or in a model's own NAME.toml"
    return did_you_mean(key, ["defaults", *HOST_TABLES]) or "settings for every model go under [defaults]"


def _read_table(table: Entry, problems: list[Problem]) -> dict[str, Entry]:
    known, found = HOST_TABLES[table.key], {}
    for entry in table.children():
        if setting := known.get(plain_name(entry.key)):
            if parsed := parse_setting(setting, entry, problems):
                found[setting.name] = parsed
        else:
            fix = did_you_mean(entry.key, known) or f"[{table.key}] takes {', '.join(known)}"
            problems.append(entry.problem(f"unknown key `{entry.key[:100]}`", fix))
    return found

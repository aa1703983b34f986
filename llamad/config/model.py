"""The settings of one model: its file, checked against the declarations and laid over [defaults]."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from llamad.config.kinds import UNPASSABLE
from llamad.config.settings import BY_SERVER_NAME, HOST_TABLES, MODEL, OPEN_TABLES, Setting
from llamad.config.source import Entry, Source
from llamad.problems import Problem, did_you_mean, shown

MAX_KEYS = 1000
_SOURCES = {"model", "hf", "url"}


def plain_name(key: str) -> str:
    return key.strip().lstrip("-").replace("_", "-")


@dataclass
class Layer:
    """The settings that one file gives a model. It holds only the entries that passed their check."""

    text: str = ""
    settings: dict[str, Entry] = field(default_factory=dict)
    server: list[Entry] = field(default_factory=list)
    env: dict[str, Entry] = field(default_factory=dict)
    service: dict[str, Entry] = field(default_factory=dict)
    variants: list[Entry] = field(default_factory=list)
    # Keys that are not llamad's. What to say about them depends on what the binary lists.
    strays: list[Entry] = field(default_factory=list)
    # Settings whose value was refused, so that they are not reported as missing too.
    refused: set[str] = field(default_factory=set)
    problems: list[Problem] = field(default_factory=list)

    @classmethod
    def read(cls, table: Entry) -> "Layer":
        layer = cls(table.source.text)
        if sum(len(value) if isinstance(value, dict) else 1 for value in table.value.values()) > MAX_KEYS:
            layer.problems.append(table.problem(f"more keys than the limit of {MAX_KEYS}", "is it the right file?"))
            layer.refused.add("model")
            return layer
        for entry in table.children():
            name = plain_name(entry.key).lower()
            if name in MODEL:
                layer._set(MODEL[name], entry)
            elif name not in OPEN_TABLES:
                layer.strays.append(entry)
            elif is_table(entry, layer.problems):
                add = {"server": layer._option, "env": layer._variable, "service": layer._directive}
                for child in entry.children():
                    add.get(name, layer._variant)(child)
        return layer

    def _set(self, setting: Setting, entry: Entry) -> None:
        if setting.name in self.settings:
            self.problems.append(entry.problem(f"`{setting.name}` is set twice", "keep only one of the two"))
        elif parsed := parse_setting(setting, entry, self.problems):
            self.settings[setting.name] = parsed
        else:
            self.refused.add(setting.name)

    def _option(self, entry: Entry) -> None:
        if setting := BY_SERVER_NAME.get(plain_name(entry.key)):
            self._set(setting, entry)
        else:
            self.server.append(entry)

    def _misplaced(self, entry: Entry) -> bool:
        if misplaced := plain_name(entry.key) in MODEL:
            self.problems.append(belongs_on_top(entry))
        return misplaced

    def _variable(self, entry: Entry) -> None:
        if self._misplaced(entry):
            return
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", entry.key):
            fix = "use letters, digits and _; an option of llama-server goes under [server]"
            self.problems.append(entry.problem(f"{shown(entry.key)} cannot name an environment variable", fix))
        elif bad := UNPASSABLE.search(str(entry.value)):
            self.problems.append(entry.problem(f"a variable cannot hold the character {bad[0]!a}", "remove it"))
        elif not isinstance(entry.value, str | int | float):
            self.problems.append(entry.problem(f"`{entry.key}` must be text or a number", "put it in quotes"))
        else:
            # Programs test such variables against "1" more often than against "true".
            value = int(entry.value) if isinstance(entry.value, bool) else entry.value
            self.env[entry.key] = replace(entry, value=str(value))

    def _directive(self, entry: Entry) -> None:
        if self._misplaced(entry):
            return
        values = entry.value if isinstance(entry.value, list) else [entry.value]
        texts = [("yes" if value else "no") if isinstance(value, bool) else str(value) for value in values]
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*", entry.key):
            fix = "directives look like CPUAffinity; an option of llama-server goes under [server]"
            self.problems.append(entry.problem(f"{shown(entry.key)} is not a systemd directive", fix))
        elif any(isinstance(value, dict | list) for value in values):
            self.problems.append(entry.problem(f"`{entry.key}` must be text, a number or a list of them"))
        elif any(re.search(r"[\x00-\x08\x0a-\x1f]|\\\s*$", text) for text in texts):
            message = f"`{entry.key}` must be one line and not end in a backslash"
            self.problems.append(entry.problem(message, "use a list to repeat a directive"))
        else:
            self.service[entry.key] = replace(entry, value=texts)

    def _variant(self, entry: Entry) -> None:
        if is_table(entry, self.problems):
            self.variants.append(entry)


@dataclass(frozen=True)
class ModelConfig:
    """One model's settings: its own file, laid over [defaults]."""

    name: str
    source: Source
    defaults_text: str
    settings: dict[str, Entry]
    server: list[Entry]  # the entries from [defaults] come first
    env: dict[str, Entry]
    service: dict[str, Entry]
    variants: list[Entry]
    strays: list[Entry]
    refused: set[str]
    problems: list[Problem]
    remote_key: Entry | None

    @classmethod
    def read(cls, name: str, source: Source, defaults: Layer) -> "ModelConfig":
        own = Layer.read(Entry(source, (), source.data))
        inherited = dict(defaults.settings)
        if own.settings.keys() & _SOURCES:
            inherited = {key: entry for key, entry in inherited.items() if key not in _SOURCES}
        remote_key = None
        if "url" in own.settings:  # its own key is for the remote server; clients still send those of [defaults]
            remote_key = own.settings.pop("api-key-file", None)
            inherited.pop("port", None)
        return cls(
            name,
            source,
            defaults.text,
            settings=inherited | own.settings,
            server=defaults.server + own.server,
            env=defaults.env | own.env,
            service=defaults.service | own.service,
            variants=own.variants,
            strays=own.strays,
            refused=own.refused,
            problems=source.syntax_errors + own.problems,
            remote_key=remote_key,
        )

    def __getitem__(self, name: str) -> Any:
        return value_of(MODEL[name], self.settings)

    def entry(self, name: str) -> Entry:
        """Return a setting's entry. For a setting that is not set, the entry points only at the file."""
        return self.settings.get(name) or Entry(self.source, (name,), None)


def value_of(setting: Setting, given: dict[str, Entry]) -> Any:
    if setting.name in given:
        return given[setting.name].value
    return None if setting.default is None else setting.kind.parse(setting.default)


def parse_setting(setting: Setting, entry: Entry, problems: list[Problem]) -> Entry | None:
    try:
        value = setting.kind.parse(entry.value)
    except ValueError:
        message = f"`{entry.key}` cannot be {shown(entry.value)}"
        problems.append(entry.problem(message, f"write {setting.kind.expects}"))
        return None
    return replace(entry, value=value)


def is_table(entry: Entry, problems: list[Problem]) -> bool:
    if not isinstance(entry.value, dict):
        fix = f"write [{'.'.join(entry.keys)}] on a line of its own, with its keys below"
        problems.append(entry.problem(f"`{entry.key}` must be a table", fix))
    return isinstance(entry.value, dict)


def belongs_on_top(entry: Entry) -> Problem:
    table = ".".join(entry.keys[:-1])
    place = "under [defaults]" if table.startswith("defaults") else "above the first [table]"
    return entry.problem(f"`{entry.key}` is a setting of llamad, not of [{table}]", f"move it {place}")


def stray_problem(entry: Entry, server_options: list[str]) -> Problem:
    """Say where a key that is not llamad's belongs, or what it may have been meant as."""
    name = plain_name(entry.key)
    prefix = "".join(f"{key}." for key in entry.keys[:-1])
    if name in server_options:
        fix = f"this key goes under [{prefix}server]"
    elif name == "defaults" or name in HOST_TABLES:
        fix = "this table goes at the top level of llamad.toml"
    elif guess := did_you_mean(name, [*MODEL, *OPEN_TABLES]):
        fix = guess
    elif guess := did_you_mean(name, server_options):
        fix = f"{guess} That goes under [{prefix}server]"
    elif re.fullmatch(r"[A-Z][A-Z0-9_]+", entry.key):
        fix = f"an environment variable goes under [{prefix}env]"
    elif entry.key[:1].isupper():
        fix = f"a systemd directive goes under [{prefix}service]"
    else:
        fix = f"an option of llama-server goes under [{prefix}server]; see llamad.toml(5) for the rest"
    return entry.problem(f"unknown key `{entry.key[:100]}`", fix)

"""What an importer has found, before it becomes TOML."""

import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llamad.config.source import read_text
from llamad.problems import Invalid

MAX_MODELS = 1000
MAX_TEXT = 8 << 20  # all that is read, with its variables, macros and scripts filled in
Options = dict[str, Any]  # by long name; a switch is True


@dataclass(eq=False)
class Manager:
    """A router or a llama-swap, which clients called and which started the servers."""

    host: str | None = None  # None where the input does not say
    port: object = 8080
    keys: list[str] = field(default_factory=list)
    key_file: str | None = None
    has_tls: bool = False

    @property
    def has_keys(self) -> bool:
        return bool(self.keys or self.key_file)

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in str(self.host) else f"{self.host}:{self.port}"


@dataclass
class Server:
    """One llama-server, as its old setup ran it."""

    options: Options
    name: str = ""
    program: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    folder: str | None = None  # its working directory
    manager: Manager | None = None
    top: dict[str, Any] = field(default_factory=dict)
    service: dict[str, Any] = field(default_factory=dict)
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)
    at_boot: bool = False


@dataclass
class Found:
    """Everything that an importer has read from one input, with its notes for the user."""

    folder: Path  # the folder that the input is in
    home: str  # what ~ means in the input
    servers: list[Server] = field(default_factory=list)
    limits: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    may_lack_keys: bool = False  # a part that could hold a key was not read
    _spent: int = 0

    def spend(self, characters: int) -> None:
        """Count some text against the limit, since a few lines can expand without end. Each call costs a little too."""
        self._spent += characters + 16
        if self._spent > MAX_TEXT:
            raise Invalid("with all filled in, it is past the limit of 8 MiB", "does a part of it refer to itself?")

    def skip(self, what: str, why: str = "") -> None:
        """Tell the user that a part of the setup was not carried over."""
        reason = f" ({why})" if why else ""
        self.notes.append(f"not carried over: {what[:300]}{reason}")

    def skip_variables(self, file: str) -> None:
        self.may_lack_keys = True
        self.skip(file, "put the variables that it sets under [env]")

    def companion(self, path: str) -> str | None:
        """Return the text of a file that the setup refers to: at that path, or copied along with the input."""
        self.spend(1000)
        copies = (folder / path.lstrip("/") for folder in self.folder.glob("*.files"))
        for candidate in [Path(path), self.folder / os.path.basename(path), *copies]:
            try:
                text = read_text(candidate)
            except Invalid:
                continue
            self.spend(len(text))
            return text
        return None

    def variables_of(self, path: str) -> dict[str, str] | None:
        """Return the variables in a file that has NAME=VALUE on each line, or None if it cannot be read."""
        if (text := self.companion(os.path.join(self.folder, path))) is None:
            return None
        rows = re.findall(r"(?m)^[ \t]*+(?:export +)?(\w++) *+= *+(.*)", text)
        return {name: " ".join(shlex.split(value)) if value[:1] in "'\"" else value.rstrip() for name, value in rows}

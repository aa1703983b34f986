"""What an importer has found, before it becomes TOML."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llamad.problems import Invalid

MAX_MODELS = 1000
MAX_TEXT = 8 << 20  # all that is read, with its variables, macros and scripts filled in
Options = dict[str, Any]  # by long name; a switch is True


@dataclass
class Server:
    """One llama-server, as its old setup ran it."""

    options: Options
    name: str = ""
    program: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    folder: str | None = None  # its working directory
    is_managed: bool = False  # a router or llama-swap started it, and clients called that
    top: dict[str, Any] = field(default_factory=dict)
    service: dict[str, Any] = field(default_factory=dict)
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)
    at_boot: bool = False


@dataclass
class Found:
    folder: Path  # where the input lies
    home: str  # what ~ means in it
    servers: list[Server] = field(default_factory=list)
    limits: dict[str, Any] = field(default_factory=dict)
    listen: str | None = None  # where its router did
    keys: list[str] = field(default_factory=list)  # its router's
    notes: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    _spent: int = 0

    def spend(self, characters: int) -> None:
        """A few lines can stand for an endless text. Each step counts as some text too."""
        self._spent += characters + 16
        if self._spent > MAX_TEXT:
            raise Invalid("with all filled in, it is past the limit of 8 MiB", "does a part of it refer to itself?")

    def skip(self, what: str, why: str = "") -> None:
        self.notes.append(f"not carried over: {what[:300]}" + f" ({why})" * bool(why))

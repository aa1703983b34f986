"""What has been downloaded. Reading it needs no network."""

import json
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from llamad.config.source import read_text
from llamad.problems import Invalid

PROJECTOR = "mmproj"
_RECORDS = "records"


class Wanted(NamedTuple):
    repository: str
    part: str = ""  # a quant, or the path of a file
    companions: tuple[str, ...] = (PROJECTOR,)  # a word in the name of each; those that the repository has

    @classmethod
    def of(cls, written: str, companions: tuple[str, ...] = (PROJECTOR,)) -> "Wanted":
        repository, _, part = written.partition(":")
        return cls(repository, part if part.endswith(".gguf") else part.upper(), companions)

    def __str__(self) -> str:
        return self.repository + f":{self.part}" * bool(self.part)

    def record(self, cache: Path) -> Path:
        return cache / _RECORDS / quote(str(self), safe="")

    def folder(self, cache: Path) -> Path:
        return cache / "models" / self.repository


class Cached(NamedTuple):
    """Its paths start in the repository's folder."""

    model: str
    companions: dict[str, str | None]
    files: dict[str, tuple[int, str]]  # size and digest


def is_inside(path: str) -> bool:
    return path.isprintable() and not path.startswith("/") and ".." not in path.split("/")


def lookup(wanted: Wanted, cache: Path) -> Cached | None:
    """None unless all of it is here. The user that downloads writes the record, so its paths are not taken on trust."""
    try:
        model, companions, files = json.loads(read_text(wanted.record(cache)))
        found = Cached(model, companions, {path: (int(size), str(digest)) for path, (size, digest) in files.items()})
        is_whole = companions.keys() >= set(wanted.companions) and {model, *companions.values()} <= {None, *files}
        is_here = all(is_inside(path) and (wanted.folder(cache) / path).exists() for path in files)
    except (Invalid, OSError, ValueError, TypeError, AttributeError):
        return None
    return found if is_whole and is_here else None


def contents(cache: Path) -> dict[Wanted, Cached]:
    recorded = (Wanted.of(unquote(record.name), ()) for record in sorted((cache / _RECORDS).glob("*")))
    return {wanted: found for wanted in recorded if (found := lookup(wanted, cache))}

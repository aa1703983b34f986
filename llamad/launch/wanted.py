"""A download, and its place in the cache."""

from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

PROJECTOR = "mmproj"
RECORDS = "records"


class Wanted(NamedTuple):
    """A model to download from a repository, with the companion files that go with it."""

    repository: str
    part: str = ""  # a quant, or the path of a file
    companions: tuple[str, ...] = (PROJECTOR,)  # a word in each file's name; a repository may lack some

    @classmethod
    def of(cls, written: str, companions: tuple[str, ...] = (PROJECTOR,)) -> "Wanted":
        repository, _, part = written.partition(":")
        return cls(repository, part if part.endswith(".gguf") else part.upper(), companions)

    def __str__(self) -> str:
        return f"{self.repository}:{self.part}" if self.part else self.repository

    def record(self, cache: Path) -> Path:
        return cache / RECORDS / quote(str(self), safe="")

    def folder(self, cache: Path) -> Path:
        return cache / "models" / self.repository

"""What has been downloaded. Reading it needs no network."""

import json
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from llamad.config.source import read_text
from llamad.launch.wanted import RECORDS, Wanted
from llamad.problems import Invalid


class Cached(NamedTuple):
    """The record of a finished download. Its paths are relative to the repository's folder."""

    model: str
    companions: dict[str, str | None]
    files: dict[str, tuple[int, str]]  # the size and the digest of each file


def is_inside(path: str) -> bool:
    return path.isprintable() and not path.startswith("/") and ".." not in path.split("/")


def lookup(wanted: Wanted, cache: Path) -> Cached | None:
    """Return the record of a download, or None unless all of its files are here.

    The user that downloads writes the record, so its paths are not taken on trust.
    """
    try:
        model, companions, files = json.loads(read_text(wanted.record(cache)))
        found = Cached(model, companions, {path: (int(size), str(digest)) for path, (size, digest) in files.items()})
        is_whole = companions.keys() >= set(wanted.companions) and {model, *companions.values()} <= {None, *files}
        is_here = all(is_inside(path) and (wanted.folder(cache) / path).exists() for path in files)
    except (Invalid, OSError, ValueError, TypeError, AttributeError):
        return None
    return found if is_whole and is_here else None


def contents(cache: Path) -> dict[Wanted, Cached]:
    recorded = (Wanted.of(unquote(record.name), ()) for record in sorted((cache / RECORDS).glob("*")))
    return {wanted: found for wanted in recorded if (found := lookup(wanted, cache))}

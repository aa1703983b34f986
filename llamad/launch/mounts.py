"""Which places a sandbox hides, and which single files it gets back."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

# What units/llamad@.service hides from every model.
ALWAYS_HIDDEN = ("/home", "/root", "/run/user", "/tmp", "/var/tmp", "/etc/llamad", "/var/lib/llamad", "/run/llamad")


@dataclass(frozen=True)
class FilePath:
    """A file's real path, and the symlinks and closed folders on the way to it."""

    real: str
    # For each symlink on the way: where it stands, and the whole path as it reads at that point.
    links: tuple[tuple[str, str], ...] = ()
    # Folders on the way that are closed to other users.
    closed: tuple[str, ...] = ()
    writable: bool = False


def within(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(folder + "/") for folder in folders)


def _nameable(folder: str) -> str:
    """Return the folder, or the nearest one above it, that every systemd can name in TemporaryFileSystem=."""
    awkward = re.search(r"""/[^/]*[:'"\\]""", folder)
    return folder[: awkward.start()] if awkward and awkward.start() else folder


def plan_mounts(routes: list[FilePath], private: list[str]) -> tuple[list[str], list[tuple[str, str, bool]]]:
    """Return the folders to cover with an empty one, and the binds as (source, target, writable).

    A closed folder cannot be bound, since it would stay closed, and an open one would show its other files.
    """
    masks: list[str] = []
    for folder in sorted(map(_nameable, {*private, *(folder for route in routes for folder in route.closed)})):
        if not within(folder, [*ALWAYS_HIDDEN, *masks]):
            masks.append(folder)
    hidden = [*ALWAYS_HIDDEN, *masks]
    binds: dict[str, tuple[str, str, bool]] = {}
    for route in routes:
        # A hidden link is gone, so the file itself is put where the path goes on from it.
        target = next((path for link, path in route.links if within(link, hidden)), route.real)
        if route.writable or (within(target, hidden) and target not in binds):
            binds[target] = (route.real, target, route.writable)
    return masks, sorted(binds.values(), key=lambda bind: bind[1])

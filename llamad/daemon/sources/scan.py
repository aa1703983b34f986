"""Reads the config folder, leaving aside any file that is still being written."""

import contextlib
import errno
import fcntl
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from llamad.config.folder import HOST_FILE, HostConfig, list_models
from llamad.config.source import Source
from llamad.problems import Problem

# An editor or git may delete a file a moment before it writes the new one.
DELETE_GRACE_SECONDS = 2
# A program may keep a file open long after it has saved it.
_PATIENCE_SECONDS = 30


@dataclass
class Scan:
    problems: list[Problem]
    host: HostConfig | None = None
    sources: dict[str, Source] = field(default_factory=dict)
    unfinished: set[str] = field(default_factory=set)


def scan(folder: Path, known: dict[str, Source], host: HostConfig | None, only: str | None) -> Scan:
    """Read the folder, or only one model's file. What has not changed comes back as the same object. Raises OSError."""
    paths, problems = list_models(folder)
    found = Scan(problems, host)
    for name, path in paths.items():
        if only in (None, name):
            source = Source.read(path, known.get(name))
            if source is known.get(name) or _is_finished(source):
                found.sources[name] = source
            else:
                found.unfinished.add(name)
    fresh = HostConfig.read(folder)
    if not host or (fresh.source.text, fresh.problems) != (host.source.text, host.problems):
        if _is_finished(fresh.source):
            found.host = fresh
        else:
            found.unfinished.add(HOST_FILE)
    return found


def _is_finished(source: Source) -> bool:
    """The first half of a file is often valid TOML. The kernel grants a read lease only if nobody is writing."""
    with contextlib.suppress(OSError), open(os.open(source.path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            if error.errno == errno.EAGAIN and 0 <= time.time() - os.fstat(file.fileno()).st_mtime < _PATIENCE_SECONDS:
                return False
    return Source.read(source.path).text == source.text  # the writer may have finished after our read

"""Notices changes to the config folder."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

import watchfiles

from llamad.daemon.tasks import in_thread

log = logging.getLogger(__name__)

# A save is taken as finished once the folder has been quiet for this long.
_QUIET_MS = 15


def _targets(folder: Path) -> set[tuple[str, int]]:
    """The folder and those that its symlinks lead to. With the inode, since a folder may be swapped."""
    paths = {os.path.realpath(folder)}
    with contextlib.suppress(OSError):
        links = [entry.path for entry in os.scandir(folder) if entry.is_symlink()]
        paths |= {os.path.dirname(os.path.realpath(link)) for link in links}
    return {(path, os.stat(path).st_ino) for path in paths if os.path.isdir(path)}


async def watch_folder(folder: Path, on_change: Callable[[set[str]], object], stopping: asyncio.Event) -> None:
    while not stopping.is_set():
        try:
            await _watch(folder, on_change, stopping)
        except OSError as error:
            log.warning("cannot watch %s (%s); looking every few seconds instead", folder, error)
            await asyncio.sleep(5)
        if not stopping.is_set():
            on_change(set())


async def _watch(folder: Path, on_change: Callable[[set[str]], object], stopping: asyncio.Event) -> None:
    """Returns when there are other folders to watch."""
    targets = await in_thread(_targets, folder)
    watched = {path for path, _ in targets}
    changes = watchfiles.awatch(
        *watched,
        folder.parent,
        watch_filter=lambda _, path: path == str(folder) or os.path.dirname(path) in watched,
        step=_QUIET_MS,
        stop_event=stopping,
        recursive=False,
        rust_timeout=2000,
        yield_on_timeout=True,
    )
    is_first = True
    async with contextlib.aclosing(changes):
        async for batch in changes:
            if batch or is_first:  # the first also covers what changed before the watch was in place
                on_change({path for _, path in batch})
            is_first = False
            if await in_thread(_targets, folder) != targets:
                return

"""Notices changes to the config folder."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Callable
from pathlib import Path

import watchfiles

from llamad.tasks import in_thread

log = logging.getLogger(__name__)

# A batch of saves is taken as finished after this much quiet. watchfiles wakes as often even when nothing happens, so
# half of this would double the idle daemon's CPU.
_QUIET_MS = 50
# A link on the way can be pointed elsewhere with no event in a watched folder, so the links are looked at this often.
_LOOK_MS = 5000


def _targets(folder: Path) -> set[tuple[str, int]]:
    """Return the folder and those that its links lead to, each with its inode, since a folder may be swapped."""
    paths = {os.path.realpath(folder)}
    with contextlib.suppress(OSError):
        links = [entry.path for entry in os.scandir(folder) if entry.is_symlink()]
        paths |= {os.path.dirname(os.path.realpath(link)) for link in links}
    return {(path, os.stat(path).st_ino) for path in paths if os.path.isdir(path)}


class Watcher:
    def __init__(self, folder: Path, on_change: Callable[[set[str]], object]) -> None:
        self._folder, self._on_change = folder, on_change
        self._loop = asyncio.get_running_loop()
        # A save that breaks a file lease of scan.py sends this signal, which would otherwise end the process.
        self._loop.add_signal_handler(signal.SIGIO, lambda: None)

    async def watch(self) -> None:
        """Report changes until there are other folders to watch."""
        try:
            targets = await in_thread(_targets, self._folder)
            self._on_change(set())  # for what changed while nothing was watched
            await in_thread(self._watch, targets)
        except Exception as error:  # watchfiles also gives up on a file name that is not UTF-8
            log.warning("cannot watch %s (%r); looking every few seconds instead", self._folder, error)
            await asyncio.sleep(5)

    def _watch(self, targets: set[tuple[str, int]]) -> None:
        watched = {path for path, _ in targets}
        changes = watchfiles.watch(
            *watched,
            self._folder.parent,
            watch_filter=lambda _, path: path == str(self._folder) or os.path.dirname(path) in watched,
            step=_QUIET_MS,
            recursive=False,
            rust_timeout=_LOOK_MS,
            yield_on_timeout=True,
        )
        with contextlib.closing(changes):
            for number, batch in enumerate(changes):
                if batch or number == 0:  # only its first result proves that the watch is in place
                    self._loop.call_soon_threadsafe(self._on_change, {path for _, path in batch})
                if _targets(self._folder) != targets:
                    return

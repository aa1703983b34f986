"""Notices changes to the config folder."""

import asyncio
import contextlib
import fcntl
import logging
import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path

import watchfiles

from llamad.tasks import in_thread

log = logging.getLogger(__name__)

# watchfiles reports a change only after one or two of these steps, and wakes at each even when nothing happens. Any
# step would either cost CPU or let a command that follows a save see the earlier state. So the kernel also sends SIGIO
# when a watched folder changes, and watchfiles covers what that misses, such as a swapped folder.
_STEP_MS = 1000
# A link on the way can be pointed elsewhere with no event in a watched folder, so where there are links, it also looks.
_LINKED_LOOK_MS, _PLAIN_LOOK_MS = 5000, 60_000
# A save, or a batch of them, is taken as finished once the folder has been quiet for this long.
_QUIET_SECONDS = 0.012
_EVENTS = fcntl.DN_MODIFY | fcntl.DN_CREATE | fcntl.DN_DELETE | fcntl.DN_RENAME | fcntl.DN_MULTISHOT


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
        self._quiet: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        # Also sent when a lease of scan.py is broken, and with no handler it ends the process.
        self._loop.add_signal_handler(signal.SIGIO, self._signalled)

    def _signalled(self) -> None:
        if self._quiet:
            self._quiet.cancel()
        self._quiet = self._loop.call_later(_QUIET_SECONDS, self._on_change, set())

    @contextlib.contextmanager
    def _signals(self, folders: set[str]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for folder in folders:
                with contextlib.suppress(OSError):
                    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                    stack.callback(os.close, handle)
                    fcntl.fcntl(handle, fcntl.F_NOTIFY, _EVENTS)
            yield

    async def watch(self) -> None:
        """Report changes until there are other folders to watch."""
        try:
            targets = await in_thread(_targets, self._folder)
            with self._signals({path for path, _ in targets}):
                self._on_change(set())  # for what changed before the signals were in place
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
            step=_STEP_MS,
            recursive=False,
            rust_timeout=_PLAIN_LOOK_MS if watched == {str(self._folder)} else _LINKED_LOOK_MS,
            yield_on_timeout=True,
        )
        with contextlib.closing(changes):
            for batch in changes:
                if batch:
                    self._loop.call_soon_threadsafe(self._on_change, {path for _, path in batch})
                if _targets(self._folder) != targets:
                    return

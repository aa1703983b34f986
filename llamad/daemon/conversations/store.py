"""Saved conversations, in RAM or on disk, within their limits.

Their folders are root's, so a server can neither list them nor make a file there. A file is its server's own only for
the length of one save or restore, so no client can name one.
"""

import asyncio
import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from llamad import stored
from llamad.daemon.sources.host import HostSettings
from llamad.generated import CONTEXTS_TAG
from llamad.layout import Layout
from llamad.tasks import Signal, in_thread, spawn
from llamad.writing import write

# A tenth of a file system stays free, or this much.
_SPARE_BYTES = 2 << 30


@dataclass(eq=False)
class Saved:
    """One conversation's file."""

    model: str
    key: str
    in_ram: bool
    name: str = field(default_factory=lambda: secrets.token_hex(16))
    build: str = ""
    identity: str = ""  # a digest of what the process that made it had really loaded
    tokens: int = 0
    size: int = 0
    at: float = field(default_factory=time.time)
    cost: float = 0  # the seconds for which requests have waited on its account
    unused: int = 0  # starts at which it was restored for nothing
    # Where a running server has the same: its invocation, the slot, and that slot's request.
    twin: tuple[str, int, int | None] | None = None


class ConversationStore:
    def __init__(self, layout: Layout, host: HostSettings) -> None:
        self._layout, self._host = layout, host
        self.saved = stored.load(layout.conversation_index, list[Saved]) or []  # the oldest first
        self.changed = Signal()
        self._written = stored.load(layout.disk_writes, list[tuple[float, int]]) or []  # to disk, in the last day
        self._recording = asyncio.Lock()
        for saved in self.saved:
            saved.twin = None
        # What a reboot or a killed daemon left.
        known = {self._path(saved) for saved in self.saved}
        for path in [*self._layout.state.glob("*/contexts/*"), *self._layout.ram_contexts("").glob("*/*")]:
            if path not in known and path.name != CONTEXTS_TAG:
                with contextlib.suppress(OSError):
                    path.unlink()
        for path in known:
            with contextlib.suppress(OSError):
                os.chown(path, os.geteuid(), -1)

    def _path(self, saved: Saved) -> Path:
        return (self._layout.ram_contexts if saved.in_ram else self._layout.contexts)(saved.model) / saved.name

    def of(self, model: str) -> list[Saved]:
        return [saved for saved in self.saved if saved.model == model]

    def ram_bytes(self) -> int:
        return sum(saved.size for saved in self.saved if saved.in_ram)

    def prepare(self, model: str) -> None:
        """Make a model's folder in RAM before its start, so that its sandbox gets it."""
        with contextlib.suppress(OSError):
            self._layout.ram_contexts("").mkdir(mode=0o711, exist_ok=True)
            self._layout.ram_contexts(model).mkdir(mode=0o711, exist_ok=True)

    def has_room(self, model: str, size: int, *, in_ram: bool) -> bool:
        limits, on_disk = self._host.config, self._layout.contexts(model)
        folder = self._layout.ram_contexts(model) if in_ram else on_disk
        try:
            total, _, free = shutil.disk_usage(folder)
            if in_ram and folder.stat().st_dev == on_disk.stat().st_dev:  # `llamad run` with no XDG_RUNTIME_DIR
                return False
        except OSError:
            return False
        self._written = [entry for entry in self._written if entry[0] > time.time() - 86400]
        is_spent = not in_ram and sum(size for _, size in self._written) + size > limits["disk-writes"]
        return size <= limits["max-size"] and not is_spent and free - size >= min(total // 10, _SPARE_BYTES)

    @contextlib.contextmanager
    def lent(self, saved: Saved, uid: int) -> Iterator[str]:
        """Lend the file to its server, and yield the name under which that finds it. Raises OSError."""
        path, link = self._path(saved), self._layout.contexts(saved.model) / saved.name
        handle = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
        try:
            os.fchown(handle, uid, -1)
            if saved.in_ram:
                link.symlink_to(path)
            yield saved.name
        finally:
            os.fchown(handle, os.geteuid(), -1)  # its user is a throw-away one, whose number another may get
            os.fchmod(handle, 0o600)
            os.close(handle)
            if saved.in_ram:
                link.unlink(missing_ok=True)

    def size_now(self, saved: Saved) -> int:
        try:
            return self._path(saved).stat().st_size
        except OSError:
            return 0

    def note_written(self, size: int) -> None:
        """Count a write to disk. They are added up by the hour, so that the list stays short."""
        hour = time.time() // 3600 * 3600 + 3600
        earlier = self._written.pop()[1] if self._written and self._written[-1][0] == hour else 0
        self._written.append((hour, earlier + size))
        spawn(self._record_written())

    async def _record_written(self) -> None:
        """This has a thread, since its sync can queue behind the gigabytes that were just written."""
        async with self._recording:
            with contextlib.suppress(OSError):
                await in_thread(write, {self._layout.disk_writes: (stored.encode(self._written), 0o600)})

    def add(self, saved: Saved) -> None:
        self.saved.append(saved)
        self.make_room(0)
        self._record()

    def make_room(self, size: int) -> None:
        while self.saved and sum(saved.size for saved in self.saved) + size > self._host.config["max-size"]:
            self.drop(self.saved[0])

    def drop(self, saved: Saved) -> None:
        with contextlib.suppress(OSError):
            # Freeing gigabytes takes a while, and happens when the last handle closes.
            handle = os.open(self._path(saved), os.O_PATH)
            spawn(in_thread(os.close, handle))
            self._path(saved).unlink()
        if saved in self.saved:
            self.saved.remove(saved)
            self._record()

    def _record(self) -> None:
        with contextlib.suppress(OSError):
            write({self._layout.conversation_index: (stored.encode(self.saved), 0o600)})
        self.changed.notify()

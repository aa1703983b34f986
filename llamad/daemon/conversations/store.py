"""Saved conversations, in RAM or on disk, within their limits.

Their folders are root's, so a server can neither list them nor make a file there. A file is its server's own only for
the length of one save or restore, so no client can name one.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from llamad import stored
from llamad.control.conversations import Conversation
from llamad.control.text import size as size_text
from llamad.daemon.sources.host import HostSettings
from llamad.generated import CONTEXTS_TAG
from llamad.layout import Layout
from llamad.tasks import Signal, in_thread, spawn
from llamad.writing import write

log = logging.getLogger(__name__)

# A tenth of a file system stays free, or this much.
_SPARE_BYTES = 2 << 30


@dataclass(eq=False)
class Saved:
    """One conversation's file."""

    model: str
    key: str  # a digest of the settings that it depends on
    in_ram: bool
    # One with no digests came through the model's own port. It is restored at the next start, for whoever asks.
    conversation: Conversation
    name: str = field(default_factory=lambda: secrets.token_hex(16))
    build: str = ""
    identity: str = ""  # a digest of what the process that made it had really loaded
    size: int = 0
    used_at: float = field(default_factory=time.time)


class ConversationStore:
    def __init__(self, layout: Layout, host: HostSettings) -> None:
        self._layout, self._host = layout, host
        self.changed = Signal()
        self._in_use: set[Saved] = set()  # those that are being written or are about to be read, and so must stay
        self._written = stored.load(layout.disk_writes, list[tuple[float, int]]) or []  # to disk, in the last day
        self._recording = asyncio.Lock()
        with contextlib.suppress(OSError):
            layout.conversation_records.mkdir(mode=0o700, exist_ok=True)
        records = list(layout.conversation_records.glob("*"))
        found = [saved for path in records if (saved := stored.load(path, Saved)) and self._path(saved).exists()]
        self.saved = sorted(found, key=lambda saved: saved.used_at)  # the least recently used first
        # Delete what a reboot or a killed daemon left, and take back what was lent.
        known = {path for saved in self.saved for path in (self._path(saved), self._record_path(saved))}
        for path in [*records, *layout.state.glob("*/contexts/*"), *layout.ram_contexts("").glob("*/*")]:
            with contextlib.suppress(OSError):
                if path in known:
                    os.chown(path, os.geteuid(), -1)
                elif path.name != CONTEXTS_TAG:
                    path.unlink()

    def _path(self, saved: Saved) -> Path:
        return (self._layout.ram_contexts if saved.in_ram else self._layout.contexts)(saved.model) / saved.name

    def _record_path(self, saved: Saved) -> Path:
        return self._layout.conversation_records / f"{saved.name}.json"

    def of(self, model: str) -> list[Saved]:
        return [saved for saved in self.saved if saved.model == model]

    def ram_bytes(self) -> int:
        return sum(saved.size for saved in self.saved if saved.in_ram)

    def prepare(self, model: str) -> None:
        """Make a model's folder in RAM before its start, so that its sandbox gets it."""
        with contextlib.suppress(OSError):
            self._layout.ram_contexts("").mkdir(mode=0o711, exist_ok=True)
            self._layout.ram_contexts(model).mkdir(mode=0o711, exist_ok=True)

    def why_no_room(self, model: str, size: int, *, in_ram: bool) -> str | None:
        """Return why a file of this size cannot go there, with the fix, or None if it can."""
        limits, on_disk = self._host.config, self._layout.contexts(model)
        folder = self._layout.ram_contexts(model) if in_ram else on_disk
        if size + sum(saved.size for saved in self._in_use) > limits["max-size"]:
            return f"one of {size_text(size)} does not fit; raise `max-size` under [contexts]"
        try:
            total, _, free = shutil.disk_usage(folder)
            if in_ram and folder.stat().st_dev == on_disk.stat().st_dev:  # `llamad run` with no XDG_RUNTIME_DIR
                return f"{folder} is not in RAM"
        except OSError as error:
            return f"{folder} cannot be used: {error.strerror}"
        self._written = [entry for entry in self._written if entry[0] > time.time() - 86400]
        if not in_ram and sum(size for _, size in self._written) + size > limits["disk-writes"]:
            return "RAM has no room, and the day's writes to disk are used up; raise `disk-writes` under [contexts]"
        if free - size < min(total // 10, _SPARE_BYTES):
            return f"RAM has no room, and the disk of {folder} is nearly full"
        return None

    @contextlib.contextmanager
    def using(self, saved: Saved | None) -> Iterator[None]:
        """Count a file against the limit, and keep it from making way for another."""
        in_use = {saved} if saved else set()
        self._in_use |= in_use
        try:
            yield
        finally:
            self._in_use -= in_use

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

    def note_used(self, saved: Saved) -> None:
        """Add a conversation, or make it the most recently used one."""
        saved.used_at = time.time()
        self.saved = [*(other for other in self.saved if other is not saved), saved]
        self._record(saved)

    def hand_over(self, old: Saved, new: Saved) -> None:
        """Have a conversation written over its earlier turn. It then never takes room twice, and needs no new pages."""
        if old.in_ram == new.in_ram and old not in self._in_use:
            with contextlib.suppress(OSError):
                self._path(old).rename(self._path(new))
            self.drop(old)

    def make_room(self, first: Sequence[Saved] = ()) -> list[Saved]:
        """Delete conversations until the rest are within the limit, and return them. After `first` go the oldest."""
        excess, dropped = sum(saved.size for saved in {*self.saved, *self._in_use}) - self._host.config["max-size"], []
        for saved in sorted(self.saved, key=lambda saved: saved not in first) if excess > 0 else []:
            if excess > 0 and saved not in self._in_use:
                excess -= saved.size
                self.drop(saved)
                dropped.append(saved)
        return dropped

    async def make_room_in_ram(self, new: Saved, limit: int, replaced: Sequence[Saved]) -> bool:
        """Move the oldest conversations to disk until the new one fits into RAM, and return whether it does.

        One that is going on is saved again at each turn, so it is the one to spare the disk.
        """
        if new.size > limit or self.why_no_room(new.model, new.size, in_ram=True):
            return False
        others = [saved for saved in self.saved if saved.in_ram and saved not in replaced]
        excess = new.size + sum(saved.size for saved in others) - limit
        for saved in others:
            if excess > 0 and saved not in self._in_use and not self.why_no_room(saved.model, saved.size, in_ram=False):
                await self.move_to_disk(saved)
                excess -= saved.size
        return excess <= 0

    async def move_to_disk(self, saved: Saved) -> None:
        """Free the RAM that a conversation takes. If the disk has no room, it is lost."""
        if saved not in self.saved or self.why_no_room(saved.model, saved.size, in_ram=False):
            return self.drop(saved)
        moved = replace(saved, in_ram=False, name=secrets.token_hex(16))
        self.note_written(saved.size)
        try:
            self._path(moved).touch(0o600)
            await in_thread(shutil.copyfile, self._path(saved), self._path(moved))
            if saved in self.saved:
                self.saved.insert(self.saved.index(saved), moved)
                self._record(moved)
        except OSError as error:
            log.info("%s: cannot move a saved conversation to disk (%s)", saved.model, error)
        finally:
            self.drop(saved)
            if moved not in self.saved:
                self.drop(moved)
        return None

    def drop(self, saved: Saved) -> None:
        with contextlib.suppress(OSError):
            # Freeing gigabytes takes a while, and happens when the last handle closes.
            handle = os.open(self._path(saved), os.O_PATH)
            spawn(in_thread(os.close, handle))
            self._path(saved).unlink()
        if saved in self.saved:
            self.saved.remove(saved)
            with contextlib.suppress(OSError):
                self._record_path(saved).unlink()
            self.changed.notify()

    def _record(self, saved: Saved) -> None:
        with contextlib.suppress(OSError):
            write({self._record_path(saved): (stored.encode(saved), 0o600)})
        self.changed.notify()

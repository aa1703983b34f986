"""What is fetched for the selected model only, and only while it is on the screen."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable

from llamad.control.client import CallError, Client, Unreachable
from llamad.control.types import File
from llamad_top.link import Link

_LOG_LINES = 500
# Holding an arrow key passes over many models.
_SETTLE_SECONDS = 0.1


def in_background(work: Callable[[], object]) -> None:
    """Run some work on a daemon thread, so that quitting never waits for a quiet socket."""
    threading.Thread(target=work, daemon=True).start()


class LogFeed:
    def __init__(self, link: Link, name: str, on_change: Callable[[], object]) -> None:
        self.lines: deque[str] = deque(maxlen=_LOG_LINES)
        self._client: Client | None = None
        self._closed = False
        in_background(lambda: self._read(link, name, on_change))

    def _read(self, link: Link, name: str, on_change: Callable[[], object]) -> None:
        time.sleep(_SETTLE_SECONDS)
        if self._closed:
            return
        with contextlib.suppress(Unreachable, CallError), link.client() as self._client:
            for reply in () if self._closed else self._client.stream("Tail", name=name):
                self.lines.append(reply.get("line", ""))
                on_change()

    def close(self) -> None:
        self._closed = True
        if self._client:
            self._client.hang_up()


class FileFeed:
    def __init__(self, link: Link, name: str, on_change: Callable[[], object]) -> None:
        self.files: list[File] = []
        self._closed = threading.Event()
        in_background(lambda: self._read(link, name, on_change))

    def _read(self, link: Link, name: str, on_change: Callable[[], object]) -> None:
        if self._closed.wait(_SETTLE_SECONDS):
            return
        with contextlib.suppress(Unreachable, CallError), link.client() as client:
            while not self._closed.is_set():
                if (files := client.call("GetFiles", name=name)["files"]) != self.files:
                    self.files = files
                    on_change()
                self._closed.wait(1)

    def close(self) -> None:
        self._closed.set()

"""Work that runs beside the event loop."""

import asyncio
import concurrent.futures
import ctypes
import logging
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

log = logging.getLogger(__name__)
T = TypeVar("T")
_running: set[asyncio.Task[Any]] = set()
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def die_with_parent() -> None:
    """Have the kernel kill this child process when its parent ends. Call it before the child runs its program."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def python_command(module: str) -> list[str]:
    """Return the command that runs a module's main(). The package keeps its libraries outside Python's own path."""
    return [sys.executable, "-ISXutf8", "-c", f"import sys; sys.path[:] = {sys.path!r}; import {module} as m; m.main()"]


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that is kept alive, and whose failure is logged."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_finished)
    return task


def _finished(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and (error := task.exception()):
        log.error("internal error", exc_info=error)


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Run a call on its own thread. In a pool, calls stuck on a dead mount would starve the rest and block the exit."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*arguments))
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


def now() -> float:
    """Return the event loop's time, which is the monotonic clock unless a test has replaced it."""
    return asyncio.get_running_loop().time()


def keep_running(round_: Callable[[], Awaitable[object]]) -> None:
    """Repeat one round of a background job for ever. An error costs it a second, and never ends it."""

    async def repeat() -> None:
        while True:
            try:
                await round_()
            except Exception:
                log.exception("internal error")
                await asyncio.sleep(1)

    spawn(repeat())


class Signal:
    """Tells any number of tasks that something has changed."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    def next(self) -> asyncio.Event:
        """Take this before reading what may change, so that a change in between is not missed."""
        return self._event


async def first_of(*events: asyncio.Event, timeout: float | None = None) -> bool:
    """Wait until one of the events is set, and say whether one was."""
    waits = [asyncio.ensure_future(event.wait()) for event in events]
    try:
        return bool((await asyncio.wait(waits, timeout=timeout, return_when=asyncio.FIRST_COMPLETED))[0])
    finally:
        for wait in waits:
            wait.cancel()

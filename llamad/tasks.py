"""Work that runs beside the event loop."""

import asyncio
import concurrent.futures
import ctypes
import logging
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

log = logging.getLogger(__name__)
T = TypeVar("T")
_running: set[asyncio.Task[Any]] = set()
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def die_with_parent() -> None:
    """For a child process, before it runs its program."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def python_command(module: str) -> list[str]:
    """Runs its main(). The package keeps its libraries outside Python's own path."""
    return [sys.executable, "-ISXutf8", "-c", f"import sys; sys.path[:] = {sys.path!r}; import {module} as m; m.main()"]


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task that is kept alive, and whose failure is logged."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_finished)
    return task


def _finished(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and (error := task.exception()):
        log.error("internal error", exc_info=error)


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    """On a thread of its own. In a pool, calls stuck on a dead mount would starve the rest and block the exit."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*arguments))
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)

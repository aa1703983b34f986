"""Reads the next model's weights into the page cache while the model in its way finishes."""

import contextlib
import os
import stat
from collections.abc import Callable

from llamad.daemon.models.registry import Models
from llamad.hardware import host
from llamad.tasks import in_thread, now, spawn

_AGAIN_SECONDS = 60


class ReadAhead:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._last: tuple[str, float] = ("", 0)

    def begin(self, name: str) -> None:
        """It does nothing where that would push out what is in use."""
        launch, need = self._models[name].versions.installed, self._models[name].versions.need
        if self._last[0] == name and now() < self._last[1] + _AGAIN_SECONDS:
            return
        self._last, memory = (name, now()), host.memory()
        if launch and need and need.demand and need.demand.shape.weights < (memory.total - memory.used) // 2:
            paths = [path for path in launch.stamps if path.endswith(".gguf")]
            spawn(in_thread(_read_into_cache, paths, lambda: not self._models[name].run))


def _read_into_cache(paths: list[str], is_wanted: Callable[[], bool]) -> None:
    """posix_fadvise would read only the first few megabytes."""
    for path in paths:
        with (
            contextlib.suppress(OSError),
            open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file,
            open(os.devnull, "wb") as sink,
        ):
            is_file = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            while is_file and is_wanted() and os.sendfile(sink.fileno(), file.fileno(), None, 64 << 20):
                pass

"""The daemon's recent log lines, for the dashboard."""

import logging
from collections import deque

from llamad.control.types import Event

MAX_EVENTS = 50


class Events(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._recent: deque[Event] = deque(maxlen=MAX_EVENTS)

    def emit(self, record: logging.LogRecord) -> None:
        level = "error" if record.levelno >= logging.ERROR else record.levelname.lower()
        self._recent.append(Event(time=round(record.created, 3), level=level, text=record.getMessage()[:1000]))

    def recent(self) -> list[Event]:
        return list(self._recent.copy())  # a compiler's thread may log meanwhile

"""A model's counters, added up over its restarts."""

import contextlib
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from llamad.writing import write


@dataclass
class Tally:
    earlier: dict[str, float] = field(default_factory=dict)  # of the processes that have ended
    latest: dict[str, float] = field(default_factory=dict)
    invocation: str = ""
    updated_at: float = 0

    def update(self, invocation: str, counters: Mapping[str, float], asked_at: float = 0) -> None:
        """Take in a reading of the server's counters. `asked_at` is when it was asked for, if that is known.

        Lower values mean that the server has woken from sleep and counts from zero again, or else that this reading
        was overtaken by a later one. Only a reading that was asked for after the last one arrived can be the former.
        """
        is_lower = any(value < self.latest.get(name, 0) for name, value in counters.items())
        if invocation != self.invocation or (is_lower and asked_at > self.updated_at):
            self.earlier, self.latest = self.totals(), {}
        self.invocation, self.updated_at = invocation, time.monotonic()
        self.latest |= {name: max(value, self.latest.get(name, 0)) for name, value in counters.items()}

    def count(self, name: str, amount: float = 1) -> None:
        self.earlier[name] = self.earlier.get(name, 0) + amount

    def totals(self) -> dict[str, float]:
        return {name: self.earlier.get(name, 0) + self.latest.get(name, 0) for name in self.earlier | self.latest}

    def save(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            if self.totals():
                write({path: (json.dumps(vars(self)), 0o600)})
            else:
                path.unlink()

    @classmethod
    def load(cls, path: Path) -> "Tally":
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            found = cls(**json.loads(path.read_bytes()))
            found.totals()  # refuses a file of the wrong shape
            return found
        return cls()

"""A model's counters, added up over its restarts."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from llamad.writing import write


@dataclass
class Tally:
    earlier: dict[str, float] = field(default_factory=dict)  # of the processes that have ended
    latest: dict[str, float] = field(default_factory=dict)
    invocation: str = ""

    def update(self, invocation: str, counters: Mapping[str, float]) -> None:
        """A server that wakes from sleep may count from zero again, too."""
        if invocation != self.invocation or any(value < self.latest.get(name, 0) for name, value in counters.items()):
            self.earlier, self.latest = self.totals(), {}
        self.invocation, self.latest = invocation, self.latest | dict(counters)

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

"""Each model's counters, added up over its restarts since the machine booted."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from llamad import stored
from llamad.control.types import RequestRecord
from llamad.daemon.models.registry import Models
from llamad.policy.faults import FaultKind
from llamad.policy.states import Model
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

    def totals(self) -> dict[str, float]:
        return {name: self.earlier.get(name, 0) + self.latest.get(name, 0) for name in self.earlier | self.latest}


class Tallies:
    def __init__(self, folder: Path, models: Models) -> None:
        self._folder, self._models = folder, models
        found = {path.stem: tally for path in folder.glob("*.json") if (tally := stored.load(path, Tally))}
        self._tallies = defaultdict(Tally, found)
        models.observers.append(self._observe)

    def totals(self, name: str) -> dict[str, float]:
        return self._tallies[name].totals() if name in self._tallies else {}

    def count(self, name: str, counter: str, amount: float = 1) -> None:
        earlier = self._tallies[name].earlier
        earlier[counter] = earlier.get(counter, 0) + amount

    def update(self, name: str, invocation: str, counters: Mapping[str, float], asked_at: float = 0) -> None:
        """An answer can arrive after the next server has begun, and its own server's last count is in by then."""
        if counters and invocation == self._models[name].invocation:
            self._tallies[name].update(invocation, counters, asked_at)

    def count_request(self, model: Model, record: RequestRecord) -> None:
        self.count(model.name, "requests")
        self.count(model.name, "request_errors", int(record["status"] >= 500))
        self.count(model.name, "wait_seconds", record["wait_seconds"])

    def _observe(self, before: Model, after: Model) -> None:
        name, path = after.name, self._folder / f"{after.name}.json"
        if after.run and after.run.invocation not in ("", before.run and before.run.invocation, before.invocation):
            self.count(name, "starts")
        fault = after.failure and after.failure.fault
        if fault and not (before.failure and before.failure.fault) and fault.kind is not FaultKind.REPORTED:
            self.count(name, "failures")
        with contextlib.suppress(OSError):
            if name in self._tallies and not after.is_listed:
                del self._tallies[name]
                path.unlink()
            elif name in self._tallies and before.unit.phase is not after.unit.phase:
                write({path: (stored.encode(self._tallies[name]), 0o600)})

"""Which settings are faster, from measurements that are noisy and drift. It does no I/O of its own."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from llamad.control.types import Measurement
from llamad.tuning.tunables import Options, Tunable

LEAST_GAIN = 0.03
# By the number of pairs, the standard errors that a gain must exceed: Student's t for one chance in 200.
_STUDENT = dict(enumerate([9.92, 5.84, 4.60, 4.03, 3.71, 3.50, 3.36, 3.25, 3.17, 3.11], start=3))


class OutOfTime(Exception):
    pass


@dataclass
class Row:
    """One set of changed options, with its measurements and the verdict on it."""

    changes: Options
    measurements: list[Measurement] = field(default_factory=list)
    verdict: str = ""


class Search:
    def __init__(self, tunables: Callable[[Options], list[Tunable]], measure: Callable[[Options], Measurement]) -> None:
        """Set up a search. `measure` raises OutOfTime to end it."""
        self._tunables, self._measure = tunables, measure
        self.rows = [Row({})]
        self.best = self.rows[0]
        self.is_complete = False

    def run(self) -> None:
        """Try each tunable until all have been tried with the best settings, since one change can make another pay."""
        settled: set[str] = set()
        try:
            while untried := [each for each in self._tunables(self.best.changes) if each.title not in settled]:
                tunable, before = untried[0], self.best
                self._turn(tunable)
                settled = (settled if self.best is before else set()) | {tunable.title}
            self.is_complete = True
        except OutOfTime:
            pass

    def _row(self, changes: Options) -> Row:
        if not (row := next((row for row in self.rows if row.changes == changes), None)):
            self.rows.append(row := Row(changes))
        return row

    def _score(self, row: Row, tunable: Tunable) -> float | None:
        """Measure a row once, and return the logarithm of its speed, so that a difference of scores is a ratio."""
        found = self._measure(row.changes)
        if found["skipped"]:
            row.verdict = found["skipped"]
            return None
        row.measurements.append(found)
        rates: dict[str, object] = dict(found)
        return statistics.fmean(math.log(float(str(rates[name] or 1))) for name in tunable.judged_by)

    def _turn(self, tunable: Tunable) -> None:
        start = self.best
        if (usual := self._score(start, tunable)) is None:
            return
        rivals = [self._row(start.changes | choice) for choice in tunable.choices]
        scores = [(score, row) for row in rivals if (score := self._score(row, tunable)) is not None]
        for score, row in sorted(scores, key=lambda pair: -pair[0]):
            row.verdict = "not confirmed"
            if score > usual and self._beats(row, tunable):
                self.best.verdict, row.verdict = "slower", "faster"
                self.best, usual = row, score - 2 * LEAST_GAIN
            else:
                row.verdict = "slower" if score - usual < -0.15 else "no gain"

    def _beats(self, rival: Row, tunable: Tunable) -> bool:
        """Return whether a rival is faster than the best row by more than the noise.

        Both are measured afresh in pairs, since the rival was picked for a good measurement. They take turns going
        first.
        """
        gains: list[float] = []
        while len(gains) < max(_STUDENT):
            step = 1 if len(gains) % 2 else -1
            ours, theirs = [self._score(row, tunable) for row in (self.best, rival)[::step]][::step]
            if ours is None or theirs is None:
                return False
            gains.append(theirs - ours)
            if len(gains) > 1:
                gain, error = statistics.fmean(gains), statistics.stdev(gains) / math.sqrt(len(gains))
                if gain + error < LEAST_GAIN:
                    return False
                if gain >= LEAST_GAIN and gain > _STUDENT.get(len(gains), math.inf) * error:
                    return True
        return False

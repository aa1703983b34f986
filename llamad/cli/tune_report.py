"""What `llamad tune` and `llamad bench` print, as JSON and as a table."""

import statistics
from typing import TypedDict

from llamad.cli.table import table
from llamad.control.text import UNKNOWN, printable, size
from llamad.tuning.search import Row, Search
from llamad.tuning.tunables import Options


class Spread(TypedDict):
    median: float
    lowest: float
    highest: float


class Result(TypedDict):
    options: Options
    runs: int
    prefill_tokens_per_second: Spread | None
    tokens_per_second: Spread | None
    memory_bytes: int | None
    watts: float | None
    verdict: str


class Report(TypedDict):
    model: str
    prompt_tokens: int
    results: list[Result]  # the model's own settings first
    changes: Options | None  # null for a bench
    complete: bool
    diff: str
    applied: bool


def named(changes: Options) -> str:
    return ", ".join(f"{key} = {value}" for key, value in changes.items()) or "as it is"


def _spread(values: list[float | None]) -> Spread | None:
    known = [round(value, 1) for value in values if value is not None]
    return Spread(median=statistics.median(known), lowest=min(known), highest=max(known)) if known else None


def _result(row: Row, verdict: str) -> Result:
    runs = row.measurements
    memory, watts = _spread([run["memory_bytes"] for run in runs]), _spread([run["watts"] for run in runs])
    return Result(
        options=row.changes,
        runs=len(runs),
        prefill_tokens_per_second=_spread([run["prefill_tokens_per_second"] for run in runs]),
        tokens_per_second=_spread([run["tokens_per_second"] for run in runs]),
        memory_bytes=int(memory["median"]) if memory else None,
        watts=watts["median"] if watts else None,
        verdict=verdict,
    )


def report(name: str, search: Search, diff: str, *, is_tune: bool, applied: bool) -> Report:
    rows = [row for row in search.rows if row.measurements or row.verdict]
    return Report(
        model=name,
        prompt_tokens=rows[0].measurements[0]["prompt_tokens"],
        results=[_result(row, "best" if row is search.best and is_tune else row.verdict) for row in rows],
        changes=search.best.changes if is_tune else None,
        complete=search.is_complete or not is_tune,
        diff=diff,
        applied=applied,
    )


def _rate(spread: Spread | None, runs: int) -> str:
    if not spread:
        return UNKNOWN
    median = f"{spread['median']:.1f}"
    return f"{median} ({spread['lowest']:.1f}-{spread['highest']:.1f})" if runs > 1 else median


def describe(found: Report) -> str:
    rows = [["SETTINGS", "RUNS", "PREFILL TOK/S", "DECODE TOK/S", "MEMORY", "WATTS", ""]]
    for result in found["results"]:
        rates = (result["prefill_tokens_per_second"], result["tokens_per_second"])
        cells = [named(result["options"]), str(result["runs"]), *(_rate(rate, result["runs"]) for rate in rates)]
        watts = UNKNOWN if result["watts"] is None else f"{result['watts']:.0f}"
        rows.append([*cells, size(result["memory_bytes"]), watts, result["verdict"]])
    lines = [f"{found['model']}, after a prompt of about {found['prompt_tokens']:,} tokens: median (lowest-highest)"]
    lines += ["", *table(rows).splitlines()]
    if found["changes"] is not None:
        lines += ["", *_conclusion(found, found["changes"])]
    return "\n".join(map(printable, lines))


def _conclusion(found: Report, changes: Options) -> list[str]:
    unfinished = [] if found["complete"] else ["The time was up before every setting had been tried; raise --budget."]
    if not changes:
        return ["Nothing was faster by more than the noise.", *unfinished] if len(found["results"]) > 1 else unfinished
    own, best = found["results"][0], next(result for result in found["results"] if result["options"] == changes)
    pairs = {
        "prefill": (own["prefill_tokens_per_second"], best["prefill_tokens_per_second"]),
        "decode": (own["tokens_per_second"], best["tokens_per_second"]),
    }
    ratios = [f"{what} {new['median'] / old['median']:.2f}x" for what, (old, new) in pairs.items() if old and new]
    step = (
        "Saved." if found["applied"] else "--apply makes this change." if found["diff"] else "Set that under [server]."
    )
    return [f"With {named(changes)}: {', '.join(ratios)}.", *unfinished, "", *found["diff"].splitlines(), step]

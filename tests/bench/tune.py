"""Whether `llamad tune` finds the best thread counts from a bad start, judged by a sweep of all of them."""

import itertools
import json
import os
import time
import tomllib
from statistics import median

from timing import CONFIG, MODEL, row, run

CPUS, DEPTH = len(os.sched_getaffinity(0)), "256"
FILE = CONFIG / "a.toml"
RATES = ("prefill_tokens_per_second", "tokens_per_second")


def configure(options):
    lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in options.items())
    FILE.write_text(f'model = "{MODEL}"\n[server]\n{lines}')


def tune():
    began = time.monotonic()
    return json.loads(run("llamad", "tune", "a", "--depth", DEPTH, "--apply", "--json")), time.monotonic() - began


def speeds(settings, rounds):
    """In turns, so that all see the same noise."""
    found = [[] for _ in settings]
    for _ in range(rounds):
        for options, runs in zip(settings, found, strict=True):
            configure(options)
            runs.append(
                json.loads(run("llamad", "bench", "a", "--depth", DEPTH, "--json", "--budget", "8s"))["results"][0]
            )
    return [[median(result[rate]["median"] for result in runs) for rate in RATES] for runs in found]


bad = {"ctx-size": 1024, "threads": 4 * CPUS}
configure(bad)
first, seconds = tune()
tuned = tomllib.loads(FILE.read_text())["server"]
second, _ = tune()
counts = [*range(1, CPUS + 1), 2 * CPUS]
sweep = [bad | {"threads": one, "threads-batch": batch} for one, batch in itertools.product(counts, counts)]
start, ours, *swept = speeds([bad, tuned, *sweep], 3)
best = [max(rates) for rates in zip(*swept, strict=True)]
print("\n| Tokens a second | Prefill | Decode |\n|---|---|---|")
row(f"`threads = {bad['threads']}`", *(f"{rate:.0f}" for rate in start))
row(
    f"After tune, in {seconds:.0f} s",
    *(f"{rate:.0f} ({rate / top:.2f}x)" for rate, top in zip(ours, best, strict=True)),
)
row(f"The best of {len(sweep)} pairs of thread counts", *(f"{rate:.0f}" for rate in best))
print(f"\nIt proposed {first['changes']}, and when run again {second['changes'] or 'nothing'}.")

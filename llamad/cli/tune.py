"""llamad tune and llamad bench"""

import argparse
import contextlib
import difflib
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import tomlkit

from llamad.cli import tune_report
from llamad.cli.setup import find_layout
from llamad.config.saving import save
from llamad.control.client import CallError, Client
from llamad.control.text import printable
from llamad.control.types import Measurement, TunedModel
from llamad.importers.flags import typed
from llamad.llamacpp.workload import DECODED_TOKENS
from llamad.problems import Invalid
from llamad.tuning.search import OutOfTime, Search
from llamad.tuning.tunables import Options, tunables

_USUAL_DEPTH = 2048
_TEMPLATE_TOKENS = 128  # for what the chat template and the question add
_BENCH_RUNS = 5
_PATIENCE = 4  # a trial may take this many times as long as one with the model's own settings
_LEAST_PATIENCE_SECONDS = 600  # for the model's own settings, since without that run there is no result at all


def run(arguments: argparse.Namespace) -> int:
    (name,) = arguments.names
    is_tune = arguments.verb == "tune"
    if is_tune and arguments.apply:
        folder = (find_layout(None).config / f"{name}.toml").resolve().parent
        if not os.access(folder, os.W_OK):
            raise Invalid(f"you may not write to {folder}", "run the command with sudo, or without --apply")
    with _session(name, interrupt=arguments.yes) as model, Client() as client:
        path = Path(model["file"])
        before = _contents(path)
        trials = _Trials(client, _depth(arguments.depth, model), arguments.budget)
        search = Search(
            lambda now: tunables(model, now, trials.depth, cache_types=arguments.cache_types), trials.measure
        )
        try:
            if is_tune:
                search.run()
            with contextlib.suppress(OutOfTime):
                while len(search.rows[0].measurements) < (1 if is_tune else _BENCH_RUNS):
                    search.rows[0].measurements.append(trials.measure({}))
        finally:
            _show_progress("")
        after = _changed(before, search.best.changes, model) if before is not None else None
        diff = "".join(difflib.unified_diff(_lines(before), _lines(after), str(path), str(path), n=1))
        applied = bool(is_tune and arguments.apply and diff)
        report = tune_report.report(name, search, diff, is_tune=is_tune, applied=applied)
        try:
            if applied and after:
                _apply(path, before, after)  # while it is still stopped, so that it starts only once
        except Invalid:
            report["applied"] = False
            raise
        finally:
            print(json.dumps(report, indent=2) if arguments.json else tune_report.describe(report))
    return 0


@contextlib.contextmanager
def _session(name: str, *, interrupt: bool) -> Iterator[TunedModel]:
    """Have the daemon stop the model and hold it for trials.

    The session ends with its connection, however this command ends, and the daemon then puts everything back.
    """
    with Client() as client:
        try:
            model = next(client.stream("BeginTrials", name=name, interrupt=interrupt))
        except CallError as error:
            if not error.name.endswith(".Running"):
                raise
            if not sys.stdin.isatty():
                raise Invalid(f"{name} is serving, and would be stopped meanwhile", "add --yes to allow that") from None
            print(
                f"{name} is serving. Stop it meanwhile, once its requests have finished? [y/N] ",
                end="",
                file=sys.stderr,
                flush=True,
            )
            if not sys.stdin.readline().strip().lower().startswith("y"):
                raise Invalid("nothing was measured") from None
            model = next(client.stream("BeginTrials", name=name, interrupt=True))
        yield model


def _depth(asked: int | None, model: TunedModel) -> int:
    most = model["context_size"] - (32 if model["embeds"] else DECODED_TOKENS + _TEMPLATE_TOKENS)
    if model["embeds"]:
        most = min(most, int(model["options"].get("ubatch-size", 512)) - 32)
    if most < 16 or (asked or 0) > most:
        raise Invalid(f"its context has room for a prompt of {max(most, 0)} tokens", "lower --depth, or raise ctx-size")
    return asked or min(_USUAL_DEPTH, most)


class _Trials:
    def __init__(self, client: Client, depth: int, budget: float) -> None:
        self._client, self.depth, self._budget = client, depth, budget
        self._began, self._count = time.monotonic(), 0
        self._usual = self._latest = 0.0  # seconds for a trial: with the model's own settings, and the latest

    def measure(self, changes: Options) -> Measurement:
        began = time.monotonic()
        left = self._budget - (began - self._began)
        if self._count and left < self._latest:
            raise OutOfTime
        self._count += 1
        _show_progress(f"trial {self._count}, {left:.0f} s left: {tune_report.named(changes)}")
        patience = min(_PATIENCE * self._usual + 10, left) if changes else max(self._budget, _LEAST_PATIENCE_SECONDS)
        found: Measurement = self._client.call("Measure", options=changes, depth=self.depth, seconds=int(patience) + 1)
        self._latest = time.monotonic() - began
        if not changes:
            if self._latest >= patience:
                raise Invalid(f"one run takes more than {patience:.0f} s", "lower --depth")
            if found["skipped"]:
                raise Invalid(found["skipped"])
            self._usual = self._latest
        return found


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r{printable(text)[:78]}\x1b[K", end="", file=sys.stderr, flush=True)
    elif text:
        print(printable(text), file=sys.stderr, flush=True)


def _contents(path: Path) -> str | None:
    """Return a file's text with its line endings as they are, or None if it cannot be read."""
    with contextlib.suppress(OSError, ValueError):
        return path.read_bytes().decode("utf-8-sig")
    return None


def _lines(text: str | None) -> list[str]:
    return [f"{line}\n" for line in (text or "").splitlines()]


def _changed(text: str, changes: Options, model: TunedModel) -> str:
    """Return a model's TOML with these options changed, under the names that the file already uses for them."""
    if not changes:
        return text
    document = tomlkit.parse(text if text.endswith("\n") else f"{text}\n")
    name = next((key for key in document if key.lower() == "server"), "server")
    table = document.setdefault(name, tomlkit.table())
    for key, value in changes.items():
        table[model["written"].get(key, key)] = typed(key, value)
    changed = tomlkit.dumps(document)
    return changed.replace("\r\n", "\n").replace("\n", "\r\n") if "\r\n" in text else changed


def _apply(path: Path, before: str | None, after: str) -> None:
    if _contents(path) != before:
        raise Invalid(f"{path} was changed meanwhile, so it was left as it is", "make the change by hand")
    try:
        save(path, after.encode())
    except OSError as error:
        raise Invalid(f"cannot write {path}: {error.strerror}", "make the change by hand") from None

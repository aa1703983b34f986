"""The only writer of generated files and of the models' records, and the only one to have systemd reload."""

import asyncio
import functools
import logging
from collections.abc import Callable
from pathlib import Path

from llamad import stored
from llamad.generated import Rejection, Store
from llamad.launch.launch import Launch
from llamad.layout import Layout
from llamad.policy.record import Record, adopted, record_of
from llamad.policy.states import Model
from llamad.policy.versions import Versions
from llamad.problems import Invalid, Problem
from llamad.runners.base import Runner, RunnerError
from llamad.tasks import in_thread, spawn
from llamad.writing import write

log = logging.getLogger(__name__)

_Change = tuple[Callable[[], object], asyncio.Future[None]]


class Installer:
    """Changes that are asked for together are written as one batch, which takes at most one daemon-reload."""

    def __init__(self, layout: Layout, runner: Runner, store: Store) -> None:
        self._layout, self._runner, self._store = layout, runner, store
        self._waiting: list[_Change] = []
        self._batches: asyncio.Task[None] | None = None
        self._is_stale = False  # the last reload failed
        self._recorded: dict[str, tuple[Record, Rejection | None]] = {}

    def names(self) -> list[str]:
        """Return the models that an earlier daemon has left something of."""
        return sorted({*self._store.names(), *(path.stem for path in self._record_file("*").parent.glob("*.json"))})

    def recall(self, name: str) -> Model:
        """Return a model as an earlier daemon left it."""
        record, rejection = stored.load(self._record_file(name), Record) or Record(), self._store.rejection(name)
        self._recorded[name] = (record, rejection)
        return adopted(Model(name, versions=Versions(installed=self._store.load(name), rejection=rejection)), record)

    def record(self, model: Model) -> None:
        """Keep what the next daemon needs to know. Failing to costs the model nothing now."""
        record, rejection = record_of(model), model.versions.rejection
        earlier_record, earlier_rejection = self._recorded.pop(model.name, (Record(), None))
        if record != Record() or rejection:
            self._recorded[model.name] = (record, rejection)
        try:
            if rejection != earlier_rejection:
                self._store.set_rejection(model.name, rejection)
            if record == Record() != earlier_record:
                self._record_file(model.name).unlink(missing_ok=True)
            elif record != earlier_record and self._layout.systemd:  # under `llamad run`, no model outlives us
                write({self._record_file(model.name): (stored.encode(record), 0o600)})
        except OSError as error:
            log.warning("%s: cannot record its state: %s", model.name, error)

    def _record_file(self, name: str) -> Path:
        return self._layout.records / f"{name}.json"

    async def install(self, launch: Launch) -> None:
        """Return when the launch is on disk. Raises Invalid."""
        try:
            await self._in_batch(functools.partial(self._store.install, launch))
        except Invalid as fault:
            source = self._layout.config / f"{launch.name}.toml"
            raise Invalid(Problem(source, fault.message, fault.fix).sentence()) from None

    async def uninstall(self, name: str) -> None:
        await self._in_batch(functools.partial(self._store.remove, name))

    async def set_refusal(self, name: str, is_refused: bool) -> None:
        """Return when systemd has taken in everything that was written, so that a start can follow."""
        if self._batches or self._store.is_reload_due() or self._store.is_refused(name) != is_refused:
            await self._in_batch(functools.partial(self._store.set_refusal, name, is_refused))
            if self._is_stale:
                raise RunnerError("systemd has not reloaded its units")

    async def _in_batch(self, change: Callable[[], object]) -> None:
        done = asyncio.get_running_loop().create_future()
        self._waiting.append((change, done))
        self._batches = self._batches or spawn(self._write_batches())
        await done

    async def _write_batches(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            try:
                errors = await in_thread(_apply, [change for change, _ in batch])
            except RuntimeError as no_thread:
                errors = [no_thread] * len(batch)
            await self._reload()
            for (_, done), error in zip(batch, errors, strict=True):
                if error and not done.cancelled():
                    done.set_exception(error)
                elif not done.cancelled():
                    done.set_result(None)
        self._batches = None

    async def _reload(self) -> None:
        try:
            if self._store.is_reload_due():
                await self._runner.reload()
                self._store.note_reload()
            self._is_stale = False
        except (RunnerError, OSError) as error:
            self._is_stale = True
            log.error("cannot reload systemd, and will try again before the next start: %s", error)


def _apply(changes: list[Callable[[], object]]) -> list[Exception | None]:
    errors: list[Exception | None] = []
    for change in changes:
        try:
            change()
            errors.append(None)
        except OSError as error:
            errors.append(Invalid(f"cannot write its files: {error.strerror}", f"check the disk of {error.filename}"))
        except Exception as error:
            errors.append(error)
    return errors

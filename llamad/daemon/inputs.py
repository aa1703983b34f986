"""Notices a rebuilt binary, a replaced model or key file, and a freed disk. By looking, since they are anywhere."""

import asyncio
import threading
from collections.abc import Mapping

from llamad.daemon.downloads import Downloads
from llamad.daemon.generator import Generator
from llamad.daemon.state import Model, State
from llamad.daemon.sync import Sync
from llamad.llamacpp.program import Stamp, stamp_if_any
from llamad.problems import errors
from llamad.tasks import spawn

_ROUND_SECONDS = 5
Owner = Model | None  # None is the gateway


class Inputs:
    def __init__(self, state: State, sync: Sync, generator: Generator, downloads: Downloads) -> None:
        self._state, self._sync, self._generator, self._downloads = state, sync, generator, downloads
        self._loop = asyncio.get_running_loop()
        self._looking: set[Owner] = set()

    async def follow(self) -> None:
        """A model that is stopped and fine is checked at its start instead."""
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            inputs: dict[Owner, Mapping[str, Stamp | None]] = {None: self._state.gateway.inputs}
            for model in self._state.models.values():
                is_of_interest = model.run or model.deferred or (model.problems and errors(model.problems))
                if is_of_interest and model.config and not model.compiling:
                    if model.current and model.undownloaded:
                        if not model.download_problem():
                            self._downloads.provide_meanwhile(model)
                    elif self._is_due(model):
                        self._changed(model)
                    elif model.compiled:
                        inputs[model] = model.compiled.inputs
                elif model.config and model.compiled and not model.compiling:
                    inputs[model] = {path: model.compiled.inputs[path] for path in model.compiled.secret_paths}
            if any(inputs.values()):
                threading.Thread(target=self._look, args=[inputs], daemon=True).start()

    def _is_due(self, model: Model) -> bool:
        model.doubts = model.doubts + 1 if model.compiled and model.compiled.inconclusive else 0
        retry = model.doubts.bit_count() == 1  # after 1, 2, 4, 8… rounds: each try runs the binary
        return bool(retry or self._generator.could_not_write(model) or (model.deferred and not model.current))

    def _look(self, inputs: Mapping[Owner, Mapping[str, Stamp | None]]) -> None:
        """One thread for all is most of an idle daemon's work. If a dead mount holds it, the next passes that model."""
        for owner, stamps in inputs.items():
            if owner not in self._looking:
                self._looking.add(owner)
                if any(stamp_if_any(path) != then for path, then in stamps.items()):
                    self._loop.call_soon_threadsafe(self._changed, owner)
                self._looking.discard(owner)

    def _changed(self, owner: Owner) -> None:
        spawn(self._sync.compile_again(owner) if owner else self._sync.rescan())

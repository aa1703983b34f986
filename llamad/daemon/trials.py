"""Measures a model under other options. A trial is a model with no file, so it gets the same sandbox and ledger."""

import asyncio
import contextlib
import json
import logging
import os
import re
import shutil
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace

import psutil

from llamad.compiler import listener
from llamad.compiler.compilation import Facts
from llamad.config.model import ModelConfig
from llamad.config.source import Entry, Source
from llamad.control.types import Measurement, TunedModel
from llamad.daemon.generator import Generator
from llamad.daemon.ledger import Ledger
from llamad.daemon.pause import Pause
from llamad.daemon.runner import Runner, RunnerError
from llamad.daemon.state import Model, State
from llamad.daemon.sync import Sync
from llamad.hardware import host
from llamad.hardware.machine import MACHINE
from llamad.llamacpp import process, workload
from llamad.llamacpp.server import NoAnswer, Overdue
from llamad.memory.placement import Placement
from llamad.problems import Invalid, errors
from llamad.tasks import in_thread, spawn
from llamad.tuning import tunables
from llamad.writing import write

log = logging.getLogger(__name__)

_WARM_UP_TOKENS = 16
_VALUE = re.compile(r"[\w.,]{1,100}", re.ASCII)
# A trial has only its socket, and leaves the model's names and conversations alone.
_LEFT_OUT = ("port", "host", "aliases", "keep-context")


def _trial_name(name: str) -> str:
    return f"{name[:58]}.trial"


def _skipped(reason: str) -> Measurement:
    return Measurement(
        skipped=reason,
        prompt_tokens=0,
        prefill_tokens_per_second=None,
        tokens_per_second=None,
        memory_bytes=None,
        watts=None,
    )


class _Session:
    """The model as it was when its trials began."""

    def __init__(self, model: Model, trial: Model) -> None:
        compiled = model.compiled
        if not (model.config and compiled and compiled.launch):
            raise Invalid(model.problem() or "its file is still being read")
        launch, request = compiled.launch, compiled.need(compiled.launch)
        if not (compiled.facts and launch.placement and request and request.demand):
            raise Invalid("it loads no model that is on this machine", "`llamad pull` it first" * bool(launch.download))
        self.model, self.trial, self.launch = model, trial, launch
        self.config: ModelConfig = model.config
        self.facts: Facts = compiled.facts
        self.cards = [card for key in launch.gpus for card in request.cards if card.id == key]
        self.chose_cards, self.is_over = request.may_choose, False
        self.usual: Placement | None = None  # of the first trial, which has the model's own settings

    def described(self) -> TunedModel:
        placement, cpus = self.launch.placement, len(os.sched_getaffinity(0))
        assert placement
        told = (*tunables.KEYS, "model-draft", "spec-type")
        return TunedModel(
            file=self.launch.source,
            options={key: value for key, value in self.facts.options.items() if key in told},
            written={key: name for key, name in self.facts.written.items() if key in tunables.KEYS},
            available=[key for key in tunables.KEYS if key in self.facts.build],
            context_size=placement.context or 0,
            layers=placement.layers or 0,
            gpu_layers=placement.gpu_layers or 0,
            cards=[card.total or 0 for card in self.cards],
            embeds=self.launch.serving.embeds,
            cores=min(psutil.cpu_count(logical=False) or cpus, cpus),
            cpus=cpus,
        )

    def config_with(self, options: Mapping[str, str]) -> ModelConfig:
        """Its entries outrank those of the real file. The context stays, even where a trial has more or less room."""
        config, source = self.config, Source(self.config.source.path, self.config.source.text)
        fixed = {key: value for key, value in self.facts.options.items() if key == "ctx-size"}
        is_by_variable = self.facts.build.options["ctx-size"].env in config.env
        own = [
            Entry(source, ("server", key), value)
            for key, value in {**({} if is_by_variable else fixed), **options}.items()
        ]
        settings = {name: entry for name, entry in config.settings.items() if name not in _LEFT_OUT}
        settings["keep-context"] = Entry(source, ("keep-context",), False)
        if self.chose_cards:
            settings["gpu"] = Entry(source, ("gpu",), self.launch.gpus)
        server = [entry for entry in config.server if not listener.is_alias(entry)] + own
        return replace(config, name=self.trial.name, source=source, settings=settings, server=server, variants=[])


class Trials:
    def __init__(
        self, state: State, runner: Runner, sync: Sync, generator: Generator, ledger: Ledger, pause: Pause
    ) -> None:
        self._state, self._runner, self._sync, self._generator = state, runner, sync, generator
        self._ledger, self._pause = ledger, pause
        self._mark = state.layout.runtime / "trials.json"  # so that the next daemon can put things back
        self._session: _Session | None = None
        self._turn = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def session(self, model: Model) -> AsyncIterator[TunedModel]:
        """The model stays stopped for that long. Raises Invalid."""
        await self._sync.refresh_mounted(model, self._runner)
        if not model.alive and model.request:  # the context and the cards that a start would give it now
            model.placement = (await self._ledger.room([model])).alone(model.name)
            await self._sync.compile_again(model)
        trial = self._state.model(_trial_name(model.name))
        if self._session or model.is_trial:
            raise Invalid("another model is being measured", "wait until that has ended")
        if trial.config or trial.launch:
            raise Invalid(f"its trials need the name {trial.name}", "rename that model")
        session, was_pinned = _Session(model, trial), (model.alive or model.unit.queued) and not model.on_demand
        write({self._mark: (json.dumps([model.name, was_pinned]), 0o600)})
        self._session, model.is_tuned, trial.is_trial = session, True, True
        try:
            log.info("%s: measuring it", model.name)
            await self._stop(model)
            yield session.described()
        finally:
            session.is_over = True
            spawn(self._end(model, trial, was_pinned))

    async def recover(self) -> None:
        """From a daemon that ended in the middle of a session."""
        with contextlib.suppress(OSError, ValueError):
            name, was_pinned = json.loads(self._mark.read_bytes())
            await self._end(self._state.model(name), self._state.model(_trial_name(name)), was_pinned)

    async def _end(self, model: Model, trial: Model, was_pinned: bool) -> None:
        await self._stop(trial)  # which ends a measurement that is under way
        async with self._turn:
            trial.config = None
            await self._generator.remove(trial)
            await self._generator.apply()
            cache = self._state.layout.cache / trial.name
            await in_thread(shutil.rmtree, cache.resolve(), True)
            with contextlib.suppress(OSError):
                cache.unlink()  # under systemd, a link
            model.is_tuned = trial.is_trial = False
            self._session = None
        self._state.notify()
        if was_pinned:
            await self._pause.start_when_allowed(model.name)
        if not self._session:
            self._mark.unlink(missing_ok=True)

    async def _stop(self, model: Model) -> None:
        with contextlib.suppress(RunnerError):
            if model.is_trial and (run := model.current) and model.unit.pid:  # nobody needs its request to finish
                run.stopped_on_purpose = True
                spawn(in_thread(process.end, model.unit.pid))
            await self._runner.command("stop", model.name)
            await self._runner.forget_failure(model.name)

    async def measure(self, options: Mapping[str, str], depth: int, seconds: float) -> Measurement:
        if not (options.keys() <= set(tunables.KEYS) and all(map(_VALUE.fullmatch, options.values()))):
            raise Invalid(f"a trial sets only {', '.join(tunables.KEYS)}")
        async with self._turn:
            if not (session := self._session):
                raise Invalid("no model is being measured")
            try:
                return await self._try(session, options, depth, seconds)
            except (Invalid, RunnerError) as error:
                return _skipped(str(error))
            finally:
                await self._stop(session.trial)

    async def _try(self, session: _Session, options: Mapping[str, str], depth: int, seconds: float) -> Measurement:
        trial = session.trial
        trial.config, trial.launch, trial.placement = session.config_with(options), None, None
        await self._sync.compile_again(trial)
        if not trial.launch:
            raise Invalid(next((problem.message for problem in errors(trial.problems)), "it cannot be set up"))
        placement = (await self._ledger.room([trial])).alone(trial.name)
        usual = session.usual = session.usual or placement
        if placement and usual and placement is not usual:
            is_moved = placement.cards != usual.cards or placement.spill not in ("", usual.spill)
            if is_moved or (usual.fits and not placement.fits):
                raise Invalid("does not fit")
        if session.is_over:
            raise Invalid("its trials are over")
        if not await self._runner.command("start", trial.name) or not (run := trial.current):
            raise Invalid(await trial.cause() or "it did not start")
        server = run.launch.server(seconds)
        given = session.facts.options
        route = "rerank" if "reranking" in given else "embeddings" if run.launch.serving.embeds else "chat/completions"
        try:
            await in_thread(workload.measure, server, _WARM_UP_TOKENS, route, 2)
            work, watts = asyncio.ensure_future(in_thread(workload.measure, server, depth, route)), []
            while not (await asyncio.wait([work], timeout=0.5 if session.cards else None))[0]:
                readings = (await in_thread(MACHINE.read, session.cards, [])).values()
                watts += [sum(drawn)] if (drawn := [each.watts for each in readings if each.watts]) else []
            speed = work.result()
        except NoAnswer as error:
            raise Invalid("far slower" if isinstance(error, Overdue) else f"it failed on {error}") from None
        memory = host.process_memory(trial.unit.pid)
        return Measurement(
            skipped=None,
            prompt_tokens=speed.prompt_tokens,
            prefill_tokens_per_second=speed.prefill,
            tokens_per_second=speed.decode,
            memory_bytes=sum(run.measured.values()) or (memory.resident if memory else None),
            watts=sum(watts) / len(watts) if watts else None,
        )

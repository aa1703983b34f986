"""Measures a model under other options. A trial is a model with no file, so it gets the same sandbox and ledger."""

import asyncio
import contextlib
import logging
import os
import re
import shutil
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace

import psutil

from llamad import stored
from llamad.compiler import listener
from llamad.compiler.compilation import Facts
from llamad.config.model import ModelConfig
from llamad.config.source import Entry, Source
from llamad.control.types import Measurement, TunedModel
from llamad.daemon.capacity.ledger import Ledger
from llamad.daemon.models import commands
from llamad.daemon.models.holds import Holds, measuring
from llamad.daemon.models.registry import Models
from llamad.daemon.sources.sources import Sources
from llamad.hardware import host
from llamad.hardware.machine import MACHINE
from llamad.llamacpp import workload
from llamad.llamacpp.server import NoAnswer, Overdue
from llamad.memory.placement import Placement
from llamad.policy.states import Model, Starter
from llamad.policy.wording import problem
from llamad.problems import Invalid, errors
from llamad.servers.kinds import client_of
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

    def __init__(self, model: Model, config: ModelConfig | None) -> None:
        compiled = model.versions.compiled
        if not (config and compiled and compiled.launch):
            raise Invalid(problem(model) or "its file is still being read")
        launch, need = compiled.launch, compiled.need(compiled.launch)
        if not (compiled.facts and launch.placement and need and need.demand):
            raise Invalid(
                "it loads no model that is on this machine", "`llamad pull` it first" if launch.download else ""
            )
        self.trial, self.launch = _trial_name(model.name), launch
        self.config: ModelConfig = config
        self.facts: Facts = compiled.facts
        self.cards = [card for key in launch.gpus for card in need.cards if card.id == key]
        self.chose_cards, self.is_over = need.may_choose, False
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
        """Return the trial's settings. The context stays the same, even where a trial has more or less room."""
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
        return replace(config, name=self.trial, source=source, settings=settings, server=server, variants=[])


class Trials:
    def __init__(self, models: Models, sources: Sources, ledger: Ledger, holds: Holds) -> None:
        self._models, self._sources, self._ledger, self._holds = models, sources, ledger, holds
        self._mark = sources.layout.trial_mark  # so that the next daemon can clear up
        self._session: _Session | None = None
        self._turn = asyncio.Lock()
        self._left_over = stored.load(self._mark, str)
        if self._left_over:  # the model must not come back before its trial has gone
            holds.take(measuring(self._left_over))

    async def recover(self) -> None:
        """Clear up after a daemon that ended in the middle of a session."""
        if self._left_over:
            await self._end(self._left_over)

    @contextlib.asynccontextmanager
    async def session(self, name: str) -> AsyncIterator[TunedModel]:
        """Hold the model stopped for as long as this lasts. Raises Invalid."""
        await self._sources.refresh_mounted(name)
        if not self._models[name].run and self._models[name].versions.need:
            # So that the trials get the context and the cards that a start would give it now.
            await self._sources.compile_again(name, (await self._ledger.room([name])).alone(name))
        if self._session or self._left_over:
            raise Invalid("another model is being measured", "wait until that has ended")
        if self._models[_trial_name(name)].is_listed:
            raise Invalid(f"its trials need the name {_trial_name(name)}", "rename that model")
        session = _Session(self._models[name], self._sources.config(name))
        write({self._mark: (stored.encode(name), 0o600)})
        self._session = session
        try:
            log.info("%s: measuring it", name)
            self._holds.take(measuring(name))
            await self._models.until(name, lambda model: model.is_at_rest)
            yield session.described()
        finally:
            session.is_over = True
            spawn(self._end(name))

    async def _end(self, name: str) -> None:
        trial = _trial_name(name)
        try:
            await commands.stop(self._models, trial, at_once=True)  # which ends a measurement that is under way
            async with self._turn:
                self._sources.remove(trial)
                await self._models.until(trial, lambda model: not model.versions.is_deleted)
                cache = self._sources.layout.cache / trial
                await in_thread(shutil.rmtree, cache.resolve(), True)
                with contextlib.suppress(OSError):
                    cache.unlink()  # under systemd, a link
        finally:
            self._session = self._left_over = None
            self._holds.release(measuring(name))
            self._mark.unlink(missing_ok=True)

    async def measure(self, options: Mapping[str, str], depth: int, seconds: float) -> Measurement:
        if not (options.keys() <= set(tunables.KEYS) and all(map(_VALUE.fullmatch, options.values()))):
            raise Invalid(f"a trial sets only {', '.join(tunables.KEYS)}")
        async with self._turn:
            if not (session := self._session):
                raise Invalid("no model is being measured")
            try:
                return await self._try(session, options, depth, seconds)
            except Invalid as error:
                return _skipped(str(error))
            finally:
                await commands.stop(self._models, session.trial, at_once=True)

    async def _try(self, session: _Session, options: Mapping[str, str], depth: int, seconds: float) -> Measurement:
        name = session.trial
        await self._sources.set_trial(session.config_with(options))
        versions = self._models[name].versions
        if not (versions.compiled and versions.compiled.launch and versions.installed == versions.compiled.launch):
            raise Invalid(next((problem.message for problem in errors(versions.problems)), "it cannot be set up"))
        placement = (await self._ledger.room([name])).alone(name)
        usual = session.usual = session.usual or placement
        if placement and usual and placement is not usual:
            is_moved = placement.cards != usual.cards or placement.spill not in ("", usual.spill)
            if is_moved or (usual.fits and not placement.fits):
                raise Invalid("does not fit")
        if session.is_over:
            raise Invalid("its trials are over")
        trial = await commands.start(self._models, name, Starter.TRIAL)
        assert trial.run
        run, server = trial.run, client_of(trial.run.launch, trial.unit.pid, seconds)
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

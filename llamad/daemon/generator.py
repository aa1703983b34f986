"""Changes what is generated, one batch at a time, and has systemd take it in."""

import asyncio
import logging

from llamad.compiler.folder import clash_problems
from llamad.daemon.runner import Runner, RunnerError
from llamad.daemon.state import Model, State
from llamad.daemon.tally import Tally
from llamad.generated import Rejection, Store
from llamad.launch.launch import Launch
from llamad.problems import Invalid, Problem, summary
from llamad.tasks import in_thread

log = logging.getLogger(__name__)


class Generator:
    def __init__(self, state: State, runner: Runner) -> None:
        self._state, self._runner = state, runner
        self._store = Store(state.layout)
        self._turn = asyncio.Lock()
        self._offered: set[Model] = set()
        self._unwritten: set[Model] = set()
        self._clashing: set[Model] = set()
        self._on_disk: set[str] = set()

    def adopt(self) -> None:
        """Take over what an earlier daemon generated and started."""
        self._on_disk = set(self._store.names())
        for name in self._on_disk:
            model = self._state.model(name)
            model.launch, model.rejection = self._store.load(name), self._store.rejection(name)
            model.run = self._state.load_run(name)

    def has_files(self, name: str) -> bool:
        return name in self._on_disk

    def could_not_write(self, model: Model) -> bool:
        return model in self._unwritten

    @property
    def has_work(self) -> bool:
        return bool(self._offered)

    def offer(self, model: Model) -> None:
        """A model has been compiled; the next batch takes it."""
        self._offered.add(model)

    async def apply(self) -> None:
        async with self._turn:
            await self._install(self._take_batch() if self._offered else {})

    def _take_batch(self) -> dict[Model, Launch]:
        """With those that lost a port or a name earlier, since this batch may free it."""
        offered, self._offered = self._offered, set()
        batch = [model for model in offered | self._clashing if model.config and model.compiled]
        clashes = self._clashes(batch)
        self._clashing = {model for model in batch if model.name in clashes}
        return {model: launch for model in batch if (launch := self._choose(model, clashes.get(model.name, [])))}

    def _usable(self, model: Model, launch: Launch | None) -> Launch | None:
        return None if launch and model.rejection and launch.version in model.rejection.versions else launch

    def _clashes(self, batch: list[Model]) -> dict[str, list[Problem]]:
        launches = {
            model: launch
            for model in batch
            if model.compiled and (launch := self._usable(model, model.compiled.launch))
        }
        if all(model.launch and model.launch.claim == launch.claim for model, launch in launches.items()):
            return {}
        held = [model.launch for model in self._state.models.values() if model.launch and model.config]
        return clash_problems([model.config for model in launches if model.config], held)

    def _choose(self, model: Model, clashes: list[Problem]) -> Launch | None:
        """The file's own launch, else the last good settings as today's build takes them."""
        assert model.compiled
        self._report(model, clashes + model.compiled.problems)
        model.deferred = None
        if clashes or not (launch := self._usable(model, model.compiled.launch)):
            kept = self._usable(model, model.kept)
            earlier = kept if kept and model.launch and kept.texts == model.launch.texts else model.launch
            return earlier.with_keys(model.compiled.client_keys) if earlier else None
        usable = model.launch and not model.launch.download and (model.current or model.launch.digest != launch.digest)
        if launch.download and usable:  # that serves until the new model is here
            return model.launch.with_keys(model.compiled.client_keys) if model.launch else None
        self.set_rejection(model, None)
        if (run := model.current) and run.loaded_at and launch.disturbs(run.launch):
            model.deferred = launch
            return None
        return launch

    def _report(self, model: Model, problems: list[Problem]) -> None:
        if summary(problems) not in (None, summary(model.problems)):
            log.error("%s: %s", model.name, summary(problems))
        model.problems = problems

    async def _install(self, launches: dict[Model, Launch]) -> None:
        faults = await in_thread(self._write_all, launches) if launches else {}
        self._on_disk.update(model.name for model in launches)
        self._unwritten = (self._unwritten - launches.keys()) | faults.keys()
        await self._reload()
        # Only now would a start get them.
        for model, launch in launches.items():
            if model in faults:
                self._report(model, [faults[model], *model.problems])
            else:
                model.launch = launch

    def _write_all(self, launches: dict[Model, Launch]) -> dict[Model, Problem]:
        faults = {}
        for model, launch in launches.items():
            file = self._state.layout.config / f"{model.name}.toml"
            try:
                self._store.install(launch)
            except Invalid as fault:
                faults[model] = Problem(file, fault.message, fault.fix)
            except OSError as error:
                fix = f"check the disk of {self._state.layout.state}"
                faults[model] = Problem(file, f"cannot write its files: {error.strerror}", fix)
        return faults

    async def _reload(self) -> None:
        while self._store.reload_due.exists():
            try:
                await self._runner.reload()
                self._store.reload_due.unlink()
            except RunnerError as error:
                log.error("cannot reload systemd, and will try again: %s", error)
                await asyncio.sleep(2)

    def set_rejection(self, model: Model, rejection: Rejection | None) -> None:
        if rejection != model.rejection:
            model.rejection = rejection
            try:
                self._store.set_rejection(model.name, rejection)
            except OSError as error:
                log.warning("%s: cannot record its rollback: %s", model.name, error)

    async def roll_back(self, model: Model, failed: Launch, previous: Launch, cause: str) -> None:
        async with self._turn:
            if model.launch and model.launch.version == failed.version:  # not edited again meanwhile
                earlier = model.rejection.versions if model.rejection else []
                self.set_rejection(model, Rejection([*earlier, failed.version], cause))
                await self._install({model: previous.with_keys(model.compiled.client_keys if model.compiled else None)})

    async def set_refusal(self, model: Model) -> None:
        """A model with no drop-in is refused by the template itself."""
        async with self._turn:
            if self._store.set_refusal(model.name, bool(model.refusal and model.launch)):
                await self._reload()

    async def remove(self, model: Model) -> None:
        log.info("%s: %s; removing it", model.name, "its trials are over" if model.is_trial else "its file is gone")
        try:
            await self._runner.command("stop", model.name)
            await self._runner.forget_failure(model.name)
        except RunnerError as error:
            log.error("%s: cannot stop it: %s", model.name, error)
            return
        async with self._turn:
            self._store.remove(model.name)
            self._on_disk.discard(model.name)
            model.launch = model.deferred = model.kept = model.compiled = None
            model.rejection = model.failure = model.run = None
            model.problems, model.tally, model.placement = [], Tally(), None
            self._state.save_run(model)
            self.offer(model)  # another model may have been waiting for its port

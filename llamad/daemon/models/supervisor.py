"""The owner of one model: the only writer of its state, and the only one to start, stop or kill its unit.

It decides nothing. policy/lifecycle.py says what an event does to the model, and policy/actions.py what work the result
calls for. Posting an event never waits: each piece of work is a task, which reports back with another event.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from llamad.daemon.capacity.leases import LeaseTable
from llamad.daemon.conversations.keeper import Keeper
from llamad.daemon.models.admission import Admission
from llamad.daemon.models.holds import Holds
from llamad.daemon.models.installer import Installer
from llamad.daemon.models.processes import Processes
from llamad.daemon.models.registry import Models
from llamad.policy import actions, events
from llamad.policy.actions import Action, actions_for
from llamad.policy.lifecycle import RETRY_SECONDS, Now, step
from llamad.policy.states import Command, Model, Stopped
from llamad.policy.unit import Phase
from llamad.problems import Invalid
from llamad.runners.base import Runner, RunnerError
from llamad.tasks import now, spawn

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Services:
    """What supervisors work with."""

    models: Models
    runner: Runner
    installer: Installer
    admission: Admission
    processes: Processes
    leases: LeaseTable
    keeper: Keeper
    holds: Holds


class Supervisor:
    def __init__(self, name: str, services: Services) -> None:
        self._services = services
        self._model = replace(services.installer.recall(name), hold=services.holds.on(name))
        self._running: dict[type, tuple[Action, asyncio.Task[None]]] = {}
        self._failed_at: dict[type, float] = {}
        self._waiters: dict[asyncio.Future[Model], Callable[[Model], object]] = {}

    @property
    def model(self) -> Model:
        return self._model

    def post(self, event: events.Event) -> None:
        services, name, earlier = self._services, self._model.name, self._model
        try:
            for after in step(self._model, event, Now(now(), time.time())):
                before, self._model = self._model, after
                self._tell_observers(before, after)
        except Exception:  # the next event gets a fresh try
            log.exception("%s: internal error at %s", name, type(event).__name__)
        services.installer.record(self._model)
        self._run_actions()
        for waiter, holds in self._waiters.items():
            if not waiter.done() and holds(self._model):
                waiter.set_result(self._model)
        if self._model is not earlier:
            services.models.changed.notify()
        self._end_if_nothing_is_left()

    async def until(self, holds: Callable[[Model], object]) -> Model:
        waiter = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = holds
        try:
            return await waiter  # type: ignore[no-any-return]
        finally:
            del self._waiters[waiter]
            self._end_if_nothing_is_left()

    def _tell_observers(self, before: Model, after: Model) -> None:
        for observer in self._services.models.observers:
            try:
                observer(before, after)
            except Exception:
                log.exception("%s: internal error", after.name)

    def _end_if_nothing_is_left(self) -> None:
        model = self._model
        is_needed = model.is_listed or model.resumes or self._running or self._waiters
        if isinstance(model.state, Stopped) and model.is_at_rest and not is_needed:
            self._services.models.drop(model.name)
            self._services.runner.forget(model.name)

    def _run_actions(self) -> None:
        wanted = {_kind(action): action for action in actions_for(self._model)}
        for kind, (action, task) in list(self._running.items()):
            if wanted.get(kind) != action and kind is not actions.Install:  # files that are written must be heard of
                task.cancel()
                del self._running[kind]
        for kind, action in wanted.items():
            if kind not in self._running:
                self._running[kind] = (action, spawn(self._run(action)))

    async def _run(self, action: Action) -> None:
        kind, name = _kind(action), self._model.name
        if kind in self._failed_at:
            await asyncio.sleep(self._failed_at[kind] + RETRY_SECONDS - now())
        result: events.Event
        try:
            result = await self._carry_out(action, self._model)
            self._failed_at.pop(kind, None)
        except Exception as error:
            is_expected = isinstance(error, RunnerError | Invalid)
            result = events.ActionFailed(action, str(error) if is_expected else f"internal error: {error!r}")
            if not (is_expected or kind in self._failed_at):
                log.exception("%s: internal error in %s", name, kind.__name__)
            if not isinstance(action, Command) or not is_expected:  # lifecycle.py paces the runner's own refusals
                self._failed_at[kind] = now()
        if self._running.get(kind, (None, None))[1] is asyncio.current_task():
            del self._running[kind]
            self.post(result)

    async def _carry_out(self, action: Action, model: Model) -> events.Event:
        services, name = self._services, model.name
        match action:
            case Command():
                await services.runner.carry_out(action, name, model.unit.pid)
                return events.CommandEnded()
            case actions.Install():
                await services.installer.install(action.launch)
                return events.Installed(action.launch)
            case actions.Uninstall():
                await services.installer.uninstall(name)
                return events.Uninstalled()
            case actions.Admit():
                verdict = await services.admission.admit(name)
                if isinstance(verdict, events.Admitted):
                    await services.keeper.before_start(verdict.launch)
                return verdict
            case actions.Answer():
                # A model with no drop-in is refused by the unit's template itself.
                await services.installer.set_refusal(name, action.refuse and bool(model.versions.installed))
                return events.Answered()
            case actions.FinishLoad():
                loaded = await services.processes.measure(model)
                if model.unit.phase is Phase.STARTING:  # otherwise it may have had requests while there was no daemon
                    await services.keeper.restore(model)
                return loaded
            case actions.Watch():
                return events.Broken(await services.processes.until_broken(model))
            case actions.Drain():
                return await self._drain(action, model)
            case actions.Explain():
                return events.Explained(await services.processes.explain(model))
            case actions.Sleep():
                await asyncio.sleep(action.until - now())
            case actions.Kill():
                await services.runner.kill(name)
                await asyncio.sleep(RETRY_SECONDS)  # normally the unit's change cancels this
            case actions.ForgetFailure():
                await services.runner.forget_failure(name)
                await asyncio.sleep(RETRY_SECONDS)
        return events.TimePassed()

    async def _drain(self, drain: actions.Drain, model: Model) -> events.Event:
        services = self._services
        try:
            async with asyncio.timeout_at(drain.deadline):
                await services.leases.until_released(model.name)
                while wait := await services.processes.seconds_until_next_look(model):
                    if drain.gives_up:
                        return events.StillBusy()
                    await asyncio.sleep(wait)
        except TimeoutError:
            return events.Drained(is_idle=False)
        if drain.saves:
            await services.keeper.save_before_stop(model)
        return events.Drained(is_idle=True)


def _kind(action: Action) -> type:
    """Only one action of a kind runs at a time. A model's files are written and deleted in turn, never at once."""
    return actions.Install if isinstance(action, actions.Uninstall) else type(action)

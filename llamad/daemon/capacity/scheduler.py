"""Runs policy/schedule.py whenever something has changed, and posts what it says to the supervisors and the leases."""

import asyncio
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from llamad.control.leases import DRAIN, MOVED
from llamad.daemon.capacity.direct_use import DirectUse
from llamad.daemon.capacity.leases import RETRY_GAP_SECONDS, LeaseTable, Wait
from llamad.daemon.capacity.ledger import Ledger
from llamad.daemon.models.admission import Admission
from llamad.daemon.models.registry import Models
from llamad.daemon.sources.host import HostSettings
from llamad.launch.launch import Serving
from llamad.memory.room import Room
from llamad.policy import events
from llamad.policy.blockers import request_blocker
from llamad.policy.faults import Fault, FaultKind
from llamad.policy.schedule import Holder, Plan, Rules, Stage, Want, schedule
from llamad.policy.states import UNSIZED, Admitting, Model, Progress, Running, Starter
from llamad.tasks import Signal, first_of, now, spawn

log = logging.getLogger(__name__)

# While a request waits, its model's files, cards and port are looked at this often.
_LOOK_SECONDS = 1


@dataclass
class _Look:
    """What the latest look at a wanted model found."""

    task: asyncio.Task[None] | None = None
    has_result: bool = False
    fault: Fault | None = None


class Scheduler:
    def __init__(
        self,
        models: Models,
        host: HostSettings,
        ledger: Ledger,
        leases: LeaseTable,
        admission: Admission,
        direct: DirectUse,
        read_ahead: Callable[[str], None],
    ) -> None:
        self._models, self._host, self._ledger, self._leases = models, host, ledger, leases
        self._admission, self._direct, self._read_ahead = admission, direct, read_ahead
        self._looks: dict[str, _Look] = {}
        self._looked = Signal()
        self._rules = Rules()
        self._modes: dict[str, str] = {}
        self.reasons: dict[str, str] = {}  # what each model that cannot start yet is waiting for

    async def run_once(self) -> None:
        """Make and carry out one plan, and wait until the next is due."""
        signals = (self._models.changed, self._leases.changed, self._host.changed, self._direct.changed, self._looked)
        changes = [signal.next() for signal in signals]
        wake_at = await self._plan()
        await first_of(*changes, timeout=None if wake_at == math.inf else max(wake_at - now(), 0))

    async def _plan(self) -> float:
        self._look_at_wanted_models()
        names = [want.name for want in self._wants(set())]
        try:
            room = await self._ledger.room(names)
        except Exception as error:  # or their requests would wait for as long as it lasts
            log.exception("internal error")
            for name in names:
                self._refuse(name, Fault(FaultKind.INTERNAL, f"internal error: {error!r}"))
            room, names = Room({}, [], {}, []), []
        # From here on nothing waits, so the plan is carried out on the models that it was made for.
        self._update_rules()
        self._refuse_what_cannot_succeed()
        enabled = {model.name for model in self._ledger.enabled()}
        waits = self._waits()
        holders = [self._holder(model, waits, model.name in enabled) for model in self._models if model.place]
        plan = schedule(
            holders, [want for want in self._wants(enabled) if want.name in names], self._rules, room, now()
        )
        self._carry_out(plan, room, enabled)
        due = [plan.wake_at, self._leases.complete_at, *(self._direct.busy_until(holder.name) for holder in holders)]
        due += [wait.left_at + RETRY_GAP_SECONDS for wait in waits.values()]
        return min(time for time in [*due, math.inf] if time > now() or time == plan.wake_at)

    def _update_rules(self) -> None:
        limit, rules = self._host.config["max-loaded"], self._rules
        self._rules = Rules(
            limit, self._host.config["max-wait"], rules.changed_at if limit == rules.max_loaded else now()
        )

    def _waits(self) -> dict[str, Wait]:
        """A client that gave up on an overdue wait has most likely timed out, so its wait goes on until it retries."""

        def goes_on(wait: Wait) -> bool:
            return now() < wait.left_at + RETRY_GAP_SECONDS and now() >= wait.since + self._rules.max_wait

        return {name: wait for name, wait in self._leases.waits().items() if wait.requests or goes_on(wait)}

    def _look_at_wanted_models(self) -> None:
        wanted = {name for name in self._waits() if self._models[name].is_at_rest}
        for name in self._looks.keys() - wanted:
            if task := self._looks.pop(name).task:
                task.cancel()
        for name in wanted - self._looks.keys():
            look = self._looks[name] = _Look()
            look.task = spawn(self._keep_looking(name, look))

    async def _keep_looking(self, name: str, look: _Look) -> None:
        while True:
            installed = self._models[name].versions.installed
            try:
                look.fault = await self._admission.look(name, in_full=bool(installed and installed.serving.on_demand))
            except Exception as error:
                log.exception("%s: internal error", name)
                look.fault = Fault(FaultKind.INTERNAL, f"internal error: {error!r}")
            look.has_result = True
            self._looked.notify()
            await asyncio.sleep(_LOOK_SECONDS)

    def _blocker(self, model: Model, wait: Wait) -> Fault | None:
        """Return what keeps the requests for a model from being served, as far as that is known by now."""
        look = self._looks.get(model.name)
        if model.hold:
            return model.hold
        if isinstance(model.state, Admitting):
            return model.state.blocker  # of these, a missing worker does not pass by itself, and could take days
        if not (model.is_at_rest and look and look.has_result):
            return None
        if fault := request_blocker(model, wait.oldest, now()) or look.fault:
            return fault
        fault = self._admission.blocker(model)
        return replace(fault, may_pass=True) if fault else None  # it has changed since, so the next look decides

    def _refuse_what_cannot_succeed(self) -> None:
        for name, wait in self._waits().items():
            model = self._models[name]
            if not model.is_listed or model.versions.is_deleted:
                self._leases.refuse(name, 404, "model_not_found", f"the model {name} has been removed")
            elif model.next_launch and model.next_launch.remote:
                self._leases.refuse(name, 503, MOVED, f"{name} is served by another machine now; try again")
            elif (fault := self._blocker(model, wait)) and not fault.may_pass:
                is_everyones = fault.kind in (FaultKind.PAUSED, FaultKind.EXITING)
                code, start = ("paused", "") if is_everyones else ("model_failed", f"{name} cannot start: ")
                self._leases.refuse(name, 503, code, start + fault.message)

    def _refuse(self, name: str, fault: Fault) -> None:
        if isinstance(self._models[name].state, Admitting):
            self._models.post(name, events.Refused(fault))
        else:
            code = "no_room" if fault.kind is FaultKind.NO_ROOM else "model_failed"
            self._leases.refuse(name, 503, code, f"{name} cannot start: {fault.message}")

    def _wants(self, enabled: set[str]) -> list[Want]:
        """Return the models that need a place and could then start."""
        wants, waits = [], self._waits()
        for model in self._models:
            state, wait, look = model.state, waits.get(model.name), self._looks.get(model.name)
            counts = not _serving(model).embeds
            if isinstance(state, Admitting) and state.progress is Progress.WANTS_ROOM:
                pinned = model.name in enabled or not model.on_demand
                wants.append(Want(model.name, state.since, is_request=False, pinned=pinned, counts=counts))
            elif wait and model.is_at_rest and look and look.has_result and not self._blocker(model, wait):
                pinned = model.name in enabled
                wants.append(Want(model.name, wait.since, is_present=bool(wait.requests), pinned=pinned, counts=counts))
        return wants

    def _holder(self, model: Model, waits: dict[str, Wait], is_enabled: bool) -> Holder:
        name, serving, leases = model.name, _serving(model), self._leases
        stage = Stage.SERVING if isinstance(model.state, Running) else Stage.LOADING
        loaded_at = (model.run and model.run.loaded_at) or 0
        is_owed = name in waits and not leases.has_had_its_turn(model)
        return Holder(
            name,
            Stage.LEAVING if model.is_leaving else stage,
            pinned=is_enabled or not model.on_demand,
            counts=not serving.embeds,
            busy_since=now() if is_owed and not leases.active(name) else leases.busy_since(name),
            has_waiting=name in waits,
            is_leased=leases.is_leased(name),
            is_draining=self._modes.get(name) == DRAIN,
            is_busy_directly=now() < self._direct.busy_until(name) and stage is Stage.SERVING,
            loaded_at=loaded_at,
            last_used=max(leases.last_used(name), self._direct.last_used(name), loaded_at),
            min_stay=serving.min_stay,
            idle_stop=serving.idle_stop,
            drain_seconds=model.launch.drain_seconds if model.launch else 0,
            stop_problem=model.setback.message if model.setback else None,
        )

    def _carry_out(self, plan: Plan, room: Room, enabled: set[str]) -> None:
        for name, reason in plan.refuse.items():
            self._refuse(name, Fault(FaultKind.NO_ROOM, reason))
        for name, (why, successor) in plan.stop.items():
            self._models.post(name, events.StopWanted(why, successor))
        if plan.start:
            self._start(plan.start, room, on_demand=plan.start not in enabled)
        elif plan.waits:
            self._read_ahead(next(iter(plan.waits)))
        blockers = {name: look.fault for name, look in self._looks.items()}
        blockers |= {model.name: model.state.blocker for model in self._models if isinstance(model.state, Admitting)}
        self.reasons = plan.waits | {
            name: fault.message for name, fault in blockers.items() if fault and fault.may_pass
        }
        self._modes = plan.modes
        self._leases.set_modes(plan.modes, self.reasons)

    def _start(self, name: str, room: Room, *, on_demand: bool) -> None:
        place = UNSIZED if room.is_hopeless(name) else room.placement(name) or UNSIZED
        if isinstance(self._models[name].state, Admitting):
            self._models.post(name, events.AdmissionMoved(Progress.HAS_ROOM, place))
        else:
            self._models.post(name, events.StartWanted(Starter.REQUEST, on_demand, place))


def _serving(model: Model) -> Serving:
    return model.versions.installed.serving if model.versions.installed else Serving()

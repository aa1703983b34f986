"""Runs plan/schedule.py whenever something has changed, and carries out what it says."""

import asyncio
import contextlib
import logging
import math
import time

from llamad.control.leases import MOVED
from llamad.daemon.ledger import Ledger
from llamad.daemon.on_demand import OnDemand
from llamad.daemon.runner import Phase
from llamad.daemon.samplers import Samplers
from llamad.daemon.sessions import Sessions
from llamad.daemon.state import Model, State
from llamad.launch.launch import Serving
from llamad.llamacpp.process import POLL_SECONDS
from llamad.policy.schedule import Plan, Rules, Seat, Stage, schedule

log = logging.getLogger(__name__)

# A start that is held up for longer than this, as by a port in TIME_WAIT, no longer holds up the others.
_ADMITTING_SECONDS = 2
_RECONNECT_SECONDS = 1


class Scheduler:
    def __init__(self, state: State, ledger: Ledger, sessions: Sessions, samplers: Samplers, demand: OnDemand) -> None:
        self._state, self._ledger, self._sessions = state, ledger, sessions
        self._samplers, self._demand = samplers, demand
        self._asking: dict[str, tuple[float, asyncio.Event]] = {}
        self._cleared_at: dict[str, float] = {}
        self._stops_from = math.inf
        self._work_seen: dict[str, object] = {}

    def expect_gateways(self) -> None:
        """They hold leases from the daemon before this one, which is known only once they have connected."""
        self._stops_from = time.monotonic() + _RECONNECT_SECONDS * any(m.alive for m in self._state.models.values())
        self._sessions.changed.set()

    async def make_room(self, model: Model) -> None:
        """For a start that systemd has begun: by an administrator, or after an edit or a crash."""
        others = any(other.alive and other.on_demand for other in self._state.models.values() if other is not model)
        if (others or self._cleared_at) and not self._demand.is_starting(model):
            self._asking[model.name] = (time.monotonic(), cleared := asyncio.Event())
            self._sessions.changed.set()
            try:
                await cleared.wait()
            finally:
                self._asking.pop(model.name, None)

    async def wait_until_released(self, name: str, seconds: float) -> bool:
        """Whether a model that is stopping may end: no gateway holds it any more, and its contexts are saved."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._sessions.is_leased(name):
                    await asyncio.sleep(0.005)
                if saving := self._demand.last_words(self._state.model(name)):
                    await asyncio.wait([saving])
                return True
        return False

    async def run(self) -> None:
        while True:
            self._sessions.changed.clear()
            changes = [self._sessions.changed, self._state.next_change()]
            try:
                wake_at = await self._step()
            except Exception:  # without this loop, every request would wait for ever
                log.exception("internal error in the scheduler")
                wake_at = time.monotonic() + 1
            waits = [asyncio.ensure_future(change.wait()) for change in changes]
            timeout = None if wake_at == math.inf else max(wake_at - time.monotonic(), 0)
            await asyncio.wait(waits, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            for wait in waits:
                wait.cancel()

    async def _step(self) -> float:
        state, sessions = self._state, self._sessions
        known = {model.name: model for model in state.listed()}
        for name in sessions.wanted() - known.keys():
            sessions.refuse(name, 404, "model_not_found", f"the model {name} has been removed")
        for name in sessions.wanted() & known.keys():
            if (launch := known[name].launch) and launch.remote:
                sessions.refuse(name, 503, MOVED, f"{name} is served by another machine now; try again")
            elif known[name].unit.queued and (problem := known[name].worker_problem):  # that start could wait for days
                sessions.refuse(name, 503, "model_failed", f"{name} cannot start: {problem}")
        if reason := state.why_nothing_starts():
            for name in sessions.wanted():
                sessions.refuse(name, 503, "paused", reason)
            for _, cleared in self._asking.values():
                cleared.set()
            sessions.set_modes({})
            return math.inf
        # What a start needs is read before the models are, since they may change meanwhile.
        wanted = [known[name] for name in sessions.wanted() & known.keys() if self._stage(known[name]) is Stage.STOPPED]
        wants = [*self._demand.checked(wanted), *map(state.model, self._asking)]
        room = await self._ledger.room(wants)
        now = time.monotonic()
        self._cleared_at = {
            name: then for name, then in self._cleared_at.items() if self._is_admitting(name, now - then)
        }
        models = [model for model in state.models.values() if model in wants or self._stage(model) is not Stage.STOPPED]
        enabled = (
            {model.name for model in self._ledger.enabled()} if wants or any(m.on_demand for m in models) else set()
        )
        watched = self._note_own_traffic(models, now)
        seats = [self._seat(model, model in wants, model.name in enabled) for model in models]
        plan = schedule(seats, Rules(state.host["max-loaded"], state.host["max-wait"]), room, now)
        if plan.stop and now < self._stops_from:
            plan.stop, plan.wake_at = {}, min(plan.wake_at, self._stops_from)
        self._carry_out(plan, enabled)
        return min(
            plan.wake_at, now + POLL_SECONDS if watched else math.inf, now + 0.5 if self._cleared_at else math.inf
        )

    def _is_admitting(self, name: str, seconds: float) -> bool:
        model = self._state.model(name)
        is_under_way = model.unit.queued or self._demand.is_starting(model)
        return is_under_way and seconds < _ADMITTING_SECONDS and not (model.alive or model.claimed_until)

    def _stage(self, model: Model) -> Stage:
        unit = model.unit
        if model.name in self._asking:
            return Stage.STOPPED
        if model.name in self._cleared_at:
            return Stage.ADMITTING
        if model.acting_on or self._demand.is_starting(model) or unit.phase is Phase.STARTING:
            return Stage.STARTING
        if unit.phase is Phase.STOPPING or self._demand.is_stopping(model):
            return Stage.STOPPING if unit.pid else Stage.CLOSING
        if unit.phase is Phase.RUNNING:
            return Stage.RUNNING if model.current else Stage.STARTING
        return Stage.STARTING if unit.queued else Stage.STOPPED

    def _seat(self, model: Model, is_want: bool, is_enabled: bool) -> Seat:
        serving, sessions = model.launch.serving if model.launch else Serving(), self._sessions
        stage, asking = self._stage(model), self._asking.get(model.name)
        sampler = self._samplers.of(model) if self._has_own_port(model) else None
        is_owed = stage is Stage.RUNNING and sessions.is_owed(model)
        return Seat(
            model.name,
            stage,
            pinned=is_enabled or not (model.on_demand or (stage is Stage.STOPPED and not asking)),
            counts=not serving.embeds,
            busy=bool(sessions.active(model.name) or is_owed or (sampler and (sampler.sample.running or sampler.slow))),
            leased=sessions.is_leased(model.name),
            waiting_since=sessions.waiting(model.name)[1] if is_want or stage is not Stage.STOPPED else None,
            asking_since=asking[0] if asking and is_want else None,
            last_used=max(model.last_used, (model.current and model.current.loaded_at) or 0),
            min_stay=serving.min_stay,
            idle_stop=serving.idle_stop,
            trouble=self._demand.trouble(model) if is_want else None,
        )

    def _has_own_port(self, model: Model) -> bool:
        return bool(model.on_demand and model.current and model.current.launch.endpoint.port)

    def _note_own_traffic(self, models: list[Model], now: float) -> bool:
        """No gateway sees the requests on a model's own port, so the server's counters must tell."""
        if not (watched := list(filter(self._has_own_port, models))):
            return False
        self._samplers.all()
        for model in watched:
            if sampler := self._samplers.of(model):
                work = [model.tally.latest.get(name, 0) for name in ("prompt_tokens", "generated_tokens")]
                if sampler.sample.running or self._work_seen.get(model.name, work) != work:
                    model.last_used = now
                self._work_seen[model.name] = work
                sampler.begin_if_due()
        return True

    def _carry_out(self, plan: Plan, enabled: set[str]) -> None:
        model_of = self._state.model
        for name, reason in plan.refuse.items():
            code = "model_failed" if self._demand.trouble(model_of(name)) else "no_room"
            self._sessions.refuse(name, 503, code, f"{name} cannot start: {reason}")
        for name, for_whom in plan.stop.items():
            log.info("%s: stopping it %s", name, f"to make room for {for_whom}" if for_whom else "because it is idle")
            self._demand.stop(model_of(name), model_of(for_whom) if for_whom else None)
        if plan.start:
            self._cleared_at[plan.start] = time.monotonic()
            if plan.start in self._asking:
                self._asking.pop(plan.start)[1].set()
            else:
                self._demand.start(model_of(plan.start), pinned=plan.start in enabled)
        if plan.next_up:
            self._demand.read_ahead(model_of(plan.next_up))
        self._sessions.set_modes(plan.modes)

"""The lease table: which gateway may forward to which model, and which requests wait.

While a gateway holds a lease on a model, it forwards without asking, and the model is not stopped.
"""

import asyncio
import itertools
import math
from collections import deque
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from llamad.control.leases import DRAIN, Denial, Lease, Orders, Table, Usage
from llamad.control.types import RequestRecord
from llamad.daemon.capacity.routes import Routes
from llamad.daemon.models.registry import Models
from llamad.policy.states import Model
from llamad.policy.wording import state_word
from llamad.tasks import Signal, first_of, now

_RECENT_REQUESTS = 50
# Gateways hold leases from the daemon before this one, which is known only once they have connected.
_RECONNECT_SECONDS = 1
# The official clients wait up to 8 s between two tries.
RETRY_GAP_SECONDS = 10


class Wait(NamedTuple):
    """The requests that wait for one model."""

    requests: int
    since: float  # when the first of them came, or an earlier one whose client gave up
    oldest: float  # when the oldest that is still here came
    left_at: float  # when a client last gave up


@dataclass(eq=False)
class _Session:
    leases: dict[str, Lease] = field(default_factory=dict)
    refusals: dict[str, Denial] = field(default_factory=dict)
    usage: dict[str, Usage] = field(default_factory=dict)
    has_orders: asyncio.Event = field(default_factory=asyncio.Event)

    def waiting(self, name: str) -> Usage | None:
        """Return its report for the model, unless every request in that has been refused since."""
        usage, refusal = self.usage.get(name), self.refusals.get(name)
        is_refused = usage and refusal and usage["waiting"] and usage["ticket"] <= refusal["ticket"]
        return usage if usage and (usage["waiting"] or usage.get("wanted_since")) and not is_refused else None


class LeaseTable:
    def __init__(self, models: Models, routes: Routes) -> None:
        self._models, self._routes = models, routes
        self._sessions: dict[str, _Session] = {}
        self._ids = itertools.count(1)
        self._served: dict[str, str] = {}  # for each model, the last invocation that has had a lease
        self._last_used: dict[str, float] = {}
        self._reasons: Mapping[str, str] = {}
        self.complete_at = math.inf  # from then on, every lease that there is is in this table
        self.changed = Signal()
        self.recent: deque[RequestRecord] = deque(maxlen=_RECENT_REQUESTS)
        self.request_observers: list[Callable[[Model, RequestRecord], None]] = []

    def expect_gateways(self) -> None:
        self.complete_at = now() + (_RECONNECT_SECONDS if any(model.run for model in self._models) else 0)
        self.changed.notify()

    async def follow(self, session: str, held: list[str]) -> AsyncGenerator[Orders, None]:
        """Yield a gateway's orders whenever they change. Its leases end when this is closed."""
        own = self._sessions[session] = _Session()
        for model in (self._models[name] for name in held):
            if model.run:
                own.leases[model.name] = self._new_lease(model, DRAIN, admits=False)
        table: Table | None = None
        sent = None
        try:
            self.changed.notify()
            while True:
                await own.has_orders.wait()
                own.has_orders.clear()
                orders = self._orders(own)
                if orders != sent or self._routes.table() is not table:
                    earlier_table, table, sent = table, self._routes.table(), orders.copy()
                    orders["table"] = None if table is earlier_table else table
                    yield orders
        finally:
            del self._sessions[session]
            self.changed.notify()

    def _orders(self, session: _Session) -> Orders:
        words = {model.name: state_word(model) for model in self._models.listed()}
        return Orders(
            table=None,
            leases={name: lease.copy() for name, lease in session.leases.items()},
            refusals=dict(session.refusals),
            states={name: word for name, word in words.items() if word != "stopped"},
            reasons=dict(self._reasons),
        )

    def has_session(self, session: str) -> bool:
        return session in self._sessions

    def report(self, session: str, usage: dict[str, Usage], requests: list[RequestRecord]) -> None:
        own = self._sessions[session]
        own.usage = usage
        own.refusals = {name: refusal for name, refusal in own.refusals.items() if name in usage}
        self._last_used = {name: used for name, used in self._last_used.items() if self._models[name].run}
        for name, reported in usage.items():
            self._last_used[name] = max(self._last_used.get(name, 0), reported["last_used"])
            if name in own.leases and reported["returned"] >= own.leases[name]["id"]:
                del own.leases[name]
        self.changed.notify()
        for record in requests:
            if (model := self._models[record["model"]]).is_listed:
                self.recent.append(record)
                for observer in self.request_observers:
                    observer(model, record)

    def _usages(self, name: str) -> list[Usage]:
        return [session.usage[name] for session in self._sessions.values() if name in session.usage]

    def is_leased(self, name: str) -> bool:
        return now() < self.complete_at or any(name in session.leases for session in self._sessions.values())

    async def until_released(self, name: str) -> None:
        while self.is_leased(name):
            await first_of(self.changed.next(), timeout=0.1 if now() < self.complete_at else None)

    def active(self, name: str) -> int:
        """Return how many requests it was running at the last reports. Only a lease that is back proves none."""
        return sum(usage["active"] for usage in self._usages(name))

    def busy_since(self, name: str) -> float | None:
        return min((usage.get("busy_since") or 0 for usage in self._usages(name) if usage["active"]), default=None)

    def last_used(self, name: str) -> float:
        """What happened before this daemon began may be lost, so a model counts as used then."""
        return max(self._last_used.get(name, 0), self.complete_at)

    def waits(self) -> dict[str, Wait]:
        found: dict[str, Wait] = {}
        for session in self._sessions.values():
            for name in session.usage:
                if usage := session.waiting(name):
                    oldest = usage["waiting_since"] or math.inf
                    count, since, other_oldest, left_at = found.get(name, Wait(0, math.inf, math.inf, 0))
                    since = min(since, oldest, usage.get("wanted_since") or math.inf)
                    left_at = max(left_at, usage.get("left_at") or 0)
                    found[name] = Wait(count + usage["waiting"], since, min(oldest, other_oldest), left_at)
        return found

    def has_had_its_turn(self, model: Model) -> bool:
        """A model that was loaded for some requests serves those, even if it must make way at once."""
        return self._served.get(model.name) == model.invocation

    def refuse(self, name: str, status: int, code: str, message: str) -> None:
        for session in self._sessions.values():
            if (usage := session.waiting(name)) and usage["waiting"]:
                session.refusals[name] = Denial(ticket=usage["ticket"], status=status, code=code, message=message)

    def set_modes(self, modes: Mapping[str, str], reasons: Mapping[str, str]) -> None:
        """Send each gateway its orders. A lease on a model that has no mode is drained."""
        self._reasons = reasons
        self._served = {name: invocation for name, invocation in self._served.items() if self._models[name].run}
        fresh = {name for name in modes if not self.has_had_its_turn(self._models[name])}
        for session in self._sessions.values():
            for name, lease in session.leases.items():
                run = self._models[name].run
                is_current = run and tuple(lease["endpoint"]) == run.launch.endpoint
                lease["mode"] = modes.get(name, DRAIN) if is_current else DRAIN
                lease["keeps_for"] = _keeps_for(self._models[name])
                if name in fresh and lease["mode"] != DRAIN:  # a lease can outlast a restart
                    self._served[name] = self._models[name].invocation
            for name, mode in modes.items():
                usage = session.waiting(name)
                if name not in session.leases and usage and usage["waiting"] and (mode != DRAIN or name in fresh):
                    session.leases[name] = self._new_lease(self._models[name], mode, admits=True)
            session.has_orders.set()

    def _new_lease(self, model: Model, mode: str, *, admits: bool) -> Lease:
        assert model.run
        self._served[model.name] = model.invocation
        endpoint = list(model.run.launch.endpoint)
        return Lease(id=next(self._ids), mode=mode, admits=admits, endpoint=endpoint, keeps_for=_keeps_for(model))


def _keeps_for(model: Model) -> str | None:
    return model.run.invocation if model.run and model.run.launch.serving.context_key else None

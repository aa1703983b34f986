"""The gateways that are connected: the leases that each holds, and the requests that each reports."""

import asyncio
import itertools
import os
import stat
from collections import deque
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from typing import Any

from llamad.control.leases import DRAIN, LEASES, Denial, Lease, Orders, Route, Table, Usage, key_digest
from llamad.control.types import RequestRecord
from llamad.daemon.contexts import Contexts
from llamad.daemon.runner import Phase
from llamad.daemon.state import Model, Run, State
from llamad.daemon.varlink import Peer, Service, standard_error
from llamad.launch.launch import API_KEYS, Serving

_RECENT_REQUESTS = 50
_MAX_REPORT_BYTES = 4 << 20


@dataclass(eq=False)
class _Session:
    leases: dict[str, Lease] = field(default_factory=dict)
    refusals: dict[str, Denial] = field(default_factory=dict)
    usage: dict[str, Usage] = field(default_factory=dict)
    wake: asyncio.Event = field(default_factory=asyncio.Event)

    def waiting(self, name: str) -> Usage | None:
        usage, refusal = self.usage.get(name), self.refusals.get(name)
        return usage if usage and usage["waiting"] and not (refusal and usage["ticket"] <= refusal["ticket"]) else None


class Sessions:
    def __init__(self, state: State, contexts: Contexts) -> None:
        self._state, self._contexts = state, contexts
        self._sessions: dict[str, _Session] = {}
        self._ids = itertools.count(1)
        self._served: dict[str, Run] = {}  # the run of each model that has had a lease
        self._opened: dict[str, Run] = {}
        self._made: tuple[object, Table] | None = None
        self.changed = asyncio.Event()
        self.recent: deque[RequestRecord] = deque(maxlen=_RECENT_REQUESTS)

    def service(self) -> Service:
        """Only the gateway's user can reach its socket."""
        return Service(LEASES, [self.follow, self.report], _MAX_REPORT_BYTES)

    async def follow(self, peer: Peer, session: str, held: list[str]) -> AsyncGenerator[tuple[Orders, bool], None]:
        own = self._sessions[session] = _Session()
        for name in held:
            if (model := self._state.models.get(name)) and model.current:
                own.leases[name] = self._lease(model, DRAIN, admits=False)
        table: Table | None = None
        sent = None
        try:
            self.changed.set()
            while True:
                await own.wake.wait()  # the scheduler has been over it
                own.wake.clear()
                leases = {name: lease.copy() for name, lease in own.leases.items()}
                orders = Orders(table=None, leases=leases, refusals=dict(own.refusals), states=self._states())
                if orders != sent or self._table() is not table:
                    before, table, sent = table, self._table(), orders.copy()
                    orders["table"] = None if table is before else table
                    yield orders, True
        finally:
            del self._sessions[session]
            self.changed.set()

    async def report(
        self, peer: Peer, session: str, usage: dict[str, Usage], requests: list[RequestRecord]
    ) -> dict[str, Any]:
        if not (own := self._sessions.get(session)):
            raise standard_error("InvalidParameter", parameter="session")
        before, own.usage = own.usage, usage
        for name, reported in usage.items():
            if name in own.leases and reported["returned"] >= own.leases[name]["id"]:
                del own.leases[name]
            if model := self._state.models.get(name):
                model.last_used = max(model.last_used, reported["last_used"])
        for record in requests:
            if model := self._state.models.get(record["model"]):
                self.recent.append(record)
                self._contexts.note(model, record, is_idle=not self.active(model.name))
                model.tally.count("requests")
                model.tally.count("request_errors", record["status"] >= 500)
                model.tally.count("wait_seconds", record["wait_seconds"])
        # A later use only postpones things, and the scheduler looks again when one of them is due.
        if any({**before.get(name, {}), "last_used": now["last_used"]} != now for name, now in usage.items()):
            self.changed.set()
        return {}

    def is_leased(self, name: str) -> bool:
        return any(name in session.leases for session in self._sessions.values())

    def active(self, name: str) -> int:
        """It may be too low for an open lease. A lease comes back only when its requests have ended."""
        holding = [session.usage for session in self._sessions.values() if name in session.leases]
        return sum(usage[name]["active"] for usage in holding if name in usage)

    def waiting(self, name: str) -> tuple[int, float | None]:
        """How many requests, and since when."""
        found = [usage for session in self._sessions.values() if (usage := session.waiting(name))]
        return sum(usage["waiting"] for usage in found), min(
            (usage["waiting_since"] or 0 for usage in found), default=None
        )

    def wanted(self) -> set[str]:
        return {name for session in self._sessions.values() for name in session.usage if session.waiting(name)}

    def is_owed(self, model: Model) -> bool:
        """It was loaded for requests that have not had their turn."""
        return self._served.get(model.name) is not model.current and self.waiting(model.name)[0] > 0

    def refuse(self, name: str, status: int, code: str, message: str) -> None:
        for session in self._sessions.values():
            if usage := session.waiting(name):
                session.refusals[name] = Denial(ticket=usage["ticket"], status=status, code=code, message=message)

    def set_modes(self, modes: Mapping[str, str]) -> None:
        """And sends each gateway its orders. A lease on any other model is drained."""
        owed = {name for name in modes if self.is_owed(self._state.models[name])}
        for name in modes if self._state.layout.systemd and self._sessions else []:
            if (run := self._state.models[name].current) and self._opened.get(name) is not run:
                self._opened[name] = run
                if run.launch.endpoint.port is None:
                    _open_to_gateway(run.launch.endpoint.host)
        for session in self._sessions.values():
            for name, lease in session.leases.items():
                model = self._state.models[name]
                is_current = model.current and tuple(lease["endpoint"]) == model.current.launch.endpoint
                lease["mode"] = modes.get(name, DRAIN) if is_current else DRAIN
            for name, mode in modes.items():
                if name not in session.leases and session.waiting(name) and (mode != DRAIN or name in owed):
                    session.leases[name] = self._lease(self._state.models[name], mode, admits=True)
            session.wake.set()

    def _lease(self, model: Model, mode: str, *, admits: bool) -> Lease:
        assert model.current
        endpoint = model.current.launch.endpoint
        self._served[model.name] = model.current
        return Lease(id=next(self._ids), mode=mode, admits=admits, endpoint=list(endpoint))

    def _states(self) -> dict[str, str]:
        return {model.name: word for model in self._state.listed() if (word := model.state_word) != Phase.STOPPED.value}

    def _table(self) -> Table:
        """The same object for as long as what it is made from stays the same."""
        gateway, models = self._state.gateway, self._state.listed()
        basis = [gateway, *((model.name, model.launch, model.run and model.run.launch) for model in models)]
        if not self._made or self._made[0] != basis:
            routes = {route["name"]: route for model in models for route in _routes(model)}
            table = Table(
                routes=list(routes.values()),
                keys=gateway.keys,
                allow_anonymous=gateway.allow_anonymous,
                allow_origins=gateway.allow_origins,
                allow_changes=gateway.allow_changes,
            )
            self._made = (basis, table)
        return self._made[1]


def _routes(model: Model) -> list[Route]:
    """One with a bad file has a route too, so that a request learns the cause."""
    launch = model.launch
    if model.is_trial or (launch and launch.endpoint.is_worker):
        return []
    serving = launch.serving if launch else Serving(listed=False)
    sized = model.run.launch if model.run else launch
    keys = launch.process.credentials.get(API_KEYS, "").splitlines() if launch else []
    base = Route(
        name=model.name,
        model=model.name,
        listed=serving.listed,
        defaults={},
        drop=serving.drop,
        keys=[key_digest(key.encode()) for key in keys],
        context=sized.placement.context if sized and sized.placement else None,
        remote=launch.remote if launch else None,
    )
    names = dict.fromkeys([model.name, *(launch.names if launch else [])])
    return [Route(**base | {"name": name} | serving.variants.get(name, {})) for name in names]  # type: ignore[typeddict-item]


def _open_to_gateway(path: str) -> None:
    """Only root and the gateway can enter the folder above. The model owns this one, so no link is followed."""
    for place, is_right, mode in ((os.path.dirname(path), stat.S_ISDIR, 0o711), (path, stat.S_ISSOCK, 0o666)):
        try:
            handle = os.open(place, os.O_PATH | os.O_NOFOLLOW)
        except OSError:  # it has just ended
            return
        try:
            if is_right(os.fstat(handle).st_mode):
                os.chmod(f"/proc/self/fd/{handle}", mode)
        finally:
            os.close(handle)

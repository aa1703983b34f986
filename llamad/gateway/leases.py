"""The leases that this gateway holds, and the requests that use them or wait for one."""

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Set
from dataclasses import dataclass, field

from llamad.control.leases import DRAIN, OPEN, Denial, Lease, Orders, Route, Table, Usage, UsageReport
from llamad.control.types import RequestRecord
from llamad.gateway.refusal import Refusal

MAX_WAITING = 256
_CHECK_SECONDS = 0.25
_NO_DAEMON_SECONDS = 30
_MAX_RECORDS = 1000
_RECORDS_PER_REPORT = 100
# A request that comes this soon after a client gave up is taken for its retry, and goes on with its wait.
_RETRY_SECONDS = 60


@dataclass(eq=False)
class Turn:
    """One request's claim on a model, from its wait to its end."""

    model: str
    ticket: int
    since: float
    woken: threading.Event = field(default_factory=threading.Event)
    lease: Lease | None = None
    denial: Denial | None = None  # not a Refusal, whose traceback would keep the request's body in a cycle


@dataclass
class _Account:
    lease: Lease | None = None
    returned: int = 0  # the id of the last lease that was given back
    active: dict[int, float] = field(default_factory=dict)  # when each began, by ticket
    waiters: dict[int, Turn] = field(default_factory=dict)  # by ticket, the oldest first
    last_used: float = 0
    wanted_since: float | None = None
    left_at: float | None = None
    savers: set[threading.Event] = field(default_factory=set)  # each is set once the lease waits for it alone


class HeldLeases:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self._accounts: dict[str, _Account] = defaultdict(_Account)
        self._tickets = itertools.count(1)
        self._records: list[RequestRecord] = []
        self._lost_at: float | None = clock()
        self._table: tuple[Table, dict[str, Route], list[str]] | None = None
        self._has_table = threading.Event()
        self._states: dict[str, str] = {}
        self._reasons: dict[str, str] = {}
        self.changed = threading.Event()  # there is something to report
        self.urgent = threading.Event()  # and the daemon should hear of it at once

    def table(self) -> tuple[Table, dict[str, Route], list[str]]:
        """Return the table, its routes by name, and the keys of all models."""
        if not (self._table or self._has_table.wait(_NO_DAEMON_SECONDS / 3)):
            raise Refusal(503, "llamad is not running; see `systemctl status llamad`")
        assert self._table
        return self._table

    def state(self, model: str) -> str | None:
        """Return the model's state, or None while it is stopped."""
        word, account = self._states.get(model), self._accounts.get(model)
        return "busy" if word == "idle" and account and account.active else word

    def why_waiting(self, model: str) -> str:
        if model in self._reasons:
            return self._reasons[model]
        return {"idle": "about to make room", None: "waiting for room"}.get(word := self._states.get(model), str(word))

    def ask(self, model: str) -> Turn:
        """Let a request in if there is a lease for it, and queue it otherwise. Every turn must be finished."""
        with self._lock:
            account, turn = self._accounts[model], Turn(model, next(self._tickets), self._clock())
            if account.lease and account.lease["mode"] != DRAIN:
                self._let_in(account, turn)
                self._note()
                return turn
            if sum(len(other.waiters) for other in self._accounts.values()) >= MAX_WAITING:
                raise Refusal(429, f"{MAX_WAITING} requests are waiting for models already")
            is_retry = account.waiters or (account.left_at and turn.since < account.left_at + _RETRY_SECONDS)
            account.wanted_since = account.wanted_since if is_retry else turn.since
            account.waiters[turn.ticket] = turn
            self._note(urgent=True)
            return turn

    def wait(self, turn: Turn, while_waiting: Callable[[], None]) -> Lease:
        """Return the lease once the request is let in. Raises Refusal."""
        while not turn.woken.wait(_CHECK_SECONDS):
            while_waiting()
            if self._lost_at and self._clock() - max(self._lost_at, turn.since) > _NO_DAEMON_SECONDS:
                raise Refusal(
                    503, f"llamad is not running, so {turn.model} cannot start; see `systemctl status llamad`"
                )
        if denial := turn.denial:
            raise Refusal(denial["status"], denial["message"], denial["code"])
        assert turn.lease
        return turn.lease

    def finish(self, turn: Turn) -> None:
        """End a turn, whether its request was served or refused or its client has left."""
        with self._lock:
            account = self._accounts[turn.model]
            if account.waiters.pop(turn.ticket, None):
                account.left_at = self._clock()
                self._note(urgent=True)
            elif account.active.pop(turn.ticket, None) is not None:
                account.last_used = self._clock()
                self._give_back_if_due(account)
                self._note()

    def put_off_return(self, model: str, wanted_back: threading.Event) -> None:
        """Keep the model's lease until `allow_return`, so that its conversations can be saved before it leaves."""
        with self._lock:
            self._accounts[model].savers.add(wanted_back)

    def allow_return(self, model: str, wanted_back: threading.Event) -> None:
        with self._lock:
            self._accounts[model].savers.discard(wanted_back)
            self._give_back_if_due(self._accounts[model])

    def seconds_without_daemon(self) -> float:
        lost_at = self._lost_at
        return 0 if lost_at is None else self._clock() - lost_at

    def record(self, record: RequestRecord) -> None:
        with self._lock:
            self._records.append(record)
            del self._records[:-_MAX_RECORDS]  # while there is no daemon to take them
            self._note()

    def _note(self, *, urgent: bool = False) -> None:
        if urgent:
            self.urgent.set()
        self.changed.set()

    def _let_in(self, account: _Account, turn: Turn) -> None:
        account.active[turn.ticket], turn.lease = self._clock(), account.lease
        account.wanted_since = account.left_at = None
        turn.woken.set()

    def _give_back_if_due(self, account: _Account) -> None:
        if not account.lease or account.lease["mode"] == OPEN or account.active:
            return
        for wanted_back in account.savers:
            wanted_back.set()
        if not account.savers:
            account.returned, account.lease = account.lease["id"], None
            self._note(urgent=True)

    def obey(self, orders: Orders) -> None:
        if table := orders["table"]:
            routes = {route["name"]: route for route in table["routes"]}
            self._table = (table, routes, sorted({key for route in table["routes"] for key in route["keys"]}))
            self._has_table.set()
        self._states, self._reasons = orders["states"], orders.get("reasons", {})
        with self._lock:
            self._lost_at = None
            for model in self._accounts.keys() | orders["leases"].keys():
                self._take_lease(self._accounts[model], orders["leases"].get(model))
            for model, denial in orders["refusals"].items():
                self._refuse(self._accounts[model], denial)
            if table:
                self._forget_all_but({route["model"] for route in table["routes"]} | orders["leases"].keys())

    def _take_lease(self, account: _Account, lease: Lease | None) -> None:
        lease = lease if lease and lease["id"] > account.returned else None
        is_new = lease and not (account.lease and account.lease["id"] == lease["id"])
        if lease and lease["mode"] != OPEN and lease != account.lease:
            self._note(urgent=True)  # it may have been taken for idle
        account.lease = lease
        # A model that was loaded for some requests serves those, even if it must make way at once.
        if lease and account.waiters and (lease["mode"] != DRAIN or (is_new and lease["admits"])):
            for turn in account.waiters.values():
                self._let_in(account, turn)
            account.waiters.clear()
            self._note(urgent=True)
        self._give_back_if_due(account)

    def _refuse(self, account: _Account, denial: Denial) -> None:
        for turn in [turn for turn in account.waiters.values() if turn.ticket <= denial["ticket"]]:
            del account.waiters[turn.ticket]
            account.wanted_since = next((later.since for later in account.waiters.values()), None)
            account.left_at, turn.denial = None, denial
            turn.woken.set()
            self._note(urgent=True)

    def _forget_all_but(self, models: Set[str]) -> None:
        for model in self._accounts.keys() - models:
            if not (self._accounts[model].active or self._accounts[model].waiters):
                del self._accounts[model]

    def lose_daemon(self) -> list[str]:
        """Note that the daemon has gone. Returns the models that are still served, for the next one to adopt."""
        with self._lock:
            self._lost_at = self._lost_at or self._clock()
            for account in self._accounts.values():
                account.returned = 0  # the next daemon's ids start afresh
            return [model for model, account in self._accounts.items() if account.lease or account.active]

    def report(self) -> UsageReport:
        with self._lock:
            self.changed.clear()
            self.urgent.clear()
            records, self._records = self._records[:_RECORDS_PER_REPORT], self._records[_RECORDS_PER_REPORT:]
            if self._records:
                self._note(urgent=True)
            usage = {
                model: Usage(
                    active=len(account.active),
                    waiting=len(account.waiters),
                    waiting_since=next((turn.since for turn in account.waiters.values()), None),
                    ticket=max(account.waiters, default=0),
                    last_used=account.last_used,
                    returned=account.returned,
                    busy_since=min(account.active.values(), default=None),
                    wanted_since=account.wanted_since,
                    left_at=account.left_at,
                )
                for model, account in self._accounts.items()
            }
            return UsageReport(usage=usage, requests=records)

"""The leases that this gateway holds, and the requests that use them or wait for one."""

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from llamad.control.leases import DRAIN, OPEN, Denial, Lease, Orders, Route, Table, Usage, UsageReport
from llamad.control.types import RequestRecord
from llamad.gateway.refusal import Refusal

MAX_WAITING = 256
_CHECK_SECONDS = 0.25
_NO_DAEMON_SECONDS = 30
_MAX_RECORDS = 1000


@dataclass
class _Waiter:
    since: float
    woken: threading.Event = field(default_factory=threading.Event)
    lease: Lease | None = None
    denial: Denial | None = None  # not a Refusal, whose traceback would keep the request's body in a cycle


@dataclass
class _Account:
    lease: Lease | None = None
    returned: int = 0  # the id of the last lease that was given back
    active: int = 0
    waiters: dict[int, _Waiter] = field(default_factory=dict)  # by ticket, the oldest first
    last_used: float = 0


class HeldLeases:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._accounts: dict[str, _Account] = defaultdict(_Account)
        self._tickets = itertools.count(1)
        self._records: list[RequestRecord] = []
        self._lost_at: float | None = time.monotonic()
        self._table: tuple[Table, dict[str, Route], list[str]] | None = None
        self._has_table = threading.Event()
        self._states: dict[str, str] = {}
        # There is something to report; and the daemon should hear of it at once.
        self.changed, self.urgent = threading.Event(), threading.Event()

    def table(self) -> tuple[Table, dict[str, Route], list[str]]:
        """With its routes by name, and the keys of all models."""
        if not (self._table or self._has_table.wait(_NO_DAEMON_SECONDS / 3)):
            raise Refusal(503, "llamad is not running; see `systemctl status llamad`")
        assert self._table
        return self._table

    def state(self, model: str) -> str | None:
        """None while it is stopped."""
        word, account = self._states.get(model), self._accounts.get(model)
        return "busy" if word == "idle" and account and account.active else word

    def acquire(self, model: str, while_waiting: Callable[[], None]) -> Lease:
        with self._lock:
            account = self._accounts[model]
            if account.lease and account.lease["mode"] != DRAIN:
                account.active += 1  # the daemon hears of it once it wants the lease back
                return account.lease
            if sum(len(other.waiters) for other in self._accounts.values()) >= MAX_WAITING:
                raise Refusal(429, f"{MAX_WAITING} requests are waiting for models already")
            ticket = next(self._tickets)
            waiter = account.waiters[ticket] = _Waiter(time.monotonic())
            self._note(urgent=True)
        try:
            while not waiter.woken.wait(_CHECK_SECONDS):
                while_waiting()
                if self._lost_at and time.monotonic() - max(self._lost_at, waiter.since) > _NO_DAEMON_SECONDS:
                    raise Refusal(503, f"llamad is not running, so {model} cannot start; see `systemctl status llamad`")
        except BaseException:
            with self._lock:
                if not account.waiters.pop(ticket, None) and waiter.lease:
                    account.active -= 1  # it was let in at that very moment
                self._settle(account)
                self._note(urgent=True)
            raise
        if denial := waiter.denial:
            raise Refusal(denial["status"], denial["message"], denial["code"])
        assert waiter.lease
        return waiter.lease

    def release(self, model: str) -> None:
        with self._lock:
            account = self._accounts[model]
            account.active -= 1
            account.last_used = time.monotonic()
            self._settle(account)
            self._note()

    def record(self, record: RequestRecord) -> None:
        with self._lock:
            self._records.append(record)
            del self._records[:-_MAX_RECORDS]  # while there is no daemon to take them
            self._note()

    def _note(self, *, urgent: bool = False) -> None:
        if urgent:
            self.urgent.set()
        if not self.changed.is_set():
            self.changed.set()

    def _settle(self, account: _Account) -> None:
        if account.lease and account.lease["mode"] != OPEN and not account.active:
            account.returned, account.lease = account.lease["id"], None
            self._note(urgent=True)

    def obey(self, orders: Orders) -> None:
        if table := orders["table"]:
            routes = {route["name"]: route for route in table["routes"]}
            self._table = (table, routes, sorted({key for route in table["routes"] for key in route["keys"]}))
            self._has_table.set()
        self._states = orders["states"]
        with self._lock:
            self._lost_at = None
            for model in self._accounts.keys() | orders["leases"].keys():
                account, lease = self._accounts[model], orders["leases"].get(model)
                lease = lease if lease and lease["id"] > account.returned else None
                is_new = lease and not (account.lease and account.lease["id"] == lease["id"])
                if lease and lease["mode"] != OPEN and lease != account.lease:
                    self._note(urgent=True)  # it may have been taken for idle
                account.lease = lease
                # A model that was loaded for some requests serves those, even if it must make way at once.
                if lease and (lease["mode"] != DRAIN or (is_new and lease["admits"])):
                    account.active += len(account.waiters)
                    self._wake(account, list(account.waiters), lease=lease)
                self._settle(account)
            for model, denial in orders["refusals"].items():
                account = self._accounts[model]
                self._wake(account, [ticket for ticket in account.waiters if ticket <= denial["ticket"]], denial=denial)

    def _wake(
        self, account: _Account, tickets: list[int], *, lease: Lease | None = None, denial: Denial | None = None
    ) -> None:
        for ticket in tickets:
            waiter = account.waiters.pop(ticket)
            waiter.lease, waiter.denial = lease, denial
            waiter.woken.set()
            self._note(urgent=True)

    def lose_daemon(self) -> list[str]:
        """Running models go on being served. Returns them, for the next daemon, whose ids start afresh."""
        with self._lock:
            self._lost_at = self._lost_at or time.monotonic()
            for account in self._accounts.values():
                account.returned = 0
            return [model for model, account in self._accounts.items() if account.lease or account.active]

    def report(self) -> UsageReport:
        with self._lock:
            self.changed.clear()
            self.urgent.clear()
            records, self._records = self._records[:100], self._records[100:]
            if self._records:
                self._note(urgent=True)
            usage = {
                model: Usage(
                    active=account.active,
                    waiting=len(account.waiters),
                    waiting_since=next((waiter.since for waiter in account.waiters.values()), None),
                    ticket=max(account.waiters, default=0),
                    last_used=account.last_used,
                    returned=account.returned,
                )
                for model, account in self._accounts.items()
            }
            return UsageReport(usage=usage, requests=records)

"""A whole machine on a fake clock: systemd, the daemon, a gateway and its clients."""

import asyncio
import contextlib
import logging
import os
import shutil
import tempfile
from collections import Counter, deque
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from llamad import tasks
from llamad.daemon.capacity import ledger
from llamad.daemon.models import admission, installer, preflight
from llamad.gateway.leases import HeldLeases
from llamad.hardware import host
from llamad.hardware.reading import Reading
from llamad.layout import Layout
from llamad.policy.faults import Fault, FaultKind
from llamad.tasks import Signal, first_of, now
from tests.support.simulated.clock import Loop, without_thread
from tests.support.simulated.daemon import CARDS, GIB, Daemon, Store, settings_of
from tests.support.simulated.systemd import Process, Systemd

# Everything that the daemon does can fail.
FALLIBLE = (
    "start", "stop", "restart", "kill", "forget", "reload", "install", "uninstall", "refusal", "compile", "pools",
    "admit", "measure", "restore", "watch", "drain", "save", "explain",
)  # fmt: skip


class Injected(Exception):
    pass


@dataclass(eq=False)
class Client:
    """One request, which its client may send several times."""

    model: str
    seconds: float
    patience: float | None = None  # after this it gives up, and tries again
    gap: float = 1
    began: float = 0
    let_in: float | None = None
    outcome: str | None = None  # "served", "cut", "harmed", or why it was refused

    @property
    def waited(self):
        return self.let_in - self.began


class Machine(logging.Handler):
    def __init__(self, files, **limits):
        super().__init__(logging.ERROR)
        self.files, self.limits = dict(files), {"max-loaded": None, "max-wait": 30, "ram": None}
        self.limits |= {key.replace("_", "-"): value for key, value in limits.items()}
        self.errors, self.taken_ports, self.clients, self.faults = Counter(), set(), [], []
        self.trace = deque(maxlen=30)  # the latest changes, to show when a test fails
        self.observers, self.daemon, self._own, self._is_quiet = [], None, set(), False
        self._root = Path(tempfile.mkdtemp(prefix="llamad-simulated-"))
        self.layout = Layout(*(self._root / part for part in ("etc", "state", "units", "run", "cache")), systemd=True)
        self.layout.runtime.mkdir()
        self.store, self._loop, self._patches = Store(self), Loop(), pytest.MonkeyPatch()
        self._patch()
        self.do(self._boot)

    def _patch(self):
        for module in (ledger, admission, installer):
            self._patches.setattr(module, "in_thread", without_thread)
        self._patches.setattr(ledger, "MACHINE", SimpleNamespace(read=self._read_cards, forget_readings=lambda: None))
        self._patches.setattr(host, "memory", lambda: host.Memory(64 * GIB, 0, 0))
        self._patches.setattr(host, "process_memory", lambda pid: None)
        self._patches.setattr(preflight, "port_fault", self._port_fault)
        self._patches.setattr(os, "fsync", lambda handle: None)
        self._patches.setattr(logging.getLogger("llamad"), "handlers", [self])
        self._patches.setattr(logging.getLogger("llamad"), "propagate", False)

    def emit(self, record):
        if record.exc_info and not isinstance(record.exc_info[1], Injected):
            self.faults.append(record.exc_info[1])

    def close(self):
        for task in (left := asyncio.all_tasks(self._loop)):
            task.cancel()
        self._loop.run_until_complete(asyncio.gather(*left, return_exceptions=True))
        self._loop.close()
        self._patches.undo()
        shutil.rmtree(self._root)

    # What a test does.

    def do(self, function, *arguments, **options):
        async def call():
            return function(*arguments, **options)

        return self._loop.run_until_complete(call())

    def run(self, seconds):
        self._loop.run_until_complete(asyncio.sleep(seconds))
        if self.faults:
            raise self.faults[0]

    @property
    def now(self):
        return self._loop.time()

    def model(self, name):
        return self.daemon.models[name]

    def running(self):
        return {name for name, service in self.systemd.services.items() if service.process}

    def ask(self, *arguments, **options):
        client = Client(*arguments, began=self.now, **options)
        self.clients.append(client)
        self.do(self.spawn, self._serve(client))
        return client

    def keep_asking(self, name, seconds, *, directly=False):
        """One user who sends the next request as soon as the last has ended, until `quiet`."""

        async def user():
            while not self._is_quiet:
                if directly:
                    await self._use(name, seconds)
                    await asyncio.sleep(0 if self.systemd.services[name].process else 1)
                else:
                    self.clients.append(client := Client(name, seconds, began=now()))
                    await self._serve(client)
                    await asyncio.sleep(0.01 if client.outcome == "served" else 2)

        self.do(self.spawn, user())

    def quiet(self):
        self._is_quiet = True

    def edit(self, name, settings=None, **changes):
        """With no settings and no changes, delete the file."""
        settings = settings or (changes and replace(self.files[name], **changes))
        self.files[name] = settings or None
        if self.daemon:
            self.do(self.daemon.sources.publish, name)

    def set_limit(self, limit):
        self.limits["max-loaded"] = limit
        if self.daemon:
            self.do(self.daemon.host.changed.notify)

    def systemctl(self, verb, name):
        self.do(self.systemd.services[name].queue, verb, overrules=True)

    def command(self, function, *arguments):
        """Run one of daemon/models/commands.py. The task's result is its own, or its error."""

        async def call():
            try:
                return await function(self.daemon.models, *arguments)
            except Exception as error:
                return error

        return self.do(tasks.spawn, call())

    def kill_daemon(self):
        self.systemd.on_change = self.daemon = None
        self.leases.lose_daemon()
        while left := asyncio.all_tasks(self._loop) & tasks._running:
            for task in left:
                task.cancel()
            self.run(0)

    def start_daemon(self):
        self.do(self._start_daemon)

    # The machine itself.

    def spawn(self, work):
        """Start a task that is not the daemon's."""

        def ended(task):
            self._own.discard(task)
            if not task.cancelled() and task.exception():
                self.faults.append(task.exception())

        task = asyncio.ensure_future(work)
        self._own.add(task)
        task.add_done_callback(ended)
        return task

    def check(self, what, kind=Injected):
        if self.errors[what]:
            self.errors[what] -= 1
            raise kind(f"{what} failed")

    async def attempt(self, what, kind=Injected):
        await asyncio.sleep(0.002)
        self.check(what, kind)

    def observe(self, before, after):
        if type(before.state) is not type(after.state) or before.command != after.command:
            unit, state = after.unit, after.state
            details = {
                key: value for key, value in vars(state).items() if key not in ("run", "place", "failure", "version")
            }
            verb = after.command and after.command.verb
            self.trace.append(
                f"{now():.3f} {after.name} {type(state).__name__} {details} {unit.phase.name} {unit.job} {verb}"
            )
        for observer in self.observers:
            observer(before, after)

    def _boot(self):
        self.systemd, self.leases = Systemd(self, list(self.files)), HeldLeases(self._loop.time)
        self._obeyed, self._has_news = Signal(), Signal()
        self._start_daemon()

    def _start_daemon(self):
        self.daemon = Daemon(self)
        tasks.spawn(self._link(self.daemon.leases))

    async def hook(self, method, name, *arguments, patience):
        deadline = now() + patience
        while True:
            if daemon := self.daemon:
                self.systemd.deliver()
                call = tasks.spawn(getattr(daemon.hooks, method)(name, *arguments))
                await asyncio.wait([call])
                if not call.cancelled():
                    return call.result()
                deadline = now() + patience
            if now() >= deadline:
                return None
            await asyncio.sleep(0.05)

    def start_process(self, name):
        launch = self.store.launches.get(name)
        return Process(launch) if launch and name not in self.store.refused else None

    def outcome_of_load(self, launch):
        return settings_of(launch).load_ends

    def used_on(self, card):
        """Return the GiB that each process really holds on a card."""
        processes = [service.process for service in self.systemd.services.values() if service.process]
        settings = {process.pid: settings_of(process.launch) for process in processes}
        return {pid: each.size for pid, each in settings.items() if CARDS[each.card] == card}

    def _read_cards(self, cards, pids, sensors):
        self.check("pools")
        used = {card.id: {pid: size * GIB for pid, size in self.used_on(card).items()} for card in cards}
        return {key: Reading(sum(sizes.values()), by_process=sizes) for key, sizes in used.items()}

    def _port_fault(self, launch):
        return Fault(FaultKind.PORT, "its port is taken") if launch.endpoint.port in self.taken_ports else None

    # The gateway, around its real leases.

    async def _link(self, table):
        await asyncio.sleep(0.05)
        async with contextlib.aclosing(table.follow("gateway", self.leases.lose_daemon())) as all_orders:
            reporter = None
            async for orders in all_orders:
                await asyncio.sleep(0.001)
                self.leases.obey(orders)
                self._obeyed.notify()
                self._has_news.notify()
                reporter = reporter or tasks.spawn(self._report(table))

    async def _report(self, table):
        while True:
            report = self.leases.report()
            await asyncio.sleep(0.001)
            table.report("gateway", **report)
            while not self.leases.changed.is_set():
                await self._has_news.next().wait()
            due = now() + 0.2
            while not self.leases.urgent.is_set() and now() < due:
                await first_of(self._has_news.next(), timeout=due - now())

    async def _serve(self, client):
        while not client.outcome:
            turn, gives_up = self.leases.ask(client.model), client.patience and now() + client.patience
            self._has_news.notify()
            while not (turn.woken.is_set() or (gives_up and now() >= gives_up)):
                await first_of(self._obeyed.next(), timeout=gives_up and gives_up - now())
            if turn.denial:
                client.let_in, client.outcome = now(), turn.denial["message"]
            elif turn.lease:
                client.let_in = now()
                client.outcome = await self._use(client.model, client.seconds)
            self.leases.finish(turn)
            self._has_news.notify()
            if not client.outcome:
                await asyncio.sleep(0.25 if turn.lease else client.gap)

    async def _use(self, name, seconds):
        """Return None if no server is there to take the request."""
        process = self.systemd.services[name].process
        if not process or process.status is not None or now() < process.loads_at:
            await asyncio.sleep(0.25)
            return None
        process.requests += 1
        await asyncio.sleep(seconds)
        process.requests -= 1
        return "served" if process.status is None else "harmed" if process.was_harmed else "cut"

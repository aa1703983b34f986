"""Puts the daemon together and runs it until it is told to stop."""

import asyncio
import ctypes
import fcntl
import logging
import os
import signal
import time

import sdnotify

from llamad.compiler import direct
from llamad.compiler.probes import Probes
from llamad.control import address
from llamad.control.client import INTERFACE
from llamad.control.text import printable
from llamad.daemon import migrations
from llamad.daemon.access import Access
from llamad.daemon.admission import Admission
from llamad.daemon.api import ControlApi
from llamad.daemon.context_store import ContextStore
from llamad.daemon.contexts import Contexts
from llamad.daemon.doors import Doors, OwnSockets, SocketUnit, keep_listening
from llamad.daemon.download_api import DownloadApi
from llamad.daemon.downloads import Downloads
from llamad.daemon.events import Events
from llamad.daemon.foreground_runner import ForegroundRunner, Steps
from llamad.daemon.generator import Generator
from llamad.daemon.hangs import watch_for_hangs
from llamad.daemon.hook_api import HookApi
from llamad.daemon.inputs import Inputs
from llamad.daemon.ledger import Ledger
from llamad.daemon.lifecycle import Lifecycle
from llamad.daemon.on_demand import OnDemand
from llamad.daemon.pause import Pause
from llamad.daemon.report import Report
from llamad.daemon.runner import Phase
from llamad.daemon.samplers import Samplers
from llamad.daemon.scheduler import Scheduler
from llamad.daemon.sessions import Sessions
from llamad.daemon.state import State
from llamad.daemon.sync import Sync
from llamad.daemon.systemd_runner import SystemdRunner
from llamad.daemon.trials import Trials
from llamad.daemon.tuning_api import TuningApi
from llamad.daemon.varlink import Service
from llamad.daemon.watch import Watcher
from llamad.daemon.workers import Workers
from llamad.layout import Layout
from llamad.problems import Invalid
from llamad.systemd import transient
from llamad.tasks import spawn

log = logging.getLogger(__name__)

# The first scan goes on after this, but no longer delays READY=1.
_FIRST_SCAN_SECONDS = 10


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        priority = {logging.ERROR: "<3>", logging.WARNING: "<4>"}.get(record.levelno, "")
        return (priority if "JOURNAL_STREAM" in os.environ else "") + printable(record.message)


def run(layout: Layout, start: list[str]) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("llamad").setLevel(logging.INFO)
    os.umask(0o022)  # models must be able to read their config.ini
    try:
        layout.runtime.mkdir(parents=True, exist_ok=True)
        layout.state.mkdir(parents=True, exist_ok=True)
        with open(layout.runtime / "lock", "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not layout.systemd:
                migrations.split_user_state()
            asyncio.run(_serve(layout, start))
    except BlockingIOError:
        raise Invalid(f"another llamad is running on {layout.socket}", "stop that one first") from None
    except OSError as error:
        raise Invalid(f"cannot set up {error.filename or layout.socket}: {error.strerror or error}") from None


async def _serve(layout: Layout, start: list[str]) -> None:
    state, events = State(layout), Events()
    logging.getLogger("llamad").addHandler(events)
    runner = SystemdRunner() if layout.systemd else ForegroundRunner(layout)
    generator = Generator(state, runner)
    store = ContextStore(state)
    ledger = Ledger(state, start, store)
    contexts = Contexts(state, ledger, store)
    lifecycle = Lifecycle(state, runner, generator, ledger, contexts)
    probes = Probes(transient.enter if layout.systemd else direct.enter, layout.probe_cache)
    sync = Sync(state, generator, lifecycle, probes)
    sessions, samplers, pause = Sessions(state, contexts), Samplers(state), Pause(state, runner)
    downloads, workers = Downloads(state, sync), Workers(state, sync, probes)
    demand = OnDemand(state, runner, sync, contexts, downloads, workers)
    scheduler = Scheduler(state, ledger, sessions, samplers, demand)
    admission = Admission(state, runner, generator, sync, lifecycle, ledger, scheduler, downloads, workers)
    stopping = asyncio.Event()
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)
    loop.add_signal_handler(signal.SIGHUP, lambda: spawn(sync.rescan(afresh=True)))

    watcher = Watcher(layout.config, lambda paths: spawn(sync.rescan(paths)), stopping)

    state.first_started()
    generator.adopt()
    await runner.open(lifecycle.unit_changed, [name for name, model in state.models.items() if model.run])
    for model in state.models.values():  # the last daemon may have been restarting it, or serving it
        model.own_start, model.last_used = model.on_demand and model.unit.queued, time.monotonic()
    servers = []
    doors: Doors
    if isinstance(runner, SystemdRunner):
        hooks = HookApi(admission, lifecycle, runner, scheduler).service()
        servers.append(await hooks.listen(layout.runtime / address.HOOK_SOCKET, 0o666))
        doors = SocketUnit(layout, runner.bus)
    else:
        runner.steps = Steps(admission.admit, lifecycle.loaded, scheduler.wait_until_released, lifecycle.ended)
        doors = OwnSockets(layout)
    spawn(scheduler.run())
    spawn(contexts.keep_fresh())
    spawn(watcher.run())
    await asyncio.wait([spawn(sync.rescan())], timeout=_FIRST_SCAN_SECONDS)
    report = Report(state, ledger, events, samplers, sessions, store)
    access, trials = Access(state, sync), Trials(state, runner, sync, generator, ledger, pause)
    spawn(trials.recover())
    methods = ControlApi(state, access, sync, generator, pause, runner, report).methods
    methods += DownloadApi(state, access, sync, downloads).methods + TuningApi(state, access, trials, workers).methods
    control = Service(INTERFACE, methods)
    (layout.runtime / address.LEASE_SOCKET).parent.mkdir(mode=0o700, exist_ok=True)
    servers.append(await sessions.service().listen(layout.runtime / address.LEASE_SOCKET, 0o666))
    scheduler.expect_gateways()
    spawn(keep_listening(state, doors))
    await asyncio.sleep(0)  # under `llamad run`, the gateway then listens by the time that the control socket does
    servers.append(await control.listen(layout.socket, 0o666 if layout.systemd else 0o600))
    spawn(_tell_systemd(state))
    spawn(Inputs(state, sync, generator, downloads).follow())
    spawn(watch_for_hangs(state))
    if layout.systemd:  # the package runs on glibc, which keeps what the first scan has freed
        ctypes.CDLL(None).malloc_trim(0)
    log.info("watching %s; %s", layout.config, _summary(state))
    if not layout.systemd and not start:
        log.info("in another terminal: `llamad start NAME` starts a model, and `llamad-top` shows it")
    for name in start:
        spawn(runner.command("start", name))

    await stopping.wait()
    if not layout.systemd:
        log.info("stopping once the models are idle; press Ctrl-C again to stop at once")
        loop.add_signal_handler(signal.SIGINT, os._exit, 130)
    state.is_exiting = not layout.systemd
    await runner.close()
    await doors.close()
    for saved in [] if layout.systemd else list(store.saved):  # nothing would be left to delete them in time
        store.drop(saved)
    loop.remove_signal_handler(signal.SIGIO)
    signal.signal(signal.SIGIO, signal.SIG_IGN)  # a save during the exit is no reason to die of it
    for server in servers:
        server.close()
    layout.socket.unlink(missing_ok=True)
    # Without waiting for the rest: a thread may be stuck on a mount, and a task can miss its cancellation.
    for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
        task.cancel()
    await asyncio.wait(others, timeout=0.05)
    os._exit(0)


def _summary(state: State) -> str:
    models = state.listed()
    running = sum(model.unit.phase is Phase.RUNNING for model in models)
    problems = len(state.problems) + sum(model.problem() is not None for model in models)
    line = f"{len(models)} model{'s' * (len(models) != 1)}, {running} running"
    return line + (f", {problems} problem{'s' * (problems != 1)} (see `llamad status`)" if problems else "")


async def _tell_systemd(state: State) -> None:
    """Readiness, the status line and the watchdog. From the event loop, so that a stuck loop is noticed."""
    notifier = sdnotify.SystemdNotifier()
    interval = int(os.environ.get("WATCHDOG_USEC", 60_000_000)) / 3e6
    os.environ.pop("NOTIFY_SOCKET", None)  # not for the programs that we run
    while True:
        changed = asyncio.ensure_future(state.next_change().wait())
        notifier.notify(f"READY=1\nWATCHDOG=1\nSTATUS={_summary(state)}")
        while not (await asyncio.wait([changed], timeout=interval))[0]:
            notifier.notify("WATCHDOG=1")
        await asyncio.sleep(0.05)

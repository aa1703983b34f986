"""Puts the daemon together and runs it until it is told to stop."""

import asyncio
import fcntl
import logging
import os
import signal

import sdnotify

from llamad.compiler import direct
from llamad.compiler.probes import Probes
from llamad.control import address
from llamad.control.client import INTERFACE
from llamad.control.text import counted, printable
from llamad.daemon import migrations
from llamad.daemon.api.access import Access
from llamad.daemon.api.control import ControlApi
from llamad.daemon.api.downloads import DownloadApi
from llamad.daemon.api.hooks import HookApi, Hooks
from llamad.daemon.api.leases import LeaseApi
from llamad.daemon.api.tuning import TuningApi
from llamad.daemon.api.varlink import Service
from llamad.daemon.capacity.direct_use import DirectUse
from llamad.daemon.capacity.leases import LeaseTable
from llamad.daemon.capacity.ledger import Ledger
from llamad.daemon.capacity.read_ahead import ReadAhead
from llamad.daemon.capacity.routes import Routes
from llamad.daemon.capacity.scheduler import Scheduler
from llamad.daemon.conversations.keeper import Keeper
from llamad.daemon.conversations.store import ConversationStore
from llamad.daemon.gateway_socket import GatewaySocket
from llamad.daemon.jobs.downloads import Downloads
from llamad.daemon.jobs.trials import Trials
from llamad.daemon.models import commands
from llamad.daemon.models.admission import Admission
from llamad.daemon.models.holds import EXIT, Holds
from llamad.daemon.models.installer import Installer
from llamad.daemon.models.processes import Processes
from llamad.daemon.models.registry import Models
from llamad.daemon.models.supervisor import Services, Supervisor
from llamad.daemon.models.workers import Workers
from llamad.daemon.observe.journal import Journal
from llamad.daemon.observe.sampler import Samplers
from llamad.daemon.observe.status import StatusReporter
from llamad.daemon.observe.tally import Tallies
from llamad.daemon.sources.host import HostSettings
from llamad.daemon.sources.sources import Sources
from llamad.daemon.sources.watch import Watcher
from llamad.generated import Store
from llamad.layout import Layout
from llamad.policy import events
from llamad.policy.states import Running, Starter
from llamad.policy.wording import problem
from llamad.problems import Invalid
from llamad.runners.foreground import ForegroundRunner
from llamad.runners.listeners import OwnSockets, SocketUnits
from llamad.runners.systemd import SystemdRunner
from llamad.systemd import transient
from llamad.tasks import first_of, keep_running, spawn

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
            asyncio.run(_serve(layout, start))
    except BlockingIOError:
        raise Invalid(f"another llamad is running on {layout.socket}", "stop that one first") from None
    except OSError as error:
        raise Invalid(f"cannot set up {error.filename or layout.socket}: {error.strerror or error}") from None


async def _serve(layout: Layout, start: list[str]) -> None:
    probes = Probes(transient.enter if layout.systemd else direct.enter, layout.probe_cache)
    await migrations.migrate(layout, probes)

    runner = SystemdRunner() if layout.systemd else ForegroundRunner(layout)
    listeners = SocketUnits(layout, runner.bus) if isinstance(runner, SystemdRunner) else OwnSockets(layout)
    models, host = Models(), HostSettings(layout)
    sources, holds = Sources(layout, models, host, probes, runner), Holds(layout, models)
    installer, gateway = Installer(layout, runner, Store(layout)), GatewaySocket(host, listeners)
    journal, tallies = Journal(gateway.url_of), Tallies(layout.counters, models)
    models.observers.append(journal.observe)
    logging.getLogger("llamad").addHandler(journal)

    saved, samplers = ConversationStore(layout, host), Samplers(models, tallies)
    ledger = Ledger(layout, models, host, saved, start)
    leases = LeaseTable(models, Routes(models, host, systemd=layout.systemd))
    leases.request_observers.append(tallies.count_request)
    keeper, direct_use = (
        Keeper(models, host, ledger, leases, tallies, saved),
        DirectUse(models, leases, samplers, tallies),
    )
    downloads, workers = Downloads(models, sources), Workers(models, sources, probes)
    admission = Admission(models, sources, ledger, downloads, workers)
    scheduler = Scheduler(models, host, ledger, leases, admission, direct_use, ReadAhead(models).begin)
    processes = Processes(runner, ledger, tallies, direct_use, systemd=layout.systemd)
    services = Services(models, runner, installer, admission, processes, leases, keeper, holds)
    models.make_supervisor = lambda name: Supervisor(name, services)
    trials, hooks = Trials(models, sources, ledger, holds), Hooks(models, runner, leases, tallies, journal)

    stopping, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)
    loop.add_signal_handler(signal.SIGHUP, lambda: spawn(sources.rescan(afresh=True)))
    watcher = Watcher(layout.config, lambda paths: spawn(sources.rescan(paths)))

    adopted = [models.add(name).model for name in installer.names()]
    unsettled = [model.name for model in adopted if not model.is_at_rest]
    await runner.open(lambda name, unit: models.post(name, events.UnitChanged(unit)), unsettled)
    servers = []
    if isinstance(runner, SystemdRunner):
        servers.append(await HookApi(hooks, runner).service.listen(layout.runtime / address.HOOK_SOCKET, 0o666))
    else:
        runner.hooks = hooks
    for job in (scheduler.run_once, keeper.keep_fresh, direct_use.follow, watcher.watch, sources.follow_inputs):
        keep_running(job)
    await asyncio.wait([spawn(sources.rescan())], timeout=_FIRST_SCAN_SECONDS)
    spawn(trials.recover())

    (layout.runtime / address.LEASE_SOCKET).parent.mkdir(mode=0o700, exist_ok=True)
    servers.append(await LeaseApi(leases, keeper).service.listen(layout.runtime / address.LEASE_SOCKET, 0o666))
    leases.expect_gateways()
    if not layout.systemd:  # so that the gateway listens by the time that the control socket does
        await gateway.apply()
    keep_running(gateway.follow)
    access = Access(models, sources)
    status = StatusReporter(
        models, host, holds, ledger, leases, scheduler, keeper, downloads, workers, gateway, samplers, tallies, journal
    )
    methods = ControlApi(access, models, sources, holds, runner, status, gateway).methods
    methods += DownloadApi(access, sources, downloads).methods + TuningApi(layout, access, trials, workers).methods
    servers.append(await Service(INTERFACE, methods).listen(layout.socket, 0o666 if layout.systemd else 0o600))

    notifier = sdnotify.SystemdNotifier()
    os.environ.pop("NOTIFY_SOCKET", None)  # it is not for the programs that we run
    keep_running(lambda: _tell_systemd(notifier, models, host))
    log.info("watching %s; %s", layout.config, _summary(models, host))
    if not layout.systemd and not start:
        log.info("in another terminal: `llamad start NAME` starts a model, and `llamad-top` shows it")
    for name in start:
        models.post(name, events.StartWanted(Starter.ADMINISTRATOR))

    await stopping.wait()
    if not layout.systemd:
        log.info("stopping once the models are idle; press Ctrl-C again to stop at once")
        loop.add_signal_handler(signal.SIGINT, os._exit, 130)
        await commands.pause(models, holds, EXIT)
        for conversation in list(saved.saved):  # nothing would be left to delete them in time
            saved.drop(conversation)
    await runner.close()
    await listeners.close()
    for server in servers:
        server.close()
    layout.socket.unlink(missing_ok=True)
    # The rest is not waited for: a thread may be stuck on a mount, and a task can miss its cancellation.
    for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
        task.cancel()
    await asyncio.wait(others, timeout=0.05)
    os._exit(0)


def _summary(models: Models, host: HostSettings) -> str:
    listed = models.listed()
    line = f"{counted(len(listed), 'model')}, {sum(isinstance(model.state, Running) for model in listed)} running"
    problems = len(host.problems) + sum(problem(model) is not None for model in listed)
    return f"{line}, {counted(problems, 'problem')} (see `llamad status`)" if problems else line


async def _tell_systemd(notifier: sdnotify.SystemdNotifier, models: Models, host: HostSettings) -> None:
    """Send readiness, the status line and the watchdog. This runs on the event loop, so a stuck loop is noticed."""
    changes = (models.changed.next(), host.changed.next())
    notifier.notify(f"READY=1\nWATCHDOG=1\nSTATUS={_summary(models, host)}")
    while not await first_of(*changes, timeout=int(os.environ.get("WATCHDOG_USEC", 60_000_000)) / 3e6):
        notifier.notify("WATCHDOG=1")
    await asyncio.sleep(0.05)

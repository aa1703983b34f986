"""Looks at a model's process for its supervisor: once it has loaded, while it runs, and after it has failed."""

import asyncio
import signal
import time

from llamad.daemon.capacity.direct_use import DirectUse
from llamad.daemon.capacity.ledger import Ledger
from llamad.daemon.models.workers import lost_worker
from llamad.daemon.observe.tally import Tallies
from llamad.hardware import host
from llamad.hardware.machine import MACHINE
from llamad.hooks.common import FAILED
from llamad.llamacpp import failures, process
from llamad.llamacpp.server import NoAnswer, Overdue, Server
from llamad.policy import events
from llamad.policy.faults import Fault, FaultKind
from llamad.policy.states import Model
from llamad.runners.base import Runner
from llamad.servers.kinds import client_of
from llamad.tasks import in_thread

_ROUND_SECONDS = 10
_PROBE_SECONDS = 5
_STALLED_PROBES = 4  # in a row
_STALLED_PROBES_WITH_WORKERS = 120  # it does nothing while they compute a batch
_FIRST_SYSTEMD_EXIT_CODE = 200


class Processes:
    def __init__(self, runner: Runner, ledger: Ledger, tallies: Tallies, direct: DirectUse, *, systemd: bool) -> None:
        self._runner, self._ledger, self._tallies, self._direct = runner, ledger, tallies, direct
        self._mlock_fix = "allow CAP_IPC_LOCK or raise the limit" if systemd else "raise `ulimit -l`"

    async def measure(self, model: Model) -> events.Loaded:
        """Find out what a server that has just loaded really took."""
        assert model.run
        paging, spill, measured = await self._ledger.measure(model)
        if model.run.launch.process.mlock and await self._lock_failed(model):
            fix = f"{self._mlock_fix}, and check that they fit in RAM"
            return events.Loaded(f"mlock failed, so its weights can be paged out; {fix}", spill, measured)
        return events.Loaded(paging, spill, measured)

    async def _lock_failed(self, model: Model) -> bool:
        """llama-server only warns, and a limit can also stop it part of the way."""
        locked, limit = await in_thread(host.locked_memory, model.unit.pid)
        if not locked or locked > limit:
            return locked == 0
        output = await self._runner.output(model.name, model.unit.invocation)
        return any(failures.LOCK_FAILED in line for line in output)

    async def seconds_until_next_look(self, model: Model) -> float:
        """Return 0 if a model that no gateway holds could end now, and otherwise how soon to ask again."""
        assert model.run
        server = client_of(model.run.launch, model.unit.pid)
        wait = await in_thread(process.seconds_until_next_look, server, model.unit.pid)
        self._tallies.update(model.name, model.run.invocation, server.counters)
        if wait:
            self._direct.note_busy(model.name, wait)
        return wait

    async def until_broken(self, model: Model) -> Fault:
        """Return once the server neither answers nor works, or has lost a worker."""
        assert model.run
        launch, pid = model.run.launch, model.unit.pid
        server = client_of(launch, pid, _PROBE_SECONDS)
        stalled, patience = 0, _STALLED_PROBES_WITH_WORKERS if launch.workers else _STALLED_PROBES
        while stalled < patience:
            await asyncio.sleep(0 if stalled else _ROUND_SECONDS)
            # Without its worker it would go on until a request made it abort.
            if launch.workers and (lost := await in_thread(lost_worker, launch.workers, pid)):
                return Fault(FaultKind.CRASH, f"it lost its worker {lost}")
            stalled = stalled + 1 if await in_thread(is_stalled, server, pid) else 0
        see = f"see `llamad logs {model.name}`"
        return Fault(FaultKind.CRASH, f"it stopped answering and did no work, so it was killed; {see}")

    async def explain(self, model: Model) -> Fault:
        assert model.failure
        unit, run, see = model.unit, model.failure.run, f"see `llamad logs {model.name}`"
        if unit.status_line.startswith(FAILED):
            return Fault(FaultKind.REPORTED, unit.status_line.removeprefix(FAILED))
        if run and run.killed_for:
            return run.killed_for
        if run and run.launch.workers and run.loaded_at and unit.status == -signal.SIGABRT:
            return Fault(FaultKind.CRASH, f"it crashed, as it does when it loses a worker; {see}")
        if unit.result == "timeout":
            fix = "check the disk or mount that holds the model"
            return Fault(FaultKind.CRASH, f"its load made no progress for five minutes; {fix}")
        if unit.status is None or unit.status >= _FIRST_SYSTEMD_EXIT_CODE:
            return Fault(FaultKind.CRASH, f"it could not be set up to run; {see}, and check `user` and [service]")
        output = [] if run and run.loaded_at else await self._runner.output(model.name, unit.invocation)
        failure = failures.explain(model.name, unit.status, output, oom_killed=unit.result == "oom-kill")
        cause = failure.cause
        if failure.is_out_of_memory and run and self._ledger.distrust(model, run):
            cause = "it ran out of memory that llamad had thought enough; start it again, and llama.cpp will fit it"
        return Fault(FaultKind.BAD_LOAD if failure.is_permanent else FaultKind.CRASH, cause)


def is_stalled(server: Server, pid: int) -> bool:
    """Whether a probe is overdue, and the process did nothing all that time. A long prefill is overdue, but works."""
    began, before = time.monotonic(), host.activity(pid)
    try:
        server.health()
        # /health needs only an HTTP thread. Ask the main loop too when a client may be waiting for it.
        if before.clients and not server.asleep():
            server.metrics()
    except Overdue:
        after = host.activity(pid)
        return after.stopped or not (after.worked_since(before, time.monotonic() - began) or MACHINE.works_for(pid))
    except NoAnswer:
        pass
    return False

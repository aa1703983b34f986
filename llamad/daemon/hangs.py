"""Kills a server that neither answers nor works, so that it is started again."""

import asyncio
import contextlib
import logging
import os
import signal
import time

from llamad.daemon.state import Model, Run, State
from llamad.daemon.workers import lost_worker
from llamad.hardware import host
from llamad.hardware.machine import MACHINE
from llamad.llamacpp.server import NoAnswer, Overdue, Server
from llamad.tasks import in_thread, spawn

log = logging.getLogger(__name__)

_ROUND_SECONDS = 10
_PROBE_SECONDS = 5
_STALLED_PROBES = 4  # in a row
_STALLED_PROBES_WITH_WORKERS = 120  # it does nothing while they compute a batch


async def watch_for_hangs(state: State) -> None:
    watching: dict[str, asyncio.Task[None]] = {}
    while True:
        await asyncio.sleep(_ROUND_SECONDS)
        watching = {name: task for name, task in watching.items() if not task.done()}
        for name, model in state.models.items():
            if model.unit.pid and (run := model.current) and run.loaded_at and name not in watching:
                watching[name] = spawn(_check(state, model, run, model.unit.pid))


async def _check(state: State, model: Model, run: Run, pid: int) -> None:
    server = run.launch.server(timeout=_PROBE_SECONDS)
    if run.launch.workers and (lost := await in_thread(lost_worker, run.launch.workers, pid)):
        if model.current is run and model.unit.pid == pid:  # it would go on until a request made it abort
            log.error("%s: its worker %s is gone; starting it again once that is back", model.name, lost)
            run.lost_worker = lost
            _kill(state, model, pid)
        return
    probes = _STALLED_PROBES_WITH_WORKERS if run.launch.workers else _STALLED_PROBES
    for _ in range(probes):
        if not await in_thread(is_stalled, server, pid) or model.current is not run or model.unit.pid != pid:
            return
    log.error("%s: no answer and no work for %d s; killing it", model.name, probes * _PROBE_SECONDS)
    run.hung = True
    _kill(state, model, pid)


def _kill(state: State, model: Model, pid: int) -> None:
    state.save_run(model)
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def is_stalled(server: Server, pid: int) -> bool:
    """A probe is overdue, and all that time the process did nothing. A long prefill is overdue too, but works."""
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

"""Finds out whether a model's RPC workers are there, and what memory they have."""

import asyncio
import errno
import socket

import psutil

from llamad.compiler import rpc
from llamad.compiler.probes import Probes, Target
from llamad.daemon.models.registry import Models
from llamad.daemon.sources.sources import Sources
from llamad.llamacpp.failures import cause_in
from llamad.policy.faults import Fault, FaultKind
from llamad.policy.states import Model
from llamad.tasks import in_thread

_CONNECT_SECONDS = 4  # on a LAN, the kernel takes 3 s to find that a machine is off


def _connect_error(worker: str) -> OSError | None:
    host, _, port = worker.rpartition(":")
    try:
        with socket.socket() as sock:
            sock.settimeout(_CONNECT_SECONDS)
            sock.connect((host, int(port)))
    except OSError as error:
        return error
    return None


def lost_worker(workers: list[str], pid: int) -> str | None:
    """Return a worker that a running model has lost. One in use lets connections time out, so that says nothing."""
    try:
        found = psutil.Process(pid).net_connections("tcp4")
    except psutil.Error:
        return None
    closed = [each.raddr for each in found if each.raddr and each.status == psutil.CONN_CLOSE_WAIT]
    for worker in workers:
        if (error := _connect_error(worker)) and error.errno in (errno.ECONNREFUSED, errno.EHOSTUNREACH):
            return worker
    ports = {worker.rpartition(":")[2] for worker in workers}
    return next((f"{address.ip}:{address.port}" for address in closed if str(address.port) in ports), None)


class Workers:
    def __init__(self, models: Models, sources: Sources, probes: Probes) -> None:
        self._models, self._sources, self._probes = models, sources, probes
        self._turn = asyncio.Lock()  # two questions at once would hold each other up
        self.down: set[str] = set()

    def _holder(self, worker: str) -> Model | None:
        running = (model for model in self._models if model.unit.pid)
        return next((model for model in running if model.run and worker in model.run.launch.workers), None)

    async def look(self, name: str) -> Fault | None:
        """Ask a model's workers for their memory, and compile it with that. One that is in use cannot be asked."""
        versions = self._models[name].versions
        facts = versions.compiled.facts if versions.compiled else None
        if not (facts and versions.installed and versions.installed.workers):
            return None
        faults = []
        for worker in versions.installed.workers:
            async with self._turn:
                if not self._holder(worker):
                    self.down.discard(worker)
                    if problem := await in_thread(self._ask, worker, facts.program):
                        self.down.add(worker)
                        faults.append(Fault(FaultKind.WORKER, f"its worker {worker} {problem}"))
        if not faults:
            await self._sources.compile_again(name)
        return next(iter(faults), None)

    def _ask(self, worker: str, program: Target) -> str | None:
        if error := _connect_error(worker):
            fix = "check that it runs, that its `allow-from` has this machine, and that no other model has it"
            return f"does not answer ({error.strerror or error}); {fix}"
        devices, said = self._probes.remote_devices(program, worker)
        if not devices:
            cause = cause_in(said.splitlines()) or "it is in use, or is no RPC server of this version"
            return f"cannot be used: {cause}"
        layout = self._sources.layout
        try:
            rpc.record(worker, devices, layout)
        except OSError as error:
            return f"cannot be recorded ({error.strerror}); check the disk of {layout.state}"
        return None

    def taken(self, model: Model) -> Fault | None:
        for worker in model.versions.installed.workers if model.versions.installed else []:
            if holder := self._holder(worker):
                message = f"{holder.name} has the worker {worker}, which serves one model at a time; stop that"
                return Fault(FaultKind.NO_ROOM, message)
        return None

"""Whether a model's RPC workers are there, and what memory they have."""

import asyncio
import errno
import logging
import socket

import psutil

from llamad.compiler import rpc
from llamad.compiler.probes import Probes, Target
from llamad.daemon.state import Model, State
from llamad.daemon.sync import Sync
from llamad.llamacpp.failures import cause_in
from llamad.problems import Invalid
from llamad.tasks import in_thread

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 4  # on a LAN, the kernel takes 3 s to find that a machine is off
_RETRY_SECONDS = 1


def _knock(worker: str) -> OSError | None:
    host, _, port = worker.rpartition(":")
    try:
        with socket.socket() as sock:
            sock.settimeout(_CONNECT_SECONDS)
            sock.connect((host, int(port)))
    except OSError as error:
        return error
    return None


def lost_worker(workers: list[str], pid: int) -> str | None:
    """Of a running model. A worker in use lets further connections time out, so that says nothing."""
    try:
        found = psutil.Process(pid).net_connections("tcp4")
    except psutil.Error:
        return None
    closed = [each.raddr for each in found if each.raddr and each.status == psutil.CONN_CLOSE_WAIT]
    for worker in workers:
        if (error := _knock(worker)) and error.errno in (errno.ECONNREFUSED, errno.EHOSTUNREACH):
            return worker
    ports = {worker.rpartition(":")[2] for worker in workers}
    return next((f"{address.ip}:{address.port}" for address in closed if str(address.port) in ports), None)


class Workers:
    def __init__(self, state: State, sync: Sync, probes: Probes) -> None:
        self._state, self._sync, self._probes = state, sync, probes
        self._turn = asyncio.Lock()  # two questions at once would hold each other up

    def _holder(self, worker: str, but: Model) -> Model | None:
        others = (model for model in self._state.models.values() if model is not but and model.unit.pid)
        return next((model for model in others if model.current and worker in model.current.launch.workers), None)

    async def look(self, model: Model) -> None:
        """Of a model that is not running. It sets its `worker_problem`."""
        workers = model.launch.workers if model.launch and not model.unit.pid else []
        facts = model.compiled.facts if model.compiled else None
        problems = []
        for worker in workers:
            async with self._turn:
                if facts and not self._holder(worker, model):
                    problem = await in_thread(self._ask, worker, facts.program)
                    (self._state.workers_down.add if problem else self._state.workers_down.discard)(worker)
                    problems += [f"its worker {worker} {problem}"] if problem else []
        if workers and not problems:
            await self._sync.compile_again(model)
        if model.worker_problem != (problem := next(iter(problems), None)):
            model.worker_problem = problem
            log.log(logging.ERROR if problem else logging.INFO, "%s: %s", model.name, problem or "its workers answer")
            self._state.notify()

    def _ask(self, worker: str, program: Target) -> str | None:
        if error := _knock(worker):
            fix = "check that it runs, that its `allow-from` has this machine, and that no other model has it"
            return f"does not answer ({error.strerror or error}); {fix}"
        devices, said = self._probes.remote_devices(program, worker)
        if not devices:
            return (
                f"cannot be used: {cause_in(said.splitlines()) or 'it is in use, or is no RPC server of this version'}"
            )
        try:
            rpc.record(worker, devices, self._state.layout)
        except OSError as error:
            return f"cannot be recorded ({error.strerror}); check the disk of {self._state.layout.state}"
        return None

    async def wait_for(self, model: Model) -> None:
        """For as long as its start is wanted. A request gets the cause at once instead, and the next tries again."""
        if not model.own_start:  # else it has just been looked at
            await self.look(model)
        while model.worker_problem and model.unit.queued and not (model.on_demand or model.is_trial):
            await asyncio.sleep(_RETRY_SECONDS)
            await self.look(model)
        if problem := model.worker_problem:
            model.crashes, model.worker_problem = 0, None  # it becomes the cause of this start's failure
            raise Invalid(problem)

    def refuse_if_taken(self, model: Model) -> None:
        for worker in model.launch.workers if model.launch else []:
            if holder := self._holder(worker, model):
                raise Invalid(f"{holder.name} has the worker {worker}, which serves one model at a time", "stop that")

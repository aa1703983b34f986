"""A running RPC server, as /proc shows it. It takes one client at a time, and its address filter may refuse us."""

import contextlib
import re
import time

from llamad.llamacpp.endpoint import Endpoint
from llamad.llamacpp.server import Server

_QUIET_SECONDS = 0.5


class Worker(Server):
    def __init__(self, endpoint: Endpoint, pid: int) -> None:
        super().__init__(endpoint)
        self._pid = pid

    def _proc(self, name: str) -> str:
        with contextlib.suppress(OSError), open(f"/proc/{self._pid}/{name}") as file:
            return file.read()
        return ""

    def healthy(self) -> bool:
        """Return whether the worker is listening on its port."""
        return bool(re.search(rf":{self.endpoint.port:04X} 0{{8}}:0000 0A ", self._proc("net/tcp")))

    def busy(self) -> bool:
        """Return whether the worker computes during a short wait. An idle model stays connected, so only work tells."""

        def work() -> object:
            return self._proc("stat").rpartition(")")[2].split()[11:13], re.findall("ctxt.*", self._proc("status"))

        before = work()
        time.sleep(_QUIET_SECONDS)
        return work() != before


def server_at(endpoint: Endpoint, key: str | None, pid: int) -> Server:
    return Worker(endpoint, pid) if endpoint.is_worker else Server(endpoint, key)

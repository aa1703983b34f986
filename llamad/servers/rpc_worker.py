"""An RPC worker, which lends this machine's cards to a model on another."""

import glob
import ipaddress
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace

from llamad.compiler import memory
from llamad.compiler.compilation import Compilation
from llamad.compiler.probes import Probes, Target
from llamad.config.model import ModelConfig
from llamad.control.address import NEVER_ALLOWED
from llamad.control.leases import Route
from llamad.generated import Learned
from llamad.launch import pinning
from llamad.launch.launch import Launch, Process, Serving
from llamad.layout import Layout
from llamad.llamacpp.arguments import spell_all
from llamad.llamacpp.build import Build
from llamad.llamacpp.endpoint import Endpoint
from llamad.llamacpp.requested import read_requested
from llamad.llamacpp.server import Server
from llamad.llamacpp.worker import Worker
from llamad.memory.placement import Placement
from llamad.problems import Invalid, errors
from llamad.systemd.directives import directive_problems

_SETTINGS = ("role", "host", "port", "allow-from", "binary", "gpu", "user", "drain-timeout", "server", "env", "service")
_PROGRAMS = ("ggml-rpc-server", "rpc-server")
_DEBIAN_FOLDERS = "/usr/libexec/*/llama/bin"


def compilation(config: ModelConfig, layout: Layout, probes: Probes, placements: Sequence[Placement]) -> Compilation:
    return WorkerCompilation(config, layout, probes, placements)


def routes(launch: Launch) -> list[Route]:
    return []  # it does not speak HTTP


def client(launch: Launch, pid: int, timeout: float) -> Server:
    return Worker(launch.endpoint, pid)


class WorkerCompilation(Compilation):
    def run(self) -> Launch | None:
        config = self.config
        self.refuse_all_but(_SETTINGS, "a worker, which has no model and takes no keys")
        self.problems += directive_problems(config.service, sandboxed=self.layout.systemd)
        allowed, build = [], None
        with self.blaming(config.entry("allow-from" if config["allow-from"] else "host")):
            allowed = self._allowed()
        if not config["port"] and "port" not in config.refused:
            self.problems.append(config.entry("role").problem("a worker needs a `port`", "add port = 50052"))
        with self.blaming(config.entry("binary")):
            self.find_program(self._binary())
            build = self.probes.worker_build(self.program_under(pinning.NONE))
        return self._launch(build, allowed) if build else None

    def program_under(self, pin: pinning.Pin) -> Target:
        return replace(super().program_under(pin), is_worker=True)

    def _allowed(self) -> list[str]:
        address = ipaddress.ip_address(self.config["host"])
        if address.version != 4:
            raise Invalid("llama.cpp's RPC has no IPv6", "give an IPv4 address")
        if not (self.config["allow-from"] or address.is_loopback or "allow-from" in self.config.refused):
            fix = 'add allow-from = ["192.168.1.10"], with the address of the machine that has the model'
            raise Invalid(f"on {address} anyone could run code in this worker, since RPC has no keys", fix)
        if self.config["allow-from"] and not self.layout.systemd:
            raise Invalid("only systemd can enforce `allow-from`", "run it as a unit, or listen on loopback without it")
        allowed = []
        for network in map(ipaddress.IPv4Network, self.config["allow-from"]):
            if ipaddress.IPv4Address(NEVER_ALLOWED) in network and not network.is_loopback:
                raise Invalid(f"{network} would let in far more than your own machines", "name them, or their network")
            allowed.append("127.0.0.1/32" if ipaddress.IPv4Address(NEVER_ALLOWED) in network else str(network))
        return allowed

    def _binary(self) -> list[str]:
        """Return the worker's command.

        If `binary` names a llama-server, as it may under [defaults], this finds the RPC server of the same build.
        """
        binary: list[str] = self.config["binary"] or ["llama-server"]
        if self.config["binary"] and os.path.basename(binary[0]) not in ("llama-server", "llama"):
            return binary
        written = self.files.absolute(binary[0], self.config.entry("binary")) if "/" in binary[0] else None
        beside = written or shutil.which(binary[0], path=self.layout.search_path)
        folders = [os.path.dirname(os.path.realpath(beside))] if beside else []
        folders += [] if written else [*self.layout.search_path.split(":"), *glob.glob(_DEBIAN_FOLDERS)]
        for path in (os.path.join(folder, name) for folder in folders for name in _PROGRAMS):
            if os.path.isfile(path):
                return [path]
        fix = "build llama.cpp with -DGGML_RPC=ON, or on Debian testing install llama.cpp-tools-extra; or set `binary`"
        raise Invalid(f"there is no {_PROGRAMS[0]} beside {beside or 'a llama-server'}", fix)

    def _launch(self, build: Build, allowed: list[str]) -> Launch | None:
        config, gpus = self.config, self.gpus
        own = replace(config, server=[entry for entry in config.server if entry.source is config.source])
        requested = read_requested(replace(own, settings={}), build, self.problems)
        arguments = spell_all(requested, build, lambda _key, _entry, path: path, self.problems)
        words = [word for argument in arguments for word in argument.words]
        with self.blaming(config.entry("gpu")):
            gpus.resolve()
            # As if it had a split of its own, so that it takes every card.
            gpus.narrow({"split-mode": ""} | {item.key: item.words[-1] for item in arguments}, ran_on=0)
        if errors(self.problems):
            return None
        self.need = memory.need_for(config.name, None, {}, gpus.offers, Learned("", {}), may_choose=False)
        pin, cards = gpus.pin_for([]), [offer.card.id for offer in gpus.offers]
        if "device" in build and "device" not in requested and (pin.names or config["gpu"] == "none"):
            words += ["--device", ",".join(pin.names) or "CPU"]
        endpoint = Endpoint(config["host"], config["port"], is_worker=True)
        argv = [*self.command, "--host", endpoint.host, "--port", str(endpoint.port), *words]
        process = Process(argv, [], self.sandboxes.server(self.files.routes, pin), False, {}, {})
        return replace(
            self.launch(process, endpoint),
            gpus=cards,
            placement=Placement(self.need.basis, cards),
            serving=Serving(on_demand=False, listed=False),
            allow_from=allowed,
        )

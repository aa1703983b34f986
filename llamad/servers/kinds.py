"""The protocol that each kind of server follows, and the choice among the kinds."""

from collections.abc import Sequence
from typing import Protocol

from llamad.compiler.compilation import Compilation
from llamad.compiler.compiled import Compiled
from llamad.compiler.probes import Probes
from llamad.config.model import ModelConfig
from llamad.control.leases import Route
from llamad.launch.launch import Launch
from llamad.layout import Layout
from llamad.llamacpp.server import Server
from llamad.memory.placement import Placement
from llamad.servers import llama_server, remote, rpc_worker


class Kind(Protocol):
    """A module that knows one kind of server."""

    def compilation(
        self, config: ModelConfig, layout: Layout, probes: Probes, placements: Sequence[Placement]
    ) -> Compilation:
        """Return the work of turning a file into a launch and a need for memory."""

    def routes(self, launch: Launch) -> list[Route]:
        """Return the names under which the gateway serves it."""


class LocalKind(Kind, Protocol):
    """A kind that has a process on this machine."""

    def client(self, launch: Launch, pid: int, timeout: float) -> Server:
        """Return what tells whether the running process is ready, and whether it is busy."""


def local_kind_of(launch: Launch) -> LocalKind:
    return rpc_worker if launch.endpoint.is_worker else llama_server


def kind_of(launch: Launch) -> Kind:
    return remote if launch.remote else local_kind_of(launch)


def client_of(launch: Launch, pid: int, timeout: float = 2) -> Server:
    return local_kind_of(launch).client(launch, pid, timeout)


def compile_model(
    config: ModelConfig, layout: Layout, probes: Probes, placements: Sequence[Placement] = ()
) -> Compiled:
    """Compile one file. This blocks on the disk and on the binary, and finds as many problems as it can.

    It keeps the first of the placements that still holds, and otherwise places the model on an empty machine.
    """
    kind: Kind = llama_server
    if config["role"] == "rpc-worker":
        kind = rpc_worker
    elif config["url"] or "url" in config.refused:
        kind = remote
    work = kind.compilation(config, layout, probes, placements)
    launch = None
    with work.blaming(config.entry("model")):
        launch = work.run()
    problems = list(dict.fromkeys(work.problems))
    problems.sort(key=lambda problem: (problem.file != config.source.path, problem.line or 0))
    return Compiled(
        launch,
        problems,
        work.files.missing,
        work.files.inputs,
        work.inconclusive or work.gpus.late,
        {work.need.basis: work.need} if work.need else {},
        work.card_fault,
        work.gpus.late or bool(work.card_fault),
        work.gpus.why_cpu,
        work.facts,
        work.client_keys,
        work.files.secret_paths,
    )

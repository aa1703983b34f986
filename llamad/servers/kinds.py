"""One file's settings in; its launch, or every problem with it, out."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from llamad.compiler.compilation import Compilation, Facts
from llamad.compiler.probes import Probes
from llamad.config.model import ModelConfig
from llamad.launch.launch import Launch
from llamad.layout import Layout
from llamad.llamacpp.program import Stamp
from llamad.memory.placement import Need, Placement
from llamad.problems import Problem
from llamad.servers.llama_server import ServerCompilation
from llamad.servers.remote import RemoteCompilation
from llamad.servers.rpc_worker import WorkerCompilation


@dataclass(frozen=True)
class Compiled:
    launch: Launch | None
    problems: list[Problem]
    missing: list[str] = field(default_factory=list)  # paths that a mount might bring
    inputs: dict[str, Stamp | None] = field(default_factory=dict)  # every path that was looked at
    inconclusive: bool = False
    needs: dict[str, Need] = field(default_factory=dict)  # by their basis
    card_fault: str | None = None
    card_late: bool = False
    why_cpu: str | None = None
    facts: Facts | None = None
    # These are read even where the file has an error, because a key must be revocable at any time.
    client_keys: list[str] | None = None
    secret_paths: list[str] = field(default_factory=list)

    def need(self, launch: Launch | None) -> Need | None:
        return self.needs.get(launch.placement.basis) if launch and launch.placement else None


def compile_model(
    config: ModelConfig, layout: Layout, probes: Probes, placements: Sequence[Placement] = ()
) -> Compiled:
    """Blocks on the disk and on the binary. It goes on past a problem wherever there is more to find.

    It keeps the first of the placements that still holds, and otherwise places the model on an empty machine.
    """
    kind: type[Compilation] = ServerCompilation
    if config["role"] == "rpc-worker":
        kind = WorkerCompilation
    elif config["url"] or "url" in config.refused:
        kind = RemoteCompilation
    work = kind(config, layout, probes, placements)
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

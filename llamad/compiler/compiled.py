"""The result of compiling one model's file."""

from dataclasses import dataclass, field

from llamad.compiler.compilation import Facts
from llamad.launch.launch import Launch
from llamad.llamacpp.program import Stamp
from llamad.memory.placement import Need
from llamad.problems import Problem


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

"""What the dashboard knows: each machine's latest status, each model's history, and what the user has chosen."""

import math
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from llamad.control.types import Event, ModelStatus, Status
from llamad_top.link import Link, Update

_HISTORY_POINTS = 400
# A burst of changes brings many statuses, which would stretch the graphs.
_POINT_SECONDS = 1.0


class Point(NamedTuple):
    rate: float | None
    memory: int | None


@dataclass(eq=False)
class Machine:
    link: Link
    status: Status | None = None
    may_control: bool = False
    lost: str = ""
    history: dict[str, deque[Point]] = field(default_factory=lambda: defaultdict(lambda: deque(maxlen=_HISTORY_POINTS)))
    last_point: float = -math.inf

    @property
    def name(self) -> str:
        return self.link.name or (self.status["host"] if self.status else "")


class Row(NamedTuple):
    machine: Machine
    model: ModelStatus
    number: int  # chooses the model's colour

    @property
    def key(self) -> tuple[Machine, str]:
        return self.machine, self.model["name"]

    @property
    def history(self) -> list[Point]:
        return list(self.machine.history.get(self.model["name"], ()))


def numbers(status: Status) -> dict[str, int]:
    """Number the models, which gives each its colour. Running ones come first, so that neighbours in a bar differ."""
    ordered = sorted(status["models"], key=lambda model: not model["kind"])
    return {model["name"]: number for number, model in enumerate(ordered)}


def memory_of(model: ModelStatus) -> int | None:
    return model["ram_bytes"] if model["vram_bytes"] is None else model["vram_bytes"]


# The sorts are stable, so ties stay in the order of names.
SORTS: dict[str, Callable[[ModelStatus], tuple[float, ...]]] = {
    "state": lambda model: (not model["problem"], not model["kind"]),
    "name": lambda model: (),
    "tok/s": lambda model: (-(model["tokens_per_second"] or 0),),
    "memory": lambda model: (-(memory_of(model) or 0),),
}


class Board:
    def __init__(self, links: list[Link]) -> None:
        self.machines = [Machine(link) for link in links]
        self.filter, self.sort, self.paused = "", "state", False
        self.rows: list[Row] = []
        self.index = 0

    @property
    def selected(self) -> Row | None:
        return self.rows[self.index] if self.rows else None

    @property
    def statuses(self) -> list[tuple[Machine, Status]]:
        return [(machine, machine.status) for machine in self.machines if machine.status]

    def prefix(self, machine: Machine) -> str:
        return f"{machine.name}: " if len(self.machines) > 1 else ""

    def take(self, update: Update, now: float) -> Machine:
        machine = next(machine for machine in self.machines if machine.link is update.link)
        machine.lost, machine.may_control = update.lost, update.may_control
        if status := update.status:
            machine.status = status
            is_new = now - machine.last_point >= _POINT_SECONDS
            machine.last_point = now if is_new else machine.last_point
            for model in status["models"]:
                points = machine.history[model["name"]]
                if points and not is_new:
                    points.pop()
                points.append(Point(model["tokens_per_second"], memory_of(model)))
            for gone in machine.history.keys() - {model["name"] for model in status["models"]}:
                del machine.history[gone]
        self.arrange()
        return machine

    def arrange(self) -> None:
        """Filter and sort the rows. The cursor follows its model, not its row."""
        chosen, words = self.selected, self.filter.lower().split()
        rows = [
            Row(machine, model, counted[model["name"]])
            for machine, status in self.statuses
            for counted in [numbers(status)]
            for model in status["models"]
            if all(word in f"{self.prefix(machine)}{model['name']} {model['state']}".lower() for word in words)
        ]
        self.rows = sorted(rows, key=lambda row: SORTS[self.sort](row.model))
        keys = [row.key for row in self.rows]
        self.select(keys.index(chosen.key) if chosen and chosen.key in keys else self.index)

    def select(self, index: int) -> None:
        self.index = max(min(index, len(self.rows) - 1), 0)

    def events(self) -> list[tuple[Machine, Event]]:
        found = [(machine, event) for machine, status in self.statuses for event in status["events"]]
        return sorted(found, key=lambda item: item[1]["time"])

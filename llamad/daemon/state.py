"""What the daemon knows about each model."""

import asyncio
import contextlib
import json
import logging
from dataclasses import dataclass, field

from llamad.compiler.model import Compiled
from llamad.config.model import ModelConfig
from llamad.daemon.runner import Phase, Unit
from llamad.generated import write
from llamad.layout import Layout
from llamad.plan.launch import Launch
from llamad.problems import Problem, summary

log = logging.getLogger(__name__)


@dataclass
class Run:
    """One start of a server, from its admission on."""

    invocation: str
    launch: Launch
    loaded_at: float | None = None
    warning: str | None = None
    restart_asked: bool = False
    stopped_on_purpose: bool = False


@dataclass(eq=False)
class Model:
    name: str
    config: ModelConfig | None = None  # None once its file is gone
    compiled: Compiled | None = None
    compiling: asyncio.Task[None] | None = None
    launch: Launch | None = None  # what is generated: the last good version
    problems: list[Problem] = field(default_factory=list)
    unit: Unit = field(default_factory=Unit)
    run: Run | None = None
    failure: str | None = None
    explained: tuple[str, asyncio.Task[None] | None] = ("", None)  # an invocation, and the search for its cause
    crashes: int = 0
    removing: asyncio.Task[None] | None = None

    @property
    def alive(self) -> bool:
        return self.unit.phase not in (Phase.STOPPED, Phase.FAILED)

    @property
    def current(self) -> Run | None:
        """The run of the process that exists now."""
        return self.run if self.run and self.alive and self.run.invocation == self.unit.invocation else None

    def file_problem(self) -> str | None:
        sentence = summary(self.problems)
        return f"{sentence} (the last good version stays in use)" if sentence and self.launch else sentence

    def problem(self) -> str | None:
        return self.failure or self.file_problem() or (self.current.warning if self.current else None)


class State:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.models: dict[str, Model] = {}
        self.problems: list[Problem] = []  # of the folder and of llamad.toml
        self._changed = asyncio.Event()

    def model(self, name: str) -> Model:
        return self.models.setdefault(name, Model(name))

    def listed(self) -> list[Model]:
        return [model for _, model in sorted(self.models.items()) if model.config or model.launch or model.current]

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def next_change(self) -> asyncio.Event:
        return self._changed

    def save_run(self, model: Model) -> None:
        """So that the next daemon knows what the process was started with."""
        if run := model.run:
            record = vars(run) | {"launch": run.launch.to_json(), "restart_asked": False}
            try:
                write(self.layout.runtime / "runs" / f"{model.name}.json", json.dumps(record), 0o600)
            except OSError as error:
                log.warning("%s: cannot record its start: %s", model.name, error)

    def load_run(self, name: str) -> Run | None:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads((self.layout.runtime / "runs" / f"{name}.json").read_text())
            return Run(**record | {"launch": Launch.from_json(record["launch"])})
        return None

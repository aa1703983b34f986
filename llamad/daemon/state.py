"""What the daemon knows about each model."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from llamad import stored
from llamad.compiler.serving import GatewaySettings
from llamad.config.folder import HostConfig
from llamad.config.model import ModelConfig
from llamad.config.source import Source
from llamad.control.types import Download
from llamad.daemon.runner import Phase, Unit
from llamad.daemon.tally import Tally
from llamad.generated import Rejection
from llamad.launch.launch import Launch
from llamad.launch.wanted import Wanted
from llamad.layout import Layout
from llamad.llamacpp.endpoint import Endpoint
from llamad.llamacpp.program import as_recorded
from llamad.memory.placement import Need, Placement
from llamad.problems import Problem, summary
from llamad.servers.kinds import Compiled
from llamad.writing import write

log = logging.getLogger(__name__)

BEING_TUNED = "`llamad tune` or `llamad bench` is measuring it; wait for that, or end it with Ctrl-C"


@dataclass
class Run:
    """One start of a server, from its admission on. It is forgotten when the model is stopped for good."""

    launch: Launch
    stamps: dict[str, list[int]]  # of its files, as they were at this start
    # The last version that came up, in this run or in the unbroken line of restarts before it.
    fallback: Launch | None = None
    invocation: str = ""  # empty until the unit has begun
    restarts: int = 0
    loaded_at: float | None = None
    warning: str | None = None
    stopped_on_purpose: bool = False
    hung: bool = False
    would_fail_again: bool = False
    lost_worker: str | None = None
    measured: dict[str, int] = field(default_factory=dict)  # bytes on each card, once it had loaded
    spill: str | None = None
    began: float = field(default_factory=time.time)
    progress: float = 0

    def problem(self) -> str | None:
        on_cpu = self.launch.why_cpu and f'it runs on the CPU, because {self.launch.why_cpu}, or set gpu = "none"'
        return on_cpu or self.spill or self.warning


@dataclass(eq=False)
class Model:
    name: str
    # From its file.
    config: ModelConfig | None = None  # None once the file is gone
    compiled: Compiled | None = None
    kept: Launch | None = None  # while the file cannot be used: the last good settings, compiled afresh
    compiling: asyncio.Task[None] | None = None
    stuck: bool = False
    doubts: int = 0  # rounds for which its probe has been inconclusive
    problems: list[Problem] = field(default_factory=list)
    download_fault: tuple[str, str] | None = None  # the digest of the settings, and what happened
    worker_problem: str | None = None  # why it could not start when its workers were last looked at
    is_trial: bool = False  # it has no file: `llamad tune` made it, and a request cannot reach it
    is_tuned: bool = False  # it stays stopped meanwhile
    # What is generated.
    launch: Launch | None = None
    deferred: Launch | None = None  # to be generated once the running process has ended
    rejection: Rejection | None = None
    removing: asyncio.Task[None] | None = None
    # Its place in the ledger.
    placement: Placement | None = None  # from its latest admission
    claimed_until: float = 0  # between its admission and its start
    left: tuple[float, list[str]] = (0, [])  # when its process ended, and on which cards
    # For the scheduler.
    on_demand: bool = False  # else it is pinned
    own_start: bool = False  # the start that is on its way is not an administrator's
    last_used: float = 0
    # What runs.
    unit: Unit = field(default_factory=Unit)
    run: Run | None = None
    acting_on: Run | None = None  # the run that the daemon is restarting or replacing
    refusal: str | None = None
    failure: str | None = None
    explained: tuple[str, asyncio.Task[str] | None] = ("", None)  # an invocation, and the search for its cause
    failed_at: float = 0
    crashes: int = 0
    tally: Tally = field(default_factory=Tally)

    @property
    def alive(self) -> bool:
        return self.unit.phase not in (Phase.STOPPED, Phase.FAILED)

    @property
    def latest(self) -> Run | None:
        """The run of the unit's latest start."""
        return self.run if self.run and self.run.invocation and self.run.invocation == self.unit.invocation else None

    @property
    def current(self) -> Run | None:
        """The run of the process that exists now."""
        return self.latest if self.alive else None

    @property
    def request(self) -> Need | None:
        """What its generated launch asks of the ledger."""
        return self.compiled.need(self.launch) if self.compiled else None

    @property
    def undownloaded(self) -> Launch | None:
        """What its file asks for, while that needs a download."""
        launch = self.compiled.launch if self.compiled else None
        return launch if launch and launch.download else None

    @property
    def state_word(self) -> str:
        """One that runs is "idle" here: whoever sees its requests knows when it is busy or asleep."""
        phase = self.unit.phase
        if self.launch and self.launch.remote and not self.alive:
            return "remote"
        if phase is Phase.STOPPING and self.unit.result != "success":
            return Phase.FAILED.value
        return "invalid" if phase is Phase.STOPPED and not self.launch and self.problem() else phase.value

    def download_problem(self) -> str | None:
        digest, fault = self.download_fault or ("", None)
        return fault if self.undownloaded and self.undownloaded.digest == digest else None

    @property
    def restart_pending(self) -> bool:
        wanted = self.deferred or self.launch
        return bool(self.current and wanted and wanted.calls_for_restart(self.current.launch))

    async def cause(self) -> str | None:
        """Why its latest start failed, once that is known."""
        invocation, search = self.explained
        return await asyncio.shield(search) if search and invocation == self.unit.invocation else None

    def problem(self) -> str | None:
        sentence = summary(self.problems) or self.download_problem()
        if self.stuck:
            sentence = "reading its files has hung; check the disk or mount that they are on"
        if sentence and self.launch and not self.launch.download:
            sentence += " (the last good version stays in use)"
        elif self.rejection:
            sentence = (
                f"rolled back to its previous settings, because the new ones failed: {self.rejection.cause} "
                f"(`llamad restart {self.name}` tries them again)"
            )
        waits = self.worker_problem if self.launch and self.launch.workers else None
        if waits and self.unit.queued:
            waits = f"its start is waiting, because {waits}"
        return waits or self.failure or sentence or (self.current.problem() if self.current else None)

    def outdated(self) -> str | None:
        if not (run := self.current):
            return None
        inputs = self.compiled.inputs if self.compiled else {}
        for path, then in run.stamps.items():
            if path in inputs and as_recorded(inputs[path]) != then:
                return f"{path} has changed"
        if self.launch and self.launch.process != run.launch.process and not self.restart_pending:
            return "an upgrade has changed its options"
        return None


class State:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.models: dict[str, Model] = {}
        self.problems: list[Problem] = []  # of the folder and of llamad.toml
        self.host = HostConfig.parse(layout.config, Source.read(layout.last_good_host_file).text)
        self.gateway = GatewaySettings([])
        self.listening: list[Endpoint] | None = None  # until that has been tried
        self.gateway_problem: str | None = None
        self.paused: set[str] = set()  # the reasons
        self.is_exiting = False  # and its models with it
        self.downloads: dict[Wanted, Download] = {}
        self.workers_down: set[str] = set()
        self._changed = asyncio.Event()

    def why_nothing_starts(self) -> str | None:
        if self.is_exiting:
            return "llamad is stopping"
        return "llamad is paused; `llamad resume` ends that" if self.paused else None

    def gateway_url(self) -> str | None:
        places = self.gateway.listen if self.listening is None else self.listening
        return places[0].url if places else None

    def url(self, launch: Launch) -> str:
        own = launch.remote["url"] if launch.remote else launch.endpoint.url
        return own if launch.endpoint.port else self.gateway_url() or own

    def _kind_file(self, name: str) -> Path:
        return self.layout.runtime / "on-demand" / name

    def set_kind(self, model: Model, *, on_demand: bool) -> None:
        """On disk too. With no mark a model is pinned, so a lost one evicts nothing."""
        if model.on_demand != on_demand:
            model.on_demand, mark = on_demand, self._kind_file(model.name)
            with contextlib.suppress(OSError):
                mark.parent.mkdir(exist_ok=True)
                mark.touch() if on_demand else mark.unlink()
            self.notify()

    def model(self, name: str) -> Model:
        if name not in self.models:
            on_demand = self._kind_file(name).exists()
            self.models[name] = Model(name, on_demand=on_demand, tally=Tally.load(self._tally_file(name)))
        return self.models[name]

    def _tally_file(self, name: str) -> Path:
        return self.layout.runtime / "counters" / f"{name}.json"

    def count(self, model: Model, invocation: str, counters: Mapping[str, float], asked_at: float = 0) -> None:
        """An answer can arrive after its server has ended, and that server's last count is in by then."""
        if counters and invocation == model.unit.invocation:
            model.tally.update(invocation, counters, asked_at)

    def listed(self) -> list[Model]:
        return [model for _, model in sorted(self.models.items()) if model.config or model.launch or model.current]

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def next_change(self) -> asyncio.Event:
        return self._changed

    def first_started(self) -> float:
        """When the first daemon of this boot did."""
        mark = self.layout.runtime / "first-start"
        with contextlib.suppress(OSError):
            mark.touch(exist_ok=False)
        return mark.stat().st_mtime if mark.exists() else 0

    def _run_file(self, name: str) -> Path:
        return self.layout.runtime / "runs" / f"{name}.json"

    def save_run(self, model: Model) -> None:
        """So that the next daemon knows what the process was started with."""
        model.tally.save(self._tally_file(model.name))
        try:
            if model.run:
                write({self._run_file(model.name): (stored.encode(model.run), 0o600)})
            else:
                self._run_file(model.name).unlink(missing_ok=True)
        except OSError as error:
            log.warning("%s: cannot record its start: %s", model.name, error)

    def load_run(self, name: str) -> Run | None:
        return stored.load(self._run_file(name), Run)

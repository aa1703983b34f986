"""The real supervisors, admission, installer, scheduler, ledger and leases, with fakes for all that does I/O."""

import asyncio
from dataclasses import dataclass, replace
from types import SimpleNamespace

from llamad.compiler.compiled import Compiled
from llamad.compiler.serving import GatewaySettings
from llamad.daemon.api.hooks import Hooks
from llamad.daemon.capacity.direct_use import DirectUse
from llamad.daemon.capacity.leases import LeaseTable
from llamad.daemon.capacity.ledger import Ledger
from llamad.daemon.capacity.routes import Routes
from llamad.daemon.capacity.scheduler import Scheduler
from llamad.daemon.models.admission import Admission
from llamad.daemon.models.holds import Holds
from llamad.daemon.models.installer import Installer
from llamad.daemon.models.registry import Models
from llamad.daemon.models.supervisor import Services, Supervisor
from llamad.daemon.observe.journal import Journal
from llamad.daemon.observe.tally import Tallies
from llamad.launch.launch import Launch, Process, Sandbox, Serving
from llamad.llamacpp.demand import Demand
from llamad.llamacpp.endpoint import Endpoint
from llamad.llamacpp.shape import Layer, Shape
from llamad.memory import ledger
from llamad.memory.cards import NVIDIA, Card
from llamad.memory.placement import Need
from llamad.policy import events
from llamad.policy.faults import Fault, FaultKind
from llamad.policy.versions import File
from llamad.problems import Problem
from llamad.tasks import Signal, keep_running

GIB = 1 << 30
CARD_SIZE = 24  # in GiB, beside what the driver and the margin take
CARDS = [Card(NVIDIA, f"0000:0{n}:00.0", f"card{n}", f"c{n}", (CARD_SIZE + 4) * GIB) for n in range(3)]
# Its cache takes 1 GiB for every 256 tokens, so its size can be chosen.
_LAYERS = (Layer(1 << 20, 1 << 20, False, 0),)
_SHAPE = Shape("llama", True, _LAYERS, {"blk.0.w": 1}, 1, 1, 1 << 20, 0, 8, 8, 1, 8, False, True)


@dataclass(frozen=True)
class Settings:
    """What a model's file says."""

    size: int = 6
    card: int = 0
    embeds: bool = False
    port: int | None = None
    min_stay: float = 0
    idle_stop: float | None = None
    drain_seconds: float = 600
    load_ends: int = 0  # the exit status of a load that fails
    has_own_user: bool = False  # a change of this is installed only after the drain
    is_broken: bool = False


def _compiled(name, settings, placement):
    card = CARDS[settings.card]
    demand = Demand(_SHAPE, 256 * settings.size, slots=1, gpu_layers=999, prompt_cache=0)
    need = Need(name, demand, (card,), (0,), basis=f"{settings.size} on {settings.card}")
    if not (placement and placement.basis == need.basis):
        placement = ledger.decide(need, [], ledger.empty_pools([card], 64 * GIB))
    of_process = repr(replace(settings, min_stay=0, idle_stop=None))
    sandbox = Sandbox(user="user" if settings.has_own_user else None)
    launch = Launch(
        name,
        f"/{name}.toml",
        [repr(settings), ""],
        {},
        of_process,
        Process([of_process], [], sandbox, False, {}, {}),
        Endpoint(name, settings.port),
        name,
        [],
        settings.drain_seconds,
        *(False, False, False, []),
        [card.id],
        placement,
        serving=Serving(idle_stop=settings.idle_stop, min_stay=settings.min_stay, embeds=settings.embeds),
    )
    return Compiled(launch, [], needs={need.basis: need})


def settings_of(launch):
    return eval(launch.texts[0])


class Sources:
    def __init__(self, machine, models):
        self.layout, self._machine, self._models, self._placements = machine.layout, machine, models, {}

    def publish(self, name):
        settings, model = self._machine.files.get(name), self._models[name]
        if not settings:
            return model.is_listed and self._models.post(name, events.FileDeleted())
        installed, placement = model.versions.installed, self._placements.get(name)
        compiled, last_good = _compiled(name, settings, placement), None
        if settings.is_broken:
            compiled = Compiled(None, [Problem(self.layout.config / name, "it is broken")])
        if installed and (settings.is_broken or model.versions.rejection or model.versions.write_problem):
            afresh = _compiled(name, settings_of(installed), placement)
            compiled, last_good = replace(compiled, needs=compiled.needs | afresh.needs), afresh.launch
        return self._models.post(name, events.FileChanged(File(compiled, last_good)))

    async def compile_again(self, name, placement=None):
        self._placements[name] = placement or self._placements.get(name)
        await self._machine.attempt("compile")
        self.publish(name)
        await self._models.until(name, lambda model: model.is_settled)

    refresh_mounted = compile_again


class Store:
    """The generated files, which outlive the daemon."""

    def __init__(self, machine):
        self._machine, self._is_due = machine, False
        self.launches, self.refused, self._rejections = {}, set(), {}
        self.load, self.rejection, self.set_rejection = (
            self.launches.get,
            self._rejections.get,
            self._rejections.__setitem__,
        )

    def names(self):
        return list(self.launches)

    def install(self, launch):
        self._machine.check("install", OSError)
        self._is_due |= launch.name not in self.launches or self.launches[launch.name].process != launch.process
        self.launches[launch.name] = launch

    def remove(self, name):
        self._machine.check("uninstall", OSError)
        self.launches.pop(name, None)
        self.refused.discard(name)

    def is_refused(self, name):
        return name in self.refused

    def set_refusal(self, name, is_refused):
        self._machine.check("refusal", OSError)
        (self.refused.add if is_refused else self.refused.discard)(name)

    def is_reload_due(self):
        return self._is_due

    def note_reload(self):
        self._is_due = False


class Servers:
    """Stands in for all that asks a running server: its measurement, its readings and its conversations."""

    def __init__(self, machine):
        self._machine, self.direct_use = machine, None

    def _process(self, model):
        return self._machine.systemd.services[model.name].process

    def of(self, model):
        running = self._process(model).requests if self._process(model) else 0
        return SimpleNamespace(begin_if_due=lambda: None, round=None, sample=SimpleNamespace(running=running, queued=0))

    async def measure(self, model):
        await self._machine.attempt("measure")
        return events.Loaded(None, None, {})

    async def seconds_until_next_look(self, model):
        await self._machine.attempt("drain")
        if (process := self._process(model)) and (process.requests or process.is_hung):
            self.direct_use.note_busy(model.name, 1.5)
            return 1.5
        return 0

    async def until_broken(self, model):
        while not ((process := self._process(model)) and process.is_hung):
            await asyncio.sleep(20)
            await self._machine.attempt("watch")
        return Fault(FaultKind.CRASH, "it hung")

    async def explain(self, model):
        await self._machine.attempt("explain")
        return Fault(FaultKind.BAD_LOAD if model.unit.status == 1 else FaultKind.CRASH, "it failed")

    async def before_start(self, launch):
        self._machine.check("admit")

    async def restore(self, model):
        await self._machine.attempt("restore")

    async def save_before_stop(self, model):
        await self._machine.attempt("save")
        await asyncio.sleep(0.2)


async def _nothing(name):
    return None


class Daemon:
    def __init__(self, machine):
        layout, systemd = machine.layout, machine.systemd
        models = self.models = Models()
        self.host = SimpleNamespace(config=machine.limits, gateway=GatewaySettings([]), changed=Signal())
        self.sources, self.holds = Sources(machine, models), Holds(layout, models)
        installer, servers = Installer(layout, systemd, machine.store), Servers(machine)
        tallies, journal = Tallies(layout.counters, models), Journal(lambda launch: "http://gateway")
        models.observers += [journal.observe, machine.observe]
        self.ledger = Ledger(layout, models, self.host, SimpleNamespace(ram_bytes=lambda: 0), [])
        leases = self.leases = LeaseTable(models, Routes(models, self.host, systemd=False))
        direct_use = servers.direct_use = DirectUse(models, leases, servers, tallies)
        downloads, workers = (
            SimpleNamespace(before_start=_nothing),
            SimpleNamespace(look=_nothing, taken=lambda _: None),
        )
        admission = Admission(models, self.sources, self.ledger, downloads, workers)
        self.scheduler = Scheduler(models, self.host, self.ledger, leases, admission, direct_use, lambda name: None)
        services = Services(models, systemd, installer, admission, servers, leases, servers, self.holds)
        models.make_supervisor = lambda name: Supervisor(name, services)
        self.hooks = Hooks(models, systemd, leases, tallies, journal)

        for name in installer.names():
            models.add(name)
        systemd.connect(lambda name, unit: models.post(name, events.UnitChanged(unit)))
        for name in systemd.services:
            self.sources.publish(name)
        keep_running(self.scheduler.run_once)
        keep_running(direct_use.follow)
        leases.expect_gateways()

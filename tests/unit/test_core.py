"""Random days on the daemon's real core, with a fake systemd and clock, and an error possible in every action."""

import os
import signal
import sys
from collections import Counter

from hypothesis import HealthCheck, note, settings
from hypothesis import Phase as Step
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from llamad.daemon.capacity.leases import RETRY_GAP_SECONDS
from llamad.daemon.models import commands
from llamad.daemon.models.holds import USER_PAUSE
from llamad.policy.actions import Watch, actions_for
from llamad.policy.states import Admitting, Draining, Failed, Running, Starting, Stopped, Why
from llamad.policy.unit import Phase
from tests.support.simulated.daemon import CARD_SIZE, CARDS, Settings, settings_of
from tests.support.simulated.machine import FALLIBLE, Machine
from tests.support.simulated.systemd import LOAD_SECONDS

NAMES, MAX_WAIT, MIN_STAY, LONGEST, DRAIN = "abcd", 10, 25, 20, 40
PORTS = {name: 8080 + number for number, name in enumerate(NAMES)}
# Each model that is ahead can take its wait, its stay, a request, a retry and a drain on its own port, and load twice.
LONGEST_WAIT = len(NAMES) * (MAX_WAIT + MIN_STAY + LONGEST + RETRY_GAP_SECONDS + DRAIN + 2 * LOAD_SECONDS)

names = st.sampled_from(NAMES)
pauses = st.sampled_from([0, 0.002, 0.01, 0.06, 0.3, 1.2, 3.01, 5, 12, 35])
files = st.builds(
    Settings,
    size=st.sampled_from([6, 6, 12, 12, 18, 24, 30]),
    card=st.sampled_from([0, 0, 1]),
    embeds=st.sampled_from([False, False, False, True]),
    port=st.sampled_from([None, None, 1]),
    min_stay=st.sampled_from([0, 0, MIN_STAY]),
    idle_stop=st.sampled_from([None, None, 8]),
    drain_seconds=st.just(DRAIN),
    load_ends=st.sampled_from([0] * 8 + [1, -signal.SIGSEGV]),
    has_own_user=st.booleans(),
    is_broken=st.sampled_from([False] * 9 + [True]),
)
with_daemon = precondition(lambda self: self.lab.daemon)


def on_its_port(name, file):
    return Settings(**vars(file) | {"port": file.port and PORTS[name]})


class Household(RuleBasedStateMachine):
    lab = None

    @initialize(chosen=st.tuples(*[files] * len(NAMES)), limit=st.sampled_from([None, 1, 1, 2]))
    def boot(self, chosen, limit):
        found = {name: on_its_port(name, file) for name, file in zip(NAMES, chosen, strict=True)}
        self.lab = Machine(found | {"apart": Settings(card=2, embeds=True)}, max_loaded=limit, max_wait=MAX_WAIT)
        self.lab.observers.append(self.check_change)
        self.commands, self.users, self.held_while_idle, self.taken_at = [], 0, Counter(), {}
        self.pass_time(1)

    # Clients.

    @rule(name=names, seconds=st.sampled_from([0.5, 4, LONGEST]), patience=st.sampled_from([None, 4, 11]), pause=pauses)
    def request(self, name, seconds, patience, pause):
        self.lab.ask(name, seconds, patience=patience, gap=1 + patience / 2 if patience else 0)
        self.pass_time(pause)

    @precondition(lambda self: self.users < 3)
    @rule(name=names, seconds=st.sampled_from([3, 7, LONGEST]), directly=st.booleans(), pause=pauses)
    def steady_user(self, name, seconds, directly, pause):
        self.users += 1
        file = self.lab.files[name]
        self.lab.keep_asking(name, seconds, directly=directly and bool(file and file.port))
        self.pass_time(pause)

    # Administrators.

    @rule(name=names, file=st.none() | files | files, pause=pauses)
    def edit(self, name, file, pause):
        self.lab.edit(name, file and on_its_port(name, file))
        self.pass_time(pause)

    @rule(limit=st.sampled_from([None, 1, 2]), pause=pauses)
    def set_limit(self, limit, pause):
        self.lab.set_limit(limit)
        self.pass_time(pause)

    @rule(verb=st.sampled_from(["start", "stop", "restart"]), name=names, pause=pauses)
    def systemctl(self, verb, name, pause):
        self.lab.systemctl(verb, name)
        self.pass_time(pause)

    @with_daemon
    @rule(command=st.sampled_from([commands.start, commands.stop, commands.restart]), name=names, pause=pauses)
    def command(self, command, name, pause):
        self.commands.append(self.lab.command(command, name))
        self.pass_time(pause)

    @with_daemon
    @rule(command=st.sampled_from([commands.pause, commands.resume, commands.resume]), pause=pauses)
    def pause_or_resume(self, command, pause):
        self.commands.append(self.lab.command(command, self.lab.daemon.holds, USER_PAUSE))
        self.pass_time(pause)

    # Trouble.

    @rule(name=names, hangs=st.booleans(), pause=pauses)
    def crash(self, name, hangs, pause):
        if process := (service := self.lab.systemd.services[name]).process:
            process.was_harmed, process.is_hung = True, hangs
            if not hangs:
                self.lab.do(service.end, -signal.SIGSEGV)
        self.pass_time(pause)

    @rule(what=st.lists(st.sampled_from(FALLIBLE), min_size=1, max_size=4), times=st.integers(1, 3))
    def errors(self, what, times):
        for each in what:
            self.lab.errors[each] = times

    @rule(name=names)
    def take_or_free_port(self, name):
        self.lab.taken_ports ^= {PORTS[name]}
        self.taken_at[PORTS[name]] = self.lab.now

    @with_daemon
    @rule(meanwhile=st.sampled_from([None, "start", "stop", "restart"]), name=names, down=pauses, pause=pauses)
    def kill_daemon(self, meanwhile, name, down, pause):
        self.lab.kill_daemon()
        if meanwhile:
            self.lab.systemctl(meanwhile, name)
        self.lab.run(min(down, 5))  # after ten seconds, a start would go ahead with no admission
        self.lab.start_daemon()
        self.pass_time(pause + 0.06)

    # What must always hold.

    def pass_time(self, seconds):
        lab = self.lab
        for part in [1] * int(seconds) + [seconds % 1]:
            lab.run(part)
            for card in CARDS:
                assert sum(lab.used_on(card).values()) <= CARD_SIZE, "a card is overcommitted"
            # Promise 1. It can be held for a client that is about to retry, and while a new daemon finds its gateway.
            waits = lab.daemon.leases.waits()
            for name, service in lab.systemd.services.items():
                is_idle = service.process and not service.process.requests and service.unit.phase is Phase.RUNNING
                is_held = is_idle and name in waits and waits[name].requests and not service.process.is_hung
                self.held_while_idle[name] = self.held_while_idle[name] + part if is_held else 0
                assert self.held_while_idle[name] < RETRY_GAP_SECONDS + 8, f"{name} is idle and serves nobody"
        assert not [client for client in lab.clients if client.outcome == "cut"]

    def check_change(self, before, after):
        lab, state = self.lab, after.state
        if isinstance(state, Draining) and state.why is Why.ROOM and isinstance(before.state, Running):
            wanted = lab.model(state.successor)
            settings = settings_of(wanted.versions.installed)
            # Promise 5.
            assert wanted.name in lab.daemon.leases.waits() or isinstance(wanted.state, Admitting)
            assert settings.size <= CARD_SIZE and not wanted.hold
            assert settings.port not in lab.taken_ports or lab.now < self.taken_at[settings.port] + self.look_delay(
                wanted
            )
            # Promise 2.
            others = [model for model in lab.daemon.models if model.place and model.name != wanted.name]
            on_card = [model for model in others if CARDS[settings.card].id in model.place.cards]
            used = sum(model.place.uses[CARDS[settings.card].id].kv >> 30 for model in on_card)
            counted = [model for model in others if model.on_demand and not model.versions.installed.serving.embeds]
            takes_its_memory = after in on_card and used + settings.size > CARD_SIZE
            takes_its_turn = (
                after in counted and len(counted) >= (lab.limits["max-loaded"] or 99) and not settings.embeds
            )
            assert after.on_demand and (takes_its_memory or takes_its_turn), f"{after.name} was not in the way"
        if isinstance(state, Starting) and isinstance(before.state, Admitting):
            assert not after.hold

    def look_delay(self, wanted):
        """A request's port is looked at every second, and that of any other start before it asks for room."""
        return self.lab.now - wanted.state.since + 1 if isinstance(wanted.state, Admitting) else 2

    def teardown(self):
        if self.lab:
            try:
                if not sys.exception():
                    self.check_that_everything_ends()
            finally:
                note("\n".join(self.lab.trace))
                self.lab.close()

    def check_that_everything_ends(self):
        lab = self.lab
        lab.errors.clear()
        self.commands.append(lab.command(commands.resume, lab.daemon.holds, USER_PAUSE))
        self.pass_time(2)
        # Promises 2, 3 and 4, while the steady users go on.
        waiting, apart = [client for client in lab.clients if not client.outcome], lab.ask("apart", 0.5)
        deadline = lab.now + LONGEST_WAIT
        while waiting := [client for client in [*waiting, apart] if not client.outcome]:
            assert lab.now < deadline, f"{waiting[0]} starves"
            self.pass_time(5)
        assert apart.outcome == "served" and apart.waited < LOAD_SECONDS + 2

        lab.quiet()
        deadline = lab.now + 2 * LONGEST_WAIT
        while unsettled := self.unsettled():
            assert lab.now < deadline, unsettled
            self.pass_time(5)

    def unsettled(self):
        """Say what has yet to reach a state that lasts."""
        lab, models = self.lab, list(self.lab.daemon.models)
        if not (all(client.outcome for client in lab.clients) and all(command.done() for command in self.commands)):
            return "a request or a command never ends"
        for model in models:
            service, file = lab.systemd.services[model.name], lab.files[model.name]
            if not isinstance(model.state, Stopped | Running | Failed) or service.job:
                return f"{model.name} stays {model.state} with {model.unit}"
            if busy := [action for action in actions_for(model) if not isinstance(action, Watch)]:
                return f"{model.name} stays at {busy}"
            if isinstance(model.state, Running) != bool(service.process) or (model.is_listed and not file):
                return f"{model.name} is {model.state}, against its unit or its file"
            if service.process and not (file.is_broken or model.versions.rejection):
                real, asked = (
                    Settings(**vars(each) | {"min_stay": 0, "idle_stop": None})
                    for each in (settings_of(service.process.launch), file)
                )
                if real != asked:
                    return f"{model.name} runs with other settings than its file's"
        counted = [model for model in models if model.run and model.on_demand and not model.run.launch.serving.embeds]
        return "max-loaded is exceeded" if len(counted) > (lab.limits["max-loaded"] or 99) else None


TestHousehold = Household.TestCase
TestHousehold.settings = settings(
    phases=[Step.generate],  # shrinking a day takes many minutes, and its trace says more
    max_examples=int(os.environ.get("LLAMAD_DAYS", 150)),
    stateful_step_count=30,
    suppress_health_check=list(HealthCheck),
)

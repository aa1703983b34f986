"""The scheduler, driven through made-up days of requests with no sockets and no sleeping."""

from dataclasses import dataclass, field

from hypothesis import given
from hypothesis import strategies as st

from llamad.control.leases import DRAIN, OPEN, RECALL
from llamad.policy.schedule import Rules, Seat, Stage, schedule

LOAD, STOP = 3, 1


@dataclass
class Fake:
    name: str
    card: int
    size: int
    pinned: bool = False
    min_stay: int = 0
    stage: Stage = Stage.STOPPED
    until: int = 0
    waiting: list = field(default_factory=list)  # arrival and length
    running: list = field(default_factory=list)  # ends
    leased: bool = False
    fresh: bool = False
    last_used: int = 0


class World:
    """Cards that hold 10 each, a gateway, and systemd."""

    def __init__(self, models, rules):
        self.models, self.rules = {model.name: model for model in models}, rules
        self.loads, self.waits, self.refused = 0, [], 0

    def _used(self, card, gone=()):
        held = [m for m in self.models.values() if m.stage is not Stage.STOPPED and m.name not in gone]
        return sum(model.size for model in held if model.card == card)

    def is_enough(self, name, gone):
        return self._used(self.models[name].card, gone) + self.models[name].size <= 10

    def is_hopeless(self, name):
        return not self.is_enough(name, [model.name for model in self.models.values() if not model.pinned])

    def obstacle(self, name):
        return "pinned" if self.is_hopeless(name) else None

    def seat(self, model):
        since = model.waiting[0][0] if model.waiting else None
        busy = bool(model.running or (model.fresh and model.waiting))
        return Seat(
            model.name,
            model.stage,
            model.pinned,
            True,
            busy,
            model.leased,
            since,
            None,
            model.last_used,
            model.min_stay,
        )

    def step(self, now):
        for model in self.models.values():
            if model.running:
                model.running, model.last_used = [end for end in model.running if end > now], now
            if model.until == now and model.stage is Stage.STARTING:
                model.stage, model.fresh, model.last_used = Stage.RUNNING, True, now
            elif model.until == now and model.stage is Stage.STOPPING:
                model.stage = Stage.STOPPED
        plan = schedule([self.seat(model) for model in self.models.values()], self.rules, self, now)
        for name in plan.refuse:
            self.refused += len(self.models[name].waiting)
            self.models[name].waiting = []
        for name in plan.stop:
            model = self.models[name]
            assert not (model.pinned or model.running or model.leased) and now >= model.last_used + model.min_stay
            model.stage, model.until = Stage.STOPPING, now + STOP
        if plan.start:
            self.loads += 1
            self.models[plan.start].stage, self.models[plan.start].until = Stage.STARTING, now + LOAD
        for name, mode in plan.modes.items():
            model = self.models[name]
            if model.waiting and (mode != DRAIN or model.fresh):
                self.waits += [now - arrival for arrival, _ in model.waiting]
                model.running += [now + length for _, length in model.waiting]
                model.waiting, model.leased, model.fresh = [], True, False
            model.leased &= mode == OPEN or bool(model.running)
        assert all(self._used(card) <= 10 for card in (0, 1))
        on_demand = sum(m.stage is not Stage.STOPPED and not m.pinned for m in self.models.values())
        assert on_demand <= (self.rules.max_loaded or 99)

    def run(self, arrivals, until):
        for now in range(until):
            for name, length in arrivals(now):
                self.models[name].waiting.append((now, length))
            self.step(now)


shapes = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 10), st.sampled_from([0, 0, 4])), min_size=2, max_size=5)
traffic = st.lists(st.tuples(st.integers(0, 4), st.integers(1, 9), st.integers(1, 6)), min_size=1, max_size=6)


@given(shapes, st.integers(0, 6), traffic, st.sampled_from([None, 1, 2]))
def test_no_overcommit_no_starvation_and_no_eviction_of_a_busy_model(sizes, pinned, clients, limit):
    models = [Fake(f"m{number}", card, size, min_stay=stay) for number, (card, size, stay) in enumerate(sizes)]
    world = World([*models, Fake("pinned", 0, pinned, pinned=True, stage=Stage.RUNNING)], Rules(limit, max_wait=8))

    def arrivals(now):
        return [(f"m{n % len(models)}", length) for n, period, length in clients if now % period == 0 and now < 300]

    world.run(arrivals, 400)
    assert len(world.waits) + world.refused == sum(len(arrivals(now)) for now in range(400))
    # Each model before it in the queue takes one load, one batch of requests, its stay and one stop.
    assert max(world.waits, default=0) <= 8 + (len(models) + 1) * (LOAD + 6 + 4 + STOP + 3)


def test_a_burst_for_two_models_takes_two_loads():
    world = World([Fake("a", 0, 1), Fake("b", 0, 1)], Rules(max_loaded=1))
    world.run(lambda now: [("a", 2), ("b", 2)] * 5 if now < 2 else [], 30)
    assert (world.loads, len(world.waits)) == (2, 20)


def test_the_idle_model_that_holds_the_memory_and_was_used_longest_ago_goes():
    def running(name, card, last_used, **more):
        return Fake(name, card, 3, stage=Stage.RUNNING, last_used=last_used, **more)

    others = [
        running("elsewhere", 1, 0),
        running("busy", 0, 1, running=[99]),
        running("old", 0, 2),
        running("new", 0, 3),
    ]
    world = World([*others, Fake("wanted", 0, 3, waiting=[(10, 1)])], Rules())
    assert schedule([*map(world.seat, world.models.values())], world.rules, world, 10).stop == {"old": "wanted"}


def test_an_idle_model_gives_its_lease_back_before_it_stops():
    def plan(now, **more):
        return schedule([Seat("a", Stage.RUNNING, last_used=10, idle_stop=60, **more)], Rules(), None, now)

    assert (plan(69, leased=True).modes, plan(69).wake_at) == ({"a": OPEN}, 70)
    assert (plan(70, leased=True).modes, plan(70, leased=True).stop) == ({"a": RECALL}, {})
    assert plan(70).stop == {"a": None} and not plan(70, pinned=True).stop and not plan(70, busy=True).stop

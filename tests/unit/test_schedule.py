"""The scheduler's five promises, each in a household's traffic, on the real core and a fake clock."""

import pytest

from llamad.daemon.models import commands
from llamad.daemon.models.holds import USER_PAUSE
from llamad.policy.states import Running
from tests.support.simulated.daemon import Settings
from tests.support.simulated.machine import Machine
from tests.support.simulated.systemd import LOAD_SECONDS

SWAP = LOAD_SECONDS + 1


@pytest.fixture
def machine():
    made = []

    def make(files=None, **limits):
        made.append(Machine({"a": Settings(), "b": Settings()} | (files or {}), **limits))
        made[0].run(1)
        return made[0]

    yield make
    made[0].close()


def keep_busy(lab, name, seconds, **options):
    """Two users whose requests overlap, so that the model is never idle."""
    lab.ask(name, 1)
    lab.run(SWAP + 2)
    for _ in range(2):
        lab.keep_asking(name, seconds, **options)
        lab.run(seconds / 2)


def test_a_burst_for_two_models_takes_two_loads(machine):
    lab, loads = machine(max_loaded=1), set()
    lab.observers.append(lambda before, after: loads.add(after.invocation))
    clients = [lab.ask(name, 2) for name in "ab" * 10]
    lab.run(30)
    assert len(loads - {""}) == 2 and {client.outcome for client in clients} == {"served"}


def test_the_idle_model_that_holds_the_memory_and_was_used_longest_ago_goes(machine):
    names = ["elsewhere", "busy", "old", "new", "wanted"]
    lab = machine({name: Settings(size=8, card=int(name == "elsewhere")) for name in names})
    for name in names:
        lab.ask(name, 500 if name == "busy" else 1)
        lab.run(10)
    assert lab.running() == {"elsewhere", "busy", "new", "wanted"}


def test_an_idle_model_stops_unless_it_is_pinned_or_in_use(machine):
    lab = machine({name: Settings(idle_stop=60) for name in ("idle", "pinned", "used")})
    lab.systemctl("start", "pinned")
    lab.ask("idle", 1), lab.ask("used", 100)
    lab.run(60)
    assert lab.running() == {"idle", "pinned", "used"}
    lab.run(30)
    assert lab.running() == {"pinned", "used"}


@pytest.mark.parametrize(("patience", "gap", "seconds"), [(30, 1, 10), (30, 8, 45), (10, 2, 45), (29, 0.5, 70)])
def test_a_client_that_times_out_and_retries_is_served(machine, patience, gap, seconds):
    lab = machine(max_loaded=1)
    keep_busy(lab, "a", seconds)
    client = lab.ask("b", 1, patience=patience, gap=gap)
    lab.run(200)
    assert client.outcome == "served" and client.waited < 30 + seconds + 2 * gap + SWAP


def test_a_client_that_gives_up_for_good_evicts_nothing(machine):
    lab = machine(max_loaded=1)
    keep_busy(lab, "a", 20)
    invocation = lab.model("a").invocation
    lab.ask("b", 1, patience=31, gap=1000)
    lab.run(100)
    assert lab.model("a").invocation == invocation and max(each.waited for each in lab.clients if each.outcome) < 12


def test_a_model_serves_until_its_stay_is_over(machine):
    lab = machine({"a": Settings(min_stay=120)}, max_loaded=1)
    lab.ask("a", 1)
    lab.run(10)
    other = lab.ask("b", 1)
    for _ in range(10):
        lab.run(10)
        client = lab.ask("a", 1)
        lab.run(1.5)
        assert client.waited < 0.1
    lab.run(20)
    assert 120 <= other.waited < 120 + SWAP


def test_an_overdue_request_does_not_hold_up_an_embedder_that_needs_no_room(machine):
    lab = machine({"embed": Settings(embeds=True)}, max_loaded=1)
    lab.ask("a", 300)
    lab.run(10)
    lab.ask("b", 1)
    lab.run(40)
    client = lab.ask("embed", 1)
    lab.run(10)
    assert client.waited < SWAP


def test_nothing_takes_the_room_that_an_overdue_request_is_waiting_for(machine):
    lab = machine({"a": Settings(size=12), "b": Settings(size=24), "small": Settings(size=12)})
    lab.ask("a", 100)
    lab.run(10)
    big = lab.ask("b", 1)
    lab.run(40)
    small = lab.ask("small", 200)
    lab.run(100)
    assert big.let_in < small.let_in and big.waited < 100


def test_waits_on_different_cards_do_not_queue_behind_each_other(machine):
    lab = machine({name: Settings(size=18, card=int(name in "cd")) for name in "abcd"})
    lab.ask("a", 300), lab.ask("c", 1)
    lab.run(10)
    lab.ask("b", 1)
    lab.run(40)
    client = lab.ask("d", 1)
    lab.run(10)
    assert client.waited < SWAP


def test_traffic_on_its_own_port_holds_up_nobody_in_silence(machine):
    lab = machine({"a": Settings(port=8080, drain_seconds=100)}, max_loaded=1)
    keep_busy(lab, "a", 4, directly=True)
    blocked = lab.ask("b", 1)
    lab.run(60)
    client = lab.ask("a", 1)
    lab.run(2)
    assert client.waited < 0.1
    assert lab.daemon.scheduler.reasons == {"b": "waiting for a, which is busy with requests on its own port"}
    lab.run(80)
    assert "its room is held by a" in blocked.outcome and isinstance(lab.model("a").state, Running)


def test_the_model_that_can_leave_soonest_is_drained(machine):
    lab = machine({"c": Settings()}, max_loaded=2)
    stream = lab.ask("a", 500)
    lab.run(10)
    keep_busy(lab, "b", 1)
    client = lab.ask("c", 1)
    lab.run(25)
    second = lab.ask("a", 1)
    lab.run(15)
    assert client.waited < 31 + SWAP and second.waited < 0.1 and not stream.outcome


def test_nothing_leaves_for_a_start_that_will_be_refused(machine):
    files = {"taken": Settings(port=8080), "broken": Settings(is_broken=True), "huge": Settings(size=30)}
    lab = machine(files, max_loaded=1)
    lab.taken_ports.add(8080)
    lab.ask("a", 1)
    lab.run(10)
    invocation, clients = lab.model("a").invocation, [lab.ask(name, 1) for name in files]
    for name in files:
        lab.systemctl("start", name)
    lab.run(10)
    for client, cause in zip(clients, ["port is taken", "it is broken", "it needs at least"], strict=True):
        assert cause in client.outcome
    assert lab.running() == {"a"} and lab.model("a").invocation == invocation


def test_lowering_the_limit_stops_the_extra_models_once_their_requests_have_ended(machine):
    lab = machine({"c": Settings()})
    lab.ask("a", 1)
    keep_busy(lab, "b", 4)
    stream = lab.ask("c", 100)
    lab.run(10)
    lab.set_limit(2)
    lab.run(1)
    assert lab.running() == {"b", "c"}
    lab.set_limit(1)
    lab.run(36)
    assert lab.running() == {"c"} and not stream.outcome


def test_an_edit_brings_back_a_model_whose_restart_was_lost(machine):
    lab = machine()
    lab.systemctl("start", "a")
    lab.run(10)
    lab.errors.update(pools=3, refusal=3)
    lab.edit("a", size=12)
    lab.run(10)
    assert not lab.running()
    lab.errors.clear()
    lab.edit("a", size=18)
    client = lab.ask("a", 1)
    lab.run(10)
    assert client.outcome == "served" and not lab.model("a").on_demand


@pytest.mark.parametrize("restarts_daemon", [False, True])
def test_a_start_that_is_refused_during_a_pause_does_not_unpin_the_model(machine, restarts_daemon):
    lab = machine()
    lab.systemctl("start", "a")
    lab.run(10)
    lab.command(commands.pause, lab.daemon.holds, USER_PAUSE)
    lab.run(5)
    for name in "ab":
        lab.systemctl("start", name)
    lab.run(5)
    assert not lab.running()
    if restarts_daemon:
        lab.kill_daemon()
        lab.start_daemon()
        lab.run(2)
    resumed = lab.command(commands.resume, lab.daemon.holds, USER_PAUSE)
    lab.run(10)
    assert resumed.result() == {"a": True} and lab.running() == {"a"}

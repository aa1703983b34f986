"""Placement and the ledger, which do no I/O."""

import itertools
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamad.llamacpp.demand import MIB, Checkpoints, Demand
from llamad.memory import advice, ledger
from llamad.memory.cards import AMD, NVIDIA, Card
from llamad.memory.ledger import Holding, Pool, Tenant
from llamad.memory.placement import HOST, MARGIN, Need, Search, place
from llamad.memory.room import Room
from tests.support import shapes

GIB = 1 << 30
with tempfile.TemporaryDirectory() as folder:
    EIGHT = shapes.shape(shapes.eight_billion(Path(folder, "8.gguf")))
    THREE = shapes.shape(shapes.dense(Path(folder, "3.gguf"), 28, 3072, 8192, 24, 8))
    SMALL = shapes.shape(shapes.dense(Path(folder, "s.gguf"), 12, 1024, 2048, 16, 4, trained=2048))
    EXPERTS = shapes.shape(shapes.experts(Path(folder, "e.gguf"), 24, 2048, 64, 1024))
    # Each of its checkpoints takes 157 MiB, as those of a 27B model do.
    HYBRID = shapes.shape(shapes.hybrid(Path(folder, "h.gguf")))
    HYBRID = replace(HYBRID, layers=tuple(layer._replace(state=100 * layer.state) for layer in HYBRID.layers))


def card(number, gibibytes, bandwidth=100, **more):
    return Card(
        NVIDIA, f"0000:0{number}:00.0", f"card{number}", f"c{number}", int(gibibytes * GIB), bandwidth=bandwidth, **more
    )


def ask(shape, cards, name="m", may_choose=True, sure=True, **options):
    options.setdefault("checkpoints", Checkpoints(32, is_open=True))
    return Need(name, Demand(shape, **options), tuple(cards), (400 * MIB,) * len(cards), may_choose, sure=sure)


def room_of(cards, ram=64):
    return {each.id: each.total for each in cards} | {HOST: ram * GIB}


def admit(need, enabled, pools):
    placement = ledger.decide(need, enabled, pools, [other.name for other in enabled])
    for key, holding in ledger.holdings(placement, {}).items():
        pools[key] = replace(pools[key], held=pools[key].held | {need.name: holding})
    return placement


machines = st.lists(st.tuples(st.sampled_from([2, 4, 8, 12, 24]), st.integers(0, 999)), max_size=3).map(
    lambda rows: [card(number, *row) for number, row in enumerate(rows)]
)
any_shape = st.sampled_from([EIGHT, THREE, SMALL, EXPERTS, HYBRID])
options = st.fixed_dictionaries(
    {"may_choose": st.booleans(), "sure": st.booleans()},
    optional={
        "context": st.sampled_from([512, 8192, 65536]),
        "gpu_layers": st.sampled_from([0, 10, 999]),
        "unified": st.booleans(),
        "pageable": st.booleans(),
    },
)


@given(machines, any_shape, options, st.sampled_from([4, 16, 64]))
def test_a_placement_that_fits_overcommits_nothing_and_keeps_what_was_asked(cards, shape, given, ram):
    need, room = ask(shape, cards, **given), room_of(cards, ram)
    placement = place(need, room)
    if placement.fits:
        assert all(placement.uses[key].total + MARGIN <= room[key] for key in placement.cards)
        assert placement.uses[HOST].firm + placement.uses[HOST].growth <= room[HOST]
        assert not ledger.refusal(need, placement, ledger.empty_pools(cards, ram * GIB))
    assert bool(placement.cards) == bool(cards)
    assert given["may_choose"] or placement.cards == [each.id for each in cards]
    assert ("ctx-size" in placement.options) == ("context" not in given)
    assert "context" in given or placement.context <= min(32768, shape.trained)
    if "gpu_layers" in given:
        assert not placement.spill and "n-gpu-layers" not in placement.options
    elif cards:  # no layer leaves the cards in silence
        assert bool(placement.spill) >= (placement.gpu_layers < placement.layers or "n-cpu-moe" in placement.options)
    if not given["sure"]:
        assert placement.options.keys() <= {"ctx-size", "cache-ram", "ctx-checkpoints"}
        assert not ledger.refusal(need, placement, ledger.empty_pools(cards, ram * GIB))


@given(machines, any_shape, st.sampled_from([4096, 16384]))
def test_auto_takes_the_fastest_card_that_fits_before_it_splits(cards, shape, context):
    room = room_of(cards)
    alone = [each for each in cards if place(ask(shape, [each], context=context, gpu_layers=999), room).fits]
    placement = place(ask(shape, cards, context=context), room)
    if alone:
        (chosen,) = (each for each in alone if [each.id] == placement.cards)
        assert chosen.bandwidth == max(each.bandwidth for each in alone) and not placement.spill


@given(machines, any_shape)
def test_an_open_context_is_the_largest_that_fits(cards, shape):
    placement = place(ask(shape, cards), room_of(cards))
    if placement.fits and not placement.spill and placement.context < min(32768, shape.trained):
        assert not place(ask(shape, cards, context=placement.context + 1024, gpu_layers=999), room_of(cards)).fits


@settings(max_examples=40)
@given(machines, st.lists(any_shape, min_size=2, max_size=3))
def test_enabled_models_get_the_same_whatever_the_start_order(cards, chosen):
    enabled = [ask(shape, cards, f"m{number}") for number, shape in enumerate(chosen)]
    outcomes = []
    for order in itertools.permutations(enabled):
        pools = ledger.empty_pools(cards, 64 * GIB)
        outcomes.append({need.name: admit(need, enabled, pools) for need in order})
        if all(placement.fits for placement in outcomes[-1].values()):
            assert all(pools[each.id].free >= 0 for each in cards)
    if all(placement.fits for placement in ledger.plan_together(enabled, room_of(cards)).values()):
        assert all(outcome == outcomes[0] for outcome in outcomes)


def test_twins_share_a_card_evenly_and_a_guest_leaves_them_room():
    cards = [card(0, 12)]
    twins = [ask(THREE, cards, name) for name in "ab"]
    planned = ledger.plan_together(twins, room_of(cards))
    assert 4096 < planned["a"].context < 32768 and abs(planned["a"].context - planned["b"].context) <= 2048
    guest = ask(THREE, cards, "guest")
    alone = ledger.decide(guest, [], ledger.empty_pools(cards, 64 * GIB))
    beside = ledger.decide(guest, [ask(THREE, cards, "a", context=32768)], ledger.empty_pools(cards, 64 * GIB))
    assert beside.context < alone.context == 32768


def test_an_integrated_card_is_the_last_resort_and_shares_the_hosts_memory():
    apu = replace(card(9, 100, 999), vendor=AMD, integrated=True, shared=True)
    small = card(0, 4)
    assert place(ask(EIGHT, [apu, small]), room_of([apu, small])).cards == ["c0"]
    roomy, tight = (place(ask(EIGHT, [apu]), room_of([apu], ram)) for ram in (128, 10))
    assert roomy.uses[HOST].shared == roomy.uses["c9"].total
    assert tight.context < roomy.context == 32768 and tight.uses[HOST].firm <= 10 * GIB


def test_mismatched_cards_are_split_by_what_each_can_hold():
    cards = [card(0, 4, 224), card(1, 8, 320)]
    placement = place(ask(EIGHT, cards), room_of(cards))
    fast, slow = map(int, placement.options["tensor-split"].split(","))
    assert (placement.cards, fast + slow, placement.spill) == (["c1", "c0"], 33, "") and fast > 2 * slow


def test_experts_leave_the_card_before_layers_do():
    placement = place(ask(EXPERTS, [card(0, 4)]), room_of([card(0, 4)]))
    assert 0 < int(placement.options["n-cpu-moe"]) < 24 and placement.gpu_layers == 25 and placement.context == 32768


def test_a_refusal_has_the_numbers_and_the_holders():
    need = ask(EIGHT, [card(0, 12)], gpu_layers=999, context=8192)
    pools = {"c0": Pool("card0", 12 * GIB, GIB, {"qwen": Holding(6 * GIB, 6 * GIB)}), HOST: Pool("RAM", 64 * GIB)}
    assert ledger.refusal(need, ledger.decide(need, [], pools), pools) == (
        "it needs at least 8.1 GiB, but card0 has 5.0 GiB free of 12.0 GiB (held by qwen 6.0 GiB, other programs "
        "1.0 GiB); stop a model, or see `llamad fit m`"
    )


def test_a_reservation_outlasts_an_idle_card_and_a_prompt_cache_blocks_nobody():
    moved_out = Tenant("a", {"c0": Holding(6 * GIB, 6 * GIB)}, {"c0": 0})
    assert ledger.pool("card0", "c0", 8 * GIB, GIB, [moved_out]).free == GIB
    caching = Tenant("a", {HOST: Holding(10 * GIB, 2 * GIB)}, {HOST: 3 * GIB})
    pools = {HOST: ledger.pool("RAM", HOST, 16 * GIB, 4 * GIB, [caching])}
    assert (pools[HOST].free, pools[HOST].within_reach) == (5 * GIB, 12 * GIB)
    need = ask(EIGHT, [], context=8192, pageable=False)
    placement = ledger.decide(need, [], pools)
    assert placement.options["cache-ram"] == "0" and not ledger.refusal(need, placement, pools)


def test_the_fixes_come_cheapest_first_and_each_is_enough():
    cards = [card(0, 12)]
    need, room = ask(EXPERTS, cards, context=32768, batch=2048), {"c0": 10.65 * GIB, HOST: 64 * GIB}
    demand, search = need.demand, Search(need, room)
    fixes = advice.fixes(need, demand, room)
    kinds = ["less context", "a q8_0 cache", "experts on the CPU", "fewer layers on the GPU", "a smaller quant"]
    assert not search.fits(demand) and [fix.partition(":")[0] for fix in fixes] == kinds
    for fix, field in zip([fixes[0], *fixes[2:4]], ["context", "cpu_experts", "gpu_layers"], strict=True):
        assert search.fits(replace(demand, **{field: int(re.search(r"= (\d+)", fix)[1])}))


def test_a_stopped_enabled_model_pushes_no_other_to_the_cpu():
    cards = [card(0, 12)]
    big, small = ask(EIGHT, cards, "big"), ask(THREE, cards, "small")
    pools = ledger.empty_pools(cards, 64 * GIB)
    assert ledger.decide(small, [big, small], pools, ["big"]).spill
    assert not ledger.decide(small, [big, small], pools).spill


def test_neither_a_full_host_nor_an_unused_card_shrinks_a_cache_on_a_card():
    cards = [card(0, 24), card(1, 24)]
    need = ask(THREE, cards, may_choose=False, split=(1, 0))
    assert place(need, {"c0": 24 * GIB, "c1": 0, HOST: -GIB}).context == 32768


def test_checkpoints_are_held_to_the_ram_that_there_is_unless_the_user_counted_them():
    cards = [card(0, 24)]
    roomy, usual, tight = (place(ask(HYBRID, cards), room_of(cards, ram)) for ram in (128, 32, 2))
    assert [each.options.get("ctx-checkpoints") for each in (roomy, usual, tight)] == [None, "16", "4"]
    assert roomy.checkpoint_bytes // GIB == 19 and tight.fits and tight.context == 32768
    assert [each.uses[HOST].checkpoints == each.checkpoint_bytes for each in (roomy, usual, tight)] == [
        True,
        True,
        False,
    ]
    own = place(ask(HYBRID, cards, checkpoints=Checkpoints(32)), room_of(cards, 32))
    assert "ctx-checkpoints" not in own.options and own.checkpoint_bytes == roomy.checkpoint_bytes
    dense = place(ask(THREE, cards), room_of(cards, 2))
    assert "ctx-checkpoints" not in dense.options and not dense.uses[HOST].checkpoints


@pytest.mark.parametrize("checkpoints", [Checkpoints(32, is_open=True), Checkpoints(64)])
def test_checkpoints_that_might_fill_the_ram_do_not_make_a_small_model_evict_their_owner(checkpoints):
    cards = [card(0, 24)]
    pools, small = ledger.empty_pools(cards, 4 * GIB), ask(SMALL, cards, "small")
    admit(ask(HYBRID, cards, "chat", checkpoints=checkpoints, slots=8), [], pools)
    assert Room({"small": small}, [], {"small": pools}, ["chat"]).is_enough("small", frozenset())

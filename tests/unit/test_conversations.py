"""Chains of digests, and the choices that are made from them."""

import asyncio
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamad.control.conversations import (
    DONE,
    DUE,
    LEAST_TOKENS,
    goes_on_from,
    is_replaced_by,
    reusable_tokens,
    shared_digests,
)
from llamad.daemon.conversations.store import ConversationStore, Saved
from llamad.gateway import chains
from llamad.gateway.figures import figures_in
from llamad.layout import Layout
from llamad.llamacpp.server import Slot
from llamad.policy.keeping import best_for, is_worth_restoring, locate

MESSAGES = st.lists(st.builds(lambda text, times: text * times, st.text(max_size=9), st.integers(1, 400)), max_size=5)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["content", "data", "text"]), inner),
    max_leaves=6,
)
FIELDS = [
    "messages",
    "input",
    "prompt",
    "input_prefix",
    "input_extra",
    "system",
    "instructions",
    "tools",
    "n",
    "id_slot",
]


def chain(texts=(), owner="", **fields):
    fields = fields or {"messages": [{"role": "user", "content": text} for text in texts]}
    return chains.prompt_in(json.dumps(fields).encode(), owner).chain


def conversation(texts, reply=0):
    return {"chain": (found := chain(texts)), "prompt_tokens": found["sizes"][-1] // 4, "reply_tokens": reply}


@given(MESSAGES.filter(bool), MESSAGES, MESSAGES)
def test_two_branches_share_their_common_messages_and_only_for_one_owner(start, one, other):
    common, first, second = chain(start), chain([*start, "a", *one]), chain([*start, "b", *other])
    assert goes_on_from(first, common) and not goes_on_from(common, first) and not goes_on_from(first, second)
    assert shared_digests(first, second) == shared_digests(second, first) == len(common["digests"])
    assert shared_digests(chain(start, owner="ann"), common) == 0


@given(st.text(min_size=1, max_size=9), st.integers(130, 900), st.text(max_size=300))
def test_a_longer_plain_prompt_goes_on_from_a_shorter_one(text, times, more):
    assert goes_on_from(chain(prompt=text * times + more), chain(prompt=[text * times]))


def test_what_clients_change_from_turn_to_turn_does_not_count():
    plain = {"role": "assistant", "content": "Yes"}
    marked = {"content": [{"type": "text", "text": "Yes", "cache_control": {"type": "ephemeral"}}], "role": "assistant"}
    assert chain(messages=[plain], seed=1) == chain(messages=[marked | {"reasoning_content": "Hm"}], seed=2)


@given(st.dictionaries(st.sampled_from(FIELDS), JSON), st.sampled_from(["utf-8", "utf-8-sig"]))
def test_any_body_gets_a_chain_or_none_and_stays_the_same_but_for_its_slot(fields, encoding):
    body = f" {json.dumps(fields)}\r\n".encode(encoding)
    prompt = chains.prompt_in(body, "")
    if prompt.chain["digests"] or not prompt.takes_many:
        assert json.dumps(json.loads(chains.in_slot(body, 3))) == json.dumps(fields | {"id_slot": 3})


@pytest.mark.parametrize("more", [{"lora": [{"id": 0}]}, {"cache_prompt": False}, {"prompt": ["a", "b"]}])
def test_a_request_that_is_not_one_conversation_has_no_chain(more):
    assert chain(prompt="a" * 200)["digests"] and not chain(**{"prompt": "a" * 200} | more)["digests"]


def test_a_chain_is_bounded():
    assert len(chain(prompt="a" * 5_000_000)["digests"]) == chains.MAX_DIGESTS
    assert chains.prompt_in(b'{"messages": [%s%s]}' % (b"[" * 990, b"]" * 990), "").takes_many


def test_the_closest_conversation_wins_and_then_the_smallest():
    system, question = "s" * 9000, "q" * 900
    short, long = conversation([system, "x" * 900]), conversation([system, "y" * 90_000])
    own = conversation([system, question], reply=500)
    assert best_for(chain([system, question, "a", "b"]), [short, own, long]) is own
    assert best_for(chain([system, "new"]), [long, short]) is short
    assert best_for(chain(["other"]), [long, short]) is None
    assert not is_replaced_by(own, chain([system, "new"])) and is_replaced_by(own, chain([system, question]))
    assert not is_worth_restoring(short, long, chain([system, "new"]), on_a_card=False)


def test_title_requests_share_their_instructions():
    assert reusable_tokens(conversation(["t" * 600 + "x" * 300]), chain(["t" * 600 + "y" * 300])) > LEAST_TOKENS


def test_a_card_restores_only_what_is_mostly_of_use():
    saved, request = conversation(["s" * 1000, "x" * 240_000]), chain(["s" * 1000, "new"])
    assert reusable_tokens(saved, request) > LEAST_TOKENS
    assert [is_worth_restoring(saved, None, request, on_a_card=card) for card in (False, True)] == [True, False]


@given(
    st.lists(st.tuples(st.none() | st.integers(0, 4), st.none() | st.integers(1, 4), st.booleans()), max_size=6),
    st.lists(st.tuples(st.integers(1, 4), st.sampled_from(["idle", "decode"])), min_size=4, max_size=4),
    st.sets(st.integers(0, 3)),
    st.sets(st.integers(0, 3)),
)
def test_an_occupant_is_found_only_where_it_can_be(beliefs, states, busy, empty):
    occupants = [
        {"number": number, "began_at": number, "slot": slot, "task": task, "is_counted": is_counted}
        | {"saving": DONE if task else DUE}
        for number, (slot, task, is_counted) in enumerate(beliefs)
    ]
    slots = [Slot(number, task, phase, 0, 512) for number, (task, phase) in enumerate(states)]
    found = locate(occupants, slots, busy, empty)
    numbers = [each["number"] for each in [*found.idle.values(), *found.running]]
    assert len(numbers) == len(set(numbers))
    for place, occupant in found.idle.items():
        assert place not in busy | empty and slots[place].phase == "idle"
        assert occupant["task"] in (None, slots[place].task)
        # Only one whose tokens can be checked may be looked for in another slot.
        assert occupant["is_counted"] or occupants[occupant["number"]]["slot"] == place


@pytest.mark.parametrize("says_length", [False, True])
def test_requests_whose_slots_the_server_chose_are_found_in_whichever_order_they_end(says_length):
    common = {"slot": None, "saving": DUE, "is_counted": True, "reply_tokens": 0}
    short, long = common | {"began_at": 2, "prompt_tokens": 100}, common | {"began_at": 1, "prompt_tokens": 900}
    slots = [Slot(0, 7, "idle", 0, 1024, 900), Slot(1, 8, "idle", 0, 1024, 100)]
    found = locate([short, long], slots if says_length else [slot._replace(filled=None) for slot in slots], [], [])
    assert {place: each["prompt_tokens"] for place, each in found.idle.items()} == {0: 900, 1: 100}


@pytest.mark.parametrize(
    "ending",
    [
        '"usage":{"prompt_tokens":35,"completion_tokens":5},"timings":{"cache_n":34,"prompt_n":1,"predicted_n":5}',
        '"usage":{"completion_tokens":5,"prompt_tokens":35,"prompt_tokens_details":{"cached_tokens":34}}',
        '"usage":{"cache_read_input_tokens":34,"input_tokens":1,"output_tokens":5}',
        '"usage":{"input_tokens":35,"output_tokens":5,"input_tokens_details":{"cached_tokens":34}}',
    ],
)
def test_each_api_gives_the_same_figures(ending):
    assert figures_in(b"", ending.encode())[:3] == (1, 34, 5)


def test_the_oldest_move_to_disk_so_that_a_new_one_fits_into_ram(tmp_path):
    async def main(runtime):
        layout = Layout(tmp_path, tmp_path, tmp_path, Path(runtime), tmp_path, systemd=False)
        limits = SimpleNamespace(config={"max-size": 1000, "disk-writes": 150})
        store = ConversationStore(layout, limits)
        store.prepare("a")
        layout.contexts("a").mkdir(parents=True)
        for number in range(3):
            store.note_used(saved := Saved("a", "", True, conversation(["x"]), size=100))
            (layout.ram_contexts("a") / saved.name).write_text(str(number) * 100)
        new = Saved("a", "", False, conversation(["y"]), size=100)
        assert await store.make_room_in_ram(new, 300, [saved]) and store.ram_bytes() == 300
        assert await store.make_room_in_ram(new, 300, []) and store.ram_bytes() == 200
        assert not await store.make_room_in_ram(new, 200, [])  # the day's writes are used up, and nothing is lost
        oldest, *rest = ConversationStore(layout, limits).saved
        assert len(rest) == 2 and (layout.contexts("a") / oldest.name).read_text() == "0" * 100

    with tempfile.TemporaryDirectory(dir="/dev/shm") as runtime:
        asyncio.run(main(runtime))

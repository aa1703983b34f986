"""Rates, counters, metrics, and what is kept out of the dashboard's log."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from llamad.control.metrics import exposition
from llamad.daemon.observe.tally import Tally
from llamad.llamacpp.log import logs_prompts, without_prompts
from llamad.llamacpp.rates import Reading, decode_rates, decode_total, follow_prefill
from llamad.llamacpp.server import Slot, _slot
from tests.support import scenes
from tests.support.fixtures import build_of


def test_a_rate_needs_the_same_request_at_both_times():
    before = Reading(10, [Slot(0, 7, "decode", 5, 9), Slot(1, 8, "decode", 5, 9), Slot(2, 9, "prefill", 0, 9)])
    now = Reading(12, [Slot(0, 7, "decode", 45, 9), Slot(1, 11, "decode", 50, 9), Slot(2, 9, "decode", 3, 9)])
    assert decode_rates(before, now) == {0: 20}


def test_a_reused_slot_in_prefill_shows_no_old_count():
    token = {"has_next_token": False, "n_decoded": 120}
    for shape in (token, [token]):
        slot = _slot({"id": 0, "n_ctx": 9, "is_processing": True, "id_task": 3, "next_token": shape})
        assert (slot.phase, slot.decoded) == ("prefill", 0)


def test_requests_between_two_readings_are_counted():
    def counters(tokens, seconds):
        return {"generated_tokens": tokens, "generated_seconds": seconds}

    idle = [Slot(0, 1, "idle", 0, 9)]
    assert decode_total(Reading(0, idle, counters(100, 1)), Reading(2, idle, counters(130, 1.5)), {}) == 60
    before = Reading(0, [Slot(0, 7, "decode", 5, 9), Slot(1, 8, "decode", 90, 9)], counters(0, 0))
    now = Reading(2, [Slot(0, 7, "decode", 45, 9), Slot(1, 12, "idle", 0, 9)], counters(90 + 4 + 6, 3))
    assert decode_total(before, now, decode_rates(before, now)) == 20 + (4 + 6) / 2
    assert decode_total(None, now, {}) is None and decode_total(None, Reading(0, idle), {}) == 0


def test_a_prefill_rate_stands_between_batches_and_ends_with_its_request():
    rates, state = [], {}
    for step, (task, done) in enumerate([(1, 0), (1, 512), (1, 512), (1, 1024), (1, 1024), (2, 1024)]):
        state = follow_prefill(state, Reading(step * 2, [Slot(0, task, "prefill", 0, 9, done, done)]))
        rates.append(state[0].rate)
    assert rates == [None, None, None, 128, 128, None]


@given(st.lists(st.lists(st.integers(0, 1000), min_size=1, max_size=5), max_size=6))
def test_counters_add_up_over_restarts_and_never_fall(runs):
    tally, seen = Tally(), [0]
    for invocation, steps in enumerate(runs):
        for end in range(len(steps)):
            tally.update(str(invocation), {"tokens": sum(steps[: end + 1])})
            seen.append(tally.totals()["tokens"])
    assert seen == sorted(seen) and seen[-1] == sum(map(sum, runs))


def test_a_late_reading_changes_nothing_and_a_server_that_slept_counts_on():
    tally, asked_early = Tally(), time.monotonic()
    tally.update("one", {"tokens": 100_050}, time.monotonic())
    tally.update("one", {"tokens": 100_000}, asked_early)
    tally.update("one", {"tokens": 100_000})
    assert tally.totals() == {"tokens": 100_050}
    tally.update("one", {"tokens": 7}, time.monotonic() + 1)
    assert tally.totals() == {"tokens": 100_057}


def test_metrics_are_labelled_and_leave_out_what_is_not_known():
    status = scenes.two_cards(5)
    status["gpus"][0]["name"] = 'a "card"\n\\'
    samples = [
        sample for family in text_string_to_metric_families(exposition(status).decode()) for sample in family.samples
    ]

    def values(name, label):
        return {sample.labels[label]: sample.value for sample in samples if sample.name == name}

    assert values("llamad_gpu_power_watts", "name") == {'a "card"\n\\': 171}
    assert values("llamad_model_vram_bytes", "gpu") == {"GPU-0": 5 << 30, "GPU-1": 3 << 30}
    assert values("llamad_model_generated_tokens_total", "model") == {"qwen": 9100}
    assert values("llamad_model_slots_busy", "model") == {"embed": 0, "qwen": 2}


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("0.00.012.096 I srv    load_model: loading model '/srv/m.gguf'", ...),
        ("slot      release: id  0 | task 3 | stop processing: n_tokens = 20", ...),
        ("       eval time =  10.00 ms /  5 tokens", ...),
        ('srv    operator(): got exception: {"error":"last read: SECRET"}', "srv    operator(): got exception: …"),
        ("0.09.012.096 W chat_parse: unparsed output: SECRET", "0.09.012.096 W chat_parse: unparsed output: …"),
        (
            "srv  handle_media: loading image from local file '/SECRET'",
            "srv  handle_media: loading image from local file …",
        ),
        ("W common_chat_parse: unparsed output: SECRET", None),
        ("patient_name: SECRET", None),
        ("Failed my exam, SECRET", None),
        (
            "slot process_toke: id 0 | task 1 | next token: 42 ' SECRET'",
            "slot process_toke: id 0 | task 1 | next token: 42 …",
        ),
        ("user: SECRET", None),
        ("srv  log_server_r: request: GET /slots 127.0.0.1 200", None),
    ],
)
def test_no_quoted_text_reaches_the_log_view(line, shown):
    assert without_prompts(line) == (line if shown is ... else shown)


def test_a_verbose_server_is_known_by_its_own_levels():
    old = build_of("-lv, --verbosity, --log-verbosity N", "-v, --verbose, --log-verbose")
    new = build_of("-lv, --verbosity, --log-verbosity N | - 3: info - 4: trace - 5: debug")
    assert [logs_prompts({"log-verbosity": level}, {}, new) for level in "45"] == [False, True]
    assert logs_prompts({"log-verbosity": "1"}, {}, old) and logs_prompts({"log-verbose": "true"}, {}, old)
    assert not logs_prompts({}, {}, old)

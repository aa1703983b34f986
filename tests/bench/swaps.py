"""What a conversation costs when its model is swapped out between turns, beside the peers."""

import json
import random
import time
from statistics import median

from peers import Floor, Llamad, Ollama, Router
from timing import row, timed

WORDS = """harbour lantern keeper winter morning letter garden window river market bridge engine village mountain
captain doctor teacher station kitchen forest island castle summer evening picture journey stranger promise
finds builds carries watches follows repairs remembers opens paints sells quiet bright heavy narrow ancient"""
PAUSE = 0.5
chance = random.Random(1)


def text(words):
    """No two are alike, so nothing is reused but a conversation's own past."""
    return " ".join(chance.choices(WORDS.split(), k=words)) + "."


def turn(peer, model, messages, question, tokens):
    messages.append({"role": "user", "content": question})
    reply = json.loads(peer.chat(model, messages, tokens).read())
    messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
    return reply["usage"]["prompt_tokens"]


def coming_back():
    """Ten turns with a, and a short question for b before each but the first. A reply from a is its first token."""
    returns, totals, opening = [], [], text(3180)
    questions = [(text(12), text(20)) for _ in range(9)]
    for peer in everyone:
        messages, times, began = [], [], time.perf_counter()
        length = turn(peer, "a", messages, opening, 8)
        for aside, question in questions:
            turn(peer, "b", [], aside, 8)
            time.sleep(PAUSE)
            times.append(timed(turn, peer, "a", messages, question, 1) / 1000)
        returns.append(median(times))
        totals.append(time.perf_counter() - began - PAUSE * len(questions))
    return length, returns, totals


def taking_turns():
    """One history, which goes to a and b in turn, as between an agent's planner and its coder."""
    questions, totals = [text(3180), *(text(30) for _ in range(9))], []
    for peer in everyone:
        messages, began = [], time.perf_counter()
        for number, question in enumerate(questions):
            turn(peer, "ab"[number % 2], messages, question, 24)
        totals.append(time.perf_counter() - began)
    return totals


def one_offs():
    times = {"": [], "keep-context = false\n": []}
    for _ in range(4):
        for settings, found in times.items():
            llamad.unload()
            llamad.configure(settings)
            for number in range(12):
                found.append(timed(turn, llamad, "ab"[number % 2], [], text(10 + number % 3 * 60), 8))
                time.sleep(0.3)
            del found[-12:-10]  # a start, and a swap with no history
    return [sum(found) / len(found) for found in times.values()]


everyone = llamad, *_ = Llamad(), Router(), Ollama(), Floor()
length, times, totals = coming_back()
row(f"Back to {length:,} tokens, to the first token", *(f"{seconds:.2f} s" for seconds in times))
row("Ten turns, with another model asked in between", *(f"{seconds:.1f} s" for seconds in totals))
row("Ten turns that two models take in turn", *(f"{seconds:.1f} s" for seconds in taking_turns()))
for each in everyone:
    each.close()
kept, plain = one_offs()
print(f"\nOne-off prompts with a swap each: {kept:.0f} ms, and {plain:.0f} ms with `keep-context = false`.")

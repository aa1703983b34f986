"""What the gateway adds to a request, a token, a start and a swap, beside its peers."""

import json
import random
import time
from statistics import median

from peers import Bare, Llamad, Ollama, Router
from timing import ROUNDS, row, timed

HELLO = [{"role": "user", "content": "Hi"}]
STORY = [{"role": "user", "content": "Write a very long story about a lighthouse keeper, in ten chapters."}]


def conversation(size):
    """Many turns of code and prose, with the quotes and newlines that make JSON slow."""
    chance, turns = random.Random(size), []
    words = ["the", "model", '"name":', "def", "return\n", "naïve", "{", "}", "lighthouse", "\t", "value,"]
    while len(json.dumps(turns)) < size:
        turns.append({"role": "user", "content": " ".join(chance.choices(words, k=min(size // 40, 300)))})
    return turns


def in_turns(peers, action, rounds, before=lambda peer: None):
    """So that all see the same noise."""
    times = {peer: [] for peer in peers}
    for number in range(rounds):
        for peer in peers:
            before(peer)
            times[peer].append(timed(action, peer, number))
    return {peer: median(found) for peer, found in times.items()}


def added_latency(size):
    """To /tokenize, which parses the whole body and does little else. Ollama has no such route, so it gets a chat."""
    unused = {"unused": conversation(size)}
    body = json.dumps(unused | {"content": "Hi", "model": "a"}).encode()
    pause = lambda peer: time.sleep(0.002)  # noqa: E731
    quick = in_turns([bare, llamad, router], lambda peer, _: peer.post("/tokenize", body).read(), 600, pause)
    chat = in_turns([bare, ollama], lambda peer, _: peer.chat("a", HELLO, 1, **unused).read(), 60)
    return [f"{times[peer] - times[bare]:.2f} ms" for peer, times in [(llamad, quick), (router, quick), (ollama, chat)]]


def added_to_a_long_chat(*, goes_on):
    """The server refuses this chat as soon as it has parsed it, so that its own work does not drown the difference."""
    turns = [{"role": "user", "content": "", "unread": turn["content"]} for turn in conversation(400_000)]
    if goes_on:
        llamad.chat("a", turns, 1).read()
    body = json.dumps({"model": "a", "messages": turns, "tool_choice": "wrong"}).encode()
    send = lambda peer, _: peer.post("/v1/chat/completions", body, is_refused=True).read()  # noqa: E731
    times = in_turns([bare, llamad, router], send, 300, lambda peer: time.sleep(0.002))
    return [f"{times[peer] - times[bare]:.2f} ms" for peer in (llamad, router)]


def cpu_per_token():
    """In mid-stream, and over a whole request, which adds what its beginning and its end cost."""
    middle, whole = ({peer: [] for peer in managers} for _ in range(2))
    for _ in range(7):
        for peer in managers:
            pids, marks = peer.pids(), []
            before = cpu_seconds(pids)
            reply = peer.chat("a", STORY, 300, stream=True, ignore_eos=True)
            for tokens, _ in enumerate((line for line in reply if line.startswith(b"data: ")), 1):
                if tokens % 20 == 10:
                    marks.append(cpu_seconds(pids))
            time.sleep(0.3)  # for what it does after the reply
            whole[peer].append((cpu_seconds(pids) - before) / tokens)
            middle[peer].append((marks[-1] - marks[0]) / (len(marks) - 1) / 20)
    return [[f"{median(costs[peer]) * 1e6:.0f} µs" for peer in managers] for costs in (middle, whole)]


def cpu_seconds(pids):
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)  # clock_getcpuclockid


def over_bare(times):
    return [f"{times[peer]:.0f} ms ({times[peer] - times[bare]:+.0f})" for peer in managers] + [f"{times[bare]:.0f} ms"]


def settle(peer):
    time.sleep(0.3)


bare = Bare()
managers = llamad, router, ollama = Llamad(), Router(), Ollama()
everyone = [bare, *managers]
for each in everyone:
    each.chat("a", HELLO, 1).read()
row("Added latency, 1 KB body", *added_latency(1000), "")
row("Added latency, 400 KB body", *added_latency(400_000), "")
row("Added latency, a new 400 KB chat", *added_to_a_long_chat(goes_on=False), "", "")
row("Added latency, a 400 KB chat that goes on", *added_to_a_long_chat(goes_on=True), "", "")
for what, costs in zip(("in mid-stream", "over a whole request"), cpu_per_token(), strict=True):
    row(f"CPU for a token, {what}", *costs, "")
row("Memory after that load", *(f"{peer.resident():.0f} MiB" for peer in managers), "")
swaps = in_turns(everyone, lambda peer, number: peer.chat("ba"[number % 2], HELLO, 1).read(), ROUNDS, settle)
row("Swap, to the first token", *over_bare(swaps))
starts = in_turns(
    everyone, lambda peer, _: peer.chat("a", HELLO, 1).read(), ROUNDS, lambda peer: (peer.unload(), settle(peer))
)
row("Cold start, to the first token", *over_bare(starts))
for each in everyone:
    each.close()

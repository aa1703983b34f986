"""A household's conversations over two models with room for one, beside the peers. Also what keeping them costs."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from peers import Bare, Floor, Llamad, Ollama, Router
from timing import row, run, timed

WORDS = """harbour lantern keeper winter morning letter garden window river market bridge engine village mountain
captain doctor teacher station kitchen forest island castle summer evening picture journey stranger promise
finds builds carries watches follows repairs remembers opens paints sells quiet bright heavy narrow ancient"""
CONVERSATIONS, OPENING_WORDS, REPLY_TOKENS, PAUSE = 6, 2950, 16, 0.5
chance = random.Random(1)


def text(words):
    """No two are alike, so nothing is reused but a conversation's own past."""
    return " ".join(chance.choices(WORDS.split(), k=words)) + "."


class Home:
    """The same people, chatting through one peer."""

    def __init__(self, peer):
        self.peer, self.histories = peer, {}
        self.waits, self.read, self.seconds = [], [], 0

    def ask(self, who, messages, tokens=REPLY_TOKENS):
        """Return the reply, the seconds until its first token, and how many tokens were read, if the peer says."""
        began, wait, said, read = time.perf_counter(), None, "", None
        for line in self.peer.chat_as(who, "ab"[who % 2], messages, tokens, stream=True):
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                wait = wait or time.perf_counter() - began
                said += "".join(choice["delta"].get("content") or "" for choice in event["choices"])
                read = event.get("timings", {}).get("prompt_n", read)
        self.seconds += time.perf_counter() - began
        return said, wait, read

    def turn(self, who, question):
        """With no question, the last answer is regenerated. As in a chat front end, a title is asked for after it."""
        history = self.histories.setdefault(who, [])
        history[:] = [*history, {"role": "user", "content": question}] if question else history[:-1]
        said, wait, read = self.ask(who, history)
        history.append({"role": "assistant", "content": said})
        self.waits.append(wait)
        self.read.append(read)
        about = " ".join(message["content"][:300] for message in history[-2:])
        self.ask(who + CONVERSATIONS, [{"role": "user", "content": f"Write a title for this chat: {about}"}], 8)

    def begin(self, openings):
        for who, opening in enumerate(openings):
            self.turn(who, opening)

    def start_counting(self):
        self.waits, self.read, self.seconds = [], [], 0


def follow_up(homes, rounds):
    """Everybody asks once in each round, in a random order, and one regenerates. The peers take turns."""
    turns = [(who, text(20)) for _ in range(rounds) for who in chance.sample(range(CONVERSATIONS), CONVERSATIONS)]
    turns.insert(len(turns) // 2, (turns[0][0], None))
    for home in homes:
        home.start_counting()
    for turn in turns:
        for home in homes:
            time.sleep(PAUSE)
            home.turn(*turn)
    return len(turns)


def ask_once(model, prompt):
    return timed(lambda: llamad.chat(model, [{"role": "user", "content": prompt}], 1).read())


def returns_with_few_and_many_kept():
    """Two conversations of one model take turns, so each request saves one and restores the other."""
    prompts, found = [text(600), text(600)], []
    for prompt in prompts:
        ask_once("a", prompt)
    for more in (0, 48):
        for _ in range(more):
            ask_once("a", text(70))
        found.append(median(ask_once("a", prompts[number % 2]) for number in range(41)))
        found.append(json.loads(run("llamad", "status", "--json", "a"))["models"][0]["kept_contexts"])
    return found


def one_offs():
    prompts = [text(10 + number % 3 * 60) for number in range(42)]
    times = [[ask_once(model, prompt) for model in "ab"] for prompt in prompts][2:]
    return [sum(column) / len(column) for column in zip(*times, strict=True)]


class TwoServers:
    """Both models loaded, each as a bare server with its own prompt cache."""

    def __init__(self):
        self.servers = {"a": Bare(port=8996), "b": Bare(port=8997)}

    def chat_as(self, who, model, *arguments, **more):
        return self.servers[model].chat(model, *arguments, **more)


llamad, both = Llamad(), TwoServers()
everyone = ours, *_ = [Home(peer) for peer in (llamad, Router(), Ollama(), Floor())]
unswapped, openings = Home(both), [text(OPENING_WORDS) for _ in range(CONVERSATIONS)]
with ThreadPoolExecutor(2) as pool:  # this is not timed
    list(pool.map(lambda home: home.begin(openings), [*everyone, unswapped]))
count = follow_up(everyone, rounds=2)
row("A household: the wait for a follow-up", *(f"{median(home.waits):.2f} s" for home in everyone))
row(f"All {count} follow-ups, with their titles", *(f"{home.seconds:.0f} s" for home in everyone))
print(f"\nThe most tokens that llamad read for a follow-up: {max(ours.read)}.")
for home in everyone[1:]:
    home.peer.close()

llamad.configure(loaded=2)
follow_up([ours, unswapped], rounds=1)  # so that both have loaded both models
follow_up([ours, unswapped], rounds=4)
print(f"With no swap: {ours.seconds:.1f} s, and {unswapped.seconds:.1f} s on bare servers with their prompt caches.")
for server in both.servers.values():
    server.close()

llamad.configure(loaded=2, not_keeping="ab")  # which deletes what is kept
llamad.configure(loaded=2, not_keeping="b")
few, few_kept, many, many_kept = returns_with_few_and_many_kept()
print(f"A return with {few_kept} kept: {few:.0f} ms. With {many_kept} kept: {many:.0f} ms.")
print("One-off prompts: {:.0f} ms, and {:.0f} ms with `keep-context = false`.".format(*one_offs()))

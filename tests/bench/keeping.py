"""What keeping conversations costs where it gains nothing, and how it grows with their number."""

import json
from statistics import median

from homes import Home, begin, follow_up, text
from peers import Bare, Llamad
from timing import run, timed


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
    times = [[ask_once(model, prompt) for model in "ab"] for prompt in prompts][2:]  # the first two load and warm up
    return [sum(column) / len(column) for column in zip(*times, strict=True)]


class TwoServers:
    """Both models loaded, each as a bare server with its own prompt cache."""

    def __init__(self):
        self.servers = {"a": Bare(port=8996), "b": Bare(port=8997)}

    def chat_as(self, who, model, *arguments, **more):
        return self.servers[model].chat(model, *arguments, **more)


llamad, both = Llamad(), TwoServers()
llamad.configure(loaded=2)
begin(homes := [Home(llamad), Home(both)])
follow_up(homes, rounds=6)
print("\nWith no swap: {:.1f} s, and {:.1f} s on bare servers.".format(*(home.seconds for home in homes)))
for server in both.servers.values():
    server.close()

llamad.configure(loaded=2, not_keeping="ab")  # which deletes what is kept
llamad.configure(loaded=2, not_keeping="b")
few, few_kept, many, many_kept = returns_with_few_and_many_kept()
print(f"A return with {few_kept} kept: {few:.0f} ms. With {many_kept} kept: {many:.0f} ms.")
print("One-off prompts: {:.0f} ms, and {:.0f} ms with `keep-context = false`.".format(*one_offs()))

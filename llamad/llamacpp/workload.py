"""One request that shows a server's speed. No two are alike, or they would time a cache or a draft's memory."""

import itertools
import random
import time
from typing import NamedTuple

from llamad.llamacpp.server import NoAnswer, Server

DECODED_TOKENS = 128
_PEOPLE = "baker pilot nurse farmer tailor judge miner sailor teacher painter chemist driver gardener clerk".split()  # noqa: SIM905
_DEEDS = "repaired sold borrowed painted measured lost described ordered hid weighed cleaned copied moved".split()  # noqa: SIM905
_THINGS = "ladder clock map boat letter engine window basket lamp bridge recipe violin fence telescope".split()  # noqa: SIM905
_PLACES = "harbour library market station orchard workshop valley museum kitchen tower school mill".split()  # noqa: SIM905
_TASKS = ("Write a story about", "Explain in detail the history of", "Write a program that keeps track of")


class Speed(NamedTuple):
    prompt_tokens: int
    prefill: float
    decode: float | None


def _text(server: Server, tokens: int) -> str:
    """Return random text of about this many tokens."""
    pick = random.choice
    sentences = [
        f"On day {random.randrange(1000)} the {pick(_PEOPLE)} {pick(_DEEDS)} a {pick(_THINGS)} at the {pick(_PLACES)}."
        for _ in range(tokens // 10 + 1)
    ]
    has = len(server.post("/tokenize", {"content": " ".join(sentences)})["tokens"])
    return " ".join(itertools.islice(sentences, max(len(sentences) * tokens // has, 1)))


def measure(server: Server, depth: int, route: str, decoded: int = DECODED_TOKENS) -> Speed:
    """Time one request of about `depth` tokens to chat/completions, embeddings or rerank. Raises NoAnswer."""
    try:
        text, began = _text(server, depth), time.monotonic()
        if route != "chat/completions":
            body = {"input": text} if route == "embeddings" else {"query": "Who lost a map?", "documents": [text]}
            tokens = server.post(f"/v1/{route}", body)["usage"]["prompt_tokens"]
            return Speed(tokens, tokens / (time.monotonic() - began), None)
        task = f"{random.choice(_TASKS)} a {random.choice(_PEOPLE)} and a {random.choice(_THINGS)}."
        message = {"role": "user", "content": f"{text}\n\nLeave those notes aside. {task}"}
        chat = {"messages": [message], "max_tokens": decoded, "ignore_eos": True, "cache_prompt": False}
        timings = server.post(f"/v1/{route}", chat)["timings"]
        return Speed(timings["prompt_n"], float(timings["prompt_per_second"]), float(timings["predicted_per_second"]))
    except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise NoAnswer("its reply has no timings") from error

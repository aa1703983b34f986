"""People who chat as in a household, through any peer."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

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


def begin(homes):
    """Have every conversation's opening read. This is not timed, so it uses both cores."""
    openings = [text(OPENING_WORDS) for _ in range(CONVERSATIONS)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda home: [home.turn(*opening) for opening in enumerate(openings)], homes))

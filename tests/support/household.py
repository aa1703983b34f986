"""Clients of the small models with random weights, which have one token for each letter."""

import json
import random
import re
import string

SERVER = '[server]\nctx-size = 8192\nthreads = 1\nchat-template = "chatml"\ngrammar = "root ::= [a-z]+"\n'
REPLY_TOKENS = 6
# A follow-up has to read its own question, and the template's words around that.
TEMPLATE_TOKENS = 70
ROUTES = ("/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/completions", "/completion", "/infill")


def letters(count, seed):
    return "".join(random.Random(seed).choices(string.ascii_lowercase, k=count))


class Chat:
    """One conversation. `post(path, body)` returns the text of a reply."""

    def __init__(self, post, model="a", route=ROUTES[0], system="", **fields):
        self.post, self.model, self.route, self.system, self.fields = post, model, route, system, fields
        self.messages = []

    def branch(self, length=None):
        other = Chat(self.post, self.model, self.route, self.system, **self.fields)
        other.messages = self.messages[:length]
        return other

    def body(self):
        body = {"model": self.model, "max_tokens": REPLY_TOKENS, "temperature": 0} | self.fields
        text = self.system + "".join(str(message["content"]) for message in self.messages)
        if self.route == "/v1/messages":
            return body | {"system": self.system, "messages": self.messages}
        if self.route == "/v1/responses":
            items = [{"type": "message"} | message for message in self.messages]
            for item in items[1::2]:
                item["content"] = [{"type": "output_text", "text": item["content"]}]
            return body | {"instructions": self.system, "input": items, "max_output_tokens": REPLY_TOKENS}
        if self.route == "/infill":
            return body | {"input_prefix": text, "input_suffix": "end"}
        if "chat" in self.route:
            return body | {"messages": [{"role": "system", "content": self.system}, *self.messages]}
        return body | {"prompt": text}

    def say(self, text):
        """Return how many tokens the server had to read."""
        self.messages.append({"role": "user", "content": text})
        self.reply = self.post(self.route, self.body())
        is_plain = "chat" in self.route and not self.fields.get("stream")
        said = json.loads(self.reply)["choices"][0]["message"]["content"] if is_plain else "yes"
        self.messages.append({"role": "assistant", "content": said})
        found = {name: int(value) for name, value in re.findall(r'"(\w+)":(\d+)', self.reply)}
        return found["prompt_n"] if "prompt_n" in found else found["input_tokens"] - found.get("cached_tokens", 0)

    def goes_on(self):
        """Ask a short follow-up, and return whether the conversation was still there."""
        return self.say(letters(10, len(self.messages))) < 10 + TEMPLATE_TOKENS


def first_token_odds(reply):
    return {
        each["id"]: each["logprob"]
        for each in json.loads(reply)["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    }


def check_reply(chat):
    """Compare the last reply with that of the model `fresh`, which is never swapped and reads every prompt anew."""
    body = chat.branch(-1).body() | {"model": "fresh", "cache_prompt": False, "max_tokens": 1}
    ours, theirs = first_token_odds(chat.reply), first_token_odds(chat.post(chat.route, body))
    gap = max(abs(ours[token] - theirs[token]) for token in ours.keys() & theirs.keys())
    assert gap < 0.15, f"the reply is wrong, by {gap}"


def live_a_day(post, seed, steps, upsets=()):
    """Chat in a random order with the models a and b. Every turn must reuse its past, and get the right reply."""
    chance = random.Random(seed)
    system, fields = letters(200, seed), {"logprobs": True, "top_logprobs": 20}
    chats = [Chat(post, model, system=chance.choice(["", system]), **fields) for model in "aaab"]
    for chat in chats:
        chat.say(letters(250, chance.random()))
    for step in range(steps):
        chat, kind = chance.choice(chats), chance.choice(["turn", "turn", "title", "again", "branch", "upset"])
        question = letters(chance.choice([10, 150]), chance.random())
        if kind == "title":
            Chat(post, chat.model).say(f"title{chat.messages[-2]['content']}")
        elif kind == "upset" and upsets:
            chance.choice(upsets)()
        elif kind == "again":
            question = chat.messages[-2]["content"]
            del chat.messages[-2:]
        elif kind == "branch":
            chats.append(chat := chat.branch())
            question = letters(150, chance.random())
        if kind not in ("title", "upset"):
            read = chat.say(question)
            assert read < len(question) + 2 * TEMPLATE_TOKENS, f"step {step}, {kind}: {read} tokens were read"
            check_reply(chat)

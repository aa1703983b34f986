"""Reads the numbers of tokens out of a reply, whichever API it is in."""

import re
from typing import NamedTuple

_FIGURE = re.compile(rb'"([a-z_]{1,20}_(?:n|tokens|per_second))": ?(\d{1,12}(?:\.\d+)?)')


class Figures(NamedTuple):
    read: int | None  # tokens of the prompt that the server had to read
    reused: int | None
    generated: int | None
    rate: float | None


def figures_in(opening: bytes, ending: bytes) -> Figures:
    """They are at the end of a reply, and some of Anthropic's at its start. In the model's text, quotes are escaped."""
    found = {name.decode(): float(value) for name, value in _FIGURE.findall(opening[:700] + ending[-1500:])}

    def first(*names: str) -> int | None:
        return next((int(found[name]) for name in names if name in found), None)

    read = first("prompt_n")
    if read is None and (count := first("prompt_tokens", "input_tokens")) is not None:
        read = count - (first("cached_tokens") or 0)  # OpenAI's count includes those, and Anthropic's does not
    reused = first("cache_n", "cached_tokens", "cache_read_input_tokens")
    return Figures(
        read, reused, first("predicted_n", "output_tokens", "completion_tokens"), found.get("predicted_per_second")
    )

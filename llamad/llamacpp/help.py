"""The options that a llama-server lists in its --help."""

import re
from dataclasses import dataclass

# Upstream starts an entry in column 0 and ik_llama.cpp indents it a little; descriptions sit far to the right.
_ENTRY = re.compile(r" {0,12}(--?[A-Za-z][^\s,]*(?:, +--?[A-Za-z][^\s,]*)*)(?: (\S+(?: \S+)*))?(.*)")


@dataclass(frozen=True)
class Option:
    on: tuple[str, ...]  # its flags, with their dashes
    off: tuple[str, ...]  # for a switch, the flags that turn it off
    hint: str
    description: str
    section: str = ""  # the first word of the heading above it

    @property
    def arity(self) -> int:
        if not self.hint:
            return 0
        return 2 if re.fullmatch(r"[A-Z_]+ [A-Z_]+", self.hint) else 1

    @property
    def env(self) -> str | None:
        match = re.search(r"\(env: (\w+)\)", self.description)
        return match[1] if match else None


def parse_help(text: str) -> list[Option]:
    entries: list[tuple[list[str], str, list[str], str]] = []
    section = ""
    for line in text.splitlines():
        if match := _ENTRY.fullmatch(line):
            entries.append((re.split(r", +", match[1]), match[2] or "", [match[3]], section))
        elif line.startswith("----- "):
            section = line.split()[1]
        elif entries and line.startswith(" "):
            entries[-1][2].append(line)
    options = []
    for flags, hint, lines, section in entries:
        description = " ".join(" ".join(lines).split())
        if "has been removed" not in description:  # a stub that only exits 1
            first_off = len(flags) if hint else _first_negation(flags)
            options.append(Option(tuple(flags[:first_off]), tuple(flags[first_off:]), hint, description, section))
    return options


def _first_negation(flags: list[str]) -> int:
    """Return the index of the first flag that turns a switch off.

    Negations end the list, each short one before its long one: -kvo, --kv-offload, -nkvo, --no-kv-offload.
    """
    first = next((index for index, flag in enumerate(flags) if flag.startswith("--no-")), len(flags))
    while 0 < first < len(flags) and flags[first - 1].startswith("-n"):
        first -= 1
    return first

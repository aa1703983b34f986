"""The list of a launch's options, and its two carriers: config.ini and the command line."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from llamad.config.kinds import truth
from llamad.config.source import Entry
from llamad.llamacpp.build import Build
from llamad.llamacpp.requested import RequestedOptions
from llamad.llamacpp.values import Words, spell
from llamad.problems import Invalid, Problem, did_you_mean

# Within a group the order matters, and config.ini is applied in an order of its own.
ORDERED = (
    ("override-tensor", "cpu-moe", "n-cpu-moe", "n-cpu-ffn"),
    ("override-tensor-draft", "cpu-moe-draft", "n-cpu-moe-draft"),
    ("lora", "lora-scaled"),
    ("chat-template-kwargs", "reasoning", "reasoning-effort", "reasoning-preserve"),
)
# These name devices, and remote ones exist only once --rpc has been read.
_AFTER_RPC = ("device", "device-draft", "mmproj-device", "override-tensor", "override-tensor-draft")


@dataclass(frozen=True)
class Argument:
    """One use of an option on a command line, and the entry in the file that asked for it."""

    key: str
    words: Words
    entry: Entry


def spell_all(
    requested: RequestedOptions, build: Build, place_path: Callable[[str, Entry, str], str], problems: list[Problem]
) -> list[Argument]:
    arguments = []
    for key, option in requested.items():
        entry = option.entry
        if key not in build:
            guess = did_you_mean(key, build.names(), cutoff=0.8) if len(problems) < 50 else ""
            fix = guess or "remove it, or set `binary` to a build that lists it in --help"
            problems.append(entry.problem(f"this build of llama-server has no option `{entry.key[:100]}`", fix))
            continue
        try:
            uses = spell(key, build.options[key], option.value, lambda path: place_path(key, entry, path))  # noqa: B023
        except Invalid as fault:
            problems.append(entry.problem(f"`{entry.key}`: {fault.message}", fault.fix))
        else:
            arguments += [Argument(key, words, entry) for words in uses]
    return in_order(arguments)


def in_order(arguments: list[Argument]) -> list[Argument]:
    """Sort the arguments, so that moving a line changes nothing unless llama-server cares about the order."""
    groups = {key: group[0] for group in ORDERED for key in group}
    return sorted(arguments, key=lambda item: (item.key != "rpc", groups.get(item.key, item.key)))


def combination_problems(requested: RequestedOptions) -> list[Problem]:
    """Report options that are valid alone but that llama-server refuses together, and only once it is loading."""
    flash = requested.get("flash-attn")
    if not flash or truth(flash.value) is not False:
        return []
    fix = 'set flash-attn to "on" or "auto", or use f16'
    return [
        option.entry.problem(f"a quantized V cache ({option.value}) needs flash attention, which is off", fix)
        for key in ("cache-type-v", "cache-type-v-draft")
        if (option := requested.get(key)) and re.match(r"i?q\d", str(option.value))
    ]


def carry(arguments: list[Argument], build: Build) -> tuple[list[str], list[str]]:
    """Divide the arguments into the lines of config.ini and the words that go on the command line."""
    keys = Counter(argument.key for argument in arguments)
    ordered = {key for group in ORDERED if len(set(group) & set(keys)) > 1 for key in group}
    if "rpc" in keys:
        ordered.update(_AFTER_RPC)
    ini: list[str] = []
    argv: list[str] = []
    for argument in arguments:
        flag, *values = argument.words
        fits = keys[argument.key] == 1 and argument.key not in ordered and _fits_ini(values)
        if fits:
            # A switch is always written as `flag = true`: one with no negation is on whatever its value.
            ini.append(f"{flag.lstrip('-')} = {values[0] if values else 'true'}")
        if not (fits and build.reads_ini):
            argv += argument.words
    return ini, argv


def _fits_ini(values: list[str]) -> bool:
    """Return whether config.ini can hold these values.

    The format has no quoting: ; and # end a value, and blanks around it are dropped.
    """
    return len(values) <= 1 and all(
        value and value == value.strip() and value.isprintable() and not re.search("[;#]", value) for value in values
    )

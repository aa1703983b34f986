"""What may be shown of a server's log where no prompt may appear."""

import re
from collections.abc import Mapping

from llamad.llamacpp.build import Build

_STAMP = r"\d+\.\d\d\.\d{3}\.\d{3} [IWE] "
# A line that the server or systemd began. Any other continues a message, which may be quoting a conversation.
# With no time in front, the name of a function is not enough: a reply in YAML has such lines too.
_OWN_LINE = re.compile(
    rf"{_STAMP}\w+: |(?:{_STAMP}|[IWE] )?"
    r"(?:(?:srv|slot|cmn|que|res|spec) +[\w()]+: | *(?:prompt eval|eval|total) time = +\d|draft acceptance[ a-z]*= +\d"
    r"|(?:Start(?:ed|ing)|Stopp(?:ed|ing)|Failed to start) llamad@|llamad@\S+: |Serving (?:model \"|as a )|Stopped$)"
)
_QUOTATION = re.compile(
    r"""(?i)(?<!\w)(['"`])(?!/[/\w.-]{0,200}\1)|[{<]|(?<=exception:)|(?<=output:)|(?<=input at )|(?<=local file)"""
)
# Older builds log each of llamad's own questions.
_NOISE = re.compile(r"request: GET \S*/(slots|metrics|health|props) |all slots are idle")


def logs_prompts(options: Mapping[str, str], env: Mapping[str, str], build: Build) -> bool:
    """Return whether the server logs prompts, which it does at its debug level.

    That level was 1 before levels had names, and its number has moved since.
    """
    key = build.lookup("verbosity")[0]
    debug = re.search(r"(\d): debug", build.options[key].description) if key in build else None
    level = options.get(key, "0")
    is_loud = not level.isdecimal() or int(level) >= int(debug[1] if debug else 1)
    return is_loud or options.get(build.lookup("verbose")[0]) == "true" or "LLAMA_SERVER_SLOTS_DEBUG" in env


def without_prompts(line: str) -> str | None:
    """Return the part of a log line that cannot hold a prompt, or None to hide the whole line.

    This is for a server that has taken requests, whose errors quote what they could not parse.
    """
    if not _OWN_LINE.match(line) or _NOISE.search(line):
        return None
    quoted = _QUOTATION.search(line)
    return f"{line[: quoted.start()].rstrip()} …" if quoted else line

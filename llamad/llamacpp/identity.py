"""What a running server really loaded, as /proc shows it. A saved conversation is valid only for the same.

Its launch does not tell: `systemctl edit` or a wrapper script can change its options, a bind mount can change its
files, and `cp -p` can change a file's contents and leave its size and modification time as they were.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import psutil

from llamad.llamacpp.program import Stamp, stamp_if_any

# llama.cpp and the loader read these. The others differ from start to start, or change no result.
_TELLING_VARIABLES = ("LLAMA_", "GGML_", "MTMD_", "LD_", "XDG_CONFIG_HOME")
_SYSTEM_INI = "/etc/llama.cpp/config.ini"


@dataclass(frozen=True)
class Identity:
    """The files that a process loaded, and the arguments and variables that it got beyond its launch."""

    files: dict[str, Stamp]
    other_arguments: list[str]
    other_variables: dict[str, str | None]

    def has_changed_since(self, time: float) -> bool:
        return any(changed_ns > time * 1e9 for *_, changed_ns in self.files.values())


def identity_of(pid: int, argv: list[str], env: Mapping[str, str], paths: Iterable[str]) -> Identity | None:
    """Compare a process with the command, variables and files of its launch. Returns None if it has ended."""
    arguments: list[str] = []
    variables: dict[str, str | None] = {}
    try:
        main = psutil.Process(pid)
        for process in [main, *main.children(recursive=True)]:  # a wrapper may run the server as its child
            arguments += _beyond(process.cmdline(), argv)
            real = process.environ()
            telling = [name for name in {*real, *env} if name.startswith(_TELLING_VARIABLES)]
            variables |= {name: real.get(name) for name in telling if real.get(name) != env.get(name)}
    except psutil.Error:
        return None
    named = [word for word in [*arguments, *variables.values()] if word and word.startswith("/")]
    return Identity(stamps_under(f"/proc/{pid}/root", [*paths, *named, _SYSTEM_INI]), arguments, variables)


def stamps_under(root: str, paths: Iterable[str]) -> dict[str, Stamp]:
    """Return the stamps of those paths that are files, as a process with this root sees them."""
    return {path: found for path in paths if os.path.isfile(root + path) and (found := stamp_if_any(root + path))}


def _beyond(real: list[str], argv: list[str]) -> list[str]:
    """Return the words that were added around the launch's own. If those were changed too, return them all."""
    own = argv[1:]
    for start in range(1, len(real) - len(own) + 1):
        if real[start : start + len(own)] == own:
            return [word for word in real[:start] if word != argv[0]] + real[start + len(own) :]
    return real

"""One command that may run llama-server: behind wrappers, in a container, or in another script."""

import os
import re
import shlex
from pathlib import Path

from llamad.config.source import read_text
from llamad.importers import containers, flags
from llamad.importers.found import Found, Server
from llamad.importers.shell import Command, Shell
from llamad.problems import Invalid

_MAX_DEPTH = 4
_SERVER = re.compile(r"(?:.*[/\\])?(?:[\w-]*llama[-_]server[\w.-]*|llama|server(?:\.exe)?)")
_SILENT = ("echo", "printf", "set", "sleep", "exit", "wait", "true", ":", "[", "[[", "test", "tee", "trap", "clear")
_PLAIN_WRAPPERS = ("exec", "nohup", "setsid", "time", "sudo", "env", "command")
_SHELLS = ("sh", "bash", "dash", "zsh")


def servers_in(text: str, shell: Shell, depth: int = 0) -> list[Server]:
    return [server for command in shell.commands(text) for server in servers_of(command, shell.found, depth)]


def servers_of(command: Command, found: Found, depth: int = 0) -> list[Server]:
    words, env = list(command.words), dict(command.env)
    while words and (os.path.basename(words[0]) in _PLAIN_WRAPPERS or re.match(r"\w+=", words[0])):
        name, equals, value = words.pop(0).partition("=")
        env |= {name: value} if equals else {}
    if not words or words[0] in _SILENT:
        return []
    program, inner = os.path.basename(words[0]), Shell(found, env, command.folder)
    if program in ("docker", "podman") and "run" in words[1:3]:
        return containers.of_run(words[words.index("run") + 1 :], found)
    if program in _SHELLS and words[2:] and re.fullmatch(r"-\w*c", words[1]) and depth < _MAX_DEPTH:
        return servers_in(words[2], inner, depth + 1)
    if (at := next((at for at in range(len(words)) if _is_server(words[at:])), None)) is not None:
        count = 2 if os.path.basename(words[at]) == "llama" else 1
        options, strays = flags.parse(words[at + count :])
        for stray in strays:
            found.skip(f"the argument {stray!r}", "it follows no option")
        server = Server(options, program=words[at : at + count], env=env, folder=command.folder)
        _take_wrappers(words[:at], server, found)
        return [server]
    script, *inner.arguments = words[program in _SHELLS and len(words) > 1 :]
    if "/" in script and program not in ("source", ".") and depth < _MAX_DEPTH:
        text = companion(os.path.join(command.folder or found.folder, script), found)
        if text and (servers := servers_in(text, inner, depth + 1)):
            return servers
    if program in ("source", "."):
        found.skip(f"`{shlex.join(words)}`", "put the variables that it sets under [env]")
    else:
        found.skip(f"`{shlex.join(words)}`", "it is no llama-server, nor a script here that runs one")
    return []


def _is_server(words: list[str]) -> bool:
    """Old builds were called just `server`, as whisper.cpp's is."""
    name = os.path.basename(words[0])
    if not _SERVER.fullmatch(words[0]) or name.endswith((".sh", ".log", ".service")):
        return False
    if name == "llama":
        return words[1:2] in (["server"], ["serve"])
    return "llama" in name or any(word.endswith(".gguf") for word in words[1:])


def companion(path: str, found: Found) -> str | None:
    """A second file of the setup: where it says, or copied along with the input."""
    beside = [found.folder / os.path.basename(path), *found.folder.glob(f"*.files/{path.lstrip('/')}")]
    for candidate in [Path(path), *beside]:
        try:
            return read_text(candidate)
        except Invalid:
            continue
    return None


def _take_wrappers(words: list[str], server: Server, found: Found) -> None:
    """systemd has directives for what these do."""
    text = " ".join(words)
    for pattern, directives in [
        (r"\S*numactl (?:--interleave[= ]|-i )(\S+)", {"NUMAPolicy": "interleave", "NUMAMask": r"\1"}),
        (r"\S*taskset (?:-c|--cpu-list) (\S+)", {"CPUAffinity": r"\1"}),
        (r"(?<!\w)\S*nice -n ?(-?\d+)", {"Nice": r"\1"}),
    ]:
        if match := re.search(pattern, text):
            server.service |= {name: match.expand(value) for name, value in directives.items()}
            text = text.replace(match[0], "")
    if text.strip():
        found.skip(f"the wrapper `{text.strip()}`")

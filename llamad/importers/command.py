"""One command that may run llama-server: behind wrappers, in a container, or in another script."""

import itertools
import os
import re
import shlex

from llamad.importers import containers, flags
from llamad.importers.found import Found, Server
from llamad.importers.shell import Command, Shell

_MAX_DEPTH = 4
_SILENT = ("echo", "printf", "set", "sleep", "exit", "wait", "true", ":", "[", "[[", "test", "tee", "trap", "clear")
_PLAIN_WRAPPERS = ("exec", "nohup", "setsid", "time", "sudo", "env", "command")
_SOURCES = ("model", "hf-repo")
_SHELLS = ("sh", "bash", "dash", "zsh")


def servers_in(text: str, shell: Shell, depth: int = 0) -> list[Server]:
    return [server for command in shell.commands(text) for server in servers_of(command, shell.found, depth)]


def servers_of(command: Command, found: Found, depth: int = 0) -> list[Server]:
    words, env = list(command.words), dict(command.env)
    leading = list(
        itertools.takewhile(lambda word: os.path.basename(word) in _PLAIN_WRAPPERS or re.match(r"\w+=", word), words)
    )
    words = words[len(leading) :]
    env |= dict(word.partition("=")[::2] for word in leading if "=" in word)
    if not words or words[0] in _SILENT:
        return []
    program, inner = os.path.basename(words[0]), Shell(found, env, command.folder)
    if program in ("docker", "podman") and "run" in words[1:3]:
        return containers.of_run(words[words.index("run") + 1 :], found)
    if program in _SHELLS and words[2:] and re.fullmatch(r"-\w*c", words[1]) and depth < _MAX_DEPTH:
        return servers_in(words[2], inner, depth + 1)
    has_gguf = any(word.endswith(".gguf") for word in words)
    if (
        at := next((at for at in range(len(words)) if _is_server(words[at], words[at + 1 : at + 2], has_gguf)), None)
    ) is not None:
        count = 2 if os.path.basename(words[at]) == "llama" else 1
        options, strays = flags.parse(words[at + count :])
        if not any(key.startswith(_SOURCES) for key in [*options, *flags.from_environment(env)[0]]):
            found.skip(f"`{shlex.join(words)}`", "it serves no model")
            return []
        # A variable that is not known here could stand for more options.
        found.may_lack_keys |= any(word.startswith(("$", "`")) for word in words[at + count :])
        for stray in strays:
            found.skip(f"the argument {stray!r}", "it follows no option")
        server = Server(options, program=words[at : at + count], env=env, folder=command.folder)
        _take_wrappers(words[:at], server, found)
        return [server]
    script, *inner.arguments = words[1:] if program in _SHELLS and len(words) > 1 else words
    if "/" in script and depth < _MAX_DEPTH:
        text = found.companion(os.path.join(command.folder or found.folder, script))
        if text and (servers := servers_in(text, inner, depth + 1)):
            return servers
    found.may_lack_keys |= program == "eval"
    found.skip(f"`{shlex.join(words)}`", "it is no llama-server, nor a script here that runs one")
    return []


def _is_server(word: str, following: list[str], has_gguf: bool) -> bool:
    """Return whether a word names llama-server. Old builds were called just `server`, as whisper.cpp's is."""
    name = re.split(r"[/\\]", word)[-1]
    if name == "llama":
        return following in (["server"], ["serve"])
    if name in ("server", "server.exe"):
        return has_gguf
    return bool(re.fullmatch(r"[\w-]{0,30}llama[-_]server[\w.-]*", name)) and not name.endswith(
        (".sh", ".log", ".service")
    )


def _take_wrappers(words: list[str], server: Server, found: Found) -> None:
    """Turn wrappers such as numactl, taskset and nice into the systemd directives that do the same."""
    text = " ".join(words)[:1000]
    for pattern, directives in [
        (r"\S*numactl (?:--interleave[= ]|-i )(\S+)", {"NUMAPolicy": "interleave", "NUMAMask": r"\1"}),
        (r"\S*taskset (?:-c|--cpu-list) (\S+)", {"CPUAffinity": r"\1"}),
        (r"(?<!\w)\S*nice -n ?(-?\d+)", {"Nice": r"\1"}),
    ]:
        if match := re.search(pattern, text):
            server.service |= {name: match.expand(value) for name, value in directives.items()}
            text = text.replace(match[0], "")
    if text.strip():
        found.may_lack_keys = True  # a secrets manager passes them on in variables
        found.skip(f"the wrapper `{text.strip()}`")

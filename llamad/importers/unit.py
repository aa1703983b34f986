"""A systemd service, with its environment files and its wrapper script."""

import glob
import os
import re
import shlex
from pathlib import Path

from llamad.importers.command import servers_of
from llamad.importers.found import Found, Server
from llamad.importers.shell import Command

_CARRIED = re.compile(
    r"Limit(?!MEMLOCK|CORE).*|CPU(?!Accounting).*|Memory(Max|High|SwapMax)|NUMA.*|Nice|IO.*|OOMScoreAdjust|Allowed.*"
)
_READ_HERE = ("ExecStart", "Environment", "EnvironmentFile", "User", "WorkingDirectory", "Type")
_FENCES = ("IPAddressDeny", "PrivateNetwork", "NetworkNamespacePath", "RestrictNetworkInterfaces")
_QUOTED = re.compile(r"""\\.|"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'""")
_WORD = re.compile(rf"(?:{_QUOTED.pattern}|\S)+")
_ESCAPE = re.compile(r"""\\(?:x([0-7][0-9a-fA-F])|([nts\\"' ;]))""")
_VARIABLE = re.compile(r"\$\{(\w+)\}")


def _words(text: str) -> list[str]:
    """Split a line into words as systemd does.

    Unlike a shell, it undoes C escapes, even inside either kind of quotes.
    """

    def plain(part: re.Match[str]) -> str:
        return chr(int(part[1], 16)) if part[1] else {"n": "\n", "t": "\t", "s": " "}.get(part[2], part[2])

    words = (
        _QUOTED.sub(lambda part: part[0] if part[0][0] == "\\" else part[0][1:-1], word) for word in _WORD.findall(text)
    )
    return [_ESCAPE.sub(plain, word) for word in words]


def _command(line: str, env: dict[str, str], found: Found) -> list[str]:
    """Return the words of an ExecStart line, with its prefixes applied.

    `:` leaves variables alone, and `|` hands the line to a shell. Without `|`, `@` makes the second word a title.
    """
    command = line.lstrip("-@+!:|")
    prefixes, words = line.removesuffix(command), []
    for word in _words(command):
        found.spend(sum(len(env.get(name, "")) for name in re.findall(r"\$\{?(\w+)", word)))
        if ":" in prefixes:
            words.append(word)
        elif word[:1] == "$" and word[1:] in env:
            words += shlex.split(env[word[1:]])
        else:
            words.append(_VARIABLE.sub(lambda match: env.get(match[1], match[0]), word).replace("$$", "$"))
    if "|" in prefixes:
        return ["sh", "-c", " ".join(words)]
    return words[:1] + words[2:] if "@" in prefixes else words


def _home_of(user: str) -> str:
    home = os.path.expanduser(f"~{user}")
    return f"/home/{user}" if home.startswith("~") else home


def of_unit(text: str, path: Path | None, found: Found) -> list[Server]:
    name, _, instance = (path.stem if path else "").partition("@")
    text = re.sub(r"\\[ \t]*\n", " ", re.sub(r"(?m)^[ \t]*[#;].*\n", "", text))
    section = "\n".join(re.findall(r"(?ms)^\[Service\][ \t]*+$(.*?)(?=^\[|\Z)", text))
    rows = re.findall(r"(?m)^[ \t]*+(\w++)[ \t]*+=[ \t]*+(.*)", section)
    if not instance and re.search("%[iI]", section):
        found.notes.append("this is a template, and NAME stands for its instance; make a file for each one")
    specifiers = {"i": instance or "NAME", "I": instance or "NAME", "h": found.home, "%": "%"}
    rows = [
        (key, re.sub("%(.)", lambda match: specifiers.get(match[1], match[0]), value.rstrip())) for key, value in rows
    ]
    last = dict(rows)
    env: dict[str, str] = {}
    for value in (value for key, value in rows if key == "Environment"):
        env |= dict(word.partition("=")[::2] for word in _words(value))
    for value in (value for key, value in rows if key == "EnvironmentFile"):
        if (variables := found.variables_of(value.lstrip("-"))) is None:
            found.skip_variables(f"EnvironmentFile={value}")
        env |= variables or {}
    found.home = _home_of(last["User"]) if last.get("User") else found.home
    folder = re.sub("^~", lambda _: found.home, last.get("WorkingDirectory", "").lstrip("-"))
    words = _command(last.get("ExecStart", ""), env, found)
    # Variables that only spelled out the command are no longer needed.
    spent = set(re.findall(r"\$\{?(\w+)", last.get("ExecStart", ""))) if "-c" not in words[1:2] else set()
    env = {key: value for key, value in env.items() if key not in spent}
    servers = servers_of(Command(words, env, folder or None), found)
    if path and any(path.parent.glob(f"{glob.escape(path.name)}.d/*.conf")):
        found.skip_variables(f"the overrides in {path}.d")
    fence = next((key for key in _FENCES if last.get(key, "no") not in ("", "no", "false")), None)
    if fence:
        found.notes.append(f"it now listens on loopback only, because {fence} kept the network out; see `host`")
    for server in servers:
        server.options |= {"host": "127.0.0.1"} if fence else {}
        server.at_boot = True
        server.name = instance if len(servers) == 1 else ""
        server.service |= {key: value for key, value in rows if _CARRIED.fullmatch(key)}
        server.top |= {"user": last["User"]} if last.get("User", "root") != "root" else {}
    if left := [key for key in last if key not in _READ_HERE and not _CARRIED.fullmatch(key)]:
        found.skip(", ".join(left), "llamad's unit has its own; [service] takes any that you still need")
    if name:
        command = "systemctl --user" if re.search("(?m)^WantedBy=default.target", text) else "sudo systemctl"
        found.advice.append(f"Stop the old service first: {command} disable --now {path.name if path else ''}")
    return servers

"""A systemd service, with its environment files and its wrapper script."""

import re
import shlex
from pathlib import Path

from llamad.importers.command import companion, servers_of
from llamad.importers.found import Found, Server
from llamad.importers.shell import Command

_CARRIED = re.compile(
    r"Limit(?!MEMLOCK|CORE).*|CPU.*|Memory(Max|High|SwapMax)|NUMA.*|Nice|IO.*|OOMScoreAdjust|Allowed.*"
)
_READ_HERE = ("ExecStart", "Environment", "EnvironmentFile", "User", "WorkingDirectory", "Type")
_VARIABLE = re.compile(r"\$\{(\w+)\}")


def variables_in(text: str) -> dict[str, str]:
    rows = re.findall(r"(?m)^[ \t]*(?:export +)?(\w+) *= *(.*?)\s*$", text)
    return {name: " ".join(shlex.split(value)) if value[:1] in "'\"" else value for name, value in rows}


def of_unit(text: str, path: Path | None, found: Found) -> list[Server]:
    name, _, instance = (path.stem if path else "").partition("@")
    text = re.sub(r"\\[ \t]*\n", " ", re.sub(r"(?m)^[ \t]*[#;].*\n", "", text))
    section = "\n".join(re.findall(r"(?ms)^\[Service\]\s*$(.*?)(?=^\[|\Z)", text))
    rows = re.findall(r"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(.*?)\s*$", section)
    if not instance and re.search("%[iI]", section):
        found.notes.append("this is a template, and NAME stands for its instance; make a file for each one")
    specifiers = {"i": instance or "NAME", "I": instance or "NAME", "h": found.home, "%": "%"}
    rows = [(key, re.sub("%(.)", lambda match: specifiers.get(match[1], match[0]), value)) for key, value in rows]
    last = dict(rows)
    env: dict[str, str] = {}
    for value in (value for key, value in rows if key == "Environment"):
        env |= dict(word.partition("=")[::2] for word in shlex.split(value))
    for value in (value for key, value in rows if key == "EnvironmentFile"):
        if (content := companion(value.lstrip("-"), found)) is None:
            found.skip(f"EnvironmentFile={value}", "it cannot be read here")
        env |= variables_in(content or "")
    words = []
    for word in shlex.split(last.get("ExecStart", "").lstrip("-@+!:")):
        if word[:1] == "$" and word[1:] in env:
            words += shlex.split(env[word[1:]])
        else:
            words.append(_VARIABLE.sub(lambda match: env.get(match[1], match[0]), word).replace("$$", "$"))
    # Those that only spelled out the command have done their work.
    spent = set(re.findall(r"\$\{?(\w+)", last.get("ExecStart", ""))) if "-c" not in words[1:2] else set()
    env = {key: value for key, value in env.items() if key not in spent}
    servers = servers_of(Command(words, env, last.get("WorkingDirectory", "").lstrip("-") or None), found)
    for server in servers:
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

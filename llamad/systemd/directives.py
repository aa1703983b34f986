"""Checks on [service]. systemd only logs a bad directive and starts without it, so it is asked beforehand."""

import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from llamad.config.source import Entry
from llamad.problems import Problem, did_you_mean

_RESERVED = {
    "ExecStart": "use `binary` and [server]",
    "Type": "remove it",
    "NotifyAccess": "remove it",
    "User": "write `user` above the first [table]",
    "Group": "use SupplementaryGroups",
}
# These went with cgroup v1. One that has a successor set a limit, which the model must not lose in silence.
_DROPPED = {
    "CPUAccounting": None, "BlockIOAccounting": None, "CPUShares": "CPUWeight", "MemoryLimit": "MemoryMax",
    "BlockIOWeight": "IOWeight", "BlockIOReadBandwidth": "IOReadBandwidthMax",
    "BlockIOWriteBandwidth": "IOWriteBandwidthMax",
}  # fmt: skip
_SEE = "see systemd.directives(7)"


def directive_problems(service: dict[str, Entry], *, sandboxed: bool) -> list[Problem]:
    if not sandboxed:
        return [
            entry.problem(f"`{name}` has no effect without systemd", fatal=False) for name, entry in service.items()
        ]
    problems = []
    rows = []
    for name, entry in service.items():
        if name in _RESERVED:
            problems.append(entry.problem(f"llamad sets `{name}` itself", _RESERVED[name]))
        elif name in _DROPPED and name not in _known():
            fix = f"use {successor}" if (successor := _DROPPED[name]) else "remove it"
            problems.append(entry.problem(f"this systemd has dropped `{name}`", fix, fatal=bool(successor)))
        elif name not in _known():
            fix = did_you_mean(name, _known()) or "see systemd.exec(5) and systemd.resource-control(5)"
            problems.append(entry.problem(f"`{name}` is not a [Service] directive of this systemd", fix))
        else:
            rows += [(entry, f"{name}={value}\n") for value in entry.value]
    complaints, refusals = _verify("".join(line for _, line in rows)) if rows else ([], [])
    for row, complaint in complaints:
        fatal = "deprecated" not in complaint and "instead" not in complaint
        problems.append(rows[row][0].problem(f"systemd says: {complaint}", _SEE, fatal=fatal))
    for refusal in refusals:
        entry = next((entry for entry, _ in rows if entry.key in refusal), rows[-1][0])
        problems.append(entry.problem(f"systemd says: {refusal}", _SEE))
    return problems


@functools.cache
def _known() -> frozenset[str]:
    program = shutil.which("systemd", path="/usr/lib/systemd:/lib/systemd") or "systemd"
    listing = subprocess.run([program, "--dump-configuration-items"], capture_output=True, text=True, check=False)
    section = listing.stdout.partition("[Service]\n")[2].partition("\n[")[0]
    return frozenset(re.findall(r"(?m)^(\w+)=", section))


@functools.lru_cache(maxsize=256)
def _verify(lines: str) -> tuple[list[tuple[int, str]], list[str]]:
    """Return what systemd says about single lines, by their index, and why it would refuse the whole unit."""
    head = "[Unit]\nDefaultDependencies=no\n[Service]\nDynamicUser=yes\nExecStart=/bin/true\n"
    with tempfile.TemporaryDirectory() as folder:
        unit = Path(folder, "llamad-check@model.service")
        unit.write_text(head + lines, encoding="utf-8")
        command = ["systemd-analyze", "verify", "--man=no", "--recursive-errors=no", str(unit)]
        said = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False).stderr
    found = re.findall(rf"(?m)^{re.escape(str(unit))}:(\d+): (.*)", said)
    complaints = [(int(line) - head.count("\n") - 1, text.replace(", ignoring", "")) for line, text in found]
    return complaints, re.findall(rf"(?mi)^{re.escape(unit.name)}: (.*?)[.,] refusing", said)

"""Running a probe or a download in a model's sandbox, as a transient unit."""

import functools
import secrets
from pathlib import Path
from typing import Any

from llamad.launch.launch import Sandbox
from llamad.systemd.text import own_id, sandbox_directives

TEMPLATE = Path("/usr/lib/systemd/system/llamad@.service")
_MARK = "# Sandbox."
# The user's directives that change what a binary can see. The others are about the running service.
_FOR_PROBES = (
    "BindPaths", "BindReadOnlyPaths", "DeviceAllow", "DevicePolicy", "Environment", "EnvironmentFile",
    "InaccessiblePaths", "PrivateDevices", "ProtectHome", "SupplementaryGroups", "SystemCallFilter",
    "TemporaryFileSystem",
)  # fmt: skip


@functools.cache
def _template_sandbox() -> list[str]:
    section = TEMPLATE.read_text().partition(_MARK)[2].partition("\n[")[0]
    return [line for line in section.splitlines()[1:] if line and not line.startswith("#")]


def _command(kind: str, properties: list[str], argv: list[str]) -> list[str]:
    command = ["systemd-run", "--quiet", "--pipe", "--collect", f"--description=llamad {kind}"]
    properties = [*_template_sandbox(), "LimitCORE=0", "LogLevelMax=err", *properties]  # a refusal is no news
    unit = f"--unit=llamad-{kind}-{secrets.token_hex(8)}"
    return [*command, unit, *(f"--property={item}" for item in properties), "--", *argv]


def enter(sandbox: Sandbox, argv: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Return the command that runs `argv` in a sandbox as a transient unit, and no more arguments for subprocess."""
    directives = sandbox_directives(sandbox, own_id(secrets.token_hex(8)))
    directives += [directive for directive in sandbox.service if directive[0] in _FOR_PROBES]
    limits = ["RuntimeMaxSec=30", "LimitFSIZE=64M"]  # for a binary that hangs or floods
    return _command("probe", [*(f"{name}={value}" for name, value in directives), *limits], argv), {}


def as_downloader(argv: list[str], cache: Path) -> list[str]:
    """Return the command that runs `argv` as llamad-pull. That account exists, so DynamicUser= uses it."""
    properties = ["User=llamad-pull", f"ReadWritePaths={cache}", "PrivateDevices=yes", "IOSchedulingPriority=7"]
    return _command("pull", [*properties, "Wants=network-online.target", "After=network-online.target"], argv)

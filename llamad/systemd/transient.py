"""Running a probe in a model's sandbox, as a transient unit."""

import functools
import secrets
from pathlib import Path
from typing import Any

from llamad.plan.launch import Sandbox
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


def enter(sandbox: Sandbox, argv: list[str]) -> tuple[list[str], dict[str, Any]]:
    unit = f"llamad-probe-{secrets.token_hex(8)}"
    directives = sandbox_directives(sandbox, own_id(unit))
    directives += [directive for directive in sandbox.service if directive[0] in _FOR_PROBES]
    properties = [*_template_sandbox(), *(f"{name}={value}" for name, value in directives)]
    # The limits are for a binary that hangs or floods. A refused argument is no news for the journal.
    properties += ["RuntimeMaxSec=30", "LimitFSIZE=64M", "LimitCORE=0", "LogLevelMax=err"]
    command = ["systemd-run", "--quiet", "--pipe", "--collect", f"--unit={unit}", "--description=llamad probe"]
    return [*command, *(f"--property={item}" for item in properties), "--", *argv], {}

"""Running a binary as a plain child process, where there is no systemd to sandbox it."""

import os
import pwd
from typing import Any

from llamad.launch.launch import Sandbox


def enter(sandbox: Sandbox, argv: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Return the command, and the arguments for subprocess, that run `argv` with a sandbox's user and variables."""
    # The shell's own llama.cpp settings would override config.ini.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_ARG_", "LLAMA_API_"))}
    extra: dict[str, Any] = {"env": env | sandbox.env, "cwd": "/"}
    if sandbox.user and os.geteuid() == 0:
        record = pwd.getpwnam(sandbox.user)
        groups = os.getgrouplist(record.pw_name, record.pw_gid)
        extra |= {"user": record.pw_uid, "group": record.pw_gid, "extra_groups": groups}
    return argv, extra

"""Questions to a binary that load no model: its options, whether it takes some arguments, its devices."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamad.launch.launch import Sandbox
from llamad.llamacpp.arguments import Argument
from llamad.llamacpp.build import Build
from llamad.llamacpp.devices import Device, parse_devices
from llamad.llamacpp.failures import cause_in
from llamad.llamacpp.help import parse_help
from llamad.problems import Invalid, Problem, did_you_mean, shown
from llamad.stored import digest

TIME_LIMIT = 30
_MAX_OUTPUT = 1 << 20
_MAX_REMEMBERED = 2048
# A build that reads config.ini says so when there is one. Either way, the user's own is out of sight.
_WITH_EMPTY_INI = (
    'd=$(mktemp -d) && mkdir "$d/llama.cpp" && : >"$d/llama.cpp/config.ini" || exit; '
    'XDG_CONFIG_HOME=$d "$@" </dev/null; s=$?; rm -rf "$d"; exit $s'
)
_WITH_NO_INI = 'XDG_CONFIG_HOME=/nonexistent "$@" </dev/null'

# How to run a command in a sandbox: the real command, and more arguments for subprocess.
Enter = Callable[[Sandbox, list[str]], tuple[list[str], dict[str, Any]]]


class Inconclusive(Invalid):
    """A probe failed and blamed no argument. The cause may pass: a full disk, a bus that is restarting."""


@dataclass(frozen=True)
class Target:
    """A program to probe, and the sandbox to run it in."""

    command: list[str]
    sandbox: Sandbox
    stamps: list[Any]  # of every file that could change the answer
    is_worker: bool = False


@dataclass(frozen=True)
class _Answer:
    status: int
    out: str
    err: str

    def complaint(self) -> str | None:
        found = re.search(r"failed to initialize \w+.*|ggml_vulkan: (No devices|Invalid|Error).*", self.err)
        return found[0][:200] if found else None

    def reason(self) -> str:
        lines = [line.strip() for line in self.err.splitlines() if line.strip()]
        return cause_in(lines) or (lines[-1][:200] if lines else f"exit status {self.status}")


class Probes:
    """Runs probes, and remembers each good answer for as long as the files behind it stay the same."""

    def __init__(self, enter: Enter, cache: Path | None = None) -> None:
        self._enter = enter
        self._cache = cache
        self._answers: dict[str, _Answer] = {}
        self._builds: dict[_Answer, Build] = {}
        self._locks: dict[str, threading.Lock] = {}

    def build(self, target: Target) -> Build:
        answer = self._ask(target, ["--help"])
        if answer not in self._builds:
            build = Build(parse_help(answer.out), reads_ini="using config file" in answer.err)
            if answer.status and "port" not in build:
                raise Inconclusive(f"{target.command[0]} does not run: {answer.reason()}")
            if not all(key in build for key in ("model", "host", "port")):
                fix = "set `binary` to llama.cpp's llama-server"
                raise Invalid(f"{target.command[0]} is no llama-server: its --help lacks --model or --port", fix)
            self._builds[answer] = build
        return self._builds[answer]

    def devices(self, target: Target) -> tuple[list[Device], str | None]:
        """Return the devices that the binary lists, and a backend's complaint if there was one.

        An answer with a complaint is not remembered, because the driver may only be late.
        """
        words = ["-d", "?"] if target.is_worker else ["--list-devices"]  # a worker lists them only as it fails
        answer = self._ask(target, words, keep=lambda answer: not answer.complaint())
        devices = parse_devices(answer.out)
        if answer.status and not (devices or "available devices" in answer.err):
            raise Inconclusive(f"{os.path.basename(target.command[0])} cannot list its devices: {answer.reason()}")
        return devices, answer.complaint()

    def worker_build(self, target: Target) -> Build:
        answer = self._ask(target, ["--help"])
        build = Build(parse_help(answer.err), reads_ini=False)
        if answer.status:
            raise Inconclusive(f"{target.command[0]} does not run: {answer.reason()}")
        if "host" not in build or "port" not in build:
            raise Invalid(f"{target.command[0]} is no RPC server", "set `binary` to llama.cpp's ggml-rpc-server")
        return build

    def remote_devices(self, target: Target, worker: str) -> tuple[list[Device], str]:
        """Return a worker's devices with the memory that each has free now, and the errors in case it has none."""
        answer = self._run(target.sandbox, [*target.command, "--rpc", worker, "--list-devices"])
        return [device for device in parse_devices(answer.out, free=True) if device.backend == "RPC"], answer.err

    def output(self, target: Target, words: list[str]) -> str:
        return self._ask(target, words).out

    def dry_run(self, target: Target, build: Build, arguments: list[Argument]) -> list[Problem]:
        """Return a problem for each argument that the binary refuses.

        llama-server stops at its first bad argument, so this drops that one and asks again.
        """
        problems = []
        while arguments:
            answer = self._ask(target, [*(word for item in arguments for word in item.words), "--version"])
            if answer.status == 0:
                break
            named = re.search(r'(?:handling argument "|(?:invalid|unknown) argument: )(-[\w.-]+)"?:? ?(.*)', answer.err)
            suspects = [item for item in arguments if named and item.words[0] == named[1]]
            if not (named and suspects):
                raise Inconclusive(f"a dry run of llama-server failed: {answer.reason()}")
            problems.append(_refusal(suspects[0], build, named[2]))
            arguments = [item for item in arguments if item.words[0] != named[1]]
        return problems

    def _ask(self, target: Target, words: list[str], keep: Callable[[_Answer], bool] = bool) -> _Answer:
        key = digest(target, words)
        if len(self._locks) > _MAX_REMEMBERED:
            self._locks, self._answers, self._builds = {}, {}, {}
        with self._locks.setdefault(key, threading.Lock()):  # many models share one binary
            if answer := self._answers.get(key) or self._load(key):
                return self._answers.setdefault(key, answer)
            answer = self._run(target.sandbox, [*target.command, *words])
            if answer.status == 0 and keep(answer):
                self._answers[key] = answer
                self._store(key, answer)
            return answer

    def _load(self, key: str) -> _Answer | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return _Answer(0, *json.loads((self._cache / key).read_bytes())) if self._cache else None
        return None

    def _store(self, key: str, answer: _Answer) -> None:
        if self._cache:
            with contextlib.suppress(OSError):
                self._cache.mkdir(mode=0o700, exist_ok=True)
                (self._cache / key).write_text(json.dumps([answer.out, answer.err]))

    def _run(self, sandbox: Sandbox, command: list[str]) -> _Answer:
        script = _WITH_EMPTY_INI if command[-1] == "--help" else _WITH_NO_INI
        # On its input, because a daemon-reload at the wrong moment changes each $ in a transient unit's command.
        script = f"set -- {shlex.join(command)}\n{script}\n"
        argv, extra = self._enter(sandbox, ["/bin/sh"])
        # `timeout` ends a wrapper's children too. Python's own timeout does not, and polls in steps of up to 50 ms.
        argv, began = ["timeout", "-s", "KILL", str(TIME_LIMIT), *argv], time.monotonic()
        try:
            # Not pipes, so that LimitFSIZE bounds a flood. Not on a disk, which may be full.
            with open(os.memfd_create("out"), "rb") as out, open(os.memfd_create("err"), "rb") as err:
                streams: dict[str, Any] = {"input": os.fsencode(script), "stdout": out, "stderr": err}
                status = subprocess.run(argv, check=False, **streams, **extra).returncode
                if status and time.monotonic() - began >= TIME_LIMIT:
                    return _Answer(1, "", f"it did not finish within {TIME_LIMIT} s; see its --help in a shell")
                texts = (os.pread(file.fileno(), _MAX_OUTPUT, 0).decode(errors="replace") for file in (out, err))
                return _Answer(status, *texts)
        except OSError as error:
            return _Answer(1, "", str(error))


def _refusal(argument: Argument, build: Build, reason: str) -> Problem:
    option = build.options[argument.key]
    value = " ".join(argument.words[1:])
    reason = "it is not a number in range" if re.fullmatch(r"sto\w+", reason.strip()) else reason.strip()[:200]
    listed = re.search(r"allowed values: (.*?) \(", option.description) or re.search(r"[\[{](.*)[\]}]", option.hint)
    choices = re.split(r"[,|] ?", listed[1]) if listed else []
    if choices:
        fix = f"{did_you_mean(value, choices, cutoff=0.6)} It takes {', '.join(choices)}".strip()
    else:
        fix = f"its --help says: {argument.words[0]} {option.hint}: {option.description.split(' (env:')[0][:240]}"
    message = f"llama-server refuses {shown(value)} for `{argument.entry.key}`" + (f": {reason}" if reason else "")
    return argument.entry.problem(message, fix)

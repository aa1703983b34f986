"""What the daemon needs from whatever runs its models: systemd, or the foreground runner."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from enum import Enum
from typing import Literal, Protocol

Verb = Literal["start", "stop", "restart"]


class Phase(Enum):
    """Each with its word in the status."""

    STOPPED = "stopped"
    STARTING = "loading"
    RUNNING = "idle"
    STOPPING = "draining"
    FAILED = "failed"


@dataclass(frozen=True)
class Unit:
    phase: Phase = Phase.STOPPED
    invocation: str = ""  # differs for each start
    pid: int = 0
    restarts: int = 0  # automatic ones since the last deliberate start
    status: int | None = None  # how the server ended: its exit code, or minus a signal
    result: str = "success"  # in systemd's words
    status_line: str = ""
    queued: bool = False  # a job or an automatic restart is still to come


class RunnerError(Exception):
    pass


class Runner(Protocol):
    async def open(self, on_change: Callable[[str, Unit], None], names: list[str]) -> None:
        """Report these models and every other unit that exists, and from then on each change."""

    async def close(self) -> None: ...

    async def reload(self) -> None:
        """Take in changed unit text."""

    async def command(self, verb: Verb, name: str) -> bool:
        """Do as an administrator asked, and say whether it worked once it is done."""

    async def restart_if_running(self, name: str) -> None:
        """The daemon's own restart, which never undoes an administrator's stop."""

    async def start_again(self, name: str) -> bool:
        """Likewise the daemon's own start, for a request or after an edit. Says whether it worked."""

    async def stop_if_running(self, name: str) -> None:
        """And its own stop, which never undoes an administrator's start."""

    async def forget_failure(self, name: str) -> None: ...

    async def mount(self, paths: list[str]) -> bool:
        """Mount what the paths lie on, and say whether there was anything to mount."""

    async def output(self, name: str, invocation: str) -> list[str]:
        """The last lines that one run of the server printed."""

    def log(self, name: str, lines: int, follow: bool) -> AsyncGenerator[str, None]: ...

    def messages(self, name: str, since: float, lines: int) -> AsyncGenerator[str, None]:
        """The log with no prefixes, from this time on and then as it grows."""

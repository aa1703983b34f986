"""What the daemon needs from whatever runs its models: systemd, or the foreground runner."""

from collections.abc import AsyncGenerator, Callable
from typing import Protocol

from llamad.policy.states import Command
from llamad.policy.unit import Unit


class RunnerError(Exception):
    pass


class Runner(Protocol):
    async def open(self, on_change: Callable[[str, Unit], None], names: list[str]) -> None:
        """Report these models and every other unit that exists, and from then on each change."""

    async def close(self) -> None: ...

    async def reload(self) -> None:
        """Take in changed unit text."""

    async def catch_up(self, name: str) -> None:
        """Return when the unit is reported as it is now."""

    def forget(self, name: str) -> None:
        """Stop following a model that is no more."""

    # Only a model's supervisor calls the next three.

    async def carry_out(self, command: Command, name: str, pid: int) -> None:
        """Return when the job has ended and what it did has been reported. Raises RunnerError if it did not work."""

    async def kill(self, name: str) -> None: ...

    async def forget_failure(self, name: str) -> None: ...

    async def mount(self, paths: list[str]) -> bool:
        """Mount what the paths lie on, and say whether there was anything to mount."""

    async def output(self, name: str, invocation: str) -> list[str]:
        """Return the last lines that one run of the server printed."""

    def log(self, name: str, lines: int, follow: bool) -> AsyncGenerator[str, None]: ...

    def messages(self, name: str, since: float, lines: int) -> AsyncGenerator[str, None]:
        """Yield the log with no prefixes, from this time on and then as it grows."""

"""What is wrong, where, and how to fix it."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

URL_PASSWORD = re.compile(r"://[^/@\s:]*:[^/@\s]+@")


class Invalid(Exception):
    """A fault in something the user gave. Whoever knows the file and line turns it into a Problem."""

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(f"{message}; {fix}" if fix else message)
        self.message = message
        self.fix = fix


@dataclass(frozen=True)
class Problem:
    file: Path
    message: str
    fix: str = ""
    line: int | None = None
    text: str = ""
    fatal: bool = True

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.line else str(self.file)

    def sentence(self) -> str:
        """Return the problem as one line for status and the journal.

        Every user can read those, so the line leaves out the file's text.
        """
        return f"{self.place}: {self.message}" + (f"; {self.fix}" if self.fix else "")

    def lines(self) -> list[str]:
        lines = [f"{self.place}: {'error' if self.fatal else 'warning'}: {self.message}"]
        if self.text:
            lines.append(f"  {self.line:>4} | {self.text}")
        if self.fix:
            lines.append(f"  fix: {self.fix}")
        return lines


def errors(problems: Iterable[Problem]) -> list[Problem]:
    return [problem for problem in problems if problem.fatal]


def summary(problems: Iterable[Problem]) -> str | None:
    """Return the first error as one sentence, or None when there is none."""
    found = errors(problems)
    if not found:
        return None
    more = f" (and {len(found) - 1} more: run `llamad check`)" if len(found) > 1 else ""
    return found[0].sentence() + more


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.75) -> str:
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word[:100].lower(), by_lower, n=1, cutoff=cutoff)
    return f"did you mean `{by_lower[close[0]]}`?" if close else ""


def without_passwords(text: str) -> str:
    return URL_PASSWORD.sub("://(hidden)@", text)


def shown(value: object) -> str:
    """Return a user's value, shortened so that it can stand inside a message."""
    text = str(value).lower() if isinstance(value, bool) else without_passwords(repr(value))
    return text if len(text) <= 60 else text[:59] + "…"

"""One TOML file: its values, and the line on which each key stands."""

import io
import os
import re
import stat
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from llamad.problems import Invalid, Problem, without_passwords

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
SECRET_ENDINGS = "key|token|secret|password|hft"
SECRET_NAME = re.compile(f"(?i)({SECRET_ENDINGS})$")

# Just enough of TOML to see where a statement ends. tomllib does the parsing but keeps no positions.
_TOKEN = re.compile(
    r'''"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}'''
    r"""|'''(?:[^']|'(?!''))*+'{0,5}"""
    r"""|"(?:[^"\\\n]|\\[^\n])*+"?|'[^'\n]*+'?|\#[^\n]*|[\[\]{}\n]""",
    re.DOTALL,
)
_POSITION = re.compile(r" \(at (?:line (\d+), column \d+|end of document)\)")
_SYNTAX_FIXES = [
    (r"[“”‘’]", 'replace the curly quotes with straight ones (")'),  # noqa: RUF001
    (r"\u00a0", "replace the non-breaking space with a plain one"),
    (r"(?i)=\s*(true|false|yes|no)\s*(#.*)?$", "write true or false, in lower case"),
    (r'=.*"[^"]*\\[^"\\ntu]', "put text that has backslashes in single quotes, which keep them as they are"),
    (r'^[^"]*"[^"]*$', "add the closing quote"),
    (r"^```", "remove this line, which is Markdown"),
    (r"^\s*(;|//)", "start a comment with #"),
    (r"^\s*\[[^\]]*$", "close the header with ]"),
    (r"^\s*[^\[=]*$", "write it as key = value; a switch is key = true"),
    (r"""=\s*[^\s"'\[{]""", 'put text in quotes, as in key = "text"'),
]

Keys = tuple[str, ...]


def text_in(file: BinaryIO, name: str) -> str:
    if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise Invalid(f"{name} is larger than the limit of {MAX_BYTES // 1024} KiB", "is it the right file?")
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise Invalid(f"{name} is not UTF-8 text", "save it as UTF-8") from None


def read_text(path: Path) -> str:
    """Return the text of a small file that a user wrote."""
    try:
        # Not blocking, so that a pipe in the folder cannot hang the reader.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise Invalid(f"{path} is not a regular file")
            return text_in(file, str(path))
    except PermissionError:
        raise Invalid(f"you may not read {path}", "run the command with sudo") from None
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}") from None


@dataclass(eq=False)
class Source:
    path: Path
    text: str
    data: dict[str, Any] = field(default_factory=dict)
    syntax_errors: list[Problem] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path, known: "Source | None" = None) -> "Source":
        """Read and parse a file. If it still has the text of `known`, return `known` itself."""
        try:
            text = read_text(path)
            return known if known and text and known.text == text else cls.parse(path, text)
        except Invalid as fault:
            return cls(path, "", syntax_errors=[Problem(path, fault.message, fault.fix)])

    @classmethod
    def parse(cls, path: Path, text: str) -> "Source":
        source = cls(path, text)
        try:
            source.data = _loads(text)
        except ValueError:
            source._salvage()
        return source

    def _salvage(self) -> None:
        """Report each broken statement and keep the others, so that one run shows every problem."""
        kept = []
        for line, statement in _statements(self.text):
            try:
                _loads(statement)
            except ValueError as error:
                self._syntax_error(error, line)
                if statement.lstrip().startswith("[") or len(self.syntax_errors) >= 20:
                    break  # the keys after a broken header would land in the wrong table
                statement = "\n" * statement.count("\n")
            kept.append(statement)
        try:
            self.data = _loads("".join(kept))
        except ValueError as error:
            self._syntax_error(error, 1)

    def _syntax_error(self, error: ValueError, first_line: int) -> None:
        position = _POSITION.search(str(error))
        line = first_line + (int(position[1]) - 1 if position and position[1] else 0)
        message = _POSITION.sub("", str(error))
        if message.startswith(("Cannot overwrite", "Cannot declare", "Duplicate")):
            message, fix = "this is already set above", "keep only one of the two"
        else:
            message = f"not valid TOML: {message[0].lower()}{message[1:200]}"
            fixes = (fix for pattern, fix in _SYNTAX_FIXES if re.search(pattern, self._line_text(line)))
            fix = next(fixes, "check the quotes, commas and brackets of this value")
        self.syntax_errors.append(Problem(self.path, message, fix, line, self._excerpt(line)))

    @cached_property
    def _rows(self) -> list[str]:
        return self.text.split("\n")

    def _line_text(self, line: int) -> str:
        return self._rows[line - 1].strip()[:200]

    def _excerpt(self, line: int) -> str:
        """Return a line of the file with its secrets hidden, because people paste these reports."""
        text = self._line_text(line)
        key = re.split(r"[\s=:]", text, maxsplit=1)[0]
        return f"{key} = …" if SECRET_NAME.search(key.strip("\"'")) else without_passwords(text)

    @cached_property
    def _lines(self) -> dict[Keys, int]:
        lines: dict[Keys, int] = {}
        table: Keys = ()
        for line, statement in _statements(self.text):
            try:
                paths = list(_key_paths(_loads(statement)))
            except ValueError:
                continue
            is_header = statement.lstrip().startswith("[")
            for keys in paths:
                lines.setdefault(keys if is_header else table + keys, line)
            if is_header:
                table = paths[-1]
        return lines

    def problem(self, keys: Keys, message: str, fix: str = "", *, fatal: bool = True) -> Problem:
        line = self._lines.get(keys)
        return Problem(self.path, message, fix, line, self._excerpt(line) if line else "", fatal)


@dataclass(frozen=True)
class Entry:
    """A value, and where the user wrote it."""

    source: Source
    keys: Keys
    value: Any

    @property
    def key(self) -> str:
        return self.keys[-1]

    def problem(self, message: str, fix: str = "", *, fatal: bool = True) -> Problem:
        return self.source.problem(self.keys, message, fix, fatal=fatal)

    def blame(self, fault: Invalid) -> Problem:
        return self.problem(fault.message, fault.fix)

    def children(self) -> list["Entry"]:
        return [Entry(self.source, (*self.keys, key), value) for key, value in self.value.items()]


def _loads(text: str) -> dict[str, Any]:
    too_deep = ValueError(f"Nested deeper than the limit of {MAX_DEPTH} levels")
    # tomllib needs quadratic memory for a long dotted key, so that is refused unread.
    if re.search(rf"(?m)^[ \t\[]*+(?:[\w\"' -]++\.){{{MAX_DEPTH}}}[\w\"' .-]*+[=\]]", text):
        raise too_deep
    try:
        data = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [data]
    for _ in range(MAX_DEPTH):
        nested = (item.values() if isinstance(item, dict) else item for item in level)
        level = [inner for items in nested for inner in items if isinstance(inner, dict | list)]
        if not level:
            return data
    raise too_deep


def _statements(text: str) -> Iterator[tuple[int, str]]:
    start = depth = 0
    line = 1
    for token in _TOKEN.finditer(text):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if token[0] == "\n" and depth <= 0:
            statement = text[start : token.end()]
            yield line, statement
            line += statement.count("\n")
            start, depth = token.end(), 0
    yield line, text[start:]


def _key_paths(table: dict[str, Any], parent: Keys = ()) -> Iterator[Keys]:
    for key, value in table.items():
        yield (*parent, key)
        if isinstance(value, dict):
            yield from _key_paths(value, (*parent, key))

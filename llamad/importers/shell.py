"""The commands of a shell script, with its variables filled in.

shlex undoes the quoting. It does not say what was quoted, so what has a meaning only outside quotes is marked first.
"""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field

from llamad.importers.found import Found
from llamad.problems import Invalid

# From Unicode's private range: a $ outside quotes, one inside double quotes, a leading ~ and the start of an operator.
_BARE, _QUOTED, _TILDE, _OPERATOR = "\ue000\ue001\ue002\ue003"
_PIECE = re.compile(
    r"""(?P<joined>(?:[ \t]\\[ \t]+\#.*|[ \t]?\\[ \t]*+)\n(?:[ \t]*\#.*\n)*)
    | (?P<heredoc><<-?[ ]*(?P<q>['"]?)(?P<end>\w+)(?P=q)(?P<rest>.*)\n(?s:.*?)^\s*(?P=end)$)
    | (?P<kept>\\.|'[^']*')
    | (?P<double>"(?:\$\([^()]*\)|\\(?s:.)|[^"\\])*")
    | (?P<comment>(?:^|(?<=\s))\#.*)
    | (?P<dollar>\$\((?:[^()]|\([^()]*\))*\)|\$\{[^}]*\}|`[^`]*`|\$)
    | (?P<tilde>(?:^|(?<=[\s=]))~(?=[/\s]))
    | (?P<redirect>(?:(?<=\s)\d|&)?(?:>>?|<)&?)
    | (?P<operator>&&|\|\||[;&|()\n])""",
    re.VERBOSE | re.MULTILINE,
)
_EXPANSION = re.compile(rf"([{_BARE}{_QUOTED}])(?:\{{(\w+)(\[[@*]\])?(?::?([-=?])([^}}]*))?\}}|(\w+|[@*])|\((.*)\))")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_BLOCKS = ("if", "elif", "for", "while", "until", "case", "function")
_FILLERS = ("then", "else", "do", "fi", "done", "esac", "{", "}", "$", "!")


def _marked(piece: re.Match[str]) -> str:
    text = piece[0]
    if piece["joined"]:  # guides put comments between the lines, which a real shell would not take
        return " " * (text[0] != "\\")
    if piece["heredoc"]:
        return f"{piece['rest']} {_OPERATOR}; "
    if piece["double"]:
        inner = re.sub(r"\$\([^()]*\)", lambda command: command[0].replace('"', ""), text)
        return re.sub(
            r"\\(?s:.)|\$", lambda part: {"$": _QUOTED, "\\$": "$", "\\`": "`", "\\\n": ""}.get(part[0], part[0]), inner
        )
    if piece["dollar"]:
        return shlex.quote(_BARE + (f"({text[1:-1]})" if text[0] == "`" else text[1:]))
    if piece["redirect"] or piece["operator"]:
        return f" '{_OPERATOR}{'>' if piece['redirect'] else text}' "
    return _TILDE if piece["tilde"] else "" if piece["comment"] else text


@dataclass
class Command:
    words: list[str]
    env: dict[str, str]
    folder: str | None


@dataclass
class Shell:
    found: Found
    env: dict[str, str] = field(default_factory=dict)  # what is exported
    folder: str | None = None
    arguments: list[str] = field(default_factory=list)
    _variables: dict[str, list[str]] = field(default_factory=dict)

    def commands(self, text: str) -> Iterator[Command]:
        self.found.spend(4 * len(text))
        # PowerShell's way to set a variable, and its and cmd's ways to continue a line.
        text = re.sub(r"(?m)^\s*\$env:(\w+) *= *", r"export \1=", re.sub(r" [`^]\r?\n", " \\\\\n", text))
        text = re.sub(
            r"(?<![^\s=])([A-Za-z]:|\.)\\[^\s'\"]+", lambda path: shlex.quote(path[0]), text.replace("\r\n", "\n")
        )
        try:
            tokens = shlex.split(_PIECE.sub(_marked, f"{text}\n"))
        except ValueError as error:
            raise Invalid(f"the shell syntax is broken: {str(error).lower()}", "check its quotes") from None
        for words in self._statements(iter(tokens)):
            if command := self._run(words):
                yield command

    def _statements(self, tokens: Iterator[str]) -> Iterator[list[str]]:
        words: list[str] = []
        for token in tokens:
            if token == f"{_OPERATOR}>":
                next(tokens, None)
            elif token == f"{_OPERATOR}(" and words and (array := _ASSIGNMENT.fullmatch(words[-1])):
                items = iter(lambda: next(tokens, f"{_OPERATOR})"), f"{_OPERATOR})")
                values = [part for item in items if not item.startswith(_OPERATOR) for part in self.expand(item)]
                self._variables[array[1]] = self._variables.get(array[1], []) * bool(array[2]) + values
                words = []
            elif token.startswith(_OPERATOR):
                yield words
                words = []
            else:
                words.append(token)
        yield words

    def _run(self, words: list[str]) -> Command | None:
        while words and words[0].replace(_BARE, "$") in _FILLERS:
            words = words[1:]
        if words and words[0] in _BLOCKS:
            self.found.notes.append(f"`{words[0]}` was not followed: everything in it was read as if it ran once")
            return None
        declares = bool(words) and words[0] in ("export", "local", "readonly", "declare")
        exports, words, own = declares and words[0] == "export", words[declares:], {}
        while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
            name, earlier = assignment[1], self._value(assignment[1]) if assignment[2] else None
            self.found.spend(sum(map(len, earlier or [])))
            own[name], words = " ".join(earlier or []) + " ".join(self.expand(assignment[3], split=False)), words[1:]
        if declares or not words:
            self._variables |= {name: [value] for name, value in own.items()}
            for name in [*own, *words]:
                if (exports or name in self.env) and name in self._variables:
                    self.env[name] = " ".join(self._variables[name])
            return None
        expanded = [part for word in words for part in self.expand(word)]
        if expanded[:1] == ["cd"] and expanded[1:]:
            self.folder = os.path.normpath(os.path.join(self.folder or self.found.folder, expanded[1]))
            return None
        self.found.spend(16 * len(self.env))
        return Command(expanded, self.env | own, self.folder) if expanded else None

    def _value(self, name: str) -> list[str] | None:
        if name in ("@", "*") or name.isdecimal():
            given = [str(self.found.folder / "script"), *self.arguments]
            return given[int(name[:4]) :][:1] or None if name.isdecimal() else self.arguments
        known = {"HOME": self.found.home, "PWD": self.folder or str(self.found.folder)} | self.env
        return self._variables.get(name, [known[name]] if name in known else None)

    def expand(self, word: str, *, split: bool = True) -> list[str]:
        whole = _EXPANSION.fullmatch(word)
        if whole and (whole[3] or whole[6] == "@"):
            self.found.spend(sum(len(item) + 16 for item in self._value(whole[2] or "@") or []))
            return self._value(whole[2] or "@") or []
        text = _EXPANSION.sub(self._expansion, word).replace(_TILDE, self.found.home)
        text = re.sub(f"[{_BARE}{_QUOTED}]", "$", text)
        return text.split() if split and whole and whole[1] == _BARE and not text.startswith("$(") else [text]

    def _expansion(self, match: re.Match[str]) -> str:
        name, command = match[2] or match[6], match[7]
        if command == "nproc":
            self.found.notes.append(f"$(nproc) was taken as this machine's {len(os.sched_getaffinity(0))}")
            return str(len(os.sched_getaffinity(0)))
        if command in ("pwd", "dirname $0", 'dirname "$0"'):
            return str(self.folder if command == "pwd" and self.folder else self.found.folder)
        value = self._value(name) if name else None
        if not any(value or []) and match[4] in ("-", "="):
            default = match[5].replace("$", _QUOTED).strip('"')
            return " ".join(self.expand(re.sub("^~", _TILDE, default), split=False))
        if value is None and name not in ("PATH", "LD_LIBRARY_PATH"):
            self.found.notes.append(f"${match[0][1:100]} is not known without running it; fill it in by hand")
            return f"${match[0][1:]}"
        self.found.spend(len(text := " ".join(value or [])))
        return text

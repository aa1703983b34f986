"""The commands of a shell script, with its variables filled in. Nothing is run."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from llamad.importers.found import Found
from llamad.importers.words import BARE, OPERATOR, PARENTHESES, QUOTED, TILDE, split, unmarked

_EXPANSION = re.compile(
    rf"(?P<mark>[{BARE}{QUOTED}])(?:(?P<plain>\w+|[@*])|(?P<command>{PARENTHESES})"
    r"|\{(?P<name>\w+|@)(?P<all>\[[@*]\])?(?:\[0\])?(?:(?P<how>:?[-=?]|%|##\*/)(?P<other>[^}]{0,500}))?\})"
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*+)(\+?)=(.*)", re.DOTALL)
_ONLY_ASSIGNS = re.compile(r"[ \t]*+(?:#.*|(?:export +)?\w+=.*)?")
_BLOCKS = ("if", "elif", "for", "while", "until", "case")
_FILLERS = ("then", "else", "do", "fi", "done", "esac", "{", "}", "$", "!")
_OPEN, _CLOSE = f"{OPERATOR}(", f"{OPERATOR})"


@dataclass
class Command:
    words: list[str]
    env: dict[str, str]
    folder: str | None


@dataclass
class Shell:
    """A shell's state while a script is read: its variables, its functions and its working directory."""

    found: Found
    env: dict[str, str] = field(default_factory=dict)  # what is exported
    folder: str | None = None
    arguments: list[str] = field(default_factory=list)
    variables: dict[str, list[str]] = field(default_factory=dict)
    functions: dict[str, list[str]] = field(default_factory=dict)
    exports_all: bool = False

    def commands(self, text: str) -> Iterator[Command]:
        self.found.spend(4 * len(text))
        return self._run_all(split(text))

    def _run_all(self, script: Iterable[str]) -> Iterator[Command]:
        tokens = iter(script)
        words: list[str] = []
        for token in tokens:
            if token == f"{OPERATOR}>":
                next(tokens, None)
            elif token == _OPEN and words and (array := _ASSIGNMENT.fullmatch(words[-1])):
                items = [item for item in self._until(tokens, _OPEN, _CLOSE) if not item.startswith(OPERATOR)]
                values = [part for item in items for part in self.expand(item)]
                self.variables[array[1]] = (self._value(array[1]) or [] if array[2] else []) + values
                words = []
            elif (token == _OPEN and words and words[-1] not in _FILLERS) or (token, words[:1]) == ("{", ["function"]):
                if token == "{" or "{" in tokens:
                    self.functions[words[-1]] = self._until(tokens, "{", "}")
                words = []
            elif token == _OPEN:
                self.found.spend(16 * (len(self.env) + len(self.variables)))
                inner = replace(self, env=dict(self.env), variables=dict(self.variables))
                yield from inner._run_all(self._until(tokens, _OPEN, _CLOSE))
            elif token.startswith(OPERATOR):
                yield from self._run(words)
                words = []
            else:
                words.append(token)
        yield from self._run(words)

    def _until(self, tokens: Iterator[str], opening: str, closing: str) -> list[str]:
        inside, depth = [], 1
        for token in tokens:
            if not (depth := depth + (token == opening) - (token == closing)):
                break
            inside.append(token)
        self.found.spend(16 * len(inside))
        return inside

    def _run(self, words: list[str]) -> Iterator[Command]:
        start = next((at for at, word in enumerate(words) if unmarked(word) not in _FILLERS), len(words))
        if (words := words[start:]) and words[0] in _BLOCKS:
            self.found.notes.append(f"`{words[0]}` was not followed: everything in it was read as if it ran once")
            return
        declares = bool(words) and words[0] in ("export", "local", "readonly", "declare")
        exports, own, rest = self.exports_all or words[:1] == ["export"], {}, list[str]()
        for word in words[1:] if declares else words:
            if (declares or not rest) and (assignment := _ASSIGNMENT.fullmatch(word)):
                earlier = self._value(assignment[1]) if assignment[2] else None
                own[assignment[1]] = " ".join(earlier or []) + " ".join(self.expand(assignment[3], split=False))
            else:
                rest.append(word)
        if declares or not rest:
            self.found.may_lack_keys |= any(_EXPANSION.search(word) for word in rest)  # as in export $(xargs <.env)
            self.variables |= {name: [value] for name, value in own.items()}
            for name in [*own, *rest]:
                if (exports or name in self.env) and name in self.variables:
                    self.env[name] = " ".join(self._value(name) or [])
        elif expanded := [part for word in rest for part in self.expand(word)]:
            yield from self._command(expanded, own)

    def _command(self, words: list[str], own: dict[str, str]) -> Iterator[Command]:
        self.found.spend(16 * len(self.env))
        program, path = words[0], self._absolute(words[1]) if words[1:] else None
        if program == "cd" and path:
            self.folder = path
        elif words in (["set", "-a"], ["set", "+a"], ["set", "-o", "allexport"]):
            self.exports_all = words[1] != "+a"
        elif program in self.functions:
            self.found.spend(sum(len(token) + 16 for token in self.functions[program]))
            called = replace(self, arguments=words[1:], env=self.env | own if own else self.env)
            yield from called._run_all(self.functions[program])
            self.folder = called.folder
        elif program in ("source", ".") and path:
            text = self.found.companion(path)
            if text is not None and all(map(_ONLY_ASSIGNS.fullmatch, text.splitlines())):
                yield from self.commands(text)
            else:
                self.found.skip_variables(f"`{program} {words[1]}`")
        else:
            yield Command(words, self.env | own, self.folder)

    def _absolute(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.folder or self.found.folder, path))

    def _value(self, name: str) -> list[str] | None:
        if name in ("@", "*"):
            value: list[str] | None = self.arguments
        elif name.isdecimal() or name == "BASH_SOURCE":
            at = int(name[:4]) if name.isdecimal() else 0
            value = [str(self.found.folder / "script"), *self.arguments][at : at + 1] or None
        else:
            own = self.env.get(name, {"HOME": self.found.home, "PWD": self._absolute(".")}.get(name))
            value = self.variables.get(name, None if own is None else [own])
        self.found.spend(sum(len(item) + 16 for item in value or []))
        return value

    def expand(self, word: str, *, split: bool = True) -> list[str]:
        whole = _EXPANSION.fullmatch(word)
        if whole and (whole["all"] or "@" in (whole["plain"], whole["name"])):
            return self._value(whole["name"] or "@") or []
        text = unmarked(_EXPANSION.sub(self._expansion, word).replace(TILDE, self.found.home))
        return text.split() if split and whole and whole["mark"] == BARE and not text.startswith("$(") else [text]

    def _inner(self, text: str) -> str:
        """Expand a variable's default, or the words inside a substitution."""
        marked = re.sub(r"^~", TILDE, text.strip().replace('"', "").replace("$", QUOTED))
        return " ".join(self.expand(marked, split=False))

    def _expansion(self, match: re.Match[str]) -> str:
        name, how = match["name"] or match["plain"], (match["how"] or "").lstrip(":")
        value = self._value(name) if name else None
        text = None if value is None else " ".join(value)
        if match["command"]:
            text = self._substitution(unmarked(match["command"][1:-1]).strip())
        elif not text and how in ("-", "="):
            text = self._inner(match["other"])
            self.variables |= {name: [text]} if how == "=" else {}
        elif text and how == "%":
            text = text.rpartition(".")[0] if match["other"] == ".*" else text.removesuffix(match["other"])
        elif text and how == "##*/":
            text = os.path.basename(text)
        if text is None and name not in ("PATH", "LD_LIBRARY_PATH"):
            self.found.notes.append(f"{unmarked(match[0])[:100]} is not known without running it; fill it in by hand")
            return unmarked(match[0])
        return text or ""

    def _substitution(self, command: str) -> str | None:
        if command == "nproc":
            self.found.notes.append(f"$(nproc) was taken as this machine's {len(os.sched_getaffinity(0))}")
            return str(len(os.sched_getaffinity(0)))
        if command == "pwd":
            return self._absolute(".")
        if "dirname" in command and re.search(r"\$\{?(0|BASH_SOURCE)", command):  # the script's folder, in any idiom
            return os.path.normpath(self.found.folder / ("../" * command.count("/..")))
        if read := re.fullmatch(r"(?:cat |<) *(\S+)", command):
            return f"$(cat {self._absolute(self._inner(read[1]))})"
        if command.startswith("("):
            sums = self._inner(re.sub(r"(?<![$\w{])(?=[A-Za-z_])", "$", command[1:-1]))
            if re.fullmatch(r"\d{1,9}( *[*+] *\d{1,9}){0,9}", sums):
                return str(sum(math.prod(map(int, term.split("*"))) for term in sums.split("+")))
        return None

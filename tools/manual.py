"""Writes the man pages and shell completions under a prefix: python -m tools.manual PREFIX"""

import argparse
import re
import sys
from pathlib import Path

import shtab
from argparse_manpage.manpage import Manpage

from llamad import __version__
from llamad.cli.parser import build_parser
from llamad.config.settings import MODEL, OPEN_TABLES, Setting
from llamad_top.cli import build_parser as build_top_parser
from tools import reference

_COMPLETIONS = {
    "bash": "share/bash-completion/completions/{}",
    "zsh": "share/zsh/vendor-completions/_{}",
    "fish": "share/fish/vendor_completions.d/{}.fish",
}
_LIST_MODELS = "ls /etc/llamad 2>/dev/null | sed -n '/^llamad\\.toml$/d; s/\\.toml$//p'"
_MODEL_NAMES = {"bash": "_llamad_models", "zsh": "_llamad_models", "fish": f"({_LIST_MODELS})"}
_PREAMBLE = {
    "bash": f'_llamad_models() {{ compgen -W "$({_LIST_MODELS})" -- "$1"; }}',
    "zsh": f"_llamad_models() {{ compadd -- $({_LIST_MODELS}) }}",
    "fish": "",
}
_SUMMARIES = {"llamad": "run llama.cpp models as systemd units", "llamad-top": "live dashboard of llamad's models"}


def _command_page(parser: argparse.ArgumentParser) -> str:
    about = {"project_name": "llamad", "version": __version__, "description": _SUMMARIES[parser.prog]}
    parser.man_short_description = about["description"]  # type: ignore[attr-defined]
    page = Manpage(parser, format="single-commands-section", _data=about | {"manual_title": "User Commands"})
    return f"{page}\n.SH SEE ALSO\n.BR llamad.toml (5),\n/usr/share/doc/llamad\n"


def _roff(text: str) -> str:
    return re.sub(r"`(.+?)`", r"\\fB\1\\fR", text.replace("-", "\\-"))


def _entries(settings: dict[str, Setting]) -> str:
    entries = []
    for name, setting in settings.items():
        default = f" Default: {text}." if (text := reference.default_text(setting)) else ""
        entries.append(_roff(f".TP\n`{name}` = {setting.kind.expects}\n{setting.doc}{default}\n"))
    return "".join(entries)


def _settings_page() -> str:
    tables = "".join(_roff(f".TP\n`[{name}]`\n{doc}\n") for name, doc in OPEN_TABLES.items())
    return f""".TH LLAMAD.TOML 5 "" "llamad {__version__}" "File Formats"
.SH NAME
llamad.toml \\- settings of llamad and its models
.SH SYNOPSIS
/etc/llamad/NAME.toml, /etc/llamad/llamad.toml
.SH A MODEL: NAME.toml
{_entries(MODEL)}{tables}.SH THE HOST: llamad.toml
{_roff(reference.DEFAULTS_NOTE)}
{_entries(reference.host_settings())}.SH SEE ALSO
.BR llamad (1),
/usr/share/doc/llamad
"""


def _add_completers(parser: argparse.ArgumentParser) -> None:
    completers = {"NAME": _MODEL_NAMES, "FILE": shtab.FILE, "DIR": shtab.DIRECTORY}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                _add_completers(command)
        elif action.metavar in completers:
            action.complete = completers[str(action.metavar)]  # type: ignore[attr-defined]


def files() -> dict[str, str]:
    found = {"share/man/man5/llamad.toml.5": _settings_page()}
    for parser in (build_parser(), build_top_parser()):
        found[f"share/man/man1/{parser.prog}.1"] = _command_page(parser)
        _add_completers(parser)
        for shell, path in _COMPLETIONS.items():
            found[path.format(parser.prog)] = shtab.complete(parser, shell, preamble=_PREAMBLE[shell])
    return found


if __name__ == "__main__":
    for name, text in files().items():
        path = Path(sys.argv[1], name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

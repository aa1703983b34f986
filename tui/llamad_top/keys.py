"""Every key, declared once: for the bindings, the line at the bottom and the help."""

from collections.abc import Iterable
from typing import NamedTuple

from rich.style import Style
from rich.text import Text


class Key(NamedTuple):
    keys: str
    shown: str
    action: str
    label: str = ""  # at the bottom of the screen
    help: str = ""
    controls: bool = False  # it needs root or the group llamad


KEYS = [
    Key("up,k", "↑ ↓ k j", "move(-1)", help="Choose a model; so does a click"),
    Key("down,j", "", "move(1)"),
    Key("pageup", "PgUp PgDn", "page(-1)", help="Scroll the open view, or the models; so does the wheel"),
    Key("pagedown", "", "page(1)"),
    Key("home,g", "Home End", "move(-100000)", help="The first and the last model"),
    Key("end,G", "", "move(100000)"),
    Key("s", "s", "command('Start')", "start", "Start the model", controls=True),
    Key("x", "x", "command('Stop')", "stop", "Stop it once its requests have finished", controls=True),
    Key("r", "r", "command('Restart')", "restart", "Restart it likewise", controls=True),
    Key("l", "l", "view('log')", "log", "Its live log", controls=True),
    Key("c", "c", "view('config')", "config", "Its TOML beside the generated files"),
    Key("t", "t", "view('requests')", "traffic", "The requests that went through the gateway"),
    Key("e", "e", "view('events')", "events", "Recent events, and every problem in full"),
    Key("slash", "/", "filter", "filter", "Filter by name, state or host"),
    Key("o", "o", "sort", "sort", "Sort by state, name, tok/s or memory"),
    Key("p,space", "p", "pause", "pause", "Freeze the screen, or go on"),
    Key("escape", "Esc", "leave", help="Back to the slots, or clear the filter"),
    Key("question_mark", "?", "help", "help", "This help"),
    Key("q,ctrl+c", "q", "quit", "quit", "Quit"),
]


def key_line(keys: Iterable[Key], target: str = "app", *, tight: bool = False) -> Text:
    """Return a line of keys and their labels, each of which can be clicked."""
    line = Text()
    for key in keys:
        click = Style.from_meta({"@click": f"{target}.{key.action}"})
        line.append(" " if tight else "  ").append(key.shown, click + Style(bold=True, color="cyan"))
        line.append(f"{':' if tight else ' '}{key.label}", click)
    return line

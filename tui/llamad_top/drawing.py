"""Bars, graphs and lines of text. Everything is rich.Text, so nothing is ever read as markup."""

import textwrap
from collections.abc import Sequence

from rich.cells import cell_len, chop_cells, set_cell_size
from rich.text import Text

from llamad.control.text import printable

Cell = tuple[str, str]  # text and style
_LEVELS = " ▁▂▃▄▅▆▇█"
# Red and yellow are kept for trouble. The terminal's own colours suit both its light and its dark look.
_MODEL_COLOURS = ("cyan", "magenta", "green", "blue", "bright_magenta", "bright_blue")
OTHERS: Cell = ("▒", "")
_STATES = {
    "busy": "bold green",
    "decode": "bold green",
    "loading": "yellow",
    "prefill": "yellow",
    "draining": "yellow",
    "failed": "bold red",
    "invalid": "bold red",
    "stopped": "dim",
    "asleep": "dim",
}


def line(*cells: Cell | str) -> Text:
    return Text.assemble(*(printable(c) if isinstance(c, str) else (printable(c[0]), c[1]) for c in cells))


def state_style(word: str) -> str:
    return _STATES.get(word, "")


def load_style(part: float | None, whole: float | None) -> str:
    share = part / whole if part and whole else 0
    return "red" if share >= 0.9 else "yellow" if share >= 0.75 else ""


def swatch(number: int) -> Cell:
    """Return the fill and colour of a model. Neighbours differ in their fill too, for a terminal with no colour."""
    return "█▓"[number % 2], _MODEL_COLOURS[number % len(_MODEL_COLOURS)]


def bar(parts: Sequence[tuple[float, Cell]], total: float | None, width: int) -> list[Cell]:
    """Draw a bar from parts of a total. Any part that is not empty gets at least one cell."""
    cells, filled, amount = [], 0, 0.0
    for size, (fill, style) in parts if total else []:
        amount += size
        least = filled + 1 if size > 0 else filled
        end = min(max(round(amount / (total or 1) * width), least), width)
        cells.append((fill * (end - filled), style))
        filled = end
    return [*cells, (("·" if total else "?") * (width - filled), "dim")]


def graph(values: Sequence[float | None], width: int, height: int) -> list[str]:
    """Draw values as rows of a graph, the newest on the right. Zero is the lowest line, and an unknown is a gap."""
    shown = [*[None] * width, *values][-width:] if width > 0 else []
    top = max(filter(None, shown), default=1)
    levels = [0 if value is None else 1 + round(min(value / top, 1) * (8 * height - 1)) for value in shown]
    return ["".join(_LEVELS[max(min(level - 8 * row, 8), 0)] for level in levels) for row in reversed(range(height))]


def wrapped(mark: str, sentence: str, style: str, width: int, indent: str = "") -> list[Text]:
    indent = indent or " " * len(mark)
    rows = textwrap.wrap(
        printable(sentence), max(width, 20), initial_indent=mark, subsequent_indent=indent, break_on_hyphens=False
    )
    return [line((row, style)) for row in rows]


def folded(raw: str, style: str, width: int) -> list[Text]:
    """Break a line of a file or a log to this width. Unlike `wrapped`, this keeps its blanks."""
    return [line((row, style)) for row in chop_cells(printable(raw.expandtabs(4)), max(width, 10)) or [""]]


def fitted(cell: str, width: int, *, right: bool = False) -> str:
    """Pad a cell to this width, or shorten it in the middle."""
    cell = printable(cell)
    if cell_len(cell) > width:
        # Names often differ only at their ends.
        end = set_cell_size(cell[::-1], (width - 1) // 2)[::-1]
        cell = f"{set_cell_size(cell, width - 1 - cell_len(end))}…{end}"
    padding = " " * (width - cell_len(cell))
    return padding + cell if right else cell + padding

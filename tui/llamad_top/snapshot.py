"""The screen's content, printed once."""

from rich.console import Console
from rich.text import Text

from llamad_top import detail, summary, table
from llamad_top.board import Board
from llamad_top.drawing import line


def print_snapshot(board: Board, width: int) -> None:
    lines = [*summary.headline(board, min(width, 100)), *summary.hardware(board, width), Text()]
    lines += table.models(board, width, live=False)
    for row in board.rows:
        if row.model["slots"]:
            lines += [Text(), line((f"Slots of {board.prefix(row.machine)}{row.model['name']}", "bold"))]
            lines += detail.facts(row.model, width) + detail.slots(row.model, min(width, 60))
    if notices := summary.notices(board, 1 << 16):  # each on one line, for grep
        lines += [Text(), *notices]
    for each in lines:
        each.rstrip()
    Console(width=width).print(Text("\n").join(lines), soft_wrap=True)

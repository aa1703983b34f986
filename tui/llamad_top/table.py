"""One line for each model. On a narrow screen, the columns that matter least give way."""

from collections.abc import Callable
from typing import NamedTuple

from rich.text import Text

from llamad.control import text
from llamad.control.types import ModelStatus
from llamad_top.board import Board, Row
from llamad_top.drawing import Cell, fitted, graph, line, state_style, swatch


class Column(NamedTuple):
    title: str
    cell: Callable[[Row], str]
    right: bool = False
    least: int = 0  # the least width, so that the column does not jump as its values change


def _state(model: ModelStatus) -> str:
    return model["state"] + (f" {model['load_progress']:.0%}" if model["load_progress"] else "")


def _endpoint(model: ModelStatus) -> str:
    url = model["url"] or text.UNKNOWN
    return "socket" if url.startswith("unix:") else url.removeprefix("http://").removesuffix("/v1")


_COLUMNS = [
    Column("HOST", lambda row: row.machine.name),
    Column("MODEL", lambda row: row.model["name"]),
    Column("STATE", lambda row: _state(row.model), least=7),
    Column("KIND", lambda row: row.model["kind"] or text.UNKNOWN, least=9),
    Column("GPU", lambda row: text.cards(row.model, row.machine.status) if row.machine.status else ""),
    Column("VRAM", lambda row: text.size(row.model["vram_bytes"]), right=True, least=7),
    Column("RAM", lambda row: text.size(row.model["ram_bytes"]), right=True, least=7),
    Column("SLOTS", lambda row: text.slots(row.model), right=True),
    Column("TOK/S", lambda row: text.rate(row.model["tokens_per_second"]), right=True),
    Column("TREND", lambda row: ""),
    Column("PREFILL", lambda row: text.rate(row.model["prefill_tokens_per_second"]).partition(".")[0], right=True),
    Column("CONTEXT", lambda row: text.count(row.model["context_size"]), right=True),
    Column("LAYERS", lambda row: text.layers(row.model), right=True),
    Column("ENDPOINT", lambda row: _endpoint(row.model)),
]
_FIRST_TO_GO = ["LAYERS", "CONTEXT", "KIND", "ENDPOINT", "TREND", "PREFILL", "GPU"]
_MARGIN = 4  # the cursor and the swatch


def models(board: Board, width: int, *, live: bool = True) -> list[Text]:
    if not board.rows:
        return _empty(board)
    hidden = ["HOST"] if len(board.machines) == 1 else []
    if not live:
        hidden.append("TREND")
    has_cards = any(status["gpus"] for _, status in board.statuses)
    if not has_cards:
        hidden += ["GPU", "VRAM", "LAYERS"]
    columns = [column for column in _COLUMNS if column.title not in hidden]
    cells = {column.title: [column.cell(row) for row in board.rows] for column in columns}
    widths = {
        c.title: min(max(len(c.title), c.least, *map(len, cells[c.title])), max(width // 4, width - 130, 12))
        for c in columns
    }
    widths |= {"TREND": max(width // 10, 8)} if live else {}
    gap = " " if width < 110 else "  "
    lesser = "RAM" if any(row.model["vram_bytes"] for row in board.rows) or not board.rows[0].model["kind"] else "VRAM"
    for title in [lesser, *_FIRST_TO_GO] if has_cards else _FIRST_TO_GO:
        if _MARGIN + sum(widths.values()) + len(gap) * (len(widths) - 1) >= width:
            widths.pop(title, None)
    columns = [column for column in columns if column.title in widths]
    titles = gap.join(fitted(column.title, widths[column.title], right=column.right) for column in columns)
    lines = [line(" " * _MARGIN, (titles, "bold"))]
    for index, row in enumerate(board.rows):
        model, is_chosen, mark = row.model, live and index == board.index, swatch(row.number)
        if "TREND" in widths and model["kind"]:
            cells["TREND"][index] = graph([point.rate for point in row.history], widths["TREND"], 1)[0]
        styles = {"STATE": state_style(model["state"]), "TREND": mark[1], "MODEL": "bold reverse" if is_chosen else ""}
        parts: list[Cell | str] = ["> " if is_chosen else "  "]
        parts.append(("!", "bold red") if model["problem"] else mark if model["kind"] else " ")
        for column in columns:
            cell = fitted(cells[column.title][index], widths[column.title], right=column.right)
            parts += [" " if column is columns[0] else gap, (cell, styles.get(column.title, ""))]
        lines.append(line(*parts))
        if row.machine.lost:
            lines[-1].stylize("dim")
    return lines


def _empty(board: Board) -> list[Text]:
    if any(status["models"] for _, status in board.statuses):
        return [line(f" No model matches “{board.filter}”. Esc clears the filter.")]
    steps = text.first_steps(board.statuses[0][1]) if board.statuses else ""
    return [line(f" {step}") for step in steps.splitlines()]

"""The selected model: its slots, graphs, files and log. Also the list of events."""

import functools
import re
import time
from collections.abc import Iterable, Mapping

from rich.text import Text

from llamad.control import text
from llamad.control.types import File, ModelStatus, SlotStatus
from llamad_top.board import Board, Row
from llamad_top.drawing import bar, fitted, folded, graph, line, load_style, state_style, swatch, wrapped

_EVENT_STYLES = {"error": "red", "warning": "yellow"}
_CLOCK_WIDTH, _LEAST_NAME_WIDTH = 9, 6


def _share(part: int | None, whole: int | None) -> str:
    return f"{part / whole:.0%}" if part is not None and whole else text.UNKNOWN


def _average(tokens: int | None, seconds: float | None) -> str:
    return text.rate(tokens / seconds if tokens and seconds else None)


def facts(model: ModelStatus, width: int) -> list[Text]:
    counted = model["counters"]
    cached = _share(counted["cached_tokens"], (counted["cached_tokens"] or 0) + (counted["prompt_tokens"] or 0))
    decode = _average(counted["generated_tokens"], counted["generated_seconds"])
    prefill = _average(counted["prompt_tokens"], counted["prompt_seconds"])
    rows = [
        " · ".join(filter(None, [model["kind"], model["url"]])),
        f"cache hits {cached} · drafts accepted {_share(counted['accepted_tokens'], counted['drafted_tokens'])}",
        f"average {decode} tok/s · prefill {prefill}",
    ]
    kept = ""
    if counted["context_bytes_written"] or model["kept_contexts"]:
        kept = f"{text.counted(model['kept_contexts'], 'conversation')} kept"
        if model["kept_bytes"]:
            kept += f" ({text.size(model['kept_bytes'])})"
        written = text.size(counted["context_bytes_written"])
        kept += f" · {written} written · {counted['saved_seconds']:.0f} s saved"
    lines = [part for row in rows if row for part in folded(row, "", width)]
    lines += wrapped("", kept, "", width) if kept else []
    return lines + (wrapped("", why, "dim", width) if (why := text.not_keeping(model)) else [])


def _slot(slot: SlotStatus, bar_width: int) -> Text:
    filled, size = slot["context_tokens"], slot["context_size"]
    # An older build tells only what it has added to the prompt.
    known = text.count(filled) if filled is not None or not slot["decoded_tokens"] else f"?+{slot['decoded_tokens']}"
    rate = slot["prefill_tokens_per_second" if slot["phase"] == "prefill" else "tokens_per_second"]
    fill = (
        bar([(filled, ("█", load_style(filled, size)))], size, bar_width)
        if filled is not None
        else [(" " * bar_width, "")]
    )
    phase = (f"{slot['phase']:<8}", state_style(slot["phase"]))
    return line(f"{slot['id']:>2} ", phase, *fill, f"{f'{known}/{size}':>14}{text.rate(rate):>7}")


def slots(model: ModelStatus, width: int) -> list[Text]:
    bar_width = max(min(width - 33, 40), 4)
    head = line((f" # PHASE   {'CONTEXT':<{bar_width + 14}}  TOK/S", "bold"))
    return [head, *(_slot(slot, bar_width) for slot in model["slots"])] if model["slots"] else []


def overview(row: Row, width: int) -> list[Text]:
    model = row.model
    lines = wrapped("", model["problem"], "red", width) if model["problem"] else []
    if row.machine.lost:
        return wrapped("", "What is shown is from before the connection was lost.", "dim", width)
    if model["state"] in ("stopped", "failed"):
        how = "Press s to start it." if row.machine.may_control else f"To start it: sudo llamad start {model['name']}"
        lines += wrapped("", how, "dim", width)
    if model["load_progress"]:
        share = model["load_progress"]
        lines.append(line("loading ", *bar([(share, ("█", "yellow"))], 1, min(width - 13, 40)), f" {share:.0%}"))
    return lines + facts(model, width) + slots(model, width)


def graphs(row: Row, width: int, height: int) -> list[Text]:
    points, colour = row.history[-max(width, 1) :], swatch(row.number)[1]
    rates, sizes = [point.rate for point in points], [point.memory for point in points]
    top_rate, top_size = max(filter(None, rates), default=None), max(filter(None, sizes), default=None)
    kind = "VRAM" if row.model["vram_bytes"] or (row.model["gpus"] and not row.model["ram_bytes"]) else "RAM"
    lower = max((height - 2) // 3, 1)
    return [
        line(("tok/s ", "bold"), text.rate(rates[-1] if rates else None), (f"  top {text.rate(top_rate)}", "dim")),
        *(line((levels, colour)) for levels in graph(rates, width, max(height - 2 - lower, 1))),
        line((f"{kind} ", "bold"), text.size(sizes[-1] if sizes else None), (f"  top {text.size(top_size)}", "dim")),
        *(line((levels, "dim")) for levels in graph(sizes, width, lower)),
    ]


def files(found: Iterable[File], width: int) -> list[Text]:
    lines = []
    for file in found:
        lines += folded(file["path"], "bold", width)
        for raw in ("You may not read this file." if file["text"] is None else file["text"]).splitlines():
            lines += folded(raw, "dim" if raw.startswith("#") else "cyan" if raw.startswith("[") else "", width)
        lines.append(Text())
    return lines


def log(lines: Iterable[str], width: int) -> list[Text]:
    return [part for raw in lines for part in _log_line(raw, width)]


@functools.lru_cache(maxsize=1024)
def _log_line(raw: str, width: int) -> list[Text]:
    """Wrap and colour one log line. The blanks with which llama-server pads its fields would waste a narrow pane."""
    level = re.match(r"(?:[\d.]+ )?([WE]) ", raw)
    style = {"W": "yellow", "E": "red"}[level[1]] if level else ""
    return wrapped("", " ".join(raw[:2000].split()), style, width, indent="  ")


def events(board: Board, width: int) -> list[Text]:
    lines = []
    for machine, event in board.events():
        clock = time.strftime("%H:%M:%S ", time.localtime(event["time"]))
        lines += wrapped(clock, board.prefix(machine) + event["text"], _EVENT_STYLES.get(event["level"], ""), width)
    return lines


def _seconds(value: float | None) -> str:
    return text.UNKNOWN if value is None else f"{value:.2f}s" if value < 10 else f"{value:.0f}s"


def requests(board: Board, width: int) -> list[Text]:
    found = [(machine, record) for machine, status in board.statuses for record in status["requests"]]
    columns = {"WAIT": 7, "FIRST": 7, "READ": 7, "REUSED": 7, "FROM": 5, "TOKENS": 7, "TOK/S": 7, "STATUS": 7}
    for optional in ("TOK/S", "WAIT", "TOKENS"):
        if width < _CLOCK_WIDTH + _LEAST_NAME_WIDTH + sum(columns.values()):
            del columns[optional]
    name_width = max(min(width - _CLOCK_WIDTH - sum(columns.values()), 32), _LEAST_NAME_WIDTH)

    def row(clock: str, name: str, cells: Mapping[str, str]) -> str:
        figures = "".join(cells[title].rjust(room) for title, room in columns.items())
        return f"{clock:<{_CLOCK_WIDTH}}{fitted(name, name_width)}{figures}"

    lines = [line((row("ENDED", "MODEL", {title: title for title in columns}), "bold"))]
    for machine, record in sorted(found, key=lambda item: item[1]["time"]):
        cells = {
            "WAIT": _seconds(record["wait_seconds"]),
            "FIRST": _seconds(record["first_token_seconds"]),
            "READ": text.count(record["prompt_tokens"]),
            "REUSED": text.count(record["cached_tokens"]),
            "FROM": record.get("cached_from") or text.UNKNOWN,
            "TOKENS": text.count(record["tokens"]),
            "TOK/S": text.rate(record["tokens_per_second"]),
            "STATUS": str(record["status"]),
        }
        clock = time.strftime("%H:%M:%S", time.localtime(record["time"]))
        style = "red" if record["status"] >= 500 else "yellow" if record["status"] >= 400 else ""
        lines.append(line((row(clock, board.prefix(machine) + record["asked"], cells), style)))
    return lines

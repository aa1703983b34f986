"""The top of the screen: the verdict, the cards and the host, and every problem."""

from rich.text import Text

from llamad.control import text
from llamad.control.types import GpuStatus, Status
from llamad_top.board import Board, Machine, numbers
from llamad_top.drawing import OTHERS, Cell, bar, fitted, line, load_style, swatch, wrapped

_MAKERS = ("NVIDIA ", "GeForce ", "AMD ", "Radeon ", "Intel ")
_HOT = 100  # °C, so that 75 is yellow and 90 red


def headline(board: Board, width: int) -> list[Text]:
    models = [model for machine, status in board.statuses for model in status["models"] if not machine.lost]
    count = sum(len(text.problems(status)) for _, status in board.statuses)
    verdict: Cell = (
        (f" {count} problem{'' if count == 1 else 's'} ", "bold reverse red") if count else ("all is well", "green")
    )
    if any(machine.lost for machine in board.machines):
        verdict = (" connection lost ", "bold reverse red")
    elif not board.statuses:
        verdict = ("connecting…", "yellow")
    running = sum(bool(model["kind"]) for model in models)
    rate = sum(model["tokens_per_second"] or 0 for model in models)
    totals = f"  {running} of {len(models)} running  {rate:.1f} tok/s" if models else ""
    waiting = sum(model["waiting"] + (model["queued"] or 0) for model in models)
    if waiting:
        totals += f"  {waiting} waiting"
    frozen = " FROZEN " if board.paused else ""
    left = line((" llamad ", "bold"), verdict, totals, ("  ", ""), (frozen, "bold reverse yellow"))
    left.truncate(width)
    names, room = ", ".join(machine.name for machine in board.machines), width - len(left) - 1
    return [left + line((fitted(names, room, right=True) if room >= 3 else "", "dim"))]


def _amount(used: int | None, total: int | None) -> Cell:
    used_text, total_text = (text.UNKNOWN if size is None else f"{size / 2**30:.1f}" for size in (used, total))
    return f" {f'{used_text}/{total_text} GiB':>15}", load_style(used, total)


def _card_name(gpu: GpuStatus) -> str:
    name = gpu["name"]
    for maker in _MAKERS:
        name = name.removeprefix(maker) if len(name) > len(maker) + 4 else name
    return f"{text.gpu_index(gpu)} {name}"


def _card(gpu: GpuStatus, status: Status, bar_width: int) -> list[Cell | str]:
    if gpu["problem"]:
        return [(gpu["problem"], "yellow")]
    counted = numbers(status)
    held = [
        (holder["name"], text.held(holder) or 0, swatch(counted.get(holder["name"], 0))) for holder in gpu["models"]
    ]
    others = max((gpu["used_bytes"] or 0) - sum(size for _, size, _ in held), 0)
    parts = [*held, ("other programs", others, OTHERS)] if others >= 64 << 20 else held
    load, power, heat = text.sensors(gpu)
    cells: list[Cell | str] = [*bar([part[1:] for part in parts], gpu["total_bytes"], bar_width)]
    cells += [_amount(gpu["used_bytes"], gpu["total_bytes"]), (f"{load:>7}", load_style(gpu["load_percent"], 100))]
    cells += [
        (f"{power:>11}", load_style(gpu["watts"], gpu["watts_cap"])),
        (f"{heat:>6}", load_style(gpu["celsius"], _HOT)),
    ]
    for name, size, fill in parts if bar_width >= 30 else []:
        cells += ["  ", fill, f" {name} {text.size(size)}"]
    return cells


def _host(status: Status, bar_width: int) -> list[Cell | str]:
    used, total, cpu = status["ram_used_bytes"], status["ram_total_bytes"], status["cpu_percent"]
    locked = sum(model["locked_bytes"] or 0 for model in status["models"])
    cells: list[Cell | str] = [*bar([(locked, ("█", "")), (max(used - locked, 0), OTHERS)], total, bar_width)]
    cells += [_amount(used, total), f", {locked / 2**30:.1f} locked" if locked else ""]
    return [*cells, (f"   CPU {text.UNKNOWN if cpu is None else f'{cpu:.0f}%'}", load_style(cpu, 100))]


def hardware(board: Board, width: int) -> list[Text]:
    def label(machine: Machine, name: str) -> str:
        return board.prefix(machine) + name

    names = [
        label(machine, name) for machine, status in board.statuses for name in ("RAM", *map(_card_name, status["gpus"]))
    ]
    name_width = min(max(map(len, names), default=0), width // 4)
    bar_width = max(min(width - name_width - 42, max(width // 4, 29)), 6)
    lines = []
    for machine, status in board.statuses:
        rows = [(_card_name(gpu), _card(gpu, status, bar_width)) for gpu in status["gpus"]]
        for name, cells in [*rows, ("RAM", _host(status, bar_width))]:
            lines.append(line(" ", (fitted(label(machine, name), name_width), "bold"), " ", *cells))
            if machine.lost:
                lines[-1].stylize("dim")
    return lines


def notices(board: Board, width: int, room: int = 1 << 30) -> list[Text]:
    """Return the lines of every problem and note, within `room` lines. With too little, each keeps its first lines."""
    found = [(f"{board.prefix(m)}{m.lost}. Reconnecting…", " ! ", "bold red") for m in board.machines if m.lost]
    for machine, status in board.statuses:
        found += [(board.prefix(machine) + problem, " ! ", "red") for problem in text.problems(status)]
        found += [(board.prefix(machine) + note, " · ", "yellow") for note in text.notes(status)]
    lines: list[Text] = []
    for index, (sentence, mark, style) in enumerate(found[:room]):
        rows = wrapped(mark, sentence, style, width - 2)
        share = max(-(-(room - len(lines)) // (len(found) - index)), 1)
        lines += rows[:share]
        if len(rows) > share:
            lines[-1].append("…", style)
    if len(found) > room:
        lines[-1] = line((f" ! and {len(found) - room + 1} more: press e", "red"))
    return lines

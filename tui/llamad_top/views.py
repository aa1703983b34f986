"""The status as text and tables. All of it is rich.Text, so no name is ever read as markup."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from llamad.control import text
from llamad.control.types import ModelStatus, Status

MODEL_COLUMNS = ("MODEL", "STATE", "SLOTS", "TOK/S", "MEMORY", "GPU", "URL")
_BAR_WIDTH = 30
_STYLES = {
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


def _bar(used: int | None, total: int | None) -> Text:
    if used is None or not total:
        return Text("not reported", "dim")
    share = min(used / total, 1)
    filled = round(share * _BAR_WIDTH)
    colour = "green" if share < 0.75 else "yellow" if share < 0.9 else "red"
    amount = f" {text.size(used)} / {text.size(total)}"
    return Text.assemble(("█" * filled, colour), ("░" * (_BAR_WIDTH - filled), "dim"), amount)


def memory(status: Status) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    for gpu in status["gpus"]:
        name = Text(text.printable(f"GPU {gpu['index']} {gpu['name'].removeprefix('NVIDIA ')}"), "bold")
        table.add_row(name, _bar(gpu["used_bytes"], gpu["total_bytes"]))
    ram = _bar(status["ram_used_bytes"], status["ram_total_bytes"])
    if locked := sum(model["locked_bytes"] or 0 for model in status["models"]):
        ram.append(f", {text.size(locked)} locked")
    table.add_row(Text("RAM", "bold"), ram)
    return table


def model_cells(model: ModelStatus, status: Status) -> list[Text]:
    return [
        Text(text.printable(model["name"])),
        Text(model["state"], _STYLES.get(model["state"], "")),
        Text(text.slots(model)),
        Text(text.rate(model["tokens_per_second"]), justify="right"),
        Text(text.memory(model)),
        Text(text.cards(model, status)),
        Text(text.printable(model["url"] or text.UNKNOWN)),
    ]


def slots(model: ModelStatus) -> RenderableType:
    if not model["slots"]:
        stopped = model["state"] in ("stopped", "failed")
        return Text(f"Start it with: llamad start {model['name']}" if stopped else "No slots to show.", "dim")
    table = Table(box=None, pad_edge=False)
    for column in ("SLOT", "PHASE", "DECODED", "CONTEXT", "TOK/S"):
        table.add_column(column, justify="left" if column == "PHASE" else "right")
    for slot in model["slots"]:
        decoded = str(slot["decoded_tokens"]) if slot["phase"] == "decode" else text.UNKNOWN
        phase = Text(slot["phase"], _STYLES.get(slot["phase"], ""))
        table.add_row(str(slot["id"]), phase, decoded, str(slot["context_size"]), text.rate(slot["tokens_per_second"]))
    return table


def problems(status: Status) -> Text:
    lines = [Text(f"! {problem}") for problem in text.problems(status)]
    return Text("\n").join(lines + [Text(f"· {note}", "yellow") for note in text.notes(status)])


def snapshot(status: Status) -> RenderableType:
    models = Table(*MODEL_COLUMNS, box=None, pad_edge=False)
    for model in status["models"]:
        models.add_row(*model_cells(model, status))
    parts = [memory(status), Text(), models if status["models"] else Text(text.first_steps(status))]
    for model in status["models"]:
        if model["slots"]:
            parts += [Text(f"\nSlots of {model['name']}", "bold"), slots(model)]
    if found := problems(status):
        parts += [Text(), found]
    return Group(*parts)

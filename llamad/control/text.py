"""Status values as words, the same in the CLI, the dashboard and a unit's status line."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from llamad.control.types import Download, GpuStatus, Holder, ModelStatus, Status

UNKNOWN = "-"


def printable(text: str) -> str:
    """Escape unprintable characters, so that names and log lines cannot reach a terminal as escape codes."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def ready_line(served_as: str, url: str, problem: str | None = None) -> str:
    line = f'Serving model "{served_as}" at {url}'
    if url.startswith("rpc:"):
        line = f"Serving as a worker at {url.removeprefix('rpc://')}"
    elif url.startswith("unix:"):
        line += " (set `port` to reach it over TCP)"
    return f"{line}. Warning: {problem}" if problem else line


def size(count: int | None) -> str:
    if count is None:
        return UNKNOWN
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def rate(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:.1f}"


def count(value: int | None) -> str:
    return UNKNOWN if value is None else str(value)


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def gpu_index(gpu: GpuStatus) -> str:
    if gpu["vendor"] == "rpc":
        return "rpc"
    return (
        ("igpu" if gpu["address"] else "soft" if gpu["shared"] else "ext")
        if gpu["index"] is None
        else str(gpu["index"])
    )


def sensors(gpu: GpuStatus) -> tuple[str, str, str]:
    """Return a card's load, power and temperature as text."""
    load, watts, cap, heat = (
        UNKNOWN if value is None else f"{value:.0f}"
        for value in (gpu["load_percent"], gpu["watts"], gpu["watts_cap"], gpu["celsius"])
    )
    if load != UNKNOWN:
        load += "%"
    if heat != UNKNOWN:
        heat += "°C"
    return (
        "asleep" if gpu["asleep"] else load,
        UNKNOWN if watts == cap == UNKNOWN else f"{watts}/{cap} W",
        heat,
    )


def held(holder: Holder) -> int | None:
    return holder["reserved_bytes"] if holder["used_bytes"] is None else holder["used_bytes"]


def cards(model: ModelStatus, status: Status) -> str:
    is_here = model["url"] and model["state"] != "remote"
    indexes = {gpu["uuid"]: gpu_index(gpu) for gpu in status["gpus"]}
    return ",".join(indexes.get(card, "?") for card in model["gpus"]) or ("cpu" if is_here else UNKNOWN)


def layers(model: ModelStatus) -> str:
    """Return how many of a model's layers are on the GPU, out of all of them."""
    return f"{count(model['gpu_layers'])}/{model['layers']}" if model["layers"] else UNKNOWN


def slots(model: ModelStatus) -> str:
    busy, queue = sum(slot["phase"] != "idle" for slot in model["slots"]), (model["queued"] or 0) + model["waiting"]
    in_use = f"{busy}/{len(model['slots'])}" if model["slots"] else UNKNOWN
    return f"{in_use} +{queue}" if queue else in_use


def memory(model: ModelStatus) -> str:
    if model["vram_bytes"] is not None:
        return f"{size(model['vram_bytes'])} VRAM"
    return UNKNOWN if model["ram_bytes"] is None else f"{size(model['ram_bytes'])} RAM"


def progress(download: Download) -> str:
    done, total = download["done_bytes"], download["total_bytes"]
    if not total:
        return f"{download['name']}: starting its download"
    return f"{download['name']}: [{'#' * (20 * done // total):.<20}] {size(done)} of {size(total)}"


def problems(status: Status) -> list[str]:
    found = [f"{model['name']}: {model['problem']}" for model in status["models"] if model["problem"]]
    return [printable(problem) for problem in status["problems"] + found]


def notes(status: Status) -> list[str]:
    """Return a line for each thing that is under way or due, and is not a problem."""
    found = ["paused: no model runs, and requests get 503, until `llamad resume`"] if status["paused"] else []
    found += map(progress, status["downloads"])
    for model in status["models"]:
        if model.get("waits_for"):  # `llamad-top --host` can show an older daemon
            found.append(f"{model['name']}: {model['waits_for']}")
        elif model["restart_pending"]:
            found.append(f"{model['name']}: restart pending; its new settings apply once its requests have finished")
        elif model["outdated"]:
            name = model["name"]
            found.append(f"{name}: {model['outdated']} since it started; `llamad restart {name}` applies that")
        if model.get("keeping_limited"):
            found.append(f"{model['name']}: {model['keeping_limited']}")
    return [printable(note) for note in found]


def not_keeping(model: ModelStatus) -> str | None:
    why = model.get("keeping_off")
    return why and f"conversations are not kept, because {why}"


def first_steps(status: Status) -> str:
    return (
        "No models yet. Run `sudo llamad add NAME /path/to/model.gguf`, or write "
        f"{printable(status['config_dir'])}/NAME.toml:\n\n"
        '    model = "/path/to/model.gguf"\n\n'
        + (f'Then ask {printable(url)} for "NAME", or run' if (url := status["gateway_url"]) else "Then run")
        + ": llamad start NAME"
    )

"""The status in Prometheus's text format. A value that is not known has no line."""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric

from llamad.control import text
from llamad.control.types import ModelStatus, Status

_STATES = ("invalid", "stopped", "loading", "idle", "busy", "asleep", "draining", "failed", "remote")
# The name of each metric, then the field that it comes from and its meaning.
_HOST = {
    "ram_total_bytes": ("ram_total_bytes", "Host memory"),
    "ram_used_bytes": ("ram_used_bytes", "Host memory in use"),
    "cpu_percent": ("cpu_percent", "Load of all cores since the reading before"),
    "paused": ("paused", "1 between pause and resume"),
    "problems": ("problems", "Problems in the status, those of models included"),
}
_GPU = {
    "memory_total_bytes": ("total_bytes", "Memory of the card"),
    "memory_used_bytes": ("used_bytes", "Memory in use, by any program"),
    "load_percent": ("load_percent", "Load of the card"),
    "power_watts": ("watts", "Power that it draws"),
    "power_cap_watts": ("watts_cap", "The most that it may draw"),
    "temperature_celsius": ("celsius", "Its temperature"),
    "asleep": ("asleep", "1 while it is suspended"),
}
_HOLDER = {
    "vram_bytes": ("used_bytes", "Memory that the model holds on the card"),
    "vram_reserved_bytes": ("reserved_bytes", "Memory that the ledger keeps for it there"),
}
_MODEL = {
    "problem": ("problem", "1 while the status has a problem for it"),
    "decode_tokens_per_second": ("tokens_per_second", "Tokens that it generates, over all slots"),
    "prefill_tokens_per_second": ("prefill_tokens_per_second", "Tokens of prompts that it reads"),
    "slots": ("slots", "Its slots"),
    "slots_busy": ("busy", "Slots that are at work"),
    "queued_requests": ("queued", "Requests that wait for a slot"),
    "waiting_requests": ("waiting", "Requests that wait in the gateway for it to load"),
    "kept_contexts": ("kept_contexts", "Conversations that are saved"),
    "kept_bytes": ("kept_bytes", "The size of its saved conversations"),
    "context_size_tokens": ("context_size", "The context of one request"),
    "layers": ("layers", "Its layers, the output included"),
    "gpu_layers": ("gpu_layers", "Layers that are on a GPU"),
    "ram_bytes": ("ram_bytes", "Resident host memory"),
    "locked_bytes": ("locked_bytes", "Locked host memory"),
}
_COUNTERS = {
    "starts": "Starts, failed ones included",
    "failures": "Failed starts and crashes",
    "requests": "Requests through the gateway",
    "request_errors": "Requests that ended with a status of 500 or more",
    "wait_seconds": "Time that they waited for it to load",
    "contexts_reused": "Requests that went on from a restored conversation",
    "context_bytes_written": "What saving conversations wrote, to RAM or disk",
    "saved_seconds": "The prefill that they spared, less the waits for saving and restoring",
    "prompt_tokens": "Tokens of prompts that it has read",
    "prompt_seconds": "Time spent on those",
    "generated_tokens": "Tokens of the requests that have ended",
    "generated_seconds": "Time spent on those",
    "cached_tokens": "Tokens of prompts that were in its cache",
    "drafted_tokens": "Tokens that were drafted",
    "accepted_tokens": "Drafted tokens that were accepted",
}
Rows = list[tuple[dict[str, str], Mapping[str, Any]]]  # labels, and the fields that they go with


def _family(name: str, meaning: str, rows: Rows, field: str, kind: str = "gauge") -> Metric:
    metric = Metric(f"llamad_{name}", f"{meaning}.", kind)
    sample_name = f"{metric.name}_total" if kind == "counter" else metric.name
    for labels, fields in rows:
        if fields[field] is not None:
            metric.add_sample(sample_name, labels, float(fields[field]))
    return metric


def _fields(model: ModelStatus) -> dict[str, Any]:
    slots = model["slots"]
    busy = sum(slot["phase"] != "idle" for slot in slots) if slots else None
    return {**model, "problem": bool(model["problem"]), "slots": len(slots) or None, "busy": busy}


class _Collector:
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        host: Rows = [({}, {**status, "problems": len(text.problems(status))})]
        cards = [
            ({"gpu": gpu["uuid"], "index": text.gpu_index(gpu), "name": gpu["name"]}, gpu) for gpu in status["gpus"]
        ]
        holders: Rows = [({"model": held["name"], **labels}, held) for labels, gpu in cards for held in gpu["models"]]
        models: Rows = [({"model": model["name"]}, _fields(model)) for model in status["models"]]
        tables: list[tuple[str, dict[str, tuple[str, str]], Rows]] = [
            ("", _HOST, host),
            ("gpu_", _GPU, [*cards]),
            ("model_", _HOLDER, holders),
            ("model_", _MODEL, models),
        ]
        for prefix, table, rows in tables:
            for name, (field, meaning) in table.items():
                yield _family(prefix + name, meaning, rows, field)
        states: Rows = [
            (labels | {"state": state}, {"is": model["state"] == state})
            for labels, model in models
            for state in _STATES
        ]
        yield _family("model_state", "1 for the state that it is in", states, "is")
        counters: Rows = [(labels, model["counters"]) for labels, model in models]
        for name, meaning in _COUNTERS.items():
            yield _family(f"model_{name}", meaning, counters, name, "counter")


def exposition(status: Status) -> bytes:
    return generate_latest(_Collector(status))

"""Statuses for the dashboard, in states that need hardware or would never hold still."""

import contextlib
import math
import threading

from llamad.control.client import CallError
from llamad_top.link import Link

GIB = 1 << 30
_COUNTED = ["starts", "failures", "requests", "request_errors", "wait_seconds"]
_COUNTED += ["contexts_reused", "context_bytes_written", "saved_seconds"]
NOON = 1_800_000_000


def slot(number, phase="idle", filled=0, decoded=0, rate=None):
    rates = {"tokens_per_second": None, "prefill_tokens_per_second": None}
    rates["prefill_tokens_per_second" if phase == "prefill" else "tokens_per_second"] = rate
    return {
        "id": number,
        "phase": phase,
        "context_size": 32768,
        "context_tokens": filled,
        "decoded_tokens": decoded,
    } | rates


def model(name, state="idle", port=8080, **more):
    running = state not in ("stopped", "failed", "invalid")
    counters = dict.fromkeys(["prompt_tokens", "prompt_seconds", "generated_tokens", "generated_seconds"])
    counters |= dict.fromkeys(["cached_tokens", "drafted_tokens", "accepted_tokens"]) | dict.fromkeys(_COUNTED, 0)
    found = dict.fromkeys(["kind", "load_progress", "problem", "outdated", "pid", "queued", "vram_bytes", "ram_bytes"])
    found |= dict.fromkeys(["locked_bytes", "tokens_per_second", "prefill_tokens_per_second"])
    found |= {
        "name": name,
        "state": state,
        "restart_pending": False,
        "waiting": 0,
        "waits_for": None,
        "kept_contexts": 0,
        "kept_bytes": 0,
        "keeping_off": None,
        "keeping_limited": None,
        "url": f"http://127.0.0.1:{port}/v1",
        "slots": [],
    }
    found |= {"served_as": name, "counters": counters, "context_size": 32768, "layers": 33, "gpu_layers": 0, "gpus": []}
    if running:
        found |= {"kind": "pinned", "pid": 100, "ram_bytes": GIB // 2, "locked_bytes": 0}
    if state in ("idle", "busy"):
        found |= {
            "slots": [slot(n) for n in range(4)],
            "queued": 0,
            "tokens_per_second": 0,
            "prefill_tokens_per_second": 0,
        }
    return found | more


def gpu(index, name, total, held, **more):
    holders = [{"name": name, "used_bytes": size, "reserved_bytes": size} for name, size in held.items()]
    found = {"index": index, "uuid": f"GPU-{index}", "name": name, "vendor": "nvidia", "address": f"0000:0{index}:00.0"}
    found |= dict.fromkeys(["integrated", "shared", "asleep"], False) | {"problem": None, "models": holders}
    found |= dict.fromkeys(["load_percent", "watts", "watts_cap", "celsius"])
    return found | {"total_bytes": total, "used_bytes": sum(held.values())} | more


def status(models, gpus=(), events=(), **more):
    found = {"host": "lab", "config_dir": "/etc/llamad", "models": models, "gpus": list(gpus), "problems": []}
    found |= {"ram_total_bytes": 64 * GIB, "ram_used_bytes": 13 * GIB, "cpu_percent": 12.0}
    found |= {"gateway_url": "http://127.0.0.1:9930/v1", "paused": False, "downloads": [], "requests": []}
    rows = [{"time": NOON + 7 * number, "level": level, "text": text} for number, (level, text) in enumerate(events)]
    return found | {"events": rows} | more


def _busy(tick, **more):
    rate = round(41 + 6 * math.sin(tick / 3), 1) if tick % 20 > 3 else 0
    slots = [slot(0, "decode", 9120, 412, rate), slot(1, "prefill", 30100, rate=1180.5), slot(2, filled=2200), slot(3)]
    counters = {"prompt_tokens": 52000, "prompt_seconds": 44.0, "generated_tokens": 9100, "generated_seconds": 215.0}
    counters |= {"cached_tokens": 98000, "drafted_tokens": 800, "accepted_tokens": 570} | dict.fromkeys(_COUNTED, 0)
    counters |= {"contexts_reused": 4, "context_bytes_written": 5 * GIB, "saved_seconds": 38.2}
    rates = {"tokens_per_second": rate, "prefill_tokens_per_second": 1180.5}
    return model("qwen", "busy", slots=slots, queued=2, counters=counters, locked_bytes=3 * GIB, **rates, **more)


STARTED = [("info", "qwen: starting"), ("info", 'qwen: Serving model "qwen" at http://127.0.0.1:8080/v1')]
CAUSE = "it ran out of memory while loading; lower ctx-size or n-gpu-layers, or stop another model"


def idle(tick):
    return status([model("gemma", "stopped", 8081), model("qwen")], events=STARTED)


def busy(tick):
    loading = model("gemma", "loading", 9930, load_progress=0.45, kind="on demand", waiting=3)
    done = {"time": NOON + 60, "model": "qwen", "asked": "qwen-fast", "status": 200, "wait_seconds": 1.52}
    done |= {
        "first_token_seconds": 1.9,
        "prompt_tokens": 812,
        "cached_tokens": 20480,
        "cached_from": "ram",
        "tokens": 301,
        "tokens_per_second": 42.5,
    }
    left = done | {"time": NOON + 75, "status": 499, "wait_seconds": 0, "tokens": None, "tokens_per_second": None}
    return status([loading, _busy(tick)], events=STARTED, requests=[done, left])


def failed(tick):
    bad = "/etc/llamad/typo.toml:3: unknown key `prot`; did you mean `port`?"
    models = [model("big", "failed", 8082, problem=CAUSE), model("qwen", "draining", restart_pending=True)]
    models.append(model("typo", "invalid", problem=bad, url=None, context_size=None, layers=None))
    return status(models, events=[*STARTED, ("error", f"big: failed: {CAUSE}")])


def two_cards(tick):
    sensors = {"load_percent": 97, "watts": 171.0, "watts_cap": 180.0, "celsius": 78}
    first = gpu(
        0, "NVIDIA GeForce GTX 1080", 8 * GIB, {"embed": GIB, "qwen": 5 * GIB}, used_bytes=int(6.6 * GIB), **sensors
    )
    second = gpu(1, "NVIDIA GeForce GTX 970", 4 * GIB, {"qwen": 3 * GIB}, watts_cap=145.0, celsius=55)
    models = [model("embed", port=8083, gpus=["GPU-0"], gpu_layers=33, vram_bytes=GIB), model("gemma", "stopped", 8081)]
    models.append(_busy(tick, gpus=["GPU-0", "GPU-1"], gpu_layers=33, vram_bytes=8 * GIB))
    return status(models, [first, second], STARTED)


class Stage(Link):
    """Answers the calls that the keys make."""

    def __init__(self, name="", log=("srv  llama_server: model loaded",)):
        self.name, self.calls, self._log = name, [], log

    @contextlib.contextmanager
    def client(self, timeout=None):
        yield self

    def call(self, method, name):
        if method == "GetFiles":
            toml = {"path": f"/etc/llamad/{name}.toml", "text": 'model = "/srv/m.gguf"\n\n[server]\nctx-size = 32768\n'}
            return {"files": [toml, {"path": f"/var/lib/llamad/{name}/config.ini", "text": "[*]\nctx-size = 32768\n"}]}
        self.calls.append((method, name))
        if name == "big":
            raise CallError("io.llamad.Failed", {"name": name, "reason": CAUSE})
        return {}

    def stream(self, method, name):
        yield from ({"line": line} for line in self._log)
        threading.Event().wait(1)

    def hang_up(self):
        pass

"""One model, as clients see it."""

from collections.abc import Mapping
from dataclasses import dataclass

from llamad.control.types import Counters, ModelStatus, SlotStatus
from llamad.daemon.conversations.store import Saved
from llamad.daemon.observe.sampler import Sample, Sampler
from llamad.hardware import host
from llamad.hardware.reading import Reading
from llamad.policy import wording
from llamad.policy.states import Admitting, Model, Running, Starting


def _rounded(rate: float | None) -> float | None:
    return None if rate is None else round(rate, 1)


@dataclass(frozen=True)
class Surroundings:
    """What the rest of the daemon knows about one model."""

    sampler: Sampler | None
    cards: Mapping[str, Reading]
    url: str | None
    waiting: int
    waits_for: str | None
    let_in: int  # requests that the gateways have let in, whether or not they have a slot yet
    kept: list[Saved]
    keeping_limited: str | None
    totals: Mapping[str, float]


def model_status(model: Model, around: Surroundings) -> ModelStatus:
    run, pid, launch, sampler = model.run, model.unit.pid, model.launch, around.sampler
    sample = sampler.sample if sampler else Sample()
    slots = [
        SlotStatus(
            id=slot.id,
            phase=slot.phase,
            context_size=slot.context,
            context_tokens=slot.filled,
            decoded_tokens=slot.decoded,
            tokens_per_second=_rounded(sample.slot_rates.get(slot.id)) if slot.phase == "decode" else None,
            prefill_tokens_per_second=_rounded(sample.slot_rates.get(slot.id)) if slot.phase == "prefill" else None,
        )
        for slot in sample.slots
    ]
    held = {card: found.by_process[pid] for card, found in around.cards.items() if pid in found.by_process}
    memory = host.process_memory(pid) if pid else None
    placement, planned = (launch.placement, launch.gpus) if launch else (None, [])
    moved_by_server = run and run.spill and placement and "fit" not in placement.options
    return ModelStatus(
        name=model.name,
        state=_state_word(model, sample, slow=bool(sampler and sampler.slow)),
        kind=("on demand" if model.on_demand else "pinned") if run or isinstance(model.state, Admitting) else None,
        load_progress=_progress(model),
        problem=wording.problem(model),
        restart_pending=model.is_restart_pending,
        outdated=wording.outdated(model),
        url=around.url,
        served_as=launch.served_as if launch else None,
        pid=pid or None,
        tokens_per_second=_rounded(sample.decode_rate),
        prefill_tokens_per_second=_rounded(sample.prefill_rate),
        slots=slots,
        queued=max(sample.queued, around.let_in - len(slots)) if slots and sample.queued is not None else sample.queued,
        waiting=around.waiting,
        waits_for=around.waits_for,
        kept_contexts=len(around.kept),
        kept_bytes=sum(saved.size for saved in around.kept),
        keeping_off=launch.serving.why_not_kept if launch and not launch.serving.embeds else None,
        keeping_limited=around.keeping_limited,
        counters=_counters(around.totals),
        context_size=slots[0]["context_size"] if slots else placement.context if placement else None,
        layers=placement.layers if placement else None,
        gpu_layers=placement.gpu_layers if placement and not moved_by_server else None,
        gpus=planned if held.keys() <= set(planned) else list(held),
        vram_bytes=sum(held.values()) if held else None,
        ram_bytes=memory.resident if memory else None,
        locked_bytes=memory.locked if memory else None,
    )


def _counters(totals: Mapping[str, float]) -> Counters:
    def whole(name: str) -> int | None:
        return int(totals[name]) if name in totals else None

    return Counters(
        starts=whole("starts") or 0,
        failures=whole("failures") or 0,
        requests=whole("requests") or 0,
        request_errors=whole("request_errors") or 0,
        wait_seconds=round(totals.get("wait_seconds", 0), 3),
        contexts_reused=whole("contexts_reused") or 0,
        context_bytes_written=whole("context_bytes_written") or 0,
        saved_seconds=round(totals.get("saved_seconds", 0), 1),
        prompt_tokens=whole("prompt_tokens"),
        prompt_seconds=totals.get("prompt_seconds"),
        generated_tokens=whole("generated_tokens"),
        generated_seconds=totals.get("generated_seconds"),
        cached_tokens=whole("cached_tokens"),
        drafted_tokens=whole("drafted_tokens"),
        accepted_tokens=whole("accepted_tokens"),
    )


def _progress(model: Model) -> float | None:
    """The server gives no percentage, but the kernel knows how much of the file it has taken in."""
    need = model.versions.need
    if not (isinstance(model.state, Starting) and model.unit.pid and need and need.demand):
        return None
    return round(min(host.bytes_taken_in(model.unit.pid) / max(need.demand.shape.weights, 1), 0.99), 2)


def _state_word(model: Model, sample: Sample, *, slow: bool) -> str:
    if not isinstance(model.state, Running):
        return wording.state_word(model)
    working = any(slot.phase != "idle" for slot in sample.slots) if sample.slots else sample.running
    return "asleep" if sample.asleep else "busy" if working or slow else wording.state_word(model)

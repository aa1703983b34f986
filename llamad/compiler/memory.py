"""Builds a model's need for memory from its options, its cards and what its earlier launches showed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from llamad.config.kinds import truth
from llamad.generated import Learned
from llamad.launch.pinning import MASKS
from llamad.llamacpp.demand import MIB, Demand
from llamad.llamacpp.devices import cache_in_fit_print
from llamad.memory.cards import Offer
from llamad.memory.placement import MAX_CONTEXT, MIN_CONTEXT, Need
from llamad.stored import digest

# What a backend's runtime takes on a card, until a launch has been measured. CUDA's grows with the card.
_OVERHEADS = {"CUDA": 512 * MIB, "ROCm": 512 * MIB}
_OTHER_OVERHEAD = 192 * MIB


def files_digest(stamps: Mapping[str, list[int]], env: Mapping[str, str], workers: list[str]) -> str:
    """Return a digest of the files, card masks and workers. What was learned about memory holds until it changes."""
    return digest(stamps, [env.get(mask) for mask in MASKS], workers)


def need_for(
    name: str,
    demand: Demand | None,
    options: Mapping[str, str],
    offers: Sequence[Offer],
    learned: Learned,
    *,
    may_choose: bool,
    trusted: bool = True,
) -> Need:
    cards = tuple(offer.card for offer in offers)
    fit = truth(options.get("fit"))
    # A user who sets one of these has asked for llama.cpp's own fitting.
    left_to_server = fit or "fit-target" in options or "fit-ctx" in options
    return Need(
        name,
        demand,
        cards,
        tuple(learned.overheads.get(card.id, _OVERHEADS.get(backend, _OTHER_OVERHEAD)) for card, backend, _ in offers),
        may_choose,
        may_spill=fit is not False,
        may_page="mmap" in options or "load-mode" in options,
        sure=bool(demand and demand.sure and trusted and not left_to_server and not learned.too_low),
        basis=digest(demand, [card.id for card in cards], may_choose, fit, left_to_server),
        files=learned.files,
    )


def with_measured_cache(demand: Demand, path: str, ask: Callable[[list[str]], str]) -> Demand:
    """Return the demand with its cache measured, for an architecture whose cache llamad can only guess.

    llama-fit-params is asked about two contexts, and a straight line through its answers gives the rest.
    """
    words = ["--model", path, "--fit-print", "on", "--device", "none", "--parallel", str(demand.streams)]
    words += [
        "--cache-type-k",
        demand.key_type,
        "--cache-type-v",
        demand.value_type,
        "--ubatch-size",
        str(demand.batch),
    ]
    words += ["--flash-attn", "on" if demand.flash else "off"]
    if demand.full_window:
        words.append("--swa-full")
    low, high = (size * demand.streams for size in (MIN_CONTEXT, MAX_CONTEXT))
    small, large = (cache_in_fit_print(ask([*words, "--ctx-size", str(size)])) for size in (low, high))
    if small is None or large is None:
        return demand
    per_token = (large - small) / (high - low)
    # llama-fit-params takes no --kv-unified, and what does not grow with the context is held for each slot.
    fixed = max(int(small - per_token * low), 0) * demand.slots // demand.streams
    return replace(demand, measured_cache=(fixed, per_token))

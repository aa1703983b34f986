"""What to change so that a model fits, the cheapest first."""

from dataclasses import replace

from llamad.control.text import size
from llamad.llamacpp.demand import CACHE_TYPES, Demand
from llamad.memory.placement import HOST, FreeBytes, Need, Search, at_context

_LEAST_CONTEXT = 512


def largest_context(need: Need, demand: Demand, room: FreeBytes) -> int | None:
    """Return the largest context for one request that fits, up to the trained length."""
    search = Search(need, room)
    context = search.largest_context(demand, _LEAST_CONTEXT, demand.shape.trained)
    return context if context and search.fits(at_context(demand, context)) else None


def fixes(need: Need, demand: Demand, room: FreeBytes) -> list[str]:
    """Return changes that each make the model fit by themselves. `demand` must have its context set."""
    search, found = Search(need, room), []
    if context := largest_context(need, demand, room):
        found.append(f"less context: ctx-size = {context * demand.streams}")
    if max(CACHE_TYPES.get(kind, 0) for kind in (demand.key_type, demand.value_type)) > CACHE_TYPES["q8_0"]:
        smaller = replace(demand, key_type="q8_0", value_type="q8_0", flash=True)
        options = 'cache-type-k = "q8_0", cache-type-v = "q8_0"'
        if not demand.flash:
            options += ', flash-attn = "on"'
        if search.fits(smaller):
            found.append(f"a q8_0 cache: {options}")
        elif (wider := largest_context(need, smaller, room)) and wider > (context or 0):
            found.append(f"a q8_0 cache: {options}, ctx-size = {at_context(smaller, wider).context}")
    if need.cards:
        if (count := search.fewest_cpu_experts(demand)) and search.fits(replace(demand, cpu_experts=count)):
            found.append(f"experts on the CPU: n-cpu-moe = {count}")
        if (count := search.most_layers(demand)) and search.fits(replace(demand, gpu_layers=count)):
            found.append(f"fewer layers on the GPU: n-gpu-layers = {count}")
    candidate = search.balanced(demand, search.choices[-1])
    on_cards = sum(candidate.uses[card.id].weights for card in candidate.cards)
    weights = on_cards or candidate.uses[HOST].weights
    excess = (
        -sum(search.slack(candidate))
        if on_cards
        else candidate.uses[HOST].firm + candidate.uses[HOST].pageable - room[HOST]
    )
    whole = demand.shape.weights
    if 0 < excess < 0.8 * weights:  # no quant is much under a fifth of another
        target = int(whole * (1 - excess / weights))
        found.append(f"a smaller quant: a file of {size(target)} or less (this one is {size(whole)})")
    return found

"""The memory that llama.cpp will take on each device, by its own rules, without loading anything."""

import bisect
import functools
import itertools
import re
from dataclasses import replace
from typing import NamedTuple

from llamad.llamacpp.demand import ALL_LAYERS, CACHE_TYPES, Demand
from llamad.llamacpp.shape import INPUT, OUTPUT, Layer, Shape, layer_of

_EXPERTS = re.compile(r"\.ffn_(up|down|gate|gate_up)_(ch)?exps")
HOST = -1  # the index of the host, which comes last in each list of figures


class Figures(NamedTuple):
    weights: int
    kv: int
    compute: int


class _Weights(NamedTuple):
    dense: list[int]  # for each layer, and last the output
    experts: list[int]
    placed: dict[int, int]  # by device, the bytes that stay there whatever else moves
    tied: int  # bytes of the input's tensor if it is also the output, which is copied if it goes to a card
    largest: int  # bytes of the largest tensor in any layer


def _pad(cells: int) -> int:
    return -(-cells // 256) * 256


def cells_per_stream(demand: Demand) -> int:
    return _pad(_pad(demand.context or demand.shape.trained) // demand.streams)


def layers_on_gpu(demand: Demand) -> int:
    """Return how many layers are on the GPU. The output counts as a layer."""
    return min(ALL_LAYERS if demand.gpu_layers is None else demand.gpu_layers, len(demand.shape.layers) + 1)


@functools.lru_cache(maxsize=256)
def _weights(shape: Shape, overrides: tuple[tuple[str, str], ...]) -> _Weights:
    count = len(shape.layers)
    dense, experts, placed, largest = [0] * (count + 1), [0] * (count + 1), {HOST: 0}, 0
    rules = [(pattern, _device(target)) for text, target in overrides if (pattern := _compiled(text))]
    for name, size in shape.tensors.items():
        layer = layer_of(name)
        device = next((device for pattern, device in rules if pattern.search(name)), HOST if layer == INPUT else None)
        largest = max(largest, size if layer >= 0 else 0)
        if layer >= shape.loaded_layers:
            continue
        if device is not None:
            placed[device] = placed.get(device, 0) + size
        else:
            (experts if _EXPERTS.search(name) else dense)[count if layer == OUTPUT else layer] += size
    has_output = "output.weight" in shape.tensors or not any(layer.keys or layer.state for layer in shape.layers)
    return _Weights(dense, experts, placed, 0 if has_output else shape.tensors.get("token_embd.weight", 0), largest)


def _compiled(pattern: str) -> re.Pattern[str] | None:
    try:
        return re.compile(pattern)
    except re.error:  # C++ has a dialect of its own
        return None


def _device(target: str) -> int:
    number = re.search(r"\d{1,3}$", target)
    return int(number[0]) if number else HOST


def _homes(demand: Demand, cards: int) -> list[int]:
    """Return the device of each layer, followed by the device of the output."""
    count = len(demand.shape.layers)
    moved = layers_on_gpu(demand) if cards else 0
    end = count + 1 if demand.output_first else count
    first = max(end - moved, 0)
    shares = [*demand.split, *[0.0] * cards][:cards]
    points = list(itertools.accumulate(shares if any(shares) else [1.0] * cards))
    return [
        bisect.bisect_right(points, (index - first) * points[-1] / moved) if 0 <= index - first < moved else HOST
        for index in range(count + 1)
    ]


def _window_cells(demand: Demand, cells: int) -> int:
    return _pad(min(cells, demand.shape.window * (demand.slots if demand.unified else 1) + demand.batch))


def _cell_bytes(demand: Demand, layer: Layer, cells: int) -> int:
    per_32 = layer.keys * CACHE_TYPES.get(demand.key_type, 64) + layer.values * CACHE_TYPES.get(demand.value_type, 64)
    return cells * per_32 // 32


def _cache(demand: Demand, layer: Layer, cells: int) -> int:
    if layer.windowed and not demand.full_window:
        cells = _window_cells(demand, cells)
    own = _cell_bytes(demand, layer, cells * demand.streams) + layer.state * demand.slots * (1 + demand.drafted_states)
    if not demand.measured_cache:
        return own
    fixed, per_token = demand.measured_cache
    measured = int(fixed + per_token * cells * demand.streams) // len(demand.shape.layers)
    # Windows are what is fixed in a model of attention alone, and no window is larger than the context.
    return min(measured, own) if per_token and all(each.keys for each in demand.shape.layers) else measured


def context_bytes(demand: Demand, tokens: int) -> int:
    """Return the size of one saved conversation, without the checkpoints that newer builds add."""
    one = replace(demand, slots=1, unified=True)
    return sum(_cache(one, layer, tokens) for layer in demand.shape.layers)


def checkpoint_bytes(demand: Demand) -> int:
    """Return the largest size of one checkpoint. A model with neither windows nor recurrent layers makes none."""
    shape, cells = demand.shape, cells_per_stream(demand)
    cells = min(cells, shape.window) if demand.checkpoints.is_trimmed else _window_cells(demand, cells)
    windows = sum(_cell_bytes(demand, layer, cells) for layer in shape.layers if layer.windowed)
    states = sum(layer.state for layer in shape.layers)
    return states if demand.full_window else windows + states


def _compute(demand: Demand, cells: int, *, output: bool) -> int:
    """Return the size of a device's compute buffer, which is that of the largest step, since the steps reuse it.

    Newer builds need less than this for the output.
    """
    shape, batch = demand.shape, min(demand.batch, cells * demand.streams)
    attention = 16 * shape.width * batch
    if not demand.flash:
        attention += 4 * shape.heads * cells * batch
    elif (demand.key_type, demand.value_type) != ("f16", "f16"):  # one layer's cache is expanded to f16
        attention += 2 * cells * demand.streams * max(layer.keys + layer.values for layer in shape.layers)
    feed_forward = 12 * (shape.feed_forward + shape.width) * batch
    mask = (2 if demand.flash else 4) * cells * batch
    output_step = 4 * (shape.vocabulary + 2 * shape.width) * batch if output else 0
    return max(mask + max(attention, feed_forward), output_step)


@functools.lru_cache(maxsize=4096)
def estimate(demand: Demand, cards: int) -> tuple[Figures, ...]:
    """Return the memory that a model takes on each card, followed by what it takes on the host."""
    shape, cells = demand.shape, cells_per_stream(demand)
    found, homes = _weights(shape, demand.overrides), _homes(demand, cards)
    weights, kv, compute = ([0] * (cards + 1) for _ in range(3))
    for device, size in found.placed.items():
        weights[device if device < cards else HOST] += size
    caches = {layer: _cache(demand, layer, cells) for layer in set(shape.layers)}
    for index, home in enumerate(homes):
        weights[home] += found.dense[index]
        weights[HOST if index < demand.cpu_experts else home] += found.experts[index]
    for layer, home in zip(shape.layers, homes, strict=False):
        kv[home if demand.cache_on_gpu else HOST] += caches[layer]
    if homes[-1] != HOST:
        weights[homes[-1]] += found.tied
    for device in {*homes, 0}:
        compute[device] = _compute(demand, cells, output=device == homes[-1])
    if cards:
        inputs = (2 * cells + 8 * shape.width) * demand.batch
        compute[HOST] = max(compute[HOST], inputs)
        if HOST in homes or demand.cpu_experts or demand.overrides:
            compute[0] += found.largest  # in prefill, weights on the host visit the first card one by one
        elif cards > 1:
            compute = [size + 3 * inputs if size else 0 for size in compute]  # four batches are under way at once
    weights[0] += demand.companions[0]
    weights[HOST] += demand.companions[1]
    columns = [weights, kv, compute]
    if draft := demand.draft:
        drafted = estimate(replace(draft, context=draft.context or demand.context, split=demand.split), cards)
        columns = [[a + more[part] for a, more in zip(own, drafted, strict=True)] for part, own in enumerate(columns)]
    return tuple(map(Figures, *columns))

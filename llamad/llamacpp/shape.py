"""What a model's header says about its memory: the cache of each layer, and the sizes of its tensors."""

import functools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from llamad.llamacpp.gguf import MAX_LAYERS, Header

# llama.cpp builds these in: the last layer of each period sees everything, and the others a window of this size.
_WINDOWS = {
    "gemma2": (2, 4096), "gemma3": (6, 0), "gemma3n": (5, 0), "gemma4": (0, 0), "gpt-oss": (2, 0),
    "cohere2": (4, 0), "olmo2": (4, 0), "llama4": (4, 8192),
}  # fmt: skip
_HYBRIDS = ("qwen3next", "qwen35", "qwen35moe")
_CACHELESS = ("bert", "nomic-bert", "nomic-bert-moe", "jina-bert-v2", "jina-bert-v3", "modern-bert", "gemma-embedding")
_PLAIN = (
    "llama", "mistral3", "qwen2", "qwen2moe", "qwen2vl", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe", "gemma",
    "phi3", "granite", "granitemoe", "glm4", "glm4moe", "command-r", "starcoder2", "smollm3", "seed_oss", "deepseek2",
)  # fmt: skip
_BLOCK = re.compile(r"blk\.(\d{1,4})\.")
_INPUT = re.compile(r"(per_layer_)?token_embd\.|position_embd\.|token_types\.")
INPUT, OUTPUT = -1, -2


class Layer(NamedTuple):
    keys: int  # numbers that each token adds to the K cache
    values: int
    windowed: bool
    state: int  # bytes for each slot of a recurrent layer, whatever the context


@dataclass(frozen=True, eq=False)
class Shape:
    architecture: str
    known: bool  # if not, its cache is only guessed
    layers: tuple[Layer, ...] = field(repr=False)
    tensors: dict[str, int] = field(repr=False)
    loaded_layers: int  # the other layers only draft, but they count in a split
    weights: int
    trained: int
    window: int
    width: int
    feed_forward: int
    heads: int
    vocabulary: int
    has_experts: bool
    can_generate: bool


def layer_of(tensor: str) -> int:
    if block := _BLOCK.match(tensor):
        return int(block[1])
    return INPUT if _INPUT.match(tensor) else OUTPUT


@functools.lru_cache(maxsize=1024)
def shape_of(shards: tuple[Header, ...]) -> Shape | None:
    """Return a model's shape, or None if the header does not describe a model."""
    header = shards[0]

    def number(key: str, layer: int | None = None) -> int:
        """Return a key's number. Many keys hold one for each layer; with no `layer`, that gives the largest."""
        value = header.values.get(key)
        if isinstance(value, tuple):
            value = max(value if layer is None else value[layer : layer + 1], default=0)
        return value if isinstance(value, int) and 0 <= value < 1 << 32 else 0

    architecture, width, heads = header.architecture, number("embedding_length"), number("attention.head_count")
    count = number("block_count") - number("nextn_predict_layers")
    if not (0 < count <= number("block_count") <= MAX_LAYERS and width and number("context_length")):
        return None
    period, window = _WINDOWS.get(architecture, (0, 0))
    if "attention.sliding_window" in header.values and (
        architecture != "llama4" or not number("attention.sliding_window")
    ):
        window = number("attention.sliding_window") if architecture in _WINDOWS else 0
    pattern = header.values.get("attention.sliding_window_pattern", period)
    with_cache = 20 if architecture == "gemma3n" else count - number("attention.shared_kv_layers")
    inner, state = number("ssm.inner_size"), number("ssm.state_size")
    convolution = max(number("ssm.conv_kernel") - 1, 0) * (inner + 2 * number("ssm.group_count") * state)

    def layer(index: int) -> Layer:
        listed = "attention.head_count_kv" in header.values
        kv_heads = number("attention.head_count_kv" if listed else "attention.head_count", index)
        is_recurrent = not kv_heads
        if "attention.recurrent_layers" in header.values:
            is_recurrent = bool(number("attention.recurrent_layers", index))
        elif architecture in _HYBRIDS:
            is_recurrent = (index + 1) % (number("full_attention_interval") or 4) != 0
        if is_recurrent or index >= with_cache or architecture in _CACHELESS:
            return Layer(0, 0, False, 4 * (convolution + state * inner) if is_recurrent else 0)
        if isinstance(pattern, int):
            windowed = bool(window) and (not pattern or index % pattern < pattern - 1)
        else:
            windowed = bool(window and number("attention.sliding_window_pattern", index))
        keys, values = (
            (windowed and number(f"attention.{part}_length_swa"))
            or number(f"attention.{part}_length")
            or width // (heads or 1)
            for part in ("key", "value")
        )
        # With latent attention, V is a view of K.
        return Layer(kv_heads * keys, 0 if number("attention.key_length_mla") else kv_heads * values, windowed, 0)

    experts = number("expert_used_count") * max(number("expert_feed_forward_length"), width)
    return Shape(
        architecture,
        known=architecture in (*_WINDOWS, *_HYBRIDS, *_CACHELESS, *_PLAIN),
        layers=(*map(layer, range(count)), *[Layer(0, 0, False, 0)] * number("nextn_predict_layers")),
        loaded_layers=count,
        tensors=header.tensors if len(shards) == 1 else {k: v for part in shards for k, v in part.tensors.items()},
        weights=sum(sum(part.tensors.values()) for part in shards),
        trained=number("context_length"),
        window=window,
        width=width,
        feed_forward=max(number("feed_forward_length"), experts),
        heads=heads,
        vocabulary=header.vocabulary,
        has_experts=number("expert_count") > 1,
        can_generate=header.can_generate,
    )

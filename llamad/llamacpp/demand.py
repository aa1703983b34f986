"""The options of a launch that decide how much memory it takes, and where."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from llamad.config.kinds import truth
from llamad.llamacpp.arguments import Argument
from llamad.llamacpp.build import Build
from llamad.llamacpp.gguf import Header
from llamad.llamacpp.shape import Shape, shape_of

MIB = 1 << 20
ALL_LAYERS = 999  # what every build takes for "all"
DEFAULT_PROMPT_CACHE = 8192 * MIB
_DEFAULT_CHECKPOINTS = 32
# Bytes for 32 numbers.
CACHE_TYPES = {
    "f32": 128, "f16": 64, "bf16": 64, "q8_0": 34, "q5_1": 24, "q5_0": 22, "q4_1": 20, "q4_0": 18, "iq4_nl": 18,
    "f8_e4m3": 32,
}  # fmt: skip
# With one of these, llamad's sums are only a guide.
_NOT_FOLLOWED = (
    "rpc", "override-kv", "n-cpu-ffn", "moe-cache-mib", "kv-unified-per-slot", "hf-repo-draft", "mmproj", "mmproj-url",
    "device-draft", "override-tensor-draft", "cpu-moe-draft", "n-cpu-moe-draft", "shard",
)  # fmt: skip
_STRETCHING = ("rope-scale", "rope-freq-scale", "yarn-orig-ctx")
Files = Mapping[str, list[tuple[Header, ...]]]  # by option: the shards of each GGUF that it names


class Checkpoints(NamedTuple):
    """The copies in RAM of a slot's windows and recurrent state, which the server could not otherwise rewind."""

    per_slot: int = 0
    is_open: bool = False  # the user has not set the number, so `per_slot` is the build's default
    is_trimmed: bool = True  # older builds also copy the cells that have left the window


@dataclass(frozen=True)
class Demand:
    """A model's shape and the options that decide its memory. None marks a choice that the user has left open."""

    shape: Shape
    context: int | None = None  # of all slots together
    slots: int = 4
    unified: bool = True  # the slots share one cache
    batch: int = 512
    key_type: str = "f16"
    value_type: str = "f16"
    flash: bool = True
    full_window: bool = False
    cache_on_gpu: bool = True
    gpu_layers: int | None = None
    output_first: bool = True  # older builds offload the output layer last
    cpu_experts: int = 0
    overrides: tuple[tuple[str, str], ...] = ()  # a pattern of tensors, and their device
    split: tuple[float, ...] = ()
    pageable: bool = True  # weights on the host are a mapped file, which the kernel may drop
    prompt_cache: int | None = None
    checkpoints: Checkpoints = Checkpoints()  # noqa: RUF009
    draft: "Demand | None" = None
    drafted_states: int = 0
    companions: tuple[int, int] = (0, 0)  # bytes of the projector and adapters, on the first card and on the host
    # The cache as llama-fit-params gives it: bytes at no context, and bytes for each token.
    measured_cache: tuple[int, float] | None = None
    cap: int | None = None  # the most tokens that the server gives one request, however large the context
    followed: bool = True  # every option that matters is in the fields above

    @property
    def streams(self) -> int:
        """Return the number of separate KV caches."""
        return 1 if self.unified else self.slots

    @property
    def longest(self) -> int | None:
        """Return the most tokens that one request may have. A model that cannot generate reads one micro-batch."""
        return self.cap if self.shape.can_generate else min(self.batch, self.cap or self.batch)

    def for_one_request(self, cells: int) -> int:
        return min(cells, self.longest or cells)

    @property
    def sure(self) -> bool:
        """Return whether the estimate can be relied on, because llamad follows the architecture and every option."""
        own = self.followed and (self.shape.known or self.measured_cache is not None)
        return own and (not self.draft or self.draft.sure)


def option_values(arguments: list[Argument], build: Build, env: Mapping[str, str]) -> dict[str, str]:
    """Return each option's value as the server gets it, by key. A switch is "true" or "false"."""
    values: dict[str, str] = {}
    for argument in arguments:
        flag, *words = argument.words
        value = " ".join(words) if words else str(flag not in build.options[argument.key].off).lower()
        values[argument.key] = f"{values[argument.key]},{value}" if argument.key in values else value
    return {key: env[name] for name, key in build.variables.items() if name in env} | values


def names_devices(options: Mapping[str, str]) -> bool:
    placed = [target for key in options if key.startswith("override-tensor") for _, target in _overrides(options[key])]
    return any("device" in key for key in options) or any(target != "CPU" for target in placed)


def _overrides(text: str) -> tuple[tuple[str, str], ...]:
    return tuple((pattern, target) for pattern, _, target in (item.partition("=") for item in text.split(",") if item))


def read_demand(options: Mapping[str, str], files: Files, build: Build | None) -> Demand | None:
    """Return the demand of these options, or None if the model is no file here. With no build, assume a recent one."""
    if "model" not in files or not (shape := shape_of(files["model"][0])):
        return None

    def has(key: str) -> bool:
        return not build or key in build

    def number(key: str) -> int | None:
        """Return an option's number, or None if it is unset or is a negative number or word for "choose for me"."""
        return int(options[key]) if re.fullmatch(r"\d{1,12}", options.get(key, "")) else None

    def switch(key: str, default: bool) -> bool:
        found = truth(options.get(key))
        return default if found is None else found

    def size(*keys: str) -> int:
        return sum(sum(part.tensors.values()) for key in keys for shards in files.get(key, []) for part in shards)

    def layers(key: str) -> int | None:
        return ALL_LAYERS if options.get(key) in ("all", "-2") else number(key)

    chooses_slots = not number("parallel") and (not build or "auto" in build.options["parallel"].description)
    slots = 4 if chooses_slots else number("parallel") or 1
    unified = chooses_slots or switch("kv-unified", False)
    micro_batch = number("ubatch-size") or (2048 if "ubatch-size" in options else 512)
    batch = min(number("batch-size") or 2048, micro_batch)
    types = [options.get(f"cache-type-{part}", "f16") for part in ("k", "v", "k-draft", "v-draft")]
    mode, speculation = options.get("load-mode", "mmap"), options.get("spec-type", "")
    drafts_itself = "mtp" in speculation
    projector, adapters = size("mmproj"), size("lora", "lora-scaled")
    projector_on_gpu = projector if switch("mmproj-offload", True) else 0
    split = [float(share) for share in re.findall(r"\d+\.?\d*|\.\d+", options.get("tensor-split", ""))]
    if options.get("split-mode") == "none":
        split = [0.0] * min(number("main-gpu") or 0, 64) + [1.0]
    flash, draft = switch("flash-attn", True), None
    if "model-draft" in files and (draft_shape := shape_of(files["model-draft"][0])):
        context, on_gpu = number("ctx-size-draft") or None, layers("n-gpu-layers-draft")
        own_batch = number("spec-draft-n-ubatch") or batch
        draft = Demand(draft_shape, context, slots, unified, own_batch, types[2], types[3], flash, gpu_layers=on_gpu)
    is_stretched = any(key in options for key in _STRETCHING) or "context_length" in options.get("override-kv", "")
    return Demand(
        shape,
        context=None if number("ctx-size") is None else number("ctx-size") or shape.trained,
        slots=slots,
        unified=unified,
        batch=batch,
        key_type=types[0],
        value_type=types[1],
        flash=flash,
        full_window=switch("swa-full", False),
        cache_on_gpu=switch("kv-offload", True),
        gpu_layers=layers("n-gpu-layers"),
        output_first=has("fit"),
        cpu_experts=ALL_LAYERS if switch("cpu-moe", False) else number("n-cpu-moe") or 0,
        overrides=_overrides(options.get("override-tensor", "")),
        split=tuple(split) if any(split) else (),
        pageable=mode in ("mmap", "auto") and switch("mmap", True) and not switch("mlock", False),
        prompt_cache=(
            0 if not has("cache-ram") else None if "cache-ram" not in options else _cache_size(number("cache-ram"))
        ),
        checkpoints=Checkpoints(
            (number("ctx-checkpoints") or 0) if "ctx-checkpoints" in options else _usual_checkpoints(build),
            is_open="ctx-checkpoints" not in options,
            is_trimmed=has("checkpoint-min-step"),  # that option came at about the same time as the trimming
        ),
        draft=draft,
        drafted_states=(number("draft-max") or 3) if drafts_itself else 0,
        companions=(projector_on_gpu + adapters, projector - projector_on_gpu),
        cap=min(filter(None, [number("kv-unified-per-slot"), None if is_stretched else shape.trained]), default=None),
        followed=not (
            any(key in options for key in _NOT_FOLLOWED)
            or drafts_itself
            or options.get("split-mode", "layer") not in ("layer", "none")
            or (number("ctx-size") == 0 and not unified and slots > 1)  # builds differ on what each slot gets
            or not set(types) <= CACHE_TYPES.keys()
        ),
    )


def _usual_checkpoints(build: Build | None) -> int:
    if not build:
        return _DEFAULT_CHECKPOINTS
    option = build.options.get("ctx-checkpoints")
    return int(found[1]) if option and (found := re.search(r"default: (\d{1,4})", option.description)) else 0


def _cache_size(mebibytes: int | None) -> int:
    """Return the prompt cache's size in bytes. A cache with no limit is counted as the default size."""
    return DEFAULT_PROMPT_CACHE if mebibytes is None else mebibytes * MIB

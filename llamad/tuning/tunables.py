"""The settings that `llamad tune` tries, one at a time, and the values that are worth a trial."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from llamad.config.kinds import truth
from llamad.control.types import TunedModel

Options = dict[str, str]
PREFILL, DECODE = "prefill_tokens_per_second", "tokens_per_second"
# A trial may set no others: the rest could name files.
KEYS = (
    "threads", "threads-batch", "ubatch-size", "batch-size", "flash-attn", "n-gpu-layers", "n-cpu-moe", "split-mode",
    "tensor-split", "draft-max", "draft-p-min", "cache-type-k", "cache-type-v",
)  # fmt: skip


class Tunable(NamedTuple):
    """One setting to try, the speeds by which it is judged, and the values to try."""

    title: str
    judged_by: tuple[str, ...]
    choices: list[Options]


def tunables(model: TunedModel, changes: Mapping[str, str], depth: int, *, cache_types: bool) -> list[Tunable]:
    """Return the settings that are worth trying on this model. Those that usually matter most come first."""
    now = {**model["options"], **changes}
    is_whole = bool(model["cards"]) and model["gpu_layers"] == model["layers"] and not _number(now, "n-cpu-moe", 0)
    batches = [] if model["embeds"] else _batches(now, depth)  # batch sizes bound the length of an embedder's chunks
    threads = list(_threads(model, now))
    found = [*_placing(model, now), *([] if is_whole else threads), *batches, *_drafting(now)]
    has_flash = truth(now.get("flash-attn")) is not False  # "auto" is on wherever it works
    found.append(_tunable("flash-attn", (PREFILL, DECODE), ["off" if has_flash else "on"], None))
    if is_whole:
        found += threads
    if cache_types:
        types = [kind for kind in ("f16", "q8_0", "q4_0") if kind != now.get("cache-type-k", "f16")]
        found.append(Tunable("cache type", (DECODE,), [{"cache-type-k": kind, "cache-type-v": kind} for kind in types]))
    if model["embeds"]:
        found = [tunable._replace(judged_by=(PREFILL,)) for tunable in found if tunable.title != "threads"]
    return [tunable for tunable in found if tunable.choices and set(tunable.choices[0]) <= set(model["available"])]


def _tunable(key: str, judged_by: tuple[str, ...], values: Iterable[object], current: object) -> Tunable:
    return Tunable(key, judged_by, [{key: str(value)} for value in dict.fromkeys(values) if value != current])


def _number(options: Mapping[str, str], key: str, default: int) -> int:
    return int(options[key]) if re.fullmatch(r"[1-9]\d{0,8}", options.get(key, "")) else default


def _threads(model: TunedModel, now: Options) -> Iterator[Tunable]:
    cores, cpus = model["cores"], model["cpus"]
    counts = [count for count in (cores, cores // 2, cores * 3 // 4, cores - 1, cpus, cores // 4) if count]
    threads = _number(now, "threads", cores)
    # Unless it is set, threads-batch follows threads.
    yield _tunable("threads", (DECODE,), counts, threads)
    yield _tunable("threads-batch", (PREFILL,), counts, _number(now, "threads-batch", threads))


def _batches(now: Options, depth: int) -> Iterator[Tunable]:
    """Yield the batch sizes to try. None is above the prompt's length, since all from there up do the same."""
    batch, micro = _number(now, "batch-size", 2048), _number(now, "ubatch-size", 512)
    sizes = [size for size in (128, 256, 512, 1024, 2048, 4096) if size <= depth]
    yield _tunable("ubatch-size", (PREFILL,), (size for size in sizes if size <= batch), min(micro, batch, depth))
    yield _tunable("batch-size", (PREFILL,), (size for size in sizes if size >= micro), min(batch, depth))


def _placing(model: TunedModel, now: Options) -> Iterator[Tunable]:
    layers, on_gpu, cards = model["layers"], model["gpu_layers"], model["cards"]
    if cards and on_gpu < layers:
        yield _tunable("n-gpu-layers", (DECODE,), (min(on_gpu + more, layers) for more in (layers, 8, 4, 2, 1)), None)
    if cards and (experts := _number(now, "n-cpu-moe", 0)):
        yield _tunable("n-cpu-moe", (DECODE,), (max(experts - fewer, 0) for fewer in (experts, 8, 4, 2, 1)), None)
    if len(cards) > 1:
        yield _tunable("split-mode", (PREFILL, DECODE), ("layer", "row"), now.get("split-mode", "layer"))
        given = [float(share) for share in re.findall(r"\d+\.?\d*", now.get("tensor-split", ""))]
        shares = given if len(given) == len(cards) and any(given) else [float(size or 1) for size in cards]
        splits = []
        for favoured in range(len(cards)):
            for factor in (1.25, 2):
                moved = [share * (factor if index == favoured else 1) for index, share in enumerate(shares)]
                splits.append(",".join(str(round(100 * share / sum(moved))) for share in moved))
        yield _tunable("tensor-split", (PREFILL, DECODE), splits, now.get("tensor-split"))


def _drafting(now: Options) -> Iterator[Tunable]:
    if "model-draft" in now or now.get("spec-type", "none") != "none":
        yield _tunable("draft-max", (DECODE,), (2, 4, 8, 16), _number(now, "draft-max", 0))
        yield _tunable("draft-p-min", (DECODE,), ("0.5", "0.75", "0.9"), now.get("draft-p-min"))

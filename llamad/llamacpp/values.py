"""TOML values as the words that one option of one build takes."""

import csv
import io
import json
import re
from collections.abc import Callable
from typing import Any

from llamad.config.kinds import UNPASSABLE, truth
from llamad.llamacpp.help import Option
from llamad.problems import Invalid, did_you_mean, shown

# Linux refuses one argument of more than 128 KiB.
MAX_VALUE_BYTES = 100_000
_SCALED = ("lora-scaled", "control-vector-scaled")
_PATH_LISTS = ("lora", "control-vector", "shard", *_SCALED)
_SEPARATORS = {"samplers": r"[;,\s]+", "tensor-split": r"[,/\s]+", "fit-target": r"[,/\s]+"}
_SAMPLERS = (
    "penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature", "infill",
    "adaptive_p", "top-n-sigma", "top-k", "typ-p", "typ", "typical", "typical-p", "top-p", "nucleus", "min-p",
    "temp", "adaptive-p",
)  # fmt: skip
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")

Words = tuple[str, ...]  # one use of an option: its flag, then its values


def takes_path(key: str, option: Option) -> bool:
    return key != "hf-file" and bool(re.match(r"(FNAME|PATH|DIR|\w*FILE)\b", option.hint))


def spell(key: str, option: Option, value: Any, place_path: Callable[[str], str]) -> list[Words]:
    """Return each use of the option that a value calls for. Every path goes through `place_path`."""
    if option.arity == 0:
        return _switch(option, value)
    flag = option.on[-1]
    if key in _SCALED:
        pairs = [(place_path(path), scale) for path, scale in _scaled(value)]
        if option.arity == 2:
            return [(flag, *pair) for pair in pairs]
        items = [f"{path}:{scale}" for path, scale in pairs]
    elif option.arity == 2:
        return [(flag, *pair) for pair in _pairs(option, value)]
    else:
        items = [_word(option, item) for item in _items(key, value)]
        for item in items:
            _check_item(key, item, value)
        if takes_path(key, option):
            items = [place_path(item) for item in items]
    return [(flag, word) for word in _joined(key, option, items)]


def _switch(option: Option, value: Any) -> list[Words]:
    if (wanted := truth(value)) is None:
        raise Invalid(f"this is a switch and cannot be {shown(value)}", "write true or false")
    # With no flag for the wanted side, that side is the default.
    flags = option.on if wanted else option.off
    return [(flags[-1],)] if flags else []


def _items(key: str, value: Any) -> list[Any]:
    """Return a value as a list.

    Text that is joined as one build wants it is split, since another repeats the option.
    """
    if isinstance(value, list):
        return value
    if isinstance(value, str) and key in _PATH_LISTS:
        return re.split(r",(?=[/~])", value)
    if isinstance(value, str) and key == "override-kv":
        return re.split(r",(?=[\w.-]+=(?:int|float|bool|str):)", value)
    if isinstance(value, str) and key in _SEPARATORS:
        return [item for item in re.split(_SEPARATORS[key], value) if item] or [value]
    if isinstance(value, dict) and key == "override-kv":
        return _overrides(value)
    return [value]


def _overrides(table: dict[str, Any], prefix: str = "") -> list[str]:
    items = []
    for name, value in table.items():
        if isinstance(value, dict):  # a dotted key without quotes
            items += _overrides(value, f"{prefix}{name}.")
        else:
            text = str(value).lower() if isinstance(value, bool) else value
            items.append(f"{prefix}{name}={type(value).__name__}:{text}")
    return items


def _scaled(value: Any) -> list[tuple[str, str]]:
    if isinstance(value, dict):
        items: list[Any] = [list(item) for item in value.items()]
    elif isinstance(value, list) and len(value) == 2 and _NUMBER.fullmatch(str(value[1])):
        items = [value]
    else:
        items = _items("lora-scaled", value)
    pairs = []
    for item in items:
        parts = re.split(r"[: ](?=[^: ]*$)", item) if isinstance(item, str) else item
        if not isinstance(parts, list) or len(parts) != 2 or not _NUMBER.fullmatch(str(parts[1])):
            raise Invalid(f"{shown(item)} is not a file and its scale", 'write ["/path/file.gguf", 0.5]')
        pairs.append((str(parts[0]), str(parts[1])))
    return pairs


def _pairs(option: Option, value: Any) -> list[Words]:
    value = value.split() if isinstance(value, str) else value
    pairs = value if isinstance(value, list) and all(isinstance(item, list) for item in value) else [value]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise Invalid("this option takes two values", f"write [{option.hint.replace(' ', ', ')}]")
    return [tuple(_word(option, item) for item in pair) for pair in pairs]


def _word(option: Option, value: Any) -> str:
    if isinstance(value, bool):
        return _boolean_word(option, value)
    if isinstance(value, dict | list):
        word = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
    else:
        word = str(value)
    if option.hint in ("N", "P", "SECONDS", "INDEX", "SEED"):
        _check_number(option, word)
    if bad := UNPASSABLE.search(word):
        raise Invalid(f"an argument cannot hold the character {bad[0]!a}", "remove it")
    if len(word.encode()) > MAX_VALUE_BYTES:
        raise Invalid(f"the value is longer than {MAX_VALUE_BYTES:,} bytes", "use the option that takes a file")
    return word


def _boolean_word(option: Option, value: bool) -> str:
    if re.search(r"\bon\W+off\b", option.hint):
        return "on" if value else "off"
    if "0|1" in option.hint:
        return str(int(value))
    raise Invalid(f"this option is no switch, so it cannot be {shown(value)}", f"give it a value: {option.hint}")


def _check_number(option: Option, word: str) -> None:
    """Refuse a number that llama-server would misread. It silently drops what follows the digits: "32k" would be 32."""
    if _NUMBER.fullmatch(word):
        # Fractions print their default with a point.
        if re.search(r"default: -?\d+[,);]", option.description) and not re.fullmatch(r"[-+]?\d+(\.0)?", word):
            raise Invalid(f"{word} is not a whole number", "write it with digits only")
    elif kilo := re.fullmatch(r"(?i)(\d{1,9}) ?k", word):
        raise Invalid(f"llama-server would read {shown(word)} as {kilo[1]}", f"write {int(kilo[1]) * 1024}")
    elif start := _NUMBER.match(word):
        raise Invalid(f"llama-server would read {shown(word)} as {start[0][:20]}", "write a plain number")


def _check_item(key: str, item: str, value: Any) -> None:
    """Refuse the mistakes that llama-server's own parser lets through."""
    if key in ("tensor-split", "fit-target") and not _NUMBER.fullmatch(item):
        raise Invalid(f"{shown(item)} is not a plain number", "write a list of numbers, such as [3, 1]")
    if key == "ctx-size" and item.startswith("-"):
        raise Invalid("a context cannot be negative", "write 0 for the model's own length")
    if "cpu-mask" in key and isinstance(value, int):
        raise Invalid("a mask is read as hexadecimal", 'put it in quotes, such as "0xF0"')
    if key.startswith("override-tensor") and not all("=" in part for part in item.split(",")):
        raise Invalid("each part must be PATTERN=DEVICE", "a comma always starts a new part, so avoid {1,2}")
    # A name far from all of these may be a fork's own.
    if key == "samplers" and item not in _SAMPLERS and (guess := did_you_mean(item, _SAMPLERS)):
        raise Invalid(f"llama-server would skip the unknown sampler {shown(item)}", guess)


def _joined(key: str, option: Option, items: list[str]) -> list[str]:
    if not items:
        return []
    if key == "samplers":
        return [";".join(items)]
    if re.search(r",(\.\.|\w+,)|TOOL2", option.hint) or "comma-separated" in option.description:
        if key not in (*_PATH_LISTS, "override-kv"):
            return [",".join(items)]
        row = io.StringIO()  # these are read as CSV, so an item may hold a comma
        csv.writer(row).writerow(items)
        return [row.getvalue().removesuffix("\r\n")]
    repeats = key in ("logit-bias", "dry-sequence-breaker", "reverse-prompt", "chat-template-kwargs")
    if len(items) > 1 and not repeats and not re.search(r"repeat(ed|able)|multiple", option.description):
        raise Invalid("this option takes one value, not a list", "keep one of them")
    return items

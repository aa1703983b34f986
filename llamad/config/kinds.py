"""The kinds of value that a setting can take: how each is parsed, described and given as JSON Schema."""

import ipaddress
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d{1,12}(?:\.\d+)?) ?(ms|s|min|m|h|d) ?"
_SIZE = r"(\d{1,12}(?:\.\d+)?) ?([KMGT])(i?B)?"
# No argument or variable can hold NUL, and systemd refuses Unicode's noncharacters.
_LAST_OF_PLANES = "".join(chr(plane << 16 | last) for plane in range(17) for last in (0xFFFE, 0xFFFF))
UNPASSABLE = re.compile(f"[\0\ufdd0-\ufdef{_LAST_OF_PLANES}]")
REPOSITORY_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}(:[\w.-]{1,50})?", re.ASCII)
_MAX_WORKERS = 15  # llama.cpp takes 16 devices
_TRUTH = {"true": True, "on": True, "yes": True, "1": True, "enabled": True}
_TRUTH |= {"false": False, "off": False, "no": False, "0": False, "disabled": False}


@dataclass(frozen=True)
class Kind:
    expects: str
    schema: dict[str, Any]
    parse: Callable[[Any], Any]  # raises ValueError


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def truth(value: object) -> bool | None:
    """Return what a value means as a switch, or None if it means neither yes nor no."""
    return _TRUTH.get(str(value).lower())


def _boolean(value: Any) -> bool | None:
    _require(truth(value) is not None)
    return truth(value)


def _text(value: Any) -> str:
    _require(isinstance(value, str) and value.strip() and not re.search(r"[\x00-\x1f\x7f]", value))
    return str(value)


def _texts(value: Any) -> list[str]:
    return [_text(item) for item in (value if isinstance(value, list) else [value])]


def _host(value: Any) -> str:
    if _text(value) == "localhost":
        return "127.0.0.1"
    return str(ipaddress.ip_address(value.strip("[]")))


def _addresses(value: Any) -> list[tuple[str, int]]:
    found = []
    for item in value if isinstance(value, list) else [value]:
        host, _, port = str(item).strip().rpartition(":")
        _require(port.isascii() and port.isdecimal() and 0 < int(port) < 65536)
        _require(":" not in host or host.startswith("["))
        # ":9930" means every address to some programs and loopback to others.
        found.append((_host(host if ":" in str(item) else "127.0.0.1"), int(port)))
    return list(dict.fromkeys(found))


def _origins(value: Any) -> list[str]:
    origins = [origin.lower().rstrip("/") for origin in _texts(value)]
    _require(all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin) for origin in origins))
    return origins


def _duration(value: Any) -> float:
    text = str(value).strip()
    if re.fullmatch(r"\d{1,12}(\.\d+)?", text):
        return float(text)
    _require(re.fullmatch(f"(?:{_DURATION_PART})+", text))
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_DURATION_PART, text))


def _size(value: Any) -> int:
    match = re.fullmatch(_SIZE, _text(value), re.IGNORECASE)
    if not match:
        raise ValueError
    return int(float(match[1]) * (1 << 10 * ("KMGT".index(match[2].upper()) + 1)))


def _gpu(value: Any) -> str | list[int | str]:
    if isinstance(value, str):
        if value.lower() in ("auto", "none"):
            return value.lower()
        _require(value.lower() not in ("all", "cpu"))
        value = [part.strip() for part in value.split(",")]
    cards = value if isinstance(value, list) else [value]
    _require(cards)
    return [int(card) if str(card).isdecimal() else _text(card) for card in cards]


def _command(value: Any) -> list[str]:
    words = _texts(value)
    _require(words)
    return words


def _repository(value: Any) -> str:
    _require(REPOSITORY_NAME.fullmatch(_text(value)))
    return str(value)


def _workers(value: Any) -> list[str]:
    """Parse a list of HOST:PORT. IPv6 is refused, because llama.cpp's RPC does not support it."""
    workers = [part.strip() for item in _texts(value) for part in item.split(",")]
    matches = [re.fullmatch(r"\w[\w.-]{0,200}:(\d{1,5})", worker, re.ASCII) for worker in workers]
    _require(all(match and 0 < int(match[1]) < 65536 for match in matches))
    _require(len(set(workers)) == len(workers) <= _MAX_WORKERS)
    return workers


def _networks(value: Any) -> list[str]:
    """Parse a list of IPv4 networks. 192.168.1.5/24 is refused, since it could mean one machine or all."""
    parts = [part.strip() for item in _texts(value) for part in item.split(",")]
    return [str(ipaddress.IPv4Network("127.0.0.1" if part == "localhost" else part)) for part in parts]


def _url(value: Any) -> str:
    text = _text(value).strip().rstrip("/")
    _require(re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:.]+\])(:\d+)?(/[\w.~%@:-]+)*", text, re.ASCII))
    _require(urlsplit(text).port != 0 and (urlsplit(text).hostname or "").encode("idna"))
    return text


def choice(*words: str) -> Kind:
    def parse(value: Any) -> str:
        _require(value in words)
        return str(value)

    return Kind(" or ".join(f'"{word}"' for word in words), {"enum": list(words)}, parse)


def integer(low: int, high: int) -> Kind:
    def parse(value: Any) -> int:
        _require(str(value).isdecimal() and low <= int(value) <= high)
        return int(value)

    return Kind(f"a whole number from {low} to {high}", {"type": "integer", "minimum": low, "maximum": high}, parse)


def _one_or_more(schema: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [schema, {"type": "array", "items": schema}]}


_STRING = {"type": "string", "minLength": 1}
BOOLEAN = Kind("true or false", {"type": "boolean"}, _boolean)
TEXT = Kind("text on one line", _STRING, _text)
PATH = Kind("a path", _STRING, _text)
TEXTS = Kind("text or a list of texts", _one_or_more(_STRING), _texts)
COMMAND = Kind("a path, or a list of a path and its first arguments", _one_or_more(_STRING), _command)
HOST = Kind('an IP address such as "0.0.0.0"', _STRING, _host)
ADDRESSES = Kind(
    'an address and a port such as "0.0.0.0:9930", or a list of them',
    _one_or_more({"type": ["string", "integer"]}),
    _addresses,
)
ORIGINS = Kind('an origin such as "https://chat.example.org", or a list of them', _one_or_more(_STRING), _origins)
REPOSITORY = Kind('"org/repo" or "org/repo:QUANT"', _STRING, _repository)
WORKERS = Kind('a host and a port such as "192.168.1.20:50052", or a list of up to 15', _one_or_more(_STRING), _workers)
NETWORKS = Kind('an IPv4 address, a network such as "192.168.1.0/24", or a list', _one_or_more(_STRING), _networks)
URL = Kind('a base URL such as "http://192.168.1.20:9930/v1", with no password', _STRING, _url)
DURATION = Kind('a time such as "90s" or "15m"', {"type": ["string", "number"]}, _duration)
SIZE = Kind('a size such as "48G"', _STRING, _size)
GPU = Kind(
    '"auto", "none", or one or more of: index, UUID, PCI address, name',
    _one_or_more({"type": ["string", "integer"], "minimum": 0}),
    _gpu,
)

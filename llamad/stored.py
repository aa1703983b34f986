"""The one way in which a value is written to disk and read back, and the one way in which it is hashed.

Renaming or removing a field of a stored class changes the format: raise VERSION, and add a step to
daemon/migrations.py.
"""

import dataclasses
import hashlib
import json
import logging
from pathlib import Path
from typing import Any, TypeVar

import cattrs

log = logging.getLogger(__name__)
T = TypeVar("T")

VERSION = 2
# With extra keys allowed, a renamed field that has a default would lose its value in silence.
_CONVERTER = cattrs.Converter(forbid_extra_keys=True, detailed_validation=False)


def encode(value: object) -> str:
    return json.dumps({"version": VERSION, "value": _CONVERTER.unstructure(value)})


def decode(data: Any, kind: type[T]) -> T:
    """Turn parsed JSON into a value of this type. Raises ValueError."""
    try:
        return _CONVERTER.structure(data, kind)
    except (cattrs.ForbiddenExtraKeysError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(repr(error)) from error


def load(path: Path, kind: type[T]) -> T | None:
    """Return the value that `encode` wrote to this file, or None if there is none that can be read."""
    try:
        record = json.loads(path.read_bytes())
        if record["version"] != VERSION:
            raise ValueError(f"it has version {record['version']}, not {VERSION}")
        return None if record["value"] is None else decode(record["value"], kind)
    except OSError:
        return None
    except (ValueError, LookupError, TypeError) as error:
        log.warning("cannot use %s: %s", path, str(error)[:200])
        return None


def digest(*parts: object) -> str:
    """Hash the values alone, so that the names of classes and fields can change."""
    return hashlib.sha256(json.dumps(parts, default=_plain, sort_keys=True).encode()).hexdigest()


def _plain(value: Any) -> object:
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return sorted(value) if isinstance(value, set | frozenset) else value.isoformat()  # TOML has dates and times

"""Imports of the standard library without optional parts that cost memory and time."""

import importlib
import sys


def import_without(optional: set[str], *names: str) -> None:
    """They take those parts to be missing. Whoever needs one can still import it later."""
    hidden = optional - sys.modules.keys()
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    for name in names:
        importlib.import_module(name)
    for name in hidden:
        del sys.modules[name]

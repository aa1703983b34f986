"""llamad daemon"""

import argparse
import importlib
import os
import sys

from llamad.cli import complain


def run(arguments: argparse.Namespace) -> int:
    _leave_out_openssl()
    from llamad.daemon import main
    from llamad.layout import Layout
    from llamad.systemd import transient

    if os.geteuid() or not transient.TEMPLATE.exists():
        return complain("this needs root and the installed package; use `llamad run` instead")
    main.run(Layout.system(), [])
    return 0


def _leave_out_openssl() -> None:
    """It would be a seventh of the daemon's memory. Python has its own SHA-256, and a model with TLS loads it later."""
    hidden = {"ssl", "_hashlib"} - sys.modules.keys()
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    for name in ("asyncio", "hashlib", "hmac", "http.client"):
        importlib.import_module(name)
    for name in hidden:
        del sys.modules[name]

"""llamad daemon"""

import argparse
import os

from llamad.cli import complain
from llamad.cli.lean import import_without


def run(arguments: argparse.Namespace) -> int:
    # OpenSSL would be a seventh of its memory. Python has its own SHA-256, and a model with TLS loads it later.
    import_without({"ssl", "_hashlib"}, "asyncio", "hashlib", "hmac", "http.client")
    from llamad.daemon import main
    from llamad.layout import Layout
    from llamad.systemd import transient

    if os.geteuid() or not transient.TEMPLATE.exists():
        return complain("this needs root and the installed package; use `llamad run` instead")
    main.run(Layout.system(), [])
    return 0

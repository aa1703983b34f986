"""llamad daemon"""

import argparse
import os

from llamad.cli import complain
from llamad.daemon import main
from llamad.layout import Layout
from llamad.systemd import transient


def run(arguments: argparse.Namespace) -> int:
    if os.geteuid() or not transient.TEMPLATE.exists():
        return complain("this needs root and the installed package; use `llamad run` instead")
    main.run(Layout.system(), [])
    return 0

"""llamad metrics"""

import argparse
import sys

from llamad.control.client import Client
from llamad.control.metrics import exposition


def run(arguments: argparse.Namespace) -> int:
    with Client(timeout=30) as client:
        sys.stdout.buffer.write(exposition(client.call("GetStatus")))
    return 0

"""llamad reload"""

import argparse

from llamad.control.client import Client


def run(arguments: argparse.Namespace) -> int:
    with Client() as client:
        client.call("Reload")
    return 0

"""llamad logs"""

import argparse

from llamad.control.client import Client
from llamad.control.text import printable


def run(arguments: argparse.Namespace) -> int:
    with Client() as client:
        for reply in client.stream("Logs", name=arguments.names[0], lines=arguments.lines, follow=arguments.follow):
            if "line" in reply:
                print(printable(reply["line"].expandtabs()), flush=arguments.follow)
    return 0

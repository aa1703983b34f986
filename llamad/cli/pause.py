"""llamad pause and resume"""

import argparse

from llamad.cli import complain
from llamad.control.client import Client


def run(arguments: argparse.Namespace) -> int:
    with Client() as client:
        reply = client.call(arguments.verb.capitalize(), for_sleep=arguments.for_sleep)
    if arguments.verb == "pause":
        again = f", and starts {', '.join(reply['pinned'])} again" if reply["pinned"] else ""
        print(f"Every model has stopped, and requests get 503. `llamad resume` ends that{again}.")
        return 0
    print(
        "Still paused." if reply["paused"] else f"Resumed{''.join(f'; {name} is back' for name in reply['started'])}."
    )
    return max((complain(f"{name} did not start; see `llamad status`") for name in reply["failed"]), default=0)

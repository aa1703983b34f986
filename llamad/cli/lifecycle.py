"""llamad start, stop and restart"""

import argparse
import os
import subprocess

from llamad.cli import complain, in_words
from llamad.control import address
from llamad.control.client import CallError, Client, Unreachable
from llamad.control.text import printable, ready_line


def run(arguments: argparse.Namespace) -> int:
    status = 0
    with _connect() as client:
        for name in arguments.names:
            try:
                model = client.call(arguments.verb.capitalize(), name=name)["model"]
            except CallError as error:
                status = complain(in_words(error))
                continue
            stopped = arguments.verb == "stop"
            line = "Stopped" if stopped else ready_line(model["served_as"], model["url"], model["problem"])
            print(printable(f"{name}: {line}"), flush=True)
    return status


def _connect() -> Client:
    try:
        return Client()
    except Unreachable:
        if os.geteuid() or not os.path.isdir(address.SYSTEM_RUNTIME):
            raise
    subprocess.run(["systemctl", "start", "llamad.service"], check=False)  # as starting a model's unit would
    return Client()

"""llamad bridge"""

import argparse
import contextlib
import os
import select

from llamad.control.client import connect


def run(arguments: argparse.Namespace) -> int:
    with connect() as daemon, contextlib.suppress(ConnectionError):
        others = {0: daemon.fileno(), daemon.fileno(): 1}
        while True:
            for source in select.select(list(others), [], [])[0]:
                if not (data := os.read(source, 1 << 16)):
                    return 0
                while data:
                    data = data[os.write(others[source], data) :]
    return 0

"""The `llamad-top` command."""

import argparse
import contextlib
import functools
import gc
import queue
import shutil
import sys
import tempfile
from collections.abc import Callable

from llamad.control.client import CallError, Unreachable
from llamad.control.text import printable
from llamad_top.feeds import in_background
from llamad_top.link import Link, SshLink, Update, checked, follow


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="llamad-top",
        description="Show llamad's cards and models, with their slots, speed, memory and logs, live.",
        epilog="Press ? for the keys, and q to quit.",
    )
    parser.add_argument("--once", action="store_true", help="print one snapshot and exit, as in a pipe")
    hosts = "show this machine, through ssh; give it several times or with commas, and `local` for this one"
    parser.add_argument("--host", metavar="[USER@]HOST", action="append", default=[], help=hosts)
    return parser


def main() -> int:
    arguments = build_parser().parse_args()
    names = dict.fromkeys(name for given in arguments.host for name in given.replace(",", " ").split())
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="llamad-top-", dir="/tmp")) if names else ""
        links = [Link() if name == "local" else SshLink(name, folder) for name in names or ["local"]]
        return _print_once(links) if arguments.once or not sys.stdout.isatty() else _show(links)
    return 130


def _show(links: list[Link]) -> int:
    for link in links:
        if isinstance(link, SshLink):  # now, while ssh can still ask for a password
            with contextlib.suppress(Unreachable, CallError), link.client() as client:
                client.call("GetSetup")
            link.may_prompt = False
    updates: queue.SimpleQueue[Update] = queue.SimpleQueue()
    listeners: list[Callable[[], None]] = []

    def deliver(update: Update) -> None:
        updates.put(update)
        for listener in listeners:
            listener()

    # The daemon takes its first readings while Textual is being imported.
    for link in links:
        in_background(functools.partial(follow, link, deliver))
    gc.disable()  # the import makes many objects and frees none
    from llamad_top.app import Top

    app = Top(links, updates)
    gc.freeze()
    gc.enable()
    listeners.append(app.wake)
    app.run()
    return app.return_code or 0


def _print_once(links: list[Link]) -> int:
    from llamad_top.board import Board
    from llamad_top.snapshot import print_snapshot

    board, failed = Board(links), False
    for link in links:
        try:
            with link.client(timeout=30) as client:
                board.take(Update(link, checked(client.call("GetStatus"))), 0)
        except (Unreachable, CallError) as error:
            host = f"{link.name}: " if link.name else ""
            print(printable(f"llamad-top: {host}{error}"), file=sys.stderr)
            failed = True
    if board.statuses:
        print_snapshot(board, shutil.get_terminal_size().columns if sys.stdout.isatty() else 200)
    return int(failed)

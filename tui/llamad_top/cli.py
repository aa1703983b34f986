"""The `llamad-top` command."""

import argparse
import sys

from llamad.control.client import Client, Unreachable


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="llamad-top",
        description="Show the state, slots, speed and memory of each of llamad's models, live.",
        epilog="Keys: the arrows choose a model, q quits.",
    )
    parser.add_argument("--once", action="store_true", help="print one snapshot and exit, as in a pipe")
    return parser


def main() -> int:
    if build_parser().parse_args().once or not sys.stdout.isatty():
        return _print_once()
    from llamad_top.app import Top

    app = Top()
    app.run()
    return app.return_code or 0


def _print_once() -> int:
    from rich.console import Console

    from llamad_top.views import snapshot

    try:
        with Client(timeout=30) as client:
            status = client.call("GetStatus")
    except Unreachable as error:
        print(f"llamad-top: {error}", file=sys.stderr)
        return 1
    Console(width=None if sys.stdout.isatty() else 200).print(snapshot(status))
    return 0

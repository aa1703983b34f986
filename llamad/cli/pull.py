"""llamad pull"""

import argparse
import contextlib
import os
import sys
from pathlib import Path

from llamad.cli import caller
from llamad.cli.setup import find_layout
from llamad.cli.table import table
from llamad.config.source import read_text
from llamad.control import text
from llamad.control.client import Client
from llamad.hub import cache
from llamad.problems import Invalid


def run(arguments: argparse.Namespace) -> int:
    if arguments.list or not arguments.names:
        hub = find_layout(None).hub
        rows = []
        for wanted, found in cache.contents(hub).items():
            total = sum(size for size, _ in found.files.values())
            rows.append([str(wanted), text.size(total), str(wanted.folder(hub) / found.model)])
        print(table([["MODEL", "SIZE", "FILE"], *rows]) if rows else "Nothing has been downloaded.")
    for name in [] if arguments.list else arguments.names:
        if arguments.remove:
            with Client() as client:
                client.call("RemoveDownload", name=name)
        else:
            download(name)
        print(text.printable(f"{name} is {'gone' if arguments.remove else 'here'}."))
    return 0


def download(name: str) -> None:
    """Have the daemon download a model, and show the progress. The download goes on if this command is interrupted."""
    env = {key: value for key, value in os.environ.items() if key.upper().endswith("_PROXY") or key.startswith("HF_")}
    with contextlib.suppress(Invalid):  # `hf auth login` keeps the token in this file
        env.setdefault("HF_TOKEN", read_text(Path(caller.home(), ".cache/huggingface/token")).strip())
    with Client() as client:
        try:
            for reply in client.stream("Pull", name=name, env=env):
                if reply.get("download") and sys.stderr.isatty():
                    print(
                        f"\r{text.printable(text.progress(reply['download']))}\x1b[K",
                        end="",
                        file=sys.stderr,
                        flush=True,
                    )
        finally:
            if sys.stderr.isatty():
                print("\r\x1b[K", end="", file=sys.stderr)

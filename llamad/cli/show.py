"""llamad show"""

import argparse
import sys

from llamad.cli import complain, no_such_model
from llamad.cli.review import print_problems, review
from llamad.cli.setup import find_layout, model_files
from llamad.config.source import Source
from llamad.generated import texts
from llamad.problems import errors


def run(arguments: argparse.Namespace) -> int:
    (name,) = arguments.names
    layout = find_layout(arguments.config_dir)
    paths, _ = model_files(layout.config)
    if name not in paths:
        return complain(no_such_model(name, list(paths)))
    found = review(layout, [Source.read(paths[name])])
    if problems := errors(found.problems):
        print_problems(problems, sys.stderr)
        return 1
    if remote := found.launches[name].remote:
        print(f"# Nothing is generated: the gateway forwards it to {remote['url']}")
    print("\n".join(f"# {path}\n{text}" for path, text in texts(found.launches[name], layout).items()), end="")
    return 0

"""llamad show"""

import argparse
import sys

from llamad.cli import complain, no_such_model
from llamad.cli.setup import find_layout, model_files, probes_for
from llamad.compiler.model import compile_model
from llamad.config.folder import HostConfig
from llamad.config.model import ModelConfig
from llamad.config.source import Source
from llamad.control.text import printable
from llamad.generated import texts
from llamad.problems import errors


def run(arguments: argparse.Namespace) -> int:
    (name,) = arguments.names
    layout = find_layout(arguments.config_dir)
    paths, _ = model_files(layout.config)
    if name not in paths:
        return complain(no_such_model(name, list(paths)))
    host = HostConfig.read(layout.config)
    compiled = compile_model(
        ModelConfig.read(name, Source.read(paths[name]), host.defaults), layout, probes_for(layout)
    )
    problems = errors(host.problems + compiled.problems)
    if problems or not compiled.launch:
        for problem in problems:
            print(*map(printable, problem.lines()), sep="\n", file=sys.stderr)
        return 1
    print("\n".join(f"# {path}\n{text}" for path, text in texts(compiled.launch, layout).items()), end="")
    return 0

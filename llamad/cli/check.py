"""llamad check"""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from llamad.cli import no_such_model
from llamad.cli.setup import find_layout, model_files, probes_for
from llamad.compiler.folder import clash_problems
from llamad.compiler.model import compile_model
from llamad.config.folder import HOST_FILE, HostConfig, name_problem
from llamad.config.model import ModelConfig
from llamad.config.source import Source
from llamad.control.text import printable
from llamad.generated import Store
from llamad.layout import Layout
from llamad.problems import Invalid, Problem, errors


def run(arguments: argparse.Namespace) -> int:
    layout = find_layout(arguments.config_dir)
    folders: dict[Path, list[Path]] = {} if arguments.files else {layout.config: []}
    for word in arguments.files:
        path = _path(word, layout.config)
        if path.is_dir():
            folders[path] = []
        else:
            folders.setdefault(path.parent, []).append(path)
    problems, lines = [], []
    for folder, files in folders.items():
        found, passed = _check(layout if folder == layout.config else find_layout(folder), files)
        problems += found
        lines += passed
    problems = list(dict.fromkeys(problems))  # a fault in [defaults] is found once for each model
    for problem in problems:
        print(*map(printable, problem.lines()), sep="\n", end="\n\n")
    for line in lines:
        print(printable(line))
    if count := len(errors(problems)):
        print(f"{count} error{'s' * (count != 1)}")
    return 1 if count else 0


def _path(word: str, config: Path) -> Path:
    if "/" in word or os.path.isfile(word):
        return Path(os.path.abspath(word))
    path = config / f"{word.removesuffix('.toml')}.toml"
    if not os.path.lexists(path):
        raise Invalid(no_such_model(word, list(model_files(config)[0])))
    return path


def _check(layout: Layout, files: list[Path]) -> tuple[list[Problem], list[str]]:
    """Check some files of one folder, or with none given all of it. Returns the problems and what passed."""
    paths, problems = model_files(layout.config)
    host = HostConfig.read(layout.config)
    chosen = paths
    if files:
        problems = [problem for file in files if (problem := name_problem(file))]
        chosen = {file.stem: file for file in files if file.name != HOST_FILE}
        if host.source.path in files:  # its defaults mean something only in a model
            chosen = paths | chosen
    problems += host.problems
    configs = {
        name: ModelConfig.read(name, Source.read(path), host.defaults) for name, path in (paths | chosen).items()
    }
    probes = probes_for(layout)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = dict(zip(chosen, pool.map(lambda name: compile_model(configs[name], layout, probes), chosen)))  # noqa: B905
    held = [launch for name in paths if (launch := Store(layout).load(name))]
    # A file that is good takes a port before one that is not, as in the daemon.
    good = [config for name, config in configs.items() if name not in compiled or compiled[name].launch]
    clashes = clash_problems(good, held, late=[configs[name] for name in chosen if not compiled[name].launch])
    passed = [] if chosen or files else [f"{layout.config} has no model files"]
    for name, result in compiled.items():
        problems += result.problems + clashes.get(name, [])
        if result.launch and name not in clashes:
            passed.append(f"{chosen[name]}: ok")
    if not errors(host.problems) and host.source.path in files:
        passed.append(f"{host.source.path}: ok")
    return problems, passed

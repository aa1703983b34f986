"""Checks a config folder as it is, or as it would be with some drafts saved into it."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TextIO

from llamad.cli.setup import model_files, probes_for
from llamad.compiler.compiled import Compiled
from llamad.compiler.folder import clash_problems
from llamad.compiler.serving import gateway_settings
from llamad.config.folder import HOST_FILE, HostConfig, name_problem
from llamad.config.model import ModelConfig
from llamad.config.source import Source
from llamad.control.client import Client, Unreachable
from llamad.control.text import printable
from llamad.generated import Store
from llamad.launch.launch import Launch
from llamad.layout import Layout
from llamad.memory.placement import Need
from llamad.problems import Problem
from llamad.servers.kinds import compile_model


@dataclass
class Review:
    problems: list[Problem]
    launches: dict[str, Launch] = field(default_factory=dict)  # of the models that passed
    needs: dict[str, Need] = field(default_factory=dict)


def review(layout: Layout, files: list[Source]) -> Review:
    """Check these files, each in place of the folder's file of the same name. With none, check the whole folder."""
    paths, problems = model_files(layout.config)
    given = {source.path.stem: source for source in files if source.path.name != HOST_FILE}
    host_file = next((source for source in files if source.path.name == HOST_FILE), None)
    host = HostConfig.of(host_file) if host_file else HostConfig.read(layout.config)
    if files:
        problems = [problem for source in files if (problem := name_problem(source.path))]
    problems += host.problems
    gateway_settings(host, problems)
    sources = {name: Source.read(path) for name, path in paths.items()} | given
    configs = {name: ModelConfig.read(name, source, host.defaults) for name, source in sources.items()}
    chosen = list(given if files and not host_file else configs)  # defaults mean something only in a model
    probes, store = probes_for(layout), Store(layout)

    def compile_one(name: str) -> Compiled:
        return compile_model(configs[name], layout, probes, list(filter(None, [store.placement(name)])))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = dict(zip(chosen, pool.map(compile_one, chosen), strict=True))
    held = [launch for name in paths if (launch := store.load(name))]
    # A file that is good takes a port before one that is not, as in the daemon.
    good = [config for name, config in configs.items() if name not in compiled or compiled[name].launch]
    clashes = clash_problems(good, held, late=[configs[name] for name in chosen if not compiled[name].launch])
    for name, result in compiled.items():
        problems += result.problems + clashes.get(name, [])
    launches = {name: result.launch for name, result in compiled.items() if result.launch and name not in clashes}
    needs = {name: need for name, launch in launches.items() if (need := compiled[name].need(launch))}
    # A fault in [defaults] is found once for each model.
    return Review(list(dict.fromkeys(problems)), launches, needs)


def effects(layout: Layout, launches: dict[str, Launch]) -> dict[str, str]:
    """Return what the daemon would do with each launch, in words that follow "saving would"."""
    running = set()
    with contextlib.suppress(Unreachable), Client(timeout=10) as client:
        running = {model["name"] for model in client.call("GetStatus")["models"] if model["pid"]}
    found = {}
    for name, launch in launches.items():
        if launch.remote:
            stop = f"stop {name} once its requests have finished, and " if name in running else ""
            found[name] = f"{stop}send the requests for {name} to {launch.remote['url']}"
            continue
        try:
            differs = Store(layout).differs(replace(launch, source=str(layout.config / f"{name}.toml")))
        except PermissionError:  # only root can compare keys
            found[name] = f"restart {name} if it is running and its options or keys differ"
            continue
        if not layout.model_state(name).exists():
            found[name] = f"add the model {name}"
        elif not differs or ((installed := Store(layout).load(name)) and installed.digest == launch.digest):
            # With the same settings only an upgrade can have made the difference, and that restarts nothing.
            found[name] = f"not restart {name}"
        elif name in running:
            found[name] = f"restart {name} once its requests have finished"
        else:
            found[name] = f"apply at the next start of {name}"
    return found


def print_problems(problems: list[Problem], file: TextIO | None = None) -> None:
    for problem in problems:
        print(*map(printable, problem.lines()), sep="\n", end="\n\n", file=file)

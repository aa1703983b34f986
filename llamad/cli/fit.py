"""llamad fit"""

import argparse
import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from llamad.cli import complain, no_such_model
from llamad.cli.fit_report import describe, report
from llamad.cli.parser import model_name
from llamad.cli.review import print_problems, review
from llamad.cli.setup import find_layout, model_files
from llamad.compiler import direct, memory, rpc
from llamad.compiler.probes import Probes, Target
from llamad.config.source import Source
from llamad.control.client import Client, Unreachable
from llamad.generated import Learned
from llamad.hardware import host
from llamad.hardware.machine import MACHINE
from llamad.hardware.pools import read_pools
from llamad.launch import pinning
from llamad.launch.launch import Sandbox
from llamad.layout import Layout
from llamad.llamacpp import gguf
from llamad.llamacpp.demand import Demand, read_demand
from llamad.memory import ledger
from llamad.memory.cards import NATIVE, Card, Offer
from llamad.memory.ledger import Holding, Pools
from llamad.memory.placement import Need, cards_of
from llamad.problems import Invalid, errors


def run(arguments: argparse.Namespace) -> int:
    layout, word = find_layout(arguments.config_dir), arguments.model
    is_file = word.lower().endswith(".gguf") or (not word.endswith(".toml") and ("/" in word or os.path.isfile(word)))
    need = _of_file(word, arguments) if is_file else _of_model(layout, word, arguments)
    return show(layout, need, as_json=arguments.json) if need else 1


def show(layout: Layout, need: Need, *, as_json: bool = False) -> int:
    enabled = [need if other.name == need.name else other for other in _enabled(layout)]
    found = report(need, enabled, ledger.without(_pools(cards_of([need, *enabled])), [need.name]))
    print(json.dumps(found, indent=2) if as_json else describe(found))
    return 0 if found["fits"] else 1


def _tried(demand: Demand, arguments: argparse.Namespace) -> Demand:
    """Return the demand with the changes that the command line asks for."""
    changes: dict[str, Any] = {
        "context": arguments.ctx_size or (demand.shape.trained if arguments.ctx_size == 0 else None),
        "slots": arguments.parallel or None,
        "unified": False if arguments.parallel else None,
        "batch": arguments.ubatch_size or None,
        "key_type": arguments.cache_type,
        "value_type": arguments.cache_type,
        "gpu_layers": arguments.n_gpu_layers,
        "cpu_experts": arguments.n_cpu_moe,
    }
    return replace(demand, **{name: value for name, value in changes.items() if value is not None})


def _of_file(path: str, arguments: argparse.Namespace) -> Need:
    """Return the need of a bare GGUF file, with llama-server's defaults and every card of the machine to use."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise Invalid(f"{path} is not a regular file", "name the GGUF file itself")
        first = gguf.read_header(path)
        shards = (first, *map(gguf.read_header, gguf.other_shards(path, first)))
    except OSError as error:
        raise Invalid(f"cannot read {error.filename}: {error.strerror}") from None
    if first.kind != "a model":
        raise Invalid(f"{path} is {first.kind}, not a model", "add it to a model's file, and run `llamad fit NAME`")
    if not (demand := read_demand({}, {"model": [shards]}, None)):
        raise Invalid(f"the header of {path} does not give its layers, width and context", "download it again")
    demand = _tried(demand, arguments)
    if not demand.shape.known and (tool := shutil.which("llama-fit-params")):
        target = Target([tool], Sandbox(env=pinning.NONE.env), [])
        demand = memory.with_measured_cache(
            demand, os.path.abspath(path), lambda words: Probes(direct.enter).output(target, words)
        )
    cards = MACHINE.cards(wake=True)
    for card in (card for card in cards if not (card.total or card.integrated)):
        why = card.fault or "only llama-server knows its size, so give the file a TOML and run `llamad fit NAME`"
        complain(f"{card.label} is left out: {why}")
    offers = [Offer(card, NATIVE[card.vendor], "") for card in cards if card.total]
    return memory.need_for(path, demand, {}, offers, Learned("", {}), may_choose=True)


def _of_model(layout: Layout, word: str, arguments: argparse.Namespace) -> Need | None:
    paths, _ = model_files(layout.config)
    name = model_name(word)
    if name not in paths and not os.path.isfile(word):
        raise Invalid(no_such_model(name, list(paths)))
    source = Source.read(paths.get(name) or Path(word).absolute())
    found = review(layout, [source])
    if name in paths and any(rpc.unknown(launch.workers, layout) for launch in found.launches.values()):
        with Client() as client:
            client.call("FindWorkers", name=name)
        found = review(layout, [source])
    if problems := errors(found.problems):
        print_problems(problems, sys.stderr)
        return None
    if any(launch.remote or launch.endpoint.is_worker for launch in found.launches.values()):
        raise Invalid(f"{name} loads no model on this machine", "name one that has `model` or `hf`")
    (need,) = found.needs.values()
    if any(launch.download for launch in found.launches.values()):
        raise Invalid(f"{name} has not been downloaded", f"run `llamad pull {name}` first")
    if not need.demand:
        raise Invalid(f"the header of {name} does not give its layers, width and context", "download it again")
    return replace(need, demand=_tried(need.demand, arguments))


def _enabled(layout: Layout) -> list[Need]:
    paths = [path for name in sorted(layout.enabled()) if (path := layout.config / f"{name}.toml").exists()]
    return list(review(layout, [Source.read(path) for path in paths]).needs.values()) if paths else []


def _pools(cards: list[Card]) -> Pools:
    try:
        with Client(timeout=30) as client:
            rows = client.call("GetLedger")["pools"]
    except Unreachable:
        return read_pools(cards, MACHINE.read(cards, [], sensors=False), [])
    pools = ledger.empty_pools(cards, host.memory().total)
    for row in (row for row in rows if row["id"] in pools):
        held = {model["name"]: Holding(model["reserved_bytes"], model["firm_bytes"]) for model in row["models"]}
        pools[row["id"]] = replace(pools[row["id"]], others=row["other_bytes"], held=held, swap=row["swap_bytes"])
    return pools

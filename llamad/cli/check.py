"""llamad check"""

import argparse
import os
from pathlib import Path

from llamad.cli import no_such_model
from llamad.cli.review import effects, print_problems, review
from llamad.cli.setup import find_layout, model_files
from llamad.compiler import rpc
from llamad.config.folder import HOST_FILE
from llamad.config.source import Source
from llamad.control.text import printable
from llamad.hardware import host
from llamad.launch.launch import Launch
from llamad.layout import Layout
from llamad.memory import ledger
from llamad.memory.placement import Need
from llamad.problems import Invalid, errors


def run(arguments: argparse.Namespace) -> int:
    layout = find_layout(arguments.config_dir)
    groups: dict[Layout, list[Path]] = {} if arguments.files else {layout: []}
    for word in arguments.files:
        path = _path(word, layout.config)
        if os.path.isdir(path):
            groups[find_layout(path)] = []
        elif _is_draft(path, layout):
            groups.setdefault(layout, []).append(path)
        else:
            groups.setdefault(find_layout(path.parent), []).append(path)
    count = sum(_check(group, files) for group, files in groups.items())
    if count:
        print(f"{count} error{'' if count == 1 else 's'}")
    return 1 if count else 0


def _path(word: str, config: Path) -> Path:
    if "/" in word or os.path.isfile(word):
        return Path(os.path.abspath(word))
    path = config / f"{word.removesuffix('.toml')}.toml"
    if not os.path.lexists(path):
        raise Invalid(no_such_model(word, list(model_files(config)[0])))
    return path


def _is_draft(path: Path, layout: Layout) -> bool:
    """Return whether to check a file as if it were saved into the config folder.

    That is done for a file in another folder, unless it has a llamad.toml of its own beside it.
    """
    has_own_defaults = path.name != HOST_FILE and os.path.exists(path.parent / HOST_FILE)
    return path.parent != layout.config and os.path.isdir(layout.config) and not has_own_defaults


def _notes(launch: Launch, need: Need, layout: Layout) -> list[str]:
    """Return notes on a good file: the cards that `gpu` resolves to, and what even an idle machine could not hold."""
    labels = {card.id: card.label for card in need.cards}
    notes = [f"on {', then '.join(labels[card] for card in launch.gpus)}"] if launch.gpus else []
    notes += [f"{launch.download} is downloaded at its first start, or by `llamad pull`"] if launch.download else []
    demand = None if launch.serving.embeds else need.demand
    if demand and demand.cap and (demand.context or 0) > (enough := demand.cap * demand.slots):
        notes.append(f"warning: a request gets at most {demand.cap:,} tokens, so ctx-size = {enough} would do")
    pools = ledger.empty_pools(need.cards, host.memory().total)
    alone = ledger.decide(need, [], pools)
    if unknown := rpc.unknown(launch.workers, layout):
        notes.append(f"its worker {unknown[0]} has not been asked yet; `llamad fit {launch.name}` or a start does")
    elif launch.why_cpu:
        notes.append(f"warning: it would run on the CPU, because {launch.why_cpu}")
    elif warning := ledger.refusal(need, alone, pools) or ledger.paging(need, alone, pools):
        notes.append(f"warning: {warning}")
    elif alone.spill:
        notes.append(f"warning: {alone.spill} would be on the CPU; see `llamad fit {launch.name}`")
    return notes


def _check(layout: Layout, files: list[Path]) -> int:
    """Print the report, and return the number of errors."""
    found = review(layout, [Source.read(file) for file in files])
    print_problems(found.problems)
    would = effects(layout, found.launches) if any(file.parent != layout.config for file in files) else {}
    for name, launch in found.launches.items():
        print(printable(f"{launch.source}: ok" + (f"; saving would {would[name]}" if would else "")))
        for note in _notes(launch, found.needs[name], layout) if name in found.needs else []:
            print(printable(f"  {note}"))
    if not found.launches and not errors(found.problems):
        print(printable(f"{layout.config}: ok, with no model files"))
    return len(errors(found.problems))

"""llamad status"""

from __future__ import annotations

import argparse
import json

from llamad.cli import complain, no_such_model
from llamad.cli.table import table
from llamad.control import text
from llamad.control.client import Client

TYPE_CHECKING = False
if TYPE_CHECKING:
    from llamad.control.types import Status


def run(arguments: argparse.Namespace) -> int:
    with Client(timeout=30) as client:
        status: Status = client.call("GetStatus")
    if arguments.names:
        models = {model["name"]: model for model in status["models"]}
        for name in set(arguments.names) - models.keys():
            return complain(no_such_model(name, list(models)))
        status["models"] = [models[name] for name in arguments.names]
    print(json.dumps(status, indent=2) if arguments.json else _describe(status))
    return 1 if text.problems(status) else 0


def _describe(status: Status) -> str:
    rows = [["NAME", "STATE", "SLOTS", "TOK/S", "MEMORY", "CONTEXT", "GPU", "LAYERS", "MODEL", "URL"]]
    for model in status["models"]:
        cells = [model["name"], model["state"], text.slots(model), text.rate(model["tokens_per_second"])]
        cells += [text.memory(model), text.count(model["context_size"]), text.cards(model, status), text.layers(model)]
        rows.append([*cells, model["served_as"] or text.UNKNOWN, model["url"] or text.UNKNOWN])
    running = [model for model in status["models"] if model["pid"]]
    not_keeping = [f"{model['name']}: {line}" for model in running if (line := text.not_keeping(model))]
    parts = [
        table(rows) if status["models"] else text.first_steps(status),
        "\n".join(text.problems(status) + text.notes(status) + not_keeping),
    ]
    return "\n\n".join(filter(None, parts))

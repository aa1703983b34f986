"""Writes the settings page and the JSON Schemas from the declarations: python -m tools.reference"""

import json
import re
from pathlib import Path
from typing import Any

from llamad.config.settings import HOST_TABLES, MODEL, OPEN_TABLES, Setting
from llamad.policy.states import TRANSITIONS

ROOT = Path(__file__).parent.parent
_SCALAR = {"type": ["string", "number", "boolean"]}
_OPEN_VALUES: dict[str, Any] = {
    "server": True,
    "env": _SCALAR,
    "service": {"anyOf": [_SCALAR, {"type": "array", "items": _SCALAR}]},
    "variants": {"type": "object"},
}
DEFAULTS_NOTE = (
    "`[defaults]` takes any key of a model, and `[defaults.server]`, `[defaults.env]` and `[defaults.service]` "
    "take what those tables take. A model's own file wins, option by option."
)


def default_text(setting: Setting) -> str:
    return "" if setting.default in (None, []) else json.dumps(setting.default)


def host_settings() -> dict[str, Setting]:
    return {f"{table}.{name}": item for table, items in HOST_TABLES.items() for name, item in items.items()}


def _object(settings: dict[str, Setting], **more: Any) -> dict[str, Any]:
    properties = {
        name: setting.kind.schema
        | {"description": setting.doc}
        | ({} if setting.default is None else {"default": setting.default})
        for name, setting in settings.items()
    }
    return {"type": "object", "properties": properties | more, "additionalProperties": False}


def _schema(title: str, body: dict[str, Any]) -> str:
    return json.dumps({"$schema": "http://json-schema.org/draft-07/schema#", "title": title} | body, indent=2) + "\n"


def _rows(settings: dict[str, Setting]) -> str:
    rows = ["| Key | Value | Default | Meaning |", "|---|---|---|---|"]
    for name, setting in settings.items():
        default = f"`{default_text(setting)}`" if default_text(setting) else ""
        rows.append(f"| `{name}` | {setting.kind.expects} | {default} | {setting.doc} |")
    return "\n".join(rows)


def _page() -> str:
    tables = "\n".join(f"| `[{name}]` | {doc} |" for name, doc in OPEN_TABLES.items())
    return f"""<!-- Generated from llamad/config/settings.py by `make reference`. -->
# Settings

[Configuration](configuration.md) explains how the files are read.

## A model: `/etc/llamad/NAME.toml`

{_rows(MODEL)}

| Table | Holds |
|---|---|
{tables}

## The host: `/etc/llamad/llamad.toml`

{DEFAULTS_NOTE}

{_rows(host_settings())}
"""


def state_diagram() -> str:
    arrows = [f"    {old.__name__} --> {new.__name__}: {label}" for (old, new), label in TRANSITIONS.items()]
    return "\n".join(["```mermaid", "stateDiagram-v2", *arrows, "```"])


def files() -> dict[Path, str]:
    tables = {
        name: {"type": "object", "description": doc, "additionalProperties": _OPEN_VALUES[name]}
        for name, doc in OPEN_TABLES.items()
    }
    model = _object(MODEL, **tables)
    host = _object({}, defaults=model, **{name: _object(settings) for name, settings in HOST_TABLES.items()})
    return {
        ROOT / "docs/settings.md": _page(),
        ROOT / "ARCHITECTURE.md": re.sub(
            "(?s)```mermaid.*?```", state_diagram(), (ROOT / "ARCHITECTURE.md").read_text()
        ),
        ROOT / "etc/model.schema.json": _schema("A model of llamad", model),
        ROOT / "etc/llamad.schema.json": _schema("llamad.toml", host),
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)

"""Rewrites what earlier releases stored, once, when the daemon starts. No other code knows their formats."""

import contextlib
import json
import shutil
from pathlib import Path

from llamad.control import address
from llamad.layout import Layout


def split_user_state() -> None:
    """Under `llamad run`, 1.0.0 kept the models of every config folder in one state folder."""
    home = Path(address.user_state())
    for record in home.glob("models/*/launch.json"):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            text, name = record.read_text(), record.parent.name
            layout = Layout.foreground(Path(json.loads(text)["source"]).parent)
            layout.state.mkdir(parents=True, exist_ok=True)
            old, new = (json.dumps(str(folder)).strip('"') for folder in (record.parent, layout.model_state(name)))
            record.write_text(text.replace(old, new))
            record.parent.rename(layout.model_state(name))
    for defaults in home.glob("models/.defaults/*.toml"):  # each is named for its config folder already
        target = home / "folders" / defaults.stem / defaults.relative_to(home)
        target.parent.mkdir(parents=True, exist_ok=True)
        defaults.rename(target)
    shutil.rmtree(home / "units", ignore_errors=True)  # it is generated again

"""llamad edit"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from llamad.cli import complain
from llamad.cli.review import effects, print_problems, review
from llamad.cli.setup import find_layout
from llamad.config.folder import HOST_FILE, NAME, NAME_RULE
from llamad.config.saving import save
from llamad.config.source import Source, read_text
from llamad.control.text import printable
from llamad.layout import Layout
from llamad.problems import Invalid, errors

_NEW_MODEL = b'model = "/path/to/model.gguf"\n\n[server]\n# ctx-size = 8192\n'


def run(arguments: argparse.Namespace) -> int:
    (name,) = arguments.names
    if not NAME.fullmatch(name):
        return complain(f"{name} cannot be a model's name; use {NAME_RULE}")
    layout = find_layout(arguments.config_dir)
    path = layout.config / f"{name}.toml"
    target = path.resolve()  # a symlink stays a symlink
    if not os.access(target.parent, os.W_OK):
        return complain(f"cannot write to {target.parent}; use sudo, or pass --config-dir")
    draft = Path(tempfile.mkdtemp(prefix="llamad-edit-"), path.name)
    try:
        original = _contents(target)
        start = original if original is not None else b"[defaults]\n" if path.name == HOST_FILE else _NEW_MODEL
        draft.write_bytes(start)
        if (outcome := _edit_until_good(draft, start, path, layout)) is not None:
            if _contents(target) != original:
                raise Invalid(f"{path} was changed by someone else meanwhile")
            save(target, draft.read_bytes())
    except (Invalid, OSError, KeyboardInterrupt, EOFError) as error:
        return complain(f"{str(error) or 'interrupted'}; nothing was saved, and your edit is in {draft}")
    shutil.rmtree(draft.parent)
    print(printable(f"{path} is unchanged" if outcome is None else f"Saved {path}{outcome}"))
    return 0


def _contents(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _edit_until_good(draft: Path, start: bytes, path: Path, layout: Layout) -> str | None:
    """Run the editor until the draft is good. Return what saving it will do, or None if it was left unchanged."""
    editor = next(filter(None, map(os.environ.get, ("SUDO_EDITOR", "VISUAL", "EDITOR"))), None)
    editor = editor or shutil.which("editor") or "vi"
    while True:
        if subprocess.run(["sh", "-c", f'{editor} "$1"', "sh", draft], check=False).returncode:
            raise Invalid(f"the editor ({editor}) failed", "EDITOR names another")
        if draft.read_bytes() == start:
            return None
        found = review(layout, [Source.parse(path, read_text(draft))])
        print_problems(found.problems)
        # A model that is broken by itself does not stand in the way of an edit to llamad.toml.
        if not [problem for problem in errors(found.problems) if problem.file == path or path.name != HOST_FILE]:
            return "".join(f"; that will {effect}" for effect in effects(layout, found.launches).values())
        if not sys.stdin.isatty() or input("Edit it again? [Y/n] ").strip().lower().startswith("n"):
            raise Invalid("it has errors")

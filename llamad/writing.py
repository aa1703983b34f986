"""Files that are replaced in one step."""

import contextlib
import os
from pathlib import Path


def text_if_any(path: Path) -> str | None:
    try:
        return path.read_bytes().decode(errors="replace")
    except FileNotFoundError:
        return None


def write(files: dict[Path, tuple[str, int]]) -> None:
    """Write each file whose text differs, given as its text and its mode.

    No file is replaced until all the new ones are on disk, because the disk may be full.
    """
    drafts = {
        path: path.with_name(f".{path.name}.new") for path, (text, _) in files.items() if text_if_any(path) != text
    }
    try:
        for path, draft in drafts.items():
            text, mode = files[path]
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.unlink(missing_ok=True)
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()

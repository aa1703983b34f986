"""Changes to a file that a user keeps."""

import os
import tempfile
from pathlib import Path

from llamad.config.source import SECRET_NAME
from llamad.problems import URL_PASSWORD


def mode_for(text: str) -> int:
    """Return the mode for a new TOML file, which is private if the text holds a secret."""
    keys = [line.partition("=")[0].strip(" \t\"'") for line in text.splitlines() if "=" in line]
    return 0o600 if any(map(SECRET_NAME.search, keys)) or URL_PASSWORD.search(text) else 0o644


def save(target: Path, data: bytes) -> None:
    """Replace a file in one step. It keeps its owner and mode, since it may hold a key, and a symlink stays one."""
    target = target.resolve()
    status = target.stat() if target.exists() else None
    with tempfile.NamedTemporaryFile(dir=target.parent, prefix=".llamad-edit-", delete=False) as file:
        try:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            os.fchmod(file.fileno(), status.st_mode & 0o777 if status else mode_for(data.decode(errors="replace")))
            if status and os.geteuid() == 0:
                os.fchown(file.fileno(), status.st_uid, status.st_gid)
            os.replace(file.name, target)
        except BaseException:
            os.unlink(file.name)
            raise

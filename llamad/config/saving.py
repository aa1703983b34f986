"""Changes to a file that a user keeps."""

import os
import tempfile
from pathlib import Path


def save(target: Path, data: bytes, new_mode: int = 0o644) -> None:
    """In one step, with the owner and mode that it had: it may hold a key. A symlink stays a symlink."""
    target = target.resolve()
    status = target.stat() if target.exists() else None
    with tempfile.NamedTemporaryFile(dir=target.parent, prefix=".llamad-edit-", delete=False) as file:
        try:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            os.fchmod(file.fileno(), status.st_mode & 0o777 if status else new_mode)
            if status and os.geteuid() == 0:
                os.fchown(file.fileno(), status.st_uid, status.st_gid)
            os.replace(file.name, target)
        except BaseException:
            os.unlink(file.name)
            raise

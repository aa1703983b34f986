"""Downloads or removes one model, as the cache's own user. It reads its job and prints its progress as JSON."""

import fcntl
import json
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Any

from llamad.hub import cache
from llamad.launch.wanted import Wanted
from llamad.problems import Invalid
from llamad.writing import write

_NEWS_SECONDS = 0.2


def main() -> None:
    job = json.load(sys.stdin)
    os.environ.update(job["env"] | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": f"{job['cache']}/.home"})
    os.umask(0o022)
    wanted, root = Wanted(*job["wanted"]), Path(job["cache"])
    try:
        # Quants of one repository share files, and the download of a daemon that has gone may still be running.
        root.mkdir(parents=True, exist_ok=True)
        fcntl.flock(os.open(root / f".{wanted.repository.replace('/', '--')}.lock", os.O_CREAT, 0o600), fcntl.LOCK_EX)
        if job["task"] == "pull":
            _pull(wanted, root)
        else:
            _remove(wanted, root, whole=job["task"] == "remove all")
        _say(finished=True)
    except Invalid as fault:
        _say(error=str(fault))
    except BrokenPipeError:  # the daemon has gone, and its successor resumes
        os._exit(1)
    except OSError as error:
        _say(error=f"cannot write to {root}: {error.strerror}; check its disk")


def _say(**news: Any) -> None:
    print(json.dumps(news), flush=True)


def _pull(wanted: Wanted, root: Path) -> None:
    from llamad.hub import transfer  # huggingface_hub reads the environment as it is imported

    said_at = 0.0

    def progress(done: int, total: int) -> None:
        nonlocal said_at
        if time.monotonic() - said_at > _NEWS_SECONDS:
            said_at = time.monotonic()
            _say(done=done, total=total)

    write({wanted.record(root): (json.dumps(transfer.pull(wanted, root, progress)), 0o644)})


def _remove(wanted: Wanted, root: Path, *, whole: bool) -> None:
    """Delete one quant, or with `whole` the whole repository. A file that another quant shares stays."""
    siblings = {other: found for other, found in cache.contents(root).items() if other.repository == wanted.repository}
    going = [other for other in siblings if whole or other.part == wanted.part]
    kept = {path for other, found in siblings.items() if other not in going for path in found.files}
    if not going and (kept or not wanted.folder(root).exists()):
        raise Invalid(f"{wanted} has not been downloaded", "see `llamad pull --list`")
    for other in going:
        other.record(root).unlink()
        for path in siblings[other].files.keys() - kept:
            (wanted.folder(root) / path).unlink(missing_ok=True)
    if not kept:
        shutil.rmtree(wanted.folder(root))

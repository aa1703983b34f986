"""The user who typed the command, also under sudo, and the files that the command writes for them."""

import contextlib
import glob
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from llamad.compiler.access import Account
from llamad.problems import Invalid

_BUILDS = ("llama.cpp/build*/bin", "*/llama.cpp/build*/bin", "llama.cpp", ".local/bin", "bin")


def caller() -> Account:
    return Account.of(os.environ.get("SUDO_USER") or 0 if os.geteuid() == 0 else os.geteuid())


def home() -> str:
    """Return the home folder of the user who typed the command. Under sudo, $HOME is root's."""
    return (caller().uid != os.geteuid() and caller().home) or os.path.expanduser("~")


def own_server() -> str | None:
    """Return the llama-server on the user's own PATH, which sudo has replaced, or else the newest in a usual place."""
    user, found = caller(), shutil.which("llama-server")
    if user.uid != os.geteuid() and user.name:
        command = ["runuser", "--login", user.name, "-c", "command -v llama-server"]
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            said = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=5).stdout
            found = next((line for line in reversed(said.splitlines()) if line.endswith("/llama-server")), found)
    builds = [path for folder in _BUILDS for path in glob.glob(f"{glob.escape(home())}/{folder}/llama-server")]
    return os.path.abspath(found) if found else max(filter(os.path.isfile, builds), key=os.path.getmtime, default=None)


def create(files: dict[Path, tuple[str, int]]) -> None:
    """Create each file from its text and its mode. If one of them exists already, nothing is written."""
    if taken := [str(path) for path in files if os.path.lexists(path)]:
        raise Invalid(f"{taken[-1]} exists already, so nothing was written", "rename it, or choose another name")
    with writing():
        for path, (text, mode) in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(text.encode(errors="replace"))


@contextlib.contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Invalid(f"cannot write {error.filename}: {error.strerror}", "use sudo, or another folder") from None

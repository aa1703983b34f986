"""The files that a model needs: each is checked for the account that will open it, and noted for the sandbox."""

import functools
import os
import re
import shlex
import stat
from dataclasses import replace

from llamad.compiler.access import READ, SEARCH, WRITE, Account, Missing, describe, trace
from llamad.config.source import Entry
from llamad.launch.mounts import FilePath, within
from llamad.llamacpp import gguf
from llamad.llamacpp.program import Stamp, as_recorded, stamp, stamp_if_any, stamp_of
from llamad.problems import Invalid, shown

_PLACES = {"a model": "`model`", "a projector": "`mmproj` under [server]", "an adapter": "`lora` under [server]"}


class Files:
    def __init__(self, account: Account, home: str | None, *, sandboxed: bool) -> None:
        self.account = account
        self.routes: list[FilePath] = []
        self.missing: list[str] = []
        self.inputs: dict[str, Stamp | None] = {}
        self.stamps: dict[str, list[int]] = {}  # of the files that the server loads, by path
        self.secret_paths: list[str] = []
        self._home = home
        self._sandboxed = sandboxed

    def absolute(self, written: str, entry: Entry) -> str:
        """Return the absolute path that the user means.

        `~` is the home of `user`, and a relative path starts beside the TOML file.
        """
        if not written or re.search(r"[\x00-\x1f\x7f]", written):
            raise Invalid(f"{shown(written)} is not a usable path", "write it on one line")
        if home := re.match(r"(~|\$HOME|\$\{HOME\})(?=/|$)", written):
            if self._home is None:
                fix = 'write the whole path, or add user = "NAME" to mean that user\'s home'
                raise Invalid(f"`{home[0]}` has no meaning here, because no `user` is set", fix)
            written = self._home + written[home.end() :]
        elif named := re.match(r"~([^/]+)", written):
            written = f"{Account.of(named[1]).home}{written[named.end() :]}"
        path = os.path.join(entry.source.path.absolute().parent, written)
        head, up, tail = path.rpartition("/../")
        if up:  # past a link, .. is not the folder that the text suggests
            path = f"{self.locate(f'{head}/..')[0].real}/{tail}"
        return "/" + os.path.normpath(path).lstrip("/")

    def locate(self, path: str, chosen_by: int = 0) -> tuple[FilePath, os.stat_result]:
        self.inputs[path] = stamp_if_any(path)  # first, so that a change during the check is seen later
        try:
            route, status = trace(path, chosen_by)
        except Missing:
            self.missing.append(path)
            raise
        if not route.real.isprintable():
            raise Invalid(f"{path} leads to a name that a unit file cannot hold", "rename the file")
        return route, status

    def need(self, path: str, wanted: int = READ, *, folder_ok: bool = False, chosen_by: int = 0) -> FilePath:
        """Check that the model's account has the `wanted` access to a file, and note the file for the sandbox."""
        route, status = self.locate(path, chosen_by)
        if stat.S_ISDIR(status.st_mode) and folder_ok:
            wanted |= SEARCH
        elif not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            raise Invalid(f"{path} is {kind}", "name the file itself")
        if self._sandboxed and within(path, ["/etc/llama.cpp"]):
            raise Invalid("/etc/llama.cpp is hidden from models", f"move {path} to /etc/llamad")
        if self._sandboxed and self._home and status.st_uid == self.account.uid and within(route.real, ["/dev/shm"]):
            raise Invalid(f"systemd would delete {path} when the model stops", "give the file to root, or move it")
        if wanted & SEARCH and not status.st_mode & 0o111:
            raise Invalid(f"{describe(route.real, status)} is not executable", f"run chmod +x {shlex.quote(path)}")
        if not self.account.may(route.real, status, wanted):
            raise self._blocked(route.real, status, wanted)
        self.routes.append(replace(route, writable=bool(wanted & WRITE)))
        if stat.S_ISREG(status.st_mode) and not wanted & WRITE:
            self.stamps[path] = as_recorded(stamp_of(status))
        return route

    def _blocked(self, path: str, status: os.stat_result, wanted: int) -> Invalid:
        verb = "write" if wanted & WRITE else "read"
        message = f"{self.account.name or 'the sandboxed model'} may not {verb} {describe(path, status)}"
        fixes = []
        if status.st_uid and (owner := Account.of(status.st_uid).name) and owner != self.account.name:
            fixes.append(f'add user = "{owner}"')
        if wanted & WRITE:
            fixes.append("give it to an account and name that in `user`")
        else:
            fixes.append(f"run chmod o+{'rx' if wanted & SEARCH else 'r'} {shlex.quote(path)}")
        return Invalid(message, ", or ".join(fixes))

    def need_gguf(self, path: str, kind: str) -> tuple[gguf.Header, ...]:
        """Check that a GGUF file is of this kind and has all its shards, and return the header of each shard."""
        headers = [first := self._header(path)]
        if first.kind != kind:
            raise Invalid(f"{path} is {first.kind}, not {kind}", f"give it as {_PLACES[first.kind]}")
        for number, shard in enumerate(gguf.other_shards(path, first), 2):
            try:
                headers.append(self._header(shard))
            except Missing:
                message = f"shard {number} of {first.shards} is missing: {shard}"
                raise Invalid(message, "download it into the same folder") from None
        return tuple(headers)

    def _header(self, path: str) -> gguf.Header:
        real = self.need(path).real
        try:
            return _cached_header(path, stamp(real))
        except PermissionError:
            if os.geteuid():
                raise Invalid(f"you may not read {path}", "run the command with sudo") from None
            raise Invalid(f"root may not read {path}", "make it readable by all (NFS: root_squash)") from None
        except OSError as error:
            raise Invalid(f"cannot read {path}: {error.strerror}", "check its disk") from None


@functools.lru_cache(maxsize=1024)
def _cached_header(path: str, _stamp: Stamp) -> gguf.Header:
    return gguf.read_header(path)


def mount_points(routes: list[FilePath]) -> list[str]:
    """Return the file systems, besides the root one, that must be mounted before a start."""
    folders = {os.path.dirname(path) for route in routes for path in (route.real, *(at for at, _ in route.links))}
    points = set()
    for folder in folders:
        while not os.path.ismount(folder):
            folder = os.path.dirname(folder)
        points.add(folder)
    return sorted(points - {"/"})

"""Who may read a file, and what stands in the way."""

import contextlib
import grp
import os
import pwd
import stat
import struct
from dataclasses import dataclass

from llamad.launch.mounts import FilePath
from llamad.problems import Invalid, did_you_mean

READ, WRITE, SEARCH = 4, 2, 1
_MAX_LINKS = 40  # the kernel's own limit
_ACL_USER, _ACL_GROUP, _ACL_MASK = 0x02, 0x08, 0x10


class Missing(Invalid):
    pass


@dataclass(frozen=True)
class Account:
    """The user that a model runs as. With no uid, it is a throw-away user that owns nothing."""

    name: str | None = None
    uid: int | None = None
    gids: frozenset[int] = frozenset()
    home: str | None = None

    @classmethod
    def of(cls, user: str | int) -> "Account":
        try:
            record = pwd.getpwnam(user) if isinstance(user, str) else pwd.getpwuid(user)
        except KeyError:
            if isinstance(user, int):
                return cls(uid=user)
            guess = did_you_mean(user, (record.pw_name for record in pwd.getpwall()))
            raise Invalid(f"there is no user {user!r}", guess or "name an existing account") from None
        gids = frozenset(os.getgrouplist(record.pw_name, record.pw_gid))
        return cls(record.pw_name, record.pw_uid, gids, record.pw_dir)

    def may(self, path: str, status: os.stat_result, wanted: int) -> bool:
        """Return whether this account has the `wanted` permission bits on a file, counting its ACL."""
        if self.uid == 0:
            return True
        if self.uid == status.st_uid:
            return status.st_mode >> 6 & wanted == wanted
        with contextlib.suppress(OSError):
            acl = list(struct.iter_unpack("<HHI", os.getxattr(path, "system.posix_acl_access")[4:]))
            mask = next((bits for tag, bits, _ in acl if tag == _ACL_MASK), 7)
            named = [bits for tag, bits, who in acl if tag == _ACL_USER and who == self.uid]
            named = named or [bits for tag, bits, who in acl if tag == _ACL_GROUP and who in self.gids]
            if named:
                return any(bits & mask & wanted == wanted for bits in named)
        return status.st_mode >> (3 if status.st_gid in self.gids else 0) & wanted == wanted


def group_ids(names: list[str]) -> dict[str, int]:
    """Return the id of each of these groups that exists, by name."""
    found = {}
    for name in names:
        with contextlib.suppress(KeyError):
            found[name] = grp.getgrnam(name).gr_gid
    return found


def trace(path: str, chosen_by: int = 0) -> tuple[FilePath, os.stat_result]:
    """Follow a path as the kernel would.

    Root hands the file at its end to a sandbox. So once a link of some user has chosen the way (or chosen_by
    has, by listing a library), that user must be able to go there too.
    """
    choosers = [Account.of(chosen_by)] if chosen_by else []
    links: list[tuple[str, str]] = []
    closed: list[str] = []
    here, status, rest = "/", os.stat("/"), path.split("/")
    while rest:
        if (name := rest.pop(0)) in ("", "."):
            continue
        if not stat.S_ISDIR(status.st_mode):
            raise Missing(f"{here} is a file, so {path} does not exist", "correct the path")
        _require_all(choosers, path, here, status, SEARCH)
        if not status.st_mode & SEARCH:
            closed.append(here)
        step = os.path.normpath(os.path.join(here, name))
        step_status = _look(path, step, through_link=bool(links))
        if not stat.S_ISLNK(step_status.st_mode):
            here, status = step, step_status
            continue
        if len(links) == _MAX_LINKS:
            raise Invalid(f"{path} is a loop of symlinks", "point it at the file")
        links.append((step, os.path.normpath("/".join([step, *rest]))))
        if step_status.st_uid:
            choosers.append(Account.of(step_status.st_uid))
        target = os.readlink(step)
        rest = target.split("/") + rest
        if target.startswith("/"):
            here, status = "/", os.stat("/")
    _require_all(choosers, path, here, status, READ)
    return FilePath(here, tuple(links), tuple(closed)), status


def _require_all(choosers: list[Account], path: str, here: str, status: os.stat_result, wanted: int) -> None:
    for account in choosers:
        if not account.may(here, status, wanted):
            who = account.name or f"uid {account.uid}"
            message = f"{path} leads through a link or program of {who} to {here}, which is closed to {who}"
            raise Invalid(message, "name the file itself")


def _look(path: str, step: str, *, through_link: bool) -> os.stat_result:
    folder, name = os.path.split(step)
    try:
        return os.lstat(step)
    except FileNotFoundError:
        guess = ""
        with contextlib.suppress(OSError):
            guess = did_you_mean(name, os.listdir(folder)[:2000])
        where = f": a link leads to {step}, which is gone" if through_link else f": there is no {step}"
        message = f"{path} does not exist{where if step != path else ''}"
        raise Missing(message, guess or "correct the path, or mount the disk that it is on") from None
    except PermissionError:
        who = "run the command with sudo" if os.geteuid() else "let root search it (NFS: root_squash)"
        raise Invalid(f"cannot reach {path}: {describe(folder, os.stat(folder))} blocks it", who) from None
    except OSError as error:
        raise Invalid(f"cannot reach {path}: {error.strerror}", "check the path and its disk") from None


def describe(path: str, status: os.stat_result) -> str:
    owner = Account.of(status.st_uid).name or status.st_uid
    return f"{path} (mode {stat.S_IMODE(status.st_mode):04o}, owner {owner})"


def other_writer(path: str) -> str | None:
    """Return a user besides root who could replace this file, if there is one. The path must hold no symlink."""
    here = "/"
    for name in path.strip("/").split("/"):
        here = os.path.join(here, name)
        status = os.stat(here)
        if status.st_uid and (owner := Account.of(status.st_uid).name):
            return owner
        is_sticky = status.st_mode & stat.S_ISVTX
        if not is_sticky and (status.st_mode & 0o002 or (status.st_mode & 0o020 and status.st_gid)):
            return "other users"
        if stat.S_ISDIR(status.st_mode) and not status.st_mode & 0o011:
            break  # only root gets past here
    return None

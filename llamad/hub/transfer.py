"""Brings a repository's files into the cache. huggingface_hub's own download throws a partial file away."""

import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import httpx2
from huggingface_hub import HfApi, errors, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from llamad.control.text import size
from llamad.hub import cache, choose
from llamad.hub.cache import Cached
from llamad.launch.wanted import Wanted
from llamad.problems import Invalid

_TRIES = 5  # tries in a row that bring no bytes
_TIMEOUT_SECONDS = 30
_SPARE_BYTES = 1 << 30
_RANGE_BYTES = 8 << 30  # the hub does not send its largest files in one piece
Progress = Callable[[int, int], None]


def pull(wanted: Wanted, root: Path, progress: Progress) -> Cached:
    try:
        info = HfApi().model_info(wanted.repository, timeout=_TIMEOUT_SECONDS)
        paths = [file.rfilename for file in info.siblings or [] if cache.is_inside(file.rfilename)]
        earlier = cache.lookup(wanted._replace(companions=()), root)
        shards = choose.model_files(paths, wanted.part)
        words = [*wanted.companions, *(earlier.companions if earlier else [])]
        companions = {word: choose.companion(paths, shards[0], word) for word in words}
        shards += [shard for path in companions.values() if path for shard in choose.shards_of(paths, path)]
        files = {path: _size_and_digest(wanted.repository, path, info.sha) for path in shards}
        _Transfer(wanted, root, info.sha, files, progress).run()
    except (errors.GatedRepoError, errors.RepositoryNotFoundError):
        fix = "check its name; for a gated one, accept its terms and set HF_TOKEN"
        raise Invalid(f"{wanted.repository} does not exist, or needs a token", fix) from None
    except errors.HFValidationError:
        raise Invalid(f"{wanted.repository} cannot be a repository's name") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, errors.HfHubHTTPError, ValueError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise Invalid(f"the hub did not send it ({reason})", "check the network and try again; it resumes") from None
    return Cached(shards[0], companions, files)


def _size_and_digest(repository: str, path: str, commit: str | None) -> tuple[int, str]:
    """Ask the hub for a file's size and SHA-256, which is the ETag of a large file.

    The repository's listing is not used, because a mirror may leave them out of it.
    """
    found = get_hf_file_metadata(hf_hub_url(repository, path, revision=commit), timeout=_TIMEOUT_SECONDS)
    if not found.size:
        raise Invalid(f"the hub does not give the size of {path}", "check HF_ENDPOINT")
    return found.size, found.etag if found.etag and re.fullmatch("[0-9a-f]{64}", found.etag) else ""


class _Transfer:
    def __init__(
        self, wanted: Wanted, root: Path, commit: str | None, files: dict[str, tuple[int, str]], progress: Progress
    ) -> None:
        self._wanted, self._root, self._commit, self._files, self._progress = wanted, root, commit, files, progress
        self._folder, self._total = wanted.folder(root), sum(length for length, _ in files.values())
        self._done = 0

    def _part(self, path: str) -> Path:
        """Return the path of a partial file. It is named for its content, so a file that has changed starts afresh."""
        return self._folder / f"{path}.{self._files[path][1][:12] or self._commit}.part"

    def run(self) -> None:
        cached = cache.contents(self._root).items()
        whole = {item for other, found in cached if other[0] == self._wanted[0] for item in found.files.items()}
        due = [path for path, facts in self._files.items() if (path, facts) not in whole]
        needed = sum(self._files[path][0] - _length(self._part(path)) for path in due)
        self._folder.mkdir(parents=True, exist_ok=True)
        if due and needed > (free := shutil.disk_usage(self._folder).free) - _SPARE_BYTES:
            fix = "free some, or see `llamad pull --list`"
            raise Invalid(f"it needs {size(needed)} more, and the disk of {self._root} has {size(free)} free", fix)
        self._done = self._total - needed
        for path in due:
            self._complete(path)
            if not _matches(self._part(path), *self._files[path]):
                self._part(path).unlink(missing_ok=True)
                raise Invalid(f"{path} arrived damaged", "try again")
            with self._part(path).open("rb") as file:
                os.fsync(file.fileno())  # after a power cut, no record may vouch for what never reached the disk
        for path in due:  # only now, so that an update never leaves old and new shards together
            self._part(path).replace(self._folder / path)

    def _complete(self, path: str) -> None:
        failures = 0
        while (start := _length(self._part(path))) < self._files[path][0] and failures < _TRIES:
            try:
                self._fetch(path, start)
            except httpx2.TransportError:
                if failures == _TRIES - 1:
                    raise
                time.sleep(failures)
            failures = 0 if _length(self._part(path)) > start else failures + 1

    def _fetch(self, path: str, start: int) -> None:
        part, end = self._part(path), min(start + _RANGE_BYTES, self._files[path][0])
        part.parent.mkdir(parents=True, exist_ok=True)
        url = hf_hub_url(self._wanted.repository, path, revision=self._commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
        ) as reply:
            hf_raise_for_status(reply)
            if reply.status_code != 206:  # the range was ignored, so the file starts over
                self._done -= start
            with part.open("ab" if reply.status_code == 206 else "wb") as file:
                for chunk in reply.iter_bytes():
                    self._done += file.write(chunk)
                    self._progress(self._done, self._total)
                    if file.tell() > self._files[path][0]:  # it would fill the disk
                        return


def _length(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _matches(path: Path, length: int, digest: str) -> bool:
    if not path.exists() or _length(path) != length:
        return False
    with path.open("rb") as file:
        return not digest or hashlib.file_digest(file, "sha256").hexdigest() == digest

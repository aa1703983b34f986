"""A llama-server on disk: its command, and the libraries that come with it."""

import functools
import os
import re
import shutil
from dataclasses import dataclass, field
from typing import NamedTuple

from llamad.problems import Invalid

MAX_LIBRARIES = 500
# Loaded by name at run time from beside a library of the same family, so no header lists them.
_FAMILIES = ("libggml", "libmkl_", "libnvrtc", "libhsa-", "libur_")
# ROCm's kernels, in folders beside its libraries.
_DATA_FOLDERS = ("rocblas", "hipblaslt")
_SYSTEM_FOLDERS = ("/usr/bin", "/usr/lib", "/usr/lib64", "/bin", "/lib", "/lib64")

Stamp = tuple[int, int, int, int]


def stamp_of(status: os.stat_result) -> Stamp:
    """Return a value that changes whenever the file does."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def stamp(path: str) -> Stamp:
    return stamp_of(os.stat(path))


def stamp_if_any(path: str) -> Stamp | None:
    try:
        return stamp(path)
    except OSError:
        return None


def as_recorded(stamp: Stamp | None) -> list[int]:
    """Return the part of a stamp that a launch keeps. The ctime is left out, since a chmod changes nothing loaded."""
    return list(stamp or ())[:3]


def command_words(binary: list[str] | None, search_path: str) -> list[str]:
    """Return the program and its first arguments. A bare name is looked up, and a path stays as written."""
    program, *words = binary or ["llama-server"]
    if not words and (unified := re.fullmatch(r"((?:.*/)?llama) +(serve|server)", program)):
        program, words = unified[1], [unified[2]]
    if "/" not in program:
        found = shutil.which(program, path=search_path) or (not binary and shutil.which("llama", path=search_path))
        if not found:
            fix = 'install llama.cpp, or set binary = "/path/to/llama-server"'
            raise Invalid(f"there is no {program} on the PATH ({search_path[:200]})", fix)
        program = found
    if os.path.basename(program) == "llama" and not words:
        words = ["server"]
    return [program, *words]


class _Elf(NamedTuple):
    needed: list[str]
    folders: list[str]
    interpreter: str | None


@dataclass
class Libraries:
    """The files that a program loads from outside the system's own library path."""

    files: dict[str, str] = field(default_factory=dict)  # path -> the file that asks for it
    # Folders beside the program that the loader would not search, as in a build that was moved.
    unsearched: list[str] = field(default_factory=list)


def find_libraries(program: str, library_path: str) -> Libraries:
    """Find a program's libraries by reading ELF headers, because ldd would run the program's loader as root."""
    found, read_elf = Libraries(), functools.cache(_read_elf)  # most libraries ask for the same few
    home = os.path.dirname(program)
    nearby = [home, *(os.path.join(os.path.dirname(home), name) for name in ("lib", "lib64"))]
    nearby = [folder for folder in nearby if folder not in _SYSTEM_FOLDERS]
    given = [folder for folder in library_path.split(":") if folder.startswith("/")]
    listed: set[tuple[str, str]] = set()
    queue: list[tuple[str, list[str]]] = [(program, [])]

    def add(path: str, asker: str, search: list[str]) -> None:
        if path not in found.files and read_elf(path):
            if len(found.files) >= MAX_LIBRARIES:
                message = f"{program} comes with more libraries than the limit of {MAX_LIBRARIES}"
                raise Invalid(message, "keep each build in a folder of its own")
            found.files[path] = asker
            queue.append((path, search))

    # A wrapper script lists no libraries: take the server that it most likely runs.
    if not read_elf(program):
        add(os.path.join(home, "llama-server"), program, [])
    for path, inherited in queue:
        elf = read_elf(path) or _Elf([], [], None)
        origin = os.path.dirname(path)
        own = [os.path.normpath(re.sub(r"\$ORIGIN|\$\{ORIGIN\}", lambda _: origin, item)) for item in elf.folders]  # noqa: B023
        search = list(dict.fromkeys(folder for folder in [*own, *inherited] if folder.startswith("/")))
        if elf.interpreter and not elf.interpreter.startswith(("/lib", "/usr/")):
            add(elf.interpreter, path, search)
        for name in elf.needed:
            for folder in [*given, *search, *nearby]:
                if read_elf(candidate := os.path.join(folder, name)):
                    if folder not in (*given, *search, *found.unsearched):
                        found.unsearched.append(folder)
                    add(candidate, path, search)
                    break
        family = "libggml" if path == program else next(filter(os.path.basename(path).startswith, _FAMILIES), None)
        if family and origin not in _SYSTEM_FOLDERS and (origin, family) not in listed:
            listed.add((origin, family))
            for name in _listing(origin):
                if name.startswith(family) and ".so" in name:
                    add(os.path.join(origin, name), path, search)
        for name in _DATA_FOLDERS:
            if os.path.basename(path).startswith(f"lib{name}") and os.path.isdir(os.path.join(origin, name)):
                found.files[os.path.join(origin, name)] = path
    return found


def _listing(folder: str) -> list[str]:
    try:
        return _cached_listing(folder, stamp(folder))
    except OSError:
        return []


@functools.lru_cache(maxsize=64)
def _cached_listing(folder: str, _stamp: Stamp) -> list[str]:
    return sorted(name for name in os.listdir(folder) if name.startswith(_FAMILIES))


def _read_elf(path: str) -> _Elf | None:
    try:
        return _cached_elf(path, stamp(path))
    except (OSError, ValueError):
        return None


@functools.lru_cache(maxsize=2048)
def _cached_elf(path: str, _stamp: Stamp) -> _Elf | None:
    from elftools.common.exceptions import ELFError
    from elftools.elf.dynamic import DynamicSegment
    from elftools.elf.elffile import ELFFile
    from elftools.elf.segments import InterpSegment

    if not os.path.isfile(path):
        return None
    needed: list[str] = []
    folders: list[str] = []
    interpreter = None
    try:
        with open(path, "rb") as file:
            for segment in ELFFile(file).iter_segments():
                if isinstance(segment, InterpSegment):
                    interpreter = segment.get_interp_name()
                elif isinstance(segment, DynamicSegment):
                    for tag in map(vars, segment.iter_tags()):
                        needed += [tag["needed"]] if "needed" in tag else []
                        folders += filter(None, (tag.get("runpath") or tag.get("rpath") or "").split(":"))
    except ELFError:
        return None
    return _Elf(needed, folders, interpreter)

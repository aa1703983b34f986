"""Enough of a GGUF header to know that a file is whole, and what shape its model has.

The gguf package builds every token of the vocabulary, which takes seconds.
"""

import math
import os
import re
import struct
import sys
from dataclasses import dataclass
from typing import BinaryIO

from llamad.problems import Invalid

MAX_HEADER_BYTES = 256 << 20
MAX_ITEMS = 4_000_000  # keys, tensors and strings together; a large vocabulary has a million
MAX_ENTRIES = 65_536  # keys or tensors
MAX_LAYERS = 1024
_MAX_NAME = 128  # of a key or a tensor that is kept
_STRING, _ARRAY = 8, 9
_RANK_POOLING = 4
_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
# ggml type -> (weights in a block, bytes in a block)
_BLOCKS = {
    0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34),
    10: (256, 84), 11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210), 15: (256, 292),
    16: (256, 66), 17: (256, 74), 18: (256, 98), 19: (256, 50), 20: (32, 18), 21: (256, 110),
    22: (256, 82), 23: (256, 136), 24: (1, 1), 25: (1, 2), 26: (1, 4), 27: (1, 8), 28: (1, 8),
    29: (256, 56), 30: (1, 2), 34: (256, 54), 35: (256, 66), 39: (32, 17), 40: (64, 36), 41: (128, 18), 42: (64, 18),
    43: (1, 1),
}  # fmt: skip
SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_DOWNLOAD_AGAIN = "download it again, or wait until the copy has finished"


Value = int | str | tuple[int, ...] | None


@dataclass(frozen=True, eq=False)
class Header:
    architecture: str
    kind: str  # a model, a projector or an adapter
    shards: int
    shard_index: int
    draft_type: str  # the spec-type under which it drafts for a larger model
    values: dict[str, Value]  # the architecture's own keys, without its name in front
    vocabulary: int
    tensors: dict[str, int]  # the size of each, in bytes

    @property
    def can_generate(self) -> bool:
        return self.values.get("attention.causal") is not False

    @property
    def purpose(self) -> str | None:
        """Return the option that serves a reranker or an embedder, or None for any other model."""
        pooling = self.values.get("pooling_type")
        if pooling == _RANK_POOLING or not self.tensors.keys().isdisjoint(["cls.weight", "cls.output.weight"]):
            return "reranking"
        return "embeddings" if pooling or not self.can_generate else None


class _Damaged(Exception):
    pass


class _Reader:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
        self._size = size
        self._buffer = b""
        self._start = 0  # the file offset of the buffer
        self._items = self._numbers = 0
        self.position = 0

    def _fill(self, count: int) -> int:
        """Make sure that the buffer holds the next `count` bytes, and return where they start in it."""
        if self.position + count > self._size:
            raise EOFError
        if self.position + count > MAX_HEADER_BYTES:
            raise _Damaged
        if self.position + count > self._start + len(self._buffer):
            self._file.seek(self.position)
            self._start, self._buffer = self.position, self._file.read(max(count, 1 << 20))
            if len(self._buffer) < count:
                raise EOFError
        return self.position - self._start

    def take(self, count: int) -> bytes:
        at = self._fill(count)
        self.position += count
        return self._buffer[at : at + count]

    def number(self, code: str) -> int:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]  # type: ignore[no-any-return]

    def count(self, limit: int) -> int:
        count = self.number("Q")
        self._items += count
        if count > limit or self._items > MAX_ITEMS:
            raise _Damaged
        return count

    def name(self) -> str:
        if (length := self.number("Q")) > 65_535:
            raise _Damaged
        return self.take(length).decode(errors="replace")

    def skip_strings(self, count: int) -> None:
        length_at = struct.Struct("<Q").unpack_from
        while count:
            at = self._fill(8)
            buffer, last = self._buffer, len(self._buffer) - 8
            while count and at <= last:  # the hot loop: once per token
                at += 8 + length_at(buffer, at)[0]
                count -= 1
            self.position = self._start + at

    def value(self, key: str) -> Value:
        """Read one value. A list of strings gives its length.

        Another list is kept only if it is short enough to hold a number for each layer.
        """
        kind = self.number("I")
        if kind in _SCALARS:
            return self.number(_SCALARS[kind])
        if kind == _STRING and key in ("general.architecture", "general.type"):
            return self.name()
        if kind == _STRING:
            self.skip_strings(1)
        elif kind != _ARRAY:
            raise _Damaged
        elif (kind := self.number("I")) == _STRING:
            self.skip_strings(count := self.count(MAX_ITEMS))
            return count
        elif kind in _SCALARS:
            length = self.number("Q")
            size = length * struct.calcsize(f"<{_SCALARS[kind]}")
            if length <= MAX_LAYERS and self._numbers + length <= MAX_ENTRIES:
                self._numbers += length
                return struct.unpack(f"<{length}{_SCALARS[kind]}", self.take(size))
            self.position += size
        else:
            raise _Damaged
        return None


def read_header(path: str) -> Header:
    """Read a GGUF file's header. Raises Invalid if the file is no GGUF or is cut short, and may raise OSError."""
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if not (start := file.read(64)).startswith(b"GGUF"):
            raise _not_gguf(path, start)
        try:
            header, needed = _parse(_Reader(file, size), size)
        except EOFError:
            raise Invalid(f"{path} is cut short: it ends inside its header", _DOWNLOAD_AGAIN) from None
        except _Damaged:
            raise Invalid(f"{path} has a damaged GGUF header", "download it again") from None
    if size < needed:
        raise Invalid(f"{path} is cut short: it has {size:,} of {needed:,} bytes", _DOWNLOAD_AGAIN)
    return header


def _not_gguf(path: str, start: bytes) -> Invalid:
    if not start:
        return Invalid(f"{path} is empty, not a GGUF file", _DOWNLOAD_AGAIN)
    if start.startswith(b"version https://git-lfs"):
        return Invalid(f"{path} is a Git LFS pointer, not a GGUF file", "run `git lfs pull` in its repository")
    if start.lstrip().startswith(b"<"):
        return Invalid(f"{path} is a web page, not a GGUF file", "download the file itself, not its page")
    return Invalid(f"{path} is not a GGUF file", "use a .gguf of the model, or convert it with llama.cpp")


def _parse(reader: _Reader, size: int) -> tuple[Header, int]:
    reader.take(4)
    if not 2 <= reader.number("I") <= 16:
        raise _Damaged
    tensors, keys = reader.count(MAX_ENTRIES), reader.count(MAX_ENTRIES)
    values = {}
    for _ in range(keys):
        key = reader.name()
        value = reader.value(key)
        if len(key) <= _MAX_NAME:
            values[key] = value
    end, sizes, offsets = 0, {}, {}
    for _ in range(tensors):
        name = sys.intern(reader.name()[:_MAX_NAME])  # most models have the same names
        if (dimensions := reader.number("I")) > 4:
            raise _Damaged
        weights = math.prod([reader.number("Q") for _ in range(dimensions)])
        # Of a fork's own type we know only that it takes some room.
        block, block_bytes = _BLOCKS.get(reader.number("I"), (weights or 1, 1))
        sizes[name] = weights // block * block_bytes
        offsets[name] = reader.number("Q")
        end = max(end, offsets[name] + sizes[name])
    alignment, shards, index = (values.get(key, 0) for key in ("general.alignment", "split.count", "split.no"))
    if not (isinstance(alignment, int) and isinstance(shards, int) and isinstance(index, int)):
        raise _Damaged
    padding = -reader.position % (alignment or 32) if tensors else 0
    architecture = str(values.get("general.architecture", ""))
    kind = (
        "a projector"
        if architecture == "clip"
        else "an adapter"
        if values.get("general.type") == "adapter"
        else "a model"
    )
    is_mtp = any(".nextn.eh_proj" in name for name in sizes)
    drafts = f"draft-{architecture if architecture in ('dflash', 'eagle3') else 'mtp' if is_mtp else 'simple'}"
    own = {key.partition(".")[2]: value for key, value in values.items() if key.startswith(f"{architecture}.")}
    tokens = values.get("tokenizer.ggml.tokens") or own.get("vocab_size")
    # A tensor of an unknown type reaches to the next one.
    starts = sorted(offsets.values())
    gaps = {at: then - at for at, then in zip(starts, [*starts[1:], size - reader.position - padding], strict=False)}
    sizes = {name: max(gaps[offsets[name]], 0) if found == 1 else found for name, found in sizes.items()}
    vocabulary = tokens if isinstance(tokens, int) else 0
    header = Header(architecture, kind, max(shards, 1), index, drafts, own, vocabulary, sizes)
    return header, reader.position + padding + end


def other_shards(path: str, header: Header) -> list[str]:
    """Return the paths of a split model's other shards, which llama.cpp finds by name beside the first."""
    if header.shards == 1:
        return []
    match = SHARD.fullmatch(path)
    if not match or int(match[3]) != header.shards:
        fix = f"name the files NAME-00001-of-{header.shards:05}.gguf and so on"
        raise Invalid(f"{path} is one of {header.shards} shards, but is not named like one", fix)
    shards = [f"{match[1]}-{number:05}-of-{match[3]}.gguf" for number in range(1, header.shards + 1)]
    if header.shard_index:
        raise Invalid(f"{path} is not the first shard", f"name the first one: {shards[0]}")
    return shards[1:]

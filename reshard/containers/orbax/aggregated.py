"""The msgpack file in which Orbax 0.4 kept a tree's structure, and any values saved `aggregate`.

Flax writes the same encoding. It is walked here, not decoded by the msgpack library, because that
would load each array and cannot tell where its bytes lie.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from reshard import limits, storage
from reshard.containers.orbax.stored import (
    KIND,
    MAPPING_KEY,
    SEQUENCE_KEY,
    Json,
    TreePath,
    read_all,
)
from reshard.containers.orbax.zarr import parse_dtype
from reshard.containers.parsing import parsing
from reshard.errors import ReshardError
from reshard.model.output import Copy, Part
from reshard.model.tensor import Blob, Chunk, Extent, Tensor, numpy_dtype
from reshard.units import KIB

FILE = "checkpoint"
_PLACEHOLDER = "PLACEHOLDER://"
_STARTS_A_TREE = re.compile(rb"([\x81-\x8f]|\xde..)[\xa0-\xbf\xd9]", re.DOTALL)
_ARRAY_EXTENSIONS = (1, 3)
_IN_PIECES = "__msgpack_chunked_array__"
_WINDOW = 64 * KIB

# By a value's first byte: its kind, and then either its size or the width of the size that follows.
_FIXED = {0xC0: ("nil", 0), 0xC2: ("other", 0), 0xC3: ("other", 0)}
_FIXED |= {0xCA: ("other", 4), 0xCB: ("other", 8)}
_FIXED |= {0xCC + n: ("count", 1 << n) for n in range(4)}
_FIXED |= {0xD0 + n: ("other", 1 << n) for n in range(4)}
_FIXED |= {0xD4 + n: ("extension", 1 << n) for n in range(5)}
_FIXED |= {0x80 + n: ("Dict", n) for n in range(16)} | {0x90 + n: ("List", n) for n in range(16)}
_FIXED |= {0xA0 + n: ("text", n) for n in range(32)} | {0xE0 + n: ("other", 0) for n in range(32)}
_SIZED = {0xDC: ("List", 2), 0xDD: ("List", 4), 0xDE: ("Dict", 2), 0xDF: ("Dict", 4)}
for _first, _kind in ((0xC4, "bytes"), (0xC7, "extension"), (0xD9, "text")):
    _SIZED |= {_first + n: (_kind, 1 << n) for n in range(3)}


@dataclass(frozen=True)
class Value:
    keys: list[Json]
    """Its place in the tree, as `_METADATA` would give it."""
    stored: Extent
    kind: str
    """`array`, `placeholder` for a value that is stored elsewhere, `other`, or an empty type."""
    dtype: str = ""
    shape: tuple[int, ...] = ()
    cells: Extent | None = None

    def tensor(self, key: str) -> Tensor:
        assert self.cells
        chunk = Chunk((0,) * len(self.shape), self.shape, self.cells)
        return Tensor.of(key, self.dtype, numpy_dtype(self.dtype).itemsize, self.shape, [chunk])


@dataclass(frozen=True)
class _Joined(Blob):
    """The pieces of an array of over 1 GiB, read as one. A piece need not end with a row."""

    name: str
    pieces: Sequence[Extent]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        for piece in self.pieces:
            size = min(len(buffer), piece.size - offset)
            if size > 0:
                with storage.store_for(piece.file_name).reader() as reader:
                    reader.read([(piece.file_name, piece.offset + offset, buffer[:size])])
                buffer = buffer[size:]
            offset = max(0, offset - piece.size)


def starts_a_tree(path: str) -> bool:
    info = storage.stat(path)
    return bool(info and _STARTS_A_TREE.match(storage.read_range(path, 0, min(info.size, 4))))


def holds_arrays(path: str) -> bool:
    """Tells whether the file is a whole tree of this encoding, with an array in it."""
    info = storage.stat(path)
    try:
        values = read_tree(path, info.size) if info and starts_a_tree(path) else {}
    except ReshardError:
        return False
    return any(value.kind == "array" for value in values.values())


def read_tree(path: str, size: int) -> dict[TreePath, Value]:
    walker = _Walker(path, size)
    with parsing(path, KIND):
        values = list(walker.values([]))
        if walker.position != size:
            raise ValueError("bytes follow the end of its tree")
    return {tuple(key["key"] for key in value.keys): value for value in values}


def with_placeholders(path: str, size: int, moved: dict[str, Value]) -> list[Part]:
    """Returns the file with placeholders for the `moved` values, which go by array name.

    Orbax would otherwise prefer the old values to the new arrays.
    """
    parts: list[Part] = []
    position = 0
    for name, value in sorted(moved.items(), key=lambda entry: entry[1].stored.offset):
        text = f"{_PLACEHOLDER}{name}".encode()
        parts.append(Copy(Extent(path, position, value.stored.offset - position)))
        parts.append(b"\xdb" + len(text).to_bytes(4, "big") + text)
        position = value.stored.offset + value.stored.size
    return [*parts, Copy(Extent(path, position, size - position))] if position < size else parts


class _Walker:
    def __init__(self, path: str, size: int) -> None:
        self.position = 0
        self._path, self._size = path, size
        self._window, self._window_start = b"", 0
        self._counter = itertools.count()

    def values(self, keys: list[Json]) -> Iterator[Value]:
        limits.require(next(self._counter), limits.DATA_FILES, f"Values in {self._path}")
        start = self.position
        kind, size = self._header()
        if kind in ("Dict", "List") and size:
            yield from self._container(keys, kind, size, start)
        elif kind == "extension":
            yield self._extension(keys, size, start)
        elif kind == "text":
            text = self._read(size).decode()
            marked = text.startswith(_PLACEHOLDER)
            yield Value(keys, self._since(start), "placeholder" if marked else "other")
        else:
            self._skip(size if kind in ("bytes", "other") else 0)
            empty = {"nil": "None", "Dict": "Dict", "List": "List"}
            yield Value(keys, self._since(start), empty.get(kind, "other"))

    def _container(self, keys: list[Json], kind: str, size: int, start: int) -> list[Value]:
        found: list[Value] = []
        for index in range(size):
            if kind == "List":
                key = {"key": str(index), "key_type": SEQUENCE_KEY}
            else:
                key = {"key": self._word(), "key_type": MAPPING_KEY}
            found += self.values([*keys, key])
        if found[0].keys[-1]["key"] != _IN_PIECES or len(found[0].keys) != len(keys) + 1:
            return found
        sizes = read_all([part.stored for part in found if part.keys[-2:-1] == [_key("shape")]])
        shape = tuple(int.from_bytes(count[1:] or count, "big") for count in sizes)
        pieces = [value.cells for value in found if value.cells]
        joined = _Joined(f"{self._path}@{start}", pieces)
        cells = Extent(joined, 0, sum(piece.size for piece in pieces))
        return [self._array(keys, start, found[-1].dtype, shape, cells)]

    def _extension(self, keys: list[Json], size: int, start: int) -> Value:
        if self._read(1)[0] not in _ARRAY_EXTENSIONS:
            self._skip(size)
            return Value(keys, self._since(start), "other")
        end = self.position + size
        self._expect("List")
        shape = tuple(self._expect("count") for _ in range(self._expect("List")))
        dtype, length = parse_dtype(self._word()), self._expect("bytes")
        cells = Extent(self._path, self.position, length)
        self._skip(length)
        if self.position != end:
            raise ValueError(f"the array at byte {start:,} has a wrong length")
        return self._array(keys, start, dtype, shape, cells)

    def _array(
        self, keys: list[Json], start: int, dtype: str, shape: tuple[int, ...], cells: Extent
    ) -> Value:
        if math.prod(shape) * numpy_dtype(dtype).itemsize != cells.size:
            raise ValueError(f"the array at byte {start:,} does not fill its shape {shape}")
        return Value(keys, self._since(start), "array", dtype, shape, cells)

    def _header(self) -> tuple[str, int]:
        """Reads the kind of the next value and its size, which for a count is the count itself."""
        first = self._read(1)[0]
        if first < 0x80:
            return "count", first
        kind, size = _FIXED.get(first) or _SIZED[first]
        follows = first in _SIZED or kind == "count"
        return kind, int.from_bytes(self._read(size), "big") if follows else size

    def _expect(self, wanted: str) -> int:
        kind, size = self._header()
        if kind != wanted:
            raise ValueError(f"byte {self.position:,} is not what an array has there")
        return size

    def _word(self) -> str:
        kind, size = self._header()
        if kind not in ("text", "count"):
            raise ValueError(f"the key before byte {self.position:,} is not text")
        return self._read(size).decode() if kind == "text" else str(size)

    def _read(self, size: int) -> bytes:
        start = self.position
        self._skip(size)
        if self.position > self._window_start + len(self._window):
            ahead = min(max(size, _WINDOW), self._size - start)
            self._window, self._window_start = storage.read_range(self._path, start, ahead), start
        return self._window[start - self._window_start : self.position - self._window_start]

    def _skip(self, size: int) -> None:
        self.position += size
        if self.position > self._size:
            raise ValueError("it ends too early")

    def _since(self, start: int) -> Extent:
        return Extent(self._path, start, self.position - start)


def _key(name: str) -> Json:
    return {"key": name, "key_type": MAPPING_KEY}

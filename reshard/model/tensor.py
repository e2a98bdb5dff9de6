"""Stored tensors: which bytes hold which cells."""

from __future__ import annotations

import bisect
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from reshard.errors import DamagedError
from reshard.storage import store_for

Array = NDArray[Any]
Algorithm = Literal["crc32c", "crc32"]
FLOAT_DTYPES = ("float32", "float16", "bfloat16", "float64")


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)
    return np.dtype(name)


class Blob(ABC):
    """Bytes that are not simply a file. Picklable, and usable from several threads."""

    name: str
    """For messages. No two blobs of a checkpoint have the same."""

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None: ...


class Packed(ABC):
    """Bytes that can only be decoded front to back. A conversion unpacks each just once."""

    name: str

    @abstractmethod
    def blocks(self) -> Iterator[bytes]:
        """The decoded bytes, a few MiB at most at a time. Raises DamagedError on bad input."""


class Memory(Blob):
    """A C-contiguous array, as a place to read from or to write to."""

    def __init__(self, name: str, array: Array) -> None:
        self.name = name
        self.bytes = array.reshape(-1, order="A").view(np.uint8)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        np.frombuffer(buffer, np.uint8)[:] = self.bytes[offset : offset + len(buffer)]

    def write(self, offset: int, data: memoryview) -> None:
        self.bytes[offset : offset + len(data)] = np.frombuffer(data, np.uint8)


@dataclass(frozen=True, slots=True)
class Checksum:
    algorithm: Algorithm
    value: int | None = None
    """None for bytes that this run writes."""
    framed: Callable[[Iterable[memoryview]], int] | None = None
    """Computes the value from all the bytes in order, where it is not simply their CRC."""


@dataclass(frozen=True, slots=True, eq=False)
class Extent:
    """A run of stored bytes: the unit that a checksum covers."""

    file: str | Blob | Packed
    offset: int
    size: int
    checksum: Checksum | None = None
    owner: str = ""
    """The key of its tensor, for messages."""

    @classmethod
    def in_memory(cls, name: str, data: bytes) -> Extent:
        return cls(Memory(name, np.frombuffer(data, np.uint8)), 0, len(data))

    @property
    def file_name(self) -> str:
        return self.file if isinstance(self.file, str) else self.file.name

    @property
    def address(self) -> tuple[str, int]:
        return self.file_name, self.offset


@dataclass(frozen=True, slots=True)
class Chunk:
    """A box of a tensor's cells, little-endian, `skip` bytes into an extent."""

    start: tuple[int, ...]
    shape: tuple[int, ...]
    extent: Extent
    skip: int = 0
    strides: tuple[int, ...] | None = None
    """In bytes. None means C order with no gaps."""


@dataclass(frozen=True, eq=False)
class Tensor:
    key: str
    dtype: str
    """NumPy's name where it has one; any other is only copied and compared."""
    itemsize: int
    """0 where elements differ in size, as strings do."""
    shape: tuple[int, ...]
    chunks: tuple[Chunk, ...]
    """Not empty, and sorted by start."""

    @classmethod
    def of(
        cls, key: str, dtype: str, itemsize: int, shape: Iterable[int], chunks: Iterable[Chunk]
    ) -> Tensor:
        """A tensor from stored chunks, which must cover it exactly once."""
        stored = sorted((c for c in chunks if 0 not in c.shape), key=lambda chunk: chunk.start)
        tensor = cls(key, dtype, itemsize, tuple(shape), tuple(stored))
        if fault := _chunk_fault(tensor) or _cover_fault(tensor):
            where = f" in {stored[0].extent.file_name}" if stored else ""
            raise DamagedError(f"Tensor {key!r}{where} is damaged: {fault}.")
        return tensor

    @classmethod
    def in_memory(cls, key: str, array: Array) -> Tensor:
        """A view of a C-contiguous array."""
        extent = Extent(Memory(key, array), 0, array.nbytes)
        chunk = Chunk((0,) * array.ndim, array.shape, extent)
        return cls.of(key, array.dtype.name, array.itemsize, array.shape, [chunk])

    @property
    def nbytes(self) -> int:
        if self.itemsize:
            return math.prod(self.shape) * self.itemsize
        return sum(chunk.extent.size for chunk in self.chunks)

    @property
    def is_float_matrix(self) -> bool:
        return len(self.shape) == 2 and self.dtype in FLOAT_DTYPES

    @property
    def checksums(self) -> list[Checksum | None]:
        return [chunk.extent.checksum for chunk in self.chunks]

    @cached_property
    def packed(self) -> bool:
        return any(isinstance(chunk.extent.file, Packed) for chunk in self.chunks)

    @cached_property
    def distant(self) -> bool:
        return bool(self.chunks) and store_for(self.chunks[0].extent.file_name).distant

    @cached_property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.itemsize

    @cached_property
    def row_starts(self) -> list[int] | None:
        """The first row of each chunk, if every chunk is a run of whole rows with no gaps."""
        if all(c.strides is None and c.shape[1:] == self.shape[1:] for c in self.chunks):
            return [chunk.start[0] if chunk.start else 0 for chunk in self.chunks]
        return None

    @cached_property
    def _reaches(self) -> list[int]:
        return list(itertools.accumulate((c.start[0] + c.shape[0] for c in self.chunks), max))

    def chunks_in_rows(self, start: int, stop: int) -> list[Chunk]:
        first = bisect.bisect_right(self._reaches, start)
        last = bisect.bisect_left(self.chunks, stop, key=lambda chunk: chunk.start[0])
        return [c for c in self.chunks[first:last] if c.start[0] + c.shape[0] > start]

    def fills_extent(self, chunk: Chunk) -> bool:
        """Whether reading the chunk reads each byte of its extent once."""
        size = math.prod(chunk.shape) * self.itemsize
        return chunk.strides is None and not chunk.skip and size in (0, chunk.extent.size)

    def strides_of(self, chunk: Chunk) -> tuple[int, ...]:
        return chunk.strides or dense_strides(chunk.shape, self.itemsize)

    def span_of(self, chunk: Chunk) -> int:
        """Returns the bytes from the start of a chunk's first cell to the end of its last."""
        if chunk.strides is None:
            return math.prod(chunk.shape) * self.itemsize
        steps = zip(chunk.shape, chunk.strides, strict=True)
        return self.itemsize + sum((size - 1) * stride for size, stride in steps)


def dense_strides(shape: tuple[int, ...], itemsize: int = 1) -> tuple[int, ...]:
    """Returns the strides of an array in C order with no gaps."""
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def shape_around(chunks: Iterable[Chunk]) -> tuple[int, ...]:
    """Returns the least shape that holds the chunks, for a format that stores no whole shape."""
    ends = [map(sum, zip(chunk.start, chunk.shape, strict=True)) for chunk in chunks]
    return tuple(map(max, zip(*ends, strict=True)))


def _chunk_fault(tensor: Tensor) -> str | None:
    rank = len(tensor.shape)
    if rank > 32 or any(not 0 <= size < 1 << 62 for size in tensor.shape):
        return f"its shape {tensor.shape[:32]} is impossible"
    for chunk in tensor.chunks:
        if {len(chunk.start), len(chunk.shape), len(chunk.strides or chunk.shape)} != {rank}:
            return "a shard has another rank"
        for start, size, whole in zip(chunk.start, chunk.shape, tensor.shape, strict=True):
            if not 0 <= start < start + size <= whole:
                return f"the shard at {chunk.start} lies outside its shape {tensor.shape}"
        backwards = min(chunk.skip, chunk.extent.offset, *(chunk.strides or ())) < 0
        if backwards or chunk.skip + tensor.span_of(chunk) > chunk.extent.size:
            return f"the shard at {chunk.start} needs more than its {chunk.extent.size:,} bytes"
    return None


def _cover_fault(tensor: Tensor) -> str | None:
    cells, stored = math.prod(tensor.shape), sum(math.prod(c.shape) for c in tensor.chunks)
    if stored < cells:
        return f"its shards leave a gap: they hold {stored:,} of its {cells:,} cells"
    if stored > cells or _overlap(list(tensor.chunks), 0):
        return "its shards overlap"
    return None


def _overlap(chunks: list[Chunk], axis: int) -> bool:
    """Sweeps along `axis`, and looks along the next one among the chunks that are side by side."""
    if len(chunks) < 2 or axis == len(chunks[0].start):
        return len(chunks) > 1
    active: list[Chunk] = []
    in_order = sorted(chunks, key=lambda chunk: chunk.start[axis])
    for position, entering in itertools.groupby(in_order, lambda chunk: chunk.start[axis]):
        active = [c for c in active if c.start[axis] + c.shape[axis] > position] + list(entering)
        if _overlap(active, axis + 1):
            return True
    return False


def as_matrix(tensor: Tensor, width: int) -> Tensor:
    """Returns a view of the tensor as a matrix. `width` is the product of some last axes."""
    shape = (math.prod(tensor.shape) // max(1, width), width)
    if tensor.shape == shape:
        return tensor
    if not tensor.shape:
        chunks = tuple(Chunk((0, 0), shape, c.extent, c.skip) for c in tensor.chunks)
        return replace(tensor, shape=shape, chunks=chunks)
    boxes = (box for chunk in tensor.chunks for box in _boxes(tensor, chunk, width))
    return replace(tensor, shape=shape, chunks=tuple(sorted(boxes, key=lambda box: box.start)))


def _boxes(tensor: Tensor, chunk: Chunk, width: int) -> Iterator[Chunk]:
    """Cuts a chunk into parts that are rectangles of the matrix."""
    sizes = dense_strides(tensor.shape)
    first_cell = sum(start * size for start, size in zip(chunk.start, sizes, strict=True))
    cells = math.prod(chunk.shape)
    if chunk.strides is None and chunk.shape[1:] == tensor.shape[1:] and not cells % width:
        yield replace(chunk, start=(first_cell // width, 0), shape=(cells // width, width))
        return
    # A box runs down the axis that steps from row to row, and across the last axis.
    down = max(
        (axis for axis, size in enumerate(sizes) if size == width), key=tensor.shape.__getitem__
    )
    across = None if width == 1 else len(sizes) - 1
    strides, counts = tensor.strides_of(chunk), list(chunk.shape)
    shape = (counts[down], 1 if across is None else counts[across])
    steps = (strides[down], tensor.itemsize if across is None else strides[across])
    is_dense = steps == (shape[1] * tensor.itemsize, tensor.itemsize)
    ranges = [range(1 if axis in (down, across) else size) for axis, size in enumerate(counts)]
    for index in itertools.product(*ranges):
        cell = first_cell + sum(i * size for i, size in zip(index, sizes, strict=True))
        skip = chunk.skip + sum(i * stride for i, stride in zip(index, strides, strict=True))
        yield Chunk(divmod(cell, width), shape, chunk.extent, skip, None if is_dense else steps)

"""Reads bytes, rows and scattered rows of stored tensors."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from reshard import storage
from reshard.engine.checksums import Tally
from reshard.engine.packed import Cursor
from reshard.model.tensor import Array, Blob, Chunk, Extent, Packed, Tensor, numpy_dtype
from reshard.storage.base import Handles, RangeReader, Store
from reshard.units import KIB, MIB

_LOCAL_GAP_BYTES = 16 * KIB
_REMOTE_GAP_BYTES = MIB
_MOST_CURSORS = 4
_MOST_RANGES = 4096

Piece = tuple[Extent, int, memoryview]
"""An extent, an offset into it, and the bytes there."""


def flat(array: Array) -> memoryview:
    """The bytes of a C-contiguous array, not copied."""
    return array.reshape(-1).view(np.uint8).data


def pieces(tensor: Tensor, row: int, data: memoryview) -> list[Piece]:
    """Where whole rows lie in a tensor that is cut by rows alone."""
    starts, row_bytes = tensor.row_starts, tensor.row_bytes
    assert starts is not None
    index = bisect.bisect_right(starts, row) - 1
    skip = (row - starts[index]) * row_bytes
    found = []
    while data:
        chunk = tensor.chunks[index]
        room = chunk.shape[0] * row_bytes - skip
        if len(data) <= room:
            found.append((chunk.extent, chunk.skip + skip, data))
            break
        found.append((chunk.extent, chunk.skip + skip, data[:room]))
        data, index, skip = data[room:], index + 1, 0
    return found


class Reader(Handles):
    """For one thread. What is read with `checks` is added to `tally`."""

    def __init__(
        self, scratch_bytes: int = 4 * MIB, readers: Mapping[Store, RangeReader] | None = None
    ) -> None:
        self.tally = Tally()
        self._scratch_bytes = scratch_bytes
        self._readers = dict(readers or {})
        self._reader_of: dict[str, RangeReader] = {}
        self._cursors: dict[str, Cursor] = {}

    def close(self, failed: bool = False) -> None:
        self._cursors.clear()
        for reader in self._readers.values():
            reader.close(failed)

    def read(self, wanted: Sequence[Piece], checks: bool = False) -> None:
        batches: dict[RangeReader, list[tuple[str, int, memoryview]]] = {}
        for extent, offset, buffer in wanted:
            file = extent.file
            if isinstance(file, str):
                reader = self._reader_of.get(file) or self._open(file)
                batches.setdefault(reader, []).append((file, extent.offset + offset, buffer))
            elif isinstance(file, Blob):
                file.read_into(extent.offset + offset, buffer)
            else:
                self._cursor(file).read_into(extent, offset, buffer)
        for reader, ranges in batches.items():
            reader.read(ranges)
        for extent, offset, buffer in wanted if checks else ():
            if extent.checksum:
                self.tally.add(extent, offset, buffer)

    def _open(self, path: str) -> RangeReader:
        store = storage.store_for(path)
        if store not in self._readers:
            self._readers[store] = store.reader()
        self._reader_of[path] = self._readers[store]
        return self._readers[store]

    def _cursor(self, packed: Packed) -> Cursor:
        cursor = self._cursors.pop(packed.name, None) or Cursor(packed)
        if len(self._cursors) >= _MOST_CURSORS:
            del self._cursors[next(iter(self._cursors))]
        self._cursors[packed.name] = cursor
        return cursor

    def read_runs(
        self, tensor: Tensor, runs: Iterable[tuple[int, memoryview]], checks: bool = False
    ) -> None:
        """Fills each buffer with whole rows, from its row on."""
        if tensor.row_starts is not None:
            self.read([p for row, buffer in runs for p in pieces(tensor, row, buffer)], checks)
            return
        for row, buffer in runs:
            cells = np.frombuffer(buffer, f"V{tensor.itemsize}").reshape(-1, *tensor.shape[1:])
            for chunk in tensor.chunks_in_rows(row, row + len(cells)):
                self._read_overlap(tensor, chunk, row, cells, checks)

    def _read_overlap(
        self, tensor: Tensor, chunk: Chunk, row: int, cells: Array, checks: bool
    ) -> None:
        top = max(row, chunk.start[0])
        bottom = min(row + len(cells), chunk.start[0] + chunk.shape[0])
        box = [slice(a, a + size) for a, size in zip(chunk.start, chunk.shape, strict=True)]
        box[0] = slice(top - row, bottom - row)
        strides = tensor.strides_of(chunk)
        offset = chunk.skip + (top - chunk.start[0]) * strides[0]
        self._read_strided(chunk.extent, offset, strides, cells[tuple(box)], checks)

    def _read_strided(
        self, extent: Extent, offset: int, strides: tuple[int, ...], cells: Array, checks: bool
    ) -> None:
        reaches = [(size - 1) * stride for size, stride in zip(cells.shape, strides, strict=True)]
        span = sum(reaches) + cells.itemsize
        if cells.size == 1 or span <= min(self._scratch_bytes, 4 * cells.nbytes + 64 * KIB):
            stored = np.empty(span, np.uint8)
            self.read([(extent, offset, stored.data)], checks)
            cells[...] = np.ndarray(cells.shape, cells.dtype, stored, strides=strides)
            return
        axis = reaches.index(max(reaches))
        half = cells.shape[axis] // 2
        first, second = np.split(cells, [half], axis)
        self._read_strided(extent, offset, strides, first, checks)
        self._read_strided(extent, offset + half * strides[axis], strides, second, checks)

    def rows(self, tensor: Tensor, start: int, stop: int) -> NDArray[np.uint8]:
        """The bytes of rows [start, stop)."""
        block = np.empty((stop - start, tensor.row_bytes), np.uint8)
        if block.size:
            self.read_runs(tensor, [(start, flat(block))])
        return block

    def take(self, tensor: Tensor, positions: NDArray[np.int64]) -> Array:
        """The rows at these positions, read in stored order and in as few ranges as pays."""
        row_bytes = tensor.row_bytes
        taken = np.empty((len(positions), row_bytes), np.uint8)
        if taken.size:
            order = np.argsort(positions, kind="stable")
            self._take_sorted(tensor, positions[order], order, taken)
        return taken.view(numpy_dtype(tensor.dtype)).reshape(len(positions), *tensor.shape[1:])

    def _take_sorted(self, tensor: Tensor, rows: Array, places: Array, taken: Array) -> None:
        row_bytes = tensor.row_bytes
        gap = (_REMOTE_GAP_BYTES if tensor.distant else _LOCAL_GAP_BYTES) // row_bytes + 1
        room = max(1, self._scratch_bytes // row_bytes)
        opens = np.ones(len(rows), bool)
        opens[1:] = (np.diff(rows) > gap) | (np.diff(rows // room) > 0)
        bounds = np.append(np.flatnonzero(opens), len(rows))
        firsts = rows[bounds[:-1]]
        ends = np.cumsum(rows[bounds[1:] - 1] + 1 - firsts)
        scratch = np.empty((min(room, ends[-1]), row_bytes), np.uint8)
        buffer, window, done = flat(scratch), 0, 0
        while window < len(firsts):
            stop = min(int(np.searchsorted(ends, done + room, "right")), window + _MOST_RANGES)
            edges = np.append(0, ends[window:stop] - done)
            cuts = (edges * row_bytes).tolist()
            runs = zip(firsts[window:stop].tolist(), cuts, cuts[1:], strict=False)
            self.read_runs(tensor, [(row, buffer[a:b]) for row, a, b in runs])
            served = slice(bounds[window], bounds[stop])
            shifts = np.repeat(edges[:-1] - firsts[window:stop], np.diff(bounds[window : stop + 1]))
            taken[places[served]] = scratch.take(rows[served] + shifts, axis=0)
            window, done = stop, int(ends[stop - 1])

    def blocks(
        self, extent: Extent, start: int, stop: int, block_bytes: int, checks: bool = False
    ) -> Iterator[memoryview]:
        """Bytes [start, stop) of an extent. Each block is overwritten by the next."""
        buffer = np.empty(min(block_bytes, stop - start), np.uint8).data
        for offset in range(start, stop, block_bytes):
            block = buffer[: min(block_bytes, stop - offset)]
            self.read([(extent, offset, block)], checks)
            yield block

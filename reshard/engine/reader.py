"""Reads bytes, rows and scattered rows of stored tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from reshard import storage
from reshard.engine.checksums import Tally
from reshard.engine.decoders import Decoders
from reshard.model.tensor import Array, Blob, Chunk, Extent, Tensor, numpy_dtype
from reshard.plan.steps import ExtentSpan, gap_rows, row_spans
from reshard.storage.base import Handles, RangeReader, Store
from reshard.units import KIB, MIB

_LEAST_DECODERS = 4
_MOST_RANGES = 4096


def flat(array: Array) -> memoryview:
    """Returns the bytes of a C-contiguous array, without copying them."""
    return array.reshape(-1).view(np.uint8).data


class Reader(Handles):
    """Reads for one thread, and adds to `tally` whatever it reads with `checks`.

    `buffer_bytes` is its own memory, for scattered and strided rows. A distant store fetches the
    `foreseen` reads early, a window at a time.
    """

    def __init__(
        self,
        buffer_bytes: int = 4 * MIB,
        foreseen: Callable[[], Iterable[ExtentSpan]] = tuple,
        window_bytes: int = 0,
        decoders: int = 0,
    ) -> None:
        self.tally = Tally()
        self._buffer_bytes = buffer_bytes
        self._foreseen, self._window_bytes = foreseen, window_bytes
        self._readers: dict[Store, RangeReader] = {}
        self._reader_of: dict[str, RangeReader] = {}
        self._decoders = Decoders(max(decoders, _LEAST_DECODERS))

    def close(self, failed: bool = False) -> None:
        self._decoders.close()
        for reader in self._readers.values():
            reader.close(failed)

    def read(self, wanted: Sequence[tuple[Extent, int, memoryview]], checks: bool = False) -> None:
        """Fills each buffer from its offset into its extent."""
        batches: dict[RangeReader, list[tuple[str, int, memoryview]]] = {}
        for extent, offset, buffer in wanted:
            file = extent.file
            if isinstance(file, str):
                reader = self._reader_of.get(file) or self._open(file)
                batches.setdefault(reader, []).append((file, extent.offset + offset, buffer))
            elif isinstance(file, Blob):
                file.read_into(extent.offset + offset, buffer)
            else:
                self._decoders.read_into(file, extent, offset, buffer)
        for reader, ranges in batches.items():
            reader.read(ranges)
        for extent, offset, buffer in wanted if checks else ():
            if extent.checksum:
                self.tally.add(extent, offset, buffer)

    def _open(self, path: str) -> RangeReader:
        store = storage.store_for(path)
        if store not in self._readers:
            ranges = (
                (extent.file, extent.offset + offset, size)
                for extent, offset, size in (self._foreseen() if self._window_bytes else ())
                if isinstance(extent.file, str) and storage.store_for(extent.file) is store
            )
            self._readers[store] = store.reader(ranges, self._window_bytes)
        self._reader_of[path] = self._readers[store]
        return self._readers[store]

    def read_runs(
        self, tensor: Tensor, runs: Iterable[tuple[int, memoryview]], checks: bool = False
    ) -> None:
        """Fills each buffer with whole rows, from its row on."""
        if not tensor.row_bytes:
            return
        if tensor.row_starts is not None:
            wanted = []
            for row, buffer in runs:
                for extent, offset, size in row_spans(tensor, row, len(buffer) // tensor.row_bytes):
                    wanted.append((extent, offset, buffer[:size]))
                    buffer = buffer[size:]
            self.read(wanted, checks)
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
        if cells.size == 1 or span <= min(self._buffer_bytes, 4 * cells.nbytes + 64 * KIB):
            stored = np.empty(span, np.uint8)
            self.read([(extent, offset, stored.data)], checks)
            cells[...] = np.ndarray(cells.shape, cells.dtype, stored, strides=strides)
            return
        axis = reaches.index(max(reaches))
        half = cells.shape[axis] // 2
        first, second = np.split(cells, [half], axis)
        self._read_strided(extent, offset, strides, first, checks)
        self._read_strided(extent, offset + half * strides[axis], strides, second, checks)

    def rows(
        self, tensor: Tensor, start: int, stop: int, checks: bool = False
    ) -> NDArray[np.uint8]:
        """Returns the bytes of rows [start, stop)."""
        block = np.empty((stop - start, tensor.row_bytes), np.uint8)
        if block.size:
            self.read_runs(tensor, [(start, flat(block))], checks)
        return block

    def take(self, tensor: Tensor, positions: NDArray[np.int64]) -> Array:
        """Returns the rows at these positions."""
        taken = np.empty((len(positions), tensor.row_bytes), np.uint8)
        self.take_into(tensor, positions, taken, np.arange(len(positions)))
        return taken.view(numpy_dtype(tensor.dtype)).reshape(len(positions), *tensor.shape[1:])

    def take_into(self, tensor: Tensor, positions: Array, into: Array, places: Array) -> None:
        """Copies the bytes of the rows at `positions` to `places` in `into`.

        The rows are read in stored order. Those that lie close together are read as one range,
        and as many ranges as fit in the buffer are read at once.
        """
        row_bytes = tensor.row_bytes
        if not len(positions) or not row_bytes:
            return
        order = np.argsort(positions)
        rows, places = positions[order], places[order]
        gap = gap_rows(tensor)
        room = max(1, self._buffer_bytes // row_bytes)
        # Range i serves rows[bounds[i] : bounds[i + 1]]. Laid end to end, the ranges have `edges`.
        breaks = np.flatnonzero((np.diff(rows) > gap) | (np.diff(rows // room) > 0)) + 1
        bounds = np.concatenate([[0], breaks, [len(rows)]])
        firsts = rows[bounds[:-1]]
        edges = np.append(0, np.cumsum(rows[bounds[1:] - 1] + 1 - firsts))
        scratch = np.empty((min(room, edges[-1]), row_bytes), np.uint8)
        buffer, start = flat(scratch), 0
        # NumPy copies an item faster than a row of bytes.
        items, into = (array.view(f"V{row_bytes}")[:, 0] for array in (scratch, into))
        while start < len(firsts):
            fitting = int(np.searchsorted(edges, edges[start] + room, "right")) - 1
            stop = min(fitting, start + _MOST_RANGES)
            tops = edges[start : stop + 1] - edges[start]
            cuts = (tops * row_bytes).tolist()
            runs = zip(firsts[start:stop].tolist(), cuts, cuts[1:], strict=False)
            self.read_runs(tensor, [(row, buffer[a:b]) for row, a, b in runs])
            served = slice(bounds[start], bounds[stop])
            shifts = np.repeat(tops[:-1] - firsts[start:stop], np.diff(bounds[start : stop + 1]))
            into[places[served]] = items.take(rows[served] + shifts)
            start = stop

    def blocks(self, spans: Iterable[ExtentSpan], checks: bool = False) -> Iterator[memoryview]:
        """Yields the bytes of each span. Each block overwrites the last."""
        buffer = memoryview(b"")
        for extent, offset, size in spans:
            if len(buffer) < size:
                buffer = np.empty(size, np.uint8).data
            self.read([(extent, offset, buffer[:size])], checks)
            yield buffer[:size]

"""Writes a table in the order of a host's `idx_map`, which ColossalAI's cached embeddings have."""

from __future__ import annotations

import functools
import threading
from dataclasses import replace

import numpy as np

from reshard import storage
from reshard.errors import DamagedError, RefusedError
from reshard.model.target import EditedTable
from reshard.model.tensor import Array, Blob, Chunk, Extent, Tensor

_SCAN_IDS = 1 << 18
_WINDOW_ROWS = 1 << 20
_MOST_WINDOWS = 64
_WINDOW_LOCK = threading.Lock()


def in_stored_order(table: EditedTable, idx_map: Tensor) -> EditedTable:
    """Returns the table with id i at row `idx_map[i]`."""
    rows = table.shape[0]
    if table.row_map or table.kept_rows < rows:
        raise RefusedError(
            f"Table {table.name!r} cannot get new or remapped rows and the order of "
            f"{idx_map.key!r} in one run. Convert with the edits first, and then with --into."
        )
    if idx_map.row_starts is None:
        raise RefusedError(f"{idx_map.key!r} is a strided view. Save it with .contiguous().")
    extent = Extent(_Inverse(idx_map), 0, rows * 8)
    inverse = Tensor.of(idx_map.key, "int64", 8, (rows,), [Chunk((0,), (rows,), extent)])
    return replace(table, row_map=inverse)


class _Inverse(Blob):
    """The id of each stored row. Found a window at a time, since the map may outgrow memory."""

    def __init__(self, idx_map: Tensor) -> None:
        self.name, self._idx_map = f"the inverse of {idx_map.key}", idx_map

    def read_into(self, offset: int, buffer: memoryview) -> None:
        wanted, row = np.frombuffer(buffer, "<i8"), offset // 8
        rows = self._idx_map.shape[0]
        size = max(_WINDOW_ROWS, rows // _MOST_WINDOWS)
        while len(wanted):
            start = row - row % size
            with _WINDOW_LOCK:
                ids = _ids_of_rows(self._idx_map, start, min(start + size, rows))
            taken = ids[row - start :][: len(wanted)]
            wanted[: len(taken)] = taken
            wanted, row = wanted[len(taken) :], row + len(taken)


@functools.lru_cache(maxsize=2)
def _ids_of_rows(idx_map: Tensor, start: int, stop: int) -> Array:
    ids = np.full(stop - start, -1, np.int64)
    for chunk in idx_map.chunks:
        for first in range(0, chunk.shape[0], _SCAN_IDS):
            offset = chunk.extent.offset + chunk.skip + first * idx_map.itemsize
            size = min(_SCAN_IDS, chunk.shape[0] - first) * idx_map.itemsize
            data = storage.read_range(chunk.extent.file_name, offset, size)
            rows = np.frombuffer(data, idx_map.dtype)
            here = np.flatnonzero((rows >= start) & (rows < stop))
            ids[rows[here] - start] = chunk.start[0] + first + here
    if ids.min() < 0:
        raise DamagedError(
            f"{idx_map.key!r} in {idx_map.chunks[0].extent.file_name} gives no id to row "
            f"{start + int(ids.argmin()):,}, so it is not an order of the rows. Save it again."
        )
    return ids

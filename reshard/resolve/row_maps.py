"""Loads `--row-map` files by range, so that a map may be larger than memory too."""

from __future__ import annotations

import os
from collections.abc import Iterator

import numpy as np

from reshard import storage
from reshard.containers.npy import read_header
from reshard.engine.reader import Reader
from reshard.errors import DamagedError, RefusedError
from reshard.model.checkpoint import Table
from reshard.model.target import EditedTable, RowCounts
from reshard.model.tensor import Array, Chunk, Extent, Tensor
from reshard.storage.base import truncated
from reshard.units import ceil_div

_SCAN_ROWS = 1 << 15
# The map is read once for each window of old rows, which takes a bit for each.
_WINDOW_ROWS = 1 << 28


def open_row_map(table: str, rows: object) -> Tensor:
    """Returns the map as a tensor. `rows` is a path or an array."""
    if isinstance(rows, str | os.PathLike):
        return _open_npy(storage.normalize(rows))
    array = np.asarray(rows)
    _require_ids(array.shape, array.dtype.newbyteorder("<"), f"The row map of {table!r}")
    little_endian = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    return Tensor.in_memory(f"the row map of {table!r}", little_endian)


def count_rows(table: EditedTable, old: Table, row_map: Tensor) -> RowCounts:
    """Counts the kept, new and dropped rows. Refuses a map that names rows the old table lacks."""
    kept = distinct = 0
    for first in range(0, old.shape[0] or 1, _WINDOW_ROWS):
        rows = min(_WINDOW_ROWS, old.shape[0] - first)
        used = np.zeros(ceil_div(rows, 32), np.uint32)
        for ids in _scan(row_map, table.kept_rows, old):
            inside = ids[(ids >= first) & (ids < first + rows)]
            _set_bits(used, (inside - first).astype(np.uint32))
            kept += len(inside)
        for start in range(0, len(used), _SCAN_ROWS):
            distinct += int.from_bytes(used[start : start + _SCAN_ROWS].data, "big").bit_count()
    return RowCounts(old.name, kept, table.shape[0] - kept, old.shape[0] - distinct)


def _set_bits(words: Array, bits: Array) -> None:
    # Sorting brings the bits of one word together. It is several times as fast as `ufunc.at`.
    bits.sort()
    places = bits >> 5
    firsts = np.flatnonzero(np.append(len(bits) > 0, places[1:] != places[:-1]))
    words[places[firsts]] |= np.bitwise_or.reduceat(np.uint32(1) << (bits & 31), firsts)


def _scan(row_map: Tensor, rows: int, old: Table) -> Iterator[Array]:
    with Reader() as reader:
        for start in range(0, rows, _SCAN_ROWS):
            ids = reader.rows(row_map, start, min(start + _SCAN_ROWS, rows)).view(row_map.dtype)
            if ids.min() < -1:
                raise RefusedError(
                    f"--row-map: {row_map.key} holds {ids.min()}. A row is an old row's id, or -1 "
                    "for a new one."
                )
            if ids.max() >= old.shape[0]:
                raise RefusedError(
                    f"--row-map: {row_map.key} names row {ids.max():,}, "
                    f"but table {old.name!r} has {old.shape[0]:,} rows."
                )
            yield ids.astype(np.int64, copy=False)


def _open_npy(path: str) -> Tensor:
    info = storage.stat(path)
    if info is None:
        raise RefusedError(f"--row-map: there is no file at {path}.")
    try:
        shape, _, dtype, start = read_header(path, info.size)
    except DamagedError as error:
        raise RefusedError(f"--row-map: {path} is not an array saved by numpy.save.") from error
    _require_ids(shape, dtype, f"--row-map: {path}")
    extent = Extent(path, start, shape[0] * dtype.itemsize)
    if extent.offset + extent.size > info.size:
        raise truncated(path, extent.offset + extent.size)
    return Tensor.of(path, dtype.name, dtype.itemsize, shape, [Chunk((0,), shape, extent)])


def _require_ids(shape: tuple[int, ...], dtype: np.dtype[np.generic], subject: str) -> None:
    if len(shape) != 1 or shape[0] < 1 or dtype.kind not in "iu" or dtype.byteorder == ">":
        raise RefusedError(
            f"{subject} must be a 1-D array of little-endian integers, not empty, but it is "
            f"{dtype} of shape {shape}."
        )

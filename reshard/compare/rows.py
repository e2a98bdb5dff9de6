"""Logical rows by id, straight from the definition of a layout."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from reshard.engine.initializers import fresh_rows
from reshard.engine.reader import Reader
from reshard.errors import DamagedError
from reshard.model.checkpoint import Table
from reshard.model.target import EditedTable
from reshard.model.tensor import Array, numpy_dtype

Ids = NDArray[np.int64]


def stored_rows(reader: Reader, table: Table, slot: str, ids: Ids) -> Array:
    layout = table.layout
    if table.row_index:
        ids = reader.take(table.row_index, ids).astype(np.int64)
        if len(ids) and not 0 <= ids.min() <= ids.max() < layout.shape[0]:
            raise DamagedError(f"{table.row_index.key} names rows that {table.name!r} lacks.")
    # Written out here, and not taken from the layout, on purpose.
    cores = layout.topology.devices * layout.topology.cores_per_device if layout.topology else 1
    core = (ids + layout.rotation) % cores
    positions = core * layout.stack_rows_per_core + layout.offset + ids // cores
    return reader.take(table.tensors[slot], positions)[:, : layout.shape[1]]


def edited_rows(reader: Reader, table: EditedTable, slot: str, ids: Ids) -> Array:
    """What the edits call for."""
    contents, dtype = table.contents[slot], numpy_dtype(table.contents[slot].dtype)
    origins = np.where(ids < (table.kept_rows if contents.source else 0), ids, -1)
    if table.row_map:
        origins[origins >= 0] = reader.take(table.row_map, origins[origins >= 0])
    old = origins >= 0
    with np.errstate(all="ignore"):
        kept = np.empty((0, table.shape[1]), dtype)
        if table.source and contents.source:
            kept = stored_rows(reader, table.source, slot, origins[old]).astype(dtype, copy=False)
        if contents.floor:
            kept[kept == 0] = contents.floor
        if old.all():
            return kept
        rows = np.empty((len(ids), table.shape[1]), dtype)
        rows[old] = kept
        rows[~old] = fresh_rows(contents.new_rows, ids[~old], table.shape[1])
    return rows


def mean_row(reader: Reader, table: Table, slot: str) -> tuple[float, ...]:
    """Summed in stored order, for compressed sources, and in blocks that no flag changes."""
    (rows, width), cores = table.shape, table.layout.cores
    total, step = np.zeros(width), max(1, (1 << 17) // max(1, width)) * cores
    for core in range(cores):
        for start in range((core - table.layout.rotation) % cores, rows, step):
            ids = np.arange(start, min(start + step, rows), cores)
            total += stored_rows(reader, table, slot, ids).sum(axis=0, dtype=np.float64)
    return tuple((total / max(1, rows)).tolist())

"""Logical rows by id, straight from the definition of a layout."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from reshard.engine.initializers import new_cells
from reshard.engine.reader import Reader, flat
from reshard.errors import DamagedError
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Table
from reshard.model.target import EditedTable
from reshard.model.tensor import Array, Tensor, numpy_dtype
from reshard.plan.steps import Span, row_spans
from reshard.units import ceil_div

Ids = NDArray[np.int64]
Id = TypeVar("Id", int, Ids)


def _position(layout: TableLayout, ids: Id) -> Id:
    # This is written out here, and not taken from the layout, so as not to share its mistakes.
    cores = layout.topology.devices * layout.topology.cores_per_device if layout.topology else 1
    core = (ids + layout.rotation) % cores
    return core * layout.stack_rows_per_core + layout.offset + ids // cores


def below(ids: range, limit: int) -> range:
    return range(ids.start, min(ids.stop, limit), ids.step)


def as_array(ids: range) -> Ids:
    return np.arange(ids.start, ids.stop, ids.step)


@dataclass(frozen=True)
class StoredRows:
    """A stored table, or one slot of it."""

    table: Table
    tensor: Tensor
    mapped: bool = False
    """Whether a row map picks the rows, with `take`."""
    checks: bool = False
    """Whether `read` also reads the padding among its ids, and checksums all that it reads."""

    @property
    def cores(self) -> int:
        return self.table.layout.cores

    @property
    def scattered(self) -> bool:
        return self.mapped or bool(self.table.row_index)

    def take(self, reader: Reader, ids: Ids) -> Array:
        table, layout = self.table, self.table.layout
        if table.row_index:
            ids = reader.take(table.row_index, ids).astype(np.int64)
            if len(ids) and not 0 <= ids.min() <= ids.max() < layout.shape[0]:
                raise DamagedError(f"{table.row_index.key} names rows that {table.name!r} lacks.")
        return reader.take(self.tensor, _position(layout, ids))[:, : layout.shape[1]]

    def read(self, reader: Reader, ids: range) -> Array:
        """The rows that the table has among `ids`, whose step must divide its number of cores."""
        real = below(ids, self.table.shape[0])
        if self.table.row_index:
            return self.take(reader, as_array(real))
        runs, row_bytes = self._runs(ids), self.tensor.row_bytes
        depth = len(runs[0]) if runs else 0
        by_core = np.empty((len(runs), depth, row_bytes), np.uint8)
        wanted = [(run.start, flat(by_core[lane, : len(run)])) for lane, run in enumerate(runs)]
        reader.read_runs(self.tensor, wanted, self.checks)
        by_id = by_core.swapaxes(0, 1).reshape(len(runs) * depth, row_bytes)[: len(real)]
        return by_id.view(numpy_dtype(self.tensor.dtype))[:, : self.table.shape[1]]

    def spans(self, ids: range) -> Iterator[Span]:
        """The bytes that `read` reads, unless the table has a row index or cut columns."""
        for run in self._runs(ids):
            yield from row_spans(self.tensor, run.start, len(run))

    @property
    def row_count(self) -> int:
        """How many ids `read` has anything to do for."""
        return self.table.layout.padded_shape[0] if self.checks else self.table.shape[0]

    def _runs(self, ids: range) -> list[range]:
        """Ids that differ by the number of cores lie next to each other, on one core."""
        ids, lanes = below(ids, self.row_count), self.cores // ids.step
        firsts = [_position(self.table.layout, first) for first in ids[:lanes]]
        return [range(at, at + ceil_div(len(ids) - i, lanes)) for i, at in enumerate(firsts)]


def stored_rows(reader: Reader, table: Table, slot: str, ids: Ids) -> Array:
    return StoredRows(table, table.tensors[slot]).take(reader, ids)


def edited_rows(
    reader: Reader, table: EditedTable, slot: str, source: StoredRows | None, ids: range
) -> Array:
    """What the edits call for in those of `ids` that the table has."""
    contents, width = table.contents[slot], table.shape[1]
    dtype, real = numpy_dtype(contents.dtype), below(ids, table.shape[0])
    old = np.zeros(len(real), bool)
    kept = np.empty((0, width), dtype)
    if source and table.row_map:
        origins = reader.take(table.row_map, as_array(below(real, table.kept_rows)))
        old[: len(origins)] = origins >= 0
        kept = source.take(reader, origins[origins >= 0].astype(np.int64))
    elif source:
        kept = source.read(reader, ids)[: len(below(real, table.kept_rows))]
        old[: len(kept)] = True
    with np.errstate(all="ignore"):
        kept = kept.astype(dtype, copy=False)
        if contents.floor:
            kept[kept == 0] = contents.floor
        if contents.repeats_column:
            kept = np.repeat(kept[:, :1], width, axis=1)
        if kept.shape == (len(real), width):
            return kept
        rows, numbers, kept_width = (
            np.empty((len(real), width), dtype),
            as_array(real),
            kept.shape[1],
        )
        rows[old, :kept_width] = kept
        rows[old, kept_width:] = new_cells(contents.new_rows, numbers[old], width, kept_width)
        rows[~old] = new_cells(contents.new_rows, numbers[~old], width)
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

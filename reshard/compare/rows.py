"""Reads logical rows by id, straight from the definition of a layout."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from reshard.engine.initializers import new_cells
from reshard.engine.reader import Reader, flat
from reshard.engine.shuffler import pick
from reshard.errors import DamagedError
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Table
from reshard.model.target import EditedTable
from reshard.model.tensor import Array, Tensor, numpy_dtype
from reshard.plan.shuffle_steps import Reply
from reshard.plan.steps import ExtentSpan, Ids, Picks, row_spans
from reshard.units import ceil_div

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
class _LookedUp(Picks):
    """The stored rows that a row map, a row index or both give for consecutive ids."""

    row_map: Tensor | None
    row_index: Tensor | None
    ids: range

    @property
    def count(self) -> int:
        return len(self.ids)

    def positions(self, reader: Reader) -> Ids:
        ids = as_array(self.ids)
        if self.row_map:
            stored = reader.rows(self.row_map, self.ids.start, self.ids.stop)
            ids = stored.view(self.row_map.dtype).reshape(-1).astype(np.int64)
        old = ids >= 0
        positions = np.full(len(ids), -1)
        positions[old] = _stored_positions(reader, self.layout, self.row_index, ids[old])
        return positions


def _stored_positions(reader: Reader, layout: TableLayout, index: Tensor | None, ids: Ids) -> Ids:
    if index:
        ids = reader.take(index, ids).astype(np.int64)
        if len(ids) and not 0 <= ids.min() <= ids.max() < layout.shape[0]:
            raise DamagedError(f"{index.key} names rows that {layout.name!r} lacks.")
    return _position(layout, ids)


@dataclass(frozen=True)
class StoredRows:
    """A stored table, or one slot of it."""

    table: Table
    tensor: Tensor
    edit: EditedTable | None = None
    """The edited table, if it has a row map. Then `look_up` takes the ids of that table."""
    checks: bool = False
    """Whether `read` also reads the padding among its ids, and checksums all that it reads."""
    replies: dict[range, Reply | None] = field(default_factory=dict)
    """Where a shuffle leaves the rows for each range of ids."""

    @property
    def cores(self) -> int:
        return self.table.layout.cores

    @property
    def row_bytes(self) -> int:
        """The size of a row that `read` returns, at most."""
        decoded = 4 * self.table.shape[1] if self.table.quantizer else 0
        return max(self.tensor.row_bytes, decoded)

    @property
    def scattered(self) -> bool:
        return bool(self.edit or self.table.row_index)

    def take(self, reader: Reader, ids: Ids) -> Array:
        layout = self.table.layout
        positions = _stored_positions(reader, layout, self.table.row_index, ids)
        return self._values(reader, reader.take(self.tensor, positions), positions)

    def _values(self, reader: Reader, stored: Array, ids: Ids | range) -> Array:
        """Returns the values of these stored rows, with no padding and no longer quantized."""
        table = self.table
        if not table.quantizer:
            return stored[:, : table.shape[1]]
        rows = as_array(ids) if isinstance(ids, range) else ids
        scales = [reader.take(tensor, rows).reshape(-1, 1) for tensor in table.scales]
        return table.quantizer.decode([stored, *scales], table.shape[1])

    def picks(self, ids: range) -> Picks | None:
        """Returns what `look_up` will take for these consecutive ids, if anything."""
        real = below(ids, self.edit.kept_rows if self.edit else self.table.shape[0])
        if not (self.scattered and real):
            return None
        row_map = self.edit.row_map if self.edit else None
        return _LookedUp(self.tensor, self.table.layout, row_map, self.table.row_index, real)

    def look_up(self, reader: Reader, ids: range) -> tuple[Array, NDArray[np.bool_]]:
        """Returns the rows of a scattered table, and which of the first ids have one."""
        rows, found = np.empty((0, self.tensor.row_bytes), np.uint8), np.empty(0, bool)
        if picks := self.picks(ids):
            picked = pick(reader, picks, self.replies.get(ids), None)
            rows, found = picked.take(slice(None)), ~picked.missing
            rows = rows if found.all() else rows[found]
        return rows.view(numpy_dtype(self.tensor.dtype))[:, : self.table.shape[1]], found

    def read(self, reader: Reader, ids: range) -> Array:
        """Returns the rows that the table has among `ids`, whose step must divide its cores."""
        if self.scattered:
            return self.look_up(reader, ids)[0]
        real = below(ids, self.table.shape[0])
        runs, row_bytes = self.runs(ids), self.tensor.row_bytes
        depth = len(runs[0]) if runs else 0
        by_core = np.empty((len(runs), depth, row_bytes), np.uint8)
        wanted = [(run.start, flat(by_core[lane, : len(run)])) for lane, run in enumerate(runs)]
        reader.read_runs(self.tensor, wanted, self.checks)
        by_id = by_core.swapaxes(0, 1).reshape(len(runs) * depth, row_bytes)[: len(real)]
        return self._values(reader, by_id.view(numpy_dtype(self.tensor.dtype)), real)

    def spans(self, ids: range) -> Iterator[ExtentSpan]:
        """Yields the bytes that `read` reads, unless the table has a row index or cut columns."""
        for run in self.runs(ids):
            yield from row_spans(self.tensor, run.start, len(run))

    @property
    def row_count(self) -> int:
        """How many ids `read` has anything to do for."""
        return self.table.layout.padded_shape[0] if self.checks else self.table.shape[0]

    def runs(self, ids: range) -> list[range]:
        """Returns the stack rows that `read` reads, as one run for each core."""
        ids, lanes = below(ids, self.row_count), self.cores // ids.step
        firsts = [_position(self.table.layout, first) for first in ids[:lanes]]
        return [range(at, at + ceil_div(len(ids) - i, lanes)) for i, at in enumerate(firsts)]


def stored_rows(reader: Reader, table: Table, slot: str, ids: Ids) -> Array:
    return StoredRows(table, table.tensors[slot]).take(reader, ids)


def edited_rows(
    reader: Reader, table: EditedTable, slot: str, source: StoredRows | None, ids: range
) -> Array:
    """Returns the rows that the edits call for, for those of `ids` that the table has."""
    contents, width = table.contents[slot], table.shape[1]
    dtype, real = numpy_dtype(contents.dtype), below(ids, table.shape[0])
    old = np.zeros(len(real), bool)
    kept = np.empty((0, width), dtype)
    if source and table.row_map:
        kept, found = source.look_up(reader, ids)
        old[: len(found)] = found
    elif source:
        kept = source.read(reader, ids)[: len(below(real, table.kept_rows))]
        old[: len(kept)] = True
    with np.errstate(all="ignore"):
        kept = kept.astype(dtype, copy=False)
        if contents.scale != 1:
            kept = kept * dtype.type(contents.scale)
        if contents.floor:
            kept[kept == 0] = contents.floor
        if contents.repeats_column:
            kept = np.repeat(kept[:, :1], width, axis=1)
        if kept.shape == (len(real), width):
            return kept
        rows = np.empty((len(real), width), dtype)
        numbers, kept_width = as_array(real), kept.shape[1]
        rows[old, :kept_width] = kept
        rows[old, kept_width:] = new_cells(contents.new_rows, numbers[old], width, kept_width)
        rows[~old] = new_cells(contents.new_rows, numbers[~old], width)
    return rows


def mean_row(reader: Reader, table: Table, slot: str) -> tuple[float, ...]:
    """Returns the mean of a table's rows.

    It sums in stored order, for compressed sources, and in blocks that no flag changes.
    """
    (rows, width), cores = table.shape, table.layout.cores
    total, step = np.zeros(width), max(1, (1 << 17) // max(1, width)) * cores
    for core in range(cores):
        for start in range((core - table.layout.rotation) % cores, rows, step):
            ids = np.arange(start, min(start + step, rows), cores)
            total += stored_rows(reader, table, slot, ids).sum(axis=0, dtype=np.float64)
    return tuple((total / max(1, rows)).tolist())

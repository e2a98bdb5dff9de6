"""`--changed-since`: picks the rows that differ from those of an earlier checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from reshard.compare.keys import keys_of, only_rows, rows_of
from reshard.compare.rows import StoredRows, as_array
from reshard.compare.scans import RowScan, run_scans
from reshard.engine.executors import default_workers
from reshard.engine.reader import Reader
from reshard.engine.run import Resources
from reshard.errors import RefusedError
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.history import History
from reshard.model.keys import KeyList
from reshard.model.names import pair_up
from reshard.model.target import EditedTable
from reshard.model.tensor import Array, numpy_dtype
from reshard.remarks import Remarks
from reshard.remarks import keys as kinds
from reshard.resolve.request import Edits, GivenLayouts, Request
from reshard.resolve.sources import read_counterpart


def read_earlier(request: Request, source: Checkpoint) -> Checkpoint | None:
    """Reads the checkpoint of `--changed-since`. `--layouts` describes it, or the source's do."""
    if request.edits.changed_since is None:
        return None
    reading = request.reading
    as_source = GivenLayouts(source.path, reading.layouts, reading.topology, reading.optimizers)
    unedited = replace(request, edits=Edits(), layouts=request.layouts or as_source)
    return read_counterpart(request.edits.changed_since, source, unedited)


def changed_keys(
    table: EditedTable,
    keys: KeyList,
    order: object,
    earlier: Checkpoint,
    request: Request,
    remarks: Remarks,
) -> KeyList:
    """Returns those of the table's keys that `earlier` lacks, or has with other values.

    `order` is the `noted_order` of a table whose rows `--tokens` names, and otherwise None.
    """
    old = table.source
    assert old
    pairs = pair_up([old], earlier.tables) or pair_up([table], earlier.tables)
    if not pairs:
        raise RefusedError(
            f"--changed-since: {earlier.path} has no table {old.name!r}. Leave that out with "
            "--drop or --only, and export it whole.",
            code="tables-differ",
        )
    theirs = earlier.tables[pairs[0]]
    if theirs.keys or old.keys:
        their_rows = rows_of(keys, keys_of(theirs))
        gone = len(keys_of(theirs)) - int(np.count_nonzero(their_rows >= 0))
    elif table.row_map or (order and order != noted_order(earlier, theirs)):
        raise RefusedError(
            f"--changed-since: {earlier.path} has no ids, so after --row-map or --vocab nothing "
            f"says which of its rows of table {old.name!r} to compare. Give its export instead."
        )
    else:
        their_rows = np.where(keys.rows < theirs.shape[0], keys.rows, -1)
        gone = theirs.shape[0] - table.kept_rows
    differs, shared = np.ones(len(keys), bool), (keys.rows >= 0) & (their_rows >= 0)
    if shared.any() and table.shape[1] == old.shape[1] == theirs.shape[1]:
        sides = (old, keys.rows[shared]), (theirs, their_rows[shared])
        differs[shared] = _differing_rows(sides, request)
    facts = {"table": old.name, "path": earlier.path}
    remarks.add(kinds.ONLY_CHANGED(changed=int(differs.sum()), rows=len(keys), **facts))
    if gone > 0:
        remarks.add(kinds.IDS_GONE(count=gone, **facts))
    return keys.where(differs)


def noted_order(checkpoint: Checkpoint, table: Table) -> object:
    """Returns what our note says of the order of a table's rows, or None if it says nothing."""
    noted = History.of(checkpoint).of_table(table)
    return noted and (noted.vocabulary, noted.row_maps)


def _differing_rows(sides: Sequence[tuple[Table, Array]], request: Request) -> Array:
    """Returns whether each pair of rows differs. A side is a table and its row of each pair."""
    views, positions = [table for table, _ in sides], sides[0][1]
    # Tables in the same order are read from front to back, which needs no shuffle.
    if not np.array_equal(positions, sides[1][1]):
        views, positions = [only_rows(*side) for side in sides], np.arange(len(positions))
    ours, theirs = (StoredRows(view, view.tensors[PARAMETERS]) for view in views)
    # An earlier export that was cast is held to what this one would write.
    is_exact = theirs.tensor.dtype in (ours.tensor.dtype, request.edits.dtype)
    dtype = theirs.tensor.dtype if is_exact else "float64"
    scan = _Changes(label=views[0].name, sides=(ours, theirs), dtype=dtype)
    resources = Resources(request.running.memory, request.running.workers or default_workers(False))
    differs = np.zeros(views[0].shape[0], bool)
    for rows in run_scans([scan], [ours.tensor, theirs.tensor], resources)[scan]:
        differs[rows] = True
    return differs[positions]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Changes(RowScan):
    """Finds the rows in which two tables differ, bit for bit, once both are cast to `dtype`."""

    dtype: str

    def visit(self, reader: Reader, ids: range) -> list[Array]:
        dtype = numpy_dtype(self.dtype)
        with np.errstate(all="ignore"):
            ours, theirs = (side.read(reader, ids).astype(dtype, copy=False) for side in self.sides)
        rows, bits = min(len(ours), len(theirs)), f"u{dtype.itemsize}"
        differs = (ours[:rows].view(bits) != theirs[:rows].view(bits)).any(axis=1)
        return [as_array(ids[:rows])[differs]]

    def merge(self, first: list[Array], second: list[Array]) -> list[Array]:
        first += second
        return first

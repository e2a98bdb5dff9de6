"""One pass over the logical rows of tables, cut up and run just as `verify`'s comparisons are."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from reshard.compare.rows import StoredRows
from reshard.compare.scans import RowScan, run_scans
from reshard.engine.run import Resources
from reshard.layout.optimizers import ACCUMULATORS, PARAMETERS
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.followers import Role
from reshard.model.tensor import FLOAT_DTYPES, Array, Tensor
from reshard.plan.steps import Scan

ROWWISE = f"rowwise_{ACCUMULATORS}"
"""What reports call the state of row-wise Adagrad, which they list among the slots."""

_PIECE_CELLS = 1 << 17
_SUMMED_IN_FLOAT32 = 2048
_WIDEST_ROW = 1 << 16


def stored_parts(table: Table) -> dict[str, StoredRows]:
    """Returns the table itself, each of its slots, and any row-wise Adagrad state."""
    parts = {slot: StoredRows(table, table.tensors[slot]) for slot in (PARAMETERS, *table.slots)}
    if state := _rowwise_state(table):
        view = replace(as_rows(state).table, row_index=table.row_index)
        parts[ROWWISE] = StoredRows(view, view.tensors[PARAMETERS])
    return parts


def _rowwise_state(table: Table) -> Tensor | None:
    """Returns the state if it has one value for each row, as it has unless sharded by columns."""
    states = (follower.tensor for follower in table.followers if follower.role is Role.ROWWISE)
    rows = table.layout.shape[0]
    return next((state for state in states if state.shape in ((rows,), (rows, 1))), None)


def dense_tensors(checkpoint: Checkpoint, only: Iterable[Table] | None) -> dict[str, Tensor]:
    """Returns the floating-point tensors that are no table's part. `only` keeps just followers."""
    found = dict(checkpoint.others) if only is None else {}
    for table in checkpoint.tables if only is None else only:
        followers = (each.tensor for each in table.followers if each.role is not Role.SCALES)
        found |= {each.key: each for each in followers if each is not _rowwise_state(table)}
    return {key: each for key, each in found.items() if each.dtype in FLOAT_DTYPES and each.nbytes}


def as_rows(tensor: Tensor) -> StoredRows:
    """Returns a tensor of any rank as the rows of a matrix, which are cut up if very wide."""
    width = tensor.shape[-1] if len(tensor.shape) > 1 else 1
    view = Table.viewing(tensor.key, tensor, width if width <= _WIDEST_ROW else 1)
    return StoredRows(view, view.tensors[PARAMETERS])


def describe_part(label: str, slot: str) -> str:
    """Returns the subject for a sentence about a table or one of its slots."""
    return f"Table {label!r}" if slot == PARAMETERS else f"Slot {slot!r} of table {label!r}"


def run_surveys(surveys: Sequence[RowScan], resources: Resources) -> dict[Scan, Any]:
    """Runs those with any cells, and checks the checksums of the tensors that they read whole."""
    surveys = [each for each in surveys if all(math.prod(s.table.shape) for s in each.sides)]
    rows: Counter[Tensor] = Counter()
    for side in (side for survey in surveys for side in survey.sides if not side.scattered):
        rows[side.tensor] += side.table.layout.padded_shape[0]
    whole = [tensor for tensor, count in rows.items() if count == tensor.shape[0]]
    return run_scans(surveys, whole, resources)


def pieces(ids: range, *sides: Array) -> Iterator[tuple[range, list[Array]]]:
    """Yields the rows and columns that all sides have, a few at a time and in at least float32."""
    rows, width = (min(side.shape[axis] for side in sides) for axis in (0, 1))
    dtype = np.float64 if any(side.itemsize > 4 for side in sides) else np.float32
    step = max(1, _PIECE_CELLS // max(1, width))
    for start in range(0, rows, step):
        stop = min(rows, start + step)
        yield ids[start:stop], [np.ascontiguousarray(s[start:stop, :width], dtype) for s in sides]


def squares_safely(largest: float) -> bool:
    """Whether float32 can square values up to this size, and lose nothing that matters."""
    return largest == 0 or 1e-12 < largest < 1e15


def norm(cells: Array, largest: float) -> float:
    """Returns the root of the sum of the squares of finite cells, given the largest magnitude."""
    flat = cells.reshape(-1)
    if not squares_safely(largest):
        return largest * norm(flat.astype(np.float64) / largest, 1)
    # Short sums in float32 are quick and all but exact. They are added up in float64.
    whole = len(flat) - len(flat) % _SUMMED_IN_FLOAT32
    groups, rest = flat[:whole].reshape(-1, _SUMMED_IN_FLOAT32), flat[whole:]
    sums = np.matmul(groups[:, None, :], groups[:, :, None]).sum(dtype=np.float64)
    return math.sqrt(sums + float(rest @ rest))

"""One pass over the logical rows of tables, cut up and run just as `verify`'s comparisons are."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from reshard.compare.rows import StoredRows
from reshard.compare.scans import RowScan, run_scans
from reshard.engine.run import Resources
from reshard.layout.optimizers import ACCUMULATORS, PARAMETERS, ROWWISE_ADAGRAD
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Table
from reshard.model.tensor import FLOAT_DTYPES, Array, Tensor
from reshard.plan.steps import Scan
from reshard.resolve.contents import as_column

ROWWISE = f"rowwise_{ACCUMULATORS}"
"""What reports call the state of row-wise Adagrad, which no slot can hold."""

_PIECE_CELLS = 1 << 17
_SUMMED_IN_FLOAT32 = 2048


def stored_parts(table: Table) -> dict[str, StoredRows]:
    """The table itself, each of its slots, and any row-wise Adagrad state."""
    parts = {slot: StoredRows(table, table.tensors[slot]) for slot in (PARAMETERS, *table.slots)}
    rows = table.layout.shape[0]
    for kind, state in table.foreign_state.items():
        fits = state.shape in ((rows,), (rows, 1)) and state.dtype in FLOAT_DTYPES
        if fits and kind.startswith(ROWWISE_ADAGRAD):
            column, layout = as_column(state), TableLayout.unsharded(table.name, (rows, 1))
            holder = replace(table, layout=layout, tensors={PARAMETERS: column}, foreign_state={})
            parts[ROWWISE] = StoredRows(holder, column)
    return parts


def run_surveys(surveys: Sequence[RowScan], resources: Resources) -> dict[Scan, Any]:
    """Checks the checksums of the stacks that are read whole, so no row is read only for that."""
    rows: Counter[Tensor] = Counter()
    for side in (side for survey in surveys for side in survey.sides if not side.scattered):
        rows[side.tensor] += side.table.layout.padded_shape[0]
    whole = [tensor for tensor, count in rows.items() if count == tensor.shape[0]]
    return run_scans(surveys, whole, resources)


def pieces(ids: range, *sides: Array) -> Iterator[tuple[range, list[Array]]]:
    """The rows and columns that all sides have, a few at a time and in at least float32."""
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
    """The root of the sum of the squares of finite cells, given the largest magnitude."""
    flat = cells.reshape(-1)
    if not squares_safely(largest):
        return largest * norm(flat.astype(np.float64) / largest, 1)
    # Short sums in float32 are quick and all but exact. They are added up in float64.
    whole = len(flat) - len(flat) % _SUMMED_IN_FLOAT32
    groups, rest = flat[:whole].reshape(-1, _SUMMED_IN_FLOAT32), flat[whole:]
    sums = np.matmul(groups[:, None, :], groups[:, :, None]).sum(dtype=np.float64)
    return math.sqrt(sums + float(rest @ rest))

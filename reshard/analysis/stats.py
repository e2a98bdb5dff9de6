"""The health of tables and dense tensors: NaNs, the size of their values, untrained rows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from reshard.analysis.surveys import (
    ROWWISE,
    as_rows,
    describe_part,
    norm,
    pieces,
    run_surveys,
    stored_parts,
)
from reshard.compare.scans import RowScan
from reshard.engine.reader import Reader
from reshard.engine.run import Resources
from reshard.layout import optimizers
from reshard.layout.optimizers import ACCUMULATOR_FLOOR, ACCUMULATORS, PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.tensor import Array, Tensor
from reshard.remarks import Remark
from reshard.remarks.analysis import NOT_FINITE, NOT_FINITE_TENSOR
from reshard.units import count

_FIRST_ROWS = 5
# These slots sum squared gradients, so a row that has left its first value was trained.
_FIRST_VALUES = {
    ACCUMULATORS: (0.0, ACCUMULATOR_FLOOR, 0.1),
    ROWWISE: (0.0,),
    "velocities": (0.0,),
}


@dataclass(frozen=True)
class TensorStats:
    nan: int
    inf: int
    """Both count cells."""
    rms: float | None
    min: float | None
    max: float | None
    """These three are of the finite cells, and None if there are none."""


@dataclass(frozen=True)
class SlotStats(TensorStats):
    nan_rows: list[int]
    inf_rows: list[int]
    """The first few ids that have such cells."""


@dataclass(frozen=True)
class TableStats(SlotStats):
    """Those of the table's own values, and of each slot."""

    untouched_rows: int | None
    """At most this many rows were never trained. None if no slot shows that."""
    slots: dict[str, SlotStats]


@dataclass
class _Sums:
    """What some rows of one slot add up to."""

    finite: int = 0
    norm: float = 0.0
    least: float = math.inf
    most: float = -math.inf
    nan: int = 0
    inf: int = 0
    nan_rows: list[int] = field(default_factory=list)
    inf_rows: list[int] = field(default_factory=list)
    at_first_value: int = 0
    """The rows whose cells all hold a usual first value."""
    least_even_row: float = math.inf
    """The value of a row whose cells all hold the least value that was near it."""

    def add(self, other: _Sums) -> None:
        self.finite += other.finite
        self.norm = math.hypot(self.norm, other.norm)
        self.least, self.most = min(self.least, other.least), max(self.most, other.most)
        self.nan, self.inf = self.nan + other.nan, self.inf + other.inf
        self.nan_rows = sorted(self.nan_rows + other.nan_rows)[:_FIRST_ROWS]
        self.inf_rows = sorted(self.inf_rows + other.inf_rows)[:_FIRST_ROWS]
        self.at_first_value += other.at_first_value
        self.least_even_row = min(self.least_even_row, other.least_even_row)

    def of_cells(self) -> TensorStats:
        if not self.finite:
            return TensorStats(self.nan, self.inf, None, None, None)
        rms = self.norm / math.sqrt(self.finite)
        return TensorStats(self.nan, self.inf, rms, self.least, self.most)

    def of_rows(self) -> SlotStats:
        return SlotStats(**vars(self.of_cells()), nan_rows=self.nan_rows, inf_rows=self.inf_rows)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Survey(RowScan):
    slot: str

    def visit(self, reader: Reader, ids: range) -> _Sums:
        stored, total = self.sides[0].read(reader, ids), _Sums()
        first_values = {*map(float, np.array(_FIRST_VALUES.get(self.slot, ()), stored.dtype))}
        for some_ids, (cells,) in pieces(ids, stored):
            total.add(_sum_up(some_ids, cells, first_values))
        return total

    def merge(self, first: _Sums, second: _Sums) -> _Sums:
        first.add(second)
        return first


def _sum_up(ids: range, cells: Array, first_values: set[float]) -> _Sums:
    with np.errstate(all="ignore"):
        sums, finite = _Sums(least=float(cells.min()), most=float(cells.max())), cells
    if not (math.isfinite(sums.least) and math.isfinite(sums.most)):
        sums.nan, sums.nan_rows = _count_and_first_rows(ids, np.isnan(cells))
        sums.inf, sums.inf_rows = _count_and_first_rows(ids, np.isinf(cells))
        finite = cells[np.isfinite(cells)]
        sums.least = float(finite.min(initial=math.inf))
        sums.most = float(finite.max(initial=-math.inf))
    if sums.least == sums.most and finite is cells and sums.least in first_values:
        sums.finite, sums.at_first_value = cells.size, len(cells)
        sums.norm = sums.least * math.sqrt(cells.size)
    elif finite.size:
        sums.finite, sums.norm = finite.size, norm(finite, max(-sums.least, sums.most))
        possible = [value for value in first_values if sums.least <= value <= sums.most]
        sums.at_first_value = sum(_rows_filled_with(value, cells) for value in possible)
        if first_values and sums.least not in first_values and _rows_filled_with(sums.least, cells):
            sums.least_even_row = sums.least
    return sums


def _count_and_first_rows(ids: range, marked: Array) -> tuple[int, list[int]]:
    rows = np.flatnonzero(marked.any(axis=1))[:_FIRST_ROWS]
    return int(np.count_nonzero(marked)), [ids[row] for row in rows]


def _rows_filled_with(value: float, cells: Array) -> int:
    if not (candidates := cells[:, 0] == value).any():
        return 0
    equal = (cells == value).compress(candidates, axis=0)
    return len(equal) if equal.all() else int(np.count_nonzero(equal.all(axis=1)))


def measure(
    tables: Mapping[str, Table], tensors: Mapping[str, Tensor], resources: Resources
) -> tuple[dict[str, TableStats], dict[str, TensorStats]]:
    """Returns the statistics of the tables by label, and those of the tensors by key."""
    of_tables = {
        label: [
            _Survey(label=label, slot=slot, sides=(rows,))
            for slot, rows in stored_parts(table).items()
        ]
        for label, table in tables.items()
    }
    of_tensors = [
        _Survey(label=key, slot=PARAMETERS, sides=(as_rows(tensor),))
        for key, tensor in tensors.items()
    ]
    results = run_surveys([*itertools.chain(*of_tables.values()), *of_tensors], resources)
    found = {}
    for label, surveys in of_tables.items():
        sums = {survey.slot: results.get(survey, _Sums()) for survey in surveys}
        found[label] = TableStats(
            **vars(sums[PARAMETERS].of_rows()),
            untouched_rows=_untouched_rows(sums, tables[label].slots),
            slots={slot: part.of_rows() for slot, part in sums.items() if slot != PARAMETERS},
        )
    return found, {survey.label: results[survey].of_cells() for survey in of_tensors}


def _untouched_rows(sums: Mapping[str, _Sums], slots: Sequence[str]) -> int | None:
    telling = next((slot for slot in _FIRST_VALUES if slot in sums), None)
    if telling is None or not optimizers.identify(slots):
        return None
    found = sums[telling]
    # A row that is filled with the least value suggests that the job starts its slot there.
    if telling == ACCUMULATORS and found.least_even_row == found.least:
        return None
    return found.at_first_value


def not_finite_warnings(
    tables: Mapping[str, TableStats], tensors: Mapping[str, TensorStats]
) -> Iterator[Remark]:
    for label, table in tables.items():
        for slot, part in {PARAMETERS: table, **table.slots}.items():
            kinds = ("NaN", part.nan, part.nan_rows), ("infinite", part.inf, part.inf_rows)
            for kind, cells, rows in kinds:
                if cells:
                    yield NOT_FINITE(
                        table=label,
                        subject=describe_part(label, slot),
                        cells=count(cells, f"{kind} cell"),
                        rows=f"{'rows' if rows[1:] else 'row'} {', '.join(map(str, rows))}",
                    )
    for key, stats in tensors.items():
        for kind, cells in ("NaN", stats.nan), ("infinite", stats.inf):
            if cells:
                yield NOT_FINITE_TENSOR(tensor=key, cells=count(cells, f"{kind} cell"))

"""The health of each table and slot: cells that are not finite, their size, untrained rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from reshard.analysis.surveys import ROWWISE, norm, pieces, run_surveys, stored_parts
from reshard.compare.scans import RowScan
from reshard.engine.reader import Reader
from reshard.engine.run import Resources
from reshard.layout import optimizers
from reshard.layout.optimizers import ACCUMULATOR_FLOOR, ACCUMULATORS, PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.tensor import Array
from reshard.remarks import Remark
from reshard.remarks.analysis import NOT_FINITE

_FIRST_ROWS = 5
# These slots sum squared gradients, so a row that was trained has left its first value for good.
_FIRST_VALUES = {
    ACCUMULATORS: (0.0, ACCUMULATOR_FLOOR, 0.1),
    ROWWISE: (0.0,),
    "velocities": (0.0,),
}


@dataclass(frozen=True)
class SlotStats:
    nan: int
    inf: int
    """Both count cells."""
    nan_rows: list[int]
    inf_rows: list[int]
    """The first few ids that have such cells."""
    rms: float | None
    min: float | None
    max: float | None
    """These three are of the finite cells, and None if there are none."""


@dataclass(frozen=True)
class TableStats(SlotStats):
    """Those of the table's own values, and of each slot."""

    untouched_rows: int | None
    """The rows that were never trained. None if no slot shows that."""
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

    def stats(self) -> SlotStats:
        rms = self.norm / math.sqrt(self.finite or 1)
        sizes = (rms, self.least, self.most) if self.finite else (None, None, None)
        return SlotStats(self.nan, self.inf, self.nan_rows, self.inf_rows, *sizes)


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


def table_stats(tables: Mapping[str, Table], resources: Resources) -> dict[str, TableStats]:
    """Both go by the tables' labels."""
    sums = {label: {slot: _Sums() for slot in stored_parts(t)} for label, t in tables.items()}
    surveys = [
        _Survey(label=label, slot=slot, sides=(rows,))
        for label, table in tables.items()
        if math.prod(table.shape)
        for slot, rows in stored_parts(table).items()
    ]
    results = run_surveys(surveys, resources)
    for survey in surveys:
        sums[survey.label][survey.slot] = results[survey]
    return {
        label: TableStats(
            **vars(slots[PARAMETERS].stats()),
            untouched_rows=_untouched_rows(slots, tables[label].slots),
            slots={slot: part.stats() for slot, part in slots.items() if slot != PARAMETERS},
        )
        for label, slots in sums.items()
    }


def _untouched_rows(sums: Mapping[str, _Sums], slots: Sequence[str]) -> int | None:
    telling = next((slot for slot in _FIRST_VALUES if slot in sums), None)
    if telling is None or not optimizers.identify(slots):
        return None
    found = sums[telling]
    # Rows that are filled with the least value were trained alike, or else the job starts there.
    if telling == ACCUMULATORS and not found.at_first_value and found.least_even_row == found.least:
        return None
    return found.at_first_value


def health_warnings(stats: Mapping[str, TableStats]) -> Iterator[Remark]:
    for label, table in stats.items():
        parts = {f"Slot {slot!r} of table {label!r}": part for slot, part in table.slots.items()}
        for subject, part in {f"Table {label!r}": table, **parts}.items():
            kinds = ("NaN", part.nan, part.nan_rows), ("infinite", part.inf, part.inf_rows)
            for kind, cells, rows in kinds:
                if cells:
                    yield NOT_FINITE(
                        table=label,
                        subject=subject,
                        cells=f"{cells:,} {kind} cell{'s' * (cells > 1)}",
                        rows=f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows))}",
                    )

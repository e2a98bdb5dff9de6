"""How far the values of tables have moved between two checkpoints, in any layouts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from reshard.analysis.surveys import norm, pieces, run_surveys, squares_safely, stored_parts
from reshard.compare.scans import RowScan
from reshard.engine.reader import Reader
from reshard.engine.run import Resources
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import Shape
from reshard.model.checkpoint import Table
from reshard.model.tensor import Array

_MOVED_MOST = 5


@dataclass(frozen=True)
class MovedRow:
    row: int
    distance: float
    """Euclidean."""


@dataclass(frozen=True)
class SlotChange:
    """Of the rows and columns that both sides have. The sizes are of the cells finite in both."""

    rows_changed: int
    max_abs_change: float
    relative_change: float | None
    """The norm of the change over that of the first side. None if only the latter is zero."""
    not_finite_changes: int
    """The cells that changed to or from NaN or infinity."""
    moved_most: list[MovedRow]


@dataclass(frozen=True)
class TableChange(SlotChange):
    """That of the table's own values, and of each slot that both sides have."""

    name: str
    shapes: tuple[Shape, Shape]
    slots: dict[str, SlotChange]

    @property
    def is_equal(self) -> bool:
        changed = any(part.rows_changed for part in (self, *self.slots.values()))
        return not changed and self.shapes[0] == self.shapes[1]


@dataclass
class _Sums:
    """What some rows of one slot add up to."""

    rows: int = 0
    largest: float = 0.0
    norm_before: float = 0.0
    norm_of_change: float = 0.0
    not_finite: int = 0
    moved: list[MovedRow] = field(default_factory=list)

    def add(self, other: _Sums) -> None:
        self.rows, self.not_finite = self.rows + other.rows, self.not_finite + other.not_finite
        self.largest = max(self.largest, other.largest)
        self.norm_before = math.hypot(self.norm_before, other.norm_before)
        self.norm_of_change = math.hypot(self.norm_of_change, other.norm_of_change)
        moved = sorted(self.moved + other.moved, key=lambda row: (-row.distance, row.row))
        self.moved = moved[:_MOVED_MOST]

    def change(self) -> SlotChange:
        relative = None if self.norm_of_change else 0.0
        if self.norm_before:
            relative = self.norm_of_change / self.norm_before
        return SlotChange(self.rows, self.largest, relative, self.not_finite, self.moved)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Survey(RowScan):
    slot: str

    def visit(self, reader: Reader, ids: range) -> _Sums:
        sides, total = [side.read(reader, ids) for side in self.sides], _Sums()
        with np.errstate(all="ignore"):
            for some_ids, (before, after) in pieces(ids, *sides):
                total.add(_sum_up(some_ids, before, after))
        return total

    def merge(self, first: _Sums, second: _Sums) -> _Sums:
        first.add(second)
        return first


def _peak(cells: Array) -> float:
    """NaN if any cell is."""
    return float(np.maximum(cells.max(), -cells.min()))


def _sum_up(ids: range, before: Array, after: Array) -> _Sums:
    change = after - before
    sums, lost = _Sums(largest=_peak(change)), None
    if not squares_safely(sums.largest):
        finite = np.isfinite(before) & np.isfinite(after)
        lost = ~finite & (before != after) & ~(np.isnan(before) & np.isnan(after))
        change = np.subtract(after, before, dtype=np.float64)
        change[~finite] = 0
        before = np.where(finite, before, 0)
        sums.largest, sums.not_finite = _peak(change), int(np.count_nonzero(lost))
    sums.norm_before = norm(before, _peak(before))
    if not (sums.largest or sums.not_finite):
        return sums
    squares = np.einsum("ij,ij->i", change, change)
    changed = squares > 0
    # The square of a tiny change is zero.
    if not changed.all() and (change != 0).compress(~changed, axis=0).any():
        changed = change.any(axis=1)
    sums.rows = int(np.count_nonzero(changed if lost is None else changed | lost.any(axis=1)))
    sums.norm_of_change = math.sqrt(squares.sum(dtype=np.float64))
    for _ in range(_MOVED_MOST):
        if squares[at := int(squares.argmax())] > 0:
            sums.moved.append(MovedRow(ids[at], math.sqrt(squares[at])))
            squares[at] = 0
    return sums


def table_changes(
    pairs: Mapping[str, tuple[Table, Table]], resources: Resources
) -> list[TableChange]:
    """`pairs` go by the label that the report is to use."""
    sums: dict[str, dict[str, _Sums]] = {}
    surveys = []
    for label, (first, second) in pairs.items():
        before, after = stored_parts(first), stored_parts(second)
        sums[label] = {slot: _Sums() for slot in before if slot in after}
        if math.prod(first.shape) and math.prod(second.shape):
            surveys += [
                _Survey(label=label, slot=slot, sides=(before[slot], after[slot]))
                for slot in sums[label]
            ]
    results = run_surveys(surveys, resources)
    for survey in surveys:
        sums[survey.label][survey.slot] = results[survey]
    return [
        TableChange(
            **vars(slots[PARAMETERS].change()),
            name=label,
            shapes=(pairs[label][0].shape, pairs[label][1].shape),
            slots={slot: part.change() for slot, part in slots.items() if slot != PARAMETERS},
        )
        for label, slots in sums.items()
    ]

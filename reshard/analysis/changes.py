"""How far tables and dense tensors have moved between two checkpoints, in any layouts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from reshard.analysis.surveys import (
    as_rows,
    describe_part,
    norm,
    pieces,
    run_surveys,
    squares_safely,
    stored_parts,
)
from reshard.compare.scans import RowScan
from reshard.engine.reader import Reader
from reshard.engine.run import Resources
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import Shape
from reshard.model.checkpoint import Table
from reshard.model.tensor import Array, Tensor
from reshard.remarks import Remark
from reshard.remarks.analysis import NOT_FINITE_IN
from reshard.units import count


@dataclass(frozen=True)
class MovedRow:
    row: int | str
    """Its id, in a table that goes by keys."""
    distance: float
    """Euclidean."""


@dataclass(frozen=True)
class Change:
    """The change in the cells that both sides have. The sizes are of those finite in both."""

    max_abs_change: float
    relative_change: float | None
    """The norm of the change over that of the first side. None if only the latter is zero."""
    not_finite_changes: int
    """The cells that changed to or from NaN or infinity."""
    not_finite: int
    """The cells of the second side that are NaN or infinite."""


@dataclass(frozen=True)
class TensorChange(Change):
    key: str

    @property
    def is_equal(self) -> bool:
        return not (self.max_abs_change or self.not_finite_changes)


@dataclass(frozen=True)
class SlotChange(Change):
    rows_changed: int
    moved_most: list[MovedRow]


@dataclass(frozen=True)
class TableChange(SlotChange):
    """That of the table's own values, and of each slot that both sides have."""

    name: str
    shapes: tuple[Shape, Shape]
    slots: dict[str, SlotChange]
    ids_only_in_a: int = 0
    ids_only_in_b: int = 0
    """These count the keys of a table that goes by keys, as do the rows of its `shapes`."""

    @property
    def is_equal(self) -> bool:
        changed = any(part.rows_changed for part in (self, *self.slots.values()))
        return not (changed or self.ids_only_in_a) and self.shapes[0] == self.shapes[1]


@dataclass
class _Sums:
    """What some rows of one slot add up to."""

    rows: int = 0
    largest: float = 0.0
    norm_before: float = 0.0
    norm_of_change: float = 0.0
    not_finite_changes: int = 0
    not_finite: int = 0
    moved: list[MovedRow] = field(default_factory=list)

    def add(self, other: _Sums, top: int) -> None:
        self.rows += other.rows
        self.largest = max(self.largest, other.largest)
        self.norm_before = math.hypot(self.norm_before, other.norm_before)
        self.norm_of_change = math.hypot(self.norm_of_change, other.norm_of_change)
        self.not_finite_changes += other.not_finite_changes
        self.not_finite += other.not_finite
        moved = sorted(self.moved + other.moved, key=lambda row: (-row.distance, row.row))
        self.moved = moved[:top]

    def of_cells(self) -> Change:
        relative = None if self.norm_of_change else 0.0
        if self.norm_before:
            relative = self.norm_of_change / self.norm_before
        return Change(self.largest, relative, self.not_finite_changes, self.not_finite)

    def of_rows(self) -> SlotChange:
        return SlotChange(**vars(self.of_cells()), rows_changed=self.rows, moved_most=self.moved)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Survey(RowScan):
    slot: str
    top: int
    """How many of the rows that moved most it keeps."""

    def visit(self, reader: Reader, ids: range) -> _Sums:
        sides, total = [side.read(reader, ids) for side in self.sides], _Sums()
        with np.errstate(all="ignore"):
            for some_ids, (before, after) in pieces(ids, *sides):
                total.add(_sum_up(some_ids, before, after, self.top), self.top)
        return total

    def merge(self, first: _Sums, second: _Sums) -> _Sums:
        first.add(second, self.top)
        return first


def _peak(cells: Array) -> float:
    """Returns the largest magnitude, or NaN if any cell is NaN."""
    return float(np.maximum(cells.max(), -cells.min()))


def _sum_up(ids: range, before: Array, after: Array, top: int) -> _Sums:
    change = after - before
    sums, lost = _Sums(largest=_peak(change)), None
    if not squares_safely(sums.largest):
        finite = np.isfinite(before) & np.isfinite(after)
        lost = ~finite & (before != after) & ~(np.isnan(before) & np.isnan(after))
        change = np.subtract(after, before, dtype=np.float64)
        change[~finite] = 0
        before = np.where(finite, before, 0)
        sums.largest, sums.not_finite_changes = _peak(change), int(np.count_nonzero(lost))
        sums.not_finite = int(np.count_nonzero(~np.isfinite(after)))
    sums.norm_before = norm(before, _peak(before))
    if not (sums.largest or sums.not_finite_changes):
        return sums
    squares = np.einsum("ij,ij->i", change, change)
    changed = squares > 0
    # The square of a tiny change is zero.
    if not changed.all() and (change != 0).compress(~changed, axis=0).any():
        changed = change.any(axis=1)
    sums.rows = int(np.count_nonzero(changed if lost is None else changed | lost.any(axis=1)))
    sums.norm_of_change = math.sqrt(squares.sum(dtype=np.float64))
    sums.moved = [MovedRow(ids[row], math.sqrt(squares[row])) for row in _greatest(squares, top)]
    return sums


def _greatest(values: Array, most: int) -> list[int]:
    """Returns where the greatest positive values are. Of equal ones, the earliest come first."""
    places = np.flatnonzero(values) if most else np.zeros(0, int)
    if len(places) > most:
        places = np.flatnonzero(values >= np.partition(values[places], -most)[-most])
    found: list[int] = places[np.argsort(-values[places], kind="stable")[:most]].tolist()
    return found


def measure(
    tables: Mapping[str, tuple[Table, Table]],
    tensors: Mapping[str, tuple[Tensor, Tensor]],
    top: int,
    resources: Resources,
) -> tuple[list[TableChange], list[TensorChange]]:
    """Returns the change in each pair. Both kinds go by the name that the report is to use."""
    of_tables = {}
    for label, pair in tables.items():
        before, after = map(stored_parts, pair)
        of_tables[label] = [
            _Survey(label=label, slot=slot, sides=(before[slot], after[slot]), top=top)
            for slot in before
            if slot in after
        ]
    of_tensors = [
        _Survey(label=key, slot=PARAMETERS, sides=tuple(map(as_rows, pair)), top=0)
        for key, pair in tensors.items()
    ]
    results = run_surveys([*itertools.chain(*of_tables.values()), *of_tensors], resources)
    changes = []
    for label, surveys in of_tables.items():
        slots = {survey.slot: results.get(survey, _Sums()).of_rows() for survey in surveys}
        own, (first, second) = slots.pop(PARAMETERS), tables[label]
        shapes = first.shape, second.shape
        changes.append(TableChange(**vars(own), name=label, shapes=shapes, slots=slots))
    return changes, [TensorChange(**vars(results[s].of_cells()), key=s.label) for s in of_tensors]


def not_finite_warnings(
    tables: Iterable[TableChange], tensors: Iterable[TensorChange], path: str
) -> dict[str, Remark]:
    """Returns a warning for each part that is not finite on the second side, by its subject."""
    warnings = {}

    def check(subject: str, part: Change, **about: str) -> None:
        if part.not_finite:
            cells = count(part.not_finite, "NaN or infinite cell")
            warnings[subject] = NOT_FINITE_IN(subject=subject, cells=cells, path=path, **about)

    for table in tables:
        for slot, part in {PARAMETERS: table, **table.slots}.items():
            check(describe_part(table.name, slot), part, table=table.name)
    for tensor in tensors:
        check(f"Tensor {tensor.key!r}", tensor, tensor=tensor.key)
    return warnings

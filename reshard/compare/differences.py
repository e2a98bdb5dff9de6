"""Finds where tables differ, bit for bit, from what they should hold."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from reshard.compare.rows import StoredRows, edited_rows
from reshard.engine.reader import Reader
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Table
from reshard.model.names import Names, pair_up
from reshard.model.target import EditedTable
from reshard.model.tensor import Array, Tensor
from reshard.plan.seeking import worthwhile_stride
from reshard.plan.steps import Needs, Scan, Span, distant_stores
from reshard.storage import interruption
from reshard.units import KIB, MIB, ceil_div

_SCAN_BYTES = 128 * MIB
_BLOCK_BYTES = 512 * KIB
_RANGE_BYTES = 128 * KIB
_REQUEST_BYTES = 4 * MIB
_COPIES_PER_BLOCK = 5
_INDEX_BYTES_PER_ROW = 24


@dataclass(frozen=True)
class Difference:
    message: str
    table: str | None = None
    slot: str | None = None
    """None for the table itself."""
    row: int | None = None
    tensor: str | None = None


def compare_tables(
    expected: Sequence[EditedTable], actual: Sequence[Table]
) -> Iterator[Difference | RowComparison]:
    """Differences that the metadata shows, and a comparison of each slot that may have others."""
    pairs, names, their_names = pair_up(expected, actual), Names(expected), Names(actual)
    for i, table in enumerate(expected):
        label = names.label(table)
        if i not in pairs:
            yield Difference(f"Table {label!r} is only in the first checkpoint.", label)
            continue
        other = actual[pairs[i]]
        if table.shape != other.shape:
            yield Difference(f"Table {label!r} has shape {table.shape} and {other.shape}.", label)
            continue
        for slot in (PARAMETERS, *sorted({*table.slots, *other.slots})):
            contents, stored = table.contents.get(slot), other.tensors.get(slot)
            if not (contents and stored):
                which = "first" if contents else "second"
                yield _about(label, slot, f"is only in the {which} checkpoint")
            elif contents.dtype != stored.dtype:
                yield _about(label, slot, f"holds {contents.dtype} and {stored.dtype}")
            elif math.prod(table.shape):
                source = None
                if table.source and contents.source:
                    source = StoredRows(table.source, contents.source)
                yield RowComparison(table, label, slot, source, StoredRows(other, stored))
    for j in sorted(set(range(len(actual))) - set(pairs.values())):
        label = their_names.label(actual[j])
        yield Difference(f"Table {label!r} is only in the second checkpoint.", label)


def _about(label: str, slot: str, text: str, row: int | None = None) -> Difference:
    if slot == PARAMETERS:
        return Difference(f"Table {label!r} {text}.", label, None, row)
    return Difference(f"Slot {slot!r} of table {label!r} {text}.", label, slot, row)


@dataclass(frozen=True, eq=False)
class RowComparison(Scan):
    """Finds the first of `ids` at which one slot differs. `cut` says which ids there are."""

    table: EditedTable
    label: str
    slot: str
    source: StoredRows | None
    actual: StoredRows
    ids: range = range(0)

    @property
    def _sides(self) -> list[StoredRows]:
        return [side for side in (self.source, self.actual) if side]

    def _is_scattered(self, side: StoredRows) -> bool:
        return bool(side.table.row_index or (side is self.source and self.table.row_map))

    def passes(self) -> Iterator[tuple[Tensor, TableLayout | None]]:
        """What it reads, as `Checker.claim_stacks` wants to know it."""
        for side in self._sides:
            yield side.tensor, None if self._is_scattered(side) else side.table.layout

    def reading_from(self, copies: Mapping[Tensor, Tensor]) -> RowComparison:
        """The same comparison, reading each stack from its copy if it has one."""
        *source, actual = (replace(s, tensor=copies.get(s.tensor, s.tensor)) for s in self._sides)
        return replace(self, source=source[0] if source else None, actual=actual)

    def cut(self, claimed: Container[Tensor]) -> Iterator[RowComparison]:
        """Scans that cover the slot between them, and checksum the `claimed` stacks as they go."""
        source = self.source and replace(self.source, checks=self.source.tensor in claimed)
        actual = replace(self.actual, checks=self.actual.tensor in claimed)
        rows = max(actual.row_count, source.row_count if source and source.checks else 0)
        # Any order would do. Taking every stride-th id makes for long reads on both sides.
        stride = math.gcd(*(side.table.layout.cores for side in self._sides))
        if any(map(self._is_scattered, self._sides)):
            stride = 1
        elif not any(side.tensor.distant for side in self._sides):
            stride = worthwhile_stride(stride, rows * self._row_bytes)
        scans_per_class = ceil_div(rows // stride * self._row_bytes + 1, _SCAN_BYTES)
        span = ceil_div(rows, stride * scans_per_class) * stride
        for start in range(0, rows, span):
            for residue in range(stride):
                if ids := range(start + residue, min(start + span, rows), stride):
                    yield replace(self, source=source, actual=actual, ids=ids)

    def place(self) -> tuple[object, ...]:
        """Sorted by this, scans that read neighbouring bytes follow each other."""
        layout = self.actual.table.layout
        core = (self.ids.start + layout.rotation) % self.ids.step
        slot = "" if self.slot == PARAMETERS else self.slot
        return self.actual.table.embedding, layout.stack, core, slot, layout.offset

    @property
    def _row_bytes(self) -> int:
        return max(side.tensor.row_bytes for side in self._sides)

    @property
    def nbytes(self) -> int:
        return len(self.ids) * self._row_bytes

    def needs(self) -> Needs:
        sides = self._sides
        lanes = sum(s.table.layout.cores // self.ids.step for s in sides if s.tensor.distant)
        return Needs(
            least_bytes=_COPIES_PER_BLOCK * (self._row_bytes + _INDEX_BYTES_PER_ROW),
            subject=f"Comparing table {self.label!r}",
            foreseeable=all(s.tensor.row_starts and not self._is_scattered(s) for s in sides),
            stores=distant_stores(c.extent for side in sides for c in side.tensor.chunks[:1]),
            window_bytes=lanes * _REQUEST_BYTES,
        )

    def _blocks(self, budget: int) -> Iterator[range]:
        size = budget // _COPIES_PER_BLOCK
        rows = size // (self._row_bytes + _INDEX_BYTES_PER_ROW)
        if not any(side.tensor.distant or self._is_scattered(side) for side in self._sides):
            lanes = max(side.table.layout.cores for side in self._sides) // self.ids.step
            rows = min(rows, max(_BLOCK_BYTES, lanes * _RANGE_BYTES) // self._row_bytes or 1)
        return (self.ids[at : at + rows] for at in range(0, len(self.ids), rows))

    def reads(self, budget: int) -> Iterator[Span]:
        for ids in self._blocks(budget):
            for side in self._sides:
                yield from side.spans(ids)

    def run(self, reader: Reader, budget: int) -> Difference | None:
        found = None
        # It reads on after a difference, since a wrong checksum would be the better explanation.
        for ids in self._blocks(budget):
            interruption.check()
            expected = edited_rows(reader, self.table, self.slot, self.source, ids)
            actual = self.actual.read(reader, ids)
            if not found and (cell := _first_unequal(expected, actual)):
                row, values = ids[cell[0]], f"{expected[cell]} and {actual[cell]}"
                text = f"differs at row {row}, column {cell[1]}: {values}"
                found = _about(self.label, self.slot, text, row)
        return found


def _first_unequal(ours: Array, theirs: Array) -> tuple[int, int] | None:
    # Wide words make the usual answer come sooner.
    words = f"u{math.gcd(8, ours.shape[1] * ours.itemsize)}"
    if np.array_equal(ours.view(words), theirs.view(words)):
        return None
    bits = f"u{ours.itemsize}"
    return divmod(int((ours.view(bits) != theirs.view(bits)).argmax()), int(ours.shape[1]))

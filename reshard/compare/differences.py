"""Finds where tables differ, bit for bit, from what they should hold."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from reshard.compare.rows import StoredRows, as_array, edited_rows
from reshard.compare.scans import RowScan
from reshard.engine.reader import Reader
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.names import Names, pair_up
from reshard.model.quantizers import UnfitRow
from reshard.model.target import EditedTable
from reshard.model.tensor import Array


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
    """Yields the differences that the metadata shows, and a comparison for each other slot."""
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
        if table.coding or other.quantizer or (table.source and table.source.quantizer):
            yield from _compare_quantized(label, table, other)
            continue
        for slot in (PARAMETERS, *sorted({*table.slots, *other.slots})):
            contents, stored = table.contents.get(slot), other.tensors.get(slot)
            if not (contents and stored):
                which = "first" if contents else "second"
                yield _about(label, slot, f"is only in the {which} checkpoint")
            elif contents.dtype != stored.dtype:
                yield _about(label, slot, f"holds {contents.dtype} and {stored.dtype}")
            elif math.prod(table.shape):
                yield row_comparison(label, table, slot, StoredRows(other, stored))
    for j in sorted(set(range(len(actual))) - set(pairs.values())):
        label = their_names.label(actual[j])
        yield Difference(f"Table {label!r} is only in the second checkpoint.", label)


def row_comparison(label: str, table: EditedTable, slot: str, actual: StoredRows) -> RowComparison:
    sides = [actual]
    if table.source and (stored := table.contents[slot].source):
        sides.insert(0, StoredRows(table.source, stored, table if table.row_map else None))
    return RowComparison(label=label, sides=tuple(sides), table=table, slot=slot)


def _compare_quantized(
    label: str, table: EditedTable, other: Table
) -> Iterator[Difference | RowComparison]:
    """Compares stored bytes, where either side is quantized. Scales are compared as followers."""
    copied = table.source.quantizer if table.source else None
    expected = table.coding.quantizer if table.coding else copied
    if expected != other.quantizer:
        ours = expected or table.contents[PARAMETERS].dtype
        yield _about(label, PARAMETERS, f"holds {ours} and {other.quantizer or other.dtype}")
    elif table.shape[0]:
        if table.source and copied:
            codes = _codes(table.source).table
            table = replace(table, source=codes, shape=codes.shape)
        yield row_comparison(label, table, PARAMETERS, _codes(other))


def _codes(table: Table) -> StoredRows:
    tensor = table.tensors[PARAMETERS]
    return StoredRows(Table.viewing(table.name, tensor, tensor.shape[1]), tensor)


def _about(label: str, slot: str, text: str, row: int | None = None) -> Difference:
    if slot == PARAMETERS:
        return Difference(f"Table {label!r} {text}.", label, None, row)
    return Difference(f"Slot {slot!r} of table {label!r} {text}.", label, slot, row)


@dataclass(frozen=True, eq=False, kw_only=True)
class RowComparison(RowScan):
    """Finds the first row at which a slot differs. Its sides are any source, and the result."""

    table: EditedTable
    slot: str

    def visit(self, reader: Reader, ids: range) -> Difference | None:
        source = self.sides[0] if len(self.sides) > 1 else None
        expected = edited_rows(reader, self.table, self.slot, source, ids)
        actual = self.sides[-1].read(reader, ids)
        if coding := self.table.coding:
            try:
                expected = coding.quantizer.encode(expected)[coding.part]
            except UnfitRow as unfit:
                row = ids[unfit.position]
                return _about(self.label, self.slot, f"cannot be quantized: row {row} {unfit}", row)
        if self.table.ignores_new_rows and self.table.row_map:
            is_new = reader.take(self.table.row_map, as_array(ids[: len(actual)])) < 0
            expected = np.where(is_new[:, None], actual, expected)
        if not (cell := _first_unequal(expected, actual)):
            return None
        row, values = ids[cell[0]], f"{expected[cell]} and {actual[cell]}"
        where = f"row {row}{self._id_of(row)}, {'byte' if coding else 'column'} {cell[1]}"
        return _about(self.label, self.slot, f"differs at {where}: {values}", row)

    def _id_of(self, row: int) -> str:
        if not (self.table.rekeying and row in (keys := self.table.rekeying.keys).rows):
            return ""
        return f" (id {keys.at(int((keys.rows == row).argmax()))!r})"

    def merge(self, first: Difference | None, second: Difference | None) -> Difference | None:
        return min(filter(None, (first, second)), key=lambda found: found.row or 0, default=None)


def _first_unequal(ours: Array, theirs: Array) -> tuple[int, int] | None:
    # Wide words make the usual answer come sooner.
    words = f"u{math.gcd(8, ours.shape[1] * ours.itemsize)}"
    if np.array_equal(ours.view(words), theirs.view(words)):
        return None
    bits = f"u{ours.itemsize}"
    return divmod(int((ours.view(bits) != theirs.view(bits)).argmax()), int(ours.shape[1]))

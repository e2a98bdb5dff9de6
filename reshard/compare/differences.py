"""Finds where a checkpoint differs, bit for bit, from what it should hold."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from reshard.compare.rows import edited_rows, stored_rows
from reshard.engine.reader import Reader
from reshard.errors import listing
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.names import Names, pair_up
from reshard.model.target import EditedTable
from reshard.model.tensor import Array, Tensor
from reshard.units import MIB, ceil_div

_JOB_BYTES = 128 * MIB
_LOCAL_BLOCK_BYTES = 2 * MIB
_RANGE_BYTES = 128 << 10
_COPIES_PER_BLOCK = 8
_INDEX_BYTES_PER_ROW = 16


@dataclass(frozen=True)
class Difference:
    message: str
    table: str | None = None
    slot: str | None = None
    """None for the table itself."""
    row: int | None = None
    tensor: str | None = None


Job = Callable[[], Difference | None]


def compare_tables(
    expected: Sequence[EditedTable], actual: Sequence[Table], budget: int
) -> Iterator[Difference | Job]:
    """Differences that the metadata shows, and jobs that look for the others."""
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
            yield from _compare_slot(table, other, label, slot, budget)
    for j in sorted(set(range(len(actual))) - set(pairs.values())):
        label = their_names.label(actual[j])
        yield Difference(f"Table {label!r} is only in the second checkpoint.", label)


def _about(label: str, slot: str, text: str, row: int | None = None) -> Difference:
    if slot == PARAMETERS:
        return Difference(f"Table {label!r} {text}.", label, None, row)
    return Difference(f"Slot {slot!r} of table {label!r} {text}.", label, slot, row)


def _compare_slot(
    table: EditedTable, other: Table, label: str, slot: str, budget: int
) -> Iterator[Difference | Job]:
    if slot not in table.contents or slot not in other.tensors:
        which = "first" if slot in table.contents else "second"
        yield _about(label, slot, f"is only in the {which} checkpoint")
        return
    stored = other.tensors[slot]
    if table.contents[slot].dtype != stored.dtype:
        yield _about(label, slot, f"holds {table.contents[slot].dtype} and {stored.dtype}")
        return
    rows, source = table.shape[0], table.contents[slot].source
    if not rows * table.shape[1]:
        return
    row_bytes = max(stored.row_bytes, source.row_bytes if source else 0)
    ours = table.source.layout.cores if table.source else 1
    # Any order would do. Taking every stride-th id makes for long reads on both sides.
    shared = math.gcd(ours, other.layout.cores)
    stride = next(
        s for s in range(min(shared, rows * row_bytes // MIB) or 1, 0, -1) if not shared % s
    )
    lanes = max(ours, other.layout.cores) // stride
    far = table.row_map or stored.distant or (source and source.distant)
    wanted = budget if far else max(_LOCAL_BLOCK_BYTES, lanes * _RANGE_BYTES)
    block = max(1, min(wanted, budget // _COPIES_PER_BLOCK) // (row_bytes + _INDEX_BYTES_PER_ROW))
    jobs_per_class = ceil_div(rows // stride * row_bytes + 1, _JOB_BYTES)
    span = ceil_div(rows, stride * jobs_per_class) * stride
    for start in range(0, rows, span):
        for residue in range(stride):
            ids = range(start + residue, min(start + span, rows), stride)
            yield functools.partial(_compare_rows, table, other, label, slot, ids, block, budget)


def _compare_rows(
    table: EditedTable, other: Table, label: str, slot: str, ids: range, block: int, budget: int
) -> Difference | None:
    with Reader(budget // _COPIES_PER_BLOCK) as reader:
        for start in range(0, len(ids), block):
            some = ids[start : start + block]
            rows = np.arange(some.start, some.stop, some.step)
            ours = edited_rows(reader, table, slot, rows)
            theirs = stored_rows(reader, other, slot, rows)
            if cell := _first_unequal(ours, theirs):
                row, column = some[cell[0]], cell[1]
                values = f"{ours[cell]} and {theirs[cell]}"
                return _about(label, slot, f"differs at row {row}, column {column}: {values}", row)
    return None


def _first_unequal(ours: Array, theirs: Array) -> tuple[int, int] | None:
    bits = f"u{ours.itemsize}"
    unequal = ours.view(bits) != theirs.view(bits)
    return divmod(int(unequal.argmax()), unequal.shape[1]) if unequal.any() else None


def compare_tensors(
    expected: Mapping[str, Tensor], actual: Mapping[str, Tensor], budget: int
) -> Iterator[Difference | Job]:
    for which, only in ("first", expected.keys() - actual), ("second", actual.keys() - expected):
        if only:
            message = f"Only the {which} checkpoint has the tensor {listing(sorted(only))}."
            yield Difference(message, tensor=min(only))
    for key in sorted(expected.keys() & actual.keys()):
        kinds = [f"{tensor.dtype}{list(tensor.shape)}" for tensor in (expected[key], actual[key])]
        if kinds[0] != kinds[1]:
            yield Difference(f"Tensor {key!r} is {kinds[0]} and {kinds[1]}.", tensor=key)
        elif expected[key].nbytes or actual[key].nbytes:
            block = min(budget // _COPIES_PER_BLOCK, 8 * MIB)
            yield functools.partial(_compare_tensor, key, expected[key], actual[key], block)


def _compare_tensor(key: str, ours: Tensor, theirs: Tensor, block: int) -> Difference | None:
    alike = _cut_alike(ours, theirs)
    with Reader(block) as reader:
        if ours.itemsize and ours.shape and not alike:
            step, rows = max(1, block // ours.row_bytes), ours.shape[0]
            pairs = (
                [reader.rows(tensor, at, min(at + step, rows)) for tensor in (ours, theirs)]
                for at in range(0, rows, step)
            )
            equal = all(np.array_equal(left, right) for left, right in pairs)
        else:
            equal = alike and all(
                np.array_equal(left, right)
                for left, right in zip(
                    _bytes(reader, ours, block), _bytes(reader, theirs, block), strict=True
                )
            )
    return None if equal else Difference(f"Tensor {key!r} differs.", tensor=key)


def _size(tensor: Tensor, index: int) -> int:
    chunk = tensor.chunks[index]
    return math.prod(chunk.shape) * tensor.itemsize or chunk.extent.size


def _cut_alike(ours: Tensor, theirs: Tensor) -> bool:
    """Whether equal tensors would have equal bytes, chunk by chunk."""
    cuts = [
        [(c.start, c.shape, _size(tensor, i)) for i, c in enumerate(tensor.chunks)]
        for tensor in (ours, theirs)
    ]
    return cuts[0] == cuts[1] and not any(c.strides for c in (*ours.chunks, *theirs.chunks))


def _bytes(reader: Reader, tensor: Tensor, block: int) -> Iterator[memoryview]:
    for index, chunk in enumerate(tensor.chunks):
        yield from reader.blocks(chunk.extent, chunk.skip, chunk.skip + _size(tensor, index), block)

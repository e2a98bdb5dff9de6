"""Compares the tensors that are not tables."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from reshard.compare.differences import Difference
from reshard.engine.reader import Reader
from reshard.errors import listing
from reshard.model.tensor import Chunk, Tensor
from reshard.plan.steps import ExtentSpan, Needs, Scan, distant_stores
from reshard.units import MIB


def compare_tensors(
    expected: Mapping[str, Tensor], actual: Mapping[str, Tensor]
) -> Iterator[Difference | TensorComparison]:
    for which, only in ("first", expected.keys() - actual), ("second", actual.keys() - expected):
        if only:
            message = f"Only the {which} checkpoint has the tensor {listing(sorted(only))}."
            yield Difference(message, tensor=min(only))
    for key in sorted(expected.keys() & actual.keys()):
        ours, theirs = expected[key], actual[key]
        kinds = [f"{tensor.dtype}{list(tensor.shape)}" for tensor in (ours, theirs)]
        if kinds[0] != kinds[1]:
            yield Difference(f"Tensor {key!r} is {kinds[0]} and {kinds[1]}.", tensor=key)
        elif ours.nbytes or theirs.nbytes:
            has_rows = ours.itemsize and ours.shape
            can_be_equal = has_rows or _cut_alike(ours, theirs)
            yield TensorComparison(key, (ours, theirs)) if can_be_equal else _differs(key)


@dataclass(frozen=True, eq=False)
class TensorComparison(Scan):
    key: str
    sides: tuple[Tensor, Tensor]
    checks: tuple[bool, ...] = (False, False)
    """Whether it checksums each side as it reads."""

    @property
    def nbytes(self) -> int:
        return self.sides[0].nbytes

    def needs(self) -> Needs:
        stores = distant_stores(c.extent for side in self.sides for c in side.chunks[:1])
        return Needs(foreseeable=_cut_alike(*self.sides), stores=stores)

    def reads(self, budget: int) -> Iterator[ExtentSpan]:
        for pair in zip(*(_spans(side, budget) for side in self.sides), strict=True):
            yield from pair

    def run(self, reader: Reader, budget: int) -> Difference | None:
        alike = _cut_alike(*self.sides)
        ours, theirs = (
            reader.blocks(_spans(side, budget), checks)
            if alike
            else _row_blocks(reader, side, budget, checks)
            for side, checks in zip(self.sides, self.checks, strict=True)
        )
        # Every block is read, since the checksums need them all.
        unequal = sum(not np.array_equal(a, b) for a, b in zip(ours, theirs, strict=True))
        return _differs(self.key) if unequal else None


def _differs(key: str) -> Difference:
    return Difference(f"Tensor {key!r} differs.", tensor=key)


def _block_bytes(budget: int) -> int:
    return min(budget // 4, 8 * MIB)


def _size(tensor: Tensor, chunk: Chunk) -> int:
    return math.prod(chunk.shape) * tensor.itemsize or chunk.extent.size


def _cut_alike(ours: Tensor, theirs: Tensor) -> bool:
    """Returns whether equal tensors would have equal bytes, chunk by chunk."""
    cuts = [[(c.start, c.shape, _size(side, c)) for c in side.chunks] for side in (ours, theirs)]
    return cuts[0] == cuts[1] and not any(c.strides for c in (*ours.chunks, *theirs.chunks))


def _spans(tensor: Tensor, budget: int) -> Iterator[ExtentSpan]:
    block = _block_bytes(budget)
    for chunk in tensor.chunks:
        size = _size(tensor, chunk)
        for at in range(0, size, block):
            yield ExtentSpan(chunk.extent, chunk.skip + at, min(block, size - at))


def _row_blocks(reader: Reader, tensor: Tensor, budget: int, checks: bool) -> Iterator[memoryview]:
    step, rows = max(1, _block_bytes(budget) // tensor.row_bytes), tensor.shape[0]
    for start in range(0, rows, step):
        yield reader.rows(tensor, start, min(start + step, rows), checks).data

"""Passes over the logical rows of stored tables, which check the checksums as they read."""

from __future__ import annotations

import contextlib
import functools
import math
import tempfile
from abc import abstractmethod
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from reshard.compare.rows import StoredRows
from reshard.engine.reader import Reader
from reshard.engine.run import Resources, Run
from reshard.engine.sinks import FileSink, ResultSink
from reshard.model.tensor import Tensor
from reshard.plan.build import plan_steps, unpack_plan
from reshard.plan.checking import Checker
from reshard.plan.seeking import worthwhile_stride
from reshard.plan.steps import Needs, Scan, Span, distant_stores
from reshard.storage import interruption, local
from reshard.units import KIB, MIB, ceil_div

_SCAN_BYTES = 128 * MIB
_BLOCK_BYTES = 2 * MIB
_RANGE_BYTES = 128 * KIB
_REQUEST_BYTES = 6 * MIB
_COPIES_PER_BLOCK = 5
_INDEX_BYTES_PER_ROW = 24


@dataclass(frozen=True, eq=False, kw_only=True)
class RowScan(Scan):
    """Visits the rows of one table, or of several side by side, a block of ids at a time."""

    label: str
    sides: tuple[StoredRows, ...]
    ids: range = range(0)
    """`run_scans` sets these, as it cuts the scan into parts."""

    @abstractmethod
    def visit(self, reader: Reader, ids: range) -> Any:
        """Calls `read(reader, ids)` once on each side, in order, and gives a small result."""

    @abstractmethod
    def merge(self, first: Any, second: Any) -> Any:
        """Makes one result of two."""

    def run(self, reader: Reader, budget: int) -> object:
        visits = (self.visit(reader, ids) for ids in self._blocks(budget))
        return functools.reduce(self.merge, visits)

    def reads(self, budget: int) -> Iterator[Span]:
        for ids in self._blocks(budget):
            for side in self.sides:
                yield from side.spans(ids)

    @property
    def row_bytes(self) -> int:
        return max(1, *(side.tensor.row_bytes for side in self.sides))

    @property
    def nbytes(self) -> int:
        return len(self.ids) * self.row_bytes

    def needs(self) -> Needs:
        lanes = sum(side.cores // self.ids.step for side in self.sides if side.tensor.distant)
        return Needs(
            least_bytes=_COPIES_PER_BLOCK * (self.row_bytes + _INDEX_BYTES_PER_ROW),
            subject=f"Reading table {self.label!r}",
            foreseeable=all(side.tensor.row_starts and not side.scattered for side in self.sides),
            stores=distant_stores(c.extent for side in self.sides for c in side.tensor.chunks[:1]),
            window_bytes=lanes * _REQUEST_BYTES,
        )

    def _blocks(self, budget: int) -> Iterator[range]:
        rows = budget // _COPIES_PER_BLOCK // (self.row_bytes + _INDEX_BYTES_PER_ROW)
        # Scattered and distant reads gain from the largest blocks. Others do best in the cache.
        if not any(side.tensor.distant or side.scattered for side in self.sides):
            lanes = max(side.cores for side in self.sides) // self.ids.step
            rows = min(rows, max(_BLOCK_BYTES, lanes * _RANGE_BYTES) // self.row_bytes or 1)
        for start in range(0, len(self.ids), rows):
            interruption.check()
            yield self.ids[start : start + rows]


def run_scans(
    scans: Sequence[RowScan],
    to_check: Iterable[Tensor],
    resources: Resources,
    checker: Checker | None = None,
    others: Sequence[Scan] = (),
) -> dict[Scan, Any]:
    """The result of each scan, or None if it has no rows. `to_check` is checked on the way.

    `others` run as they are. `checker` must know of the tensors that they check.
    """
    checker, sink = checker or Checker(), ResultSink()
    tensors = [side.tensor for scan in scans for side in scan.sides]
    with _readable_by_range(tensors, resources) as unpacked:
        # Unpacking has checked those tensors.
        unchecked = dict.fromkeys(tensor for tensor in to_check if tensor not in unpacked)
        claimed = checker.claim_stacks(
            (side.tensor, None if side.scattered else side.table.layout)
            for scan in scans
            for side in scan.sides
            if side.tensor in unchecked
        )
        parts = {scan: list(_cut(scan, claimed, unpacked)) for scan in scans}
        in_order = sorted((part for group in parts.values() for part in group), key=_place)
        steps = [*in_order, *others, *checker.check(unchecked)]
        plan = plan_steps(steps, resources.memory, resources.workers, checker.checked)
        # Other machines cannot see our temporary folder.
        Run(plan, replace(resources, executor=None) if unpacked else resources, sink).execute()
    for scan, group in parts.items():
        results = [sink.results.pop(part) for part in group]
        sink.results[scan] = functools.reduce(scan.merge, results) if results else None
    return sink.results


def _cut(
    scan: RowScan, claimed: Container[Tensor], unpacked: Mapping[Tensor, Tensor]
) -> Iterator[RowScan]:
    sides = tuple(
        replace(side, tensor=unpacked.get(side.tensor, side.tensor), checks=side.tensor in claimed)
        for side in scan.sides
    )
    rows = max(side.row_count for side in sides)
    # Any order would do. Taking every stride-th id makes for long reads on every side.
    stride = math.gcd(*(1 if side.scattered else side.cores for side in sides))
    if not any(side.tensor.distant for side in sides):
        stride = worthwhile_stride(stride, rows * scan.row_bytes)
    parts_per_class = ceil_div(rows // stride * scan.row_bytes + 1, _SCAN_BYTES)
    span = max(1, ceil_div(rows, stride * parts_per_class)) * stride
    for start in range(0, rows, span):
        for first in range(start, min(start + stride, rows)):
            yield replace(scan, sides=sides, ids=range(first, min(start + span, rows), stride))


def _place(scan: RowScan) -> tuple[str, str, int, str, int]:
    """Sorted by this, scans that read neighbouring bytes follow each other."""
    side = scan.sides[-1]
    layout = side.table.layout
    core = (scan.ids.start + layout.rotation) % scan.ids.step
    return side.table.embedding, layout.stack, core, side.tensor.key, layout.offset


@contextlib.contextmanager
def _readable_by_range(
    tensors: Iterable[Tensor], resources: Resources
) -> Iterator[Mapping[Tensor, Tensor]]:
    packed = [tensor for tensor in dict.fromkeys(tensors) if tensor.packed]
    if not packed:
        yield {}
        return
    with tempfile.TemporaryDirectory(prefix="reshard-verify-") as scratch:
        plan, unpacked = unpack_plan(packed, scratch, resources.memory, resources.workers)
        for file in plan.phases[0].files:
            local.create(file.path, file.size)
        Run(plan, replace(resources, executor=None), FileSink()).execute()
        yield unpacked

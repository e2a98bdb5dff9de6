"""Passes over the logical rows of stored tables, which check the checksums as they read."""

from __future__ import annotations

import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from reshard.compare.rows import StoredRows
from reshard.engine.reader import Reader
from reshard.engine.run import Execution, Resources
from reshard.engine.sinks import ResultSink
from reshard.engine.temporary import TemporaryScratch
from reshard.model.tensor import Tensor
from reshard.plan.budget import phase_of
from reshard.plan.build import Unpacked, unpacking_where_needed
from reshard.plan.checking import Checker
from reshard.plan.decoding import cuts_at_chunks
from reshard.plan.seeking import pack, worthwhile_stride
from reshard.plan.shuffle_steps import Reply
from reshard.plan.shuffling import with_shuffles
from reshard.plan.steps import ExtentSpan, Needs, Picks, Scan, distant_stores
from reshard.plan.work import Plan
from reshard.storage import interruption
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
    """The ids of this part. `run_scans` sets them, as it cuts the scan into parts."""
    whole: int = 0
    """Tells the parts of one scan from those of another."""

    @abstractmethod
    def visit(self, reader: Reader, ids: range) -> Any:
        """Calls `read(reader, ids)` once on each side, in order, and returns a small result."""

    @abstractmethod
    def merge(self, first: Any, second: Any) -> Any:
        """Makes one result of two."""

    def run(self, reader: Reader, budget: int) -> object:
        visits = (self.visit(reader, ids) for ids in self._blocks(budget))
        return functools.reduce(self.merge, visits)

    def reads(self, budget: int) -> Iterator[ExtentSpan]:
        for ids in self._blocks(budget):
            for side in self.sides:
                yield from side.spans(ids)

    @property
    def row_bytes(self) -> int:
        return max(1, *(side.row_bytes for side in self.sides))

    @property
    def nbytes(self) -> int:
        return len(self.ids) * self.row_bytes

    def needs(self) -> Needs:
        distant = [side for side in self.sides if side.tensor.distant]
        return Needs(
            least_bytes=_COPIES_PER_BLOCK * (self.row_bytes + _INDEX_BYTES_PER_ROW),
            subject=f"Reading table {self.label!r}",
            foreseeable=all(side.tensor.row_starts and not side.scattered for side in self.sides),
            stores=distant_stores(c.extent for side in self.sides for c in side.tensor.chunks[:1]),
            window_bytes=sum(side.cores // self.ids.step for side in distant) * _REQUEST_BYTES,
        )

    def compressed_rows(self) -> Sequence[tuple[Tensor, range]]:
        decoded = [side for side in self.sides if side.tensor.packed and not side.scattered]
        return [(side.tensor, run) for side in decoded for run in side.runs(self.ids)]

    def picks(self, budget: int) -> Sequence[Picks]:
        blocks = self._blocks(budget) if any(side.scattered for side in self.sides) else ()
        return [picks for ids in blocks for side in self.sides if (picks := side.picks(ids))]

    def served(self, budget: int, replies: Sequence[Reply | None]) -> RowScan:
        sides, given = [replace(side, replies={}) for side in self.sides], iter(replies)
        for ids in self._blocks(budget):
            for side in (side for side in sides if side.picks(ids)):
                side.replies[ids] = next(given)
        return replace(self, sides=tuple(sides))

    def _blocks(self, budget: int) -> Iterator[range]:
        rows = budget // _COPIES_PER_BLOCK // (self.row_bytes + _INDEX_BYTES_PER_ROW)
        # Scattered reads and requests gain from the largest blocks. Others do best in the cache.
        if not any(s.scattered or (s.tensor.distant and not s.tensor.packed) for s in self.sides):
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
    """Returns the result of each scan, or None if it has no rows. Checks `to_check` on the way.

    `others` run as they are. `checker` must know of the tensors that they check.
    """
    to_check, sink = list(to_check), ResultSink()
    memory, workers = resources.memory, resources.workers
    with TemporaryScratch() as scratch:

        def attempt(unpacked: Unpacked) -> Plan:
            # Unpacking checks those tensors.
            unchecked = dict.fromkeys(tensor for tensor in to_check if tensor not in unpacked)
            claims = checker.copied() if checker else Checker()
            claimed, scattered = claims.claim_stacks(
                (side.tensor, side.table.layout, side.scattered)
                for scan in scans
                for side in scan.sides
                if side.tensor in unchecked
            )
            parts = [part for scan in scans for part in _cut(scan, claimed, unpacked)]
            steps = [*sorted(parts, key=_place), *others, *claims.check(unchecked)]
            phases = [phase_of(pack(steps), memory, workers)]
            with Reader() as reader:
                first, phases = with_shuffles(phases, scattered, scratch, memory, workers, reader)
            return Plan([*first, *phases], [*claims.checked, *scratch.extents])

        fewest_steps = [(side.tensor, _stride(scan)) for scan in scans for side in scan.sides]
        plan = unpacking_where_needed(attempt, fewest_steps, scratch, memory, workers)
        if scratch.create_files(plan):
            # Other machines cannot see our temporary folder.
            resources = replace(resources, executor=None)
        Execution(plan, resources, sink).execute()
    by_scan: dict[object, list[Any]] = {}
    # The parts finish in any order, and merging floats in that order would vary the last digits.
    for step in (step for task in plan.phases[-1].tasks for step in task.steps):
        if isinstance(step, RowScan):
            by_scan.setdefault(step.whole, []).append(sink.results.pop(step))
    for scan in scans:
        results = by_scan.get(id(scan))
        sink.results[scan] = functools.reduce(scan.merge, results) if results else None
    return sink.results


def _stride(scan: RowScan) -> int:
    """Returns the number of residue classes that share no core on any side."""
    return math.gcd(*(1 if side.scattered else side.cores for side in scan.sides))


def _cut(scan: RowScan, claimed: Container[Tensor], unpacked: Unpacked) -> Iterator[RowScan]:
    sides = tuple(
        replace(
            side,
            tensor=unpacked.get(side.tensor, side.tensor),
            checks=side.tensor in claimed and not side.scattered,
        )
        for side in scan.sides
    )
    # Any order would do. Taking every stride-th id makes for long reads on every side.
    rows, stride = max(side.row_count for side in sides), _stride(scan)
    if not any(side.tensor.distant or side.tensor.packed for side in sides):
        stride = worthwhile_stride(stride, rows * scan.row_bytes)
    parts_per_class = ceil_div(rows // stride * scan.row_bytes + 1, _SCAN_BYTES)
    span = max(1, ceil_div(rows, stride * parts_per_class)) * stride
    cuts = [*range(0, rows, span), rows]
    if sides[0].tensor.packed and sides[0].cores == 1:
        cuts = cuts_at_chunks(sides[0].tensor, rows, span, alignment=1)
    for start, stop in itertools.pairwise(cuts):
        for first in range(start, min(start + stride, stop)):
            yield replace(scan, sides=sides, ids=range(first, stop, stride), whole=id(scan))


def _place(scan: RowScan) -> tuple[str, str, int, str, int]:
    """Returns a key that sorts the scans which read neighbouring bytes next to each other."""
    side = scan.sides[-1]
    layout = side.table.layout
    core = (scan.ids.start + layout.rotation) % scan.ids.step
    return side.table.embedding, layout.stack, core, side.tensor.key, layout.offset

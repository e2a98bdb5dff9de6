"""Where the rows of one table lie in its stack."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reshard import limits
from reshard.layout.topology import Topology
from reshard.units import round_up

Shape = tuple[int, int]
_ALIGNMENT = 8


@dataclass(frozen=True)
class TableLayout:
    """Row r is on core `(r + rotation) % cores`, at `offset + r // cores` of that core's rows.

    An unsharded table has no topology: it is a stack of its own on one core, with no padding.
    Two layouts are equal when they place every row alike.
    """

    name: str
    stack: str
    topology: Topology | None
    shape: Shape
    padded_shape: Shape
    stack_rows_per_core: int
    offset: int = 0
    rotation: int = 0
    batch_per_core: int = field(default=0, compare=False)
    features: int = field(default=0, compare=False)
    other_fields: bytes = field(default=b"", compare=False)
    listed_at: int = field(default=0, compare=False)
    """Its place among its stack's tables in a layouts file that left their order to be derived."""

    @classmethod
    def unsharded(cls, name: str, shape: Shape) -> TableLayout:
        return cls(name, name, None, shape, shape, shape[0])

    @cached_property
    def cores(self) -> int:
        return self.topology.cores if self.topology else 1

    @cached_property
    def rows_per_core(self) -> int:
        return self.padded_shape[0] // self.cores

    @property
    def stack_shape(self) -> Shape:
        return self.stack_rows_per_core * self.cores, self.padded_shape[1]

    def locate(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns the stack rows that hold these logical rows."""
        # NumPy divides by a constant several times as fast as it finds a remainder.
        depth, core = rows // self.cores, rows + self.rotation
        core -= core // self.cores * self.cores
        return np.asarray(core * self.stack_rows_per_core + self.offset + depth, np.int64)

    def ids_by_core(self) -> NDArray[np.int64]:
        """Returns the logical row at each depth of each core, padding included."""
        firsts = (np.arange(self.cores) - self.rotation) % self.cores
        return np.asarray(firsts[:, None] + np.arange(self.rows_per_core) * self.cores, np.int64)

    def runs(self, stride: int, residue: int, start: int, stop: int) -> Iterator[Run]:
        """Yields the runs of the logical rows `residue + stride * j`, for j in [start, stop).

        `stride` divides the core count, so those rows are dealt over `cores / stride` lanes: j is
        on lane `j % lanes` at depth `j // lanes`. Each lane is one contiguous run of one core.
        """
        cores, deepest = self.cores, self.rows_per_core
        lanes = cores // stride
        for lane in range(lanes):
            depth = -((lane - start) // lanes)
            count = min(-((lane - stop) // lanes), deepest) - depth
            if count > 0:
                core = (residue + stride * lane + self.rotation) % cores
                yield Run(lane, depth, count, core * self.stack_rows_per_core + self.offset + depth)


class Run(NamedTuple):
    """Consecutive rows of one core."""

    lane: int
    depth: int
    """How far into the table's rows on that core it starts."""
    rows: int
    row: int
    """Its first row in the stack."""


def pad(shape: Shape, topology: Topology) -> Shape:
    return round_up(shape[0], _ALIGNMENT * topology.cores), pad_width(shape[1])


def pad_width(width: int) -> int:
    return round_up(width, _ALIGNMENT)


def build_stack(stack: str, shapes: Mapping[str, Shape], topology: Topology) -> list[TableLayout]:
    """Stacks tables in the order given, each rotated one device further than the last."""
    padded = {name: pad(shape, topology) for name, shape in shapes.items()}
    total = sum(rows for rows, _ in padded.values()) // topology.cores
    layouts, offset = [], 0
    for index, (name, shape) in enumerate(shapes.items()):
        rotation = index * topology.cores_per_device % topology.cores
        layouts.append(
            TableLayout(name, stack, topology, shape, padded[name], total, offset, rotation)
        )
        offset += layouts[-1].rows_per_core
    return layouts


def by_stack(layouts: Iterable[TableLayout]) -> dict[str, list[TableLayout]]:
    """Returns the tables of each stack, in the order in which they lie."""
    stacks: dict[str, list[TableLayout]] = {}
    for layout in sorted(layouts, key=lambda layout: (layout.offset, layout.name)):
        stacks.setdefault(layout.stack, []).append(layout)
    return stacks


def find_fault(layouts: Iterable[TableLayout]) -> str | None:
    """Returns why these cannot be the layouts of one embedding, or None if they can."""
    names: set[str] = set()
    for stack, members in by_stack(layouts).items():
        first, filled = members[0], 0
        for layout in members:
            if layout.name in names:
                return f"table {layout.name!r} is described twice"
            names.add(layout.name)
            if fault := _table_fault(layout):
                return f"table {layout.name!r} {fault}"
            if (layout.topology, layout.stack_shape) != (first.topology, first.stack_shape):
                return f"the tables of stack {stack!r} disagree on its shape or its topology"
            if layout.offset != filled:
                return (
                    f"table {layout.name!r} starts at row {layout.offset} of each core of stack "
                    f"{stack!r}, but the tables before it end at row {filled}"
                )
            filled += layout.rows_per_core
        if filled != first.stack_rows_per_core:
            return (
                f"stack {stack!r} has {first.stack_rows_per_core} rows per core, "
                f"but its tables fill {filled}"
            )
    return None


def _table_fault(layout: TableLayout) -> str | None:
    (rows, width), (padded_rows, padded_width) = layout.shape, layout.padded_shape
    if not (0 <= rows <= padded_rows <= limits.ROWS and 0 <= width <= padded_width <= limits.WIDTH):
        return f"cannot have shape {layout.shape} and padded shape {layout.padded_shape}"
    if padded_rows % layout.cores:
        return f"has {padded_rows} padded rows, which do not divide over {layout.cores} cores"
    if abs(layout.rotation) > limits.ROWS:
        return f"cannot have rotation {layout.rotation}"
    return None

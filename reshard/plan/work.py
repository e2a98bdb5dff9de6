"""The records that a plan is made of. Running a task twice writes the same bytes twice."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import Shape, TableLayout
from reshard.model.output import OutputFile
from reshard.model.target import EditedTable, Matrix, SlotSource
from reshard.model.tensor import Extent, Tensor
from reshard.storage.base import Upload
from reshard.units import ceil_div

_MANY_LANES = 256


@dataclass(frozen=True, eq=False)
class Move:
    """One table, or one slot of it, on its way into a stored matrix."""

    label: str
    shape: Shape
    kept_rows: int
    contents: SlotSource
    source_layout: TableLayout | None
    lookups: tuple[Tensor, ...]
    """Maps from row to row, applied in order, that lead to the source's logical row."""
    target: Tensor
    target_layout: TableLayout
    checks: bool = False
    """Whether it also reads the source's padding, and checksums all that it reads."""
    row_index: Tensor | None = None
    """The one of `lookups` that the source itself stores. Only the others may call for new rows."""

    @classmethod
    def of(cls, table: EditedTable, slot: str, target: Tensor, layout: TableLayout) -> Move:
        contents = table.contents[slot]
        source = table.source if contents.source else None
        lookups = (table.row_map, source.row_index) if source else ()
        return cls(
            label=f"table {table.name!r}" + ("" if slot == PARAMETERS else f", slot {slot!r}"),
            shape=table.shape,
            kept_rows=table.kept_rows if source else 0,
            contents=contents,
            source_layout=source.layout if source else None,
            lookups=tuple(lookup for lookup in lookups if lookup),
            target=target,
            target_layout=layout,
            row_index=source.row_index if source else None,
        )

    @property
    def in_order(self) -> TableLayout | None:
        """The source's layout, if row r comes from its row r."""
        return None if self.lookups else self.source_layout

    @property
    def nbytes(self) -> int:
        return self.target_layout.padded_shape[0] * self.target.row_bytes

    @property
    def swept_rows(self) -> int:
        source_rows = self.in_order.padded_shape[0] if self.checks and self.in_order else 0
        return max(source_rows, self.target_layout.padded_shape[0])

    def widest_stride(self, target_classes: int) -> int:
        """Rows that differ modulo this share neither a source core nor a class of target cores."""
        return math.gcd(self.in_order.cores if self.in_order else 0, target_classes)

    def lanes(self, stride: int) -> int:
        """Over how many cores a class is spread, on the side that has more."""
        return max(self.target_layout.cores, self.in_order.cores if self.in_order else 1) // stride

    def period(self, stride: int) -> int:
        """After this many rows of a class, every source and target core has had its equal share."""
        source_cores = self.in_order.cores if self.in_order else stride
        return math.lcm(source_cores, self.target_layout.cores) // stride


Moves = Mapping[Matrix, Sequence[Move]]
"""The moves that fill each matrix, in the order in which their tables lie."""


@dataclass(frozen=True, slots=True)
class Sweep:
    """Moves the logical rows `residue + stride * j`, for each residue and j in [start, stop)."""

    move: Move
    stride: int
    residues: range
    start: int
    stop: int
    cores: range | None = None
    """If given, only these target cores are written."""
    checks: bool = True
    """False where another sweep checksums the same source rows."""

    @property
    def is_whole(self) -> bool:
        """Whether it does all that its move asks."""
        rows = len(self.residues) * (self.stop - self.start)
        every_class = len(self.residues) == self.stride and self.cores is None
        return every_class and self.checks and not self.start and rows >= self.move.swept_rows

    @property
    def nbytes(self) -> int:
        """Roughly what it writes."""
        share = len(self.cores) / (self.move.target_layout.cores / self.stride) if self.cores else 1
        rows = len(self.residues) * (self.stop - self.start)
        return math.ceil(rows * self.move.target.row_bytes * min(1, share))


def sweeps_to_cores(move: Move, cores: range) -> list[Sweep]:
    """The sweeps that fill these cores of the target, and check nothing."""
    layout = move.target_layout
    stride = move.widest_stride(layout.cores)
    stop = ceil_div(layout.padded_shape[0], stride)
    residues = sorted({(core - layout.rotation) % stride for core in cores})
    return [Sweep(move, stride, range(r, r + 1), 0, stop, cores, checks=False) for r in residues]


@dataclass(frozen=True, slots=True)
class Transfer:
    """Reads bytes [start, stop) of an extent, to check them, to copy them, or both."""

    source: Extent
    start: int
    stop: int
    target: Extent | None
    checks: bool

    @property
    def nbytes(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True, slots=True)
class Put:
    """Writes given bytes, or bytes rendered from the checksums of `parts`."""

    target: Extent
    data: bytes | Callable[[Mapping[int, int]], bytes]
    parts: Mapping[int, Extent] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return self.target.size


Step = Sweep | Transfer | Put


@dataclass(frozen=True)
class Task:
    steps: Sequence[Step]
    uploads: Mapping[str, Upload] = field(default_factory=dict)
    """The objects that it alone writes, front to back."""

    @property
    def nbytes(self) -> int:
        return sum(step.nbytes for step in self.steps)

    @property
    def upload_bytes(self) -> int:
        return sum(upload.buffer_bytes for upload in self.uploads.values())


@dataclass(frozen=True)
class Phase:
    """Tasks that may run in any order, once the phases before have finished."""

    files: Sequence[OutputFile]
    tasks: Sequence[Task]
    checked: Sequence[Extent]
    """The stored extents whose checksums the tasks add up."""
    trailers: Sequence[Put] = ()
    """Written once all the tasks are done."""
    scratch: bool = False
    """Whether only a later phase needs the files."""

    @cached_property
    def scatters(self) -> bool:
        """Whether it writes to so many cores at once that each write is short."""
        sweeps = (step for task in self.tasks for step in task.steps if isinstance(step, Sweep))
        return any(s.move.target_layout.cores // s.stride > _MANY_LANES for s in sweeps)


@dataclass(frozen=True)
class Plan:
    phases: Sequence[Phase]
    moves: Sequence[Move] = ()
    """What the phases achieve together, as if in one pass."""

    @property
    def nbytes(self) -> int:
        return sum(task.nbytes for phase in self.phases for task in phase.tasks)

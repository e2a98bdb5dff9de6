"""The records that a plan is made of. Running a task twice writes the same bytes twice."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import Shape, TableLayout
from reshard.model.output import OutputFile
from reshard.model.target import EditedTable, Matrix, SlotSource
from reshard.model.tensor import Extent, Tensor
from reshard.storage.base import Upload

if TYPE_CHECKING:
    from reshard.plan.steps import ExtentSpan, Step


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
    """Whether it also reads the source's padding, and checksums all that it reads in order."""
    row_index: Tensor | None = None
    """The one of `lookups` that the source itself stores. Only the others may call for new rows."""
    table: str = ""
    """The table's embedding and name, under which a run adds up its rounding error."""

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
            table=table.full_name,
        )

    @property
    def in_order(self) -> TableLayout | None:
        """The source's layout, if row r comes from its row r."""
        return None if self.lookups else self.source_layout

    @property
    def decodes(self) -> bool:
        """Whether it reads a compressed source in order."""
        return bool(self.in_order and self.contents.source and self.contents.source.packed)

    @cached_property
    def kept_width(self) -> int:
        """How many columns come from the source. Any others are new."""
        if self.contents.repeats_column or not self.source_layout:
            return self.shape[1]
        return min(self.shape[1], self.source_layout.shape[1])

    @property
    def always_needs_ids(self) -> bool:
        """Whether even a stored row needs its id: to seed new columns, or to be refused by it."""
        return self.kept_width < self.shape[1] or bool(self.contents.coding)

    @cached_property
    def keeps_row_format(self) -> bool:
        """Whether a stored row has the same dtype and width on both sides."""
        source, target = self.contents.source, self.target
        if self.contents.coding:
            return False
        return bool(source and (source.dtype, source.shape[1]) == (target.dtype, target.shape[1]))

    @property
    def source_row_bytes(self) -> int:
        return self.contents.source.row_bytes if self.contents.source else 0

    @property
    def nbytes(self) -> int:
        return self.target_layout.padded_shape[0] * self.target.row_bytes

    @property
    def swept_rows(self) -> int:
        """How many logical rows it passes over, padding included."""
        source_rows = self.in_order.padded_shape[0] if self.checks and self.in_order else 0
        return max(source_rows, self.target_layout.padded_shape[0])

    def widest_stride(self, target_classes: int) -> int:
        """Returns the most residue classes that share no source core and no target class."""
        return math.gcd(self.in_order.cores if self.in_order else 0, target_classes)

    def lanes(self, stride: int) -> int:
        """Returns over how many cores a residue class is spread, on the side that has more."""
        return max(self.target_layout.cores, self.in_order.cores if self.in_order else 1) // stride

    def alignment(self, stride: int, rows: int) -> int:
        """Returns the multiple at which a residue class may be cut into parts of about `rows`.

        A cut always gives every target core an equal share, and every source core too if it can.
        """
        target_cores = self.target_layout.cores
        period = math.lcm(self.in_order.cores if self.in_order else 1, target_cores) // stride
        return period if period <= rows else target_cores // stride


Moves = Mapping[Matrix, Sequence[Move]]
"""The moves that fill each matrix, in the order in which their tables lie."""


@dataclass(frozen=True)
class Task:
    """Steps that one worker runs in order. `plan.budget` sets its share of the memory."""

    steps: Sequence[Step]
    upload_sets: Sequence[Mapping[str, Upload]] = ()
    """The files that it alone writes, front to back. It finishes each set before the next."""
    decoders: int = 0
    """How many places of compressed chunks it reads side by side, at most."""
    decoder_bytes: int = 0
    """The memory that those decoders take."""
    step_bytes: int = 0
    """The memory for the buffers of a step."""
    reader_bytes: int = 0
    """The memory for reading scattered or strided rows."""
    window_bytes: int = 0
    """How much to fetch from a distant store at a time, ahead of the steps. 0 means nothing."""

    @cached_property
    def nbytes(self) -> int:
        return sum(step.nbytes for step in self.steps)

    @property
    def uploads(self) -> dict[str, Upload]:
        return {path: upload for some in self.upload_sets for path, upload in some.items()}

    @property
    def upload_bytes(self) -> int:
        sizes = (sum(upload.buffer_bytes for upload in some.values()) for some in self.upload_sets)
        return max(sizes, default=0)

    def reads(self) -> Iterator[ExtentSpan]:
        """Yields what it will read, in order, as far as that can be foreseen."""
        for step in self.steps:
            yield from step.reads(self.step_bytes)


@dataclass(frozen=True)
class Phase:
    """Tasks that may run in any order, once the phases before have finished."""

    files: Sequence[OutputFile]
    tasks: Sequence[Task]
    workers: int
    scratch: bool = False
    """Whether only a later phase needs the files."""
    scatters: bool = False
    """Whether it writes to so many cores at once that each write is short."""


@dataclass(frozen=True)
class Plan:
    phases: Sequence[Phase]
    checked: Sequence[Extent] = ()
    """The extents whose checksums the tasks add up as they read."""
    moves: Sequence[Move] = ()
    """What the phases achieve together, as if in one pass."""
    scratch_reasons: Sequence[str] = ()
    """Sentences that say why it needs scratch files."""

    @property
    def nbytes(self) -> int:
        return sum(task.nbytes for phase in self.phases for task in phase.tasks)

    @property
    def workers(self) -> int:
        return max(phase.workers for phase in self.phases)

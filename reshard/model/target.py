"""The tables that are to be written, and the stacks that will hold them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import Shape, TableLayout
from reshard.layout.topology import Topology
from reshard.model.checkpoint import IdLimits, Table
from reshard.model.followers import Follower, Role
from reshard.model.keys import KeyList
from reshard.model.quantizers import Coding, PartFormat
from reshard.model.tensor import Array, Tensor, numpy_dtype


@dataclass(frozen=True)
class Initializer:
    """How new rows are filled. Each cell depends only on these fields and its own position."""

    kind: Literal["constant", "normal", "truncated_normal", "row"]
    value: float = 0.0
    """The constant, or the standard deviation."""
    seed: int = 0
    row: tuple[float, ...] = ()


@dataclass(frozen=True)
class SlotSource:
    """What goes into the table itself, or into one of its slots."""

    source: Tensor | None
    dtype: str
    new_rows: Initializer
    padding: float = 0.0
    floor: float = 0.0
    """What a zero becomes."""
    scale: float = 1.0
    """What each cell is multiplied by, once it has its dtype."""
    repeats_column: bool = False
    """Whether the source has a single column, whose value fills the row."""
    coding: Coding | None = None
    """How the finished float32 rows are quantized, if they are."""

    def stored_as(self, width: int) -> PartFormat:
        """Returns the dtype and the width that rows of this width are written with."""
        return self.coding.format(width) if self.coding else PartFormat(self.dtype, width)


@dataclass(frozen=True, eq=False)
class EditedTable:
    """A logical table after the edits. Row i is the source's `row_map[i]`, or else its row i, for
    i below `kept_rows`. Later rows, and those mapped from -1, are new."""

    embedding: str
    name: str
    shape: Shape
    source: Table | None
    kept_rows: int
    contents: Mapping[str, SlotSource]
    row_map: Tensor | None = None
    replaces: Table | None = None
    """The table of the base checkpoint whose place it takes."""
    followers: Mapping[str, Follower] = field(default_factory=dict)
    """Those of the source that come along, by the key that each has in the base."""
    rekeying: Rekeying | None = None
    """Present if keys, on either side, have decided its rows."""
    ignores_new_rows: bool = False
    """Whether a comparison passes over the rows that are mapped from -1, since no id has them."""

    @property
    def ids_change(self) -> bool:
        """Whether any id gets another row than in the source, is new, or is gone."""
        return self.may_have_new_rows or not self.source or self.source.shape[0] != self.shape[0]

    @property
    def full_name(self) -> str:
        return f"{self.embedding}:{self.name}"

    @property
    def coding(self) -> Coding | None:
        return self.contents[PARAMETERS].coding

    @property
    def expands_rowwise(self) -> bool:
        return any(contents.repeats_column for contents in self.contents.values())

    def moves_to(self, layout: TableLayout) -> bool:
        """Whether any row lies elsewhere in this layout than in the source's."""

        def place(each: TableLayout) -> object:
            return each.cores, each.shape[0], each.stack_shape, each.offset, each.rotation

        return self.ids_change or not self.source or place(self.source.layout) != place(layout)

    def shape_of(self, follower: Follower) -> tuple[int, ...]:
        """Returns the shape that a follower of the source has after the edits."""
        assert self.source
        shape = list(follower.tensor.shape)
        if follower.tensor.shape == self.source.shape and follower.role is not Role.WEIGHTS:
            return self.shape
        if follower.axis is not None and self.source.shape[0]:
            shape[follower.axis] = shape[follower.axis] // self.source.shape[0] * self.shape[0]
        return tuple(shape)

    @property
    def may_have_new_rows(self) -> bool:
        return self.row_map is not None or self.kept_rows < self.shape[0]

    @property
    def is_widened(self) -> bool:
        return self.source is not None and self.source.shape[1] < self.shape[1]

    @property
    def slots(self) -> list[str]:
        return sorted(set(self.contents) - {PARAMETERS})


@dataclass(frozen=True)
class StackingHints:
    """What the user knows of the job, to correct a prediction. Tables go by their new names."""

    no_stacking: bool = False
    stacks: Sequence[Sequence[str]] = ()
    batch_size: int | None = None
    first_table: str | None = None
    library_version: tuple[int, int] | None = None


@dataclass(frozen=True, eq=False)
class Stack:
    """Tables that share their stored matrices. An unsharded table is a stack of its own."""

    embedding: str
    members: Sequence[tuple[EditedTable, TableLayout]]
    """In the order in which they lie."""
    id_limits: IdLimits | None = None
    """Measured from `--ids`, for a format that stores limits."""

    @property
    def tables(self) -> list[EditedTable]:
        return [table for table, _ in self.members]

    @property
    def first(self) -> EditedTable:
        """The only table of an unsharded stack. All the tables of a stack have the same slots."""
        return self.members[0][0]

    @property
    def layouts(self) -> list[TableLayout]:
        return [layout for _, layout in self.members]

    @property
    def name(self) -> str:
        return self.members[0][1].stack

    @property
    def topology(self) -> Topology | None:
        return self.members[0][1].topology

    @property
    def matrices(self) -> list[Matrix]:
        """PARAMETERS first, then each slot."""
        table, layout = self.members[0]
        (rows, width), matrices = layout.stack_shape, []
        for slot in (PARAMETERS, *table.slots):
            stored = table.contents[slot].stored_as(width)
            shape = rows, stored.width
            matrices.append(
                Matrix(self.embedding, self.name, slot, stored.dtype, shape, layout.topology)
            )
        return matrices


def tables_in(stacks: Iterable[Stack]) -> list[EditedTable]:
    return [table for stack in stacks for table in stack.tables]


@dataclass(frozen=True)
class Matrix:
    """One stored 2-D array of the target: a stack, or a slot of it."""

    embedding: str
    stack: str
    slot: str
    dtype: str
    shape: Shape
    topology: Topology | None

    @property
    def cores(self) -> int:
        return self.topology.cores if self.topology else 1

    @property
    def itemsize(self) -> int:
        return numpy_dtype(self.dtype).itemsize

    @property
    def row_bytes(self) -> int:
        return self.shape[1] * self.itemsize

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.row_bytes


@dataclass(frozen=True)
class RowCounts:
    """What a row map or a new vocabulary does to a table."""

    table: str
    kept: int
    new: int
    dropped: int


@dataclass(frozen=True, eq=False)
class Rekeying:
    """What becomes of a table's keys."""

    keys: KeyList
    """Those that the target gets, each with its new row."""
    counts: RowCounts
    is_vocabulary: bool = False
    """Whether the keys go into a file beside the result, which cannot store them itself."""
    ordered_by: tuple[str, str, int] | None = None
    """The file of `--tokens`, its digest and its reserved rows, if the rows are in that order."""
    buffers: Mapping[str, Array] = field(default_factory=dict)
    """The values of the target's collision module, by name."""
    faults: Sequence[str] = ()
    """What is wrong with the collision module of a result that is being verified."""

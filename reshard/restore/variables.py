"""A variable of a running job, and where in the checkpoint it gets its rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from reshard.model.checkpoint import Table
from reshard.model.job import RowSource
from reshard.model.target import EditedTable, Matrix, Stack
from reshard.model.tensor import Tensor
from reshard.resolve.follower_moves import FollowerMove


@dataclass(frozen=True, eq=False)
class Variable:
    """One variable of the job: a stack, or a slot of it."""

    stack: Stack
    matrix: Matrix
    initializers: Mapping[str, RowSource]
    """The job's own initializer of each table whose new rows come from it."""
    left_alone: frozenset[str] = frozenset()
    """The tables that keep their present values, if the job has any."""

    @classmethod
    def of_follower(cls, move: FollowerMove) -> Variable:
        stack = move.stack
        return cls(stack, stack.matrices[0], {})

    @property
    def slot(self) -> str:
        return self.matrix.slot

    @property
    def sources(self) -> list[Tensor]:
        return list(dict.fromkeys(tensor for tensor, _ in self.draws))

    @property
    def draws(self) -> list[tuple[Tensor, Table]]:
        """Each stored tensor that it takes rows from, with the table of those rows."""
        return [
            (tensor, table.source)
            for table, _ in self.stack.members
            if (tensor := table.contents[self.slot].source) and table.source
        ]

    def keeps_values_of(self, table: EditedTable) -> bool:
        """Returns whether nothing is stored for a table, and the job's own values serve for it."""
        is_jobs = table.name in self.initializers or table.name in self.left_alone
        return is_jobs and table.contents[self.slot].source is None

    @property
    def changes(self) -> bool:
        """Whether the restore has values for it, where the job initializes its variables itself."""
        return not all(self.keeps_values_of(table) for table, _ in self.stack.members)

    @property
    def stored_as_is(self) -> bool:
        """Whether the framework's own restore would give just the right values."""
        stored = [(table.layout, tensor.dtype) for tensor, table in self.draws]
        wanted = [(layout, self.matrix.dtype) for layout in self.stack.layouts]
        tables = [table for table, _ in self.stack.members]
        edited = any(t.may_have_new_rows or t.contents[self.slot].floor for t in tables)
        return stored == wanted and not edited

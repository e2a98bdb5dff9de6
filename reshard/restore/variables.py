"""The variables of a running job, and where in the checkpoint each gets its rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reshard.errors import RefusedError
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.target import Matrix, Stack
from reshard.model.tensor import Tensor
from reshard.resolve.job import JobTable, RowSource, for_tables, resolve_job
from reshard.resolve.means import with_means
from reshard.resolve.request import Request
from reshard.units import GIB

DEFAULT_MEMORY = 4 * GIB


@dataclass(frozen=True, eq=False)
class Variable:
    """One variable of the job: a stack, or a slot of it."""

    stack: Stack
    matrix: Matrix
    initializers: Mapping[str, RowSource]
    """By table. Where there is one, it overwrites the rows that are new."""

    @property
    def slot(self) -> str:
        return self.matrix.slot

    @property
    def sources(self) -> list[Tensor]:
        return list(dict.fromkeys(tensor for tensor, _ in self.draws))

    @property
    def draws(self) -> list[tuple[Tensor, Table]]:
        """Each stored table that it takes rows from, after the tensor that holds them."""
        return [
            (tensor, table.source)
            for table, _ in self.stack.members
            if (tensor := table.contents[self.slot].source) and table.source
        ]

    @property
    def stored_as_is(self) -> bool:
        """Whether the framework's own restore would give just the right values."""
        stored = [(table.layout, tensor.dtype) for tensor, table in self.draws]
        tables = [table for table, _ in self.stack.members]
        edited = any(t.may_have_new_rows or t.contents[self.slot].floor for t in tables)
        return not edited and stored == [(at, self.matrix.dtype) for at in self.stack.layouts]


def find_variables(
    stored: Sequence[Table],
    job: Sequence[JobTable],
    request: Request,
    where: str,
    source_starts_at_zero: bool = False,
) -> tuple[list[Variable], list[str]]:
    """Those of one embedding, and the warnings. `where` opens every message."""
    try:
        stacks, changes = resolve_job(
            stored, job, for_tables(request, stored), source_starts_at_zero
        )
    except RefusedError as error:
        raise RefusedError(f"{where}: {error}") from error
    initializers = {table.layout.name: table.initializers for table in job}
    chosen = {
        *request.edits.slot_init,
        *([PARAMETERS] if request.given & {"--init", "--seed"} else []),
    }

    def variable(stack: Stack, matrix: Matrix) -> Variable:
        # The new rows of a mapped table are scattered, and come from the request's initializer.
        own = {
            t.name: initializers[t.name].get(matrix.slot) for t, _ in stack.members if not t.row_map
        }
        kept = {name: make for name, make in own.items() if make and matrix.slot not in chosen}
        return Variable(stack, matrix, kept)

    variables = [variable(s, matrix) for s in with_means(stacks) for matrix in s.matrices]
    return variables, [f"{where}: {change}" for change in changes]

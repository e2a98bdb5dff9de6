"""Pairs the job's tables with the stored ones. What the model changed is told, or refused."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from reshard.adapter import renames
from reshard.adapter.job import JobTable
from reshard.errors import RefusedError, listing
from reshard.layout import optimizers
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import by_stack
from reshard.model.checkpoint import Table
from reshard.model.target import EditedTable, Initializer, SlotSource, Stack
from reshard.model.tensor import Tensor
from reshard.units import GIB

DEFAULT_MEMORY = 4 * GIB
DTYPE = "float32"


@dataclass(frozen=True)
class Options:
    rename: Mapping[str, str] = field(default_factory=dict)
    allow_shrink: bool = False
    memory: int = DEFAULT_MEMORY


@dataclass(frozen=True, eq=False)
class Variable:
    """One variable of the job: a stack, or a slot of it."""

    stack: Stack
    slot: str
    job: Mapping[str, JobTable]

    @property
    def sources(self) -> list[Tensor]:
        found = (table.contents[self.slot].source for table, _ in self.stack.members)
        return list(dict.fromkeys(filter(None, found)))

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
        stored = [(table.layout, tensor.dtype) for tensor, table in self.draws]
        return stored == [(layout, DTYPE) for layout in self.stack.layouts]


def match(
    stored: Sequence[Table], job: Sequence[JobTable], options: Options, where: str
) -> tuple[list[Variable], list[str]]:
    """The job's variables, and the warnings. `where` opens every message."""
    matcher = _Matcher(options, where)
    by_name = {table.layout.name: table for table in job}
    shapes = {name: table.layout.shape for name, table in by_name.items()}
    sources = renames.by_job_name(stored, shapes, options.rename, where, matcher.warnings)
    edited = {name: matcher.edit(table, sources.get(name)) for name, table in by_name.items()}
    used = set(sources.values())
    if unread := [table.name for table in stored if table not in used]:
        matcher.warnings.append(
            f"the job has no table {listing(unread)}, so what is stored for it is left unread. "
            "If it has a new name, say so with reshard.register(rename={OLD: NEW})."
        )
    variables = []
    for layouts in by_stack(table.layout for table in job).values():
        stack = Stack("", [(edited[layout.name], layout) for layout in layouts])
        variables += [Variable(stack, matrix.slot, by_name) for matrix in stack.matrices]
    return variables, [f"{where}: {warning}" for warning in matcher.warnings]


class _Matcher:
    def __init__(self, options: Options, where: str) -> None:
        self.options, self.where = options, where
        self.warnings: list[str] = []

    def edit(self, table: JobTable, source: Table | None) -> EditedTable:
        layout = table.layout
        if source:
            self._compare_shapes(table, source)
            carried = self._carried(table, source)
        else:
            self.warnings.append(f"table {layout.name!r} is not stored, and starts fresh.")
            carried = {}
        contents = {slot: _contents(table, slot, carried.get(slot)) for slot in table.initializers}
        kept_rows = min(layout.shape[0], source.shape[0]) if source else 0
        return EditedTable("", layout.name, layout.shape, source, kept_rows, contents)

    def _compare_shapes(self, table: JobTable, source: Table) -> None:
        (rows, width), (stored_rows, stored_width) = table.layout.shape, source.shape
        name = table.layout.name
        if width != stored_width:
            raise RefusedError(
                f"{self.where}: table {name!r} is stored with width {stored_width}, but the job's "
                f"has width {width}. Use the stored width, or give the table a new name to start "
                "it fresh."
            )
        if rows < stored_rows and not self.options.allow_shrink:
            raise RefusedError(
                f"{self.where}: table {name!r} is stored with {stored_rows:,} rows, but the job's "
                f"has {rows:,}. To drop the last ones, call reshard.register(allow_shrink=True)."
            )
        if rows != stored_rows:
            fate = (
                "New rows come from its initializer" if rows > stored_rows else "The rest is lost"
            )
            self.warnings.append(
                f"table {name!r} is stored with {stored_rows:,} rows and now has {rows:,}. {fate}."
            )

    def _carried(self, table: JobTable, source: Table) -> dict[str, Tensor]:
        name, slots = table.layout.name, table.initializers.keys() - {PARAMETERS}
        optimizer, shared = optimizers.identify(slots), slots & set(source.slots)
        if optimizer and optimizers.identify(source.slots):
            shared = optimizers.shared_slots(source.slots, optimizer)
        if fresh := sorted(slots - shared):
            self.warnings.append(f"slot {listing(fresh)} of table {name!r} starts fresh.")
        if unread := sorted(set(source.slots) - shared):
            self.warnings.append(
                f"stored slot {listing(unread)} of table {name!r} is left unread: the job's "
                "optimizer has no use for it."
            )
        return {slot: source.tensors[slot] for slot in (PARAMETERS, *shared)}


def _contents(table: JobTable, slot: str, source: Tensor | None) -> SlotSource:
    """The job's initializer, where there is one, overwrites the new rows afterwards."""
    initializer = table.initializers[slot]
    if slot == PARAMETERS:
        usual = Initializer("truncated_normal", 1 / math.sqrt(max(1, table.layout.shape[1])))
        return SlotSource(source, DTYPE, usual if initializer is None else Initializer("constant"))
    value = getattr(initializer, "value", None)
    if not isinstance(value, int | float):
        value = optimizers.tensorflow_initial_value(slot, table.initializers)
    return SlotSource(source, DTYPE, Initializer("constant", value), padding=value)

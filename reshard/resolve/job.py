"""Resolves a restore. The job's own tables imply the edits that a conversion would be given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from reshard.errors import RefusedError, listing
from reshard.layout import optimizers
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Table
from reshard.model.names import Names
from reshard.model.target import EditedTable, Stack
from reshard.model.tensor import Array
from reshard.resolve.contents import TargetRules, chosen_slots, stored_slots, with_contents
from reshard.resolve.edits import apply_edits, resized
from reshard.resolve.matching import make_stacks
from reshard.resolve.renames import applicable_renames
from reshard.resolve.request import Edits, Request
from reshard.resolve.row_maps import count_rows

_MOST_TOLD = 8

Value = TypeVar("Value")
RowSource = Callable[[range], Array]
"""Gives these rows of a fresh table, at least as wide as the table."""


@dataclass(frozen=True)
class JobTable:
    """A table of a running job."""

    layout: TableLayout
    slots: Mapping[str, float] = field(default_factory=dict)
    """The initial value of each."""
    initializers: Mapping[str, RowSource] = field(default_factory=dict)
    """The job's own way to make new rows of PARAMETERS or of a slot, where it has one."""
    dtype: str = "float32"
    has_epsilon: bool = False
    """Whether its Adagrad can take a zero accumulator on SparseCore."""


def for_tables(request: Request, stored: Sequence[Table]) -> Request:
    """Without the edits for other tables: one registration serves every embedding of a job."""
    names, edits = Names(stored), request.edits

    def ours(by_label: Mapping[str, Value]) -> dict[str, Value]:
        return {label: value for label, value in by_label.items() if names.get(label)}

    narrowed = replace(
        edits,
        drop=list(filter(names.get, edits.drop)),
        row_map=ours(edits.row_map),
        vocab=ours(edits.vocab),
        resize=ours(edits.resize),
        widen=ours(edits.widen),
    )
    return replace(request, edits=narrowed)


def resolve_job(
    stored: Sequence[Table], job: Sequence[JobTable], request: Request, source_starts_at_zero: bool
) -> tuple[list[Stack], list[str]]:
    """The stacks of one embedding of the job, and a warning for each kind of change."""
    shapes, warnings = {table.layout.name: table.layout.shape for table in job}, list[str]()
    renames = applicable_renames(stored, shapes, request.edits.rename, warnings)
    # A name that another table takes over has lost its old meaning.
    replaced = [t.name for t in stored if t.name in renames.values() and t.name not in renames]
    edits = replace(request.edits, rename=renames, drop=[*request.edits.drop, *replaced], add={})
    resizes = {t.name for t in map(Names(stored).get, edits.resize) if t}
    edited = {table.name: table for table in apply_edits(stored, edits)}
    placed = []
    for wanted in job:
        name, shape = wanted.layout.name, wanted.layout.shape
        table = edited.get(name) or EditedTable("", name, shape, None, 0, {})
        if table.source and table.source.name in resizes and table.shape[0] != shape[0]:
            raise RefusedError(
                f"resize= gives table {name!r} {table.shape[0]:,} rows, but the job's has "
                f"{shape[0]:,}."
            )
        _require_fit(table, wanted.layout, request.allow_shrink)
        table = replace(resized(table, shape[0]), embedding="")
        placed.append((_filled(table, wanted, edits, source_starts_at_zero), wanted.layout))
    return make_stacks(placed), warnings + _changes(stored, [table for table, _ in placed])


def _require_fit(table: EditedTable, layout: TableLayout, allow_shrink: bool) -> None:
    (rows, width), (stored_rows, stored_width) = layout.shape, table.shape
    if width != stored_width:
        raise RefusedError(
            f"table {table.name!r} is stored with width {stored_width}, but the job's has width "
            f"{width}. Use the stored width, or give the table a new name to start it fresh."
            + f" widen={{{table.name!r}: {width}}} adds columns."
            * (width > stored_width)
        )
    if table.row_map and rows != stored_rows:
        raise RefusedError(
            f"the row map or vocabulary of table {table.name!r} gives {stored_rows:,} rows, but "
            f"the job's has {rows:,}. If its last rows are meant to differ, say so with resize=."
        )
    if rows < stored_rows and not allow_shrink:
        raise RefusedError(
            f"table {table.name!r} is stored with {stored_rows:,} rows, but the job's has "
            f"{rows:,}. To drop the last ones, pass allow_shrink=True."
        )


def _filled(
    table: EditedTable, wanted: JobTable, edits: Edits, starts_at_zero: bool
) -> EditedTable:
    stored = stored_slots(table.source, edits) if table.source else []
    carried, optimizer = chosen_slots(stored, edits)[1], optimizers.identify(wanted.slots)
    if optimizer and optimizers.identify(stored):
        carried &= optimizers.shared_slots(stored, optimizer)
    sharded = wanted.layout.topology is not None
    rules = TargetRules(
        initial_value=lambda slot, _: wanted.slots[slot],
        sharded=sharded,
        wants_float32=True,
        lacks_epsilon=sharded and not wanted.has_epsilon,
        source_starts_at_zero=starts_at_zero,
    )
    # The job's dtype is consent to round to it.
    table = with_contents(
        table, list(wanted.slots), carried, replace(edits, dtype="float32"), rules
    )
    weights = replace(table.contents[PARAMETERS], dtype=wanted.dtype)
    return replace(table, contents={**table.contents, PARAMETERS: weights})


def _changes(stored: Sequence[Table], tables: Sequence[EditedTable]) -> list[str]:
    kinds: dict[str, list[str]] = {}

    def note(ending: str, change: str) -> None:
        kinds.setdefault(ending, []).append(change)

    for table in tables:
        old, subject = table.source, f"table {table.name!r}"
        if old is None:
            note("Nothing was restored there", f"{subject} is not stored, and starts fresh")
            continue
        sizes = f"{subject} is stored with {old.shape[0]:,} rows and now has {table.shape[0]:,}"
        if table.row_map:
            counts = count_rows(table, old, table.row_map)
            note(
                "Take that edit out once the job has saved, or it would be applied again",
                f"the rows of {subject} are mapped: {counts.kept:,} kept, {counts.new:,} new and "
                f"{counts.dropped:,} dropped",
            )
        elif table.shape[0] > old.shape[0]:
            note("New rows come from the initializer", sizes)
        elif table.shape[0] < old.shape[0]:
            note("The rest is lost", sizes)
        if table.is_widened:
            note("New columns come from init=", f"{subject} is widened from {old.shape[1]} columns")
        expands = any(contents.repeats_column for contents in table.contents.values())
        if expands:
            note("Later updates differ", f"the row-wise state of {subject} is expanded")
        foreign = [] if expands else list(old.foreign_state)
        used = {contents.source for contents in table.contents.values()}
        if fresh := [slot for slot in table.slots if not table.contents[slot].source]:
            note("No stored slot fits", f"slot {listing(fresh)} of {subject} starts fresh")
        if unread := [s for s in old.slots if old.tensors[s] not in used] + foreign:
            change = f"stored slot {listing(unread)} of {subject} is left unread"
            note("The job's optimizer has no use for it", change)
        if any(contents.floor for contents in table.contents.values()):
            change = f"any zero accumulators of {subject} are raised to a floor"
            note("SparseCore would divide by them", change)
    sources = {table.source for table in tables}
    if unread := [table.name for table in stored if table not in sources]:
        change = f"the job has no table {listing(unread)}, so what is stored for it is left unread"
        note("If it has a new name, say so with rename={OLD: NEW}", change)
    return [f"{_first_few(changes)}. {ending}." for ending, changes in kinds.items()]


def _first_few(changes: Sequence[str]) -> str:
    more = [f"and so for {len(changes) - _MOST_TOLD:,} more"] if changes[_MOST_TOLD:] else []
    return "; ".join([*changes[:_MOST_TOLD], *more])

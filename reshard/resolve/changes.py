"""Reads the report's sentences off the resolved tables, so that it claims only what is done."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.names import Names
from reshard.model.target import EditedTable, Remarks
from reshard.resolve.request import Edits
from reshard.resolve.row_maps import count_new_rows


def note_changes(
    before: Sequence[Table], after: Sequence[EditedTable], edits: Edits, remarks: Remarks
) -> None:
    names, kept = Names(before), {table.source for table in after}
    for old in before:
        if old not in kept:
            remarks.changes.append(f"Dropped table {names.label(old)!r} and its slots.")
    for table in after:
        if table.source:
            remarks.changes += _of_rows(table, table.source, names.label(table.source))
        else:
            rows, width = table.shape
            remarks.changes.append(f"Added table {table.name!r} of {rows:,} x {width}.")
        remarks.changes += _of_values(table)
        if table.may_have_new_rows:
            _note_new_rows(table, edits, remarks)


def _of_rows(table: EditedTable, old: Table, label: str) -> Iterator[str]:
    rows = old.shape[0]
    if table.row_map:
        rows, new = table.row_map.shape[0], count_new_rows(table.row_map, old)
        yield (
            f"Mapped the {old.shape[0]:,} rows of table {old.name!r} to {rows:,}, of which "
            f"{new:,} are new. Rows that the map does not name are dropped."
        )
    if more := table.shape[0] - rows:
        verb = "Added" if more > 0 else "Dropped the last"
        yield f"{verb} {abs(more):,} rows of table {old.name!r}: {rows:,} to {table.shape[0]:,}."
    if table.name != old.name:
        yield f"Renamed table {label!r} to {table.name!r}."
    used = {contents.source for contents in table.contents.values()}
    for slot in old.slots:
        if old.tensors[slot] not in used:
            yield f"Dropped slot {slot!r} of table {old.name!r}."
    for state in old.foreign_state:
        yield f"Dropped the {state} of table {old.name!r}."


def _of_values(table: EditedTable) -> Iterator[str]:
    for slot, contents in table.contents.items():
        stored, subject = contents.source, f"table {table.name!r}"
        if stored and stored.dtype != contents.dtype:
            part = "" if slot == PARAMETERS else f"slot {slot!r} of "
            yield f"Cast {part}{subject} from {stored.dtype} to {contents.dtype}."
        if not stored and slot != PARAMETERS:
            yield f"Added slot {slot!r} to {subject}, filled with {contents.padding:g}."
        if contents.floor:
            yield (
                f"Raised any zero accumulators of {subject} to a floor of {contents.floor:g}, "
                "since SparseCore would divide by them."
            )


def _note_new_rows(table: EditedTable, edits: Edits, remarks: Remarks) -> None:
    if not edits.init:
        remarks.assumptions.append(
            f"New rows of table {table.name!r} come from TensorFlow's default initializer, "
            f"with seed {edits.seed} (--init, --seed)."
        )
    if edits.init == "mean" and not table.source:
        remarks.warnings.append(
            f"New table {table.name!r} has no rows to average, so it gets TensorFlow's "
            "default initializer instead of --init mean."
        )
    for slot in table.slots:
        if table.contents[slot].source and slot not in edits.slot_init:
            remarks.assumptions.append(
                f"New rows of table {table.name!r} start slot {slot!r} at "
                f"{table.contents[slot].padding:g} (--slot-init)."
            )

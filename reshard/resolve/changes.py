"""Reads the report's sentences off the resolved tables, so that it claims only what is done."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.names import Names
from reshard.model.target import EditedTable, RowCounts
from reshard.remarks import Remarks
from reshard.resolve.request import Edits
from reshard.resolve.row_maps import count_rows


def note_changes(
    before: Sequence[Table], after: Sequence[EditedTable], edits: Edits, remarks: Remarks
) -> list[RowCounts]:
    counts = {t: count_rows(t, t.source, t.row_map) for t in after if t.source and t.row_map}
    names, kept = Names(before), {table.source for table in after}
    for old in before:
        if old not in kept:
            remarks.changes.append(f"Dropped table {names.label(old)!r} and its slots.")
    for table in after:
        if table.source:
            remarks.changes += _of_rows(
                table, table.source, names.label(table.source), counts.get(table), remarks
            )
        else:
            rows, width = table.shape
            remarks.changes.append(f"Added table {table.name!r} of {rows:,} x {width}.")
        remarks.changes += _of_values(table)
        if table.may_have_new_rows or table.is_widened:
            _note_new_rows(table, edits, remarks)
    return list(counts.values())


def _of_rows(
    table: EditedTable, old: Table, label: str, counts: RowCounts | None, remarks: Remarks
) -> Iterator[str]:
    (rows, width), subject = old.shape, f"table {old.name!r}"
    if counts:
        yield (
            f"Mapped the {rows:,} rows of {subject} to {table.shape[0]:,}: {counts.kept:,} kept, "
            f"{counts.new:,} new and {counts.dropped:,} dropped."
        )
        # Vocabularies with no token in common still keep the reserved rows.
        if counts.kept * 10 < min(rows, table.shape[0]):
            remarks.warnings.append(
                f"{counts.kept:,} of the {rows:,} rows of {subject} are kept. Check its map or "
                "vocabularies."
            )
    elif more := table.shape[0] - rows:
        verb = "Added" if more > 0 else "Dropped the last"
        yield f"{verb} {abs(more):,} rows of {subject}: {rows:,} to {table.shape[0]:,}."
    if table.is_widened:
        yield f"Widened {subject} from {width} to {table.shape[1]} columns."
    if table.name != old.name:
        yield f"Renamed table {label!r} to {table.name!r}."
    used = {contents.source for contents in table.contents.values()}
    for slot in old.slots:
        if old.tensors[slot] not in used:
            yield f"Dropped slot {slot!r} of table {old.name!r}."
    for state in old.foreign_state:
        if any(contents.repeats_column for contents in table.contents.values()):
            yield f"Expanded the {state} of {subject} to a full accumulator."
            remarks.warnings.append(
                "Row-wise Adagrad state becomes a full accumulator. Each column then gathers its "
                "own gradients, so later updates differ from the old job's."
            )
        else:
            yield f"Dropped the {state} of {subject}."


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
    cells = " and ".join(["rows"] * table.may_have_new_rows + ["columns"] * table.is_widened)
    if edits.init == "mean" and table.is_widened:
        remarks.warnings.append(
            f"New columns of table {table.name!r} have no mean, and start at 0."
        )
    if not edits.init:
        remarks.assumptions.append(
            f"New {cells} of table {table.name!r} come from TensorFlow's default initializer, "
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
                f"New {cells} of table {table.name!r} start slot {slot!r} at "
                f"{table.contents[slot].padding:g} (--slot-init)."
            )

"""Reads the report's remarks off the resolved tables, so that it claims only what is done."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from reshard.errors import listing
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.followers import Role
from reshard.model.names import Names
from reshard.model.target import EditedTable, RowCounts
from reshard.remarks import Kind, Remark, Remarks, restores, state
from reshard.remarks import edits as kinds
from reshard.remarks.quantizing import QUANTIZED
from reshard.resolve.request import Edits
from reshard.resolve.row_maps import count_rows

_MOST_CASES = 8


def note_changes(
    before: Sequence[Table],
    after: Sequence[EditedTable],
    edits: Edits,
    remarks: Remarks,
    self_initializing: Container[str] = (),
) -> list[RowCounts]:
    """Adds a remark for each change, and returns what the row maps do.

    `self_initializing` names the tables whose new rows a running job makes itself.
    """
    names, kept = Names(before), {table.source for table in after}
    remarks.extend(kinds.TABLE_DROPPED(table=names.label(old)) for old in before if old not in kept)
    all_counts = []
    for table in after:
        old, has_new_rows = table.source, table.may_have_new_rows
        if table.rekeying:
            all_counts.append(table.rekeying.counts)
            has_new_rows = table.rekeying.counts.new > 0
        elif old and table.row_map:
            all_counts.append(counts := count_rows(table, old, table.row_map))
            remarks.extend(_of_row_map(table, old, counts))
            has_new_rows = counts.new > 0
        if old:
            remarks.extend(_of_shape(table, old, names.label(old)))
            remarks.extend(_of_state(table, old))
        else:
            rows, width = table.shape
            remarks.add(kinds.TABLE_ADDED(table=table.name, rows=rows, width=width))
        remarks.extend(_of_values(table))
        cells = [
            word for word, new in (("rows", has_new_rows), ("columns", table.is_widened)) if new
        ]
        if cells and table.name not in self_initializing:
            remarks.extend(_of_new_cells(table, " and ".join(cells), edits))
    return all_counts


def _of_row_map(table: EditedTable, old: Table, counts: RowCounts) -> Iterator[Remark]:
    rows, kept = table.shape[0], counts.kept
    yield kinds.ROWS_MAPPED(
        table=old.name,
        old=old.shape[0],
        rows=rows,
        kept=kept,
        new=counts.new,
        dropped=counts.dropped,
    )
    # Vocabularies with no token in common still keep the reserved rows.
    if kept * 10 < min(old.shape[0], rows):
        yield kinds.FEW_ROWS_KEPT(table=old.name, kept=kept, old=old.shape[0])


def _of_shape(table: EditedTable, old: Table, label: str) -> Iterator[Remark]:
    before, after = old.shape[0], table.shape[0]
    is_mapped = table.row_map or table.rekeying
    if after > before and not is_mapped:
        yield kinds.ROWS_ADDED(table=old.name, more=after - before, old=before, new=after)
    if after < before and not is_mapped:
        yield kinds.ROWS_DROPPED(table=old.name, fewer=before - after, old=before, new=after)
    if table.is_widened:
        yield kinds.WIDENED(table=old.name, old=old.shape[1], new=table.shape[1])
    if table.name != old.name:
        yield kinds.TABLE_RENAMED(table=label, new=table.name)


def _of_state(table: EditedTable, old: Table) -> Iterator[Remark]:
    yield from (kinds.SLOT_DROPPED(table=old.name, slot=slot) for slot in _unread_slots(table, old))
    for follower in old.followers:
        key, role = follower.tensor.key, follower.role
        if role is Role.ROWWISE and table.expands_rowwise:
            yield state.EXPANDED(table=old.name, tensor=key, role=role.value)
            yield state.EXPANSION_DIFFERS()
        elif role.is_state and follower not in table.followers.values():
            yield state.STATE_DROPPED(table=old.name, tensor=key, role=role.value)
    copies = [key for key, follower in table.followers.items() if follower.role is Role.COPY]
    computed = (Role.COPY, Role.SCALES)
    moved = [k for k, f in table.followers.items() if f.axis is not None and f.role not in computed]
    if copies:
        yield state.COPY_WRITTEN(table=table.name, tensors=copies)
    if moved and (table.ids_change or table.replaces not in (None, old)):
        yield state.FOLLOWED(table=table.name, tensors=moved)


def _unread_slots(table: EditedTable, old: Table) -> list[str]:
    used = {contents.source for contents in table.contents.values()}
    return [slot for slot in old.slots if old.tensors[slot] not in used]


def _of_values(table: EditedTable) -> Iterator[Remark]:
    for slot, contents in table.contents.items():
        stored = contents.source
        if contents.coding:
            old = stored.dtype if stored else contents.dtype
            yield QUANTIZED(table=table.name, old=old, quantizer=contents.coding.quantizer)
        elif stored and stored.dtype != contents.dtype:
            cast = kinds.CAST if slot == PARAMETERS else kinds.SLOT_CAST
            yield cast(table=table.name, slot=slot, old=stored.dtype, new=contents.dtype)
        if not stored and slot != PARAMETERS:
            yield kinds.SLOT_ADDED(table=table.name, slot=slot, value=contents.padding)
        if contents.floor:
            yield kinds.FLOOR(table=table.name, floor=contents.floor)


def _of_new_cells(table: EditedTable, cells: str, edits: Edits) -> Iterator[Remark]:
    if edits.init == "mean" and table.is_widened:
        yield kinds.NO_MEAN_OF_COLUMNS(table=table.name)
    if edits.init == "mean" and not table.source:
        yield kinds.NO_MEAN_OF_TABLE(table=table.name)
    if not edits.init:
        yield kinds.DEFAULT_INITIALIZER(table=table.name, cells=cells, seed=edits.seed or 0)
    for slot in table.slots:
        contents = table.contents[slot]
        if contents.source and slot not in edits.slot_init:
            value = contents.padding
            yield kinds.SLOT_INITIAL_VALUE(table=table.name, cells=cells, slot=slot, value=value)


def implied_by_job(
    asked: Sequence[EditedTable], after: Sequence[EditedTable], edits: Edits, path: str
) -> list[Remark]:
    """Returns a warning for each way in which a job's tables differ from the `asked` ones."""
    cases: dict[Kind, dict[str, str]] = {}
    asked_rows = {table.source: table.shape[0] for table in asked}
    for table in after:
        for kind, case in _implied_cases(table, asked_rows.get(table.source), edits):
            cases.setdefault(kind, {})[table.name] = case
    found = []
    for kind, by_table in cases.items():
        told = list(by_table.values())[:_MOST_CASES]
        more = (
            [f"and so for {len(by_table) - len(told):,} more"] if len(by_table) > len(told) else []
        )
        found.append(kind(tables=by_table, path=path, cases="; ".join([*told, *more])))
    sources = {table.source for table in after}
    if unread := [old.name for old in asked_rows if old and old not in sources]:
        found.append(restores.TABLE_UNREAD(tables=unread, path=path))
    return found


def _implied_cases(
    table: EditedTable, asked_rows: int | None, edits: Edits
) -> Iterator[tuple[Kind, str]]:
    old, subject = table.source, f"table {table.name!r}"
    if old is None:
        if table.name not in (*edits.add, *edits.drop):
            yield restores.TABLE_FRESH, f"{subject} is not stored"
        return
    if table.shape[0] != asked_rows:
        kind = restores.TABLE_GROWN if table.shape[0] > old.shape[0] else restores.TABLE_SHRUNK
        yield kind, f"{subject} is stored with {old.shape[0]:,} rows and now has {table.shape[0]:,}"
    if edits.drop_slots or edits.optimizer:
        return
    if fresh := [slot for slot in table.slots if not table.contents[slot].source]:
        yield restores.SLOT_FRESH, f"slot {listing(fresh)} of {subject} starts fresh"
    unread = _unread_slots(table, old)
    if not table.expands_rowwise:
        carried = table.followers.values()
        unread += [str(f) for f in old.followers if f.role.is_state and f not in carried]
    if unread:
        yield restores.SLOT_UNREAD, f"stored slot {listing(unread)} of {subject} is left unread"

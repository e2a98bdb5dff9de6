"""Fits the stored tables to those of a running job, whose shapes imply edits of their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from reshard.errors import RefusedError, listing
from reshard.formats.base import Format
from reshard.layout import optimizers
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import Shape, TableLayout
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.followers import Follower, Role
from reshard.model.job import Job, JobTable
from reshard.model.names import Names, expand_stars
from reshard.model.target import EditedTable
from reshard.remarks import Remarks, restores
from reshard.resolve.contents import TargetRules, chosen_slots, stored_slots, with_contents
from reshard.resolve.edits import resized
from reshard.resolve.followers import carry_into_job
from reshard.resolve.matching import Placed
from reshard.resolve.request import Edits, Request
from reshard.resolve.sources import select


def stored_for(job: Sequence[JobTable], source: Checkpoint, request: Request) -> Sequence[Table]:
    """Returns the tables of the stored embeddings that have some of the job's."""
    tables = select(source, request)
    names = Names(tables)
    renamed = set(map(names.get, expand_stars(request.edits.rename, names.by_label)))
    wanted = {table.layout.name for table in job}
    matches = [table for table in tables if table.name in wanted or table in renamed]
    if not matches:
        raise RefusedError(
            f"{source.path} has none of the job's tables, {listing(sorted(wanted))}. Its own are "
            f"{listing(names.by_label) or 'none'}. rename={{OLD: NEW}} and table= pair them up.",
            code="tables-differ",
        )
    paths = sorted({table.embedding for table in matches})
    if len({table.name for table in matches}) < len(matches):
        raise RefusedError(
            f"Several embeddings of {source.path} have the job's tables. Choose with embedding=, "
            f"from {listing(paths)}."
        )
    return matches if paths[1:] else [table for table in tables if table.embedding == paths[0]]


def applicable_edits(job: Job, request: Request, remarks: Remarks) -> Edits:
    """Leaves out the renames that do not apply, since the line may outlive its checkpoint."""
    stored, edits = job.stored, request.edits
    shapes = {table.layout.name: table.layout.shape for table in job.tables}
    by_name = {table.name: table for table in stored}
    renames = _renames_to_job(stored, shapes, expand_stars(edits.rename, by_name))
    if request.edits_until is None and (doubtful := _maybe_done(renames, by_name, shapes)):
        before = all(by_name[old].shape == shapes[new] for old, new in doubtful.items())
        after = all(by_name[new].shape == shapes[new] for new in doubtful.values())
        if before == after:
            raise RefusedError(
                f"The checkpoint and the job both have the old and the new name of "
                f"{listing(doubtful)}, so it may have been saved after the rename. Pass "
                "edits_until=STEP, with the last step that was saved before it."
            )
        if after:
            remarks.add(restores.RENAME_SKIPPED(tables=doubtful))
            renames = {old: new for old, new in renames.items() if old not in doubtful}
    # A name that another table takes over has lost its old meaning.
    displaced = [name for name in by_name if name in renames.values() and name not in renames]
    return replace(edits, rename=renames, drop=[*edits.drop, *displaced])


def with_loaded_slots_following(job: Job, edits: Edits, format: Format) -> list[Table]:
    """Returns the stored tables, with some of their slots as followers.

    Those are the slots that the job's table lacks, and that the framework loads into an optimizer.
    """
    job_slots, tables = {table.layout.name: table.slots for table in job.tables}, []
    for table in job.stored:
        own = job_slots.get(edits.rename.get(table.name, table.name), ())
        loaded = {
            slot: tensor
            for slot, tensor in table.tensors.items()
            if tensor.key in job.loads and slot != PARAMETERS and slot not in own
        }
        if loaded and not table.layout.topology:
            usual = {slot: format.initial_value(slot, loaded) for slot in loaded}
            initial = {**usual, **table.initial_values, **edits.slot_init}
            state = [Follower(t, Role.STATE, initial=initial[slot]) for slot, t in loaded.items()]
            table = replace(
                table,
                tensors={slot: t for slot, t in table.tensors.items() if slot not in loaded},
                external_slots=table.external_slots - loaded.keys(),
                followers=[*table.followers, *state],
            )
        tables.append(table)
    return tables


def job_initializes(table: EditedTable, wanted: JobTable, slot: str, edits: Edits) -> bool:
    """Returns whether the new rows of a table, or of its slot, come from the job's initializer."""
    # The new rows of a mapped table are scattered, and a job's initializer makes only runs.
    if slot not in wanted.initializers or table.row_map:
        return False
    if slot != PARAMETERS:
        return slot not in edits.slot_init
    # An average or a copy must get the same new rows, and the job's may differ at each call.
    mirrored = any(each.role in (Role.AVERAGE, Role.COPY) for each in table.followers.values())
    return not (edits.init_chosen or mirrored)


def is_left_alone(table: EditedTable, slot: str, request: Request) -> bool:
    """Returns whether a job's table, or its slot, keeps the values that it has.

    That holds for a table that takes no stored rows, unless an edit asks for fresh ones. So one
    table can be rolled back, and a layer can take its tables from several checkpoints.
    """
    edits = request.edits
    made_afresh = {label.rpartition(":")[2] for label in edits.drop} | {*edits.drop, *edits.add}
    if table.source or table.name in made_afresh:
        return False
    return bool(request.only) or not (edits.init_chosen or slot in edits.slot_init)


def _renames_to_job(
    stored: Sequence[Table], job: Mapping[str, Shape], rename: Mapping[str, str]
) -> dict[str, str]:
    """Returns the renames from a stored name to one of the job's."""
    old_names: dict[str, str] = {}
    for table in stored:
        name = rename.get(f"{table.embedding}:{table.name}", rename.get(table.name, table.name))
        name = name.removeprefix(f"{table.embedding}:")
        if (
            name in job
            and name != table.name
            and old_names.setdefault(name, table.name) != table.name
        ):
            raise RefusedError(
                f"rename= gives both {old_names[name]!r} and {table.name!r} the name {name!r}. "
                "Keep one of the two."
            )
    return {old: new for new, old in old_names.items()}


def _maybe_done(
    renames: Mapping[str, str], stored: Mapping[str, Table], job: Mapping[str, Shape]
) -> dict[str, str]:
    """Returns the renames that would also apply to a checkpoint which this very job saved."""
    found = {old: new for old, new in renames.items() if old in job and new in stored}
    # A name that is certainly being vacated still has its old meaning.
    while certain := [old for old, new in found.items() if new in renames and new not in found]:
        found = {old: new for old, new in found.items() if old not in certain}
    return found


def fit_job(
    edited: Sequence[EditedTable], job: Job, edits: Edits, allow_shrink: bool, starts_at_zero: bool
) -> list[Placed]:
    """Returns each table of the job in its layout, with the stored rows and slots that fit it."""
    by_name, placed = {table.name: table for table in edited}, []
    resized_names = {label.rpartition(":")[2] for label in edits.resize} | edits.resize.keys()
    for wanted in job.tables:
        name, shape = wanted.layout.name, wanted.layout.shape
        table = by_name.get(name) or EditedTable("", name, shape, None, 0, {})
        if table.source and table.source.name in resized_names and table.shape[0] != shape[0]:
            raise RefusedError(
                f"resize= gives table {name!r} {table.shape[0]:,} rows, but the job's has "
                f"{shape[0]:,}.",
                code="tables-differ",
            )
        _require_as_asked(wanted, edits)
        _require_fit(table, wanted.layout, allow_shrink)
        table = _filled(
            replace(resized(table, shape[0]), embedding=""), wanted, edits, starts_at_zero
        )
        placed.append((carry_into_job(table, wanted, job.loads, edits), wanted.layout))
    return placed


def _require_as_asked(wanted: JobTable, edits: Edits) -> None:
    """Raises if an edit asks for another table than the job has."""
    name, shape, asked = wanted.layout.name, wanted.layout.shape, edits.add.get(wanted.layout.name)
    if asked not in (None, shape):
        conflict = f"add= gives table {name!r} the shape {asked}, but the job's has {shape}."
    elif edits.dtype not in (None, wanted.dtype):
        conflict = (
            f"dtype= asks for {edits.dtype}, but the job's table {name!r} holds {wanted.dtype}."
        )
    elif edits.optimizer and wanted.slots and optimizers.identify(wanted.slots) != edits.optimizer:
        conflict = (
            f"optimizer= asks for {edits.optimizer}, but the job's table {name!r} has the slots "
            f"{listing(wanted.slots)}."
        )
    else:
        return
    raise RefusedError(conflict, code="tables-differ")


def _require_fit(table: EditedTable, layout: TableLayout, allow_shrink: bool) -> None:
    (rows, width), (stored_rows, stored_width) = layout.shape, table.shape
    if width != stored_width:
        widen = f" widen={{{table.name!r}: {width}}} adds columns." if width > stored_width else ""
        raise RefusedError(
            f"Table {table.name!r} is stored with width {stored_width}, but the job's has width "
            f"{width}. Use the stored width, or give the table a new name to start it fresh."
            + widen,
            code="tables-differ",
        )
    if table.row_map and rows != stored_rows:
        raise RefusedError(
            f"The row map or vocabulary of table {table.name!r} gives {stored_rows:,} rows, but "
            f"the job's has {rows:,}. If its last rows are meant to differ, say so with resize=.",
            code="tables-differ",
        )
    if rows < stored_rows and not allow_shrink:
        raise RefusedError(
            f"Table {table.name!r} is stored with {stored_rows:,} rows, but the job's has "
            f"{rows:,}. To drop the last ones, pass allow_shrink=True.",
            code="tables-differ",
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
    # The job's dtype is consent to round to it, and its own initial values come first.
    edits = replace(edits, dtype="float32", slot_init={**wanted.slots, **edits.slot_init})
    table = with_contents(table, list(wanted.slots), carried, edits, rules)
    weights = replace(table.contents[PARAMETERS], dtype=wanted.dtype)
    return replace(table, contents={**table.contents, PARAMETERS: weights})

"""Fits the stored tables to those of a running job, whose shapes imply edits of their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from reshard.errors import RefusedError, listing
from reshard.layout import optimizers
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import Shape, TableLayout
from reshard.model.checkpoint import Checkpoint, Table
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


def stored_for(job: Job, source: Checkpoint, request: Request) -> Sequence[Table]:
    """Returns the tables of the stored embeddings that have some of the job's."""
    tables = select(source, request)
    if request.embedding is not None:
        return tables
    names = Names(tables)
    renamed = set(map(names.get, expand_stars(request.edits.rename, names.by_label)))
    wanted = {table.layout.name for table in job.tables}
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


def applicable_edits(stored: Sequence[Table], job: Job, edits: Edits, remarks: Remarks) -> Edits:
    """Leaves out the renames that do not apply, since the line may outlive its checkpoint."""
    shapes = {table.layout.name: table.layout.shape for table in job.tables}
    by_name = {table.name: table for table in stored}
    renames = _renames_to_job(stored, shapes, expand_stars(edits.rename, by_name))
    if doubtful := _maybe_done(renames, by_name, shapes):
        before = all(by_name[old].shape == shapes[new] for old, new in doubtful.items())
        after = all(by_name[new].shape == shapes[new] for new in doubtful.values())
        if before == after:
            raise RefusedError(
                f"The checkpoint and the job both have the old and the new name of "
                f"{listing(doubtful)}, so it may have been saved after the rename. If so, take "
                "that out of rename=. If not, rename once with `reshard-checkpoint convert "
                "--rename`."
            )
        if after:
            remarks.add(restores.RENAME_SKIPPED(tables=doubtful))
            renames = {old: new for old, new in renames.items() if old not in doubtful}
    # A name that another table takes over has lost its old meaning.
    displaced = [name for name in by_name if name in renames.values() and name not in renames]
    return replace(edits, rename=renames, drop=[*edits.drop, *displaced], add={})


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
        _require_fit(table, wanted.layout, allow_shrink)
        table = _filled(
            replace(resized(table, shape[0]), embedding=""), wanted, edits, starts_at_zero
        )
        placed.append((carry_into_job(table, wanted, job.loads, edits), wanted.layout))
    return placed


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

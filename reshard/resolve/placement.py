"""Chooses the target's format, and a layout for every table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from reshard import formats
from reshard.errors import RefusedError
from reshard.formats.base import Format
from reshard.layout.table import TableLayout
from reshard.layout.topology import Topology
from reshard.model.checkpoint import Checkpoint
from reshard.model.job_facts import NextJob
from reshard.model.names import Names
from reshard.model.target import EditedTable, StackingHints
from reshard.remarks import Remarks
from reshard.remarks.stacking import NOTE_ON_LIKE, SAME_TOPOLOGY
from reshard.resolve.matching import Placed, fit_layouts
from reshard.resolve.request import GivenLayouts, Request

_CHOICES = (
    "--to SLICE, --to unsharded, --devices with --cores-per-device, --layouts, --like, --into"
)

Where = Topology | GivenLayouts | None
"""A topology whose layouts are to be predicted, exact layouts, or None for plain tables."""


def choose_format(request: Request, source: Checkpoint, host: Checkpoint | None) -> Format:
    format = formats.named(request.format or (host or source).format)
    if format.serves and not host:
        raise RefusedError(f"--format {format.name} needs --into, with the model to put tables in.")
    if host and format.container != host.format:
        raise RefusedError(f"--into {host.path} is in the {host.format} format, not {format.name}.")
    return format


def choose_place(
    request: Request, source: Checkpoint, like: Checkpoint | None, format: Format, remarks: Remarks
) -> Where:
    if like:
        remarks.extend(NOTE_ON_LIKE(note=note.message) for note in Remarks(like.notes))
        if not like.tables:
            raise RefusedError(f"--like: {like.path} has no tables to take layouts from.")
        return GivenLayouts(like.path, like.layouts())
    if given := request.layouts:
        if not given.by_embedding:
            raise RefusedError(
                f"--layouts: {given.origin} describes no table. For a topology alone, use --to."
            )
        remarks.extend(given.assumptions)
        layouts = {path: format.given_layouts(group) for path, group in given.by_embedding.items()}
        return replace(given, by_embedding=layouts)
    if request.topology or request.unsharded:
        return request.topology
    if not (format.prefers_stacks or (source.format == format.name and source.sharded)):
        return None
    topologies = {table.layout.topology for table in source.tables}
    if len(topologies) != 1 or not (source.knows_devices and request.asks_for_change):
        raise RefusedError(f"Say where the tables are going: {_CHOICES}.")
    (topology,) = topologies
    remarks.add(SAME_TOPOLOGY(topology=topology or "unsharded"))
    return topology


def is_sharded(where: Where) -> bool:
    if isinstance(where, GivenLayouts):
        return any(at.topology for group in where.by_embedding.values() for at in group)
    return where is not None


def require_possible(request: Request, where: Where, format: Format) -> None:
    if is_sharded(where) and not format.holds_stacks:
        raise RefusedError(
            f"The {format.name} format holds plain tables. Add --format tf, orbax or dcp, or "
            "use --to unsharded."
        )
    hints = request.stacking
    corrections = {
        "--no-stacking": hints.no_stacking,
        "--stack": hints.stacks,
        # With --ids, the batch size also cuts the sample into batches.
        "--batch-size": hints.batch_size and not request.ids,
        "--first-table": hints.first_table is not None,
        "--tf-version": hints.library_version,
    }
    given = [flag for flag, value in corrections.items() if value]
    if given and not isinstance(where, Topology):
        raise RefusedError(f"{given[0]} corrects predicted layouts, and this target needs none.")
    if hints.library_version and format.container != "tf":
        raise RefusedError(
            f"--tf-version is for TensorFlow targets, and this one is {format.name}."
        )


def place(
    tables: Sequence[EditedTable],
    where: Where,
    format: Format,
    source: Checkpoint,
    request: Request,
    remarks: Remarks,
) -> list[Placed]:
    names = Names(tables)
    if where is None:
        return [(table, TableLayout.unsharded(table.name, table.shape)) for table in tables]
    if isinstance(where, GivenLayouts):
        return fit_layouts(tables, where.by_embedding, where.origin)
    placed = []
    for embedding in dict.fromkeys(table.embedding for table in tables):
        members = {table.name: table for table in tables if table.embedding == embedding}
        hints = _hints_for(embedding, request.stacking, names)
        origins = {table.source.embedding for table in members.values() if table.source}
        stored = [table for table in source.tables if table.embedding in origins]
        facts = formats.named(source.format).job_facts(source, stored, hints)
        job = NextJob(list(members.values()), where, hints, source, facts, remarks)
        layouts = format.predict(job)
        placed += [(members[layout.name], layout) for layout in layouts]
    return placed


def _hints_for(embedding: str, hints: StackingHints, names: Names[EditedTable]) -> StackingHints:
    stacks = [
        [names.get(label) or names.find(label.strip(), "--stack") for label in stack]
        for stack in hints.stacks
    ]
    stacked = [table for stack in stacks for table in stack]
    if len(set(stacked)) < len(stacked):
        raise RefusedError("--stack names a table twice.")
    if any(len({table.embedding for table in stack}) != 1 for stack in stacks):
        raise RefusedError("--stack takes one or more tables, all of one embedding.")
    first = None if hints.first_table is None else names.find(hints.first_table, "--first-table")
    return replace(
        hints,
        stacks=[[t.name for t in stack] for stack in stacks if stack[0].embedding == embedding],
        first_table=first.name if first and first.embedding == embedding else None,
    )

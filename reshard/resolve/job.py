"""Resolves a restore. The job's own tables imply the edits that a conversion would be given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.job import Job, JobTable, RowSource
from reshard.model.names import Names
from reshard.model.target import Stack
from reshard.resolve.request import Request
from reshard.resolve.target import resolve

__all__ = ["JobTable", "RowSource", "for_tables", "resolve_job"]
Value = TypeVar("Value")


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
    tables = (
        [replace(table, embedding="") for table in stored]
        if len({t.embedding for t in stored}) > 1
        else stored
    )
    source = Checkpoint(
        format="dcp" if source_starts_at_zero else "tf",
        path="it",
        tables=tables,
        others={},
        files={},
    )
    request = replace(
        request,
        embedding=tables[0].embedding if tables else None,
        only=(),
        reading=replace(request.reading, keep=frozenset()),
    )
    target = resolve(request, source, job=Job(job))
    return list(target.stacks), [r.message for r in target.remarks if r.level == "warning"]

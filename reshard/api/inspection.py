"""`reshard.inspect`: what a checkpoint holds."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from reshard.api import unused_flags
from reshard.api.keywords import Count, Pairs, Strings, make_request, suggesting_keywords
from reshard.api.reports import Inspection
from reshard.model.checkpoint import Checkpoint
from reshard.model.names import Names
from reshard.remarks import Remarks
from reshard.remarks.core import log_warnings
from reshard.resolve.request import Request
from reshard.resolve.sources import read_checkpoint
from reshard.storage import PathLike


@suggesting_keywords
def inspect(
    src: PathLike,
    *,
    stats: bool = False,
    only: Strings = None,
    table: Pairs[str] = None,
    slot: Pairs[str] = None,
    follow: Mapping[str, Strings] | Strings = None,
    source_layouts: PathLike | None = None,
    strict: bool = False,
    allow: Strings = None,
    memory: Count | None = None,
    workers: Count | None = None,
    dask: str | None = None,
    executor: Any = None,
    progress: Callable[[int, int], None] | None = None,
) -> Inspection:
    """Reports a checkpoint's tables, slots, stacks and other tensors, from its metadata.

    Args:
        stats: Also read the rows, and give each table its `stats`.
        only: Report just these tables, given as names or patterns.
        table, slot, follow, source_layouts: Say where tables are, as for `convert`.
        strict, allow: Raise StrictError at any warning, except those with these codes.
        memory, workers, dask, executor, progress: How to read for `stats`, as for `convert`.
    """
    request = make_request(locals())
    return describe(read_checkpoint(src, request.reading), request)


def describe(checkpoint: Checkpoint, request: Request) -> Inspection:
    report = _from_metadata(checkpoint, request)
    if "--stats" in request.given:
        from reshard.api.health import with_stats

        report = with_stats(report, checkpoint, request)
    log_warnings(report.remarks)
    request.gate(report.remarks, report)
    return report


def _from_metadata(checkpoint: Checkpoint, request: Request) -> Inspection:
    report = Inspection.of(checkpoint)
    unread = "--stats" not in request.given and "only --stats reads rows"
    reasons = dict.fromkeys(("--memory", "--workers", "--dask"), unread)
    unused = unused_flags.warnings(request, unused_flags.for_source(checkpoint) | reasons)
    report = replace(report, remarks=list(Remarks([*report.remarks, *unused])))
    if not request.only:
        return report
    names = Names(checkpoint.tables)
    labels = set(map(names.label, names.matching(request.only, "--only")))
    tables = [table for table in report.tables if table.name in labels]
    homes = {(table.embedding, table.stack) for table in tables}
    stacks = [stack for stack in report.stacks if (stack.embedding, stack.name) in homes]
    return replace(report, tables=tables, stacks=stacks, tensors=[], table_flags=[])

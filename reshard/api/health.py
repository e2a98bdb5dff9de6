"""`reshard.diff`, and the statistics of `reshard.inspect`. Each takes one pass over the rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from reshard.analysis.changes import TableChange, table_changes
from reshard.analysis.stats import health_warnings, table_stats
from reshard.analysis.surveys import ROWWISE, stored_parts
from reshard.api import running
from reshard.api.keywords import Count, Pairs, Strings, make_request, suggesting_keywords
from reshard.api.reports import Inspection
from reshard.errors import RefusedError, listing
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.names import Names, pair_up
from reshard.model.report import Report
from reshard.remarks import Remark, Remarks
from reshard.remarks.analysis import SLOT_NOT_COMPARED, STATE_NOT_EXAMINED
from reshard.remarks.core import log_warnings
from reshard.resolve.request import Request
from reshard.resolve.sources import read_checkpoint, read_counterpart, select
from reshard.storage import PathLike


def with_stats(report: Inspection, checkpoint: Checkpoint, request: Request) -> Inspection:
    """Gives each table of the report its statistics, and warns of cells that are not finite."""
    _require_tables(checkpoint)
    by_label = Names(checkpoint.tables).by_label
    tables = {table.name: by_label[table.name] for table in report.tables}
    with running.resources(request.running, [checkpoint.path]) as resources:
        stats = table_stats(tables, resources)
    warnings = [*health_warnings(stats), *_unread_state(tables)]
    summaries = [replace(table, stats=stats[table.name]) for table in report.tables]
    return replace(report, tables=summaries, remarks=list(Remarks([*report.remarks, *warnings])))


@dataclass(frozen=True)
class Diff(Report):
    equal: bool
    """Whether both have the same tables, with equal values in them and in the slots both have."""
    paths: list[str]
    tables: list[TableChange]
    only_in_a: list[str]
    only_in_b: list[str]


@suggesting_keywords
def diff(
    a: PathLike,
    b: PathLike,
    *,
    only: Strings = None,
    rename: Pairs[str] = None,
    table: Pairs[str] = None,
    slot: Pairs[str] = None,
    key: Pairs[str] = None,
    source_layouts: PathLike | None = None,
    layouts: PathLike | None = None,
    strict: bool = False,
    allow: Strings = None,
    memory: Count | None = None,
    workers: Count | None = None,
    dask: str | None = None,
    executor: Any = None,
    progress: Callable[[int, int], None] | None = None,
) -> Diff:
    """Measures how far each table has moved from `a` to `b`, in any layouts, formats and dtypes.

    It compares numbers, not bits, in the rows and columns that both have. Tensors that are not
    tables or slots are left to `verify`.

    Args:
        only: Compare just these tables of `a`, given as names or patterns.
        rename: {old: new}, for the tables that have another name in `b`.
        table, slot, source_layouts: Say where the tables of `a` are, as for `convert`.
        key, layouts: Say where those of `b` are, if it does not describe itself.
        strict, allow: Raise StrictError at any warning, except those with these codes.
        memory, workers, dask, executor, progress: As for `convert`.
    """
    request = make_request(locals())
    first = read_checkpoint(a, request.reading)
    _require_tables(first)
    second = read_counterpart(b, first, request)
    ours, names, their_names = select(first, request), Names(first.tables), Names(second.tables)
    partners = _partners(first, second, request.edits.rename)
    pairs = {names.label(t): (t, partners[t]) for t in ours if t in partners}
    if not pairs:
        raise RefusedError(
            f"{second.path} has none of the tables {listing(map(names.label, ours))}. Say where "
            "they are with --rename OLD=NEW, or with --key TEMPLATE if they are plain tensors."
        )
    with running.resources(request.running, [first.path, second.path]) as resources:
        changes = table_changes(pairs, resources)
    only_in_a = [names.label(t) for t in ours if t not in partners]
    paired = set(second.tables if request.only else partners.values())
    only_in_b = [their_names.label(t) for t in second.tables if t not in paired]
    unread = _unread_state({label: pair[0] for label, pair in pairs.items()})
    remarks = list(Remarks([*first.notes, *second.notes, *_unpaired_slots(pairs), *unread]))
    log_warnings(remarks)
    equal = not (only_in_a or only_in_b) and all(change.is_equal for change in changes)
    report = Diff(equal, [first.path, second.path], changes, only_in_a, only_in_b, remarks=remarks)
    request.gate(remarks, report)
    return report


def _require_tables(checkpoint: Checkpoint) -> None:
    checkpoint.require_readable()
    if not checkpoint.tables:
        raise RefusedError(
            f"{checkpoint.path} has no embedding tables to examine. `reshard-checkpoint inspect` "
            "lists its tensors, and --table NAME=KEY takes one for a table."
        )


def _partners(
    first: Checkpoint, second: Checkpoint, rename: Mapping[str, str]
) -> dict[Table, Table]:
    names, their_names = Names(first.tables), Names(second.tables)
    partners = {
        names.find(old, "--rename"): their_names.find(new, "--rename")
        for old, new in rename.items()
    }
    ours = [table for table in first.tables if table not in partners]
    theirs = [table for table in second.tables if table not in partners.values()]
    return partners | {ours[i]: theirs[j] for i, j in pair_up(ours, theirs).items()}


def _unpaired_slots(pairs: Mapping[str, Sequence[Table]]) -> Iterator[Remark]:
    for side, which in enumerate(("first", "second")):
        lone: dict[str, list[str]] = {}
        for label, pair in pairs.items():
            for slot in sorted(stored_parts(pair[side]).keys() - stored_parts(pair[1 - side])):
                lone.setdefault(slot, []).append(label)
        for slot, labels in lone.items():
            yield SLOT_NOT_COMPARED(slot=slot, tables=labels, which=which)


def _unread_state(tables: Mapping[str, Table]) -> Iterator[Remark]:
    unread = [
        label
        for label, table in tables.items()
        if len(table.foreign_state) > (ROWWISE in stored_parts(table))
    ]
    if unread:
        yield STATE_NOT_EXAMINED(tables=unread)

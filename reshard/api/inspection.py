"""`reshard.inspect`: what a checkpoint holds."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from reshard.api import unused_flags
from reshard.api.keywords import Count, Pairs, Strings, make_request, suggesting_keywords
from reshard.api.reports import StackSummary, summarize_stacks
from reshard.layout.table import Shape
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.history import History, Origin
from reshard.model.names import Names
from reshard.model.report import Report
from reshard.model.tensor import Tensor
from reshard.remarks import Remarks
from reshard.remarks.analysis import UNREADABLE, UNTOUCHED_IS_A_BOUND
from reshard.remarks.core import log_warnings
from reshard.resolve.request import Request
from reshard.resolve.sources import read_checkpoint
from reshard.storage import PathLike

if TYPE_CHECKING:
    from reshard.analysis.stats import TableStats, TensorStats


@dataclass(frozen=True)
class TensorSummary:
    key: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    stats: TensorStats | None
    """Only with `--stats`, and for floating-point numbers."""

    @staticmethod
    def of(key: str, tensor: Tensor, stats: Mapping[str, TensorStats]) -> TensorSummary:
        return TensorSummary(key, tensor.dtype, tensor.shape, tensor.nbytes, stats.get(key))


@dataclass(frozen=True)
class FollowerSummary(TensorSummary):
    """The statistics of row-wise state are among those of its table's slots."""

    role: str
    axis: int | None


@dataclass(frozen=True)
class TableSummary:
    name: str
    """As flags take it: `PATH:table` where two embeddings have the name."""
    embedding: str
    shape: Shape
    dtype: str
    slots: list[str]
    followers: list[FollowerSummary]
    """The other tensors that go by its ids."""
    vocabulary: str | None
    """The file whose tokens number its rows, if the checkpoint's note says."""
    keys: str | None
    """What gives raw ids or tokens their rows, if the table does not go by row numbers."""
    stack: str
    row_offset: int
    rotation: int
    stats: TableStats | None
    """Only with `--stats`."""


@dataclass(frozen=True)
class Inspection(Report):
    path: str
    format: str
    bytes: int
    tables: list[TableSummary]
    stacks: list[StackSummary]
    tensors: list[TensorSummary]
    """All that is not part of a table."""
    table_flags: list[str]
    """The `--table` flag for each other tensor that looks like a plain table."""
    history: list[Origin]
    """The conversions that made it, with the latest last. Empty if a framework saved it."""
    assumptions: list[str] = field(init=False)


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
        stats: Also read the values, and give each table and floating-point tensor its `stats`.
        only: Report just these tables, given as names or patterns.
        table, slot, follow, source_layouts: Say where tables are, as for `convert`.
        strict, allow: Raise StrictError at any warning, except those with these codes.
        memory, workers, dask, executor, progress: How to read for `stats`, as for `convert`.
    """
    request = make_request(locals())
    return describe(read_checkpoint(src, request.reading), request)


def describe(checkpoint: Checkpoint, request: Request) -> Inspection:
    """Makes the report of a checkpoint that is already open, and logs and gates its warnings."""
    names, with_stats = Names(checkpoint.tables), "--stats" in request.given
    chosen = set(names.matching(request.only, "--only") if request.only else checkpoint.tables)
    tables = {label: table for label, table in names.by_label.items() if table in chosen}
    remarks = Remarks(checkpoint.notes)
    remarks.extend(UNREADABLE(reason=reason) for reason in checkpoint.obstacles)
    unread = not with_stats and "only --stats reads rows"
    reasons = dict.fromkeys(("--memory", "--workers", "--dask"), unread)
    remarks.extend(unused_flags.warnings(request, unused_flags.for_source(checkpoint) | reasons))
    of_tables, of_tensors = (
        _measure(checkpoint, tables, request, remarks) if with_stats else ({}, {})
    )
    homes = {(table.embedding, table.layout.stack) for table in chosen}
    stacks = summarize_stacks(checkpoint, checkpoint.tables)
    others, hints = ({}, {}) if request.only else (checkpoint.others, checkpoint.table_hints)
    history = History.of(checkpoint)
    report = Inspection(
        path=checkpoint.path,
        format=checkpoint.format,
        bytes=sum(info.size for info in checkpoint.files.values()),
        tables=[
            _summarize(label, table, history, of_tables.get(label), of_tensors)
            for label, table in tables.items()
        ],
        stacks=[stack for stack in stacks if (stack.embedding, stack.name) in homes],
        tensors=[TensorSummary.of(key, tensor, of_tensors) for key, tensor in others.items()],
        table_flags=[shlex.join(["--table", f"{name}={key}"]) for name, key in hints.items()],
        history=list(history.origins),
        remarks=list(remarks),
    )
    log_warnings(report.remarks)
    request.gate(report.remarks, report)
    return report


def _summarize(
    label: str,
    table: Table,
    history: History,
    stats: TableStats | None,
    of_tensors: Mapping[str, TensorStats],
) -> TableSummary:
    followers = [
        FollowerSummary(
            **vars(TensorSummary.of(follower.tensor.key, follower.tensor, of_tensors)),
            role=follower.role.value,
            axis=follower.axis,
        )
        for follower in table.followers
    ]
    noted = history.of_table(table)
    return TableSummary(
        name=label,
        embedding=table.embedding,
        shape=table.shape,
        dtype=table.dtype,
        slots=table.slots,
        followers=followers,
        vocabulary=noted.vocabulary_file if noted else None,
        keys=table.keys.scheme if table.keys else None,
        stack=table.layout.stack,
        row_offset=table.layout.offset,
        rotation=table.layout.rotation,
        stats=stats,
    )


def _measure(
    checkpoint: Checkpoint, tables: Mapping[str, Table], request: Request, remarks: Remarks
) -> tuple[dict[str, TableStats], dict[str, TensorStats]]:
    # Without --stats no row is read, so the engine is not imported.
    from reshard.analysis import stats, surveys
    from reshard.api import running

    checkpoint.require_readable()
    tensors = surveys.dense_tensors(checkpoint, tables.values() if request.only else None)
    with running.resources(request.running, [checkpoint.path]) as resources:
        of_tables, of_tensors = stats.measure(tables, tensors, resources)
    remarks.extend(stats.not_finite_warnings(of_tables, of_tensors))
    if bounded := [label for label, each in of_tables.items() if each.untouched_rows]:
        remarks.add(UNTOUCHED_IS_A_BOUND(tables=bounded))
    return of_tables, of_tensors

"""`reshard.verify`: checks checksums, and compares logical contents across layouts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from reshard.api import running, unused_flags
from reshard.api.keywords import (
    EDIT_FLAGS,
    Count,
    Pairs,
    Strings,
    make_request,
    suggesting_keywords,
)
from reshard.compare import rounding
from reshard.compare.checkpoints import Expected, ExpectedFollower, Verification, check, compare
from reshard.engine.run import Resources
from reshard.errors import DamagedError, RefusedError
from reshard.formats.dense import with_numbers
from reshard.layout.optimizers import identify
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Checkpoint, ReadOptions, Table
from reshard.model.followers import Role
from reshard.model.names import pair_up
from reshard.model.output import Output
from reshard.model.quantizers import RoundingError
from reshard.model.target import EditedTable
from reshard.remarks import Remarks
from reshard.remarks.core import log_warnings
from reshard.resolve.init_mean import with_means
from reshard.resolve.ownership import judge
from reshard.resolve.request import GivenLayouts, Request
from reshard.resolve.sources import counterpart_options, read_checkpoint, read_counterpart, select
from reshard.resolve.target import Target, resolve
from reshard.storage import PathLike

_NEED_TWO = (*EDIT_FLAGS, "--into", "--layouts")
_IDLE_WITH_ONE = ("--embedding", "--key", "--init", "--seed", "--slot-init")


@suggesting_keywords
def verify(
    a: PathLike,
    b: PathLike | None = None,
    *,
    table: Pairs[str] = None,
    slot: Pairs[str] = None,
    follow: Mapping[str, Strings] | Strings = None,
    keep: Strings = None,
    source_layouts: PathLike | None = None,
    only: Strings = None,
    embedding: str | None = None,
    into: PathLike | None = None,
    layouts: PathLike | None = None,
    key: Pairs[str] = None,
    with_dense: bool = False,
    dense: Pairs[str] = None,
    asset: Pairs[PathLike] = None,
    drop: Strings = None,
    row_map: Pairs[Any] = None,
    vocab: Pairs[tuple[PathLike, PathLike] | str] = None,
    tokens: Pairs[PathLike] = None,
    ranks: Count | None = None,
    hash_size: Pairs[Count] | Count = None,
    changed_since: PathLike | None = None,
    vocab_format: str | None = None,
    reserved: Pairs[Count] = None,
    resize: Pairs[Count] = None,
    widen: Pairs[Count] = None,
    rename: Pairs[str] = None,
    add: Pairs[tuple[Count, Count] | str] = None,
    expand_rowwise: bool = False,
    optimizer: str | None = None,
    drop_slots: bool = False,
    dtype: str | None = None,
    init: str | None = None,
    seed: Count | None = None,
    slot_init: Pairs[float | str] = None,
    strict: bool = False,
    allow: Strings = None,
    memory: Count | None = None,
    workers: Count | None = None,
    dask: str | None = None,
    executor: Any = None,
    progress: Callable[[int, int], None] | None = None,
) -> Verification:
    """Checks every checksum of `a` and `b`, and that `b` holds what `a` does after the edits.

    A difference makes the result's `ok` false. A wrong checksum raises DamagedError. Give it the
    keywords that `convert` had: each means the same, except that `layouts` describes a `b` which
    stores none.
    """
    request = make_request(locals())
    first = read_checkpoint(a, request.reading)
    result = _verify_one(first, request) if b is None else _verify_pair(first, b, request)
    log_warnings(result.remarks)
    request.gate(result.remarks, result)
    return result


def _verify_one(checkpoint: Checkpoint, request: Request) -> Verification:
    if flag := min(request.given.intersection(_NEED_TWO), default=None):
        raise RefusedError(f"{flag} needs a second checkpoint to compare with.")
    if request.only:
        checkpoint = _just(checkpoint, select(checkpoint, request))
    with running.resources(request.running, [checkpoint.path]) as resources:
        checked, warnings = check([checkpoint], set(), resources)
    reasons = dict.fromkeys(_IDLE_WITH_ONE, "there is no second checkpoint to compare with")
    idle = unused_flags.warnings(request, unused_flags.for_source(checkpoint) | reasons)
    remarks = [*checkpoint.notes, *idle, *warnings]
    return Verification(True, [checkpoint.path], checked, 0, 0, [], remarks=list(Remarks(remarks)))


def _verify_pair(first: Checkpoint, b: PathLike, request: Request) -> Verification:
    reading = request.reading
    as_source = GivenLayouts(first.path, reading.layouts, reading.topology, reading.optimizers)
    second = read_counterpart(b, first, replace(request, layouts=request.layouts or as_source))
    target = resolve(request, first, second)
    if target.base is None and not target.stacks:
        raise RefusedError(
            f"{first.path} has no tables, and across formats only tables are compared. "
            "--table NAME=KEY makes one of a 2-D tensor."
        )
    reasons = unused_flags.for_target(request, target)
    if second.used_given_layouts:
        del reasons["--source-layouts"], reasons["--layouts"]
    target = replace(target, stacks=with_means(target.stacks))
    if request.only and not request.into:
        target = replace(target, base=None)
        paired = pair_up(target.tables, second.tables).values()
        first = _just(first, select(first, request))
        second = _just(second, [second.tables[at] for at in paired])
    checkpoints = list(dict.fromkeys([first, second, target.base or first]))
    with running.resources(request.running, [first.path, second.path]) as resources:
        result = compare(checkpoints, _expected(target), _with_steps(second, target), resources)
    idle = unused_flags.warnings(request, reasons)
    return replace(
        result, remarks=list(Remarks([*first.notes, *second.notes, *idle, *result.remarks]))
    )


def _expected(target: Target, moved_keys: Mapping[str, str] | None = None) -> Expected:
    """Returns all that the target's result must hold."""
    followers = [
        ExpectedFollower(
            (moved_keys or {}).get(move.key, move.key),
            move.shape,
            move.leader,
            move.follower.role,
            move.table,
        )
        for move in target.followers
    ]
    followers += [
        ExpectedFollower(move.key, move.source.shape, None, Role.WEIGHTS, move.table)
        for move in target.dense
        if move.table
    ]
    gone = target.removed.union(move.key for move in target.moves)
    stored = target.base.outside_stacks if target.base else {}
    copied = {key: tensor for key, tensor in stored.items() if key not in gone}
    copied |= {move.key: move.source for move in target.dense if not move.table}
    return Expected(
        path=target.source.path,
        tables=target.tables,
        followers=followers,
        others=copied if target.base else None,
        left_behind=list(target.source.others),
    )


def _with_steps(result: Checkpoint, target: Target) -> Checkpoint:
    """Returns the result with a tensor for each count of steps that was set as a Python integer."""
    return with_numbers(result, {move.key for move in target.dense}) if target.dense else result


def _just(checkpoint: Checkpoint, tables: Sequence[Table]) -> Checkpoint:
    return replace(checkpoint, tables=tables, others={}, bookkeeping=())


def compare_result(
    output: Output, target: Target, request: Request, resources: Resources
) -> Verification:
    """`convert --verify`. The conversion has just checked what it read of its inputs."""
    result = _read_result(output, target, request)
    expected = _expected(target, output.moved_keys)
    return compare([result], expected, _with_steps(result, target), resources)


def measure_rounding(
    tables: Sequence[EditedTable],
    output: Output,
    target: Target,
    request: Request,
    resources: Resources,
) -> dict[str, RoundingError]:
    """Returns the error of these quantized tables of a published result."""
    result = _read_result(output, target, request)
    return rounding.measure(tables, result.tables, replace(resources, progress=None))


def holds_result(output: Output, target: Target, request: Request, resources: Resources) -> bool:
    """Whether the destination is already just what the conversion would write."""

    def place(embedding: str, layout: TableLayout) -> object:
        return embedding if layout.topology else None, layout, layout.batch_per_core

    try:
        result = _read_result(output, target, request)
        # Equal rows do not show these, and yet they decide whether the result restores.
        stored = {place(table.embedding, table.layout) for table in result.tables}
        wanted = {place(stack.embedding, at) for stack in target.stacks for at in stack.layouts}
        has_keys = {tensor.key for tensor in result.all_tensors}.issuperset(output.matrix_keys)
        quiet = replace(resources, progress=None)
        return has_keys and wanted <= stored and compare_result(output, target, request, quiet).ok
    except (DamagedError, RefusedError):
        return False


def _read_result(output: Output, target: Target, request: Request) -> Checkpoint:
    layouts: dict[str, list[TableLayout]] = {}
    for stack in target.stacks:
        if stack.topology:
            layouts.setdefault(stack.embedding, []).extend(stack.layouts)
    named = counterpart_options(target.source, request)
    written = [table for stack in target.stacks for table, _ in stack.members]
    optimizers = {table.name: name for table in written if (name := identify(table.slots))}
    options = ReadOptions(
        tables=output.table_keys,
        tables_optional=True,
        layouts=layouts,
        optimizers=optimizers,
        slots={**named.slots, **output.slot_keys},
        follow=named.follow,
        keep=named.keep,
        lone_name=named.lone_name,
        widths=named.widths,
    )
    return judge(target.format.read(output.path, options), options)

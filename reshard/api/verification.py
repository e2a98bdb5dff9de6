"""`reshard.verify`: checks checksums, and compares logical contents across layouts."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Unpack

from reshard import formats, storage
from reshard.api import editing, running
from reshard.api.options import EDITS, VerifyOptions, given, require_known
from reshard.api.reports import Verification
from reshard.api.sources import read_checkpoint, read_options
from reshard.compare.differences import Difference, Job, compare_tables, compare_tensors
from reshard.engine import executors
from reshard.engine.run import Resources, Run
from reshard.errors import RefusedError
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.target import EditedTable, Remarks
from reshard.model.tensor import Tensor
from reshard.plan.build import check_plan, unpack_plan
from reshard.plan.edits import unchanged
from reshard.storage import PathLike, local
from reshard.units import MIB, format_size


def verify(
    a: PathLike, b: PathLike | None = None, **options: Unpack[VerifyOptions]
) -> Verification:
    """Checks every checksum of `a` and `b`, and that `b` holds what `a` does after the edits.

    A difference makes the result's `ok` false. A wrong checksum raises DamagedError.
    """
    require_known(options, VerifyOptions.__annotations__)
    first = read_checkpoint(a, read_options(options))
    if b is None:
        if flags := given(options, (*EDITS, "into", "layouts")):
            raise RefusedError(f"{flags[0]} needs a second checkpoint to compare with.")
        with running.resources(options, storage.is_remote(first.path)) as resources:
            checked, warnings = _check([first], set(), resources)
        result = Verification(True, [first.path], checked, 0, 0, [], [*first.notes, *warnings])
    else:
        result = _verify_pair(first, b, options)
    running.warn(result.warnings)
    return result


def _verify_pair(first: Checkpoint, b: PathLike, options: VerifyOptions) -> Verification:
    described: VerifyOptions = {"layouts": options.get("layouts") or options.get("source_layouts")}
    second = editing.read_target(b, first, options | described)
    target, host = formats.named(second.format), editing.read_host(first, options)
    sharded = any(table.layout.topology for table in second.tables)
    # State that no slot can hold is compared as it is stored, unless a flag drops it.
    keeps_state = not given(options, ("optimizer", "drop_slots")) and first.format == second.format
    plain_first = _state_as_tensors(first) if keeps_state else first
    edited = editing.edit(plain_first, target, sharded, options, Remarks())
    expected, replaced = editing.with_means(edited.tables), edited.selected
    base = host or (plain_first if first.format == second.format else None)
    if base is None and not expected:
        raise RefusedError(
            f"{first.path} has no tables, and across formats only tables are compared. "
            "--table NAME=KEY makes one of a 2-D tensor."
        )
    if host:
        placed, replaced = editing.fit_host(expected, host, edited, options, Remarks())
        expected = [table for table, _ in placed]
    untouched = [table for table in base.tables if table not in replaced] if base else []
    expected += [unchanged(table, target.initial_value) for table in untouched]
    second = _state_as_tensors(second) if keeps_state and not host else second
    remote = any(map(storage.is_remote, (first.path, second.path)))
    with running.resources(options, remote) as resources:
        checkpoints = [first, second, *([host] if host else [])]
        result = compare(checkpoints, expected, base, second, first.path, resources)
    return replace(result, warnings=[*first.notes, *second.notes, *result.warnings])


def _state_as_tensors(checkpoint: Checkpoint) -> Checkpoint:
    state = {t.key: t for table in checkpoint.tables for t in table.foreign_state.values()}
    tables = [replace(table, foreign_state={}) for table in checkpoint.tables]
    return replace(checkpoint, tables=tables, others={**checkpoint.others, **state})


def compare(
    to_check: Sequence[Checkpoint],
    expected: Sequence[EditedTable],
    base: Checkpoint | None,
    actual: Checkpoint,
    source_path: str,
    resources: Resources,
) -> Verification:
    """`actual` must hold the `expected` tables, and every other tensor of `base`."""
    budget = max(resources.memory // resources.workers, min(resources.memory, MIB))
    sources = [table.source for table in expected if table.source]
    with _readable_by_range([*sources, *actual.tables], resources) as unpacked:
        checked, warnings = _check(to_check, set(unpacked), resources)
        checked += sum(tensor.nbytes for tensor in unpacked)
        tables = [
            replace(table, source=_unpacked(table.source, unpacked)) if table.source else table
            for table in expected
        ]
        work = [*compare_tables(tables, [_unpacked(t, unpacked) for t in actual.tables], budget)]
        work += compare_tensors(base.others, actual.others, budget) if base else ()
        # Other machines cannot see our temporary folder.
        differences = _run(work, replace(resources, executor=None) if unpacked else resources)
    if base is None and actual.others:
        warnings.append("The formats differ, so only the tables were compared.")
    return Verification(
        ok=not differences,
        paths=[source_path, actual.path],
        bytes_checked=checked,
        tables_compared=len(expected),
        tensors_compared=len(base.others) if base else 0,
        differences=differences,
        warnings=warnings,
    )


def _check(
    checkpoints: Sequence[Checkpoint], done: set[Tensor], resources: Resources
) -> tuple[int, list[str]]:
    checked, warnings = 0, []
    for checkpoint in checkpoints:
        tensors = [tensor for tensor in checkpoint.all_tensors if tensor not in done]
        plan = check_plan(tensors)
        Run(plan, resources).execute()
        checked += plan.nbytes
        extents = {c.extent.address: c.extent for t in tensors if not t.packed for c in t.chunks}
        if bare := sum(extent.size for extent in extents.values() if not extent.checksum):
            warnings.append(
                f"{format_size(bare)} of {checkpoint.path} have no checksum, so damage there "
                "shows only in a comparison with a good copy."
            )
    return checked, warnings


@contextlib.contextmanager
def _readable_by_range(
    tables: Sequence[Table], resources: Resources
) -> Iterator[Mapping[Tensor, Tensor]]:
    tensors = [tensor for table in tables for tensor in table.tensors.values() if tensor.packed]
    if not tensors:
        yield {}
        return
    with tempfile.TemporaryDirectory(prefix="reshard-verify-") as scratch:
        plan, unpacked = unpack_plan(tensors, scratch, resources.memory)
        for file in plan.phases[0].files:
            local.create(file.path, file.size)
        Run(plan, replace(resources, executor=None)).execute()
        yield unpacked


def _unpacked(table: Table, unpacked: Mapping[Tensor, Tensor]) -> Table:
    return replace(table, tensors={slot: unpacked.get(t, t) for slot, t in table.tensors.items()})


def _run(work: Sequence[Difference | Job], resources: Resources) -> list[Difference]:
    found = {at: item for at, item in enumerate(work) if isinstance(item, Difference)}
    jobs = {at: item for at, item in enumerate(work) if not isinstance(item, Difference)}
    places = list(jobs)
    workers = max(1, min(resources.workers, resources.memory // MIB))
    for batch in executors.run_jobs(list(jobs.values()), workers, resources.executor):
        found |= {places[index]: difference for index, difference in batch if difference}
    firsts: dict[object, Difference] = {}
    for _, new in sorted(found.items()):
        old = firsts.setdefault((new.table, new.slot, new.tensor), new)
        if (new.row or 0) < (old.row or 0):
            firsts[new.table, new.slot, new.tensor] = new
    return list(firsts.values())

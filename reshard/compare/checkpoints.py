"""Checks the checksums of checkpoints, and holds one to what it should contain."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from reshard.compare.differences import Difference, Job, compare_tables, compare_tensors
from reshard.engine import executors
from reshard.engine.run import Resources, Run
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.report import Report
from reshard.model.target import EditedTable
from reshard.model.tensor import Tensor
from reshard.plan.build import check_plan, unpack_plan
from reshard.storage import local
from reshard.units import MIB, format_size


@dataclass(frozen=True)
class Verification(Report):
    ok: bool
    paths: list[str]
    bytes_checked: int
    """Those that a stored checksum covers."""
    tables_compared: int
    tensors_compared: int
    differences: list[Difference]
    """The first of each table, slot and tensor."""
    warnings: list[str]

    def __bool__(self) -> bool:
        return self.ok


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
        checked, warnings = check(to_check, set(unpacked), resources)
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


def check(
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

"""Checks the checksums of checkpoints, and holds one to what it should contain."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from reshard.compare.differences import Difference, RowComparison, compare_tables
from reshard.compare.tensors import TensorComparison, compare_tensors
from reshard.engine.run import Resources, Run
from reshard.engine.sinks import FileSink, ResultSink
from reshard.model.checkpoint import Checkpoint
from reshard.model.report import Report
from reshard.model.target import EditedTable
from reshard.model.tensor import Tensor
from reshard.plan.build import plan_steps, unpack_plan
from reshard.plan.checking import Checker, is_checkable
from reshard.plan.steps import Scan
from reshard.storage import local
from reshard.units import format_size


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


Work = Difference | RowComparison | TensorComparison


def compare(
    to_check: Sequence[Checkpoint],
    expected: Sequence[EditedTable],
    base: Checkpoint | None,
    actual: Checkpoint,
    source_path: str,
    resources: Resources,
) -> Verification:
    """`actual` must hold the `expected` tables, and every other tensor of `base`."""
    work: list[Work] = [*compare_tables(expected, actual.tables)]
    work += compare_tensors(base.others, actual.others) if base else ()
    stacks = [t for item in work if isinstance(item, RowComparison) for t, _ in item.passes()]
    with _readable_by_range(stacks, resources) as unpacked:
        # Unpacking has checked those tensors. Other machines cannot see our temporary folder.
        work = [
            item.reading_from(unpacked) if isinstance(item, RowComparison) else item
            for item in work
        ]
        here = replace(resources, executor=None) if unpacked else resources
        differences = _run(work, _tensors(to_check, unpacked), here)
    checked, warnings = _coverage(to_check)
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
    checkpoints: Sequence[Checkpoint], done: Collection[Tensor], resources: Resources
) -> tuple[int, list[str]]:
    """Checks all but the `done` tensors. Gives the bytes that checksums cover, and warnings."""
    _run([], _tensors(checkpoints, done), resources)
    return _coverage(checkpoints)


def _tensors(checkpoints: Sequence[Checkpoint], done: Collection[Tensor]) -> list[Tensor]:
    return [t for checkpoint in checkpoints for t in checkpoint.all_tensors if t not in done]


def _coverage(checkpoints: Sequence[Checkpoint]) -> tuple[int, list[str]]:
    checked, warnings = 0, []
    for checkpoint in checkpoints:
        extents = {c.extent.address: c.extent for t in checkpoint.all_tensors for c in t.chunks}
        checked += sum(extent.size for extent in extents.values() if is_checkable(extent))
        if bare := sum(extent.size for extent in extents.values() if not is_checkable(extent)):
            warnings.append(
                f"{format_size(bare)} of {checkpoint.path} have no checksum, so damage there "
                "shows only in a comparison with a good copy."
            )
    return checked, warnings


@contextlib.contextmanager
def _readable_by_range(
    tensors: Iterable[Tensor], resources: Resources
) -> Iterator[Mapping[Tensor, Tensor]]:
    packed = [tensor for tensor in dict.fromkeys(tensors) if tensor.packed]
    if not packed:
        yield {}
        return
    with tempfile.TemporaryDirectory(prefix="reshard-verify-") as scratch:
        plan, unpacked = unpack_plan(packed, scratch, resources.memory, resources.workers)
        for file in plan.phases[0].files:
            local.create(file.path, file.size)
        Run(plan, replace(resources, executor=None), FileSink()).execute()
        yield unpacked


def _run(
    work: Sequence[Work], to_check: Sequence[Tensor], resources: Resources
) -> list[Difference]:
    """The comparisons checksum what they read. Only what they leave is read just to check it."""
    checker, wanted = Checker(), set(to_check)
    tables = [item for item in work if isinstance(item, RowComparison)]
    claimed = checker.claim_stacks(p for item in tables for p in item.passes() if p[0] in wanted)
    scans_of: dict[Work, Sequence[Scan]] = {}
    row_scans: list[RowComparison] = []
    tensor_scans: list[TensorComparison] = []
    for item in work:
        if isinstance(item, RowComparison):
            scans_of[item] = parts = list(item.cut(claimed))
            row_scans += parts
        elif isinstance(item, TensorComparison):
            checks = tuple(side in wanted and checker.claim_tensor(side) for side in item.sides)
            tensor_scans.append(replace(item, checks=checks))
            scans_of[item] = tensor_scans[-1:]
    steps = [*sorted(row_scans, key=RowComparison.place), *tensor_scans, *checker.check(to_check)]
    plan, sink = (
        plan_steps(steps, resources.memory, resources.workers, checker.checked),
        ResultSink(),
    )
    Run(plan, resources, sink).execute()
    differences = []
    for item in work:
        results = [item, *(sink.results[scan] for scan in scans_of.get(item, ()))]
        if found := [result for result in results if isinstance(result, Difference)]:
            differences.append(min(found, key=lambda difference: difference.row or 0))
    return differences

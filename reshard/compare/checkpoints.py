"""Checks the checksums of checkpoints, and holds one to what it should contain."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from reshard.compare.differences import Difference, RowComparison, compare_tables
from reshard.compare.scans import run_scans
from reshard.compare.tensors import TensorComparison, compare_tensors
from reshard.engine.run import Resources
from reshard.model.checkpoint import Checkpoint
from reshard.model.report import Report
from reshard.model.target import EditedTable
from reshard.model.tensor import Tensor
from reshard.plan.checking import Checker, is_checkable
from reshard.plan.steps import Scan
from reshard.remarks import Remarks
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
    checker, tensors = Checker(), _tensors(to_check, done=())
    work: list[Difference | Scan] = [*compare_tables(expected, actual.tables)]
    for item in compare_tensors(base.others, actual.others) if base else ():
        if isinstance(item, TensorComparison):
            checks = [side in tensors and checker.claim_tensor(side) for side in item.sides]
            item = replace(item, checks=tuple(checks))
        work.append(item)
    rows = [item for item in work if isinstance(item, RowComparison)]
    others = [item for item in work if isinstance(item, TensorComparison)]
    results = run_scans(rows, tensors, resources, checker, others)
    found = (results[item] if isinstance(item, Scan) else item for item in work)
    differences = list(filter(None, found))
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
        remarks=list(Remarks(warnings)),
    )


def check(
    checkpoints: Sequence[Checkpoint], done: Collection[Tensor], resources: Resources
) -> tuple[int, list[str]]:
    """Checks all but the `done` tensors. Gives the bytes that checksums cover, and warnings."""
    run_scans([], _tensors(checkpoints, done), resources)
    return _coverage(checkpoints)


def _tensors(checkpoints: Sequence[Checkpoint], done: Collection[Tensor]) -> Collection[Tensor]:
    return dict.fromkeys(t for each in checkpoints for t in each.all_tensors if t not in done)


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

"""Checks the checksums of checkpoints, and holds one to what it should contain."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from reshard.compare.differences import Difference, RowComparison, compare_tables, row_comparison
from reshard.compare.keys import compare_keys, keys_of
from reshard.compare.rows import StoredRows
from reshard.compare.scans import run_scans
from reshard.compare.tensors import TensorComparison, compare_tensors
from reshard.engine.run import Resources
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.followers import Role
from reshard.model.names import pair_up
from reshard.model.report import Report
from reshard.model.target import EditedTable
from reshard.model.tensor import Tensor
from reshard.plan.checking import Checker, is_checkable
from reshard.plan.steps import Scan
from reshard.remarks import Remark, requests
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
    slots_compared: int = 0
    followers_compared: int = 0
    """They count among `tensors_compared` too."""

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True)
class ExpectedFollower:
    key: str
    shape: tuple[int, ...]
    leader: EditedTable | None
    """None for a dense tensor, which follows no table."""
    role: Role
    rows: EditedTable
    """Its cells in C order, as a plain table."""


@dataclass(frozen=True, kw_only=True)
class Expected:
    """What a checkpoint should hold, given the source at `path`."""

    path: str
    tables: Sequence[EditedTable]
    followers: Sequence[ExpectedFollower]
    others: Mapping[str, Tensor] | None
    """None where only the tables cross, and the source's `left_behind` cannot be compared."""
    left_behind: Sequence[str]


def compare(
    to_check: Sequence[Checkpoint], expected: Expected, actual: Checkpoint, resources: Resources
) -> Verification:
    """Compares `actual` with what it should hold, and checks the checksums of `to_check`."""
    checker, tensors = Checker(), _tensors(to_check, done=())
    in_keys, compared = compare_keys(expected.tables, actual.tables)
    work: list[Difference | Scan] = [*in_keys, *compare_tables(expected.tables, actual.tables)]
    stored = {key: t for key, t in actual.outside_stacks.items() if key not in compared}
    of_follower: dict[object, ExpectedFollower] = {}
    for follower in expected.followers:
        items = _compare_follower(follower, stored.pop(_key_in(actual, follower, stored), None))
        of_follower |= dict.fromkeys(items, follower)
        work += items
    others = expected.others or {}
    # A layer that enters SparseCore gets a count of steps, which the source cannot have.
    stored = {k: t for k, t in stored.items() if k in others or k not in actual.step_counters}
    for item in () if expected.others is None else compare_tensors(others, stored):
        if isinstance(item, TensorComparison):
            checks = [side in tensors and checker.claim_tensor(side) for side in item.sides]
            item = replace(item, checks=tuple(checks))
        work.append(item)
    settings, unpaired = _compare_settings(expected.tables, actual.tables)
    work += settings
    row_scans = [item for item in work if isinstance(item, RowComparison)]
    tensor_scans = [item for item in work if isinstance(item, TensorComparison)]
    results = run_scans(row_scans, tensors, resources, checker, tensor_scans)
    differences = []
    for step in work:
        if difference := results[step] if isinstance(step, Scan) else step:
            is_row_of_follower = isinstance(step, Scan) and step in of_follower
            differences.append(
                _about(of_follower[step], difference.row) if is_row_of_follower else difference
            )
    checked, remarks = _coverage(to_check)
    if expected.others is None and (expected.left_behind or stored):
        uncompared = dict.fromkeys([*expected.left_behind, *stored, *unpaired])
        remarks.append(requests.NOT_COMPARED(tensors=uncompared))
    elif unpaired:
        remarks.append(requests.NO_COUNTERPART(tensors=unpaired))
    return Verification(
        ok=not differences,
        paths=[expected.path, actual.path],
        bytes_checked=checked,
        tables_compared=len(expected.tables),
        tensors_compared=len(others) + len(expected.followers),
        differences=differences,
        followers_compared=sum(each.leader is not None for each in expected.followers),
        slots_compared=sum(len(table.slots) for table in expected.tables),
        remarks=remarks,
    )


def _compare_settings(
    expected: Sequence[EditedTable], actual: Sequence[Table]
) -> tuple[list[Difference | Scan], list[str]]:
    """Returns comparisons of the settings that both sides store, and the keys of the others.

    A stack that joins several has room for one value, and takes that of its first table.
    """
    origins: dict[Tensor, Tensor] = {}
    unpaired: dict[str, None] = {}
    pairs = pair_up(expected, actual).items()
    for ours, theirs in sorted(pairs, key=lambda pair: actual[pair[1]].layout.offset):
        old = expected[ours].replaces or expected[ours].source
        before, after = old.settings if old else {}, actual[theirs].settings
        for name, tensor in {**before, **after}.items():
            if name not in before or name not in after:
                unpaired[tensor.key] = None
            elif origins.setdefault(after[name], before[name]) is not before[name]:
                unpaired[before[name].key] = None
    work = [item for b, a in origins.items() for item in compare_tensors({b.key: a}, {b.key: b})]
    return [*work], list(unpaired)


def _key_in(actual: Checkpoint, follower: ExpectedFollower, stored: Collection[str]) -> str:
    """Returns a follower's key. That of fused state may have changed with its table's name."""

    def kind(role: Role, key: str) -> object:
        return role if role is Role.ROWWISE else (role, key.rpartition(".")[2])

    leader, wanted = follower.leader, kind(follower.role, follower.key)
    if leader is None or not follower.role.is_state:
        return follower.key
    for table in actual.tables:
        is_leader = table.embedding == leader.embedding or follower.key not in stored
        if table.name == leader.name and is_leader:
            keys = [f.tensor.key for f in table.followers if kind(f.role, f.tensor.key) == wanted]
            if len(keys) == 1:
                return keys[0]
    return follower.key


def _compare_follower(follower: ExpectedFollower, stored: Tensor | None) -> list[Difference | Scan]:
    key, rows = follower.key, follower.rows
    if stored is None:
        return [Difference(f"Only the first checkpoint has the tensor {key!r}.", tensor=key)]
    wanted = rows.contents[PARAMETERS].stored_as(rows.shape[1])
    kinds = (
        f"{wanted.dtype}{list(follower.shape)}",
        f"{stored.dtype}{list(stored.shape)}",
    )
    if kinds[0] != kinds[1]:
        return [Difference(f"Tensor {key!r} is {kinds[0]} and {kinds[1]}.", tensor=key)]
    view = Table.viewing(rows.name, stored, wanted.width)
    actual = StoredRows(view, view.tensors[PARAMETERS])
    return [row_comparison(rows.name, rows, PARAMETERS, actual)] if math.prod(rows.shape) else []


def _about(follower: ExpectedFollower, matrix_row: int | None) -> Difference:
    if follower.leader is None:
        return Difference(f"Tensor {follower.key!r} differs.", tensor=follower.key)
    name, ids = follower.leader.name, follower.leader.shape[0]
    row = matrix_row % ids if matrix_row is not None and not follower.rows.shape[0] % ids else None
    where = "" if row is None else f" at id {row}"
    message = f"Tensor {follower.key!r}, which follows table {name!r}, differs{where}."
    return Difference(message, table=name, row=row, tensor=follower.key)


def check(
    checkpoints: Sequence[Checkpoint], done: Collection[Tensor], resources: Resources
) -> tuple[int, list[Remark]]:
    """Checks all but the `done` tensors. Gives the bytes that checksums cover, and warnings."""
    run_scans([], _tensors(checkpoints, done), resources)
    for table in (table for checkpoint in checkpoints for table in checkpoint.tables):
        if table.keys and table.keys.is_understood:
            keys_of(table)
    return _coverage(checkpoints)


def _tensors(checkpoints: Sequence[Checkpoint], done: Collection[Tensor]) -> Collection[Tensor]:
    return dict.fromkeys(t for each in checkpoints for t in each.all_tensors if t not in done)


def _coverage(checkpoints: Sequence[Checkpoint]) -> tuple[int, list[Remark]]:
    checked, warnings = 0, []
    for checkpoint in checkpoints:
        extents = {c.extent.address: c.extent for t in checkpoint.all_tensors for c in t.chunks}
        checked += sum(extent.size for extent in extents.values() if is_checkable(extent))
        if bare := sum(extent.size for extent in extents.values() if not is_checkable(extent)):
            warnings.append(requests.NO_CHECKSUM(size=format_size(bare), path=checkpoint.path))
    return checked, warnings

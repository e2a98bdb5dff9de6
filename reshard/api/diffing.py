"""`reshard.diff`: how far the values moved between two checkpoints, or along a run."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from reshard import storage
from reshard.analysis import changes, runs
from reshard.analysis.changes import TableChange, TensorChange
from reshard.analysis.shared_keys import SharedKeys
from reshard.analysis.surveys import dense_tensors, stored_parts
from reshard.api import running
from reshard.api.keywords import Count, Pairs, Strings, make_request, suggesting_keywords
from reshard.engine.run import Resources
from reshard.errors import DamagedError, RefusedError, ReshardError, listing
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.names import Names, expand_stars, pair_up
from reshard.model.report import Report
from reshard.model.tensor import Tensor
from reshard.remarks import Remark, Remarks
from reshard.remarks.analysis import (
    ONLY_DENSE_DIFFERS,
    SLOT_NOT_COMPARED,
    STEP_SKIPPED,
    TENSORS_NOT_COMPARED,
)
from reshard.remarks.core import log_warnings
from reshard.resolve.request import Request
from reshard.resolve.sources import read_checkpoint, read_counterpart, select
from reshard.storage import PathLike
from reshard.units import parse_count

_USUAL_TOP = 5


@dataclass(frozen=True)
class Comparison:
    equal: bool
    """Whether both have the same tables, with equal values in them and in the slots both have."""
    paths: list[str]
    tables: list[TableChange]
    tensors: list[TensorChange]
    """The floating-point tensors that both have outside the tables. `equal` ignores them."""
    only_in_a: list[str]
    only_in_b: list[str]


@dataclass(frozen=True)
class Diff(Report, Comparison):
    """The report on two checkpoints."""


@dataclass(frozen=True)
class Step(Comparison):
    """One checkpoint of a run against the one before."""

    step: int
    previous_step: int


@dataclass(frozen=True)
class RunDiff(Report):
    path: str
    steps: list[Step]
    """Every step but the first."""
    usual_changes: dict[str, float]
    """Each table's median relative change, over the steps at which it changed."""


@suggesting_keywords
def diff(
    a: PathLike,
    b: PathLike | None = None,
    *,
    only: Strings = None,
    top: Count | None = None,
    rename: Pairs[str] = None,
    table: Pairs[str] = None,
    slot: Pairs[str] = None,
    key: Pairs[str] = None,
    tokens: Pairs[PathLike] = None,
    vocab_format: str | None = None,
    reserved: Pairs[Count] = None,
    source_layouts: PathLike | None = None,
    layouts: PathLike | None = None,
    strict: bool = False,
    allow: Strings = None,
    memory: Count | None = None,
    workers: Count | None = None,
    dask: str | None = None,
    executor: Any = None,
    progress: Callable[[int, int], None] | None = None,
) -> Diff | RunDiff:
    """Measures how far the values moved from `a` to `b`, in any layouts, formats and dtypes.

    It compares numbers, not bits, in the rows and columns that both have, and by key where a
    table has keys. With no `b`, `a` is a run's folder, and each of its checkpoints is compared
    with the one before.

    Args:
        only: Compare just these tables of `a`, given as names or patterns.
        top: How many of the rows that moved most to list for each table and slot, if not 5.
        rename: {old: new}, for the tables that have another name in `b`.
        table, slot, source_layouts: Say where the tables of `a` are, as for `convert`.
        key, layouts: Say where those of `b` are, if it does not describe itself.
        tokens, vocab_format, reserved: Where one side goes by keys, the other's vocabulary.
        strict, allow: Raise StrictError at any warning, except those with these codes.
        memory, workers, dask, executor, progress: As for `convert`.
    """
    request = make_request(locals())
    rows = _USUAL_TOP if top is None else parse_count(top, "--top", least=0)
    if b is None:
        report: Diff | RunDiff = _diff_run(storage.normalize(a), request, rows)
    else:
        report = _diff_pair(a, b, request, rows)
    log_warnings(report.remarks)
    request.gate(report.remarks, report)
    return report


def _diff_pair(a: PathLike, b: PathLike, request: Request, top: int) -> Diff:
    first = _with_tables(read_checkpoint(a, request.reading))
    second = read_counterpart(b, first, request)
    remarks = Remarks([*first.notes, *second.notes])
    with running.resources(request.running, [first.path, second.path]) as resources:
        found = _compare(first, second, request, top, resources, remarks)
    remarks.extend(changes.not_finite_warnings(found.tables, found.tensors, second.path).values())
    if found.equal and (moved := [tensor.key for tensor in found.tensors if not tensor.is_equal]):
        remarks.add(ONLY_DENSE_DIFFERS(tensors=moved))
    return Diff(**vars(found), remarks=list(remarks))


def _diff_run(folder: str, request: Request, top: int) -> RunDiff:
    if flags := sorted(request.given & {"--rename", "--key", "--layouts"}):
        raise RefusedError(f"{flags[0]} describes a second checkpoint, and only a run is given.")
    remarks, steps = Remarks(), list[Step]()
    paths, not_finite = runs.steps_of(folder), dict[str, Remark]()
    with running.resources(request.running, [folder]) as resources:
        for (before, first), (step, second) in itertools.pairwise(_read(paths, request, remarks)):
            share = _as_part(resources, len(steps), len(paths) - 1)
            found = _compare(first, second, request, top, share, remarks)
            steps.append(Step(**vars(found), step=step, previous_step=before))
            # A NaN stays for good, so only the first step that has it is told.
            warnings = changes.not_finite_warnings(found.tables, found.tensors, second.path)
            not_finite |= {key: each for key, each in warnings.items() if key not in not_finite}
    usual = runs.usual_changes([step.tables for step in steps])
    remarks.extend(not_finite.values())
    remarks.extend(jump for step in steps for jump in runs.jumps(step.step, step.tables, usual))
    return RunDiff(folder, steps, usual, remarks=list(remarks))


def _read(
    paths: Sequence[tuple[int, str]], request: Request, remarks: Remarks
) -> Iterator[tuple[int, Checkpoint]]:
    """Opens a run's checkpoints in turn. One that the job is still writing is left out."""
    failures: list[ReshardError] = []
    for step, path in paths:
        try:
            checkpoint = _with_tables(read_checkpoint(path, request.reading))
        except (RefusedError, DamagedError) as error:
            failures.append(error)
            remarks.add(STEP_SKIPPED(path=path, reason=error))
        else:
            remarks.extend(checkpoint.notes)
            yield step, checkpoint
    if len(paths) - len(failures) < 2:
        raise failures[0]


def _as_part(resources: Resources, index: int, parts: int) -> Resources:
    """Returns the resources for one of several like comparisons, which share one progress bar."""
    if (show := resources.progress) is None:
        return resources
    return replace(resources, progress=lambda done, size: show(index * size + done, parts * size))


def _with_tables(checkpoint: Checkpoint) -> Checkpoint:
    checkpoint.require_readable()
    if not checkpoint.tables:
        raise RefusedError(
            f"{checkpoint.path} has no embedding tables to examine. `reshard-checkpoint inspect` "
            "lists its tensors, and --table NAME=KEY takes one for a table."
        )
    return checkpoint


def _compare(
    first: Checkpoint,
    second: Checkpoint,
    request: Request,
    top: int,
    resources: Resources,
    remarks: Remarks,
) -> Comparison:
    ours, names, their_names = select(first, request), Names(first.tables), Names(second.tables)
    partners = _partners(first, second, request.edits.rename)
    pairs = {names.label(t): (t, partners[t]) for t in ours if t in partners}
    if not pairs:
        raise RefusedError(
            f"{second.path} has none of the tables {listing(map(names.label, ours))}. Say where "
            "they are with --rename OLD=NEW, or with --key TEMPLATE if they are plain tensors."
        )
    remarks.extend(_unpaired_slots(pairs))
    theirs = [pair[1] for pair in pairs.values()]
    dense = _pair_tensors(
        dense_tensors(first, ours if request.only else None),
        dense_tensors(second, theirs if request.only else None),
        remarks,
    )
    tokens = {names.find(label, "--tokens"): each for label, each in request.edits.tokens.items()}
    keyed = {
        label: SharedKeys.of(one, other, tokens.get(one))
        for label, (one, other) in pairs.items()
        if one.keys or other.keys or one in tokens
    }
    pairs |= {label: shared.views for label, shared in keyed.items()}
    tables, tensors = changes.measure(pairs, dense, top, resources)
    tables = [keyed[t.name].restated(t) if t.name in keyed else t for t in tables]
    only_in_a = [names.label(t) for t in ours if t not in partners]
    paired = set(second.tables if request.only else partners.values())
    only_in_b = [their_names.label(t) for t in second.tables if t not in paired]
    equal = not (only_in_a or only_in_b) and all(table.is_equal for table in tables)
    return Comparison(equal, [first.path, second.path], tables, tensors, only_in_a, only_in_b)


def _pair_tensors(
    ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor], remarks: Remarks
) -> dict[str, tuple[Tensor, Tensor]]:
    pairs = {
        key: (tensor, theirs[key])
        for key, tensor in ours.items()
        if key in theirs and tensor.shape == theirs[key].shape
    }
    if unpaired := [key for key in {**ours, **theirs} if key not in pairs]:
        remarks.add(TENSORS_NOT_COMPARED(tensors=unpaired))
    return pairs


def _partners(
    first: Checkpoint, second: Checkpoint, rename: Mapping[str, str]
) -> dict[Table, Table]:
    names, their_names = Names(first.tables), Names(second.tables)
    partners = {
        names.find(old, "--rename"): their_names.find(new, "--rename")
        for old, new in expand_stars(rename, names.by_label).items()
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

"""Predicts the layouts that a TensorFlow job will choose, from what the source gives away."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from reshard.conventions.tensorflow.groups import (
    has_stacking_off,
    keepers,
    source_groups,
    stored_samples,
)
from reshard.errors import RefusedError, listing
from reshard.layout.stacking import Candidate, stack_tables
from reshard.layout.table import TableLayout, build_stack, by_stack, pad_width
from reshard.layout.topology import CORES_PER_DEVICE, Topology
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.target import EditedTable, StackingHints
from reshard.remarks import Remarks

_FIRST_WITH_LAYOUTS = (2, 17)
_FIRST_WITH_BATCH = (2, 21)
_WARNING = (
    "These layouts are predicted. If the job's differ at all, even in batch size, stock TensorFlow "
    "resets the optimizer slots or restores nothing, with no error. To be exact, use --layouts or "
    "--like, pin TableConfig(layout=...) from reshard.load_layouts, or call reshard.register()."
)


@dataclass(frozen=True)
class _FirstFeature:
    """TensorFlow counts the samples of a job's first feature only."""

    table: str
    samples: int | None
    stored: bool


def predict(
    tables: Sequence[EditedTable],
    topology: Topology,
    hints: StackingHints,
    source: Checkpoint,
    remarks: Remarks,
) -> list[TableLayout]:
    if hints.library_version and hints.library_version < _FIRST_WITH_LAYOUTS:
        raise RefusedError("--tf-version: TensorFlow reads stored layouts only from 2.17 on.")
    homes = {table.source.embedding for table in tables if table.source}
    stacked = [t for t in source.tables if t.embedding in homes and t.layout.topology]
    first = _first_feature(tables, stacked, hints, remarks)
    groups = _groups(tables, stacked, source, hints, remarks)
    samples = {first.table: first.samples or 0}
    layouts = stack_tables(
        (Candidate(t.name, t.shape, groups[t.name], samples.get(t.name, 0)) for t in tables),
        topology,
    )
    stack_of = {layout.name: layout.stack for layout in layouts}
    for names in hints.stacks:
        if len({stack_of[name] for name in names}) > 1:
            remarks.warnings.append(
                f"TensorFlow's limits split --stack {','.join(names)}. A job that pins its "
                "layouts can keep them together; pass those with --layouts."
            )
    _warn_of_pinned_layouts(stacked, source, remarks)
    remarks.warnings.append(_WARNING)
    extras = {t.name: t.source.layout.other_fields for t in tables if t.source}
    layouts = [replace(at, other_fields=extras.get(at.name, b"")) for at in layouts]
    if not first.stored:
        return layouts
    batch = (first.samples or 0) // topology.cores_per_device
    return [
        replace(at, batch_per_core=batch, features=1) if at.name == first.table else at
        for at in layouts
    ]


def _first_feature(
    tables: Sequence[EditedTable], stacked: Sequence[Table], hints: StackingHints, remarks: Remarks
) -> _FirstFeature:
    marked = next((table for table in stacked if table.layout.features), None)
    carried = next((table.name for table in tables if marked and table.source is marked), None)
    name = hints.first_table or carried or min(table.name for table in tables)
    samples = hints.batch_size or (stored_samples(marked.layout) if marked else None)
    stored = (
        hints.library_version >= _FIRST_WITH_BATCH if hints.library_version else samples is not None
    )
    assume = remarks.assumptions.append
    if not hints.first_table:
        reason = "as in the source" if carried else "the first by name"
        assume(f"The job's first feature looks up table {name!r}, {reason} (--first-table).")
    if samples is None:
        assume("The first feature's batch is too small to split a stack (--batch-size).")
    elif not hints.batch_size:
        assume(f"The first feature has {samples} samples per device, as before (--batch-size).")
    if not hints.library_version and stored:
        assume("The job runs TensorFlow 2.21 or later, which stores its batch (--tf-version).")
    if samples is None and (stored or not hints.library_version):
        if not hints.library_version:
            assume(
                "No batch size is stored, as up to TensorFlow 2.20 (--tf-version, --batch-size)."
            )
        remarks.warnings.append(
            "The job's batch size is unknown. Stock TensorFlow 2.21 and later will reset the "
            "optimizer slots unless you pass --batch-size."
        )
    return _FirstFeature(name, samples, stored)


def _groups(
    tables: Sequence[EditedTable],
    stacked: Sequence[Table],
    source: Checkpoint,
    hints: StackingHints,
    remarks: Remarks,
) -> dict[str, Hashable]:
    """For each table, a value that it shares with the tables of the same optimizer."""
    if hints.no_stacking:
        return {table.name: table.name for table in tables}
    carried = source_groups(stacked, hints, source) if source.format == "tf" else {}
    stacking_off = has_stacking_off(carried, source)
    chosen = {name: index for index, names in enumerate(hints.stacks) for name in names}
    kinds = {t.name: (pad_width(t.shape[1]), tuple(t.slots)) for t in tables}
    # A table of a new width is taken to have the optimizer of the others of that width.
    labels: dict[str, Hashable] = {
        table.name: carried.get(table.source) or keepers(table.source, source)
        for table in tables
        if table.source and pad_width(table.source.shape[1]) == pad_width(table.shape[1])
    }
    if stacking_off:
        labels = {name: name for name in kinds}
    usual = {kinds[name]: labels[name] for name in sorted(labels, reverse=True)}
    groups: dict[str, Hashable] = {
        name: (
            kind,
            ("chosen", chosen[name]) if name in chosen else labels.get(name, usual.get(kind)),
        )
        for name, kind in kinds.items()
    }
    for names in hints.stacks:
        if len({groups[name] for name in names}) > 1:
            raise RefusedError(
                f"--stack {','.join(names)}: tables in a stack need the same padded width and the "
                "same slots."
            )
    guessed: dict[Hashable, list[str]] = {}
    for name in sorted(kinds.keys() - chosen.keys()):
        guessed.setdefault(groups[name], []).append(name)
    if stacking_off and guessed:
        remarks.assumptions.append(
            "The job has stacking off: no tables of the source share a stack, though some could "
            "have (--stack)."
        )
    elif len(tables) > 1 and guessed:
        shown = "; ".join(listing(names) for names in list(guessed.values())[:8])
        remarks.assumptions.append(
            "Tables may share a stack (same optimizer, hyperparameters and padded width) in these "
            f"groups: {shown}{'; ...' * (len(guessed) > 8)} (--stack, --no-stacking)."
        )
    return groups


def _warn_of_pinned_layouts(stacked: Sequence[Table], source: Checkpoint, remarks: Remarks) -> None:
    for embedding in sorted({table.embedding for table in stacked}):
        stacks = by_stack(table.layout for table in stacked if table.embedding == embedding)
        for stack, layouts in stacks.items():
            if _is_custom(layouts, source):
                remarks.warnings.append(
                    f"Stack {stack!r} has a custom name, order or rotation, which the prediction "
                    "does not keep. If the target job pins its layouts too, pass --layouts."
                )


def _is_custom(layouts: Sequence[TableLayout], source: Checkpoint) -> bool:
    topology = layouts[0].topology
    assert topology
    if source.format == "tf":
        shapes = dict(sorted((layout.name, layout.shape) for layout in layouts))
        return set(layouts) != set(build_stack("_".join(shapes), shapes, topology))
    # Another framework names and orders its stacks in its own way, but rotates alike.
    steps = [topology.cores_per_device] if source.knows_devices else CORES_PER_DEVICE
    return all(
        any((at.rotation - index * step) % at.cores for index, at in enumerate(layouts))
        for step in steps
    )

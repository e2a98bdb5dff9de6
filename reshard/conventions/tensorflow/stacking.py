"""TensorFlow's stacking rule: forwards to predict layouts, and backwards to explain stored ones."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from reshard.conventions.tensorflow.checkpoint import BundleCheckpoint
from reshard.errors import RefusedError
from reshard.layout.stacking import FLOAT_BYTES, Candidate, Load, combined, first_fit, fits
from reshard.layout.table import TableLayout, build_stack, pad
from reshard.layout.topology import Topology
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.job_facts import (
    JobFacts,
    NextJob,
    TableFacts,
    are_needlessly_alone,
    stored_stacks,
)
from reshard.model.target import StackingHints
from reshard.remarks import stacking as said

_FRAMEWORK = "tensorflow"
_FIRST_WITH_LAYOUTS = (2, 17)
_FIRST_WITH_BATCH = (2, 21)
# A stack stays below 2**31 - 1 rows, 2 GiB on a device, and 2 MiB of activations on a core.
_LIMITS = ((1 << 31) - 2, (2 << 30) - 1, (2 << 20) - 1)


def _load(table: Candidate, topology: Topology) -> Load:
    rows, width = pad(table.shape, topology)
    device_bytes = rows * width * FLOAT_BYTES // topology.devices
    return rows, device_bytes, table.activation_bytes(topology.cores_per_device)


def stack_tables(tables: Iterable[Candidate], topology: Topology) -> list[TableLayout]:
    """Stacks tables in name order. Their `samples` are those of one device."""
    in_order = sorted(tables, key=lambda table: table.name)
    shapes = {table.name: table.shape for table in in_order}
    return [
        layout
        for names in first_fit(in_order, lambda table: _load(table, topology), _LIMITS)
        for layout in build_stack("_".join(names), {name: shapes[name] for name in names}, topology)
    ]


def infer_groups(stacks: Iterable[Sequence[Candidate]], topology: Topology) -> list[list[str]]:
    """Joins the stacks that only a limit kept apart, and returns the tables of each group.

    A table that would have fitted in an earlier stack of its width and `group`, and is not in
    it, must have had another optimizer.
    """
    in_name_order = [sorted(stack, key=lambda table: table.name) for stack in stacks]
    by_kind: dict[Hashable, list[list[list[tuple[str, Load]]]]] = {}
    for stack in sorted(in_name_order, key=lambda stack: stack[0].name):
        loads = [(table.name, _load(table, topology)) for table in stack]
        groups = by_kind.setdefault(stack[0].kind, [])
        for group in groups:
            if all(_had_no_room(earlier, loads) for earlier in group):
                group.append(loads)
                break
        else:
            groups.append([loads])
    return [
        [name for stack in group for name, _ in stack]
        for groups in by_kind.values()
        for group in groups
    ]


def _had_no_room(earlier: list[tuple[str, Load]], later: list[tuple[str, Load]]) -> bool:
    placed, held = 1, earlier[0][1]
    for name, load in later:
        while placed < len(earlier) and earlier[placed][0] < name:
            held = combined(held, earlier[placed][1])
            placed += 1
        if fits(combined(held, load), _LIMITS):
            return False
    return True


def job_facts(source: Checkpoint, tables: Sequence[Table], hints: StackingHints) -> JobFacts:
    """Tells the tables' optimizers apart, by who keeps their slots and by their stacks."""
    slots = source.optimizer_state.in_graph if isinstance(source, BundleCheckpoint) else {}
    keepers = {
        table: frozenset(slots[t.key].optimizer for t in table.tensors.values() if t.key in slots)
        for table in tables
    }
    optimizers: dict[Table, Hashable] = dict(keepers)
    stacked = [table for table in tables if table.layout.topology]
    for embedding in {table.embedding for table in stacked}:
        own = {table.name: table for table in stacked if table.embedding == embedding}
        topology = next(iter(own.values())).layout.topology
        assert topology
        samples = {n: t.layout.batch_per_core * topology.cores_per_device for n, t in own.items()}
        if hints.batch_size and not any(samples.values()):
            # Before 2.21 the batch is not stored, but it limited stacks all the same.
            samples[hints.first_table or min(own)] = hints.batch_size
        groups: dict[Table, Hashable] = {t: (tuple(t.slots), keepers[t]) for t in own.values()}
        stacks = [
            [Candidate(t.name, t.shape, groups[t], samples[t.name]) for t in stack]
            for stack in stored_stacks(own.values())
        ]
        for index, names in enumerate(infer_groups(stacks, topology)):
            optimizers |= {own[name]: (embedding, index) for name in names}
    # Two groups of one kind mean that a table had room in a stack, and stayed out of it.
    one_per_group = list({optimizers[table]: table for table in stacked}.values())
    all_alone = len(stored_stacks(stacked)) == len(stacked)
    return JobFacts(
        framework=_FRAMEWORK,
        in_order=stacked,
        tables={table: TableFacts(optimizer) for table, optimizer in optimizers.items()},
        stacking_off=all_alone and are_needlessly_alone(one_per_group, keepers.get),
        optimizers_inferred=True,
    )


def predict(job: NextJob) -> list[TableLayout]:
    """Returns the layouts that a `TPUEmbeddingV2` will choose."""
    if job.hints.library_version and job.hints.library_version < _FIRST_WITH_LAYOUTS:
        raise RefusedError("--tf-version: TensorFlow reads stored layouts only from 2.17 on.")
    first, samples = _first_feature(job)
    stores_batch, groups = _stores_batch(job, samples), _groups(job)
    candidates = [
        Candidate(name, table.shape, groups[name], (samples or 0) if name == first else 0)
        for name, table in job.tables.items()
    ]
    layouts = {layout.name: layout for layout in stack_tables(candidates, job.topology)}
    for names in job.hints.stacks:
        if len({layouts[name].stack for name in names}) > 1:
            job.remarks.add(said.STACK_SPLIT(tables=names, names=",".join(names)))
    for stack in job.facts.stacks:
        if _is_custom(stack, job.facts):
            job.remarks.add(said.CUSTOM_STACK_LOST(stack=stack[0].layout.stack))
    job.remarks.add(said.PREDICTED_FOR_TENSORFLOW())
    for old, name in job.new_names.items():
        layouts[name] = replace(layouts[name], other_fields=old.layout.other_fields)
    if stores_batch:
        batch = (samples or 0) // job.topology.cores_per_device
        layouts[first] = replace(layouts[first], batch_per_core=batch, features=1)
    return list(layouts.values())


def _first_feature(job: NextJob) -> tuple[str, int | None]:
    """Returns the table and the samples of the first feature, the only one that is counted."""
    hints = job.hints
    old, old_samples = job.first_feature or (None, None)
    carried = job.new_names.get(old) if old else None
    name, samples = hints.first_table or carried or min(job.tables), hints.batch_size or old_samples
    if not hints.first_table:
        reason = "as in the source" if carried else "the first by name"
        job.remarks.add(said.FIRST_TABLE(table=name, reason=reason))
    if samples is None:
        job.remarks.add(said.SMALL_FIRST_BATCH())
    elif not hints.batch_size:
        job.remarks.add(said.SAME_BATCH_PER_DEVICE(samples=samples))
    return name, samples


def _stores_batch(job: NextJob, samples: int | None) -> bool:
    """Returns whether the job's release of TensorFlow records the batch in its layouts."""
    version = job.hints.library_version
    stores = version >= _FIRST_WITH_BATCH if version else samples is not None
    if not version:
        job.remarks.add(said.STORES_BATCH() if stores else said.STORES_NO_BATCH())
    if samples is None and (stores or not version):
        job.remarks.add(said.BATCH_UNKNOWN())
    return stores


def _groups(job: NextJob) -> dict[str, Hashable]:
    """Returns for each table a value that it shares with those that it may be stacked with."""
    names = sorted(job.tables)
    groups: dict[str, Hashable] = {name: name for name in names}
    if job.hints.no_stacking:
        return groups
    if not job.assume_stacking_off():
        facts = job.table_facts(names, keep_groups=job.facts.framework == _FRAMEWORK)
        guessed: dict[Hashable, list[str]] = {}
        for name in job.unchosen(names):
            groups[name] = facts[name].optimizer
            kind = Candidate(name, job.tables[name].shape, groups[name]).kind
            guessed.setdefault(kind, []).append(name)
        if len(names) > 1:
            job.remarks.extend(said.GROUP(tables=group) for group in guessed.values())
    for index, stack in enumerate(job.hints.stacks):
        tables = [job.tables[name] for name in stack]
        if len({Candidate(t.name, t.shape, tuple(t.slots)).kind for t in tables}) > 1:
            raise RefusedError(
                f"--stack {','.join(stack)}: tables in a stack need the same padded width and the "
                "same slots."
            )
        groups |= dict.fromkeys(stack, index)
    return groups


def _is_custom(stack: Sequence[Table], facts: JobFacts) -> bool:
    """Whether the job that wrote a stack must have pinned its layouts."""
    # Another framework names and orders its stacks in its own way, but rotates alike.
    if facts.framework != _FRAMEWORK:
        return not facts.has_default_rotation(stack)
    topology, shapes = stack[0].layout.topology, dict(sorted((t.name, t.shape) for t in stack))
    assert topology
    return {table.layout for table in stack} != set(build_stack("_".join(shapes), shapes, topology))

"""Predicts the layouts that a jax-tpu-embedding job will choose."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from reshard.conventions.jax.source_job import FRAMEWORK
from reshard.layout import jax_stacking
from reshard.layout.jax_stacking import stack_name
from reshard.layout.stacking import Candidate
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Table
from reshard.model.job_facts import NextJob, TableFacts
from reshard.remarks import stacking as said

NamedStack = tuple[str, Sequence[str]]


def predict(job: NextJob) -> list[TableLayout]:
    related = job.facts.framework == FRAMEWORK
    names = job.in_order(as_before=related)
    tables = job.table_facts(names)
    samples = job.samples(tables)
    if not job.hints.batch_size:
        first = samples[names[0]][0]
        job.remarks.add(said.SAME_BATCH(samples=first) if first else said.SMALL_BATCH())
    totals = {name: sum(counts) for name, counts in samples.items()}
    steps = _custom_steps(job) if related else {}
    layouts = []
    for stack, members in _stacks(job, related, tables, totals):
        shapes = {name: job.tables[name].shape for name in members}
        layouts += jax_stacking.lay_out(
            stack, shapes, job.topology, _rotations(job, members, steps)
        )
    job.remarks.add(said.PREDICTED(loader="restore_checkpoint"))
    batch = totals[names[0]] // job.topology.cores
    return [
        replace(each, batch_per_core=batch, features=1) if batch and each.name == names[0] else each
        for each in layouts
    ]


def _stacks(
    job: NextJob, related: bool, tables: Mapping[str, TableFacts], samples: Mapping[str, int]
) -> list[NamedStack]:
    if job.hints.no_stacking:
        return [(name, [name]) for name in tables]
    stacks: list[NamedStack] = [(stack_name(names), names) for names in job.hints.stacks]
    if related and job.facts.by_hand is not None:
        job.remarks.add(said.STACKS_BY_HAND())
        for old in job.facts.by_hand:
            if names := job.survivors(old):
                # A stack that was named after its tables still is, after some are renamed.
                derived = old[0].layout.stack == stack_name(table.name for table in old)
                stacks.append((stack_name(names) if derived else old[0].layout.stack, names))
    elif not job.assume_stacking_off():
        stacks += _automatic_stacks(job, related, tables, samples)
    placed = {name for _, names in stacks for name in names}
    return stacks + [(name, [name]) for name in tables if name not in placed]


def _automatic_stacks(
    job: NextJob, related: bool, tables: Mapping[str, TableFacts], samples: Mapping[str, int]
) -> list[NamedStack]:
    names = job.unchosen(tables)
    if len(names) > 1:
        how = "calls auto_stack_tables, and its features look up the tables"
        job.remarks.add(said.AUTO_STACKING(how=how, tables=names))
    candidates = [
        Candidate(n, job.tables[n].shape, (tables[n].optimizer, tables[n].combiner), samples[n])
        for n in names
    ]
    limit = job.facts.activation_limit or jax_stacking.ACTIVATION_BYTES_LIMIT
    # A job can ask for long names, and then the source has one that was not cut.
    old_names = [table.layout.stack for table in job.facts.stacked] if related else []
    short = all(name == stack_name([name]) or "..." in name for name in old_names)
    made = jax_stacking.auto_stack(candidates, job.topology.cores, limit)
    return [(stack_name(members, short), members) for members in made]


def _custom_steps(job: NextJob) -> dict[Table, int | None]:
    """Returns the rotation step of each table in a custom stack. None stands for an uneven one."""
    steps: dict[Table, int | None] = {}
    for stack in job.facts.stacks:
        if not job.facts.has_default_rotation(stack):
            layouts = [table.layout for table in stack]
            step = jax_stacking.rotation_step(layouts) if len(stack) > 1 else None
            steps |= dict.fromkeys(stack, step)
            rotation = "custom rotations" if step is None else f"a custom rotation of {step}"
            name, cores = layouts[0].stack, layouts[0].cores
            job.remarks.add(said.CUSTOM_ROTATION(stack=name, rotation=rotation, cores=cores))
    return steps


def _rotations(job: NextJob, names: Sequence[str], steps: Mapping[Table, int | None]) -> list[int]:
    sources = [job.tables[name].source for name in names]
    custom = [steps[table] for table in sources if table and table in steps]
    # auto_stack_tables takes one rotation for all of its stacks.
    if job.facts.by_hand is None and any(sources):
        custom += steps.values()
    if len(names) > 1 and not custom:
        job.remarks.add(said.DEFAULT_ROTATION())
    step = custom[0] if custom else job.topology.cores_per_device
    if step is None:
        return [table.layout.rotation if table else 0 for table in sources]
    return [index * step for index in range(len(names))]

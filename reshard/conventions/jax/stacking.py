"""What a JAX checkpoint shows of its job, and the layouts that the next job will choose."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from reshard.conventions.jax.spec import count_feature_samples, count_samples
from reshard.layout import jax_stacking
from reshard.layout.jax_stacking import stack_name
from reshard.layout.stacking import Candidate
from reshard.layout.table import TableLayout, by_stack
from reshard.model.checkpoint import Table
from reshard.model.job_facts import (
    JobFacts,
    NextJob,
    TableFacts,
    are_needlessly_alone,
    stored_stacks,
)
from reshard.protos.embedding_spec_pb2 import StackSpec, TableSpec
from reshard.remarks import stacking as said

_FRAMEWORK = "jax"
NamedStack = tuple[str, Sequence[str]]


@dataclass(frozen=True)
class Specified:
    """A table's entries in the spec."""

    stack: StackSpec
    table: TableSpec

    @property
    def samples(self) -> int:
        return count_samples(self.stack, self.table)

    @property
    def facts(self) -> TableFacts:
        optimizer = self.table.optimizer.SerializeToString(deterministic=True)
        samples = tuple(map(count_feature_samples, self.table.feature_specs)) or (self.samples,)
        return TableFacts(optimizer, self.table.combiner, features=len(samples), samples=samples)


class SourceJob:
    def __init__(self, embeddings: Iterable[tuple[Sequence[Table], Sequence[StackSpec]]]) -> None:
        """Takes the tables of each embedding, as its layouts list them, and its spec if any."""
        self.specs: dict[Table | None, Specified] = {}
        self.ranks: dict[Table | None, int] = {}
        """The place of each table in the job's feature order."""
        self._made_by_hand: set[str] = set()
        for tables, specs in embeddings:
            named = {table.name: table for table in tables}
            for stack in specs:
                self.specs |= {named[t.table_name]: Specified(stack, t) for t in stack.table_specs}
            for table in self._in_feature_order(list(tables)):
                self.ranks[table] = len(self.ranks)

    def facts(self, tables: Sequence[Table], knows_devices: bool) -> JobFacts:
        in_order = sorted((t for t in tables if t in self.ranks), key=self.ranks.__getitem__)
        stacked = [table for table in in_order if table.layout.topology]
        known = {table: self.specs[table].facts for table in in_order if table in self.specs}
        for table in stacked:
            if table.layout.features and table not in known:
                samples = table.layout.batch_per_core * table.layout.cores
                known[table] = TableFacts(samples=(samples,))
        by_hand = any(table.embedding in self._made_by_hand for table in stacked)
        return JobFacts(
            framework=_FRAMEWORK,
            in_order=in_order,
            tables=known,
            stacking_off=by_hand and are_needlessly_alone(stacked, self._group),
            by_hand=stored_stacks(stacked) if by_hand else None,
            unexplained=by_hand,
            activation_limit=self._limit(in_order),
            knows_devices=knows_devices,
        )

    def _limit(self, tables: Sequence[Table]) -> int:
        stacks = (self.specs[table].stack for table in tables if table in self.specs)
        stated = (stack.activation_mem_bytes_limit for stack in stacks)
        return next(filter(None, stated), jax_stacking.ACTIVATION_BYTES_LIMIT)

    def _in_feature_order(self, tables: list[Table]) -> list[Table]:
        """Finds the order in which automatic stacking gives the stored stacks, if there is one.

        The spec lists tables stack by stack, while features in a dict go by name across stacks.
        """
        stacks = by_stack(table.layout for table in tables)
        if not tables[0].layout.topology:
            return tables
        orders = [tables]
        if all(table in self.specs and self.specs[table].table.feature_specs for table in tables):
            features = {table: self.specs[table].table.feature_specs[0] for table in tables}
            by_name = sorted(tables, key=lambda table: features[table].feature_name)
            orders = [by_name, tables] if _stack_order(by_name) == _stack_order(tables) else orders
        elif not any(table in self.specs for table in tables):
            orders.append(sorted(tables, key=lambda table: table.layout.offset))
        stored = {stack: [layout.name for layout in layouts] for stack, layouts in stacks.items()}
        for order in orders:
            candidates = map(self._candidate, order)
            made = jax_stacking.auto_stack(candidates, tables[0].layout.cores, self._limit(tables))
            for short in (True, False):
                if {jax_stacking.stack_name(names, short): names for names in made} == stored:
                    return order
        self._made_by_hand.add(tables[0].embedding)
        return tables

    def _group(self, table: Table) -> Hashable:
        facts = self.specs[table].facts if table in self.specs else TableFacts()
        return *table.slots, facts.optimizer, facts.combiner

    def _candidate(self, table: Table) -> Candidate:
        samples = self.specs[table].samples if table in self.specs else 0
        return Candidate(table.name, table.shape, self._group(table), samples)


def _stack_order(tables: Sequence[Table]) -> list[str]:
    return list(dict.fromkeys(table.layout.stack for table in tables))


def predict(job: NextJob) -> list[TableLayout]:
    related = job.facts.framework == _FRAMEWORK
    names = job.in_order(job.facts.in_order if related else ())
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

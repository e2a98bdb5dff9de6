"""The stacks that a `DistributedEmbedding` builds, and what its checkpoints show of the job."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from reshard.conventions.keras_rs.names import OPTIMIZERS
from reshard.errors import RefusedError, listing
from reshard.layout import jax_stacking, optimizers
from reshard.layout.stacking import Candidate
from reshard.layout.table import Shape, TableLayout
from reshard.layout.topology import Topology
from reshard.model.checkpoint import Table
from reshard.model.job_facts import (
    JobFacts,
    NextJob,
    TableFacts,
    are_needlessly_alone,
    stored_stacks,
)
from reshard.model.target import Stack
from reshard.remarks import stacking as said

_FRAMEWORK = "keras-rs"


@dataclass(frozen=True)
class TableConfig:
    name: str
    shape: Shape
    optimizer: str | None = None
    """None unless it is known, and one that keras-rs accepts."""
    group: tuple[Hashable, ...] = ()
    """Its optimizer's settings, and last its combiner. Automatic stacks hold only one group."""
    samples: tuple[int, ...] = ()
    """Of each feature that looks it up, on all devices together."""


@dataclass(frozen=True)
class LayerConfig:
    tables: Sequence[TableConfig]
    """Those on SparseCore, in the order of their features."""
    stacks: Sequence[Sequence[str]] | None = None
    """The stacks that the job asks for. None stands for `table_stacking="auto"`."""
    features: Sequence[str] = ()
    """The table of each feature, on SparseCore or off it, in the order of the job's structure."""

    def layouts(self, topology: Topology) -> list[TableLayout]:
        stacks = self.stacks
        if stacks is None:
            stacks = auto_stack(self.tables, topology)
        return lay_out(stacks, {table.name: table.shape for table in self.tables}, topology)


def auto_stack(tables: Iterable[TableConfig], topology: Topology) -> list[list[str]]:
    cores = topology.cores
    # The library rounds each feature's share of the samples down before it adds them up.
    candidates = [
        Candidate(table.name, table.shape, table.group, sum(n - n % cores for n in table.samples))
        for table in tables
    ]
    return jax_stacking.auto_stack(candidates, cores, jax_stacking.ACTIVATION_BYTES_LIMIT)


def lay_out(
    stacks: Sequence[Sequence[str]], shapes: Mapping[str, Shape], topology: Topology
) -> list[TableLayout]:
    """Lays out the stacks, and each other table alone under its own name, however long."""
    stacked = {name for names in stacks for name in names}
    named = [(jax_stacking.stack_name(names), names) for names in stacks]
    named += [(name, [name]) for name in shapes if name not in stacked]
    return [
        layout
        for stack, names in named
        for layout in jax_stacking.lay_out(stack, {name: shapes[name] for name in names}, topology)
    ]


def job_facts(tables: Sequence[Table], configs: Mapping[str, LayerConfig | None]) -> JobFacts:
    """Reads the job off its layer's config if that lists these tables, or else off their stacks."""
    stacked = {table.name: table for table in tables if table.layout.topology}
    layers = {table.embedding for table in tables}
    config = configs.get(layers.pop()) if len(layers) == 1 else None
    if not config or {table.name for table in config.tables} != stacked.keys():
        # The layer sorts its stacks by the least name in each.
        stacks = stored_stacks(table for table in tables if table.layout.topology)
        stacks.sort(key=lambda stack: min(table.name for table in stack))
        in_order = [table for stack in stacks for table in stack]
        off = are_needlessly_alone(in_order, lambda _: None)
        return JobFacts(framework=_FRAMEWORK, in_order=in_order, stacking_off=off, unexplained=True)
    known = {
        stacked[table.name]: TableFacts(table.group[:-1], table.group[-1:], samples=table.samples)
        for table in config.tables
    }
    by_hand = None
    if config.stacks is not None:
        by_hand = [[stacked[name] for name in names if name in stacked] for names in config.stacks]
    return JobFacts(
        framework=_FRAMEWORK,
        in_order=list(known),
        tables=known,
        stacking_off=by_hand is not None and all(len(stack) < 2 for stack in by_hand),
        by_hand=by_hand,
        configured=True,
    )


def predict(job: NextJob) -> list[TableLayout]:
    """Returns the layouts that a `DistributedEmbedding` will choose."""
    facts, related = job.facts, job.facts.framework == _FRAMEWORK
    # Features go by their keys, which stay when a table is renamed.
    by_old_name = sorted(facts.stacked, key=lambda table: table.name)
    names = job.in_order(facts.in_order if related else by_old_name)
    stacks = list(job.hints.stacks)
    if job.hints.no_stacking:
        stacks = []
    elif related and facts.by_hand is not None:
        stacks += filter(None, map(job.survivors, facts.by_hand))
    elif not job.assume_stacking_off():
        stacks += _automatic_stacks(job, names)
    if not facts.configured or any(table.source is None for table in job.edited):
        job.remarks.add(said.PREDICTED_FOR_KERAS())
    return lay_out(stacks, {name: job.tables[name].shape for name in names}, job.topology)


def _automatic_stacks(job: NextJob, names: Sequence[str]) -> list[list[str]]:
    tables, rest = job.table_facts(names, keep_apart=True), job.unchosen(names)
    samples = job.samples(tables)
    if len(rest) > 1 and not job.facts.configured:
        how = (
            'has table_stacking="auto", and its features, sorted by their keys, look up the tables'
        )
        job.remarks.add(said.AUTO_STACKING(how=how, tables=rest))
    if len(rest) > 1 and not job.hints.batch_size:
        first = samples[names[0]][0]
        guess = said.SAME_BATCH(samples=first) if first else said.BATCH_WITHOUT_EFFECT()
        job.remarks.add(said.BATCH_OF_CONFIG() if job.facts.configured else guess)
    configs = []
    for name in rest:
        group = tables[name].optimizer, tables[name].combiner
        configs.append(TableConfig(name, job.tables[name].shape, None, group, samples[name]))
    return auto_stack(configs, job.topology)


def require_buildable(stack: Stack, external_slots: Collection[str] = ()) -> str:
    """Returns the name of a stack's optimizer. Raises if no `DistributedEmbedding` builds it."""
    table, topology = stack.first, stack.topology
    optimizer = optimizers.identify(slot for slot in table.slots if slot not in external_slots)
    if optimizer is None or optimizer not in OPTIMIZERS:
        choices = optimizers.alternatives(name for name, slots in OPTIMIZERS.items() if slots)
        raise RefusedError(
            f"Table {table.name!r} has the slots of {optimizer or listing(table.slots)}, and "
            f"keras-rs has no such optimizer. Choose --optimizer {choices}, or leave "
            "the slots behind with --drop-slots."
        )
    shapes = {layout.name: layout.shape for layout in stack.layouts}
    if topology and jax_stacking.lay_out(stack.name, shapes, topology) != stack.layouts:
        raise RefusedError(
            f"Stack {stack.name!r} is rotated or padded in a way that keras-rs cannot build. "
            "Name the slice with --to instead."
        )
    return optimizer

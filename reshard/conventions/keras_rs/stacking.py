"""The stacks that a `DistributedEmbedding` builds from its configuration."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from reshard.layout import jax_stacking
from reshard.layout.stacking import Candidate
from reshard.layout.table import Shape, TableLayout
from reshard.layout.topology import Topology


@dataclass(frozen=True)
class TableConfig:
    name: str
    shape: Shape
    optimizer: str | None = None
    """None unless it is known, and one that keras-rs accepts."""
    group: Hashable = None
    """Only tables of one group (optimizer settings, combiner) are stacked automatically."""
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
    """A table that is in none of `stacks` lies alone, under its own name however long that is."""
    stacked = {name for names in stacks for name in names}
    named = [(jax_stacking.stack_name(names), names) for names in stacks]
    named += [(name, [name]) for name in shapes if name not in stacked]
    return [
        layout
        for stack, names in named
        for layout in lay_out_stack(stack, {name: shapes[name] for name in names}, topology)
    ]


def lay_out_stack(stack: str, shapes: Mapping[str, Shape], topology: Topology) -> list[TableLayout]:
    """keras-rs offers no choice of rotation."""
    rotations = [index * topology.cores_per_device for index in range(len(shapes))]
    return jax_stacking.lay_out(stack, shapes, topology, rotations)

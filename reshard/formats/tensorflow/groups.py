"""Which tables of a TensorFlow job shared an optimizer, as far as its layouts tell."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from reshard.layout.stacking import Candidate, infer_groups
from reshard.layout.table import TableLayout, by_stack
from reshard.model.checkpoint import Table
from reshard.model.target import StackingHints


def stored_samples(layout: TableLayout) -> int:
    return layout.batch_per_core * (layout.topology.cores_per_device if layout.topology else 0)


def source_groups(stacked: Sequence[Table], hints: StackingHints) -> dict[Table | None, Hashable]:
    groups: dict[Table | None, Hashable] = {}
    for embedding in {table.embedding for table in stacked}:
        tables = {table.name: table for table in stacked if table.embedding == embedding}
        layouts = [table.layout for table in tables.values()]
        samples = {layout.name: stored_samples(layout) for layout in layouts}
        if hints.batch_size and not any(samples.values()):
            # Before 2.21 the batch is not stored, but it limited stacks all the same.
            samples[hints.first_table or min(tables)] = hints.batch_size
        stacks = [
            [
                Candidate(t.name, t.shape, tuple(tables[t.name].slots), samples[t.name])
                for t in stack
            ]
            for stack in by_stack(layouts).values()
        ]
        assert layouts[0].topology
        for index, names in enumerate(infer_groups(stacks, layouts[0].topology)):
            groups |= {tables[name]: (embedding, index) for name in names}
    return groups

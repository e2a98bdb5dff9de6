"""Which tables of a TensorFlow job could share a stack, as far as its checkpoint tells."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from reshard.conventions.tensorflow.checkpoint import BundleCheckpoint
from reshard.layout.stacking import Candidate, infer_groups
from reshard.layout.table import TableLayout, by_stack
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.target import StackingHints


def stored_samples(layout: TableLayout) -> int:
    return layout.batch_per_core * (layout.topology.cores_per_device if layout.topology else 0)


def keepers(table: Table | None, source: Checkpoint | None) -> frozenset[int]:
    """The Keras optimizers that keep a table's slots. A stack has only one optimizer."""
    if table is None or not isinstance(source, BundleCheckpoint):
        return frozenset()
    slots = source.optimizer_state.in_graph
    return frozenset(slots[t.key].optimizer for t in table.tensors.values() if t.key in slots)


def source_groups(
    stacked: Sequence[Table], hints: StackingHints, source: Checkpoint | None = None
) -> dict[Table | None, Hashable]:
    """For each table, a value that it shares with the tables of the same optimizer."""
    groups: dict[Table | None, Hashable] = {}
    for embedding in {table.embedding for table in stacked}:
        tables = {table.name: table for table in stacked if table.embedding == embedding}
        layouts = [table.layout for table in tables.values()]
        samples = {layout.name: stored_samples(layout) for layout in layouts}
        if hints.batch_size and not any(samples.values()):
            # Before 2.21 the batch is not stored, but it limited stacks all the same.
            samples[hints.first_table or min(tables)] = hints.batch_size
        kinds = {name: (tuple(t.slots), keepers(t, source)) for name, t in tables.items()}
        stacks = [
            [Candidate(t.name, t.shape, kinds[t.name], samples[t.name]) for t in stack]
            for stack in by_stack(layouts).values()
        ]
        assert layouts[0].topology
        for index, names in enumerate(infer_groups(stacks, layouts[0].topology)):
            groups |= {tables[name]: (embedding, index) for name in names}
    return groups


def has_stacking_off(groups: Mapping[Table | None, Hashable], source: Checkpoint) -> bool:
    """Whether no two of these tables share a stack, though some could have."""
    tables = [table for table in groups if table]
    if len({(table.embedding, table.layout.stack) for table in tables}) < len(tables):
        return False
    # Two groups of one kind mean that a table had room in a stack, and stayed out of it.
    kinds = {(t.embedding, t.layout.padded_shape[1], *t.slots, keepers(t, source)) for t in tables}
    return len(set(groups.values())) > len(kinds)

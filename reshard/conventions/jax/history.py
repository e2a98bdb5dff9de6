"""What the source tells about the job that trained its tables."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from reshard.conventions.jax.spec import count_feature_samples, count_samples
from reshard.formats.orbax.reader import StepCheckpoint
from reshard.layout import jax_stacking
from reshard.layout.stacking import Candidate
from reshard.layout.table import by_stack
from reshard.model.checkpoint import Checkpoint, Table
from reshard.protos.embedding_spec_pb2 import StackSpec, TableSpec


@dataclass(frozen=True)
class Specified:
    """A table's entries in the spec."""

    stack: StackSpec
    table: TableSpec

    @property
    def samples(self) -> int:
        return count_samples(self.stack, self.table)

    @property
    def first_samples(self) -> int:
        """Of its first feature alone."""
        return next(map(count_feature_samples, self.table.feature_specs), self.samples)

    @property
    def optimizer(self) -> bytes:
        return self.table.optimizer.SerializeToString(deterministic=True)


class History:
    def __init__(self, source: Checkpoint) -> None:
        self.specs: dict[Table | None, Specified] = {}
        self.ranks: dict[Table | None, int] = {}
        """The place of each table of a JAX job in its feature order."""
        self.hand_made: set[str] = set()
        """The embeddings whose stacks automatic stacking would not have made."""
        if not isinstance(source, StepCheckpoint):
            return
        for embedding, description in source.descriptions.items():
            tables = {t.name: t for t in source.tables if t.embedding == embedding and not t.plain}
            for stack in description.specs:
                self.specs |= {tables[t.table_name]: Specified(stack, t) for t in stack.table_specs}
            for table in self._in_feature_order([tables[at.name] for at in description.layouts]):
                self.ranks[table] = len(self.ranks)

    def limit(self, tables: Sequence[Table | None]) -> int:
        stacks = (self.specs[table].stack for table in tables if table in self.specs)
        stated = (stack.activation_mem_bytes_limit for stack in stacks)
        return next(filter(None, stated), jax_stacking.ACTIVATION_BYTES_LIMIT)

    def _in_feature_order(self, tables: list[Table]) -> list[Table]:
        """The spec lists tables stack by stack. Features in a dict go by name across stacks."""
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
            made = jax_stacking.auto_stack(candidates, tables[0].layout.cores, self.limit(tables))
            for short in (True, False):
                if {jax_stacking.stack_name(names, short): names for names in made} == stored:
                    return order
        self.hand_made.add(tables[0].embedding)
        return tables

    def _candidate(self, table: Table) -> Candidate:
        spec = self.specs.get(table)
        group: Hashable = (*table.slots, spec and (spec.table.combiner, spec.optimizer))
        return Candidate(table.name, table.shape, group, spec.samples if spec else 0)


def _stack_order(tables: Sequence[Table]) -> list[str]:
    return list(dict.fromkeys(table.layout.stack for table in tables))

"""What a JAX checkpoint and its spec show of the job that wrote them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from reshard.conventions.jax.spec import count_feature_samples, count_samples
from reshard.layout import jax_stacking
from reshard.layout.stacking import Candidate
from reshard.layout.table import by_stack
from reshard.model.checkpoint import Table
from reshard.model.job_facts import JobFacts, TableFacts, are_needlessly_alone, stored_stacks
from reshard.protos.embedding_spec_pb2 import StackSpec, TableSpec

FRAMEWORK = "jax"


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
            framework=FRAMEWORK,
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

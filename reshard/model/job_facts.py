"""What a checkpoint shows of the job that wrote it, and what that implies for the next job.

The source's convention gives `JobFacts`. `NextJob` applies the edits and the user's hints to them,
and the target's convention stacks its tables. So no convention needs to know another.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from reshard.layout.jax_stacking import rotates_by
from reshard.layout.table import pad_width
from reshard.layout.topology import CORES_PER_DEVICE, Topology
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.target import EditedTable, StackingHints
from reshard.remarks import Remarks
from reshard.remarks.stacking import STACKING_OFF


@dataclass(frozen=True)
class TableFacts:
    """How a job trains a table and looks it up. That moves no row, but it decides what stacks."""

    optimizer: Hashable = None
    """Equal for the tables whose optimizers have the same settings."""
    combiner: Hashable = None
    length: int | None = None
    """The length of its sequences, if it has any."""
    features: int = 1
    samples: tuple[int, ...] = ()
    """The samples of each of its features on all devices together, if they are stored."""


@dataclass(frozen=True, kw_only=True)
class JobFacts:
    framework: str = ""
    """Feature order, and stacks that were made by hand, only carry over within a framework."""
    in_order: Sequence[Table] = ()
    """The tables on SparseCore, and any others with a known place, in the order of the features."""
    tables: Mapping[Table, TableFacts] = field(default_factory=dict)
    """Those tables of which anything is known."""
    stacking_off: bool = False
    by_hand: Sequence[Sequence[Table]] | None = None
    """The stacks that the job asks for, unless it leaves them to its framework."""
    configured: bool = False
    """Whether these facts come from the job's own config, so that nothing is guessed."""
    unexplained: bool = False
    """Whether `tables` may lack the reason why two stacks were kept apart."""
    optimizers_inferred: bool = False
    """Whether the optimizers were only told apart by the stacks, and so within each width."""
    activation_limit: int | None = None
    knows_devices: bool = True

    @cached_property
    def stacked(self) -> list[Table]:
        return [table for table in self.in_order if table.layout.topology]

    @cached_property
    def stacks(self) -> list[list[Table]]:
        return stored_stacks(self.stacked)

    def has_default_rotation(self, stack: Sequence[Table]) -> bool:
        """Whether each table of a stored stack is rotated one device further than the last."""
        topology = stack[0].layout.topology
        assert topology
        steps = [topology.cores_per_device] if self.knows_devices else CORES_PER_DEVICE
        return any(rotates_by([table.layout for table in stack], step) for step in steps)


def stored_stacks(tables: Iterable[Table]) -> list[list[Table]]:
    """Groups tables by their stack, each in the order in which its tables lie."""
    stacks: dict[tuple[str, str], list[Table]] = {}
    for table in tables:
        stacks.setdefault((table.embedding, table.layout.stack), []).append(table)
    return [sorted(stack, key=lambda t: (t.layout.offset, t.name)) for stack in stacks.values()]


def are_needlessly_alone(tables: Sequence[Table], group: Callable[[Table], Hashable]) -> bool:
    """Whether no two tables share a stack, though some have the same width, slots and group."""
    kinds = {(table.embedding, _kind(table), group(table)) for table in tables}
    return len(kinds) < len(stored_stacks(tables)) == len(tables)


def _kind(table: Table | EditedTable) -> Hashable:
    return pad_width(table.shape[1]), *table.slots


@dataclass(frozen=True)
class NextJob:
    """One embedding of the job whose layouts are to be predicted."""

    edited: Sequence[EditedTable]
    topology: Topology
    hints: StackingHints
    source: Checkpoint
    facts: JobFacts
    remarks: Remarks

    @cached_property
    def tables(self) -> Mapping[str, EditedTable]:
        return {table.name: table for table in self.edited}

    @cached_property
    def new_names(self) -> Mapping[Table, str]:
        return {table.source: table.name for table in self.edited if table.source}

    def in_order(self, leading: Sequence[Table]) -> list[str]:
        """Returns the tables in feature order: these of the source, and then the rest by name."""
        ranks = {self.new_names.get(table): rank for rank, table in enumerate(leading)}

        def place(name: str) -> tuple[bool, int, str]:
            return name != self.hints.first_table, ranks.get(name, len(leading)), name

        return sorted(self.tables, key=place)

    def unchosen(self, names: Iterable[str]) -> list[str]:
        """Returns those of the tables that no `--stack` names."""
        chosen = {name for stack in self.hints.stacks for name in stack}
        return [name for name in names if name not in chosen]

    def survivors(self, stack: Sequence[Table]) -> list[str]:
        """Returns the new names of a stored stack's tables, unless they are dropped or chosen."""
        return self.unchosen(self.new_names[table] for table in stack if table in self.new_names)

    def assume_stacking_off(self) -> bool:
        """Returns whether the source had stacking off, and if so says that this job has too."""
        if self.facts.stacking_off and self.unchosen(self.tables):
            self.remarks.add(STACKING_OFF())
        return self.facts.stacking_off

    @cached_property
    def first_feature(self) -> tuple[Table, int] | None:
        """The table whose layout records the batch, and its samples on one device."""
        for table in self.facts.stacked:
            if table.layout.features and table.layout.topology:
                return table, table.layout.batch_per_core * table.layout.topology.cores_per_device
        return None

    def table_facts(
        self, names: Sequence[str], *, keep_apart: bool = False, keep_groups: bool = False
    ) -> dict[str, TableFacts]:
        """Returns the facts of each table after the edits, in the order of `names`.

        A table that is new, or has a new optimizer, is like the first of its width and slots.

        Args:
            keep_apart: Whether stacks stay apart if the source does not show why they were.
            keep_groups: Whether tables whose optimizers differed still differ with new slots.
        """
        facts, tables = self.facts, self.tables
        known = {n: facts.tables[t] for t, n in self.new_names.items() if t in facts.tables}
        optimizers = {name: each.optimizer for name, each in known.items()}
        # With another batch, tables may join that only the old batch kept apart.
        if keep_apart and facts.unexplained and not self.hints.batch_size:
            optimizers = {
                name: (stack[0].embedding, stack[0].layout.stack)
                for stack in facts.stacks
                for name in filter(None, map(self.new_names.get, stack))
            }

        def keeps_optimizer(table: EditedTable) -> bool:
            assert table.source
            widened = pad_width(table.source.shape[1]) != pad_width(table.shape[1])
            same_slots = keep_groups or table.slots == table.source.slots
            return same_slots and not (widened and facts.optimizers_inferred)

        optimizers = {n: label for n, label in optimizers.items() if keeps_optimizer(tables[n])}
        last_first = list(reversed(names))
        usual = {_kind(tables[n]): optimizers[n] for n in last_first if n in optimizers}
        peers = {_kind(tables[n]): known[n] for n in last_first if n in known}
        first = next((known[name] for name in names if name in known), TableFacts())
        found = {}
        for name in names:
            kind = _kind(tables[name])
            own = known.get(name) or replace(peers.get(kind, first), features=1, samples=())
            optimizer = (*tables[name].slots, optimizers.get(name, usual.get(kind)))
            found[name] = replace(own, optimizer=optimizer)
        return found

    def samples(self, tables: Mapping[str, TableFacts]) -> dict[str, tuple[int, ...]]:
        """Returns the samples of each table's features on all devices, or 0 where nothing tells.

        `--batch-size` is the first feature's share of one device, and the others keep their ratio.
        """
        devices = self.topology.devices
        recorded = self.first_feature[1] * devices if self.first_feature else 0
        first = next((each.samples[0] for each in tables.values() if any(each.samples)), recorded)
        samples = {n: each.samples if any(each.samples) else (first,) for n, each in tables.items()}
        if not self.hints.batch_size:
            return samples
        total = self.hints.batch_size * devices
        return {
            name: tuple(count * total // first if first else total for count in counts)
            for name, counts in samples.items()
        }

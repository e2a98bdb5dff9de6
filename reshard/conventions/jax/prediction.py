"""Predicts the layouts that a JAX job will choose, from what the source gives away."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from reshard.conventions.jax.history import History
from reshard.conventions.jax.rotations import Rotations
from reshard.conventions.tensorflow.groups import source_groups
from reshard.errors import RefusedError, listing
from reshard.layout import jax_stacking
from reshard.layout.stacking import Candidate
from reshard.layout.table import TableLayout, by_stack, pad_width
from reshard.layout.topology import Topology
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.target import EditedTable, StackingHints
from reshard.remarks import Remarks

_WARNING = (
    "These layouts are predicted, and restore_checkpoint does not check them: if the job's differ, "
    "it fails or, with the same shapes, misplaces rows. --into, --like and --layouts are exact."
)


def predict(
    tables: Sequence[EditedTable],
    topology: Topology,
    hints: StackingHints,
    source: Checkpoint,
    remarks: Remarks,
) -> list[TableLayout]:
    if hints.library_version:
        raise RefusedError("--tf-version is for TensorFlow targets, and this one is JAX.")
    history = History(source)
    homes = {table.source.embedding for table in tables if table.source}
    stacked = [t for t in source.tables if t.embedding in homes and t.layout.topology]
    last = len(history.ranks)
    in_order = sorted(
        tables,
        key=lambda t: (t.name != hints.first_table, history.ranks.get(t.source, last), t.name),
    )
    job = _Job({table.name: table for table in in_order}, topology, history, stacked, remarks)
    samples = job.samples(hints.batch_size, source.format)
    rotations = Rotations(source, stacked, history, remarks)
    layouts = []
    for stack, names in job.stacks(hints, samples, source.format):
        members = [job.tables[name] for name in names]
        shapes = {table.name: table.shape for table in members}
        layouts += jax_stacking.lay_out(stack, shapes, topology, rotations.of(members, topology))
    remarks.warnings.append(_WARNING)
    first = in_order[0].name
    batch = samples[first] // topology.cores
    return [
        replace(at, batch_per_core=batch, features=1) if batch and at.name == first else at
        for at in layouts
    ]


@dataclass(frozen=True)
class _Job:
    tables: Mapping[str, EditedTable]
    """In feature order."""
    topology: Topology
    history: History
    stacked: Sequence[Table]
    remarks: Remarks

    def samples(self, batch_size: int | None, source_format: str) -> dict[str, int]:
        """Of each table, on all devices. A JAX job states that, and TensorFlow's one device's."""
        specs, devices = self.history.specs, self.topology.devices
        known = {n: specs[t.source].samples for n, t in self.tables.items() if t.source in specs}
        usual = next(iter(known.values()), 0)
        for layout in (table.layout for table in self.stacked if table.layout.features):
            assert layout.topology
            their_devices = layout.topology.devices if source_format == "orbax" else devices
            usual = (
                usual or layout.batch_per_core * layout.topology.cores_per_device * their_devices
            )
        samples = {name: known.get(name) or usual for name in self.tables}
        specified = (specs[table.source] for table in self.tables.values() if table.source in specs)
        first = next((spec.first_samples for spec in specified), 0) or usual
        if batch_size:
            total = batch_size * devices
            samples = {
                n: count * total // first if first else total for n, count in samples.items()
            }
        elif usual:
            self.remarks.assumptions.append(
                f"The first feature has {first} samples on all devices together, as the source "
                "implies (--batch-size, which is per device)."
            )
        else:
            self.remarks.assumptions.append(
                "The batch is too small to split a stack (--batch-size)."
            )
        return samples

    def stacks(
        self, hints: StackingHints, samples: Mapping[str, int], source_format: str
    ) -> list[tuple[str, Sequence[str]]]:
        if hints.no_stacking:
            return [(name, [name]) for name in self.tables]
        chosen = {name for names in hints.stacks for name in names}
        rest = {name: table for name, table in self.tables.items() if name not in chosen}
        stacks = [(jax_stacking.stack_name(names), names) for names in hints.stacks]
        if any(table.embedding in self.history.hand_made for table in self.stacked):
            return stacks + self._as_before(rest)
        groups = self._groups(source_format)
        candidates = [Candidate(n, t.shape, groups[n], samples[n]) for n, t in rest.items()]
        limit = self.history.limit([table.source for table in rest.values()])
        made = jax_stacking.auto_stack(candidates, self.topology.cores, limit)
        if len(rest) > 1:
            self.remarks.assumptions.append(
                "The job calls auto_stack_tables, and its features look up the tables in the order "
                f"{listing(rest)} (--stack, --no-stacking)."
            )
        short = source_format != "orbax" or all(
            table.layout.stack == jax_stacking.stack_name([table.layout.stack])
            or "..." in table.layout.stack
            for table in self.stacked
        )
        return stacks + [(jax_stacking.stack_name(names, short), names) for names in made]

    def _as_before(self, tables: Mapping[str, EditedTable]) -> list[tuple[str, Sequence[str]]]:
        """A stack that was named after its tables still is, after some are dropped or renamed."""
        self.remarks.assumptions.append(
            "The source's stacks are not those of auto_stack_tables, so they stay as they are "
            "(--stack, --no-stacking)."
        )
        new_names = {table.source: name for name, table in tables.items()}
        stacks: list[tuple[str, Sequence[str]]] = []
        for embedding in dict.fromkeys(table.embedding for table in self.stacked):
            old = {table.name: table for table in self.stacked if table.embedding == embedding}
            for stack, layouts in by_stack(table.layout for table in old.values()).items():
                names = [new_names[old[at.name]] for at in layouts if old[at.name] in new_names]
                derived = stack == jax_stacking.stack_name(at.name for at in layouts)
                if names:
                    stacks.append((jax_stacking.stack_name(names) if derived else stack, names))
        placed = {name for _, names in stacks for name in names}
        return stacks + [(name, [name]) for name in tables if name not in placed]

    def _groups(self, source_format: str) -> dict[str, Hashable]:
        """A table that is new, or has a new optimizer, joins the first of its width and slots."""
        labels: dict[Table | None, Hashable] = {
            table: spec.optimizer for table, spec in self.history.specs.items()
        }
        if source_format == "tf":
            labels = source_groups(self.stacked, StackingHints())
        kinds = {n: (pad_width(t.shape[1]), *t.slots) for n, t in self.tables.items()}
        kept = {
            name: labels[table.source]
            for name, table in self.tables.items()
            if table.source and table.source in labels and table.slots == table.source.slots
            # TensorFlow's groups differ by width too, so they say nothing of a widened table.
            if source_format != "tf" or pad_width(table.source.shape[1]) == kinds[name][0]
        }
        specs = {name: self.history.specs.get(table.source) for name, table in self.tables.items()}
        combiners = {name: spec.table.combiner for name, spec in specs.items() if spec}
        usual = {kinds[name]: label for name, label in reversed(kept.items())}
        usual_combiner = {kinds[name]: combiner for name, combiner in reversed(combiners.items())}
        return {
            name: (
                kind,
                kept.get(name, usual.get(kind)),
                combiners.get(name, usual_combiner.get(kind)),
            )
            for name, kind in kinds.items()
        }

"""Predicts the stacks that a keras-rs job will build, and refuses those that it cannot."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol, runtime_checkable

from reshard.conventions.keras_rs import stacking
from reshard.conventions.keras_rs.names import OPTIMIZERS, in_variable_order
from reshard.conventions.keras_rs.stacking import LayerConfig, TableConfig
from reshard.conventions.tensorflow.groups import source_groups
from reshard.errors import RefusedError, listing
from reshard.layout import optimizers
from reshard.layout.table import TableLayout, pad_width
from reshard.layout.topology import Topology
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.target import EditedTable, Stack, StackingHints
from reshard.remarks import Remarks

_WARNING = (
    "These layouts are predicted, and Keras checks only shapes: if the job stacks its tables in "
    "another order, it loads misplaced rows. --into, --like and --layouts are exact."
)


@runtime_checkable
class HasKerasLayers(Protocol):
    @property
    def keras_layers(self) -> Mapping[str, LayerConfig | None]:
        """Each keras-rs layer by embedding, with its config if the checkpoint has that."""


def predict(
    tables: Sequence[EditedTable],
    topology: Topology,
    hints: StackingHints,
    source: Checkpoint,
    remarks: Remarks,
) -> list[TableLayout]:
    if hints.library_version:
        raise RefusedError("--tf-version is for TensorFlow targets, and this one is keras-rs.")
    layers = source.keras_layers if isinstance(source, HasKerasLayers) else {}
    homes = list(dict.fromkeys(table.source.embedding for table in tables if table.source))
    before = [t for t in source.tables if t.embedding in homes and t.layout.topology]
    config = layers.get(homes[0]) if len(homes) == 1 else None
    if config and {t.name for t in config.tables} != {table.name for table in before}:
        config = None
    if config:
        configured = {table.name: table for table in config.tables}
        known = {table: configured[table.name] for table in before}
        known = dict(sorted(known.items(), key=lambda item: list(configured).index(item[0].name)))
    else:
        known = _inferred(before, source, not layers.keys().isdisjoint(homes), hints)
    configs = _target_configs(tables, known, hints, topology)
    shapes = {table.name: table.shape for table in configs}
    stacks = [] if hints.no_stacking else list(hints.stacks)
    chosen = {name for names in stacks for name in names}
    rest = [table for table in configs if table.name not in chosen]
    if config and config.stacks is not None and not hints.no_stacking:
        new_names = {t.source.name: t.name for t in tables if t.source and t.name not in chosen}
        kept = ([new_names[old] for old in names if old in new_names] for names in config.stacks)
        stacks += filter(None, kept)
    elif not hints.no_stacking:
        stacks += stacking.auto_stack(rest, topology)
        if len(rest) > 1:
            remarks.assumptions += _assumptions(rest, config, hints)
    if not config or any(table.source is None for table in tables):
        remarks.warnings.append(_WARNING)
    return stacking.lay_out(stacks, shapes, topology)


def _inferred(
    before: Sequence[Table], source: Checkpoint, is_keras: bool, hints: StackingHints
) -> dict[Table, TableConfig]:
    """What the source's stacks give away of the job, in the likely order of its features."""
    groups: Mapping[Table | None, Hashable] = {t: (t.embedding, t.layout.stack) for t in before}
    in_order = sorted(before, key=lambda table: table.name)
    if is_keras:
        stacks = in_variable_order(table.layout for table in before)
        ranks = {at: rank for rank, at in enumerate(at for stack in stacks for at in stack)}
        in_order.sort(key=lambda table: ranks[table.layout])
    if source.format == "tf":
        groups = source_groups(before, StackingHints())
    elif hints.batch_size and len(set(groups.values())) < len(before):
        # The job stacks, so it may have been only its batch that kept like tables apart.
        groups = dict.fromkeys(before)
    return {table: TableConfig(table.name, table.shape, group=groups[table]) for table in in_order}


def _target_configs(
    tables: Sequence[EditedTable],
    known: Mapping[Table, TableConfig],
    hints: StackingHints,
    topology: Topology,
) -> list[TableConfig]:
    """A table that is new, or has a new optimizer, joins the first of its width and slots."""
    ranks: dict[Table | None, int] = {table: rank for rank, table in enumerate(known)}
    in_order = sorted(
        tables, key=lambda t: (t.name != hints.first_table, ranks.get(t.source, len(ranks)), t.name)
    )
    kinds = {table: (pad_width(table.shape[1]), *table.slots) for table in in_order}
    old = {
        table: known[table.source] for table in in_order if table.source in known and table.source
    }
    kept = {t: was.group for t, was in old.items() if t.source and t.slots == t.source.slots}
    usual_groups = {kinds[table]: group for table, group in reversed(kept.items())}
    usual = next((was.samples[0] for was in old.values() if was.samples), 0)
    configs = []
    for table in in_order:
        group = kinds[table], kept.get(table, usual_groups.get(kinds[table]))
        samples = (old[table].samples if table in old else ()) or (usual,)
        config = TableConfig(table.name, table.shape, group=group, samples=samples)
        if hints.batch_size:
            total = hints.batch_size * topology.devices
            scaled = tuple(count * total // usual if usual else total for count in samples)
            config = replace(config, samples=scaled)
        configs.append(config)
    return configs


def _assumptions(
    tables: Sequence[TableConfig], config: LayerConfig | None, hints: StackingHints
) -> list[str]:
    found = []
    if not config:
        found.append(
            'The job has table_stacking="auto", and its features, sorted by their keys, look up '
            f"the tables in the order {listing(table.name for table in tables)} (--stack, "
            "--no-stacking)."
        )
    if not hints.batch_size:
        found.append(
            "The batch of all devices together stays as the config has it (--batch-size, which is "
            "per device)."
            if config
            else "The batch neither splits nor joins any stack (--batch-size)."
        )
    return found


def require_buildable(stack: Stack, external_slots: Collection[str] = ()) -> str:
    """Refuses a stack that no `DistributedEmbedding` has, and else names its optimizer."""
    table, topology = stack.members[0][0], stack.topology
    optimizer = optimizers.identify(slot for slot in table.slots if slot not in external_slots)
    if optimizer is None or optimizer not in OPTIMIZERS:
        raise RefusedError(
            f"Table {table.name!r} has the slots of {optimizer or listing(table.slots)}, and "
            "keras-rs has no such optimizer. Choose --optimizer adagrad, adam or ftrl, or leave "
            "the slots behind with --drop-slots."
        )
    shapes = {layout.name: layout.shape for layout in stack.layouts}
    if topology and stacking.lay_out_stack(stack.name, shapes, topology) != stack.layouts:
        raise RefusedError(
            f"Stack {stack.name!r} is rotated or padded in a way that keras-rs cannot build. "
            "Name the slice with --to instead."
        )
    return optimizer

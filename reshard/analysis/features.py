"""Matches the columns of a sample to the target's tables, and settles the size of a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from reshard import remarks
from reshard.analysis.samples import Column
from reshard.errors import RefusedError, listing, suggestion
from reshard.layout.table import TableLayout
from reshard.layout.topology import Topology
from reshard.model.checkpoint import Table
from reshard.model.names import Names
from reshard.model.target import EditedTable, StackingHints
from reshard.remarks.analysis import BATCH_IMPLIED, COLUMNS_NOT_COUNTED, LENGTH_ASSUMED
from reshard.resolve.request import Request
from reshard.resolve.target import Target


@dataclass(frozen=True, eq=False)
class Feature:
    name: str
    column: Column
    table: EditedTable
    layout: TableLayout
    samples_per_core: int
    """In one batch."""
    places_per_core: int | None
    """For a TorchRec sequence: a device packs its ids in order, and each core takes this many."""


class Lookups:
    """The names under which a sample may give the ids of each table."""

    def __init__(self, target: Target, topology: Topology, origin: str) -> None:
        self._target, self._topology, self._origin = target, topology, origin
        self._layouts = {
            table: layout
            for stack in target.stacks
            if stack.topology
            for table, layout in stack.members
        }
        self._tables = Names(self._layouts)
        stored = target.source.features()
        self._stored = {
            table: stored.get((table.source.embedding, table.source.name), {})
            for table in self._layouts
            if table.source
        }
        in_order = sorted(self._stored, key=lambda table: not self._layouts[table].features)
        self._stored_batch = next((n for t in in_order for n in self._stored[t].values()), 0)
        kept = {table.source: table for table in self._layouts}
        # A feature's name counts for more than a table's, and a new name for more than an old one.
        self._by_name: dict[str, EditedTable | None] = {}
        for label, old in Names(target.source.tables).by_label.items():
            features = stored.get((old.embedding, old.name), {})
            self._by_name |= dict.fromkeys([label, *features], kept.get(old))
        self._by_name |= self._tables.by_label
        self._by_name |= {name: t for t, features in self._stored.items() for name in features}

    def global_batch(self, request: Request) -> int:
        """Returns the first feature's samples on all devices together."""
        if request.stacking.batch_size:
            return request.stacking.batch_size * self._topology.devices
        batch = self._implied_batch(
            is_predicted=not (request.like or request.layouts or request.into)
        )
        self._target.remarks.add(BATCH_IMPLIED(slice=self._topology.name, samples=batch))
        return batch

    def _implied_batch(self, is_predicted: bool) -> int:
        topology, source = self._topology, self._target.source
        # A JAX job states its batch for all devices together, and a TensorFlow job for one.
        if self._stored_batch and is_predicted and source.format == self._target.format.name:
            return self._stored_batch
        for layout in (*self._layouts.values(), *(table.layout for table in source.tables)):
            if layout.topology and layout.features and layout.batch_per_core:
                return layout.batch_per_core * layout.topology.cores_per_device * topology.devices
        raise RefusedError(
            f"--ids needs the size of a batch, and {source.path} stores none. Give --batch-size, "
            "the samples per device."
        )

    def match(self, columns: Mapping[str, Column], batch: int) -> list[Feature]:
        features, unknown = [], []
        for name, column in columns.items():
            known = name if name in self._by_name else name.rpartition("/")[0]
            if known not in self._by_name:
                unknown.append(name)
            elif table := self._by_name[known]:
                if column.fault:
                    raise RefusedError(f"--ids: {name!r} in {self._origin} {column.fault}.")
                per_core = self._samples_per_core(name, column, table, batch)
                places = self._places_per_core(column, table, batch)
                layout = self._layouts[table]
                features.append(Feature(name, column, table, layout, per_core, places))
        covered = len({feature.table for feature in features}) == len(self._layouts)
        # Parquet's other columns are labels and dense features, unless one is a misspelt table.
        doubtful = [
            name for name in unknown if not (columns[name].optional and columns[name].fault)
        ]
        self._account_for(doubtful, covered and all(columns[name].optional for name in doubtful))
        if not features:
            raise RefusedError(
                f"--ids: {self._origin} has no ids for any table. Name its arrays or columns after "
                f"the tables: {listing(self._tables.by_label)}."
            )
        return features

    def missing(self, tables: Sequence[EditedTable], features: Sequence[Feature]) -> list[str]:
        """Returns those of the tables, or of their stored features, that have no ids."""
        lacking = []
        for table in tables:
            given = [feature.name for feature in features if feature.table is table]
            stored = self._stored.get(table, {})
            if not given:
                lacking.append(self._tables.label(table))
            elif len(given) < len(stored):
                lacking += [name for name in stored if name not in given]
        return lacking

    def label(self, table: EditedTable) -> str:
        return self._tables.label(table)

    def _account_for(self, unknown: Sequence[str], harmless: bool) -> None:
        if not unknown:
            return
        advice = "To say that a feature looks up table T, name it T/FEATURE."
        if not harmless:
            known = [name for name, table in self._by_name.items() if table]
            raise RefusedError(
                f"--ids: {self._origin} has {listing(unknown)}, but no table or stored feature "
                f"has such a name. {suggestion(unknown[0], known)} {advice}"
            )
        self._target.remarks.add(COLUMNS_NOT_COUNTED(names=remarks.Listed(unknown)))

    def _samples_per_core(self, name: str, column: Column, table: EditedTable, batch: int) -> int:
        samples, cores = batch * column.steps, self._topology.cores
        if self._stored_batch and (stored := self._stored.get(table)):
            # Stored features keep their proportions when the batch changes.
            samples = stored.get(name, next(iter(stored.values()))) * batch // self._stored_batch
        if samples % cores or not samples:
            raise RefusedError(
                f"--ids: a batch has {samples:,} samples of {name!r}, which do not divide over the "
                f"{cores:,} cores of {self._topology.name}. Give a --batch-size (per device) that "
                f"is a multiple of {self._topology.cores_per_device}."
            )
        return samples // cores

    def _places_per_core(self, column: Column, table: EditedTable, batch: int) -> int | None:
        if self._target.format.name != "dcp":
            return None
        length = self._stored_lengths.get(table.source)
        if length is None and column.sequence_length:
            length = column.sequence_length
            self._target.remarks.add(LENGTH_ASSUMED(table=self.label(table), length=length))
        return length and batch * length // self._topology.cores

    @cached_property
    def _stored_lengths(self) -> dict[Table | None, int | None]:
        """The `max_seq_len` of each table, which only a TorchRec checkpoint stores."""
        source = self._target.source
        if source.format != "dcp":
            return {}
        facts = self._target.format.job_facts(source, source.tables, StackingHints())
        return {table: known.length for table, known in facts.tables.items()}


def count_batches(features: Sequence[Feature], cores: int, origin: str) -> int:
    def whole(feature: Feature) -> int:
        return feature.column.samples // (feature.samples_per_core * cores)

    fewest, most = min(features, key=whole), max(features, key=whole)
    if not whole(fewest):
        raise RefusedError(
            f"--ids: {fewest.name!r} in {origin} has {fewest.column.samples:,} samples, which is "
            f"less than one batch of {fewest.samples_per_core * cores:,} on all devices together. "
            "Give a longer sample, or check --batch-size, which is per device."
        )
    if whole(fewest) != whole(most):
        raise RefusedError(
            f"--ids: in {origin}, {fewest.name!r} has {fewest.column.samples:,} samples and "
            f"{most.name!r} has {most.column.samples:,}, which make {whole(fewest):,} and "
            f"{whole(most):,} batches. Give every feature the same examples. A sequence has the "
            "shape [examples, steps, k]."
        )
    return whole(fewest)

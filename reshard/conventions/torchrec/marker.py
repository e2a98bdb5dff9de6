"""What SparseCoreSavePlanner stores about the topology and, if it was given them, the stacks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reshard import limits
from reshard.containers.parsing import count, expect, text
from reshard.layout.table import TableLayout
from reshard.layout.topology import Topology

DEFAULT_CORES_PER_DEVICE = 2
"""What the planner stores, whatever the job has, unless it is told."""

_PLACES = {
    "row_offsets_in_shard": "row_offset_in_shard",
    "shard_rotations": "shard_rotation",
    "padded_vocab_sizes": "padded_vocab_size",
    "padded_embedding_dims": "padded_embedding_dim",
}
"""Each of these is stored twice: in a dict of the stack's, and in a field of the table's."""
_MARKER_FIELDS = {"world_size", "num_sc_per_device", "stacked_configs"}
_STACK_FIELDS = {
    *("stack_name", "stack_table_name", "stack_num_embeddings", "stack_embedding_dim"),
    *("feature_names", "total_sample_count_multiplier", "tables", *_PLACES),
}
_TABLE_FIELDS = {
    *("name", "num_embeddings", "embedding_dim", "is_bag", "pooling", "max_seq_len"),
    *("feature_names", *_PLACES.values()),
}


@dataclass(frozen=True)
class Lookup:
    """How the job looks a table up. That moves no row, but it decides which tables stack."""

    features: tuple[str, ...]
    pooling: str | None = "SUM"
    """None for sequences."""
    length: int | None = None

    @property
    def samples(self) -> int:
        """How many samples each example of a batch gives the table."""
        return len(self.features) * (self.length or 1)


Member = tuple[TableLayout, Lookup]


@dataclass(frozen=True)
class Marker:
    topology: Topology
    stacks: Mapping[str, Sequence[Member]]


def parse(stored: object, unknown: list[str]) -> Marker:
    """Parses a marker, and adds unknown fields to `unknown`. Call it under `parsing`."""
    fields = _known(stored, _MARKER_FIELDS, unknown)
    devices, cores = count(fields["world_size"]), count(fields["num_sc_per_device"])
    if not 0 < devices * cores <= limits.CORES:
        raise ValueError(f"its SparseCore marker has {devices} devices of {cores} cores")
    topology, configs = Topology(devices, cores), fields.get("stacked_configs") or {}
    stacks = {}
    for config in configs if isinstance(configs, list) else expect(configs, dict).values():
        stack = _known(config, _STACK_FIELDS, unknown)
        name = text(stack.get("stack_table_name") or stack["stack_name"])
        tables = [_known(table, _TABLE_FIELDS, unknown) for table in expect(stack["tables"], list)]
        if not tables:
            raise ValueError(f"its stack {name!r} has no tables")
        stacks[name] = [(_layout(name, stack, table, topology), _lookup(table)) for table in tables]
    return Marker(topology, stacks)


def _known(value: object, known: set[str], unknown: list[str]) -> dict[str, Any]:
    fields: dict[str, Any] = expect(value, dict)
    unknown += [f"sparsecore.{text(name)}" for name in fields if name not in known]
    return fields


def _layout(
    stack_name: str, stack: Mapping[str, Any], table: Mapping[str, Any], topology: Topology
) -> TableLayout:
    name = text(table["name"])
    for of_stack, of_table in _PLACES.items():
        if table.get(of_table, stack[of_stack][name]) != stack[of_stack][name]:
            raise ValueError(f"it gives table {name!r} two values of {of_table}")
    return TableLayout(
        name=name,
        stack=stack_name,
        topology=topology,
        shape=(count(table["num_embeddings"]), count(table["embedding_dim"])),
        padded_shape=(
            count(stack["padded_vocab_sizes"][name]),
            count(stack["stack_embedding_dim"]),
        ),
        stack_rows_per_core=count(stack["stack_num_embeddings"]) // topology.cores,
        offset=count(stack["row_offsets_in_shard"][name]),
        rotation=count(stack["shard_rotations"][name]),
    )


def _lookup(table: Mapping[str, Any]) -> Lookup:
    features = tuple(map(text, table.get("feature_names", ())))
    if table.get("is_bag") or table.get("pooling"):
        return Lookup(features, text(table.get("pooling") or "SUM"))
    return Lookup(features, None, count(table.get("max_seq_len") or 0) or None)


def serialize(marker: Marker) -> dict[str, Any]:
    return {
        "world_size": marker.topology.devices,
        "num_sc_per_device": marker.topology.cores_per_device,
        "stacked_configs": {name: _stack(name, tables) for name, tables in marker.stacks.items()},
    }


def _stack(name: str, members: Sequence[Member]) -> dict[str, Any]:
    rows, width = members[0][0].stack_shape
    tables = [_table(layout, lookup) for layout, lookup in members]
    return {
        "stack_name": name,
        "stack_table_name": name,
        "feature_names": [feature for _, lookup in members for feature in lookup.features],
        "stack_num_embeddings": rows,
        "stack_embedding_dim": width,
        "total_sample_count_multiplier": sum(lookup.samples for _, lookup in members),
        **{of_stack: {t["name"]: t[field] for t in tables} for of_stack, field in _PLACES.items()},
        "tables": tables,
    }


def _table(layout: TableLayout, lookup: Lookup) -> dict[str, Any]:
    return {
        "name": layout.name,
        "num_embeddings": layout.shape[0],
        "embedding_dim": layout.shape[1],
        "is_bag": lookup.pooling is not None,
        "pooling": lookup.pooling,
        "max_seq_len": lookup.length,
        "feature_names": list(lookup.features),
        "padded_vocab_size": layout.padded_shape[0],
        "padded_embedding_dim": layout.padded_shape[1],
        "row_offset_in_shard": layout.offset,
        "shard_rotation": layout.rotation % layout.cores,
    }

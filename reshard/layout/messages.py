"""Layouts to and from the protocol buffer that TensorFlow stores."""

from __future__ import annotations

from collections.abc import Iterable

from google.protobuf.message import DecodeError

from reshard import limits
from reshard.layout.table import TableLayout, find_fault
from reshard.layout.topology import Topology
from reshard.protos.layouts_pb2 import Layout, Layouts


def to_message(layout: TableLayout) -> Layout:
    assert layout.topology, "only sharded tables have a stored layout"
    message = Layout(
        table_name=layout.name,
        stacked_table_name=layout.stack,
        num_sparse_cores=layout.cores,
        num_partitions=layout.topology.devices,
        total_rows_per_sparse_core_shard=layout.stack_rows_per_core,
        unsharded_shape=layout.shape,
        unsharded_padded_shape=layout.padded_shape,
        sparse_core_shard_row_offset=layout.offset,
        sparse_core_shard_rotation=layout.rotation,
        per_sparse_core_batch_size=layout.batch_per_core,
        num_features=layout.features,
    )
    message.MergeFromString(layout.other_fields)
    return message


def from_message(message: Layout) -> TableLayout:
    """Returns a table's layout, or raises ValueError if the message describes none."""
    name = message.table_name
    if len(message.unsharded_shape) != 2 or len(message.unsharded_padded_shape) != 2:
        raise ValueError(f"table {name!r} needs a shape and a padded shape of two numbers each")
    return TableLayout(
        name=name,
        stack=message.stacked_table_name,
        topology=topology_of(message),
        shape=(message.unsharded_shape[0], message.unsharded_shape[1]),
        padded_shape=(message.unsharded_padded_shape[0], message.unsharded_padded_shape[1]),
        stack_rows_per_core=message.total_rows_per_sparse_core_shard,
        offset=message.sparse_core_shard_row_offset,
        rotation=message.sparse_core_shard_rotation,
        batch_per_core=message.per_sparse_core_batch_size,
        features=message.num_features,
        other_fields=_other_fields(message),
    )


def topology_of(message: Layout) -> Topology:
    cores, devices = message.num_sparse_cores, message.num_partitions
    if not 0 < devices <= cores or cores % devices:
        raise ValueError(
            f"table {message.table_name!r} has {cores} cores, "
            f"which do not divide over {devices} devices"
        )
    return Topology(devices, cores // devices)


def _other_fields(message: Layout) -> bytes:
    rest = Layout()
    rest.CopyFrom(message)
    for field, _ in message.ListFields():
        if field.name != "fdo_key":
            rest.ClearField(field.name)
    return rest.SerializeToString()


def serialize(layouts: Iterable[TableLayout]) -> bytes:
    in_name_order = sorted(layouts, key=lambda layout: layout.name)
    return Layouts(tables=map(to_message, in_name_order)).SerializeToString()


def deserialize(data: bytes) -> list[TableLayout]:
    """Returns the layouts in a stored message, or raises ValueError if they are inconsistent."""
    try:
        tables = Layouts.FromString(data).tables
    except DecodeError as error:
        raise ValueError("they are not a layouts message") from error
    limits.require(len(tables), limits.TABLES, "Tables")
    layouts = [from_message(table) for table in tables]
    if fault := find_fault(layouts):
        raise ValueError(fault)
    return layouts

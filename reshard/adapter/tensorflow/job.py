"""The embedding that is being restored: its tables, its variables and their devices."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from reshard.adapter.tensorflow import internals
from reshard.adapter.tensorflow.internals import tf
from reshard.errors import RefusedError
from reshard.layout import messages
from reshard.layout.optimizers import PARAMETERS, tensorflow_initial_value
from reshard.layout.table import TableLayout, by_stack
from reshard.model.job import JobTable
from reshard.model.tensor import Array
from reshard.protos.layouts_pb2 import Layout, Layouts


def variable_name(stack: str, slot: str) -> str:
    """Returns the name under which an embedding tracks a variable."""
    return stack if slot == PARAMETERS else f"{stack}/{slot}"


def slice_spec(shape: Sequence[int], rows: range) -> str:
    return f"{shape[0]} {shape[1]} {rows.start},{len(rows)}:0,{shape[1]}"


def host_of(device: str) -> str:
    spec = tf.DeviceSpec.from_string(device)
    return str(spec.replace(device_type="CPU", device_index=0).to_string())


def are_remote(devices: Sequence[str]) -> bool:
    """Returns whether any of them belongs to another process, as on a pod."""
    if not (devices and tf.executing_eagerly()):
        return False
    with tf.device(None):
        here = host_of(tf.constant(0).device)
    return any(host_of(device) != here for device in devices)


def wait_for(devices: Sequence[str]) -> None:
    """Returns once the workers of these devices have run all eager ops that were sent to them.

    A worker queues those, but runs a `tf.function` at once. So a training step or a save could
    otherwise overtake an assignment, and see the old values.
    """
    if are_remote(devices):
        for host in dict.fromkeys(map(host_of, devices)):
            with tf.device(host):
                tf.timestamp().numpy()


def devices_holding(variable: Any) -> list[str]:
    """Returns the devices of a variable's shards or copies. Keras 3 wraps it, as `value`."""
    if hasattr(variable, "values"):
        return [part.device for part in variable.values]
    return [variable.device] if hasattr(variable, "device") else devices_holding(variable.value)


def is_sharded(embedding: Any) -> bool:
    return bool(getattr(embedding, "embedding_layouts", None))


def devices_of(embedding: Any) -> list[str]:
    """Returns the device of each shard. A replica with several cores has a shard on each."""
    return internals.shard_devices(embedding) if is_sharded(embedding) else []


def from_messages(layouts: Iterable[Any]) -> list[TableLayout]:
    """Converts TensorFlow's own layout messages."""
    tables = [Layout.FromString(layout.SerializeToString()) for layout in layouts]
    try:
        return messages.deserialize(Layouts(tables=tables).SerializeToString())
    except ValueError as error:
        raise RefusedError(f"The layouts contradict each other: {error}.") from error


def tables_of(embedding: Any) -> list[JobTable]:
    configs = {config.name: config for config in internals.table_configs(embedding)}
    if is_sharded(embedding):
        layouts = from_messages(embedding.embedding_layouts.values())
    else:
        layouts = [TableLayout.unsharded(n, (c.vocabulary_size, c.dim)) for n, c in configs.items()]
    built, tables = internals.built_variables(embedding), []
    for stack, members in by_stack(layouts).items():
        # A stack takes its optimizer from the table that comes first by name.
        slots = internals.slot_initializers(configs[min(layout.name for layout in members)])
        if built is not None:
            slots = {slot: slots[slot] for slot in slots if slot in built[stack]}
        values = {slot: _initial_value(slot, slots) for slot in slots}
        for layout in members:
            own = {PARAMETERS: configs[layout.name].initializer, **slots}
            sources = {s: functools.partial(_new_rows, i, layout) for s, i in own.items() if i}
            tables.append(JobTable(layout, values, sources))
    return tables


def _initial_value(slot: str, initializers: Mapping[str, Any]) -> float:
    value = getattr(initializers[slot], "value", None)
    return value if isinstance(value, int | float) else tensorflow_initial_value(slot, initializers)


def _new_rows(initializer: Any, layout: TableLayout, rows: range) -> Array:
    shape = (len(rows), layout.padded_shape[1])
    # TensorFlow asks for a shard inside its TPU's scope, and that may have no room for these rows.
    with tf.device(None), tf.device("CPU:0"):
        if "shard_info" not in inspect.signature(initializer).parameters:
            return np.asarray(initializer(shape, dtype=tf.float32))
        part = internals.ShardInfo(shape=shape, offset=(rows.start, 0))
        return np.asarray(initializer(layout.padded_shape, dtype=tf.float32, shard_info=part))


def tables_with_custom_slots(embedding: Any) -> set[str]:
    """Returns the tables whose slots a function of the job makes, as for a Keras optimizer."""
    configs = internals.table_configs(embedding)
    return {c.name for c in configs if c.optimizer and c.optimizer.slot_variable_creation_fn}

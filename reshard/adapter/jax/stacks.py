"""The stacks of one embedding: what its table specs say of them, and their sharded arrays."""

from __future__ import annotations

import contextlib
import functools
import math
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax_tpu_embedding.sparsecore.lib.nn import embedding
from jax_tpu_embedding.sparsecore.utils import utils

from reshard.errors import RefusedError
from reshard.layout.optimizers import PARAMETERS, plural
from reshard.layout.table import TableLayout, find_fault, pad
from reshard.layout.topology import Topology
from reshard.model.job import JobTable
from reshard.model.tensor import Array
from reshard.restore.restoration import Restoration
from reshard.restore.variables import Variable

_PROBE_SHAPE = (8, 8)


@dataclass(frozen=True)
class Embedding:
    """Table specs, and the devices that hold their stacks."""

    tables: Sequence[Any]
    sharding: Any
    cores_per_device: int

    @classmethod
    def of(cls, feature_specs: Any, sharding: Any, cores_per_device: int | None) -> Embedding:
        if isinstance(sharding, jax.sharding.Mesh):
            axes = sharding.axis_names
            by_rows = jax.sharding.PartitionSpec(axes if axes[1:] else axes[0], None)
            sharding = jax.sharding.NamedSharding(sharding, by_rows)
        if not isinstance(sharding, jax.sharding.NamedSharding):
            raise RefusedError(f"Stacks need a Mesh or a NamedSharding, and not {sharding!r}.")
        if any(tuple(sharding.spec)[1:]):
            raise RefusedError(
                f"Stacks are split only by rows, and the job's have {sharding}. Use "
                "PartitionSpec(AXIS, None)."
            )
        cores = cores_per_device or utils.num_sparsecores_per_device(sharding.mesh.devices.item(0))
        return cls(list(embedding.get_table_specs(feature_specs).values()), sharding, cores)

    def only(self, stacks: Collection[str]) -> Embedding:
        tables = [table for table in self.tables if table.setting_in_stack.stack_name in stacks]
        return replace(self, tables=tables)

    def layouts(self) -> list[TableLayout]:
        axes = jax.tree.leaves(tuple(self.sharding.spec)[:1])
        devices = math.prod(self.sharding.mesh.shape[axis] for axis in axes)
        topology = Topology(devices, self.cores_per_device)
        layouts = [_layout(table, topology) for table in self.tables]
        unfit = [
            each.name for each in layouts if each.padded_shape[0] != pad(each.shape, topology)[0]
        ]
        fault = f"table {unfit[0]!r} is padded for other cores" if unfit else find_fault(layouts)
        if fault:
            raise RefusedError(
                f"The feature specs were not prepared for the job's {topology}: {fault}. Stack and "
                "prepare them for that topology."
            )
        return layouts

    def job_tables(self) -> list[JobTable]:
        return list(map(_job_table, self.tables, self.layouts()))

    def pack(self, arrays: Mapping[tuple[str, str], Any]) -> dict[str, Any]:
        """Returns each stack's `EmbeddingVariables`, made of arrays that go by stack and slot."""
        stacks = {}
        for table in self.tables:
            stack, blank = table.setting_in_stack.stack_name, _slot_initializers(table)
            slots = [arrays[stack, slot] for slot in _slot_names(blank)]
            packed = type(blank)(*slots) if hasattr(blank, "_fields") else tuple(slots)
            stacks[stack] = embedding.EmbeddingVariables(arrays[stack, PARAMETERS], packed)
        return stacks


def unpack(stacks: Mapping[str, Any]) -> dict[tuple[str, str], Any]:
    """Returns the arrays of these `EmbeddingVariables`, by stack and slot."""
    return {
        (name, slot): array
        for name, stack in stacks.items()
        for slot, array in zip(
            (PARAMETERS, *_slot_names(stack.slot)), (stack.table, *stack.slot), strict=True
        )
    }


def make_array(
    restoration: Restoration,
    variable: Variable,
    sharding: Any,
    present: Callable[[], Any] = lambda: None,
    release: Callable[[Any], None] = lambda _: None,
) -> Any:
    """Returns a variable's new value. Each process reads only the shards of its own devices.

    `present` returns the job's old value, for the tables that keep theirs. Once the first rows
    have been read, and before any reaches a device, `release` is given a placeholder for the job
    to hold instead of that value. JAX then frees it, unless something else still uses it.
    """
    kept = [layout for layout in variable.stack.layouts if layout.name in variable.left_alone]
    if not isinstance(present(), jax.Array) or present().is_deleted():
        kept = []
    if len(kept) == len(variable.stack.layouts):
        return present()
    shape, depth = variable.matrix.shape, sharding.shard_shape(variable.matrix.shape)[0]
    holders: dict[int, list[Any]] = {}
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        holders.setdefault((index[0].start or 0) // depth, []).append(device)
    old = _split_like(present(), sharding) if kept else {}
    placed: list[Any] = []
    for shard, rows in restoration.shards(variable, holders):
        if kept:
            _copy_tables(kept, old.pop(shard), rows)
        if not placed:
            release(jax.ShapeDtypeStruct(shape, rows.dtype, sharding=sharding))
        placed += [_put(rows, device) for device in holders[shard]]
    return jax.make_array_from_single_device_arrays(shape, sharding, placed)


def _split_like(array: Any, sharding: Any) -> dict[int, Any]:
    """Returns this process's shards of an array, by number. Each can be freed on its own."""
    depth = sharding.shard_shape(array.shape)[0]
    if not array.sharding.is_equivalent_to(sharding, array.ndim):
        with outside_mesh():
            array = jax.device_put(array, sharding)
    return {(shard.index[0].start or 0) // depth: shard.data for shard in array.addressable_shards}


def _copy_tables(layouts: Sequence[TableLayout], old: Any, new: Array) -> None:
    """Copies these tables' rows from a device's old shard to its new one."""
    by_core = (-1, layouts[0].stack_rows_per_core, new.shape[1])
    old_cores, new_cores = np.asarray(old).reshape(by_core), new.reshape(by_core)
    for layout in layouts:
        rows = slice(layout.offset, layout.offset + layout.rows_per_core)
        new_cores[:, rows] = old_cores[:, rows]


def outside_mesh() -> Any:
    """Returns a context for work on single devices, which JAX refuses inside the job's mesh."""
    return jax.set_mesh(None)


def _put(rows: Array, device: Any) -> Any:
    """Copies a shard to its device. On a TPU, that gives it SparseCore's tiled layout."""
    alone = jax.sharding.NamedSharding(jax.sharding.Mesh([device], ("device",)), jax.P())
    with outside_mesh():
        placed = jax.device_put(rows, utils.embedding_table_format_with_sharding(alone))
    # Until the copy has ended, its rows count against the memory budget.
    return placed.block_until_ready()


def _layout(table: Any, topology: Topology) -> TableLayout:
    if not table.is_stacked():
        raise RefusedError(
            f"Table {table.name!r} has no place in a stack yet. Call "
            "prepare_feature_specs_for_training on the feature specs first."
        )
    place, stack = table.setting_in_stack, table.stacked_table_spec
    return TableLayout(
        name=table.name,
        stack=stack.stack_name,
        topology=topology,
        shape=(int(table.vocabulary_size), int(table.embedding_dim)),
        padded_shape=(int(place.padded_vocab_size), int(place.padded_embedding_dim)),
        stack_rows_per_core=int(stack.stack_vocab_size) // topology.cores,
        offset=int(place.row_offset_in_shard),
        rotation=int(place.shard_rotation),
    )


def _slot_names(slots: Any) -> list[str]:
    """Returns our names for an optimizer's tuple of slots. A custom one's may only be numbered."""
    names = getattr(slots, "_fields", map(str, range(len(slots))))
    return [plural(name) for name in names]


def _slot_initializers(table: Any) -> Any:
    return table.stacked_table_spec.optimizer.slot_variables_initializers()


def _job_table(table: Any, layout: TableLayout) -> JobTable:
    values, initializers = {}, {PARAMETERS: table.initializer}
    slots = _slot_initializers(table)
    for slot, initializer in zip(_slot_names(slots), slots, strict=True):
        with _on_host():
            probe = np.asarray(initializer(jax.random.key(0), _PROBE_SHAPE))
        values[slot] = float(probe[0, 0])
        if (probe != probe[0, 0]).any():
            initializers[slot] = initializer
    sources = {
        slot: functools.partial(_new_rows, initializer, f"{layout.name}/{slot}", layout.shape[1])
        for slot, initializer in initializers.items()
    }
    return JobTable(layout, values, sources)


def _new_rows(initializer: Any, label: str, width: int, rows: range) -> Array:
    """Runs the job's initializer. The key depends only on the rows, so all processes agree."""
    with _on_host():
        key = jax.random.key(zlib.crc32(f"{label}/{rows.start}".encode()) >> 1)
        return np.asarray(initializer(key, (len(rows), width)))


@contextlib.contextmanager
def _on_host() -> Iterator[None]:
    """Runs JAX on the host's CPU, since a TPU may have no room for a block of new rows."""
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        # The job has switched that backend off, as JAX_PLATFORMS=tpu does.
        device = jax.local_devices()[0]
    with outside_mesh(), jax.default_device(device):
        yield

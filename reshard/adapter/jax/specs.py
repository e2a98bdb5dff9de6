"""The tables of a job, as its feature specs describe them."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from reshard.conventions.jax.trees import OUR_SLOTS
from reshard.errors import RefusedError
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout, find_fault, pad
from reshard.layout.topology import Topology
from reshard.model.tensor import Array
from reshard.resolve.job import JobTable

_PROBE_SHAPE = (8, 8)


def layouts_of_specs(tables: Iterable[Any], topology: Topology) -> list[TableLayout]:
    layouts = []
    for table in tables:
        if not table.is_stacked():
            raise RefusedError(
                f"Table {table.name!r} has no place in a stack yet. Call "
                "prepare_feature_specs_for_training on the feature specs first."
            )
        place, stack = table.setting_in_stack, table.stacked_table_spec
        layouts.append(
            TableLayout(
                name=table.name,
                stack=stack.stack_name,
                topology=topology,
                shape=(int(table.vocabulary_size), int(table.embedding_dim)),
                padded_shape=(int(place.padded_vocab_size), int(place.padded_embedding_dim)),
                stack_rows_per_core=int(stack.stack_vocab_size) // topology.cores,
                offset=int(place.row_offset_in_shard),
                rotation=int(place.shard_rotation),
            )
        )
    unfit = (at for at in layouts if at.padded_shape[0] != pad(at.shape, topology)[0])
    padding = next((f"table {at.name!r} is padded for other cores" for at in unfit), None)
    if fault := padding or find_fault(layouts):
        raise RefusedError(
            f"The feature specs were not prepared for the job's {topology}: {fault}. Stack and "
            "prepare them for that topology."
        )
    return layouts


def slot_names(slots: Any) -> list[str]:
    """Our names for an optimizer's tuple of slots. A custom optimizer's may only be numbered."""
    names = getattr(slots, "_fields", map(str, range(len(slots))))
    return [OUR_SLOTS.get(name, name) for name in names]


def slot_initializers(table: Any) -> Any:
    return table.stacked_table_spec.optimizer.slot_variables_initializers()


def job_table(table: Any, layout: TableLayout) -> JobTable:
    values, initializers = {}, {PARAMETERS: table.initializer}
    slots = slot_initializers(table)
    for slot, initializer in zip(slot_names(slots), slots, strict=True):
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
    """The key depends on nothing but the rows, so every process draws the same values."""
    with jax.default_device(jax.local_devices()[0]):
        key = jax.random.key(zlib.crc32(f"{label}/{rows.start}".encode()) >> 1)
        return np.asarray(initializer(key, (len(rows), width)))

"""Fills the tables of a `DistributedEmbedding`, on SparseCore and off it."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import keras

from reshard.adapter.layers import adapter_for
from reshard.conventions.keras_rs.names import parse_variable
from reshard.errors import RefusedError
from reshard.layout import optimizers
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Checkpoint
from reshard.model.tensor import Array
from reshard.resolve.job import JobTable
from reshard.resolve.request import Request
from reshard.resolve.sources import read_checkpoint
from reshard.restore.restoration import Restoration, Restored


class LayerTables:
    """The tables of one layer, and the Keras variables that hold them."""

    def __init__(self, layer: Any) -> None:
        if not hasattr(layer, "_feature_configs"):
            raise RefusedError(f"This is a {type(layer).__name__}. Give the DistributedEmbedding.")
        if not layer.built:
            layer.build(keras.tree.map_structure(lambda at: at.input_shape, layer._feature_configs))
        self.layer = layer
        self.stacks = {place: v for v in layer.weights if (place := parse_variable(v.name))}
        """By stack and slot."""
        ordinary = getattr(layer, "_default_device_embedding_layers", {}).values()
        self.plain = {each.name: each._embeddings for each in ordinary}
        """By table."""
        self.job = [*self._stacked_tables(), *(_plain_table(*at) for at in self.plain.items())]

    def _stacked_tables(self) -> list[JobTable]:
        if not self.stacks:
            return []
        # A layer off SparseCore runs on any backend, so JAX may be absent until here.
        from reshard.adapter.jax import specs
        from reshard.adapter.jax.tables import Embedding

        config = self.layer._config
        embedding = Embedding.of(config.feature_specs, config.mesh, config.num_sc_per_device)
        tables = list(map(specs.job_table, embedding.tables, embedding.layouts()))
        # A layer that is not trainable has no slots, whatever its optimizers.
        return tables if len(self.stacks) > len(_stack_names(tables)) else _without_slots(tables)

    @property
    def _sharding(self) -> Any:
        """By rows, as the layer itself hands tables to Keras, which may then replicate them."""
        return self.layer._sparsecore_layout.backend_layout.sharding

    def prepare(self, source: Checkpoint, request: Request) -> Restoration:
        """Makes every refusal, and changes nothing."""
        all_ours = not self.stacks or self._sharding.is_fully_addressable
        return Restoration(source, self.job, request, checks=all_ours)

    def fill(self, restoration: Restoration) -> Restored:
        for variable in restoration.variables:
            if variable.stack.topology:
                from reshard.adapter.jax.arrays import make_array

                own = self.stacks[variable.stack.name, variable.slot]
                own.assign(make_array(restoration, variable, self._sharding))
            else:
                ((_, rows),) = restoration.shards(variable, [0])
                self.plain[variable.stack.name].assign(rows)
        return restoration.finish()


def _stack_names(tables: Iterable[JobTable]) -> set[str]:
    return {table.layout.stack for table in tables}


def _without_slots(tables: Iterable[JobTable]) -> list[JobTable]:
    return [replace(table, slots={}) for table in tables]


def _plain_table(name: str, variable: Any) -> JobTable:
    """Its slots are the model's optimizer's. New rows keep the values that they were built with."""
    layout = TableLayout.unsharded(name, tuple(variable.shape))
    as_built = {PARAMETERS: functools.partial(_rows_of, variable)}
    return JobTable(layout, initializers=as_built, dtype=variable.dtype)


def _rows_of(variable: Any, rows: range) -> Array:
    found: Array = keras.ops.convert_to_numpy(variable.value[rows.start : rows.stop])
    return found


def read_source(path: str, request: Request, layers: Iterable[LayerTables]) -> Checkpoint:
    """Also takes the stored embedding layers that are named after the job's tables."""
    source = read_checkpoint(path, request.reading)
    wanted = {table.layout.name for layer in layers for table in layer.job}
    wanted = {*wanted, *request.edits.rename} - {table.name for table in source.tables}
    named = {name: key for name, key in source.table_hints.items() if name in wanted}
    if not named:
        return source
    return read_checkpoint(
        path, replace(request.reading, tables={**request.reading.tables, **named})
    )


def restore_tables(layer: Any, path: str, request: Request) -> Restored:
    tables = LayerTables(layer)
    if (inner := tensorflow_embedding(layer)) is not None:
        if tables.plain:
            raise RefusedError(
                "On the TensorFlow backend, a layer with tables both on SparseCore and off it "
                "cannot be restored in one call. Give each kind a layer of its own."
            )
        return adapter_for(inner).restore_tables(inner, path, request)
    return tables.fill(tables.prepare(read_source(path, request, [tables]), request))


def layouts_of(layer: Any) -> list[TableLayout]:
    if (inner := tensorflow_embedding(layer)) is not None:
        return adapter_for(inner).layouts_of(inner)
    return [table.layout for table in LayerTables(layer).job if table.layout.topology]


def optimizers_of(layer: Any) -> dict[str, str]:
    """By table. A layouts file with these describes an HDF5 file, which does not name its slots."""
    stacked = (table for table in LayerTables(layer).job if table.layout.topology)
    return {t.layout.name: name for t in stacked if (name := optimizers.identify(t.slots))}


def tensorflow_embedding(layer: Any) -> Any:
    """On that backend, one of TensorFlow's own objects holds the tables."""
    return getattr(layer, "_tpu_embedding", None)

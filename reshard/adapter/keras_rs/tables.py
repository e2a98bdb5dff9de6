"""Fills the tables of a `DistributedEmbedding`, on SparseCore and off it."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import keras
import keras_rs

from reshard.adapter.layers import adapter_for
from reshard.conventions.keras_rs.names import parse_variable
from reshard.errors import RefusedError
from reshard.layout import optimizers
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Checkpoint
from reshard.model.job import JobTable
from reshard.model.target import tables_in
from reshard.model.tensor import Array
from reshard.resolve.counters import count_for_layer
from reshard.resolve.request import Request
from reshard.restore.restoration import Restoration, Restored, read_source
from reshard.restore.variables import Variable
from reshard.storage import PathLike


class LayerTables:
    """The tables of one layer, and the Keras variables that hold them."""

    def __init__(self, layer: Any) -> None:
        if not hasattr(layer, "_feature_configs"):
            raise RefusedError(f"This is a {type(layer).__name__}. Give the DistributedEmbedding.")
        if not layer.built:
            layer.build(
                keras.tree.map_structure(lambda each: each.input_shape, layer._feature_configs)
            )
        self.layer = layer
        self.stacks = {place: v for v in layer.weights if (place := parse_variable(v.name))}
        """The variables on SparseCore, by stack and slot."""
        ordinary = getattr(layer, "_default_device_embedding_layers", {}).values()
        self.plain = {each.name: each._embeddings for each in ordinary}
        """The variables off SparseCore, by table."""
        plain_tables = [_plain_table(name, variable) for name, variable in self.plain.items()]
        self.job = [*self._stacked_tables(), *plain_tables]

    def _stacked_tables(self) -> list[JobTable]:
        if not self.stacks:
            return []
        # A layer off SparseCore runs on any backend, so JAX may be absent until here.
        from reshard.adapter.jax.stacks import Embedding

        config = self.layer._config
        embedding = Embedding.of(config.feature_specs, config.mesh, config.num_sc_per_device)
        tables = embedding.job_tables()
        # A layer that is not trainable has no slots, whatever its optimizers.
        has_slots = any(slot != PARAMETERS for _, slot in self.stacks)
        return tables if has_slots else [replace(table, slots={}) for table in tables]

    @property
    def variables(self) -> list[Any]:
        return [*self.stacks.values(), *self.plain.values()]

    @property
    def is_all_here(self) -> bool:
        """Whether this process holds every row."""
        return not self.stacks or bool(self._sharding.is_fully_addressable)

    @property
    def _sharding(self) -> Any:
        """The layer's own sharding by rows. Keras may replicate a variable all the same."""
        return self.layer._sparsecore_layout.backend_layout.sharding

    def fill(self, restoration: Restoration, variables: Iterable[Variable]) -> None:
        for variable in variables:
            if variable.stack.topology:
                self._fill_stack(restoration, variable)
            elif variable.changes:
                ((_, rows),) = restoration.shards(variable, [0])
                self.plain[variable.stack.name].assign(rows)

    def _fill_stack(self, restoration: Restoration, variable: Variable) -> None:
        from reshard.adapter.jax.stacks import make_array, outside_mesh

        own = self.stacks[variable.stack.name, variable.slot]
        present = functools.partial(getattr, own, "_value")
        release = functools.partial(setattr, own, "_value")
        with outside_mesh():
            own.assign(make_array(restoration, variable, self._sharding, present, release))


def _plain_table(name: str, variable: Any) -> JobTable:
    """Describes a table off SparseCore. Its new rows keep the values that they were built with."""
    layout = TableLayout.unsharded(name, tuple(variable.shape))
    as_built = {PARAMETERS: functools.partial(_rows_of, variable)}
    return JobTable(layout, initializers=as_built, dtype=variable.dtype)


def _rows_of(variable: Any, rows: range) -> Array:
    found: Array = keras.ops.convert_to_numpy(variable.value[rows.start : rows.stop])
    return found


def read_for(layers: Iterable[LayerTables], path: PathLike, request: Request) -> Checkpoint:
    """Opens the checkpoint. A stored embedding layer with a job's table's name is that table."""
    source = read_source(path, request)
    wanted = {table.layout.name for layer in layers for table in layer.job}
    wanted = {*wanted, *request.edits.rename} - {table.name for table in source.tables}
    named = {name: key for name, key in source.table_hints.items() if name in wanted}
    if not named:
        return source
    reading = replace(request.reading, tables={**request.reading.tables, **named})
    return read_source(path, replace(request, reading=reading))


def restore_tables(layer: Any, path: str, request: Request) -> Restored:
    tables = LayerTables(layer)
    if (inner := tensorflow_embedding(layer)) is not None:
        if tables.plain:
            raise RefusedError(
                "On the TensorFlow backend, a layer with tables both on SparseCore and off it "
                "cannot be restored in one call. Give each kind a layer of its own."
            )
        return adapter_for(inner).restore_tables(inner, path, request)
    restoration = Restoration(read_for([tables], path, request), request)
    variables = restoration.resolve(tables.job)
    steps = None
    if stacks := {each.stack for each in variables if each.stack.topology}:
        steps = count_for_layer(
            restoration.source, tables_in(stacks), layer._iterations.path, restoration.remarks
        )
    restoration.begin(checks=tables.is_all_here)
    tables.fill(restoration, variables)
    if steps is not None:
        layer._iterations.assign(steps)
    return restoration.finish()


def layouts_of(layer: Any) -> list[TableLayout]:
    if (inner := tensorflow_embedding(layer)) is not None:
        return adapter_for(inner).layouts_of(inner)
    return [table.layout for table in LayerTables(layer).job if table.layout.topology]


def optimizers_of(layer: Any) -> dict[str, str]:
    """Returns each table's optimizer, for a layouts file. An HDF5 file does not name its slots."""
    stacked = (table for table in LayerTables(layer).job if table.layout.topology)
    return {t.layout.name: name for t in stacked if (name := optimizers.identify(t.slots))}


def embedding_layers(model: Any) -> list[Any]:
    kind = keras_rs.layers.DistributedEmbedding
    return [layer for layer in model._flatten_layers() if isinstance(layer, kind)]


def tensorflow_embedding(layer: Any) -> Any:
    """Returns TensorFlow's own embedding, which holds the layer's tables on that backend."""
    return getattr(layer, "_tpu_embedding", None)

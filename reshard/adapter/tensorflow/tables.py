"""`restore_tables` and `export_layouts` for TensorFlow's embeddings and their layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from reshard.adapter.tensorflow import internals, job
from reshard.adapter.tensorflow.delivery import Delivery, assign
from reshard.adapter.tensorflow.internals import tf
from reshard.errors import RefusedError
from reshard.layout.table import TableLayout
from reshard.resolve.request import Request
from reshard.restore.restoration import Restoration, Restored, read_source
from reshard.restore.variables import Variable


def layouts_of(layer: Any) -> list[TableLayout]:
    embedding = internals.embedding_in(layer)
    sharded = job.is_sharded(embedding)
    return job.from_messages(embedding.embedding_layouts.values()) if sharded else []


def restore_tables(layer: Any, path: str, request: Request) -> Restored:
    internals.require_support()
    embedding = internals.embedding_in(layer)
    if not isinstance(embedding, internals.EmbeddingBase) or not tf.executing_eagerly():
        raise RefusedError(
            "restore_tables() takes a TPUEmbeddingV2, a TPUEmbeddingForServing or a layer that "
            f"holds one, in eager execution. This is a {type(embedding).__name__}."
        )
    restoration = Restoration(read_source(path, request), request)
    if internals.built_variables(embedding) is None:
        with internals.strategy_of(embedding).scope():
            embedding.build()
    built = internals.built_variables(embedding) or {}
    source, variables = restoration.source, restoration.resolve(job.tables_of(embedding))
    hindrance = "" if source.format == "tf" else f"workers cannot read the {source.format} format"
    delivery = Delivery(job.devices_of(embedding), source.path, restoration.memory, hindrance)
    restoration.remarks.extend(delivery.warnings(variables))
    restoration.begin()
    for variable in variables:
        if variable.changes:
            target = built[variable.stack.name][variable.slot]
            assign(variable, target, _values(variable, restoration, delivery))
    return restoration.finish()


def _values(
    variable: Variable, restoration: Restoration, delivery: Delivery
) -> Callable[[range], Any]:
    if on_workers := delivery.on_workers(variable):
        return lambda rows: on_workers.take(delivery.shard_at(variable, rows))
    topology = variable.stack.topology
    replicas = topology.devices if topology else 1
    made = restoration.shards(variable, range(replicas))
    # A replica with several cores has a shard on each.
    per_replica = max(1, len(delivery.devices) // replicas)
    shards = (part for _, cells in made for part in np.split(cells, per_replica))
    return lambda rows: delivery.send(next(shards), delivery.shard_at(variable, rows))

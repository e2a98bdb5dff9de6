"""Restores the stacks of one embedding: into an NNX layer, or as arrays for any other job."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from flax import nnx
from jax_tpu_embedding.sparsecore.lib.nn import embedding
from jax_tpu_embedding.sparsecore.utils import utils

from reshard.adapter.jax import specs
from reshard.adapter.jax.arrays import make_array
from reshard.adapter.layers import restore_request
from reshard.errors import RefusedError
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout
from reshard.layout.topology import Topology
from reshard.model.checkpoint import Checkpoint
from reshard.resolve.request import Request
from reshard.resolve.sources import read_checkpoint
from reshard.restore.restoration import Restoration, Restored
from reshard.storage import PathLike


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
        cores = cores_per_device or utils.num_sparsecores_per_device(sharding.mesh.devices.item(0))
        return cls(list(embedding.get_table_specs(feature_specs).values()), sharding, cores)

    @classmethod
    def of_layer(cls, layer: Any) -> Embedding:
        if not hasattr(layer, "embedding_table_partition"):
            raise RefusedError(
                f"This is a {type(layer).__name__}. Give the SparseCoreEmbed layer itself, or "
                "pass feature specs to reshard.adapter.jax.load_tables."
            )
        sharding = jax.sharding.NamedSharding(layer.mesh, layer.embedding_table_partition)
        return cls.of(layer.feature_specs, sharding, layer.num_sc_per_device)

    def layouts(self) -> list[TableLayout]:
        axes = jax.tree.leaves(tuple(self.sharding.spec)[:1])
        devices = math.prod(self.sharding.mesh.shape[axis] for axis in axes)
        return specs.layouts_of_specs(self.tables, Topology(devices, self.cores_per_device))

    def restore(
        self, source: Checkpoint, request: Request, take: Callable[[str, Any], None]
    ) -> Restored:
        """Hands over each stack as soon as it is made, so that the old one can be let go."""
        job = list(map(specs.job_table, self.tables, self.layouts()))
        restoration = Restoration(source, job, request, self.sharding.is_fully_addressable)
        for stack, table in {t.setting_in_stack.stack_name: t for t in self.tables}.items():
            arrays = {
                variable.slot: make_array(restoration, variable, self.sharding)
                for variable in restoration.variables
                if variable.stack.name == stack
            }
            blank = specs.slot_initializers(table)
            slots = [arrays[slot] for slot in specs.slot_names(blank)]
            packed = type(blank)(*slots) if hasattr(blank, "_fields") else tuple(slots)
            take(stack, embedding.EmbeddingVariables(arrays[PARAMETERS], packed))
        return restoration.finish()

    def only(self, stacks: Any) -> Embedding:
        return replace(
            self, tables=[t for t in self.tables if t.setting_in_stack.stack_name in stacks]
        )


def layouts_of(layer: Any) -> list[TableLayout]:
    return Embedding.of_layer(layer).layouts()


def restore_tables(layer: Any, path: str, request: Request) -> Restored:
    return fill_layer(layer, read_checkpoint(path, request.reading), request)


def fill_layer(layer: Any, source: Checkpoint, request: Request) -> Restored:
    job = Embedding.of_layer(layer)
    if not isinstance(layer, nnx.Module):
        raise RefusedError(
            "A Linen layer holds no tables. reshard.adapter.jax.load_tables(layer.feature_specs, "
            "path, layer.mesh) returns them."
        )

    def take(stack: str, variables: Any) -> None:
        layer.embedding_table.set_value({**layer.embedding_table.get_value(), stack: variables})

    return job.restore(source, request, take)


def load_tables(
    feature_specs: Any,
    path: PathLike,
    mesh: Any,
    *,
    cores_per_device: int | None = None,
    **edits: Any,
) -> dict[str, Any]:
    """The `EmbeddingVariables` of each stack, from a checkpoint of any format and topology.

    Args:
        feature_specs: Stacked and prepared for training, as for `init_embedding_variables`.
        mesh: The job's `Mesh`, or the `NamedSharding` of its stacks.
        cores_per_device: By default, that of the mesh's kind of TPU.
        **edits: The keywords of `reshard.restore_tables`.
    """
    request, stacks = restore_request(edits), dict[str, Any]()
    job = Embedding.of(feature_specs, mesh, cores_per_device)
    job.restore(read_checkpoint(path, request.reading), request, stacks.__setitem__)
    return stacks

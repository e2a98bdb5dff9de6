"""Makes sharded JAX arrays of a restore's variables. Each process reads only its own shards."""

from __future__ import annotations

from typing import Any

import jax
from jax_tpu_embedding.sparsecore.utils import utils

from reshard.errors import RefusedError
from reshard.restore.restoration import Restoration
from reshard.restore.variables import Variable


def make_array(restoration: Restoration, variable: Variable, sharding: Any) -> Any:
    matrix = variable.matrix
    depth = matrix.shape[0] // (matrix.topology.devices if matrix.topology else 1)
    if sharding.shard_shape(matrix.shape) != (depth, matrix.shape[1]):
        raise RefusedError(
            f"Stack {matrix.stack!r} must be split by rows over {matrix.topology}, and it has "
            f"{sharding}. Use PartitionSpec(AXIS, None)."
        )
    holders: dict[int, list[Any]] = {}
    for device, index in sharding.addressable_devices_indices_map(matrix.shape).items():
        holders.setdefault((index[0].start or 0) // depth, []).append(device)
    placed = []
    for shard, rows in restoration.shards(variable, holders):
        # Until a copy has ended, its rows count against the memory budget.
        placed += [jax.device_put(rows, _format(at)).block_until_ready() for at in holders[shard]]
    return jax.make_array_from_single_device_arrays(matrix.shape, sharding, placed)


def _format(device: Any) -> Any:
    """On a TPU, SparseCore wants its tables in a tiled layout of their own."""
    return utils.embedding_table_format_with_sharding(jax.sharding.SingleDeviceSharding(device))

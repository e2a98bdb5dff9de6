"""Gets each shard of a variable to its device: from this process, or from the workers of a pod."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from reshard.adapter.tensorflow.internals import tf
from reshard.adapter.tensorflow.job import are_remote, devices_holding, host_of, wait_for
from reshard.adapter.tensorflow.pod import WorkerShards, obstacle
from reshard.model.tensor import Array
from reshard.remarks import Remark
from reshard.remarks.restores import THROUGH_COORDINATOR
from reshard.restore.variables import Variable
from reshard.units import MIB, ceil_div

# One message between two processes holds less than 2 GiB.
_MESSAGE_BYTES = 256 * MIB


class Delivery:
    """Delivers the shards of one embedding's variables."""

    def __init__(
        self, devices: Sequence[str], prefix: str, memory: int, hindrance: str = ""
    ) -> None:
        """`devices` has each shard's device. `hindrance` says why workers cannot read `prefix`."""
        self.devices, self._prefix, self._memory = devices, prefix, memory
        self._is_pod, self._hindrance = are_remote(devices), hindrance

    def warnings(self, variables: Sequence[Variable]) -> list[Remark]:
        causes = {
            self._hindrance or obstacle(variable) for variable in variables if variable.changes
        }
        return [
            THROUGH_COORDINATOR(path=self._prefix, cause=cause)
            for cause in sorted(filter(None, causes if self._is_pod else ()))
        ]

    def on_workers(self, variable: Variable) -> WorkerShards | None:
        if not self._is_pod or self._hindrance or obstacle(variable):
            return None
        return WorkerShards(variable, self.devices, self._prefix, self._memory)

    def shard_at(self, variable: Variable, rows: range) -> int:
        return rows.start * len(self.devices) // max(1, variable.matrix.shape[0])

    def send(self, cells: Array, shard: int) -> Any:
        """Returns cells of this process as a tensor, where the shard's device can take it."""
        if not self._is_pod:
            return tf.convert_to_tensor(_Uncopied(cells))
        pieces = np.array_split(cells, ceil_div(cells.nbytes + 1, _MESSAGE_BYTES))
        with tf.device(host_of(self.devices[shard])):
            return tf.concat([tf.identity(piece) for piece in pieces], axis=0)


def assign(variable: Variable, target: Any, value_of: Callable[[range], Any]) -> None:
    """Fills a built variable. `value_of` is asked for the rows of each shard, in order."""
    stack, sharded = variable.stack, variable.stack.topology is not None
    # A table that is not stored keeps its values, as it would in a variable of its own.
    keeps = [variable.keeps_values_of(table) for table, _ in stack.members]
    offsets = np.array([layout.offset for layout in stack.layouts], np.int64)
    shards = target.values if sharded else [target]
    depth = variable.matrix.shape[0] // len(shards)
    for number, shard in enumerate(shards):
        rows = range(number * depth, (number + 1) * depth)
        with tf.device(host_of(shard.device) if sharded else ""):
            value = value_of(rows)
            if any(keeps):
                places = tf.range(rows.start, rows.stop, dtype=tf.int64)
                places %= stack.layouts[0].stack_rows_per_core
                tables = tf.searchsorted(offsets, places, side="right") - 1
                value = tf.where(tf.gather(keeps, tables)[:, None], shard, value)
        with tf.device(shard.device if sharded else ""):
            shard.assign(value)
    wait_for(devices_holding(target))


@dataclass(frozen=True)
class _Uncopied:
    """TensorFlow copies a NumPy array, but adopts the one that another object gives it."""

    cells: Array

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        return self.cells

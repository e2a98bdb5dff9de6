"""The callback through which TensorFlow gets the value of one variable, shard by shard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from reshard.adapter.tensorflow.delivery import Delivery
from reshard.adapter.tensorflow.internals import ReshardCallback
from reshard.adapter.tensorflow.job import slice_spec, variable_name
from reshard.adapter.tensorflow.stored import StoredCheckpoint
from reshard.conventions.tensorflow.graph import VALUE_SUFFIX, escape
from reshard.errors import RefusedError
from reshard.model.tensor import Tensor
from reshard.restore.restoration import Restoration
from reshard.restore.shards import Shards
from reshard.restore.variables import Variable


class Callback(ReshardCallback):  # type: ignore[misc]
    def __init__(
        self,
        variable: Variable,
        restoration: Restoration,
        checkpoint: StoredCheckpoint | None,
        delivery: Delivery,
        stored_name: str = "",
    ) -> None:
        """Without a `checkpoint`, tensors go by their names within the embedding, and TensorFlow
        will pass the key of the one called `stored_name`."""
        self.variable = variable
        self.shards = Shards(variable, restoration.filler, restoration.memory)
        self.delivered = False
        self._checkpoint, self._stored_name = checkpoint, stored_name
        self._delivery, self._on_workers = delivery, delivery.on_workers(variable)
        reads_itself = self._on_workers or (checkpoint and checkpoint.readable)
        self._handed = [] if reads_itself else variable.sources

    def object_name(self) -> str:
        return variable_name(self.variable.stack.name, self.variable.slot)

    def update_restore_inputs(
        self, checkpoint_key: str, shape_and_slice_spec: str
    ) -> tuple[list[str], list[str]]:
        if self._checkpoint is None:
            keys = [self._sibling(checkpoint_key, tensor.key) for tensor in self._handed]
        elif self._handed and not self.shards.holds(self._box(shape_and_slice_spec)[0]):
            keys = [tensor.key for tensor in self._handed]
        else:
            return [self._checkpoint.small_key], [""]
        specs = [slice_spec(t.shape, range(t.shape[0])) for t in self._handed]
        return (keys, specs) if keys else ([checkpoint_key], [""])

    def reshard(self, checkpoint_values: Sequence[Any], shape_and_slice: str) -> Any:
        rows, columns = self._box(shape_and_slice)
        shard = self._delivery.shard_at(self.variable, rows)
        if self._on_workers:
            value = self._on_workers.take(shard)
        else:
            if not (self._checkpoint and self.shards.holds(rows)):
                self.shards.prepare(rows, self._wrap(checkpoint_values), bool(self._checkpoint))
            cells = self.shards.take(rows)[:, columns.start : columns.stop]
            value = self._delivery.send(cells, shard)
        self.delivered = self.delivered or rows.stop == self.shards.shape[0]
        return value

    def _sibling(self, key: str, name: str) -> str:
        path = key.removesuffix(VALUE_SUFFIX)
        before, found, after = path.rpartition(escape(self._stored_name))
        if not found:
            raise RefusedError(
                f"The key {key!r} does not lead to {self._stored_name!r}, so the keys of the other "
                "tables are unknown. Use create_from_checkpoint, or reshard.register()."
            )
        return before + escape(name) + after + key[len(path) :]

    def _wrap(self, values: Sequence[Any]) -> dict[Tensor, Tensor]:
        if not self._handed:
            return {}
        arrays = [np.ascontiguousarray(value) for value in values]
        shapes, expected = [array.shape for array in arrays], [t.shape for t in self._handed]
        if shapes != expected:
            raise RefusedError(
                f"{self.object_name()!r} is made from tensors of shapes {expected}, as the stored "
                f"layouts say, but got {shapes}."
            )
        return {t: Tensor.in_memory(t.key, a) for t, a in zip(self._handed, arrays, strict=True)}

    def _box(self, spec: str) -> tuple[range, range]:
        """Parses a spec such as "384 8 96,96:0,8". An empty one means the whole variable."""
        axes, shape = (spec.split() or ["-:-"])[-1].split(":"), self.shards.shape
        try:
            rows, columns = (_span(axis, size) for axis, size in zip(axes, shape, strict=True))
        except ValueError as error:
            raise RefusedError(
                f"{spec!r} is not a slice of {self.object_name()!r}, which has shape {shape}."
            ) from error
        return rows, columns


def _span(axis: str, size: int) -> range:
    start, length = (0, size) if axis == "-" else map(int, axis.split(","))
    if not 0 <= start < start + length <= size:
        raise ValueError(axis)
    return range(start, start + length)

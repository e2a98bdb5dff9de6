"""Real TensorFlow embeddings with known contents. Imports nothing of ours.

A model's `values` are its logical tables: {table: {"parameters" or slot: array}}.
"""

import dataclasses
import os
import zlib

import numpy as np
import tensorflow as tf

from tests.support import cpu_tpu

cpu_tpu.reserve_chips(int(os.environ.get("RESHARD_TEST_DEVICES", "16")))
embedding_api = tf.tpu.experimental.embedding

OPTIMIZERS = {
    "sgd": embedding_api.SGD,
    "adagrad": embedding_api.Adagrad,
    "adagrad_momentum": embedding_api.AdagradMomentum,
    "adam": embedding_api.Adam,
    "ftrl": embedding_api.FTRL,
}
TABLES = {"user": (150, 5), "item": (100, 8), "zip": (70, 8), "wide": (33, 12)}


@dataclasses.dataclass(frozen=True)
class Job:
    """A TPUEmbeddingV2, or with no `devices` a TPUEmbeddingForServing. Features follow `tables`."""

    devices: int | None = 4
    cores: int = 4
    tables: dict = dataclasses.field(default_factory=TABLES.copy)
    optimizer: str | None = "adagrad"
    batch: int = 16
    stacking: bool = True
    learning_rates: dict = dataclasses.field(default_factory=dict)
    layouts: dict = dataclasses.field(default_factory=dict)
    cores_per_replica: int = 1

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def features(self):
        return [
            embedding_api.FeatureConfig(
                embedding_api.TableConfig(
                    rows,
                    width,
                    name=name,
                    optimizer=self._optimizer(name),
                    **({"layout": self.layouts[name]} if self.layouts else {}),
                ),
                output_shape=[self.batch],
                name=f"feature{index}",
            )
            for index, (name, (rows, width)) in enumerate(self.tables.items())
        ]

    def _optimizer(self, table):
        rate = self.learning_rates.get(table, 0.1)
        return OPTIMIZERS[self.optimizer](learning_rate=rate) if self.optimizer else None

    def embedding(self, cls=None):
        """Not built yet: see `build`."""
        if self.devices is None:
            return (cls or embedding_api.TPUEmbeddingForServing)(self.features(), None)
        from tensorflow.python.tpu.tpu_embedding_v3 import SparseCoreEmbeddingConfig

        config = SparseCoreEmbeddingConfig(disable_table_stacking=not self.stacking)
        with cpu_tpu.tpu_strategy(self.devices, self.cores, self.cores_per_replica).scope():
            return (cls or embedding_api.TPUEmbeddingV2)(
                self.features(), None, sparse_core_embedding_config=config
            )

    def filled(self, seed=0):
        """A built embedding in which all cells differ, and its values."""
        embedding = build(self.embedding())
        slots = ["parameters", *(self._optimizer("")._slot_names() if self.optimizer else [])]
        values = {
            name: {slot: distinct(shape, f"{seed}/{name}/{slot}") for slot in slots}
            for name, shape in self.tables.items()
        }
        assign(embedding, values)
        return embedding, values

    def save(self, prefix, seed=0, **others):
        embedding, values = self.filled(seed)
        tf.train.Checkpoint(embedding=embedding, **others).write(str(prefix))
        return values

    def save_without_layouts(self, prefix):
        """As TensorFlow 2.16 does."""
        embedding, values = self.filled()
        children = embedding._trackable_children() | {"_table_to_stacked_table_offset": tf.Module()}
        del children["_sparse_core_table_layouts"]
        embedding._trackable_children = lambda *_, **__: children
        tf.train.Checkpoint(embedding=embedding).write(str(prefix))
        return values

    def restore(self, prefix, built=False, **others):
        """The values after a restore that must use all that is stored."""
        embedding = build(self.embedding()) if built else self.embedding()
        status = tf.train.Checkpoint(embedding=embedding, **others).read(str(prefix))
        build(embedding)
        status.assert_consumed()
        return values_of(embedding)


def distinct(shape, label):
    """Positive cells that differ from each other and, all but surely, from another label's."""
    first = 0x30000000 + zlib.crc32(label.encode()) % 0x10000000
    bits = first + np.arange(shape[0] * shape[1], dtype=np.uint32)
    return bits.astype(np.uint32).view(np.float32).reshape(shape)


def build(embedding):
    with embedding._strategy.scope():
        embedding.build()
    return embedding


def _places(layout):
    """Each logical row's place in its stack, as TensorFlow itself computes it."""
    from tensorflow.python.tpu.tpu_embedding_v3_utils import map_indices_in_shard

    core, row = map_indices_in_shard(
        layout.num_sparse_cores,
        layout.sparse_core_shard_row_offset,
        layout.sparse_core_shard_rotation,
        np.arange(layout.unsharded_shape[0]),
    )
    return core * layout.total_rows_per_sparse_core_shard + row


def stored(variable):
    """A whole stack, padding and all."""
    return np.concatenate([shard.numpy() for shard in getattr(variable, "values", [variable])])


def assign(embedding, values):
    layouts = getattr(embedding, "embedding_layouts", None)
    for stack, slots in embedding._variables.items():
        for slot, variable in slots.items():
            if layouts is None:
                variable.assign(values[stack][slot])
                continue
            cells = stored(variable)
            for name, layout in layouts.items():
                if layout.stacked_table_name == stack:
                    cells[_places(layout), : layout.unsharded_shape[1]] = values[name][slot]
            shards = variable.values
            for shard, part in zip(shards, np.split(cells, len(shards)), strict=True):
                shard.assign(part)
            # On a pod, a save is a function, which could overtake these until something is fetched.
            stored(variable)


def values_of(embedding):
    stacks = {
        stack: {slot: stored(variable) for slot, variable in slots.items()}
        for stack, slots in embedding._variables.items()
    }
    if not hasattr(embedding, "embedding_layouts"):
        return stacks
    return {
        name: {
            slot: cells[_places(layout), : layout.unsharded_shape[1]]
            for slot, cells in stacks[layout.stacked_table_name].items()
        }
        for name, layout in embedding.embedding_layouts.items()
    }

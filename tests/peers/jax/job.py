"""Real jax-tpu-embedding models with known contents, on CPU devices. Imports nothing of ours.

A model's `values` are its logical tables: {table: {"parameters" or slot: array}}, with
TensorFlow's names for the slots.
"""

import dataclasses
import zlib

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax_tpu_embedding.sparsecore.lib.flax.nnx import checkpoint_utils, embed
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec, table_stacking
from jax_tpu_embedding.sparsecore.utils import utils

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 16)

OPTIMIZERS = {
    "sgd": embedding_spec.SGDOptimizerSpec,
    "adagrad": embedding_spec.AdagradOptimizerSpec,
    "adagrad_momentum": embedding_spec.AdagradMomentumOptimizerSpec,
    "adam": embedding_spec.AdamOptimizerSpec,
    "ftrl": embedding_spec.FTRLOptimizerSpec,
    "laprop": embedding_spec.LaPropOptimizerSpec,
    "f2a": embedding_spec.F2AOptimizerSpec,
}
SLOTS = {
    "accumulator": "accumulators",
    "momentum": "momenta",
    "velocity": "velocities",
    "linear": "linears",
}
TABLES = {"user": (150, 5), "item": (100, 8), "zip": (70, 8), "wide": (33, 12)}


class Model(nnx.Module):
    def __init__(self, features, mesh, seed):
        rngs = nnx.Rngs(seed)
        self.embedding_layer = embed.SparseCoreEmbed(features, "device", mesh, rngs)
        self.dense = nnx.Linear(8, 4, rngs=rngs)


@dataclasses.dataclass(frozen=True)
class Job:
    """Features follow `tables`, and `batch` counts the samples of all devices."""

    devices: int = 4
    cores: int = 4
    tables: dict = dataclasses.field(default_factory=TABLES.copy)
    optimizer: str = "adagrad"
    optimizers: dict = dataclasses.field(default_factory=dict)
    batch: int = 384
    stacks: dict | None = None
    """Hand-made stacks by name. None stacks automatically."""
    rotation: int | None = None
    deviation: float = 0
    """Of new rows."""
    shared: tuple = ()
    """The tables that a second feature looks up."""

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def features(self):
        utils.NUM_SC_PER_DEVICE_MAP["cpu"] = self.cores
        features = [
            embedding_spec.FeatureSpec(
                name=f"feature_{name}",
                table_spec=embedding_spec.TableSpec(
                    name=name,
                    vocabulary_size=rows,
                    embedding_dim=width,
                    initializer=jax.nn.initializers.normal(self.deviation)
                    if self.deviation
                    else jax.nn.initializers.zeros,
                    optimizer=OPTIMIZERS[self.optimizers.get(name, self.optimizer)](),
                    combiner="sum",
                ),
                input_shape=(self.batch, 1),
                output_shape=(self.batch, width),
            )
            for name, (rows, width) in self.tables.items()
        ]
        again = (feature for feature in list(features) if feature.table_spec.name in self.shared)
        features += [dataclasses.replace(feature, name=f"{feature.name}_2") for feature in again]
        size = self.devices, self.cores
        if self.stacks is None:
            table_stacking.auto_stack_tables(features, *size, self.rotation)
        for name, tables in (self.stacks or {}).items():
            table_stacking.stack_tables(features, tables, *size, self.rotation, stack_name=name)
        embedding.prepare_feature_specs_for_training(features, *size)
        return features

    def spec(self):
        return embedding.create_proto_from_feature_specs(self.features(), self.devices, self.cores)

    def mesh(self):
        return jax.sharding.Mesh(np.array(jax.devices()[: self.devices]), ("device",))

    def build(self, seed=0):
        model = Model(self.features(), self.mesh(), seed)
        return model, embed.PartitionedOptimizer(model, optax.adam(0.1))

    def _places(self):
        """Each table's stack, width and rows there, as the library itself computes them."""
        for stack in self.spec().stacked_table_specs:
            for table in stack.table_specs:
                rows = table_stacking.compute_physical_row_ids(
                    stack.num_sparsecores,
                    stack.stack_vocab_size,
                    table.shard_rotation,
                    table.row_offset_in_shard,
                    np.arange(table.vocab_size),
                )
                yield table.table_name, stack.stack_name, rows, table.embedding_dim

    def fill(self, stacks, cells=None):
        """Stacks like these in which all cells differ."""
        filled = jax.tree.map(np.array, stacks)
        for table, stack, rows, width in self._places():
            for slot, array in _by_slot(filled[stack]).items():
                array[rows, :width] = (cells or distinct)((len(rows), width), f"{table}/{slot}")
        return jax.tree.map(lambda new, old: jax.device_put(new, old.sharding), filled, stacks)

    def values_of(self, stacks):
        return {
            table: {s: np.asarray(a)[rows, :width] for s, a in _by_slot(stacks[stack]).items()}
            for table, stack, rows, width in self._places()
        }

    def filled(self, seed=0, cells=None):
        model, optimizer = self.build(seed)
        model.embedding_layer.embedding_table.set_value(self.fill(stacks_of(model), cells))
        optimizer.step[...] = 40 + seed
        return model, optimizer

    def save(self, folder, step=7, seed=0, cells=None):
        """Gives the model and its optimizer."""
        model, optimizer = self.filled(seed, cells)
        self.write(folder, step, model, optimizer, self.features())
        return model, optimizer

    def write(self, folder, step, model, optimizer, features):
        """Saves a step with the library's own call."""
        with checkpoint_utils.create_checkpoint_manager(
            cp_path=folder, cp_options=ocp.CheckpointManagerOptions()
        ) as manager:
            checkpoint_utils.save_checkpoint(
                cp_manager=manager,
                step=step,
                model=model,
                optimizer=optimizer,
                feature_specs=features,
                num_global_devices=self.devices,
                num_sc_per_device=self.cores,
            )

    def restore(self, folder):
        model, optimizer = self.build(seed=99)
        checkpoint_utils.restore_checkpoint(
            input_checkpoint_path=folder, model=model, optimizer=optimizer
        )
        return model, optimizer


def stacks_of(model):
    return model.embedding_layer.embedding_table.get_value()


def _by_slot(variables):
    slots = {SLOTS.get(name, name): array for name, array in variables.slot._asdict().items()}
    return {"parameters": variables.table, **slots}


def distinct(shape, label):
    """Positive cells that differ from each other and, all but surely, from another label's."""
    first = np.uint32(0x30000000 + zlib.crc32(label.encode()) % 0x10000000)
    return (first + np.arange(shape[0] * shape[1], dtype=np.uint32)).view("f4").reshape(shape)

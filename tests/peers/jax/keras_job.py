"""Real keras-rs models with known contents, saved in both kinds of Orbax checkpoint."""

import contextlib
import dataclasses
import os
from unittest import mock

import jax
import numpy as np
from jax_tpu_embedding.sparsecore.lib.nn import embedding, table_stacking
from jax_tpu_embedding.sparsecore.utils import utils

from tests.peers.jax.job import SLOTS, TABLES, distinct

os.environ["KERAS_BACKEND"] = "jax"

import keras
import keras_rs
from keras_rs.src.layers.embedding.jax.checkpoint_utils import JaxKeras3CheckpointManager

BATCH = 96


@keras.saving.register_keras_serializable("tests")
class Ranker(keras.Model):
    """Its config lists the tables only if `listed`, as with a subclass that people write."""

    def __init__(self, embedding, listed=False, **options):
        super().__init__(**options)
        self.embedding, self.listed = embedding, listed
        self.head = keras.layers.Dense(1, name="head")
        self.embedding.build(dict.fromkeys(embedding._feature_configs, (BATCH, 1)))
        self.head.build((BATCH, 8))
        self.built = True

    def get_config(self):
        layer = keras.saving.serialize_keras_object(self.embedding) if self.listed else None
        return {"embedding": layer, "listed": self.listed, "name": self.name}

    @classmethod
    def from_config(cls, config):
        layer = keras.saving.deserialize_keras_object(config.pop("embedding"))
        return cls(layer, **config)


@dataclasses.dataclass(frozen=True)
class KerasJob:
    devices: int = 4
    cores: int = 4
    tables: dict = dataclasses.field(default_factory=TABLES.copy)
    optimizer: str = "adagrad"
    stacking: object = "auto"
    placement: str = "sparsecore"
    listed: bool = False

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @contextlib.contextmanager
    def on_slice(self):
        """keras-rs takes all devices, so the others are hidden while it builds."""
        utils.NUM_SC_PER_DEVICE_MAP["cpu"] = self.cores
        layer, devices = keras_rs.layers.DistributedEmbedding, jax.devices()[: self.devices]
        with (
            mock.patch.object(layer, "_has_sparsecore", lambda _: self.placement == "sparsecore"),
            mock.patch.object(jax, "devices", lambda *_, **__: devices),
        ):
            yield

    def build(self):
        features = {
            name: keras_rs.layers.FeatureConfig(
                name,
                keras_rs.layers.TableConfig(
                    name, *shape, "zeros", self.optimizer, "sum", self.placement
                ),
                (BATCH, 1),
                (BATCH, shape[1]),
            )
            for name, shape in self.tables.items()
        }
        with self.on_slice():
            layer = keras_rs.layers.DistributedEmbedding(
                features, table_stacking=self.stacking, name="embedding"
            )
            model = Ranker(layer, self.listed, name="ranker")
        model.compile(keras.optimizers.Adam(name="adam"), "mse")
        model.optimizer.build(model.trainable_variables)
        return model

    def filled(self):
        model = self.build()
        for table, slot, variable, rows, width in _places(model):
            cells = np.array(variable.value)
            cells[rows, :width] = distinct((len(cells[rows]), width), f"{table}/{slot}")
            variable.assign(jax.device_put(cells, variable.value.sharding))
        return model


def save(model, folder, kind):
    if kind == "manager":
        manager = JaxKeras3CheckpointManager(model, folder, max_to_keep=1)
        manager.save_state(5)
        return manager.close()
    callback = keras.callbacks.OrbaxCheckpoint(str(folder), save_on_background=False)
    callback.set_model(model)
    callback.on_epoch_end(5)
    return callback.on_train_end()


def load(model, folder, kind):
    if kind == "manager":
        JaxKeras3CheckpointManager(model, folder, max_to_keep=1).restore_state()
    else:
        model.load_weights(str(folder))
    return model


def values_of(model):
    values = {}
    for table, slot, variable, rows, width in _places(model):
        values.setdefault(table, {})[slot] = np.asarray(variable.value)[rows, :width]
    return values


def _places(model):
    """Where the library itself puts the rows of each table and slot."""
    layer = model.embedding
    if not hasattr(layer, "_table_and_slot_variables"):
        for variable in layer.weights:
            yield variable.path.split("/")[-2], "parameters", variable, ..., variable.shape[1]
        return
    for name, table in embedding.get_table_specs(layer._config.feature_specs).items():
        place, stack = table.setting_in_stack, table.stacked_table_spec
        rows = table_stacking.compute_physical_row_ids(
            layer._config.mesh.size * layer._config.num_sc_per_device,
            stack.stack_vocab_size,
            place.shard_rotation,
            place.row_offset_in_shard,
            np.arange(table.vocabulary_size),
        )
        variables = layer._table_and_slot_variables[stack.stack_name]
        slots = {SLOTS[slot]: variable for slot, variable in variables.slot._asdict().items()}
        for slot, variable in {"parameters": variables.table, **slots}.items():
            yield name, slot, variable, rows, table.embedding_dim

"""Real keras-rs models with known contents, on CPU devices. Imports nothing of ours.

A model's `values` are its logical tables: {table: {"parameters" or slot: array}}, with
TensorFlow's names for the slots.
"""

import contextlib
import dataclasses
import os
import zlib
from unittest import mock

os.environ["KERAS_BACKEND"] = "jax"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "16")

import jax
import keras
import keras_rs
import numpy as np
from jax_tpu_embedding.sparsecore.lib.nn import embedding, table_stacking
from jax_tpu_embedding.sparsecore.utils import utils

SLOTS = {
    "accumulator": "accumulators",
    "momentum": "momenta",
    "velocity": "velocities",
    "linear": "linears",
}
TABLES = {"user": (150, 5), "item": (100, 8), "zip": (70, 8), "wide": (33, 12)}
_ZEROS = keras.initializers.Zeros()


@keras.saving.register_keras_serializable()
class Ranker(keras.Model):
    """Its config lists the tables only if it is `listed`, as a functional model's always does."""

    def __init__(self, embedding=None, listed=True, **options):
        super().__init__(**options)
        self.embedding, self.listed = embedding, listed
        self.head = keras.layers.Dense(3, name="head")
        if embedding is not None:
            features = embedding._feature_configs
            embedding.build(keras.tree.map_structure(lambda f: f.input_shape, features))
        self.head.build((None, 7))
        self.built = True

    def get_config(self):
        layer = keras.saving.serialize_keras_object(self.embedding) if self.listed else None
        return {"name": self.name, "embedding": layer}

    @classmethod
    def from_config(cls, config):
        return cls(keras.saving.deserialize_keras_object(config["embedding"]), name=config["name"])


@dataclasses.dataclass(frozen=True)
class Job:
    """With no `devices`, the tables are off SparseCore. `batch` counts all devices' samples."""

    devices: int | None = 4
    cores: int = 4
    tables: dict = dataclasses.field(default_factory=TABLES.copy)
    optimizer: object = "adagrad"
    optimizers: dict = dataclasses.field(default_factory=dict)
    combiners: dict = dataclasses.field(default_factory=dict)
    features: object = None
    """A nest of table names. By default there is a feature named after each table."""
    off_sparsecore: tuple = ()
    batch: int = 384
    stacking: object = "auto"
    listed: bool = True
    trainable: bool = True
    name: str = "embedding"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def target(self):
        return {"devices": self.devices, "cores_per_device": self.cores}

    @contextlib.contextmanager
    def machine(self):
        """Makes some of the CPU devices pass for the whole of a TPU slice."""
        devices = jax.devices()[: self.devices]
        layer = keras_rs.layers.DistributedEmbedding
        with (
            mock.patch.object(jax, "devices", lambda *_: devices),
            mock.patch.dict(utils.NUM_SC_PER_DEVICE_MAP, cpu=self.cores),
            mock.patch.object(layer, "_has_sparsecore", lambda _: self.devices is not None),
        ):
            yield

    def layer(self):
        """Not built yet. Call it on the `machine`."""
        tables = {
            name: keras_rs.layers.TableConfig(
                name,
                *shape,
                initializer=_ZEROS,
                optimizer=self.optimizers.get(name, self.optimizer),
                combiner=self.combiners.get(name, "sum"),
                placement="default_device" if name in self.off_sparsecore else "auto",
            )
            for name, shape in self.tables.items()
        }
        numbers = iter(range(1 << 20))

        def feature(name):
            shapes = (self.batch, 2), (self.batch, self.tables[name][1])
            return keras_rs.layers.FeatureConfig(f"f{next(numbers)}", tables[name], *shapes)

        nest = self.features or {name: name for name in tables}
        return keras_rs.layers.DistributedEmbedding(
            keras.tree.map_structure(feature, nest),
            table_stacking=self.stacking,
            trainable=self.trainable,
            name=self.name,
        )

    def model(self, **optimizer_options):
        with self.machine():
            model = Ranker(self.layer(), self.listed, name="ranker")
        model.compile(keras.optimizers.Adam(name="adam", **optimizer_options), "mse")
        model.optimizer.build(model.trainable_variables)
        return model

    def filled(self, seed=0, **optimizer_options):
        """A model in which all cells differ."""
        model = self.model(**optimizer_options)
        for variable in (*model.variables, *model.optimizer.variables):
            cells = distinct(variable.shape, f"{seed}/{variable.path}")
            variable.assign(cells if variable.dtype == "float32" else 41 + seed)
        return model

    def loaded(self, path):
        model = self.model()
        with self.machine():
            model.load_weights(str(path))
        return model

    def load_model(self, path):
        with self.machine():
            return keras.saving.load_model(str(path))


def distinct(shape, label):
    """Positive cells that differ from each other and, all but surely, from another label's."""
    first = 0x30000000 + zlib.crc32(label.encode()) % 0x10000000
    bits = first + np.arange(np.prod(shape, dtype=int), dtype=np.uint32)
    return bits.astype(np.uint32).view(np.float32).reshape(shape)


def stack_variables(layer):
    """{stack: {"parameters" or slot: variable}}."""
    return {
        stack: {"parameters": own.table}
        | {SLOTS[slot.name.rpartition(":")[2]]: slot for slot in own.slot or ()}
        for stack, own in getattr(layer, "_table_and_slot_variables", {}).items()
    }


def values_of(model, layer=None):
    """Unstacked by the library itself."""
    layer = layer or model.embedding
    values = {name: {"parameters": np.asarray(t)} for name, t in _tables(layer).items()}
    for stack, slots in stack_variables(layer).items():
        specs = embedding.get_table_specs(layer._config.feature_specs)
        specs = {n: s for n, s in specs.items() if s.stacked_table_spec.stack_name == stack}
        shards = layer._config.mesh.devices.size * layer._config.num_sc_per_device
        for slot, variable in slots.items():
            stacks = {stack: np.asarray(variable.value)}
            for name, cells in table_stacking.unshard_and_unstack_tables(
                specs, stacks, shards
            ).items():
                values.setdefault(name, {})[slot] = np.asarray(cells)
    return values


def _tables(layer):
    off = "default_device" in layer._placement_to_path_to_feature_config
    return layer._default_device_get_embedding_tables() if off else {}


def dense_of(model):
    """Every variable but the stacks, the optimizer's included."""
    variables = (*model.variables, *model.optimizer.variables)
    return [np.asarray(v.value) for v in variables if not v.name.startswith("var:")]

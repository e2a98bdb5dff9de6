"""Whole tensorflow-recommenders jobs. Needs TF_USE_LEGACY_KERAS=1, and imports nothing of ours."""

import dataclasses

import numpy as np
import tensorflow as tf

from tests.support import cpu_tpu, tf_job

# isort: split
# This runs TensorFlow operations, so tf_job must have reserved the chips by now.
import tensorflow_recommenders as tfrs

api, legacy = tf_job.embedding_api, tf.keras.optimizers.legacy
BATCH = 16
SMALL = 12
"""PartialTPUEmbedding keeps a table of up to this many rows in a Keras Embedding."""

# Every optimizer that the layer accepts, in each form.
OPTIMIZERS = {
    **{name: lambda name=name: name for name in ("sgd", "adagrad", "adam", "ftrl")},
    **{f"tpu {cls.__name__}": cls for cls in (api.SGD, api.Adagrad, api.Adam, api.FTRL)},
    **{f"keras {c.__name__}": c for c in (legacy.SGD, legacy.Adagrad, legacy.Adam, legacy.Ftrl)},
}


@dataclasses.dataclass(frozen=True)
class Tower:
    tables: dict
    optimizer: str = "keras Adagrad"
    partial: bool = False
    trained_by: object = legacy.Adagrad
    """On a CPU, only a Keras optimizer trains. This one does, if the layer's is none."""

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def layer(self, optimizer):
        features = {
            name: api.FeatureConfig(api.TableConfig(*shape, name=name), output_shape=[BATCH])
            for name, shape in self.tables.items()
        }
        if self.partial:
            partial = tfrs.experimental.layers.embedding.PartialTPUEmbedding
            return partial(features, optimizer, size_threshold=SMALL)
        return tfrs.layers.embedding.TPUEmbedding(features, optimizer)


class Model(tf.keras.Model):
    def __init__(self, layers):
        super().__init__()
        self.towers = layers
        self.top = tfrs.layers.blocks.MLP([4, 1])

    def call(self, ids):
        vectors = [v for name, layer in self.towers.items() for v in self._lookup(layer, ids[name])]
        return self.top(tf.concat(vectors, axis=1))

    @staticmethod
    def _lookup(layer, ids):
        return tf.nest.flatten(layer(dict(ids)))


class Run:
    """A job on `topology`, (devices, cores), or with None on a CPU. Not built yet."""

    def __init__(self, towers, topology=None):
        self.towers, self.topology = towers, topology
        self.strategy = (
            cpu_tpu.tpu_strategy(*topology) if topology else tf.distribute.get_strategy()
        )
        with self.strategy.scope():
            given = {name: OPTIMIZERS[tower.optimizer]() for name, tower in towers.items()}
            self.model = Model({name: towers[name].layer(given[name]) for name in towers})
            self.optimizers = {"dense": legacy.Adam()}
            for name, optimizer in given.items():
                is_keras = isinstance(optimizer, legacy.Optimizer)
                self.optimizers[name] = optimizer if is_keras else towers[name].trained_by()
            self.step = tf.Variable(0)
        self.checkpoint = tf.train.Checkpoint(
            model=self.model, optimizers=dict(self.optimizers), step=self.step
        )

    def _layers(self):
        for name, layer in self.model.towers.items():
            yield name, layer.tpu_embedding if self.towers[name].partial else layer

    @property
    def embeddings(self):
        return {name: layer._tpu_embedding for name, layer in self._layers()}

    def _dense(self):
        layers = [layer for name, layer in self.model.towers.items() if self.towers[name].partial]
        small = [small for layer in layers for small in layer.keras_embedding_layers.values()]
        return small, self.model.top

    def build(self):
        """Part by part, since a SparseCore lookup cannot run here."""
        small, top = self._dense()
        width = sum(shape[1] for tower in self.towers.values() for shape in tower.tables.values())
        with self.strategy.scope():
            with tf.distribute.ReplicaContext(self.strategy, 0):
                for _, layer in self._layers():
                    layer.build(None)
            for layer in small:
                layer.build(None)
            top(tf.zeros((1, width)))
            self.optimizers["dense"]._create_all_weights(self.dense_weights())
        return self

    def dense_weights(self):
        small, top = self._dense()
        return [weight for layer in (*small, top) for weight in layer.weights]

    def dense_state(self):
        weights, adam = self.dense_weights(), self.optimizers["dense"]
        slots = [adam.get_slot(weight, slot) for weight in weights for slot in "mv"]
        return [*weights, *slots, adam.iterations, self.step]

    def fill(self, label):
        """Gives every cell of every variable a value of its own."""
        for name, tables in self.tables().items():
            values = {
                table: {
                    s: tf_job.distinct(c.shape, f"{label}{name}{table}{s}") for s, c in old.items()
                }
                for table, old in tables.items()
            }
            tf_job.assign(self.embeddings[name], values)
        for number, variable in enumerate(self.dense_state()):
            cells = np.arange(variable.shape.num_elements()).reshape(variable.shape)
            variable.assign(tf.cast(cells + 1000 * number, variable.dtype))
        return self

    def tables(self):
        """{tower: {table: {"parameters" or slot: array}}}, a Keras optimizer's slots included."""
        return {name: tf_job.values_of(embedding) for name, embedding in self.embeddings.items()}

    def ids(self, seed, towers=None):
        rng = np.random.default_rng(seed)
        return {
            name: {t: tf.constant(rng.integers(0, s[0], BATCH)) for t, s in tower.tables.items()}
            for name, tower in (towers or self.towers).items()
        }

    def train(self, seeds, towers=None):
        """A step for each seed, on a CPU, with ids that fit `towers`."""
        groups = {name: layer.trainable_weights for name, layer in self._layers()}
        groups["dense"] = self.dense_weights()
        for seed in seeds:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self.model(self.ids(seed, towers)) - seed % 3) ** 2)
            for name, gradients in tape.gradient(loss, groups).items():
                self.optimizers[name].apply_gradients(zip(gradients, groups[name], strict=True))
            self.step.assign_add(1)
        return self

    def save(self, prefix):
        return self.checkpoint.write(str(prefix))

    def restore(self, prefix, built):
        if built:
            self.build()
        with self.strategy.scope():
            status = self.checkpoint.read(str(prefix))
        if not built:
            self.build()
        return status.expect_partial()

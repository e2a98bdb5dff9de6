"""The model in Keras 3, on any backend. Run as a program, it is the TensorFlow job."""

import json
import sys
from pathlib import Path

import keras
from keras import layers, ops

from tests.peers.dense import dlrm

OPTIMIZERS = {
    "adam": lambda: keras.optimizers.Adam(dlrm.RATE, epsilon=dlrm.EPSILON),
    "adagrad": lambda: keras.optimizers.Adagrad(dlrm.RATE, epsilon=dlrm.EPSILON),
    "momentum": lambda: keras.optimizers.SGD(dlrm.RATE, momentum=0.9),
}


class Model(keras.Model):
    def __init__(self, embedding):
        super().__init__(name="dlrm")
        self.embedding = embedding
        self.place = layers.Embedding(dlrm.PLACES, 8, name="place")
        self.bottom, self.mix = (
            layers.Dense(8, name="bottom"),
            layers.Dense(dlrm.HIDDEN, name="mix"),
        )
        self.norm = layers.LayerNormalization(epsilon=dlrm.NORM_EPSILON, name="norm")
        self.hidden = [layers.Dense(dlrm.HIDDEN, "tanh", name=f"hidden_{n}") for n in range(2)]
        self.stats = layers.BatchNormalization(
            momentum=0.9, epsilon=dlrm.NORM_EPSILON, name="stats"
        )
        self.head = layers.Dense(1, name="head")

    def get_config(self):
        """Keras's Orbax callback stores one."""
        return {}

    def call(self, inputs, training=False):
        ids, places, features = inputs
        pooled = keras.tree.flatten(self.embedding(ids))
        x = self.stats(ops.tanh(self.bottom(features)), training=training)
        x = ops.concatenate([*pooled, self.place(places), x], axis=1)
        x = self.norm(self.mix(x))
        for layer in self.hidden:
            x = layer(x)
        return self.head(x)[:, 0]

    def prepare(self, inputs, optimizer):
        self(inputs)
        self.compile(OPTIMIZERS[optimizer](), keras.losses.MeanSquaredError())
        self.optimizer.build(self.trainable_variables)
        return self


class PlainTables(keras.Layer):
    def __init__(self):
        super().__init__(name="tables")
        self.tables = {
            name: layers.Embedding(*shape, name=name) for name, shape in dlrm.TABLES.items()
        }

    def call(self, ids):
        return {name: ops.sum(table(ids[name]), axis=1) for name, table in self.tables.items()}


def main(action, folder):
    """Returns the predictions of a model that has trained and is saved, or that is restored."""
    import tensorflow as tf

    inputs = dlrm.batch(99)[:3]
    model = Model(PlainTables()).prepare(inputs, "adam")
    if action == "start":
        for *batch, labels in map(dlrm.batch, dlrm.steps(0)):
            model.train_on_batch(tuple(batch), labels)
        tf.train.Checkpoint(model=model).write(f"{folder}/ckpt")
    else:
        tf.train.Checkpoint(model=model).read(f"{folder}/ckpt").assert_existing_objects_matched()
    return model(inputs).numpy().tolist()


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(main(*sys.argv[1:3])))

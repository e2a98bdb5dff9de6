"""`--with-dense` into a Keras 3 export, whose list of variables is not its optimizer's."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import reshard

IDS = np.random.default_rng(1).integers(0, 20, (32, 3)).astype("int32")
TABLE = {"table": "item=model/optimizer/_trainable_variables/0", "key": "variables/0"}


def stack():
    """Returns layers of one shape, among which some have variables that are not trained."""
    return [
        layers.Embedding(20, 4),
        layers.GlobalAveragePooling1D(),
        layers.Dense(4, trainable=False),
        layers.BatchNormalization(),
        layers.Dropout(0.1),
        layers.Dense(4),
        layers.BatchNormalization(),
        layers.Dense(4),
    ]


def sequential():
    return keras.Sequential([keras.Input((3,), dtype="int32"), *stack()])


def functional():
    x = inputs = keras.Input((3,), dtype="int32")
    for layer in stack():
        x = layer(x)
    return keras.Model(inputs, x)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d, self.e, self.f, self.g, self.h = stack()

    def call(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def ship(model, folder, **flags):
    """Exports the model, changes all its weights, and puts those into the export."""
    model(IDS)
    model.compile(keras.optimizers.Adam(0.05), "mse")
    model.optimizer.build(model.trainable_variables)
    model.export(folder / "export", verbose=False)
    rng = np.random.default_rng(2)
    model.set_weights([rng.uniform(0.1, 1, each.shape) for each in model.get_weights()])
    prefix = tf.train.Checkpoint(model=model).write(str(folder / "ckpt"))
    flags |= {"into": folder / "export", "format": "savedmodel", "with_dense": True}
    return reshard.convert(prefix, folder / "out", verify=True, workers=1, **flags)


@pytest.mark.parametrize("build", [sequential, functional, Subclassed])
def test_it_serves_as_the_model_does(build, tmp_path):
    model = build()
    assert ship(model, tmp_path, **TABLE, strict=True).verification.ok
    served = tf.saved_model.load(tmp_path / "out")
    np.testing.assert_allclose(served.serve(IDS), model(IDS), rtol=1e-5)

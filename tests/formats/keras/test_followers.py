"""Real Keras trains on from a result as it does from the model that never moved."""

import shlex

import keras
import numpy as np
import pytest
from keras import layers, optimizers

import reshard
from reshard.errors import RefusedError
from tests.support.values import read_values

ROWS, NEW = 20, 3
RANDOM = np.random.default_rng(0)
IDS, LABELS = RANDOM.integers(0, ROWS - 2, (16, 3)), RANDOM.normal(size=(16, 1))
ORDER = np.concatenate([RANDOM.permutation(ROWS), [-1] * NEW])
"""New id i was old id ORDER[i]."""
NEW_IDS = np.argsort(ORDER[:ROWS])

OPTIMIZERS = {
    "adam with an average": lambda: optimizers.Adam(0.01, use_ema=True),
    "adam that accumulates": lambda: optimizers.Adam(0.01, gradient_accumulation_steps=2),
    "amsgrad with both": lambda: optimizers.AdamW(
        0.01, amsgrad=True, use_ema=True, gradient_accumulation_steps=2
    ),
    "scaled adagrad": lambda: optimizers.LossScaleOptimizer(optimizers.Adagrad(0.1, use_ema=True)),
    "centered rmsprop": lambda: optimizers.RMSprop(0.01, momentum=0.5, centered=True),
    "sgd with momentum": lambda: optimizers.SGD(0.1, momentum=0.9),
    "sgd with an average": lambda: optimizers.SGD(0.1, use_ema=True),
    "ftrl of another name": lambda: optimizers.Ftrl(0.1, name="main"),
    "adafactor": lambda: optimizers.Adafactor(0.01),
    "adamax": lambda: optimizers.Adamax(0.01),
    "schedule-free": lambda: optimizers.ScheduleFreeAdamW(0.01),
}


def ranker(rows, optimizer):
    keras.utils.set_random_seed(1)
    # This makes the gradient dense. A centered RMSprop fails on TensorFlow's sparse ones.
    table = layers.Embedding(rows, 4, embeddings_regularizer=keras.regularizers.L2(0), name="item")
    stack = [table, layers.Flatten(), layers.Dense(1)]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *stack])
    model.compile(optimizer, "mse", run_eagerly=True)
    model.optimizer.build(model.trainable_variables)
    return model


def train(model, ids=IDS, steps=3):
    return [float(model.train_on_batch(ids, LABELS)) for _ in range(steps)]


def move(source, out, **flags):
    (table,) = (shlex.split(flag)[1] for flag in reshard.inspect(source).table_flags)
    flags = {"row_map": {"item": ORDER}, "verify": True} | flags
    report = reshard.convert(source, out, table=table, **flags)
    assert report.verification.ok
    return report


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizers_state_follows_the_rows(tmp_path, name):
    train(model := ranker(ROWS, OPTIMIZERS[name]()))
    for file in ("m.keras", "m.weights.h5"):
        (model.save if file == "m.keras" else model.save_weights)(tmp_path / file)
        assert not move(tmp_path / file, tmp_path / "out" / file).warnings
        moved = ranker(ROWS + NEW, OPTIMIZERS[name]())
        fresh = [variable.numpy() for variable in moved.optimizer.variables]
        moved.load_weights(tmp_path / "out" / file)
        table = moved.weights[0].numpy()
        for old, new, start in zip(
            model.optimizer.variables, moved.optimizer.variables, fresh, strict=True
        ):
            expected = old.numpy()
            if old.shape[:1] == (ROWS,):
                is_weights = old.name.endswith("average") or (
                    name == "schedule-free" and old.name.endswith("momentum")
                )
                expected = np.concatenate(
                    [expected[ORDER[:ROWS]], (table if is_weights else start)[ROWS:]]
                )
            np.testing.assert_array_equal(new.numpy(), expected, f"{file}: {old.name}")
    # Adafactor scales by a mean over all rows, the new ones included.
    tolerance = 0.05 if name == "adafactor" else 1e-6
    np.testing.assert_allclose(train(moved, NEW_IDS[IDS], 2), train(model, steps=2), tolerance)


@pytest.mark.parametrize("file", ["m.keras", "m.h5"])
def test_a_whole_model_loads_with_its_new_rows_and_its_own_initial_value(tmp_path, file):
    train(model := ranker(ROWS, optimizers.Adagrad(0.1, initial_accumulator_value=0.5)))
    model.compile(model.optimizer, keras.losses.MeanSquaredError(), run_eagerly=True)
    model.save(tmp_path / file)
    out = tmp_path / "out" / file
    assert not move(tmp_path / file, out).warnings
    moved = keras.saving.load_model(out)
    assert moved.get_layer("item").input_dim == ROWS + NEW
    np.testing.assert_array_equal(moved(NEW_IDS[IDS]), model(IDS))
    sums = read_values(out, table="item=item")["item"]["accumulators"]
    np.testing.assert_array_equal(sums[:ROWS], model.optimizer.variables[2].numpy()[ORDER[:ROWS]])
    assert (sums[ROWS:] == 0.5).all()


@pytest.mark.parametrize("file", ["m.keras", "m.h5"])
def test_a_config_follows_a_new_width(tmp_path, file):
    table = layers.Embedding(ROWS, 4, name="item")
    model = keras.Sequential([keras.Input((3,), dtype="int32"), table])
    model.save(tmp_path / file)
    move(tmp_path / file, out := tmp_path / "out" / file, row_map={}, widen={"item": 6})
    vectors = keras.saving.load_model(out)(IDS)
    assert vectors.shape[-1] == 6
    np.testing.assert_array_equal(vectors[..., :4], model(IDS))


def test_an_untied_output_matrix_follows_with_its_state(tmp_path):
    layer = layers.ReversibleEmbedding(ROWS, 4, tie_weights=False, name="item")
    model = keras.Model(ids := keras.Input((3,), dtype="int32"), layer(layer(ids), reverse=True))
    model.compile(optimizers.Adam(0.01), "mse", run_eagerly=True)
    model.train_on_batch(IDS, RANDOM.normal(size=(16, 3, ROWS)))
    model.save(tmp_path / "m.keras")
    assert not move(tmp_path / "m.keras", tmp_path / "out.keras").warnings
    moved = keras.saving.load_model(tmp_path / "out.keras")
    logits = moved(NEW_IDS[IDS]).numpy()
    np.testing.assert_allclose(logits[..., NEW_IDS], model(IDS), atol=1e-7)
    assert not logits[..., ROWS:].any()
    for old, new in zip(model.optimizer.variables[4:], moved.optimizer.variables[4:], strict=True):
        np.testing.assert_array_equal(new.numpy()[:, NEW_IDS], old.numpy())
    with pytest.raises(RefusedError, match="cannot be widened"):
        move(tmp_path / "m.keras", tmp_path / "wide.keras", widen={"item": 6})


def test_a_dense_layer_that_follows_gets_its_new_size(tmp_path):
    head = layers.Dense(ROWS, bias_initializer="random_normal", name="head")
    table = layers.Embedding(ROWS, 4, name="item")
    model = keras.Sequential([keras.Input((3,), dtype="int32"), table, head])
    model.save(tmp_path / "m.keras")
    follow = ["item=layers/dense/vars/0", "item=layers/dense/vars/1"]
    assert not move(tmp_path / "m.keras", tmp_path / "out.keras", follow=follow).warnings
    logits = keras.saving.load_model(tmp_path / "out.keras")(NEW_IDS[IDS]).numpy()
    np.testing.assert_allclose(logits[..., NEW_IDS], model(IDS), atol=1e-7)


@pytest.mark.parametrize(
    ("name", "flags"), [("rmsprop", {"drop_slots": True}), ("adam", {"optimizer": "sgd"})]
)
def test_state_that_cannot_leave_a_list_follows_its_rows(tmp_path, name, flags):
    train(model := ranker(ROWS, name), steps=1)
    model.save(tmp_path / "m.keras")
    report = move(tmp_path / "m.keras", out := tmp_path / "out.keras", **flags)
    assert [each.code for each in report.remarks if each.level == "warning"] == [
        "state-not-dropped"
    ]
    fresh = keras.saving.load_model(out, compile=False)
    np.testing.assert_array_equal(fresh(NEW_IDS[IDS]), model(IDS))
    moved = keras.saving.load_model(out)
    np.testing.assert_allclose(train(moved, NEW_IDS[IDS], 2), train(model, steps=2), 1e-6)


@pytest.mark.parametrize("name", ["centered rmsprop", "scaled adagrad"])
def test_a_table_leaves_its_model_without_its_state(tmp_path, name):
    train(model := ranker(ROWS, OPTIMIZERS[name]()), steps=1)
    model.save_weights(path := tmp_path / "m.weights.h5")
    report = move(path, out := tmp_path / "t.safetensors", row_map={})
    assert any("optimizer/vars/" in warning for warning in report.warnings)
    assert list(read_values(out)["item"]) == ["parameters"]

    server = keras.Sequential([keras.Input((3,), dtype="int32"), layers.Embedding(ROWS, 4)])
    server.save_weights(host := tmp_path / "server.weights.h5")
    move(path, out := tmp_path / "out.weights.h5", row_map={}, into=host, key="layers/embedding")
    server.load_weights(out)
    np.testing.assert_array_equal(server.get_weights()[0], model.get_weights()[0])


def test_slots_come_along_to_sparsecore_or_on_request(tmp_path):
    train(model := ranker(ROWS, "adagrad"), steps=1)
    model.save_weights(path := tmp_path / "m.weights.h5")
    for out, flags in ("t.safetensors", {"optimizer": "adagrad"}), ("c", {"to": "v6e-4"}):
        move(path, tmp_path / out, row_map={}, format="tf" if out == "c" else None, **flags)
        sums = read_values(tmp_path / out)["item"]["accumulators"]
        np.testing.assert_array_equal(sums, model.optimizer.variables[2].numpy())
    # A job on SparseCore with another optimizer takes the table alone.
    move(path, host := tmp_path / "sgd", row_map={}, format="tf", to="v6e-4", drop_slots=True)
    move(path, tmp_path / "next", row_map={}, into=host)
    assert list(read_values(tmp_path / "next")["item"]) == ["parameters"]

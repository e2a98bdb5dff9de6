"""What Keras keeps for a table goes with its rows, and Keras trains or serves from the result."""

import numpy as np
import pytest
import tensorflow as tf

import reshard

keras = tf.keras
IDS = np.arange(24).reshape(8, 3) % 20
ORDER = np.random.default_rng(0).permutation(20)

OPTIMIZERS = {
    "ema": lambda: keras.optimizers.Adam(0.1, use_ema=True),
    "loss scaling": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.1)),
    "accumulation": lambda: keras.optimizers.Adagrad(0.1, gradient_accumulation_steps=2),
    "rmsprop": lambda: keras.optimizers.RMSprop(0.1, momentum=0.5, centered=True),
    "adafactor": lambda: keras.optimizers.Adafactor(0.1),
}


def compiled(rows, optimizer):
    table = keras.layers.Embedding(rows, 4, name="item")
    model = keras.Sequential([keras.Input((3,), dtype="int32"), table])
    model.compile(OPTIMIZERS[optimizer](), "mse", run_eagerly=True)
    model.optimizer.build(model.trainable_variables)
    return model


def train(model, ids, steps):
    for step in range(steps):
        model.train_on_batch(ids, np.random.default_rng(step).normal(size=(8, 3, 4)))


def saved(model, prefix):
    """Returns the prefix, and the flag that `inspect` offers for the table."""
    prefix = tf.train.Checkpoint(model=model).write(str(prefix))
    (flag,) = reshard.inspect(prefix).table_flags
    return prefix, {"item": flag.partition("=")[2]}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training_goes_on_as_if_the_ids_had_not_moved(tmp_path, optimizer):
    unmoved, moved = compiled(20, optimizer), compiled(20, optimizer)
    train(unmoved, IDS, 3)
    prefix, table = saved(unmoved, tmp_path / "a")
    np.save(tmp_path / "map.npy", ORDER)
    edit = {"table": table, "row_map": {"item": tmp_path / "map.npy"}}
    report = reshard.convert(prefix, tmp_path / "b", verify=True, strict=True, **edit)
    assert report.verification.ok
    tf.train.Checkpoint(model=moved).read(str(tmp_path / "b")).assert_existing_objects_matched()
    train(unmoved, IDS, 3)
    train(moved, ORDER.argsort()[IDS], 3)
    for model in (unmoved, moved):
        model.optimizer.finalize_variable_values(model.trainable_variables)
    np.testing.assert_allclose(moved.get_weights()[0], unmoved.get_weights()[0][ORDER], atol=1e-5)


@pytest.mark.parametrize("names", ["kept", "lost"])
def test_new_rows_of_an_average_start_as_the_tables(tmp_path, names):
    old, new = compiled(20, "ema"), compiled(25, "ema")
    train(old, IDS, 2)
    if names == "lost":
        # Only its shape then shows whose the state is.
        old.weights[0].value._handle_name = "other:0"
    prefix, table = saved(old, tmp_path / "a")
    reshard.convert(prefix, tmp_path / "b", table=table, resize="item=25", strict=True)
    tf.train.Checkpoint(model=new).read(str(tmp_path / "b")).assert_existing_objects_matched()
    new_rows = new.get_weights()[0][20:]
    new.optimizer.finalize_variable_values(new.trainable_variables)
    assert new_rows.all()
    np.testing.assert_array_equal(new.get_weights()[0][20:], new_rows)


@pytest.mark.parametrize("key", ["variables/1", "_all_variables/0"])
def test_both_copies_of_an_export_get_the_new_table(tmp_path, key):
    """Keras 3.12 exports like this. The two tables here have one name, and differ in values."""
    cells = np.random.default_rng(1).random((3, 20, 4), np.float32)
    export = tf.train.Checkpoint()
    export.variables = [tf.Variable(cells[n], name="embeddings") for n in (0, 1)]
    export._all_variables = [tf.Variable(cells[n], name="embeddings") for n in (1, 0)]
    tf.saved_model.save(export, tmp_path / "old")
    np.save(tmp_path / "item.npy", cells[2])
    flags = {"format": "savedmodel", "into": tmp_path / "old", "key": key, "verify": True}
    assert reshard.convert(tmp_path / "item.npy", tmp_path / "new", **flags).verification.ok
    loaded = tf.saved_model.load(tmp_path / "new")
    np.testing.assert_array_equal([v.numpy() for v in loaded.variables], cells[[0, 2]])
    np.testing.assert_array_equal([v.numpy() for v in loaded._all_variables], cells[[2, 0]])


@pytest.mark.parametrize("key", ["variables/1", "_all_variables/1"])
def test_both_copies_of_an_exported_bias_follow(tmp_path, key):
    cells = np.random.default_rng(1).random((20, 5), np.float32)
    weights, export = {"embeddings": cells[:, :4], "bias": cells[:, 4]}, tf.train.Checkpoint()
    export.variables = [tf.Variable(values, name=name) for name, values in weights.items()]
    export._all_variables = [tf.Variable(values, name=name) for name, values in weights.items()]
    old, new, order = tmp_path / "old", tmp_path / "new", np.roll(np.arange(20), 3)
    tf.saved_model.save(export, old)
    flags = {"table": "item=variables/0", "follow": f"item={key}", "row_map": {"item": order}}
    report = reshard.convert(old, new, format="savedmodel", into=old, verify=True, **flags)
    assert report.verification.ok
    loaded = tf.saved_model.load(new)
    for table, bias in loaded.variables, loaded._all_variables:
        np.testing.assert_array_equal(np.column_stack([table, bias]), cells[order])

    # A training checkpoint has the bias just once.
    tf.train.Checkpoint(**{key.partition("/")[0]: export.variables}).write(tmp_path / "ckpt")
    flags["table"] = f"item={key.replace('/1', '/0')}"
    reshard.convert(tmp_path / "ckpt", tmp_path / "next", format="savedmodel", into=old, **flags)
    loaded = tf.saved_model.load(tmp_path / "next")
    for table, bias in loaded.variables, loaded._all_variables:
        np.testing.assert_array_equal(np.column_stack([table, bias]), cells[order])


def test_the_history_does_not_outlive_a_save_by_tensorflow(tmp_path):
    model = compiled(20, "rmsprop")
    prefix, table = saved(model, tmp_path / "a")
    reshard.convert(prefix, tmp_path / "b", table=table, rename="item=thing")
    assert reshard.inspect(tmp_path / "b").history
    checkpoint = tf.train.Checkpoint(model=model)
    checkpoint.read(str(tmp_path / "b")).assert_consumed()
    checkpoint.write(str(tmp_path / "b"))
    assert not reshard.inspect(tmp_path / "b").history

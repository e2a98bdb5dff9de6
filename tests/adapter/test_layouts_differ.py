"""The same model in another layout: all that the stock adapter gets wrong, and more."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import reshard
from tests.adapter.restoring import SERVING, restore
from tests.support.tf_job import Job, assign, build, embedding_api, stored, values_of
from tests.support.values import assert_same, read_values

pytestmark = pytest.mark.usefixtures("registered")

CHANGES = {
    "more devices": (Job(), Job(8)),
    "fewer devices": (Job(), Job(1)),
    "no common divisor": (Job(), Job(3, 1)),
    "same shapes, other rotations": (Job(), Job(8, 2)),
    "only another batch size": (Job(), Job(batch=64)),
    "more stacks": (Job(), Job(2, stacking=False)),
    "fewer stacks": (Job(stacking=False), Job(2)),
    "some stacks alike": (Job(), Job(learning_rates={"user": 0.5})),
    "from unsharded": (SERVING, Job(3)),
    "to serving": (Job(), SERVING),
    "two slots": (Job(2, optimizer="adam"), Job(3, 2, optimizer="adam")),
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_row_and_slot_comes_back(checkpoint_of, change, built, warnings):
    source, target = CHANGES[change]
    prefix, values = checkpoint_of(source)
    assert_same(target.restore(prefix, built), values)
    assert not warnings()


def test_padding_holds_each_slots_initial_value(checkpoint_of):
    embedding = Job(3).embedding()
    restore(embedding, checkpoint_of(SERVING)[0])
    wide = embedding._variables["wide"]
    padding = stored(wide["parameters"]).size - 33 * 12
    assert np.count_nonzero(stored(wide["parameters"]) == 0) == padding
    assert np.count_nonzero(stored(wide["accumulators"]) == np.float32(0.1)) == padding


def test_equal_layouts_are_left_to_tensorflow(checkpoint_of, built, monkeypatch):
    monkeypatch.delattr("reshard.engine.mover.Mover.run")
    prefix, values = checkpoint_of(Job())
    assert_same(Job(batch=64).restore(prefix, built), values)


def test_a_subclass(checkpoint_of):
    class Towers(embedding_api.TPUEmbeddingV2):
        pass

    prefix, values = checkpoint_of(Job())
    embedding = Job(8, 2).embedding(Towers)
    restore(embedding, prefix).assert_consumed()
    assert_same(values_of(embedding), values)


@pytest.mark.parametrize("source", [Job(2), SERVING], ids=["sharded", "unsharded"])
def test_any_table_name(checkpoint_of, source, built):
    tables = {"embedding": (40, 8), "e": (50, 8), "a/x": (30, 8), "a.x": (20, 12), "a": (9, 20)}
    prefix, values = checkpoint_of(source.but(tables=tables))
    assert_same(Job(3, tables=tables).restore(prefix, built), values)


def test_several_nested_embeddings_and_dense_weights(tmp_path, built):
    others = {"user": (90, 8), "city": (41, 8), "hour": (24, 8)}

    def model(first, second, bias):
        layer = tf.Module()
        layer._tpu_embedding, layer.bias = first, tf.Variable(bias)
        return tf.train.Checkpoint(layers=[layer], towers={"a.b": second})

    (first, values), (second, other_values) = Job().filled(), Job(2, tables=others).filled(1)
    prefix = model(first, second, 3.0).write(str(tmp_path / "ckpt"))
    first, second = Job(3).embedding(), Job(4, 2, tables=others).embedding()
    if built:
        build(first), build(second)
    checkpoint = model(first, second, 0.0)
    status = checkpoint.read(prefix)
    assert_same(values_of(build(first)), values)
    assert_same(values_of(build(second)), other_values)
    assert checkpoint.layers[0].bias.numpy() == 3
    status.assert_consumed()


def test_an_embedding_that_is_made_after_the_restore(checkpoint_of):
    prefix, values = checkpoint_of(Job())
    checkpoint = tf.train.Checkpoint()
    status = checkpoint.read(prefix)
    checkpoint.embedding = Job(2).embedding()
    assert_same(values_of(build(checkpoint.embedding)), values)
    status.assert_consumed()


def test_the_embedding_as_the_root(tmp_path):
    embedding, values = Job().filled()
    prefix = tf.train.Checkpoint(embedding).save(str(tmp_path / "ckpt"))
    embedding = Job(2).embedding()
    checkpoint = tf.train.Checkpoint(embedding)
    status = checkpoint.restore(prefix)
    assert_same(values_of(build(embedding)), values)
    status.assert_consumed()


def test_a_manager_resumes_and_saves_the_new_layout(tmp_path):
    embedding, values = Job().filled()
    tf.train.CheckpointManager(tf.train.Checkpoint(embedding=embedding), tmp_path, 2).save()
    embedding = Job(8).embedding()
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(embedding=embedding), tmp_path, 2)
    assert manager.restore_or_initialize()
    build(embedding)
    saved = manager.save()
    assert reshard.load_layouts(saved) == embedding.embedding_layouts
    assert_same(read_values(saved), values)


@pytest.mark.parametrize("job", [Job(2), SERVING], ids=["sharded", "serving"])
def test_a_build_inside_a_function(checkpoint_of, job):
    prefix, values = checkpoint_of(Job())
    embedding = job.embedding()
    status = tf.train.Checkpoint(embedding=embedding).read(prefix)
    with embedding._strategy.scope():
        tf.function(lambda: len(embedding.embedding_tables), autograph=False)()
    status.assert_consumed()
    assert_same(values_of(embedding), values)


@pytest.mark.parametrize("order", [(Job(), Job(2)), (Job(2), Job()), (Job(), Job(3))])
def test_the_later_of_two_restores_wins(tmp_path, checkpoint_of, order):
    values = order[1].save(tmp_path / "later", seed=1)
    embedding = Job(2).embedding()
    tf.train.Checkpoint(embedding=embedding).read(checkpoint_of(order[0])[0]).expect_partial()
    restore(embedding, tmp_path / "later").assert_consumed()
    assert_same(values_of(embedding), values)


def test_slots_that_the_job_creates_itself(checkpoint_of):
    def create(table, names, initializers):
        zeros = lambda shape, dtype: tf.zeros(shape, dtype)  # noqa: E731
        initial = functools.partial(zeros, shape=table.shape, dtype=tf.float32)
        return {name: tf.Variable(initial, name=name, trainable=False) for name in names}

    class OwnSlots(Job):
        def _optimizer(self, table):
            return optimizer

    optimizer = embedding_api.Adagrad(slot_variable_creation_fn=create)
    prefix, values = checkpoint_of(Job())
    assert_same(OwnSlots(8, 2).restore(prefix), values)


def test_variables_that_the_model_tracks_twice(tmp_path):
    embedding, values = Job().filled()
    stack = embedding.embedding_tables["item_user_zip"]
    model = tf.train.Checkpoint(embedding=embedding, deep=[[stack]], shallow=stack)
    prefix = model.write(str(tmp_path / "ckpt"))

    embedding = build(Job(8, 2).embedding())
    stack = embedding.embedding_tables["item_user_zip"]
    tf.train.Checkpoint(embedding=embedding, deep=[[stack]]).read(prefix).assert_consumed()
    assert_same(values_of(embedding), values)
    with pytest.raises(reshard.RefusedError, match="also tracks that variable"):
        tf.train.Checkpoint(embedding=embedding, shallow=stack).read(prefix)


def test_plain_variables_with_the_tables_names(tmp_path, checkpoint_of):
    values = checkpoint_of(Job())[1]
    variables = {
        table if slot == "parameters" else f"{table}/{slot}": tf.Variable(cells)
        for table, slots in values.items()
        for slot, cells in slots.items()
    }
    prefix = tf.train.Checkpoint(embedding=variables).write(str(tmp_path / "ckpt"))
    assert_same(Job(2).restore(prefix), values)


def test_a_serving_model_that_was_saved_with_stale_layouts(tmp_path, checkpoint_of, monkeypatch):
    prefix, values = checkpoint_of(Job(optimizer="sgd"))
    serving = SERVING.but(optimizer=None)
    with monkeypatch.context() as stock:
        stock.setattr("reshard.adapter.registration._ACTIVE", [])
        embedding = serving.embedding()
        restore(embedding, prefix)
    resaved = tf.train.Checkpoint(embedding=embedding).write(str(tmp_path / "ckpt"))
    assert_same(Job(2, optimizer="sgd").restore(resaved), values)
    assert_same(serving.restore(resaved), values)


def test_half_precision_is_widened(tmp_path, checkpoint_of):
    prefix, values = checkpoint_of(Job())
    reshard.convert(prefix, tmp_path / "ckpt", to="unsharded", dtype="bfloat16")
    half = tf.bfloat16.as_numpy_dtype
    rounded = {
        table: slots | {"parameters": slots["parameters"].astype(half).astype(np.float32)}
        for table, slots in values.items()
    }
    for job in Job(), SERVING:
        assert_same(job.restore(tmp_path / "ckpt"), rounded)


def test_serving_under_a_mirrored_strategy(checkpoint_of, built):
    prefix, values = checkpoint_of(Job())
    with tf.distribute.MirroredStrategy(["CPU:1", "CPU:2"]).scope():
        embedding = SERVING.embedding()
    restore(embedding, prefix, built).assert_consumed()
    twice = {t: {s: np.tile(cells, (2, 1)) for s, cells in values[t].items()} for t in values}
    assert_same(values_of(embedding), twice)


def test_from_the_older_embedding_class(tmp_path, checkpoint_of):
    older = embedding_api.TPUEmbedding(SERVING.features(), None)
    older.build()
    values = checkpoint_of(Job())[1]
    assign(older, values)
    prefix = tf.train.Checkpoint(embedding=older).write(str(tmp_path / "ckpt"))
    assert_same(Job(2).restore(prefix), values)

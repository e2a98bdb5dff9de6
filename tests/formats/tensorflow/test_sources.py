"""Checkpoints as people really have them, each written by TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.distribute.sharded_variable import ShardedVariable
from tensorflow.python.ops import gen_io_ops

import reshard
from reshard.errors import RefusedError
from tests.support import cpu_tpu
from tests.support.tf_job import TABLES, Job, assign, build, distinct, embedding_api, values_of
from tests.support.values import assert_same

JOB, TARGET = Job(), Job(3, 2)
EXACT = {"to": "v6e-3", "batch_size": 16, "first_table": "user", "verify": True}


def move(source, folder, **flags):
    report = reshard.convert(source, folder / "moved/ckpt", **EXACT | flags)
    assert report.verification.ok
    return report.destination


def test_a_saved_model(tmp_path):
    model = tf.Module()
    model.embedding, values = Job(None).filled()
    tf.saved_model.save(model, tmp_path / "export")
    assert_same(TARGET.restore(move(tmp_path / "export", tmp_path)), values)


def test_a_serving_model_restored_from_sparsecore_and_saved_again(tmp_path):
    JOB.save(tmp_path / "a")
    serving = Job(None, optimizer=None).embedding()
    checkpoint = tf.train.Checkpoint(embedding=serving)
    checkpoint.read(str(tmp_path / "a")).expect_partial()
    assign(build(serving), values := Job(optimizer="sgd").filled(3)[1])
    checkpoint.write(str(tmp_path / "again"))
    assert any("_variables" in key for key, _ in tf.train.list_variables(tmp_path / "again"))
    assert_same(TARGET.but(optimizer="sgd").restore(move(tmp_path / "again", tmp_path)), values)
    reshard.convert(tmp_path / "again", tmp_path / "plain", to="unsharded")
    assert_same(Job(None, optimizer=None).restore(tmp_path / "plain"), values)


def test_an_asynchronous_checkpoint_has_no_tables(tmp_path):
    checkpoint = tf.train.Checkpoint(embedding=JOB.filled()[0], step=tf.Variable(1))
    checkpoint.write(str(tmp_path / "a"), tf.train.CheckpointOptions(enable_async=True))
    checkpoint.sync()
    with pytest.raises(RefusedError, match="asynchronous"):
        reshard.convert(tmp_path / "a", tmp_path / "b", to="v6e-3")


def test_stacks_with_no_layouts_are_never_taken_for_unsharded(tmp_path, cli):
    values = JOB.save_without_layouts(tmp_path / "a")
    status, _, message = cli("convert", tmp_path / "a", tmp_path / "b", "--to", "v6e-3")
    assert status == 2
    assert 'stacked_table_name: "item_user_zip"' in message
    lines = [
        f'tables {{ table_name: "{name}" unsharded_shape: {list(shape)} '
        f'stacked_table_name: "{"wide" if name == "wide" else "item_user_zip"}" }}\n'
        for name, shape in TABLES.items()
    ]
    file = tmp_path / "job.pbtxt"
    file.write_text("".join(["devices: 2 cores_per_device: 4\n", *lines]))
    with pytest.raises(RefusedError, match="does not fit"):
        reshard.open(tmp_path / "a", source_layouts=file)
    file.write_text("".join(["devices: 4 cores_per_device: 4\n", *lines]))
    assert_same(TARGET.restore(move(tmp_path / "a", tmp_path, source_layouts=file)), values)


@pytest.mark.parametrize("name", ["TPUEmbedding", "TPUEmbeddingV0"])
def test_the_older_classes(tmp_path, name):
    strategy = cpu_tpu.tpu_strategy(3) if name.endswith("V0") else tf.distribute.get_strategy()
    with strategy.scope():
        embedding = getattr(embedding_api, name)(JOB.features(), None)
        embedding.build()
    values = JOB.filled()[1]
    for table, slots in embedding._variables.items():
        for slot, variable in slots.items():
            variable.assign(values[table][slot])
    tf.train.Checkpoint(embedding=embedding).write(str(tmp_path / "a"))
    assert_same(TARGET.restore(move(tmp_path / "a", tmp_path)), values)


def test_the_older_tpu_embedding_with_its_host_slices(tmp_path):
    from tensorflow.python.tpu.tpu_embedding_v2 import TPUEmbeddingVariable

    embedding, values = embedding_api.TPUEmbedding(JOB.features(), None), JOB.filled()[1]
    # On a TPU, build() makes these: a contiguous slice of each table on each host.
    embedding._variables = {
        table: {
            slot: TPUEmbeddingVariable(
                [tf.Variable(rows) for rows in np.array_split(cells, 3)], name=table
            )
            for slot, cells in slots.items()
        }
        for table, slots in values.items()
    }
    for table, slots in embedding._variables.items():
        for slot, variable in slots.items():
            embedding._track_trackable(variable, f"{table}/{slot}".removesuffix("/parameters"))
    tf.train.Checkpoint(embedding=embedding).write(str(tmp_path / "a"))
    assert_same(TARGET.restore(move(tmp_path / "a", tmp_path)), values)


@pytest.mark.parametrize("devices", [None, 4])
def test_max_shard_size_policy(tmp_path, devices):
    embedding, values = Job(devices).filled()
    dense = tf.Variable(distinct((3, 700), "dense"))
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=1900)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    tf.train.Checkpoint(embedding=embedding, dense=dense).write(str(tmp_path / "a"), options)
    assert len(list(tmp_path.glob("a.data-*"))) > 10
    restored = tf.Variable(tf.zeros_like(dense))
    assert_same(TARGET.restore(move(tmp_path / "a", tmp_path), dense=restored), values)
    assert np.array_equal(restored, dense)


CELLS = distinct((101, 7), "plain")


def warm_start(source, key, folder):
    prefix = move(source, folder, table={"user": key}, optimizer="sgd")
    embedding = TARGET.but(tables={"user": CELLS.shape}, optimizer="sgd").embedding()
    tf.train.Checkpoint(embedding=embedding).read(prefix).expect_partial()
    assert_same(values_of(build(embedding)), {"user": {"parameters": CELLS}})


def test_a_sharded_variable(tmp_path):
    shards = [tf.Variable(rows) for rows in np.split(CELLS, [9, 60])]
    tf.train.Checkpoint(weights=ShardedVariable(shards)).write(str(tmp_path / "a"))
    warm_start(tmp_path / "a", "weights", tmp_path)


def test_a_keras_embedding(tmp_path):
    layer = tf.keras.layers.Embedding(*CELLS.shape, weights=[CELLS])
    tf.train.Checkpoint(layer=layer).write(str(tmp_path / "a"))
    with pytest.raises(RefusedError, match="Did you mean 'layer/_embeddings'"):
        reshard.open(tmp_path / "a", table="user=layer/embedding")
    warm_start(tmp_path / "a", "layer/_embeddings", tmp_path)
    reshard.convert(tmp_path / "a", tmp_path / "b", table="t=layer/_embeddings", resize="t=50")
    smaller = tf.keras.layers.Embedding(50, 7, weights=[np.zeros((50, 7))])
    tf.train.Checkpoint(layer=smaller).read(str(tmp_path / "b")).assert_consumed()
    assert np.array_equal(smaller.get_weights()[0], CELLS[:50])


def test_a_name_based_checkpoint_cut_by_columns(tmp_path):
    specs = ["101 7 -:0,3", "101 7 -:3,4", ""]
    tensors = [CELLS[:, :3], CELLS[:, 3:], np.int64(12)]
    gen_io_ops.save_v2(str(tmp_path / "a"), ["emb/w", "emb/w", "global_step"], specs, tensors)
    warm_start(tmp_path / "a", "emb/w", tmp_path)
    assert tf.train.load_variable(str(tmp_path / "moved/ckpt"), "global_step") == 12

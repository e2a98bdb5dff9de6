# ruff: noqa: F811
"""Object stores, Keras 3, and other TensorFlow versions' checkpoints. For the main suite only."""

import numpy as np
import pytest
import tensorflow as tf

import reshard
from reshard.adapter import TpuEmbeddingV3CheckpointAdapter as Adapter
from reshard.containers.bundle.reader import read_bundle
from tests.adapter.restoring import hooked, restore
from tests.support.samples import sample
from tests.support.stores import bucket  # noqa: F401
from tests.support.tf_job import Job, values_of
from tests.support.values import assert_same, load_npz


@pytest.mark.parametrize("memory", [None, "64KiB"])
def test_rows_come_from_an_object_store(bucket, tmp_path, monkeypatch, memory):
    """TensorFlow's own client cannot be pointed at an emulator. So it opens a local checkpoint
    with other values, while the adapter is given the URL."""
    job = Job(tables={"a": (3000, 8), "b": (2000, 5), "c": (1000, 8)})
    values = job.save(tmp_path / "run/ckpt")
    url = bucket.upload(tmp_path / "run", "run") + "/ckpt"
    job.save(tmp_path / "run/ckpt", seed=1)
    monkeypatch.setattr("reshard.adapter.tensorflow.stored._open", lambda *_: read_bundle(url))
    with reshard.register(memory=memory):
        assert_same(job.but(devices=3).restore(tmp_path / "run/ckpt"), values)


def test_an_adapter_made_from_a_url(bucket, tmp_path, monkeypatch):
    # Should our client fail, TensorFlow's must not go looking for the real service.
    monkeypatch.delattr("reshard.adapter.tensorflow.stored._Outline")
    values = Job().save(tmp_path / "run/ckpt")
    url = bucket.upload(tmp_path / "run", "run") + "/ckpt"
    Job().save(tmp_path / "run/ckpt", seed=1)
    embedding = Job(3).embedding(hooked(lambda _: Adapter.create_from_checkpoint(url)))
    restore(embedding, tmp_path / "run/ckpt")
    assert_same(values_of(embedding), values)
    reshard.export_layouts(embedding, f"{bucket.url}/job.pbtxt")
    assert reshard.load_layouts(f"{bucket.url}/job.pbtxt") == embedding.embedding_layouts


@pytest.mark.parametrize("version", ["2.18", "2.20", "2.21"])
def test_samples(version, registered):
    embedding = Job(3).embedding()
    restore(embedding, sample(f"tf_sparsecore/tf{version}") / "ckpt-1000")
    assert_same(values_of(embedding), load_npz(sample("tf_sparsecore/expected.npz")))


def test_the_sample_without_layouts_is_refused(registered):
    with pytest.raises(reshard.RefusedError, match="--source-layouts"):
        Job().restore(sample("tf_sparsecore/tf2.16") / "ckpt-1000")


def test_a_stack_saved_without_its_embedding_is_not_a_plain_table(registered, tmp_path):
    job = Job(tables={"t": (128, 8)})
    bare = tf.train.Checkpoint(t=job.filled()[0]._variables["t"]["parameters"])
    prefix = tf.train.Checkpoint(embedding=bare).write(f"{tmp_path}/a")
    with pytest.raises(reshard.RefusedError, match="is the SparseCore stack 't'"):
        job.but(devices=2).restore(prefix)


def test_new_rows_of_a_keras_optimizers_average_start_as_the_tables(tmp_path):
    def model(rows, seed):
        embedding, _ = Job(None, tables={"item": (rows, 8)}, optimizer=None).filled(seed)
        (table,) = embedding.embedding_tables.values()
        optimizer = tf.keras.optimizers.Adam(use_ema=True)
        for _ in range(2):
            optimizer.apply_gradients([(tf.convert_to_tensor(table), table)])
        state = [
            next(variable for variable in optimizer.variables if variable.name.endswith(name))
            for name in ("average", "momentum", "velocity")
        ]
        return tf.train.Checkpoint(embedding=embedding, optimizer=optimizer), [table, *state]

    (saved, old), (job, new) = model(20, 0), model(25, 1)
    with reshard.register():
        job.read(saved.write(str(tmp_path / "ckpt-1"))).assert_consumed()
    table, average, momentum, velocity = (variable.numpy() for variable in new)
    np.testing.assert_array_equal(
        [each.numpy()[:20] for each in new], [each.numpy() for each in old]
    )
    np.testing.assert_array_equal(average[20:], table[20:])
    assert table[20:].all() and not momentum[20:].any() and not velocity[20:].any()

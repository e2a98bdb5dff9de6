"""Who is registered, for how long, and what is refused."""

import subprocess
import sys

import pytest
import tensorflow as tf
from tensorflow.python.checkpoint import restore as tf_restore

import reshard
from tests.adapter.restoring import SERVING, hooked, restore
from tests.support.tf_job import TABLES, Job, build, embedding_api, values_of
from tests.support.values import assert_same


def test_registering_twice_and_undoing(checkpoint_of):
    prefix, values = checkpoint_of(Job())
    stock = tf_restore._maybe_get_adapter
    first, second = reshard.register(), reshard.register()
    first.undo(), first.undo()
    with second:
        assert_same(Job(2).restore(prefix), values)
    assert tf_restore._maybe_get_adapter is stock


def test_one_embedding_alone(checkpoint_of):
    prefix, values = checkpoint_of(Job())
    left_to_tensorflow = []
    ours, other = (Job(n).embedding(hooked(left_to_tensorflow.append)) for n in (2, 4))
    with reshard.register(ours):
        restore(ours, prefix)
        assert not left_to_tensorflow
        restore(other, prefix)
        assert left_to_tensorflow
    assert_same(values_of(ours), values)


def test_an_embeddings_own_options_come_first(checkpoint_of):
    embedding = Job(tables=TABLES | {"user": (10, 5)}).embedding()
    with reshard.register(embedding, allow_shrink=True), reshard.register():
        restore(embedding, checkpoint_of(Job())[0])
    assert len(values_of(embedding)["user"]["parameters"]) == 10


def test_the_build_may_follow_the_undo(checkpoint_of):
    prefix, values = checkpoint_of(Job())
    embedding = Job(2).embedding()
    with reshard.register():
        tf.train.Checkpoint(embedding=embedding).read(prefix)
    assert_same(values_of(build(embedding)), values)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({"embedding": "run/"}, "this is a str"), ({"memory": "lots"}, "not a size")],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(reshard.RefusedError, match=cause):
        reshard.register(**arguments)


def test_a_tensorflow_without_the_hook_is_refused(monkeypatch):
    monkeypatch.setattr(tf_restore, "_queue_children_for_restoration", lambda *_: None)
    with pytest.raises(reshard.RefusedError, match="lacks _maybe_get_adapter in _queue"):
        reshard.register()
    monkeypatch.delattr(tf_restore, "_maybe_get_adapter")
    with pytest.raises(reshard.RefusedError, match=f"{tf.__version__}.*restore._maybe_get_adapter"):
        reshard.register()


def test_without_tensorflow_only_the_call_is_refused():
    script = "import sys; sys.modules['tensorflow'] = None; from reshard import *; register()"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'sparsecore-reshard[tensorflow]'" in result.stderr
    assert "in register\n" in result.stderr


@pytest.mark.parametrize("job", [Job(), Job(8, 2), SERVING], ids=["same", "other", "serving"])
def test_stacks_without_layouts_are_refused(tmp_path, job, registered):
    """TensorFlow 2.16 saves them so, and with no stacking they look like unsharded tables."""
    tables = {"user": (128, 8)}
    embedding, _ = Job(tables=tables).filled()
    embedding._delete_tracking("_sparse_core_table_layouts")
    prefix = tf.train.Checkpoint(embedding=embedding).write(str(tmp_path / "ckpt"))
    with pytest.raises(reshard.RefusedError, match=r"2\.16.*--source-layouts"):
        job.but(tables=tables).restore(prefix)


def test_an_asynchronous_checkpoint_without_tables_is_refused(tmp_path, registered):
    checkpoint = tf.train.Checkpoint(embedding=Job().filled()[0])
    checkpoint.write(str(tmp_path / "ckpt"), tf.train.CheckpointOptions(enable_async=True))
    checkpoint.sync()
    with pytest.raises(reshard.RefusedError, match="holds no tables"):
        Job().restore(tmp_path / "ckpt")


def test_a_checkpoint_from_before_the_build_warns(tmp_path, registered, warnings):
    prefix = tf.train.Checkpoint(embedding=Job().embedding()).write(str(tmp_path / "ckpt"))
    tf.train.Checkpoint(embedding=Job(2).embedding()).read(prefix)
    assert "'user' is not stored" in warnings()


def test_the_older_embedding_class_is_refused_sharded_tables(checkpoint_of, registered):
    older = embedding_api.TPUEmbedding(Job().features(), None)
    with pytest.raises(reshard.RefusedError, match="--to unsharded"):
        tf.train.Checkpoint(embedding=older).read(checkpoint_of(Job())[0])


def test_graph_mode_is_refused(checkpoint_of, registered):
    prefix, _ = checkpoint_of(Job())
    with tf.Graph().as_default(), pytest.raises(reshard.RefusedError, match="eager execution"):
        tf.train.Checkpoint(embedding=SERVING.embedding()).read(prefix)

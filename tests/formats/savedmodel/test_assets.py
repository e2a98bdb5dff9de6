"""A SavedModel's vocabulary files change with its tables, and TensorFlow serves the result."""

import numpy as np
import pytest
import tensorflow as tf

import reshard

CELLS = np.random.default_rng(0).random((3, 4), np.float32)


def export(folder):
    (folder / "old.txt").write_text("a\nb\nc\n")
    (folder / "new.txt").write_text("c\na\nb\n")
    model = tf.Module()
    model.table = tf.Variable(CELLS)
    index = tf.lookup.TextFileIndex
    lines = tf.lookup.TextFileInitializer(
        str(folder / "old.txt"), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
    )
    model.ids = tf.lookup.StaticHashTable(lines, -1)
    model.serve = tf.function(
        lambda tokens: tf.gather(model.table, model.ids.lookup(tokens)),
        [tf.TensorSpec([3], tf.string)],
    )
    tf.saved_model.save(model, folder / "old")
    return tf.train.Checkpoint(table=model.table).write(str(folder / "ckpt"))


@pytest.mark.parametrize("how", ["vocab", "asset"])
def test_each_token_keeps_its_vector(tmp_path, how):
    source, old, new = export(tmp_path), tmp_path / "old.txt", tmp_path / "new.txt"
    flags = {"vocab": {"t": (old, new)}}
    if how == "asset":
        source = reshard.convert(source, tmp_path / "moved", table="t=table", **flags).destination
        flags = {"asset": {"old.txt": new}}
    flags |= {"format": "savedmodel", "into": tmp_path / "old", "table": "t=table"}
    report = reshard.convert(source, tmp_path / "new", verify=True, strict=True, **flags)
    assert report.verification.ok
    loaded = tf.saved_model.load(tmp_path / "new")
    np.testing.assert_array_equal(loaded.table, CELLS[[2, 0, 1]])
    np.testing.assert_array_equal(loaded.serve(["a", "b", "c"]), CELLS)
    before, after = (
        tf.saved_model.experimental.read_fingerprint(str(tmp_path / name))
        for name in ("old", "new")
    )
    assert before.singleprint() != after.singleprint()

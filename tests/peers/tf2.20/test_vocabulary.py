"""Keras's own warm start judges `--vocab`."""

import random

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import reshard
from tests.support.tf_job import distinct


@pytest.mark.parametrize("seed", range(3))
def test_the_table_is_that_of_warmstart_embedding_matrix(tmp_path, seed):
    draw = random.Random(seed)
    tokens = [f"word {number}" for number in range(draw.randrange(200, 400))]
    for name in ("old", "new"):
        sample = draw.sample(tokens, draw.randrange(50, 150))
        (tmp_path / name).write_text("".join(f"{token}\n" for token in sample))
    files = str(tmp_path / "old"), str(tmp_path / "new")
    before, after = (
        tf_keras.layers.StringLookup(vocabulary=file, mask_token="").get_vocabulary()
        for file in files
    )
    table = distinct((len(before), 6), f"{seed}")
    tf.train.Checkpoint(table=tf.Variable(table)).write(str(tmp_path / "a"))
    edits = {"vocab": {"t": files}, "reserved": {"t": 2}, "init": "zeros"}
    reshard.convert(tmp_path / "a", tmp_path / "b", table="t=table", **edits)
    restored = tf.Variable(tf.ones((len(after), 6)))
    tf.train.Checkpoint(table=restored).read(str(tmp_path / "b")).assert_consumed()
    expected = tf_keras.utils.warmstart_embedding_matrix(before, after, table, "zeros")
    np.testing.assert_array_equal(restored, expected)

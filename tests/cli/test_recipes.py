"""Runs the commands of docs/recipes.md, and restores what they wrote."""

import numpy as np
import pyarrow.parquet
import tensorflow as tf

from tests.support.recipes import RECIPES, run_recipe
from tests.support.tf_job import TABLES, Job, build, values_of
from tests.support.values import assert_same

RUN_BY_PEERS = {
    "Carry row-wise Adagrad to SparseCore",
    "Quantize tables for TorchRec",
    "Ship a SavedModel",
    "Move a whole job from GPUs to TPUs, and back to serve",
}
RUN_IN_A_JOB = {"Run every week from a scheduler", "Refresh a vocabulary while the job restores"}


def test_every_recipe(tmp_path):
    runs, bigger = tmp_path / "runs", Job(16, 2, batch=64)
    values = Job().save(runs / "model/ckpt")
    Job().save_without_layouts(runs / "tf2.16/ckpt")
    theirs = bigger.save(runs / "job/ckpt", seed=1)
    layer = tf.keras.layers.Embedding(150, 5, weights=[values["user"]["parameters"]])
    tf.train.Checkpoint(layer=layer).write(str(runs / "keras/ckpt"))
    old = [f"token {number}" for number in range(99)]
    new = ["fresh", *old[:40:-1]]
    (tmp_path / "old.txt").write_text("\n".join(old))
    (tmp_path / "new.txt").write_text("\n".join(new))
    for heading in RECIPES.keys() - RUN_BY_PEERS - RUN_IN_A_JOB:
        run_recipe(heading, tmp_path)

    for name in ("bigger", "exact", "also-exact", "warm"):
        assert_same(bigger.restore(runs / name / "ckpt"), values)
    assert_same(Job().restore(runs / "upgraded/ckpt"), values)
    item = values["item"]["parameters"]
    assert_same(bigger.restore(runs / "mixed/ckpt"), theirs | {"item": values["item"]})
    wider = Job(tables=TABLES | {"user": (150, 16)}).restore(runs / "wider/ckpt")["user"]
    assert_same({"": {slot: rows[:, :5] for slot, rows in wider.items()}}, {"": values["user"]})
    refreshed = Job(tables=TABLES | {"item": (len(new) + 1, 8)}).restore(runs / "refreshed/ckpt")
    before, after = (tf.keras.layers.StringLookup(vocabulary=tokens) for tokens in (old, new))
    asked = ["unknown", *new[1:]]
    assert np.array_equal(refreshed["item"]["parameters"][after(asked)], item[before(asked)])
    assert np.array_equal(np.load(tmp_path / "item.npy", mmap_mode="r"), item)
    vectors = pyarrow.parquet.read_table(tmp_path / "item.parquet").to_pydict()
    assert vectors == {"id": old, "embedding": item[1:].tolist()}
    doubled = Job(tables=TABLES | {"item": (200, 8)}).restore(runs / "doubled/ckpt")["item"]
    before, after = (tf.keras.layers.Hashing(buckets)(old) for buckets in (100, 200))
    assert np.array_equal(doubled["parameters"][after], item[before])
    assert not np.array_equal(before, after)
    changed = {"user": (2000, 5), "product": (100, 8), "wide": (33, 12), "ad": (500, 8)}
    found = Job(tables=changed).restore(runs / "changed/ckpt")
    assert_same({"item": found["product"]}, {"item": values["item"]})
    embedding = Job(tables={"user": (150, 5)}).embedding()
    tf.train.Checkpoint(embedding=embedding).read(str(runs / "tpu/ckpt")).expect_partial()
    warm = values_of(build(embedding))["user"]["parameters"]
    assert np.array_equal(warm, values["user"]["parameters"])

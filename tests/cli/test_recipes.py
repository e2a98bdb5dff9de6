"""Runs the commands of docs/recipes.md, and restores what they wrote."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

from tests.support.tf_job import Job, build, values_of
from tests.support.values import assert_same

RECIPES = Path(__file__).parents[2] / "docs/recipes.md"


def test_every_recipe(tmp_path):
    runs, bigger = tmp_path / "runs", Job(16, 2, batch=64)
    values = Job().save(runs / "model/ckpt")
    Job().save_without_layouts(runs / "tf2.16/ckpt")
    bigger.save(runs / "job/ckpt", seed=1)
    layer = tf.keras.layers.Embedding(150, 5, weights=[values["user"]["parameters"]])
    tf.train.Checkpoint(layer=layer).write(str(runs / "keras/ckpt"))
    script = "".join(re.findall(r"```sh\n(.*?)```", RECIPES.read_text(), re.DOTALL))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["sh", "-ec", script], check=True, cwd=tmp_path, env=os.environ | {"PATH": path})

    for name in ("bigger", "exact", "also-exact", "warm"):
        assert_same(bigger.restore(runs / name / "ckpt"), values)
    assert_same(Job().restore(runs / "upgraded/ckpt"), values)
    changed = {"user": (2000, 5), "product": (100, 8), "wide": (33, 12), "ad": (500, 8)}
    found = Job(tables=changed).restore(runs / "changed/ckpt")
    assert_same({"item": found["product"]}, {"item": values["item"]})
    embedding = Job(tables={"user": (150, 5)}).embedding()
    tf.train.Checkpoint(embedding=embedding).read(str(runs / "tpu/ckpt")).expect_partial()
    warm = values_of(build(embedding))["user"]["parameters"]
    assert np.array_equal(warm, values["user"]["parameters"])

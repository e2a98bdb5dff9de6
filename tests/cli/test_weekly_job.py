"""The weekly recipe as a scheduler runs it: each run gives the right result, or fails."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.support.recipes import RECIPES
from tests.support.tf_job import TABLES, Job, assign, build

(SCRIPT,) = re.findall(r"```sh\n(.*?)```", RECIPES["Run every week from a scheduler"], re.DOTALL)
ROWS, WIDTH = TABLES["item"]
BIGGER = Job(3, 2)
VOCABULARIES = [
    [f"id{n}" for n in np.random.default_rng(week).permutation(ROWS + 10)[:ROWS]]
    for week in range(3)
]


class Served(tf.Module):
    def __init__(self, vocabulary):
        initializer = tf.lookup.TextFileInitializer(str(vocabulary), tf.string, -2, tf.int64, -1)
        self.ids = tf.lookup.StaticHashTable(initializer, 0)
        self.item = tf.Variable(tf.zeros((ROWS, WIDTH)))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def __call__(self, tokens):
        return tf.gather(self.item, self.ids.lookup(tokens))


def start(folder, checkpoint, week):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = {"PATH": path, "CKPT": checkpoint, "WEEK": str(week)}
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        ["sh", "-c", SCRIPT],
        cwd=folder,
        env=os.environ | variables,
        start_new_session=True,
        **pipes,
    )


def run(*arguments):
    process = start(*arguments)
    return process.communicate()[1], process.returncode


def train(values, prefix):
    """Saves these values as the job would, and so with no note of ours."""
    embedding = build(BIGGER.embedding())
    assign(embedding, values)
    tf.train.Checkpoint(embedding=embedding).write(str(prefix))


def assert_right(folder, week, trained):
    """Each token that had a row the week before has it in the job and in the served model."""
    old, new = VOCABULARIES[week - 1 : week + 1]
    kept = [token for token in new if token in old]
    before, after = ([tokens.index(token) for token in kept] for tokens in (old, new))
    staged = BIGGER.restore(tf.train.latest_checkpoint(folder / f"staged/{week}"))
    for slot, rows in trained["item"].items():
        np.testing.assert_array_equal(staged["item"][slot][after], rows[before])
    served = tf.saved_model.load(str(folder / f"serving/{week}"))(tf.constant(kept))
    np.testing.assert_array_equal(served, trained["item"]["parameters"][before])
    return staged


@pytest.fixture(scope="module")
def first_week(tmp_path_factory):
    """A folder after the first week's run and the training that followed, and the job's values."""
    folder = tmp_path_factory.mktemp("weekly")
    (folder / "vocab").mkdir()
    for week, tokens in enumerate(VOCABULARIES):
        (folder / f"vocab/{week}.txt").write_text("\n".join(tokens))
    shutil.copy(folder / "vocab/0.txt", folder / "items.txt")
    tf.saved_model.save(Served(folder / "items.txt"), str(folder / "serving/0"))
    BIGGER.save(folder / "runs/job/ckpt", seed=1)
    trained = Job().save(folder / "runs/model/ckpt-1000")
    assert run(folder, "runs/model/ckpt-1000", 1)[1] == 0
    staged = assert_right(folder, 1, trained)
    trained = {
        name: {slot: rows + 1 for slot, rows in slots.items()} for name, slots in staged.items()
    }
    train(trained, folder / "runs/model/ckpt-2000")
    return folder, trained


@pytest.fixture
def folder(first_week, tmp_path):
    return shutil.copytree(first_week[0], tmp_path / "copy")


def test_it_may_run_twice(folder, first_week):
    for _ in range(2):
        errors, status = run(folder, "runs/model/ckpt-2000", 2)
        assert status == 0, errors
        assert_right(folder, 2, first_week[1])


@pytest.mark.parametrize("sign", ["staged/2", "serving/.2.reshard"])
def test_it_may_be_killed_part_way(folder, first_week, sign):
    process = start(folder, "runs/model/ckpt-2000", 2)
    while not (folder / sign).exists() and process.poll() is None:
        time.sleep(0.0005)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    errors, status = run(folder, "runs/model/ckpt-2000", 2)
    assert status == 0, errors
    assert_right(folder, 2, first_week[1])


def test_a_nan_is_not_shipped(folder, first_week):
    values = {
        name: {s: rows.copy() for s, rows in slots.items()} for name, slots in first_week[1].items()
    }
    values["user"]["parameters"][5, 1] = np.nan
    train(values, folder / "runs/model/ckpt-2001")
    errors, status = run(folder, "runs/model/ckpt-2001", 2)
    assert status == 1 and "not-finite" in errors and not (folder / "serving/2").exists()


@pytest.mark.parametrize(
    ("checkpoint", "vocabularies", "cause"),
    [
        ("runs/model/ckpt-1000", (1, 2), "refresh-out-of-turn"),
        ("runs/model/ckpt-2000", (0, 1), "refresh-out-of-turn"),
        ("staged/1/ckpt-1000", (0, 1), "has been made already"),
    ],
)
def test_last_weeks_files_are_not_shipped(folder, checkpoint, vocabularies, cause):
    for name, week in zip(("1.txt", "2.txt"), vocabularies, strict=True):
        (folder / "vocab" / name).write_text("\n".join(VOCABULARIES[week]))
    errors, status = run(folder, checkpoint, 2)
    assert status == 2 and cause in " ".join(errors.split()) and not (folder / "serving/2").exists()


def test_it_runs_again_once_a_failed_week_is_deleted(folder, first_week):
    assert run(folder, "runs/model/ckpt-1000", 2)[1] == 2
    shutil.rmtree(folder / "staged/2")
    errors, status = run(folder, "runs/model/ckpt-2000", 2)
    assert status == 0, errors
    assert_right(folder, 2, first_week[1])

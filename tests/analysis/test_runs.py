"""`diff RUN`, on the checkpoints that TensorFlow's manager leaves as a job trains."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

import reshard
from reshard.analysis import changes
from tests.support.tf_job import Job, assign

STEPS = [*range(50, 1300, 50)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Table `item` jumps at step 400, and a dense weight is NaN from step 1000."""
    folder, rng, job = tmp_path_factory.mktemp("run"), np.random.default_rng(0), Job(devices=None)
    embedding, values = job.filled()
    dense = tf.Variable(rng.normal(size=(3, 2)))
    manager = tf.train.CheckpointManager(
        tf.train.Checkpoint(embedding=embedding, dense=dense), folder, max_to_keep=None
    )
    for step in STEPS:
        for name, slots in values.items():
            # `user` always moves further than `item` does when it jumps.
            size = 0.2 if name == "user" else 0.05 if (name, step) == ("item", 400) else 0.001
            slots["parameters"] *= 1 + size * rng.normal(size=slots["parameters"].shape)
        assign(embedding, values)
        dense.assign(dense * [1.01, np.nan if step == 1000 else 1])
        manager.save(step)
    return folder


def test_each_step_is_held_against_the_one_before(run, monkeypatch):
    reads, measure = [], changes.measure

    def counting(tables, *rest):
        reads.extend(tables["user"])
        return measure(tables, *rest)

    monkeypatch.setattr(changes, "measure", counting)
    progress = []
    report = reshard.diff(run, progress=lambda done, total: progress.append(done / total))
    assert [step.step for step in report.steps] == STEPS[1:]
    assert len(set(reads)) == len(STEPS) and max(map(reads.count, reads)) == 2
    assert progress == sorted(progress) and progress[-1] == 1
    pair = reshard.diff(run / "ckpt-350", run / "ckpt-400")
    assert (report.steps[6].tables, report.steps[6].tensors) == (pair.tables, pair.tensors)
    nan, jump = report.remarks
    assert (nan.code, jump.code, jump.tables) == ("not-finite", "jump", ("item",))
    assert "ckpt-1000." in nan.message and "step 400" in jump.message


def test_one_screen_shows_the_step_and_the_table(run, cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    status, output, _ = cli("diff", run)
    lines = {line.split()[0]: line.split() for line in output.splitlines() if line}
    assert status == 0 and len(output.splitlines()) <= 24
    assert lines["400"][1] == "item" and float(lines["400"][4].rstrip("x")) > 30
    assert lines["1000"][-1] == "3"
    assert cli("diff", run, "--strict")[0] == 1
    assert cli("diff", run, "--strict", "--only", "user")[0] == 0
    steps = json.loads(cli("diff", run, "--json", "--top", "9")[1])["steps"]
    assert (steps[0]["step"], len(steps[0]["tables"][0]["moved_most"])) == (100, 9)


@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("orbax", ""),
        ("dcp", "step_{}"),
        ("safetensors", "checkpoint-{}/"),
        ("torch", "epoch=0-step={}.pt"),
        ("keras", "m-{}.weights.h5"),
    ],
)
def test_runs_of_other_formats(run, tmp_path, format, name):
    for step in (50, 100, 1000):
        reshard.convert(run / f"ckpt-{step}", f"{tmp_path}/{name.format(step)}", format=format)
    (tmp_path / "1050.orbax-checkpoint-tmp-1").mkdir()
    for log in "log-1.txt", "log-2.txt":
        (tmp_path / log).write_text("loss")
    report = reshard.diff(tmp_path)
    assert [(step.previous_step, step.step) for step in report.steps] == [(50, 100), (100, 1000)]
    expected = reshard.diff(run / "ckpt-100", run / "ckpt-1000").tables
    assert {t.name: t.moved_most for t in report.steps[1].tables} == {
        t.name: t.moved_most for t in expected
    }


def test_folders_that_are_no_whole_run(run, cli, tmp_path):
    def copy(step, name):
        for file in run.glob(f"ckpt-{step}.*"):
            shutil.copy(file, tmp_path / file.name.replace("ckpt", name))

    copy(50, "ckpt")
    for words in [tmp_path], [tmp_path / "ckpt-50"], [tmp_path / "absent"]:
        status, _, errors = cli("diff", *words)
        assert status == 2 and "two or more numbered checkpoints" in errors
    (tmp_path / "ckpt-150.index").write_bytes((run / "ckpt-150.index").read_bytes()[:-9])
    assert cli("diff", tmp_path)[0] == 3
    copy(100, "ckpt")
    report = reshard.diff(tmp_path)
    assert ([s.step for s in report.steps], report.remarks[0].code) == ([100], "step-skipped")
    assert "describes a second checkpoint" in cli("diff", tmp_path, "--rename", "a=b")[2]
    copy(50, "best")
    copy(100, "best")
    assert "'best-N', 'ckpt-N'" in cli("diff", tmp_path)[2]

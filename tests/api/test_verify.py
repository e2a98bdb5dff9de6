import json
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

import reshard
from reshard.layout.table import TableLayout
from tests.support.tf_job import TABLES, Job, assign


def save(prefix, job, change=None, **others):
    embedding, values = job.filled()
    if change:
        change(values)
        assign(embedding, values)
    tf.train.Checkpoint(embedding=embedding, **others).write(str(prefix))
    return prefix


@pytest.mark.parametrize("job", [Job(5, 2), Job(3, stacking=False), Job(None)], ids=range(3))
def test_equal_tables_in_layouts_that_tensorflow_chose(saved, tmp_path, job):
    report = reshard.verify(saved[0], save(tmp_path / "b", job))
    assert (report.ok, report.tables_compared) == (True, 4)


@pytest.mark.parametrize("slot", ["parameters", "accumulators"])
def test_the_first_row_that_differs_is_named(saved, tmp_path, cli, slot):
    def flip(values):
        values["zip"][slot].view(np.uint32)[[69, 41], 7] ^= 1

    status, output, _ = cli("verify", saved[0], save(tmp_path / "b", Job(5, 2), flip), "--json")
    (found,) = json.loads(output)["differences"]
    assert (status, found["table"], found["row"]) == (1, "zip", 41)
    assert found["slot"] == (None if slot == "parameters" else slot)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (Job(optimizer="sgd"), "Slot 'accumulators' of table 'item' is only in the first"),
        (Job(tables=TABLES | {"ad": (5, 5)}), "Table 'ad' is only in the second"),
        (Job(tables=TABLES | {"zip": (71, 8)}), "shape (70, 8) and (71, 8)"),
    ],
)
def test_another_model_is_different(saved, tmp_path, cli, job, message):
    status, output, _ = cli("verify", saved[0], save(tmp_path / "b", job))
    assert status == 1
    assert message in output


@pytest.mark.parametrize(
    ("ours", "theirs"), [([0.0], [-0.0]), (["a", "b"], ["a", "c"]), (1, 1.0), ([1, 2], [[1, 2]])]
)
def test_other_tensors_are_compared_bit_for_bit(tmp_path, ours, theirs):
    for name, value in {"a": ours, "b": theirs}.items():
        tf.train.Checkpoint(x=tf.Variable(value)).write(str(tmp_path / name))
    assert reshard.verify(tmp_path / "a", tmp_path / "a").ok
    (found,) = reshard.verify(tmp_path / "a", tmp_path / "b").differences
    assert found.tensor.startswith("x/")


def test_a_mistake_in_the_movers_arithmetic_is_caught(saved, tmp_path, monkeypatch, cli):
    def with_no_rotation(method):
        return lambda layout, *arguments: method(replace(layout, rotation=0), *arguments)

    for name in ("runs", "locate", "ids_by_core"):
        monkeypatch.setattr(TableLayout, name, with_no_rotation(getattr(TableLayout, name)))
    status, output, _ = cli("convert", saved[0], tmp_path / "b", "--to", "v6e-3", "--verify")
    assert status == 1
    assert "Table 'user' differs at row 0" in output


def test_with_nothing_to_compare_nothing_is_called_equal(saved, tmp_path):
    tf.train.Checkpoint(x=tf.Variable([[1.0]])).write(str(tmp_path / "a"))
    reshard.convert(tmp_path / "a", tmp_path / "b.safetensors", table="t=x", format="safetensors")
    with pytest.raises(reshard.RefusedError, match="--table"):
        reshard.verify(tmp_path / "a", tmp_path / "b.safetensors")


def test_one_of_two_embeddings_may_be_cast_while_the_other_stays_sharded(tmp_path):
    first, second = (Job(2, 2).filled(seed)[0] for seed in (1, 2))
    source = tf.train.Checkpoint(first=first, second=second).write(str(tmp_path / "a"))
    edits = {"embedding": "first", "dtype": "bfloat16"}
    reshard.convert(source, tmp_path / "b", to="unsharded", **edits)
    assert reshard.verify(source, tmp_path / "b", **edits).ok

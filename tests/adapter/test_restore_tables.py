"""`reshard.restore_tables` into TensorFlow's embeddings, and edits under `register()`."""

import numpy as np
import pytest
import tensorflow as tf

import reshard
from tests.adapter.restoring import SERVING
from tests.support.tf_job import TABLES, Job, build, values_of
from tests.support.values import assert_same


@pytest.mark.parametrize("job", [Job(3, 2), Job(3, cores_per_replica=2), SERVING])
def test_tables_and_slots_arrive(checkpoint_of, job, built):
    prefix, values = checkpoint_of(Job())
    embedding = build(job.embedding()) if built else job.embedding()
    report = reshard.restore_tables(embedding, prefix)
    assert_same(values_of(embedding), values)
    assert (report.tables, report.checked, report.warnings) == (sorted(TABLES), True, [])


@pytest.mark.parametrize("fillers", [{}, {"init": "zeros", "slot_init": {"accumulators": 7}}])
def test_one_table_is_rolled_back_and_the_others_stay(checkpoint_of, fillers):
    (prefix, values), embedding = checkpoint_of(Job()), Job(3, 2).embedding()
    backwards = {name: np.arange(rows)[::-1] for name, (rows, _) in TABLES.items()}
    reshard.restore_tables(embedding, prefix, row_map=backwards)
    reshard.restore_tables(embedding, prefix, only="item", **fillers)
    others = {t: {s: cells[::-1] for s, cells in slots.items()} for t, slots in values.items()}
    assert_same(values_of(embedding), others | {"item": values["item"]})


def test_a_replica_with_two_cores_under_register(checkpoint_of, built):
    prefix, values = checkpoint_of(Job())
    with reshard.register():
        assert_same(Job(3, cores_per_replica=2).restore(prefix, built), values)


def test_a_row_map_applies_even_where_the_layouts_are_equal(checkpoint_of, built, warnings):
    prefix, values = checkpoint_of(Job())
    order = np.random.default_rng(0).permutation(100)
    with reshard.register(row_map={"item": order}):
        restored = Job().restore(prefix, built)
    item = {slot: rows[order] for slot, rows in values["item"].items()}
    assert_same(restored, values | {"item": item})
    assert "would be applied again" in warnings()


def test_one_warning_for_each_kind_of_change(checkpoint_of):
    tables = {f"t{number}": (9 + number, 8) for number in range(12)}
    grown = {name: (rows + 5, width) for name, (rows, width) in tables.items()}
    prefix, _ = checkpoint_of(Job(2, tables=tables))
    report = reshard.restore_tables(Job(3, tables=grown, optimizer="ftrl").embedding(), prefix)
    assert [warning.count("and so for 4 more") for warning in report.warnings] == [1, 1]


def test_the_embedding_must_be_clear(tmp_path):
    (first, _), (second, values) = Job(2).filled(1), Job(2).filled(2)
    prefix = tf.train.Checkpoint(first=first, second=second).write(str(tmp_path / "ckpt"))
    embedding = Job(3).embedding()
    with pytest.raises(reshard.RefusedError, match=r"embedding=.*'first', 'second'"):
        reshard.restore_tables(embedding, prefix)
    reshard.restore_tables(embedding, prefix, embedding="second")
    assert_same(values_of(embedding), values)


@pytest.mark.parametrize(
    ("layer", "edits", "cause"),
    [
        (lambda: Job(2, tables={"other": (9, 8)}).embedding(), {}, "none of the job's tables"),
        (Job(2).embedding, {"widen": {"usr": 8}}, "Did you mean 'user'"),
        (Job(2).embedding, {"row_map": {"item": [1, 2]}}, "gives 2 rows"),
        (tf.Module, {}, "TPUEmbeddingV2"),
        (object, {}, "embedding layer itself"),
    ],
)
def test_a_restore_that_makes_no_sense_is_refused(checkpoint_of, layer, edits, cause):
    with pytest.raises(reshard.RefusedError, match=cause):
        reshard.restore_tables(layer(), checkpoint_of(Job())[0], **edits)

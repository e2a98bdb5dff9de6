"""Tensors that go by a table's ids, in a restore under `register()`."""

import gc

import numpy as np
import pytest
import tensorflow as tf

import reshard
from tests.support.tf_job import TABLES, Job, build, distinct, values_of

ROWS = [99, -1, 0, 42]
MAPPED = {"row_map": {"item": ROWS}, "edits_until": 1}
SMALL = TABLES | {"item": (len(ROWS), 8)}
BIAS, OUTPUT = distinct((1, 100), "bias")[0], distinct((3, 100), "output")
FOLLOW = {"item": ["bias", "head/output"]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    embedding, values = Job().filled()
    head = tf.train.Checkpoint(output=tf.Variable(OUTPUT))
    model = tf.train.Checkpoint(bias=tf.Variable(BIAS), embedding=embedding, head=head)
    return model.write(str(tmp_path_factory.mktemp("saved") / "ckpt-1")), values


@pytest.mark.parametrize("head_is_late", [False, True])
def test_followers_move_whenever_their_objects_are_made(saved, built, head_is_late):
    model = tf.train.Checkpoint(
        bias=tf.Variable(tf.ones(4)), embedding=Job(3, 2, SMALL).embedding()
    )
    head = tf.train.Checkpoint(output=tf.Variable(tf.ones((3, 4))))
    if not head_is_late:
        model.head = head
    if built:
        build(model.embedding)
    with reshard.register(follow=FOLLOW, strict=True, **MAPPED):
        status = model.read(saved[0])
    build(model.embedding)
    model.head = head
    status.assert_existing_objects_matched()
    kept = np.array(ROWS) >= 0
    np.testing.assert_array_equal(model.bias, BIAS[ROWS] * kept)
    np.testing.assert_array_equal(head.output, OUTPUT[:, ROWS] * kept)
    found = values_of(model.embedding)["item"]["parameters"]
    np.testing.assert_array_equal(found[kept], saved[1]["item"]["parameters"][ROWS][kept])


def test_a_follower_of_an_unchanged_table_is_restored_as_stored(saved):
    head = tf.train.Checkpoint(output=tf.Variable(tf.ones((3, 100))))
    embedding = build(Job(3, 2).embedding())
    model = tf.train.Checkpoint(bias=tf.Variable(tf.ones(100)), embedding=embedding, head=head)
    with reshard.register(follow=FOLLOW):
        model.read(saved[0]).assert_consumed()
    np.testing.assert_array_equal(model.bias, BIAS)


def test_a_follower_of_another_shape_is_refused(saved):
    model = tf.train.Checkpoint(bias=tf.Variable(BIAS), embedding=Job(3, 2, SMALL).embedding())
    with (
        reshard.register(follow={"item": "bias"}, **MAPPED),
        pytest.raises(reshard.RefusedError, match=r"shape \(4,\), but the job's has \(100,\)"),
    ):
        model.read(saved[0])


def test_a_restore_of_only_the_tables_has_no_place_for_one(saved):
    with pytest.raises(reshard.RefusedError, match="does not load it"):
        reshard.restore_tables(Job(3, 2, SMALL).embedding(), saved[0], follow=FOLLOW, **MAPPED)


def codes_of(work, caplog):
    """Returns the code of the refusal, or else those of the warnings."""
    caplog.clear()
    try:
        work()
    except reshard.RefusedError as refusal:
        return refusal.code
    return {record.remark.code for record in caplog.records if record.name == "reshard"}


@pytest.mark.parametrize(
    ("holder", "expected"), [("tables", "unsettled-tensor"), ("shadows", {"may-follow"})]
)
def test_a_copy_of_a_table_is_treated_as_in_convert(tmp_path, caplog, holder, expected):
    copy, key = distinct(TABLES["item"], "copy"), f"ema/{holder}/item"

    def model(cells):
        ema = tf.train.Checkpoint(**{holder: tf.train.Checkpoint(item=tf.Variable(cells))})
        return tf.train.Checkpoint(model=tf.train.Checkpoint(tables=Job(None).filled()[0]), ema=ema)

    def restored_copy(**keywords):
        with reshard.register(edits_until=1, **edits, **keywords):
            (job := model(copy * 0)).read(prefix).assert_consumed()
        return getattr(job.ema, holder).item.numpy()

    prefix = model(copy).write(str(tmp_path / "ckpt-1"))
    edits = {"row_map": {"item": np.arange(100)[::-1]}}
    assert codes_of(lambda: reshard.convert(prefix, tmp_path / "out", **edits), caplog) == expected
    assert codes_of(restored_copy, caplog) == expected
    np.testing.assert_array_equal(restored_copy(strict=True, keep=key), copy)
    for advice in ({"follow": {"item": key}}, {"slot": {"item:average": key}}):
        np.testing.assert_array_equal(restored_copy(strict=True, **advice), copy[::-1])


def test_a_follower_outlives_a_checkpoint_object_that_nothing_keeps(saved):
    bias, embedding = tf.Variable(tf.ones(4)), Job(3, 2, SMALL).embedding()
    with reshard.register(follow={"item": "bias"}, **MAPPED):
        tf.train.Checkpoint(bias=bias, embedding=embedding).read(saved[0]).expect_partial()
    gc.collect()
    build(embedding)
    np.testing.assert_array_equal(bias, BIAS[ROWS] * (np.array(ROWS) >= 0))

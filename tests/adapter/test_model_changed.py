"""Tables and slots that were added, removed, renamed or resized since the checkpoint."""

import numpy as np
import pytest
import tensorflow as tf

import reshard
from tests.adapter.restoring import SERVING, restore, with_initializer
from tests.support.tf_job import TABLES, Job, values_of
from tests.support.values import assert_same

pytestmark = pytest.mark.usefixtures("registered")
SEVENS = tf.constant_initializer(7.0)
BOTH = pytest.mark.parametrize("job", [Job(3), SERVING], ids=["sharded", "serving"])


def fresh(shape):
    return {"parameters": np.full(shape, 7, "f4"), "accumulators": np.full(shape, 0.1, "f4")}


def renamed(tables, **names):
    return {names.get(name, name): table for name, table in tables.items()}


@BOTH
def test_a_grown_table_keeps_its_rows(checkpoint_of, job, built, warnings):
    prefix, values = checkpoint_of(Job())
    grown = with_initializer(job.but(tables=TABLES | {"user": (400, 5)}), SEVENS)
    user = {s: np.concatenate([values["user"][s], new]) for s, new in fresh((250, 5)).items()}
    assert_same(grown.restore(prefix, built), values | {"user": user})
    assert "'user' is stored with 150 rows and now has 400" in warnings()


def test_growth_within_the_padding(checkpoint_of):
    grown = with_initializer(Job(tables=TABLES | {"user": (151, 5)}), SEVENS)
    assert grown.restore(checkpoint_of(Job())[0])["user"]["parameters"][150].tolist() == [7] * 5


def test_new_rows_are_made_on_the_host(checkpoint_of):
    devices = set()

    def initializer(shape, dtype):
        devices.add((rows := tf.random.normal(shape, dtype=dtype)).device)
        return rows

    grown = with_initializer(Job(3, tables=TABLES | {"user": (400, 5)}), initializer)
    grown.restore(checkpoint_of(Job())[0])
    assert {tf.DeviceSpec.from_string(device).device_index for device in devices} == {0}


def by_row(shape, dtype):
    return tf.range(shape[0], dtype=dtype)[:, None] + tf.zeros(shape)


def by_row_in_shards(shape, dtype, shard_info=None):
    return by_row(shard_info.shape, dtype) + shard_info.offset[0]


@pytest.mark.parametrize(("initializer", "memory"), [(by_row, None), (by_row_in_shards, "64KiB")])
def test_new_rows_are_the_initializers_rows(checkpoint_of, initializer, memory):
    prefix, values = checkpoint_of(Job())
    grown = with_initializer(Job(3, tables=TABLES | {"user": (20_000, 5)}), initializer)
    with reshard.register(memory=memory):
        user = grown.restore(prefix)["user"]["parameters"]
    np.testing.assert_array_equal(user[:150], values["user"]["parameters"])
    np.testing.assert_array_equal(user[150:], by_row((20_000, 5), tf.float32)[150:])


@pytest.mark.parametrize("shape", [(60, 8), (60, 24)], ids=["stacked", "alone"])
def test_an_added_table_starts_fresh(checkpoint_of, shape, built, warnings):
    prefix, values = checkpoint_of(Job())
    embedding = with_initializer(Job(tables=TABLES | {"new": shape}), SEVENS).embedding()
    status = restore(embedding, prefix, built)
    assert_same(values_of(embedding), values | {"new": fresh(shape)})
    assert "'new' is not stored" in warnings()
    with pytest.raises(AssertionError, match=r"(?s)not bound.*new"):
        status.assert_consumed()


def test_an_added_table_of_a_built_embedding_is_not_touched(checkpoint_of):
    prefix, values = checkpoint_of(Job())
    embedding, before = Job(2, tables=TABLES | {"new": (60, 8)}).filled(seed=1)
    restore(embedding, prefix)
    assert_same(values_of(embedding), values | {"new": before["new"]})


@pytest.mark.parametrize("removed", ["user", "wide"])
def test_a_removed_table_is_left_unread(checkpoint_of, removed, built, warnings):
    prefix, values = checkpoint_of(Job())
    embedding = Job(tables={name: TABLES[name] for name in TABLES if name != removed}).embedding()
    status = restore(embedding, prefix, built)
    assert_same(values_of(embedding), {name: values[name] for name in values if name != removed})
    assert f"no table '{removed}'" in warnings()
    status.assert_existing_objects_matched()
    with pytest.raises(AssertionError, match=f"Unresolved object.*{removed}"):
        status.assert_consumed()


@pytest.mark.parametrize("devices", [4, 2])
def test_an_added_slot_starts_fresh(checkpoint_of, devices, warnings):
    prefix, values = checkpoint_of(Job())
    embedding = Job(devices, optimizer="ftrl").embedding()
    status = restore(embedding, prefix)
    linears = {name: {"linears": np.zeros(shape, "f4")} for name, shape in TABLES.items()}
    assert_same(values_of(embedding), {name: values[name] | linears[name] for name in values})
    assert "slot 'linears' of table 'user' starts fresh" in warnings()
    with pytest.raises(AssertionError, match="not bound"):
        status.assert_consumed()


@BOTH
def test_a_removed_slot_is_left_unread(checkpoint_of, job, warnings):
    prefix, values = checkpoint_of(Job())
    embedding = job.but(optimizer="sgd").embedding()
    status = restore(embedding, prefix)
    assert_same(values_of(embedding), {n: {"parameters": values[n]["parameters"]} for n in values})
    assert "slot 'accumulators' of table 'user' is left unread" in warnings()
    status.assert_existing_objects_matched()
    with pytest.raises(AssertionError, match="accumulators"):
        status.assert_consumed()


def test_a_slot_that_shares_only_its_name_is_not_carried(checkpoint_of):
    prefix, _ = checkpoint_of(Job(2, optimizer="adam"))
    embedding = Job(2, optimizer="adagrad_momentum").embedding()
    restore(embedding, prefix)
    assert not values_of(embedding)["user"]["momenta"].any()


@pytest.mark.parametrize(
    ("rename", "names"),
    [
        ({"user": "account", "absent": "zip"}, {"user": "account"}),
        ({"embedding:wide": "broad"}, {"wide": "broad"}),
        ({"item": "zip", "zip": "item"}, {"item": "zip", "zip": "item"}),
        ({"item": "zip", "zip": "code"}, {"item": "zip", "zip": "code"}),
    ],
)
def test_renames_are_followed(checkpoint_of, rename, names, warnings):
    prefix, values = checkpoint_of(Job())
    with reshard.register(rename=rename):
        restored = Job(tables=renamed(TABLES, **names)).restore(prefix)
    assert_same(restored, renamed(values, **names))
    assert not warnings()


def test_two_tables_cannot_take_one_name(checkpoint_of):
    with (
        reshard.register(rename={"item": "zip", "user": "zip"}),
        pytest.raises(reshard.RefusedError, match="both 'item' and 'user'"),
    ):
        Job().restore(checkpoint_of(Job())[0])


def test_shrinking_needs_consent(checkpoint_of, built, warnings):
    prefix, values = checkpoint_of(Job())
    smaller = Job(tables=TABLES | {"user": (149, 5)})
    with pytest.raises(reshard.RefusedError, match=r"'user'.*150 rows.*149.*allow_shrink"):
        smaller.restore(prefix, built)
    with reshard.register(allow_shrink=True):
        status = restore(embedding := smaller.embedding(), prefix, built)
    user = {slot: cells[:149] for slot, cells in values["user"].items()}
    assert_same(values_of(embedding), values | {"user": user})
    assert "The rest is lost" in warnings()
    status.assert_existing_objects_matched()
    with pytest.raises(AssertionError, match="Unresolved object"):
        status.assert_consumed()


@BOTH
def test_another_width_is_always_refused(checkpoint_of, job):
    with reshard.register(allow_shrink=True), pytest.raises(reshard.RefusedError, match="width 5"):
        job.but(tables=TABLES | {"user": (150, 6)}).restore(checkpoint_of(Job())[0])


def test_nothing_is_consumed_before_the_build(checkpoint_of):
    status = tf.train.Checkpoint(embedding=Job(2).embedding()).read(checkpoint_of(Job())[0])
    with pytest.raises(AssertionError, match="Unresolved object"):
        status.expect_partial().assert_consumed()


@pytest.mark.parametrize(
    ("rename", "tables"),
    [
        ({"item": "zip", "zip": "item"}, renamed(TABLES, item="zip", zip="item")),
        ({"item": "zip", "zip": "code"}, renamed(TABLES, item="zip", zip="code")),
        ({"item": "thing"}, renamed(TABLES, item="thing") | {"item": (60, 8)}),
    ],
    ids=["swap", "chain", "reused"],
)
def test_a_rename_is_not_applied_to_the_jobs_own_checkpoint(checkpoint_of, rename, tables):
    prefix, values = checkpoint_of(Job(tables=tables))
    with reshard.register(rename=rename):
        assert_same(Job(3, tables=tables).restore(prefix), values)


def test_a_rename_that_may_have_been_applied_is_refused(checkpoint_of):
    job = Job(tables=TABLES | {"zip": TABLES["item"]})
    with (
        reshard.register(rename={"item": "zip", "zip": "item"}),
        pytest.raises(reshard.RefusedError, match="saved after the rename"),
    ):
        job.restore(checkpoint_of(job)[0])

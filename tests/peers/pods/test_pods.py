"""Restores onto three real workers. Stock TensorFlow saves the inputs."""

import logging
import os

import numpy as np
import pytest
import tensorflow as tf

import reshard
from tests.support import pod
from tests.support.tf_job import TABLES, Job, build, stored, values_of
from tests.support.values import assert_same


@pytest.fixture(scope="module", autouse=True)
def workers():
    return pod.connect()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("source") / "ckpt"
    return prefix, Job().save(prefix)


def restored(job, prefix, way, **edits):
    embedding = job.embedding() if way == "unbuilt" else build(job.embedding())
    if way == "restore_tables":
        reshard.restore_tables(embedding, prefix, **edits)
    else:
        with reshard.register(**edits):
            tf.train.Checkpoint(embedding=embedding).read(str(prefix)).expect_partial()
    return build(embedding)


WAYS = pytest.mark.parametrize("way", ["unbuilt", "built", "restore_tables"])


@WAYS
@pytest.mark.parametrize("job", [Job(3), Job(3, 2, stacking=False, cores_per_replica=2)])
def test_every_row_and_slot_reaches_its_worker(source, job, way, monkeypatch):
    monkeypatch.delattr("reshard.restore.shards.Shards._make")
    embedding = restored(job, source[0], way, memory="64KiB")
    assert_same(values_of(embedding), source[1])
    shards = next(iter(embedding._variables.values()))["parameters"].values
    assert len({tf.DeviceSpec.from_string(shard.device).task for shard in shards}) == 3


def test_whole_stacks_equal_those_of_convert(source, tmp_path):
    """With padding, new rows, floors and a 16-bit plain source."""
    plain = {"to": "unsharded", "dtype": "bf16", "optimizer": "adagrad_momentum"}
    reshard.convert(source[0], tmp_path / "a", add="ad=9x3", slot_init={"accumulators": 0}, **plain)
    edits = {"resize": {"user": 400, "zip": 9}, "rename": {"item": "thing"}, "seed": 3}
    tables = {"user": (400, 5), "thing": (100, 8), "zip": (9, 8), "wide": (33, 12), "ad": (9, 3)}
    target = {"devices": 6, "cores_per_device": 2, "optimizer": "adagrad"}
    reshard.convert(tmp_path / "a", tmp_path / "b", **target, **edits)
    job = Job(6, 2, tables)
    ours, converted = (
        restored(job, tmp_path / "a", "unbuilt", **edits),
        restored(job, tmp_path / "b", "built"),
    )
    for stack, slots in converted._variables.items():
        for slot, variable in slots.items():
            np.testing.assert_array_equal(stored(ours._variables[stack][slot]), stored(variable))


def test_a_table_that_is_not_stored_keeps_its_values(source):
    embedding, before = Job(3, tables=TABLES | {"new": (60, 8)}).filled(seed=1)
    reshard.restore_tables(embedding, source[0])
    assert_same(values_of(embedding), source[1] | {"new": before["new"]})


def test_rows_do_not_pass_through_the_coordinator(tmp_path, workers):
    tables = {"a": (60_001, 64), "b": (50_000, 64), "c": (40_003, 64)}
    values = Job(tables=tables).save(tmp_path / "ckpt")
    size = sum(file.stat().st_size for file in tmp_path.iterdir())
    embedding = build(Job(3, tables=tables).embedding())

    def counts():
        ours = pod.bytes_read(os.getpid()) + pod.bytes_on_sockets(os.getpid())
        return np.array([ours, sum(map(pod.bytes_read, workers))])

    before = counts()
    with reshard.register():
        tf.train.Checkpoint(embedding=embedding).read(str(tmp_path / "ckpt")).assert_consumed()
    by_coordinator, by_workers = (counts() - before) / size
    assert 0 < by_coordinator < 0.05 and 0.99 < by_workers < 2
    assert_same(values_of(embedding), values)


@pytest.mark.parametrize("way", ["built", "restore_tables"])
def test_the_first_step_sees_the_restored_rows(tmp_path, way, monkeypatch):
    """A worker does not finish its queue of eager ops before it runs a function."""
    job = Job(3, tables={"a": (30, 8)}, optimizer="sgd")
    values = job.but(devices=2).save(tmp_path / "ckpt")
    embedding = build(job.embedding())
    shards = embedding._variables["a"]["parameters"].values
    first_step = tf.function(lambda: tf.concat([shard + 0 for shard in shards], 0))
    first_step()
    assign = type(shards[0]).assign

    def on_a_busy_worker(shard, value):
        work = tf.random.normal([2000, 2000])
        tf.matmul(work, work)
        return assign(shard, value)

    monkeypatch.setattr(type(shards[0]), "assign", on_a_busy_worker)
    if way == "built":
        with reshard.register():
            tf.train.Checkpoint(embedding=embedding).read(str(tmp_path / "ckpt"))
    else:
        reshard.restore_tables(embedding, tmp_path / "ckpt")
    seen = first_step().numpy()
    np.testing.assert_array_equal(seen, stored(embedding._variables["a"]["parameters"]))
    assert_same(values_of(embedding), values)


def test_the_coordinator_s_calls_do_not_grow_with_the_rows(tmp_path):
    messages = []
    for rows in 4_000, 64_000:
        tables = dict.fromkeys("abc", (rows, 16))
        values = Job(tables=tables).save(tmp_path / str(rows))
        embedding = build(Job(3, tables=tables).embedding())
        before = pod.on_sockets(os.getpid(), "data_segs_out")
        # With this memory, a slice of the larger tables is a hundred blocks.
        reshard.restore_tables(embedding, tmp_path / str(rows), memory="1MiB")
        messages.append(pod.on_sockets(os.getpid(), "data_segs_out") - before)
        assert_same(values_of(embedding), values)
    assert 0 < messages[1] < 1.3 * messages[0]


def test_workers_check_the_checksums(tmp_path):
    Job().save(tmp_path / "ckpt")
    data = max(tmp_path.glob("*.data-*"), key=lambda file: file.stat().st_size)
    cells = bytearray(data.read_bytes())
    cells[100] ^= 1
    data.write_bytes(cells)
    with pytest.raises(reshard.DamagedError):
        restored(Job(3), tmp_path / "ckpt", "restore_tables")


@WAYS
def test_a_row_map_goes_through_the_coordinator(source, way, caplog, monkeypatch):
    monkeypatch.setattr("reshard.adapter.tensorflow.delivery._MESSAGE_BYTES", 1000)
    with caplog.at_level(logging.WARNING, "reshard"):
        embedding = restored(Job(3), source[0], way, row_map={"item": np.arange(100)[::-1]})
    item = {slot: np.ascontiguousarray(rows[::-1]) for slot, rows in source[1]["item"].items()}
    assert_same(values_of(embedding), source[1] | {"item": item})
    assert "through the coordinator" in caplog.text


def test_another_format_goes_through_the_coordinator(source, tmp_path):
    reshard.convert(source[0], tmp_path / "tables.safetensors")
    embedding = Job(3).embedding()
    report = reshard.restore_tables(embedding, tmp_path / "tables.safetensors")
    assert_same(values_of(embedding), source[1])
    assert "cannot read the safetensors format" in report.warnings[-1]

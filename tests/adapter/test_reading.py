"""How the bytes are read: once, within the budget, checked, and through TensorFlow if need be."""

import tracemalloc

import pytest
import tensorflow as tf

import reshard
from reshard.containers.bundle.reader import read_bundle
from reshard.storage import local
from tests.adapter.restoring import SERVING, flip_bit, restore
from tests.support.tf_job import TABLES, Job, build, values_of
from tests.support.values import assert_same

LARGE = Job(tables=dict.fromkeys("abcd", (8192, 64)), optimizer="sgd")
LARGE_BYTES = 8 << 20


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, read = [], local._Reader.read

    def counting(self, ranges):
        sizes.extend(len(buffer) for path, _, buffer in ranges if ".data-" in path)
        read(self, ranges)

    monkeypatch.setattr(local._Reader, "read", counting)
    return lambda: sum(sizes)


@pytest.mark.parametrize(
    "change", [{"devices": 16}, {"devices": 2}, {"stacking": False}, {"devices": None}]
)
def test_a_stack_that_fits_is_read_once(checkpoint_of, bytes_read, change):
    prefix, values = checkpoint_of(LARGE)
    with reshard.register(memory=LARGE_BYTES):
        assert_same(LARGE.but(**change).restore(prefix), values)
    assert LARGE_BYTES < bytes_read() < 1.01 * LARGE_BYTES


@pytest.mark.parametrize(("memory", "least", "most"), [("2MiB", 0, 3), (None, 8, 40)])
def test_memory_obeys_the_budget(checkpoint_of, memory, least, most, monkeypatch):
    # A CPU device keeps the array that it is given. Copy it, as a TPU would.
    convert = tf.convert_to_tensor
    monkeypatch.setattr(tf, "convert_to_tensor", lambda value: convert(value) + 0.0)
    prefix, values = checkpoint_of(LARGE)
    embedding = LARGE.but(devices=16).embedding()
    with reshard.register(memory=memory):
        tf.train.Checkpoint(embedding=embedding).read(prefix)
    tracemalloc.start()
    try:
        build(embedding)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert least << 20 < peak < most << 20
    assert_same(values_of(embedding), values)


DAMAGE = {
    "in one pass": (Job(3), None),
    "over several variables": (Job(3, stacking=False), None),
    "beside a removed table": (Job(tables={"zip": TABLES["zip"], "wide": TABLES["wide"]}), None),
    "in a pass of its own": (Job(3, tables=TABLES | {"zip": (9000, 8)}), "64KiB"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_wrong_checksum_fails_the_restore(tmp_path, case, built):
    job, memory = DAMAGE[case]
    Job().save(tmp_path / "ckpt")
    stack = read_bundle(str(tmp_path / "ckpt")).tensors[
        "embedding/item_user_zip.Saccumulators/.ATTRIBUTES/VARIABLE_VALUE"
    ]
    extent = stack.chunks[2].extent
    flip_bit(tmp_path / "ckpt", extent.offset + extent.size - 400)
    with reshard.register(memory=memory), pytest.raises(reshard.DamagedError, match="checksum"):
        restore(job.embedding(), tmp_path / "ckpt", built)


def test_a_job_falls_back_to_an_older_checkpoint(tmp_path, checkpoint_of, registered):
    job = Job(tables={"a": (900, 8)}, optimizer="sgd")
    job.save(tmp_path / "ckpt", seed=1)
    flip_bit(tmp_path / "ckpt", 10_000)
    embedding = job.but(devices=3).embedding()
    with pytest.raises(reshard.DamagedError):
        restore(embedding, tmp_path / "ckpt")
    prefix, values = checkpoint_of(job)
    restore(embedding, prefix).assert_consumed()
    assert_same(values_of(embedding), values)


@pytest.mark.usefixtures("registered")
def test_tensors_that_are_cut_anywhere(tmp_path):
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=1000)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    serving, values = SERVING.filled()
    tf.train.Checkpoint(embedding=serving).write(str(tmp_path / "ckpt"), options)
    assert len(list(tmp_path.glob("ckpt.data-*"))) > 4
    assert_same(Job(3).restore(tmp_path / "ckpt"), values)


@pytest.mark.parametrize("job", [Job(3, stacking=False), SERVING], ids=["sharded", "serving"])
def test_a_file_system_that_only_tensorflow_knows(checkpoint_of, job, built, registered):
    prefix, values = checkpoint_of(Job())
    for file in tf.io.gfile.glob(f"{prefix}.*"):
        tf.io.gfile.copy(file, f"ram://run/ckpt{file.removeprefix(prefix)}", overwrite=True)
    assert_same(job.restore("ram://run/ckpt", built), values)


def test_a_bucket_that_only_tensorflow_can_open_gets_a_warning(checkpoint_of, monkeypatch):
    # We have no client for ram://, so it stands for a bucket whose credentials we lack.
    monkeypatch.setattr("reshard.adapter.tensorflow.stored._OBJECT_STORES", ("ram://",))
    prefix, values = checkpoint_of(Job())
    for file in tf.io.gfile.glob(f"{prefix}.*"):
        tf.io.gfile.copy(file, f"ram://bucket/ckpt{file.removeprefix(prefix)}", overwrite=True)
    with reshard.register(strict=True), pytest.raises(reshard.RefusedError, match="will read"):
        Job().restore("ram://bucket/ckpt", True)
    with reshard.register(strict=True, allow="read-by-tensorflow"):
        assert_same(Job().restore("ram://bucket/ckpt", True), values)


@pytest.mark.parametrize("memory", [None, "2MiB"])
def test_an_io_device_does_the_reading(checkpoint_of, bytes_read, memory):
    prefix, values = checkpoint_of(LARGE)
    embedding = LARGE.but(devices=6).embedding()
    options = tf.train.CheckpointOptions(experimental_io_device="/job:localhost")
    with reshard.register(memory=memory):
        restore(embedding, prefix, options=options).assert_consumed()
    assert_same(values_of(embedding), values)
    assert not bytes_read()

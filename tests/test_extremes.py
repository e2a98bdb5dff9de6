"""The edges of size and of the operating system."""

import os
import resource
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from fastcrc import crc32

import reshard
from reshard.containers.bundle import reader as bundle
from reshard.containers.bundle import sstable
from reshard.engine.checksums import Tally
from reshard.model.tensor import Checksum, Extent
from reshard.storage import local
from tests.support.formats import WRITERS
from tests.support.tf_job import Job, assign, distinct
from tests.support.values import assert_same, read_values

TARGET = Job(3, 2)


def test_source_offsets_past_four_gibibytes(saved, tmp_path):
    far, (header, entries) = (1 << 32) + 12345, bundle.read_index(str(saved[0]))
    with open(tmp_path / "a.data-00000-of-00001", "wb") as file:
        file.seek(far)
        file.write(saved[0].with_suffix(".data-00000-of-00001").read_bytes())
    for entry in entries.values():
        entry.offset += far * (not entry.slices)
    items = {key: entry.SerializeToString() for key, entry in {b"": header, **entries}.items()}
    (tmp_path / "a.index").write_bytes(sstable.serialize(items))
    assert_same(Job().restore(tmp_path / "a"), saved[1])
    reshard.convert(tmp_path / "a", tmp_path / "b", to="v6e-3")
    assert_same(TARGET.restore(tmp_path / "b"), saved[1])


def test_writing_and_checksums_past_four_gibibytes(tmp_path):
    path, size, zeros = str(tmp_path / "sparse"), (1 << 32) + (1 << 20), bytes(1 << 20)
    local.create(path, 0)
    with local.LocalStore().writer({}) as writer:
        writer.write(path, size - 4, memoryview(b"tail"))
    with open(path, "rb") as file:
        file.seek(-5, os.SEEK_END)
        assert file.read() == b"\0tail"
    tally, extent = Tally(), Extent(path, 0, size + 4, Checksum("crc32c"))
    expected = crc32.iscsi(b"head")
    for offset in range(4, size + 4, len(zeros)):
        tally.add(extent, offset, memoryview(zeros))
        expected = crc32.iscsi(zeros, expected)
    tally.add(extent, 0, memoryview(b"head"))
    assert tally.settle().total(extent) == expected


def test_more_data_files_than_a_process_may_open(tmp_path):
    embedding, values = Job(None, tables={"t": (1200, 8)}).filled()
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=512)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    tf.train.Checkpoint(embedding=embedding).write(str(tmp_path / "a"), options)
    assert len(list(tmp_path.glob("a.data-*"))) > 140
    words = ["convert", tmp_path / "a", tmp_path / "b", "--to=v6e-3", "--batch-size=16", "--verify"]
    script = (
        f"import resource, runpy; resource.setrlimit({resource.RLIMIT_NOFILE}, (32, 32));"
        "runpy.run_module('reshard')"
    )
    subprocess.run([sys.executable, "-c", script, *words, "--workers=8"], check=True)
    assert_same(TARGET.but(tables={"t": (1200, 8)}).restore(tmp_path / "b"), values)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.slow
def test_tiny_tables_and_odd_bits_through_every_format(tmp_path, writer):
    job = Job(16, 4, {"one": (1, 1), "few": (5, 8), "bits": (3, 2)})
    embedding, values = job.filled()
    odd = [0x7FC00123, 0xFFA00001, 0x7F800001, 0x80000000, 0xFF800000, 1]
    values["bits"]["parameters"] = np.array(odd, np.uint32).view(np.float32).reshape(3, 2)
    assign(embedding, values)
    tf.train.Checkpoint(embedding=embedding).write(str(tmp_path / "a"))
    name, flags = WRITERS[writer]
    assert reshard.convert(tmp_path / "a", tmp_path / name, verify=True, **flags).verification.ok
    job.but(devices=5).save(tmp_path / "job", seed=1)
    reshard.convert(tmp_path / name, tmp_path / "back", into=tmp_path / "job")
    found = job.but(devices=5).restore(tmp_path / "back")
    for slots in (*found.values(), *values.values()) if flags.get("drop_slots") else ():
        del slots["accumulators"]
    assert_same(found, values)


@pytest.mark.parametrize("writer", WRITERS)
def test_an_empty_table(tmp_path, writer):
    cells = {"none": np.zeros((0, 8), np.float32), "some": distinct((9, 8), "some")}
    tf.train.Checkpoint(**{k: tf.Variable(v) for k, v in cells.items()}).write(str(tmp_path / "a"))
    name, flags = WRITERS[writer]
    tables = {"table": {key: key for key in cells}, "verify": True}
    assert reshard.convert(tmp_path / "a", tmp_path / name, **tables, **flags).verification.ok
    assert_same(read_values(tmp_path / name), {k: {"parameters": v} for k, v in cells.items()})


def test_short_reads_and_writes(saved, tmp_path, monkeypatch):
    preadv, pwrite = os.preadv, os.pwrite
    monkeypatch.setattr(os, "preadv", lambda file, into, at: preadv(file, [into[0][:61]], at))
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: pwrite(file, data[:37], at))
    reshard.convert(saved[0], tmp_path / "b", to="v6e-3")
    assert_same(TARGET.restore(tmp_path / "b"), saved[1])


def test_without_the_calls_that_only_linux_has(saved, tmp_path, monkeypatch):
    for name in ("preadv", "sched_getaffinity", "posix_fadvise", "posix_fallocate", "fdatasync"):
        monkeypatch.delattr(os, name, raising=False)
    assert reshard.convert(saved[0], tmp_path / "b", to="v6e-3", verify=True).verification.ok
    assert_same(TARGET.restore(tmp_path / "b"), saved[1])

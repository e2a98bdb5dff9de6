"""A new export appears whole or not at all, whatever fails and whatever is damaged."""

import contextlib
import shutil

import numpy as np
import pytest
import tensorflow as tf

import reshard
from reshard.errors import ReshardError
from tests.support.faults import Crash, Disk
from tests.support.files import contents
from tests.support.tf_job import Job

TABLES = {"a": (30, 8), "b": (9, 8), "c": (50, 5)}


def model(job, seed):
    module = tf.Module()
    module.embedding, values = job.filled(seed)
    module.bias = tf.Variable([float(seed)])
    module.tokens = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    module.tokens.insert(list("xyz"[:seed]), tf.range(seed, dtype=tf.int64))
    module.look_up = tf.function(module.tokens.lookup, [tf.TensorSpec([3], tf.string)])
    return module, values


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    """A folder with an old export, today's checkpoint and the new export, and today's values."""
    folder = tmp_path_factory.mktemp("week")
    old = model(Job(None, tables=TABLES, optimizer=None), 1)[0]
    (folder / "words.txt").write_text("one\ntwo\n")
    old.words = tf.saved_model.Asset(str(folder / "words.txt"))
    tf.saved_model.save(old, folder / "old")
    today, values = model(Job(3, 2, TABLES), 3)
    tf.train.Checkpoint(model=today).write(f"{folder}/ckpt")
    ship(folder, folder / "old", folder / "new")
    return folder, values


def ship(folder, old, new, **flags):
    flags |= {"format": "savedmodel", "into": old, "with_dense": True, "workers": 1}
    return reshard.convert(folder / "ckpt", new, **flags)


@pytest.mark.parametrize(("tower", "seed"), [("query", 2), ("candidate", 3)])
def test_one_of_two_towers_gets_its_own_dense_weights(week, tmp_path, tower, seed):
    job = Job(3, 2, TABLES)
    towers = tf.train.Checkpoint(query=model(job, 2)[0], candidate=model(job, 3)[0])
    tf.train.Checkpoint(model=towers).write(f"{tmp_path}/ckpt")
    ship(tmp_path, week[0] / "old", tmp_path / "2", embedding=f"model/{tower}/embedding")
    assert tf.saved_model.load(tmp_path / "2").bias.numpy() == [seed]


def test_another_format_brings_only_its_tables(week, tmp_path):
    folder, values = week
    reshard.convert(folder / "ckpt", source := tmp_path / "tables.safetensors")
    flags = {"format": "savedmodel", "into": folder / "old", "verify": True}
    with pytest.raises(ReshardError, match="Leave the flag out"):
        reshard.convert(source, tmp_path / "2", with_dense=True, **flags)
    assert reshard.convert(source, tmp_path / "2", **flags).verification.ok
    loaded = tf.saved_model.load(tmp_path / "2")
    np.testing.assert_array_equal(loaded.embedding.c, values["c"]["parameters"])
    assert loaded.bias.numpy() == [1]


def published(folder):
    """The draft of a small file may outlast a crash."""
    return {name: data for name, data in contents(folder).items() if not name.endswith(".draft")}


def test_tensorflow_loads_todays_values(week):
    loaded = tf.saved_model.load(week[0] / "new")
    for name, slots in week[1].items():
        np.testing.assert_array_equal(getattr(loaded.embedding, name), slots["parameters"])
    assert loaded.bias.numpy() == [3]
    assert loaded.look_up(tf.constant(["z", "x", "?"])).numpy().tolist() == [2, 0, -1]
    assert tf.io.read_file(loaded.words.asset_path) == b"one\ntwo\n"


@pytest.mark.slow
def test_a_crash_at_every_storage_operation(week, tmp_path, monkeypatch):
    folder, out, disk = week[0], tmp_path / "out", Disk(monkeypatch)
    whole = contents(folder / "new")
    disk.arm()
    ship(folder, folder / "old", out / "2")
    for position in range(len(disk.log)):
        shutil.rmtree(out)
        disk.arm(position, True)
        with contextlib.suppress(Crash):
            ship(folder, folder / "old", out / "2")
        disk.arm()
        assert not (out / "2").exists() or published(out / "2") == whole, position
        ship(folder, folder / "old", out / "2", resume=True)
        assert published(out / "2") == whole, position
    assert position > 50


@pytest.mark.parametrize(
    "name",
    ["fingerprint.pb", "variables/variables.index", "variables/variables.data-00000-of-00001"],
)
def test_a_truncated_export_is_refused(week, tmp_path, name):
    file = shutil.copytree(week[0] / "old", tmp_path / "old") / name
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ReshardError, match=name):
        ship(week[0], tmp_path / "old", tmp_path / "2")
    assert not (tmp_path / "2").exists()

import os
import shutil

import pytest
import tensorflow as tf

import reshard
from reshard.errors import DamagedError, RefusedError
from tests.support.files import contents
from tests.support.tf_job import Job
from tests.support.values import assert_same


@pytest.fixture
def source(saved, tmp_path):
    return shutil.copytree(saved[0].parent, tmp_path / "source") / saved[0].name


def test_an_existing_destination_needs_overwrite(source, saved, tmp_path):
    Job(5).save(tmp_path / "out/b", seed=1)
    before = contents(tmp_path)
    with pytest.raises(RefusedError, match="--overwrite"):
        reshard.convert(source, tmp_path / "out/b", to="v6e-3")
    assert contents(tmp_path) == before
    reshard.convert(source, tmp_path / "out/b", to="v6e-3", overwrite=True)
    assert_same(Job(3, 2).restore(tmp_path / "out/b"), saved[1])
    assert not (tmp_path / "out/b.data-00000-of-00001").exists()


@pytest.mark.parametrize("spelling", ["source/ckpt-7", "source/", "link/ckpt-7.index", "hard/"])
def test_the_source_is_never_the_destination(source, tmp_path, spelling):
    (tmp_path / "link").symlink_to(source.parent)
    shutil.copytree(source.parent, tmp_path / "hard", copy_function=os.link)
    before = contents(source.parent)
    with pytest.raises(RefusedError, match="which is being read"):
        reshard.convert(source, f"{tmp_path}/{spelling}", to="v6e-3", overwrite=True)
    assert contents(source.parent) == before


def test_a_dry_run_writes_nothing(source, tmp_path):
    report = reshard.convert(source, tmp_path / "new/b", to="v6e-3", dry_run=True)
    assert not (tmp_path / "new").exists()
    reshard.convert(source, tmp_path / "new/b", to="v6e-3")
    assert report.bytes_to_move == sum(f.stat().st_size for f in tmp_path.glob("new/b.data*"))


@pytest.mark.parametrize("flags", [{}, {"resize": "item=1"}, {"row_map": {"item": [0]}}])
def test_damage_is_noticed_even_in_rows_that_are_not_moved(source, tmp_path, flags):
    data = source.with_suffix(".data-00000-of-00001")
    cell = tf.train.load_variable(str(source), "embedding/item_user_zip/.ATTRIBUTES/VARIABLE_VALUE")
    data.write_bytes(data.read_bytes().replace(cell[7].tobytes(), bytes(32)))
    with pytest.raises(DamagedError, match=r"ckpt-7\.data-00000.*item_user_zip"):
        reshard.convert(source, tmp_path / "out/b", to="v6e-3", **flags)
    assert contents(tmp_path / "out") == {}


def test_a_source_that_changes_while_it_is_read(source, tmp_path):
    def touch(*_):
        os.utime(source.with_suffix(".index"), ns=(1, 1))

    with pytest.raises(DamagedError, match="changed while"):
        reshard.convert(source, tmp_path / "out/b", to="v6e-3", progress=touch)
    assert contents(tmp_path / "out") == {}


@pytest.mark.parametrize("other", [Job(8), Job(tables={"ad": (5, 8)})], ids=["shape", "names"])
def test_layouts_that_contradict_their_tensors(tmp_path, cli, other):
    embedding = Job().filled()[0]
    name = "_sparse_core_table_layouts"
    lying = other.filled()[0]._trackable_children()[name]
    honest = embedding._trackable_children
    embedding._trackable_children = lambda *a, **k: honest(*a, **k) | {name: lying}
    tf.train.Checkpoint(embedding=embedding).write(str(tmp_path / "a"))
    status, _, message = cli("convert", tmp_path / "a", tmp_path / "b", "--to", "v6e-3")
    assert (status, message.count("\n")) == (3, 1)
    assert "contradict" in message


def test_a_file_named_checkpoint_is_not_taken_for_a_state_file(source, tmp_path):
    (tmp_path / "checkpoint").write_bytes(b"\x80 someone's weights")
    with pytest.raises(RefusedError, match="no state file"):
        reshard.convert(source, tmp_path / "b", to="v6e-3", set_latest=True)
    assert "no state file" in str(reshard.convert(source, tmp_path / "b", to="v6e-3").warnings)
    assert (tmp_path / "checkpoint").read_bytes() == b"\x80 someone's weights"


def test_state_that_keeps_its_rows_is_pointed_out(tmp_path):
    cells = tf.ones([9, 4])
    tf.train.Checkpoint(w=tf.Variable(cells), m=tf.Variable(cells)).write(str(tmp_path / "a"))
    flags = {"table": "t=w", "to": "unsharded", "dry_run": True}
    assert not reshard.convert(tmp_path / "a", tmp_path / "b", rename="t=u", **flags).warnings
    (warning,) = reshard.convert(tmp_path / "a", tmp_path / "b", resize="t=12", **flags).warnings
    assert "'m/.ATTRIBUTES" in warning

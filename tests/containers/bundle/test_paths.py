"""The paths by which people name a checkpoint, and the state file of a run."""

import shutil

import pytest
import tensorflow as tf

import reshard
from reshard.errors import RefusedError
from tests.support.tf_job import Job, assign, build, values_of
from tests.support.values import assert_same, read_values

JOB, TARGET = Job(), Job(3, 2)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A manager's folder that has been moved since, and the values of its latest step."""
    old = tmp_path_factory.mktemp("old") / "run"
    embedding, _ = JOB.filled(1)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(embedding=embedding), old, 5)
    manager.save(checkpoint_number=900)
    assign(embedding, values := JOB.filled(2)[1])
    manager.save(checkpoint_number=20)
    (old / "checkpoint").write_text(f'model_checkpoint_path: "{old}/ckpt-20"\n')
    return shutil.move(old, tmp_path_factory.mktemp("home") / "my run [é]*"), values


@pytest.mark.parametrize(
    "ending",
    ["", "/", "/checkpoint", "/ckpt-20", "/ckpt-20.index", "/ckpt-20.data-00000-of-00001"],
)
def test_every_way_to_name_a_checkpoint(run, monkeypatch, ending):
    folder, values = run
    monkeypatch.setenv("HOME", str(folder.parent))
    assert_same(read_values(f"~/{folder.name}{ending}"), values)


def test_the_chosen_step_is_named(run, cli):
    assert f"Using {run[0]}/ckpt-20" in cli("inspect", run[0])[2]


def test_a_folder_with_no_state_file(run, tmp_path):
    shutil.copytree(run[0], tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint"))
    assert reshard.open(tmp_path / "run").path.endswith("ckpt-900")
    with pytest.raises(RefusedError, match="Did you mean 'ckpt-900'"):
        reshard.open(tmp_path / "run/ckpt-9000")


def test_the_state_file_changes_only_when_asked(run, tmp_path):
    folder = shutil.copytree(run[0], tmp_path / "run")
    report = reshard.convert(folder, folder / "ckpt-21", to="v6e-3")
    assert any("--set-latest" in warning for warning in report.warnings)
    assert reshard.open(folder).path.endswith("ckpt-20")
    reshard.convert(folder, folder / "ckpt-22", to="v6e-3", set_latest=True)
    assert tf.train.latest_checkpoint(folder) == f"{folder}/ckpt-22"
    reshard.convert(run[0], f"{tmp_path}/new/deep/", to="v6e-3")
    latest = tf.train.latest_checkpoint(tmp_path / "new/deep")
    assert latest == f"{tmp_path}/new/deep/ckpt-20"
    embedding = build(TARGET.embedding())
    tf.train.Checkpoint(embedding=embedding).restore(latest).assert_consumed()
    assert_same(values_of(embedding), run[1])


def test_no_state_file_is_made_beside_another_checkpoint(tmp_path):
    JOB.save(tmp_path / "ckpt-5")
    reshard.convert(tmp_path / "ckpt-5", tmp_path / "export", to="unsharded")
    assert tf.train.latest_checkpoint(tmp_path) is None
    with pytest.raises(RefusedError, match="not UTF-8"):
        reshard.convert(tmp_path / "ckpt-5", tmp_path / "caf\udce9", to="unsharded")

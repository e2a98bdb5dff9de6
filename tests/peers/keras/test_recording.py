"""A job records its layouts as it saves, and what it saved then needs no flag."""

import keras
import pytest
from keras_rs.src.layers.embedding.jax.checkpoint_utils import JaxKeras3CheckpointCallback

import reshard
from reshard.adapter.keras_rs import RecordLayouts, restore_model
from reshard.errors import RefusedError
from tests.peers.keras.checks import assert_equal_models, topology_file
from tests.peers.keras.job import Job, values_of
from tests.support.values import assert_same, read_values

# Its stacks have the same shapes on 4 x 4 cores, so only a record tells the two slices apart.
JOB = Job(8, 2, optimizer="ftrl", optimizers={"wide": "adam"}, stacking=[["zip", "user", "item"]])
OTHER = JOB.but(devices=4, cores=4)
FILES = ["m.weights.h5", "m.keras"]
STEPS = ["background", "foreground", "keras_rs"]


def run_an_epoch(model, folder, kind, record=True):
    """Calls the callbacks as `fit` does. Returns the path of what they saved."""
    path = str(folder / kind)
    if kind in FILES:
        saver = keras.callbacks.ModelCheckpoint(path, save_weights_only="weights" in kind)
    elif kind == "keras_rs":
        saver = JaxKeras3CheckpointCallback(model, path, max_to_keep=1)
    else:
        saver = keras.callbacks.OrbaxCheckpoint(path, save_on_background=kind == "background")
    listed = [saver, RecordLayouts(saver)] if record else [saver]
    callbacks = keras.callbacks.CallbackList(listed, model=model)
    callbacks.on_train_begin()
    callbacks.on_epoch_begin(epoch := 3 if record else 4)
    callbacks.on_epoch_end(epoch)
    callbacks.on_train_end()
    return path


@pytest.mark.parametrize("kind", FILES + STEPS)
def test_a_save_describes_itself_and_no_later_one(tmp_path, kind):
    path = run_an_epoch(model := JOB.filled(), tmp_path, kind)
    assert_same(read_values(path), values_of(model))
    assert_same(read_values(path, source_layouts=topology_file(tmp_path, JOB)), values_of(model))
    with pytest.raises(RefusedError, match="contradicts") as refusal:
        read_values(path, source_layouts=topology_file(tmp_path, OTHER))
    assert refusal.value.code == "layouts-contradicted"
    restore_model(moved := OTHER.model(), path)
    assert_equal_models(moved, model)
    if kind != "keras_rs":
        assert_equal_models(JOB.loaded(path), model)

    run_an_epoch(moved, tmp_path, kind, record=False)
    with pytest.raises(RefusedError, match="--source-layouts"):
        read_values(path)


@pytest.mark.parametrize("kind", ["m.keras", "foreground"])
def test_a_conversion_replaces_the_record(tmp_path, kind):
    path = run_an_epoch(model := JOB.filled(), tmp_path, kind)
    reshard.convert(path, out := tmp_path / "out" / kind, **OTHER.target)
    assert_same(read_values(out), values_of(model))
    assert_equal_models(OTHER.loaded(out), model)


def test_two_layers_across_the_files_of_a_set(tmp_path):
    model = keras.Model()
    model.first, model.second = JOB.filled().embedding, Job(8, 2, {"z": (99, 8)}).filled().embedding
    model.built = True
    RecordLayouts().set_model(model)
    model.save_weights(path := tmp_path / "m.weights.json", max_shard_size=20_000 / 2**30)
    assert len(list(tmp_path.glob("*.h5"))) > 2
    assert_same(read_values(path), values_of(model, model.first) | values_of(model, model.second))


def test_an_unknown_saver_is_refused():
    with pytest.raises(RefusedError, match="cannot record in what a str saves"):
        RecordLayouts("checkpoints/")

"""`--format savedmodel`: the new export predicts as the trained model does."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.saved_model.pywrap_saved_model import fingerprinting

import reshard
from reshard.errors import RefusedError
from tests.support.files import contents
from tests.support.recipes import run_recipe
from tests.support.recommender import BATCH, Run, Tower, api, legacy, tfrs

TABLES = {"user": (150, 8), "item": (100, 8), "zip": (70, 8), "geo": (4, 8)}


class Model(tfrs.experimental.models.Ranking):
    """Google's DLRM, with a small Keras table and a vocabulary file."""

    def __init__(self, vocabulary, optimizer, top=(6, 1)):
        features = {
            name: api.FeatureConfig(api.TableConfig(*shape, name=name), output_shape=[BATCH])
            for name, shape in TABLES.items()
        }
        partial = tfrs.experimental.layers.embedding.PartialTPUEmbedding
        super().__init__(
            partial(features, optimizer, size_threshold=10),
            bottom_stack=tfrs.layers.blocks.MLP([8, 8], activation="tanh"),
            top_stack=tfrs.layers.blocks.MLP(top, "tanh", final_activation="sigmoid"),
        )
        self.places = tf.keras.layers.StringLookup(vocabulary=str(vocabulary))

    def call(self, inputs):
        ids = {name: inputs[name] for name in TABLES} | {"geo": self.places(inputs["geo"])}
        return super().call({"dense_features": inputs["dense"], "sparse_features": ids})


def batch(seed):
    rng = np.random.default_rng(seed)
    inputs = {name: rng.integers(0, rows, BATCH) for name, (rows, _) in TABLES.items()}
    inputs["geo"] = rng.choice(["north", "south", "east", "nowhere"], BATCH)
    inputs["dense"] = rng.random((BATCH, 3), np.float32)
    return {name: tf.constant(values) for name, values in inputs.items()}


def predictions(model):
    return np.concatenate([model(batch(seed)).numpy() for seed in range(100, 110)])


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    """Last week's export, today's trained model, and its checkpoint as a TPU job has it."""
    folder = tmp_path_factory.mktemp("week")
    (folder / "places.txt").write_text("north\nsouth\neast\n")
    old = Model(folder / "places.txt", None)
    old(batch(0))
    old.save(folder / "old")
    (folder / "old/assets.extra").mkdir()
    (folder / "old/assets.extra/tf_serving_warmup_requests").write_bytes(b"")

    optimizer = legacy.Adagrad(0.5)
    trained = Model(folder / "places.txt", optimizer)
    trained.compile(optimizer, run_eagerly=True)
    for seed in range(3):
        trained.train_step((batch(seed), tf.constant(np.arange(BATCH) % 2)))
    prefix = tf.train.Checkpoint(model=trained, optimizer=optimizer).write(f"{folder}/cpu")
    reshard.convert(prefix, folder / "ckpt-3", to="v5p-6")
    return folder, old, trained


def ship(folder, destination, into="old", source="ckpt-3", **flags):
    report = reshard.convert(
        folder / source, destination, format="savedmodel", into=folder / into, verify=True, **flags
    )
    assert report.verification.ok
    return report


def test_with_dense_it_predicts_as_the_trained_model(week, tmp_path):
    folder, old, trained = week
    report = ship(folder, tmp_path / "2", with_dense=True)
    loaded = tf.saved_model.load(tmp_path / "2")
    np.testing.assert_allclose(predictions(loaded), predictions(trained), rtol=1e-5)
    assert np.abs(predictions(old) - predictions(trained)).max() > 0.01
    (served,) = loaded.signatures["serving_default"](**batch(7)).values()
    np.testing.assert_allclose(served, trained(batch(7)), rtol=1e-5)
    assert not any("no match" in warning for warning in report.warnings)
    (left,) = (change for change in report.changes if change.startswith("Left behind"))
    assert "optimizer/iter" in left
    assert "kernel/.ATTRIBUTES" not in left


def test_the_recipe_with_an_export_that_was_restored_from_sparsecore(tmp_path):
    """Such an export has its tables under other keys, and no trace of the stacks."""
    towers = {"query": Tower(TABLES, "tpu Adagrad")}
    old, today = (Run(towers, (3, 4)).build().fill(week) for week in (1, 2))
    today.model.top.weights[-1].assign([-5e6])
    server = Run({"query": Tower(TABLES, "sgd")})
    server.restore(old.save(tmp_path / "old"), built=False)
    before = server.model(ids := server.ids(0))
    server.model.save(tmp_path / "serving/1")
    prefix = today.save(tmp_path / "run/ckpt-2")
    run_recipe("Ship a SavedModel", tmp_path)
    loaded, expected = tf.saved_model.load(tmp_path / "serving/2"), Run(towers)
    with reshard.register():
        expected.restore(prefix, built=True)
    np.testing.assert_allclose(loaded(ids), expected.model(ids), rtol=1e-4)
    assert not np.allclose(before, expected.model(ids), rtol=1e-2)
    for name, table in today.tables()["query"].items():
        served = loaded.towers["query"]._tpu_embedding._variables[name]["parameters"]
        np.testing.assert_array_equal(served, table["parameters"])


def test_without_it_only_the_tables_are_new(week, tmp_path):
    folder, old, trained = week
    ship(folder, tmp_path / "2")
    loaded = tf.saved_model.load(tmp_path / "2")
    for ours, before, today in zip(loaded.variables, old.variables, trained.variables):  # noqa: B905
        is_big_table = ours.shape[0] > 50 and ours.shape[1:] == [8]
        np.testing.assert_array_equal(ours, today if is_big_table else before, ours.name)


def test_a_keras_table_goes_by_its_object_path(week, tmp_path):
    folder, _, trained = week
    ship(
        folder,
        tmp_path / "2",
        table="geo=model/_embedding_layer/_keras_embedding_layers/geo/embeddings",
    )
    small = [
        m._embedding_layer._keras_embedding_layers["geo"]
        for m in (tf.saved_model.load(tmp_path / "2"), trained)
    ]
    np.testing.assert_array_equal(small[0].embeddings, small[1].embeddings)


def test_assets_and_fingerprint_are_in_order(week, tmp_path):
    ship(week[0], tmp_path / "2")
    old, new = contents(week[0] / "old"), contents(tmp_path / "2")
    changed = {str(name) for name in old if old[name] != new.get(name)}
    assert {name.split("/")[0] for name in changed} == {"variables", "fingerprint.pb"}
    assert old.keys() == new.keys()
    read = tf.saved_model.experimental.read_fingerprint
    computed = fingerprinting.CreateFingerprintDef(str(tmp_path / "2"))
    assert read(str(tmp_path / "2")) == tf.saved_model.experimental.Fingerprint.from_proto(computed)
    assert read(str(tmp_path / "2")) != read(str(week[0] / "old"))


def test_verify_notices_old_dense_weights(week, tmp_path):
    folder = week[0]
    flags = {"into": folder / "old", "drop_slots": True}
    ship(folder, tmp_path / "tables")
    ship(folder, tmp_path / "all", with_dense=True)
    assert reshard.verify(folder / "ckpt-3", tmp_path / "all", with_dense=True, **flags).ok
    assert not reshard.verify(folder / "ckpt-3", tmp_path / "tables", with_dense=True, **flags).ok


def test_a_wrapped_model_with_a_weight_of_its_own(week, tmp_path):
    folder, old, trained = week
    wrapper = tf.Module()
    wrapper.ranker, wrapper.scale = old, tf.Variable(2.0, name="calibration")
    tf.saved_model.save(wrapper, folder / "wrapped")
    report = ship(folder, tmp_path / "2", into="wrapped", with_dense=True)
    assert any("no match" in text and "calibration" in text for text in report.warnings)
    loaded = tf.saved_model.load(tmp_path / "2")
    np.testing.assert_allclose(predictions(loaded.ranker), predictions(trained), rtol=1e-5)
    assert loaded.scale.numpy() == 2


def test_a_changed_model_is_refused(week, tmp_path):
    wider = Model(week[0] / "places.txt", None, top=(7, 1))
    wider(batch(0))
    prefix = tf.train.Checkpoint(model=wider).write(f"{tmp_path}/wider")
    with pytest.raises(RefusedError, match="export it again"):
        ship(week[0], tmp_path / "2", source=prefix, with_dense=True)
    assert not (tmp_path / "2").exists()


def test_an_export_is_replaced_only_when_asked_and_never_in_place(week, tmp_path):
    folder, _, trained = week
    shutil.copytree(folder / "old", tmp_path / "live")
    with pytest.raises(RefusedError, match="--overwrite"):
        ship(folder, tmp_path / "live")
    with pytest.raises(RefusedError, match="being read"):
        ship(folder, tmp_path / "live/next", into=tmp_path / "live")
    with pytest.raises(RefusedError, match="earlier export"):
        ship(folder, tmp_path / "2", into="cpu")
    ship(folder, tmp_path / "live", with_dense=True, overwrite=True)
    loaded = tf.saved_model.load(tmp_path / "live")
    np.testing.assert_allclose(predictions(loaded), predictions(trained), rtol=1e-5)

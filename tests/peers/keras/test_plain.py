"""Ordinary Keras layers, and keras-rs tables off SparseCore."""

import shlex

import keras
import numpy as np
import pytest

import reshard
from reshard.errors import RefusedError
from tests.peers.keras.job import TABLES, Job, dense_of, values_of
from tests.support.values import assert_same, read_values

IDS = np.arange(60).reshape(20, 3) % 50


def sequential(rows, optimizer, **options):
    keras.utils.set_random_seed(1)
    table = keras.layers.Embedding(rows, 8, name="words", **options)
    layers = [
        keras.Input((3,), dtype="int32"),
        table,
        keras.layers.Flatten(),
        keras.layers.Dense(1),
    ]
    model = keras.Sequential(layers)
    model.compile(optimizer, "mse")
    return model


def train(model):
    model.train_on_batch(IDS, np.ones((20, 1)))
    return np.asarray(model.get_layer("words").embeddings)


def advised_flags(path):
    return [shlex.split(flag)[1] for flag in reshard.inspect(path).table_flags]


@pytest.mark.parametrize("optimizer", ["adam", "adagrad"])
def test_a_grown_table_trains_on_as_if_it_had_never_moved(tmp_path, optimizer):
    train(model := sequential(50, optimizer))
    model.save(tmp_path / "in.keras")
    table = advised_flags(tmp_path / "in.keras")
    assert table == ["words=layers/embedding/vars/0"]
    flags = {"table": table, "resize": {"words": 80}, "verify": True}
    assert reshard.convert(tmp_path / "in.keras", tmp_path / "out.keras", **flags).verification.ok
    grown = train(keras.saving.load_model(tmp_path / "out.keras"))
    assert grown.shape == (80, 8)
    assert np.isfinite(grown).all()
    np.testing.assert_array_equal(grown[:50], train(model))


def test_state_is_matched_only_where_the_file_proves_it(tmp_path):
    job = Job(None, tables={"a": (30, 8), "b": (30, 8), "c": (20, 8)})
    (model := job.filled()).save_weights(path := tmp_path / "in.weights.h5")
    table = {name: name for name in job.tables}
    values = read_values(path, table=table)
    assert [len(values[name]) for name in "abc"] == [1, 1, 3]
    state = {variable.name: np.asarray(variable) for variable in model.optimizer.variables}
    for slot, name in ("momenta", "momentum"), ("velocities", "velocity"):
        np.testing.assert_array_equal(values["c"][slot], state[f"embedding_c_embeddings_{name}"])
    keys = {name: f"optimizer/vars/{index}" for index, name in enumerate(state)}
    slots = [
        f"b:momenta={keys['embedding_b_embeddings_momentum']}",
        f"b:velocities={keys['embedding_b_embeddings_velocity']}",
    ]
    out = tmp_path / "out.weights.h5"
    reshard.convert(path, out, table=table, slot=slots, resize={"b": 12})
    loaded = job.but(tables=job.tables | {"b": (12, 8)}).loaded(out)
    for new, old in zip(dense_of(loaded), dense_of(model), strict=True):
        np.testing.assert_array_equal(new, old[: len(new)] if old.ndim else old)


def test_between_sparsecore_and_the_default_device_with_into(source, tmp_path):
    job = Job(None)
    (host := job.filled(seed=2)).save(tmp_path / "host.keras")
    flags = {"source_layouts": source.topology, "key": "{table}", "optimizer": "adam"}
    reshard.convert(source.archive, tmp_path / "cpu.keras", into=tmp_path / "host.keras", **flags)
    weights = {name: {"parameters": t["parameters"]} for name, t in source.values.items()}
    assert_same(values_of(job.load_model(tmp_path / "cpu.keras")), weights)

    table = advised_flags(tmp_path / "host.keras")
    assert len(table) == len(TABLES)
    paths = tmp_path / "host.keras", tmp_path / "tpu.keras"
    with pytest.raises(RefusedError, match="--into"):
        reshard.convert(*paths, table=table, to="v5p-8")
    flags = {"into": source.archive, "layouts": source.topology, "optimizer": "adagrad"}
    reshard.convert(*paths, table=table, **flags)
    for name, slots in values_of(source.job.load_model(paths[1])).items():
        np.testing.assert_array_equal(slots["parameters"], values_of(host)[name]["parameters"])


def test_tables_from_another_format_become_embedding_layers(source, tmp_path):
    flags = {"source_layouts": source.topology, "drop_slots": True}
    reshard.convert(source.archive, tmp_path / "t.safetensors", format="safetensors", **flags)
    out = tmp_path / "out.weights.h5"
    flags = {"format": "keras", "to": "unsharded", "key": "{table}", "dtype": "bfloat16"}
    reshard.convert(tmp_path / "t.safetensors", out, **flags)
    model = keras.Model()
    for name, shape in TABLES.items():
        setattr(model, name, layer := keras.layers.Embedding(*shape, dtype="bfloat16"))
        layer.build()
    model.built = True
    model.load_weights(out)
    for name in TABLES:
        cells = np.asarray(getattr(model, name).embeddings)
        np.testing.assert_array_equal(cells, source.values[name]["parameters"].astype(cells.dtype))


def test_a_vocabulary_and_half_precision_come_through(tmp_path):
    half = keras.layers.Dense(4, dtype="bfloat16", name="half")
    model = sequential(50, "sgd")
    model.add(Vocabulary(["é", "b"], name="vocabulary"))
    model.add(half)
    model.save(tmp_path / "in.keras")
    flags = {"table": {"words": "words"}, "resize": {"words": 20}}
    reshard.convert(tmp_path / "in.keras", tmp_path / "out.keras", **flags)
    loaded = keras.saving.load_model(tmp_path / "out.keras")
    assert loaded.get_layer("vocabulary").words == ["é", "b"]
    np.testing.assert_array_equal(loaded.get_layer("half").kernel, half.kernel)


@keras.saving.register_keras_serializable()
class Vocabulary(keras.layers.Layer):
    def __init__(self, words=(), **options):
        super().__init__(**options)
        self.words = list(words)

    def get_config(self):
        return {"name": self.name}

    def call(self, inputs):
        return inputs

    def save_assets(self, folder):
        np.save(f"{folder}/words.npy", self.words)

    def load_assets(self, folder):
        self.words = np.load(f"{folder}/words.npy").tolist()


def test_a_keras_2_file_keeps_its_form(tmp_path):
    (model := sequential(50, "sgd")).save(tmp_path / "in.h5")
    paths = tmp_path / "in.h5", tmp_path / "out.h5"
    report = reshard.convert(*paths, table={"words": "words"}, resize={"words": 20})
    assert not report.warnings
    (loaded := sequential(20, "sgd")).load_weights(paths[1])
    np.testing.assert_equal(
        loaded.get_weights(), [model.get_weights()[0][:20], *model.get_weights()[1:]]
    )


def twins(seed):
    """Two tables of one shape, so that the file does not show whose state is whose."""
    keras.utils.set_random_seed(seed)
    ids = keras.Input((3,), dtype="int32")
    first, second = (keras.layers.Embedding(50, 1, name=name)(ids) for name in ("words", "other"))
    (model := keras.Model(ids, keras.ops.sum(first * second, axis=1))).compile("adagrad", "mse")
    train(model)
    return model


def test_another_layer_is_not_said_to_be_named_after_the_table(tmp_path):
    (model := twins(0)).save_weights(path := tmp_path / "in.weights.h5")
    flags = {"table": "words=words", "row_map": {"words": np.arange(50)[::-1]}}
    flags["slot"] = "words:accumulators=optimizer/vars/2"
    reshard.convert(path, out := tmp_path / "out.weights.h5", **flags)
    (moved := twins(1)).load_weights(out)
    np.testing.assert_array_equal(moved.weights[0], model.weights[0].numpy()[::-1])
    np.testing.assert_array_equal(moved.weights[1], model.weights[1])


def test_into_names_the_hosts_state_that_stays(tmp_path):
    (model := twins(0)).save_weights(path := tmp_path / "in.weights.h5")
    (host := twins(1)).save_weights(into := tmp_path / "host.weights.h5")
    out, flags = tmp_path / "out.weights.h5", {"table": "words=words", "into": into}
    warnings = reshard.convert(path, out, dry_run=True, **flags).warnings
    assert any("'optimizer/vars/2'" in text and "copied as it is" in text for text in warnings)
    report = reshard.convert(path, out, slot="words:accumulators=optimizer/vars/2", **flags)
    assert not report.warnings and "parameters alike" in "".join(report.assumptions)
    host.load_weights(out)
    np.testing.assert_array_equal(host.optimizer.variables[2], model.optimizer.variables[2])

"""int8 goes into a model that Keras has quantized, which then predicts as if Keras had done it."""

import keras
import numpy as np
import pytest

import reshard
from reshard.errors import RefusedError

SHAPES = {"user": (300, 8), "item": (70, 5), "bias": (70, 1), "square": (16, 16)}
IDS = {name: np.arange(300) % rows for name, (rows, _) in SHAPES.items()}
BY_LAYER_NAME = {"key": "{table}", "dtype": "int8"}


def model(seed):
    """Returns a trained model whose tables depend on the seed, and whose dense layer does not."""
    inputs = {name: keras.Input((), dtype="int32", name=f"{name}_id") for name in SHAPES}
    found = [keras.layers.Embedding(*SHAPES[name], name=name)(inputs[name]) for name in SHAPES]
    dense = keras.layers.Dense(2)
    made = keras.Model(list(inputs.values()), dense(keras.layers.Concatenate()(found)))
    made.compile("adagrad", "mse")
    made.optimizer.build(made.trainable_variables)
    dense.kernel.assign(np.random.default_rng(0).standard_normal(dense.kernel.shape))
    rng = np.random.default_rng(seed)
    for name, shape in SHAPES.items():
        rows = rng.standard_normal(shape) * 10 ** rng.uniform(-9, 6, (shape[0], 1))
        rows[3] = 0
        made.get_layer(name).embeddings.assign(rows)
    return made


def quantized(made, *mode, **options):
    made.quantize(*mode or ["int8"], **options)
    return made


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The tables of model 1, stacked for SparseCore with Adagrad's state."""
    folder = tmp_path_factory.mktemp("trained")
    for name in SHAPES:
        np.save(folder / f"{name}.npy", np.asarray(model(1).get_layer(name).embeddings))
    flags = {"format": "tf", "to": "v6e-3", "optimizer": "adagrad"}
    return reshard.convert(folder, tmp_path_factory.mktemp("job") / "ckpt", **flags).destination


def assert_same_model(ours, theirs):
    for mine, right in zip(ours.weights, theirs.weights, strict=True):
        assert np.asarray(mine).tobytes() == np.asarray(right).tobytes(), right.path
    batch = list(IDS.values())
    np.testing.assert_array_equal(ours(batch), theirs(batch))


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5"])
def test_into_a_quantized_model(source, tmp_path, suffix):
    host, right, out = (tmp_path / f"{name}{suffix}" for name in ("host", "right", "out"))
    served, theirs = quantized(model(0)), quantized(model(1))
    for each, path in (served, host), (theirs, right):
        each.save(path) if suffix == ".keras" else each.save_weights(path)
    with pytest.raises(RefusedError, match="--dtype int8 quantizes"):
        reshard.convert(source, out, into=host, key="{table}", dtype="int4")
    report = reshard.convert(source, out, into=host, verify=True, **BY_LAYER_NAME)
    assert report.verification.ok
    if suffix == ".keras":
        served = keras.saving.load_model(out)
    else:
        served.load_weights(out)
    assert_same_model(served, theirs)

    moved = {t.name: t.max_abs_change for t in reshard.diff(source, right, key="{table}").tables}
    assert moved == {each.table: each.max_abs_error for each in report.quantized}
    for each in report.quantized:
        ids = np.arange(SHAPES[each.table][0])
        errors = theirs.get_layer(each.table)(ids) - model(1).get_layer(each.table)(ids)
        assert each.rms_error == pytest.approx(np.sqrt(np.mean(np.square(errors))), rel=1e-3)
        assert each.bytes == sum(np.asarray(w).nbytes for w in theirs.get_layer(each.table).weights)
    assert reshard.verify(source, right, into=host, **BY_LAYER_NAME).ok
    theirs.get_layer("item").embeddings_scale.assign(np.ones(70))
    theirs.save(right) if suffix == ".keras" else theirs.save_weights(right)
    (difference,) = reshard.verify(source, right, into=host, **BY_LAYER_NAME).differences
    assert (difference.table, difference.row) == ("item", 0)


def test_from_a_keras_model_with_new_vocabulary_and_some_tables_kept(tmp_path):
    model(1).save(source := tmp_path / "trained.keras")
    quantized(model(0)).save(host := tmp_path / "host.keras")
    tokens = [f"t{number}" for number in range(300)]
    (tmp_path / "old").write_text("\n".join(tokens))
    (tmp_path / "new").write_text("\n".join(reversed(tokens)))
    flags = {"table": "user=user", "vocab": {"user": (tmp_path / "old", tmp_path / "new")}}
    report = reshard.convert(
        source, tmp_path / "out.keras", into=host, dtype="int8", verify=True, **flags
    )
    assert report.verification.ok
    theirs = model(0)
    theirs.get_layer("user").embeddings.assign(model(1).get_layer("user").embeddings[::-1])
    assert_same_model(keras.saving.load_model(tmp_path / "out.keras"), quantized(theirs))


def test_a_model_that_cannot_take_them_is_refused(source, tmp_path):
    model(0).save(floats := tmp_path / "floats.keras")
    with pytest.raises(RefusedError, match=r'model\.quantize\("int8"\)'):
        reshard.convert(source, tmp_path / "out.keras", into=floats, **BY_LAYER_NAME)
    by_row = keras.quantizers.Int4QuantizationConfig(block_size=None)
    hosts = [
        (keras.layers.Embedding(300, 8, name="user"), {"mode": "int4"}),
        # Its codes have just the shape of our table's in int8.
        (keras.layers.Embedding(300, 16, name="user"), {"config": by_row}),
        (keras.layers.ReversibleEmbedding(300, 8, False, name="user"), {"mode": "int8"}),
    ]
    for layer, options in hosts:
        (host := keras.Sequential([keras.Input((), dtype="int32"), layer])).quantize(**options)
        host.save(path := tmp_path / "host.keras")
        with pytest.raises(RefusedError, match="let Keras quantize"):
            reshard.convert(source, tmp_path / "out.keras", into=path, only="user", **BY_LAYER_NAME)
    assert not (tmp_path / "out.keras").exists()

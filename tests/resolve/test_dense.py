"""`--with-dense` between a state dict with PyTorch's names and real Keras models.

tests/peers/dense has whole jobs that train on.
"""

import json
import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from safetensors.numpy import load_file, save_file

import reshard
from reshard.errors import RefusedError

X = np.random.default_rng(0).normal(size=(5, 4)).astype("float32")


def cells(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(0.1, 1, shape).astype("float32")


def linear(name, seed):
    return {f"{name}.weight": cells(4, 4, seed=seed), f"{name}.bias": cells(4, seed=seed)}


def with_adam(weights, steps):
    state = {}
    for key, value in weights.items():
        own = {"exp_avg": value * 2, "exp_avg_sq": value * 3, "step": np.array(steps, "float32")}
        state |= {f"optimizer.state.{key}.{name}": each for name, each in own.items()}
    return weights | state


def predict(weights, *names):
    x = X
    for name in names:
        x = x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]
    return x


def model_of(*chain):
    model = keras.Sequential([keras.Input((4,)), *chain])
    model.compile(keras.optimizers.Adam(), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def squares(*names):
    return model_of(*(layers.Dense(4, name=name) for name in names))


def drafted_in(warning):
    return [line for line in warning.message.splitlines() if line.startswith("--dense ")]


class Crossing:
    def __init__(self, folder):
        self.folder, self.source = folder, folder / "source.safetensors"

    def convert(self, source, host, **flags):
        """`host` is a Keras model, which then loads the result, or a state dict."""
        save_file(source, self.source)
        is_dict = isinstance(host, dict)
        ending = "safetensors" if is_dict else "weights.h5"
        self.host, self.result = self.folder / f"host.{ending}", self.folder / f"result.{ending}"
        save_file(host, self.host) if is_dict else host.save_weights(self.host)
        flags = {"into": self.host, "with_dense": True, "verify": True, "workers": 1} | flags
        report = reshard.convert(self.source, self.result, overwrite=True, **flags)
        assert report.verification.ok
        if not is_dict:
            host.load_weights(self.result)
        return {remark.code: remark for remark in report.remarks}


@pytest.fixture
def crossing(tmp_path):
    return Crossing(tmp_path)


def test_layers_pair_by_name_whatever_their_order(crossing):
    weights, model = linear("fc1", 1) | linear("fc2", 2), squares("fc2", "fc1")
    remarks = crossing.convert(with_adam(weights, 9), model)
    np.testing.assert_allclose(model(X), predict(weights, "fc2", "fc1"), rtol=1e-5)
    _, _, *state = (each.numpy() for each in model.optimizer.variables)
    for index, weight in enumerate(model.get_weights()):
        np.testing.assert_array_equal(state[2 * index : 2 * index + 2], [weight * 2, weight * 3])
    assert model.optimizer.iterations == 9
    assert {"dense-transposed", "optimizer-order", "counter-moved"} <= remarks.keys()
    assert "1e-8 in Adam" in remarks["defaults-differ"].message
    assert "1e-7 in Adam" in remarks["defaults-differ"].message


def test_equal_shapes_do_not_pair_until_the_drafted_flags_are_given(crossing, cli, tmp_path):
    weights = linear("mlp.0", 1) | linear("mlp.2", 2) | linear("top", 3)
    model = squares("first layer", "second", "top")
    before = model.get_weights()[0]
    warning = crossing.convert(weights, model)["dense-unfilled"]
    np.testing.assert_array_equal(model.get_weights()[0], before)
    assert warning.level == "warning"
    assert len(warning.tensors) == 4
    assert "second kernel" in warning.message
    assert "mlp.2.weight" in warning.message

    (tmp_path / "flags").write_text("\n".join(drafted_in(warning)))
    words = crossing.source, crossing.result, "--into", crossing.host, "--with-dense"
    status, out, _ = cli("convert", *words, "--overwrite", "--json", f"--flagfile={tmp_path}/flags")
    assert status == 0
    assert "dense-unfilled" not in {remark["code"] for remark in json.loads(out)["remarks"]}
    model.load_weights(crossing.result)
    np.testing.assert_allclose(model(X), predict(weights, "mlp.0", "mlp.2", "top"), rtol=1e-5)


def test_a_star_and_a_prefix_rename_many_layers(crossing):
    weights, model = linear("mlp.0", 1) | linear("mlp.1", 2), squares("fc_0", "fc_1")
    crossing.convert(weights, model, dense="mlp.*=fc_*")
    np.testing.assert_allclose(model(X), predict(weights, "mlp.0", "mlp.1"), rtol=1e-5)
    crossing.convert(weights, linear("top.0", 3) | linear("top.1", 4), dense="mlp=top")
    np.testing.assert_array_equal(load_file(crossing.result)["top.1.bias"], weights["mlp.1.bias"])


def test_numbers_that_count_different_things_do_not_pair(crossing):
    """Only the source counts its activations, so its `fc_2` is the second layer, not the third."""
    weights = linear("fc_0", 1) | linear("fc_2", 2) | linear("fc_4", 3)
    remarks = crossing.convert(weights, squares("fc_0", "fc_1", "fc_2"))
    drafted = ["--dense fc_0=fc_0", "--dense fc_2=fc_1", "--dense fc_4=fc_2"]
    assert drafted_in(remarks["dense-unfilled"]) == drafted


class Mixer(keras.Layer):
    def build(self, _):
        self.matrix = self.add_weight((4, 4))

    def call(self, x):
        return x @ self.matrix


def test_a_square_matrix_of_an_unknown_layer_stays(crossing):
    weights = linear("top", 1) | {"mix.weight": cells(4, 4)}
    model = model_of(Mixer(name="mix"), layers.Dense(4, name="top"))
    before = model.get_weights()[0]
    assert len(crossing.convert(weights, model, dense="mix=mix")["dense-unfilled"].tensors) == 1
    np.testing.assert_array_equal(model.get_weights()[0], before)


def test_state_stays_where_the_list_does_not_show_whose_it_is(crossing):
    model = model_of(layers.LayerNormalization(name="ln"), layers.BatchNormalization(name="bn"))
    keys = ("ln.weight", "ln.bias", "bn.weight", "bn.bias", "bn.running_mean", "bn.running_var")
    weights = {key: cells(4, seed=seed) for seed, key in enumerate(keys)}
    remarks = crossing.convert(weights | with_adam({k: weights[k] for k in keys[:4]}, 9), model)
    np.testing.assert_array_equal(model.get_weights(), list(weights.values()))
    assert len(remarks["dense-state-unfilled"].tensors) == 8
    assert "counter-stayed" in remarks
    assert model.optimizer.iterations == 0


def test_within_a_framework_any_tensor_of_the_same_path_and_shape_crosses(crossing):
    source = {"conv.weight": cells(2, 3, 4, 5), "mask": np.arange(3), "wide.weight": cells(3, 4)}
    host = {key: value * 0 for key, value in source.items()} | {"wide.weight": cells(4, 3)}
    remarks = crossing.convert(source, host)
    np.testing.assert_equal(load_file(crossing.result), source | {"wide.weight": cells(4, 3)})
    assert list(remarks["dense-unfilled"].tensors) == ["wide.weight"]
    assert "defaults-differ" not in remarks


@pytest.mark.parametrize("planted", ["fc.weight", "fc.bias", "optimizer.state.fc.bias.exp_avg"])
def test_verify_finds_one_wrong_cell(crossing, planted):
    source = with_adam(linear("fc", 1), 9)
    crossing.convert(source, squares("fc"))
    source[planted].reshape(-1)[1] += 1
    save_file(source, crossing.source)
    report = reshard.verify(crossing.source, crossing.result, into=crossing.host, with_dense=True)
    assert len(report.differences) == 1


@pytest.mark.slow
def test_a_large_kernel_is_transposed_within_the_memory(crossing):
    weight = cells(3000, 4000)
    model = keras.Sequential([keras.Input((4000,)), layers.Dense(3000, None, False, name="fc")])
    source = {"fc.weight": weight}
    save_file(source, crossing.source)
    model.save_weights(host := crossing.folder / "host.weights.h5")
    result = crossing.folder / "result.weights.h5"
    tracemalloc.start()
    flags = {"memory": "16MiB", "workers": 1, "verify": True}
    report = reshard.convert(crossing.source, result, into=host, with_dense=True, **flags)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.verification.ok
    assert peak < 16 << 20
    model.load_weights(result)
    np.testing.assert_array_equal(model.get_weights()[0], weight.T)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dense": "fcc=fc"}, "the source has no layer 'fcc'"),
        ({"dense": "fc=x*"}, r"\*"),
        ({"dense": "fc=other"}, "--into has no layer 'other'"),
        ({"dense": "fc"}, "the form --dense OLD=NEW"),
        ({"dense": "fc=fc,a=b"}, "Repeat the flag"),
        ({"dense": ["fc=top", "top=top"]}, "both"),
        ({"dense": "fc=fc", "with_dense": False}, "--with-dense"),
        ({"into": None}, "--into"),
    ],
)
def test_bad_flags_are_refused(crossing, flags, message):
    weights = linear("fc", 1) | linear("top", 2)
    with pytest.raises(RefusedError, match=message):
        crossing.convert(weights, weights, **flags)
    assert not crossing.result.exists()


def test_dense_weights_alone_do_not_go_beside_stale_tables(crossing):
    host = linear("fc", 2) | {"embedding_bags.item.weight": cells(9, 4)}
    with pytest.raises(RefusedError, match="has no embedding tables"):
        crossing.convert(linear("fc", 1), host)


def test_another_model_is_refused(crossing):
    with pytest.raises(RefusedError, match="no tensor of"):
        crossing.convert({"a.weight": cells(2, 3)}, linear("b", 1))


def trained(inputs, outputs):
    (model := keras.Model(inputs, outputs)).compile(keras.optimizers.Adam(0.05), "mse")
    for _ in range(3):
        model.train_on_batch(X, X[:, :1])
    return model


def assert_train_alike(*models):
    for _ in range(3):
        for model in models:
            model.train_on_batch(X, X[:, :1])
    np.testing.assert_allclose(*(model(X) for model in models), rtol=1e-5, atol=1e-6)


def gated(swapped=False, dropout=False):
    hidden = inputs = keras.Input((4,))
    hidden = layers.Dropout(0.0)(hidden) if dropout else hidden
    parts = [layers.Dense(4, "sigmoid", name="gate"), layers.Dense(4, "tanh", name="value")]
    product = layers.Multiply()([part(hidden) for part in (parts[::-1] if swapped else parts)])
    return trained(inputs, layers.Dense(1, name="head")(product))


@pytest.mark.parametrize("change", ["swapped", "dropout"])
def test_tensorflow_pairs_a_functional_models_layers_by_name(tmp_path, change):
    source, host = gated(), gated(**{change: True})
    paths = [tf.train.Checkpoint(model=m).write(f"{tmp_path}/{id(m)}") for m in (source, host)]
    reshard.convert(paths[0], tmp_path / "out", into=paths[1], with_dense=True, strict=True)
    tf.train.Checkpoint(model=host).read(str(tmp_path / "out")).expect_partial()
    assert_train_alike(source, host)


def towers(*made):
    """The layers' names count them as they were made, which is not as the model lists them."""
    keras.backend.clear_session()
    parts = {name: keras.Sequential([layers.Dense(4, "tanh")], name=name) for name in made}
    inputs = keras.Input((4,))
    joined = layers.Concatenate()([parts["user"](inputs), parts["item"](inputs)])
    return trained(inputs, layers.Dense(1, name="head")(joined))


@pytest.mark.parametrize("ending", ["keras", "weights.h5"])
def test_keras_state_goes_by_the_models_order_and_not_by_its_layers_names(tmp_path, ending):
    source, host = towers("item", "user"), towers("user", "item")
    paths = [tmp_path / f"{name}.{ending}" for name in ("source", "host", "out")]
    for model, path in zip((source, host), paths, strict=False):
        (model.save if ending == "keras" else model.save_weights)(path)
    reshard.convert(paths[0], paths[2], into=paths[1], with_dense=True, strict=True)
    host.load_weights(paths[2])
    assert_train_alike(source, host)

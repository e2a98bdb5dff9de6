"""Whatever goes by a table's ids moves with them, and real Optax and Keras jobs train on."""

import re
import shlex

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import reshard
from reshard.errors import RefusedError
from tests.peers.jax.checks import assert_trees_equal, restore
from tests.peers.jax.job import TABLES, Job, distinct, stacks_of
from tests.peers.jax.keras_job import keras, load, save
from tests.support.values import read_values

ROWS, WIDTH = 20, 8
NEW_IDS = np.array([*range(ROWS - 1, -1, -1), -1, -1, -1, -1])
TABLE = {"table": {"words": "params.words.embedding"}, "to": "unsharded", "verify": True}
EDIT = {"row_map": {"words": NEW_IDS}, **TABLE}


def rowwise_adagrad():
    """As jobs write it, since Optax has none."""

    def init(params):
        return optax.ScaleByRssState(jax.tree.map(lambda p: jnp.full(len(p), 0.1), params))

    def update(grads, state, params=None):
        sums = jax.tree.map(lambda g, s: s + (g**2).mean(1), grads, state.sum_of_squares)
        steps = jax.tree.map(lambda g, s: -g / jnp.sqrt(s)[:, None], grads, sums)
        return steps, optax.ScaleByRssState(sums)

    return optax.GradientTransformation(init, update)


OPTIMIZERS = {
    "adam": optax.adam(0.1),
    "amsgrad": optax.amsgrad(0.1),
    "adagrad": optax.adagrad(0.1),
    "momentum": optax.sgd(0.1, 0.9),
    "rmsprop": optax.rmsprop(0.1, centered=True, momentum=0.9),
    "adadelta": optax.adadelta(0.1),
    "accumulating": optax.MultiSteps(optax.adam(0.1), 2),
    "rowwise": rowwise_adagrad(),
}


def start(optimizer, shape=(ROWS, WIDTH)):
    """Another weight has the table's shape, so only the names tell whose state is whose."""
    words, other = jax.random.normal(jax.random.key(0), shape), jnp.ones((ROWS, WIDTH))
    params = {"words": {"embedding": words}, "other": {"embedding": other}}
    return {"params": params, "opt_state": optimizer.init(params)}


def train(state, optimizer, ids, steps=3):
    def loss(params):
        return ((params["words"]["embedding"][ids] * params["other"]["embedding"][0]) ** 2).sum()

    for _ in range(steps):
        params = state["params"]
        updates, opt_state = optimizer.update(jax.grad(loss)(params), state["opt_state"], params)
        state = {"params": optax.apply_updates(params, updates), "opt_state": opt_state}
    return state


def saved(tmp_path, tree):
    ocp.PyTreeCheckpointer().save(tmp_path / "in", tree)
    return tmp_path / "in"


def words(state):
    return np.asarray(state["params"]["words"]["embedding"])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optax_trains_on_after_a_new_vocabulary(tmp_path, name):
    optimizer, ids = OPTIMIZERS[name], np.arange(12)
    state = train(start(optimizer), optimizer, ids)
    assert reshard.convert(saved(tmp_path, state), tmp_path / "out", **EDIT).verification.ok
    fresh = start(optimizer, (len(NEW_IDS), WIDTH))
    moved = restore(tmp_path / "out/0", fresh)
    for ours, initial in zip(
        *(jax.tree.leaves(s["opt_state"]) for s in (moved, fresh)), strict=True
    ):
        if initial.shape[:1] == NEW_IDS.shape:
            np.testing.assert_array_equal(ours[ROWS:], initial[ROWS:])
    trained = words(train(moved, optimizer, ROWS - 1 - ids))
    np.testing.assert_array_equal(trained[:ROWS], words(train(state, optimizer, ids))[::-1])


@pytest.mark.parametrize("width", [8, ROWS, 32])
def test_adafactor_keeps_the_factor_of_the_columns(tmp_path, width):
    optimizer = optax.adafactor(0.1, min_dim_size_to_factor=4)
    params = {"words": {"embedding": jax.random.normal(jax.random.key(0), (ROWS, width))}}
    backwards = jax.tree.map(lambda cells: cells[::-1], params)
    state, expected = (
        {"params": p, "opt_state": optimizer.update(p, optimizer.init(p), p)[1]}
        for p in (params, backwards)
    )
    edit = EDIT | {"row_map": {"words": NEW_IDS[:ROWS]}}
    reshard.convert(saved(tmp_path, state), tmp_path / "out", **edit)
    moved = restore(tmp_path / "out/0", state)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), moved, expected)


@pytest.mark.parametrize("name", ["adam", "momentum"])
def test_a_plain_export_leaves_the_state_with_a_warning(tmp_path, name):
    source, table = saved(tmp_path, state := start(OPTIMIZERS[name])), {"table": TABLE["table"]}
    ocp.PyTreeCheckpointer().save(tmp_path / "host", start(optax.sgd(0.1)))
    for out, options in (("words.npy", {}), ("out", {"into": tmp_path / "host"})):
        report = reshard.convert(source, tmp_path / out, verify=True, **table, **options)
        assert report.verification.ok
        assert "state-left-behind" in [remark.code for remark in report.remarks]
    np.testing.assert_array_equal(np.load(tmp_path / "words.npy"), words(state))


def test_adam_comes_along_to_sparsecore(tmp_path):
    state = train(start(OPTIMIZERS["adam"]), OPTIMIZERS["adam"], np.arange(12))
    options = {"table": TABLE["table"], "format": "tf", "to": "v6e-4"}
    reshard.convert(saved(tmp_path, state), tmp_path / "out/ckpt", **options)
    found, adam = read_values(tmp_path / "out/ckpt")["words"], state["opt_state"][0]
    np.testing.assert_array_equal(found["momenta"], adam.mu["words"]["embedding"])
    np.testing.assert_array_equal(found["velocities"], adam.nu["words"]["embedding"])


def test_the_state_of_an_nnx_optimizer(tmp_path):
    def build(rows):
        model = nnx.Dict(words=nnx.Embed(rows, WIDTH, rngs=nnx.Rngs(0)))
        optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
        optimizer.update(model, nnx.state(model))
        return {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}

    state = build(ROWS)
    with ocp.CheckpointManager(tmp_path / "in") as manager:
        items = {name: ocp.args.StandardSave(tree) for name, tree in state.items()}
        manager.save(1, args=ocp.args.Composite(**items))
    edit = EDIT | {"table": {"words": "model/words.embedding"}}
    reshard.convert(tmp_path / "in", tmp_path / "out", **edit)
    moved = restore(tmp_path / "out/1/optimizer", build(len(NEW_IDS))["optimizer"])
    old, new = (
        s["opt_state"][0]["nu"]["words"]["embedding"][...] for s in (state["optimizer"], moved)
    )
    np.testing.assert_array_equal(new, np.pad(old[::-1], [(0, 4), (0, 0)]))


def test_new_rows_of_an_average_start_as_the_tables(tmp_path):
    def state(rows):
        params = {"words": {"embedding": distinct((rows, WIDTH), "words")}}
        return {"params": params, "ema_params": jax.tree.map(np.negative, params)}

    reshard.convert(saved(tmp_path, state(ROWS)), tmp_path / "out", **EDIT)
    moved = restore(tmp_path / "out/0", state(len(NEW_IDS)))
    average = moved["ema_params"]["words"]["embedding"]
    np.testing.assert_array_equal(average[:ROWS], -words(state(ROWS))[::-1])
    np.testing.assert_array_equal(average[ROWS:], words(moved)[ROWS:])
    assert average[ROWS:].all()


def test_state_of_doubtful_meaning_takes_the_printed_flags(tmp_path):
    """This `ema` averages the updates, and a job's own may average the weights."""
    optimizer, ids = optax.chain(optax.sgd(0.1), optax.ema(0.5)), np.arange(12)
    state = train(start(optimizer), optimizer, ids)
    with pytest.raises(RefusedError) as refusal:
        reshard.convert(saved(tmp_path, state), tmp_path / "out", **EDIT)
    ((slot, keep),) = re.findall(r"--slot (\S+)  or  --keep (\S+)", str(refusal.value))
    reshard.convert(tmp_path / "in", tmp_path / "out", slot=shlex.split(slot), **EDIT)
    moved = restore(tmp_path / "out/0", start(optimizer, (len(NEW_IDS), WIDTH)))
    trained = words(train(moved, optimizer, ROWS - 1 - ids))
    np.testing.assert_array_equal(trained[:ROWS], words(train(state, optimizer, ids))[::-1])
    reshard.convert(tmp_path / "in", tmp_path / "kept", keep=[keep], **EDIT)
    kept = restore(tmp_path / "kept/0", moved | {"opt_state": state["opt_state"]})
    assert_trees_equal(kept["opt_state"], state["opt_state"])


@pytest.mark.parametrize(
    ("rows", "settings"), [(24, {}), (23, {"use_zarr3": True}), (24, {"use_ocdbt": False})]
)
def test_sharded_followers_of_any_rank_and_type_restore(tmp_path, rows, settings):
    mesh = Mesh(np.array(jax.devices()[:4]), ("x",))
    axes = {"bias": 0, "out": 1, "cube": 1, "seen": 0, "counts": 0}

    def sharded(cells, axis):
        return jax.device_put(cells, NamedSharding(mesh, PartitionSpec(*[None] * axis, "x")))

    cells = {
        "bias": np.arange(ROWS).astype(jnp.bfloat16),
        "out": distinct((5, ROWS), "out"),
        "cube": distinct((2, ROWS * 3), "cube").reshape(2, ROWS, 3),
        "seen": np.arange(ROWS) % 3 == 0,
        "counts": np.arange(ROWS, dtype="i4"),
    }
    state = {name: sharded(cells[name], axis) for name, axis in axes.items()}
    state["params"] = {"words": {"embedding": sharded(distinct((ROWS, WIDTH), "words"), 0)}}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**settings)).save(tmp_path / "in", state)
    options = EDIT | {"row_map": {"words": NEW_IDS[:rows]}, "follow": [f"words={k}" for k in axes]}
    assert reshard.convert(tmp_path / "in", tmp_path / "out", **options).verification.ok
    untargeted = ocp.PyTreeCheckpointer().restore(tmp_path / "out/0")
    replicated = NamedSharding(mesh, PartitionSpec())
    targeted = restore(tmp_path / "out/0", jax.device_put(untargeted, replicated))
    for name, axis in axes.items():
        padding = [(0, rows - ROWS if n == axis else 0) for n in range(cells[name].ndim)]
        expected = np.pad(np.flip(cells[name], axis), padding)
        np.testing.assert_array_equal(untargeted[name], expected, strict=True)
        np.testing.assert_array_equal(targeted[name], expected, strict=True)
        # No sharding over four devices can hold 23 rows.
        assert rows % 4 or untargeted[name].sharding == state[name].sharding


def test_a_layer_follows_a_stacked_table_to_another_slice(tmp_path):
    job, backwards = Job(tables=TABLES | {"zip": (8, 8)}), np.arange(8)[::-1]
    model, _ = job.save(tmp_path / "in")
    edit = {"row_map": {"zip": backwards}, "follow": ["zip=model/dense.kernel"], "verify": True}
    assert reshard.convert(tmp_path / "in", tmp_path / "out", to="v6e-8", **edit).verification.ok
    target = job.but(devices=8, cores=2)
    moved, _ = target.restore(tmp_path / "out")
    np.testing.assert_array_equal(moved.dense.kernel[...], model.dense.kernel[...][backwards])
    old, new = job.values_of(stacks_of(model)), target.values_of(stacks_of(moved))
    np.testing.assert_array_equal(new["zip"]["parameters"], old["zip"]["parameters"][backwards])


KERAS_OPTIMIZERS = {
    "average": lambda: keras.optimizers.Adam(0.1, use_ema=True, amsgrad=True, name="adam"),
    "accumulating": lambda: keras.optimizers.RMSprop(0.1, gradient_accumulation_steps=2),
    "scaling": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adagrad(0.1)),
}


@pytest.mark.parametrize(
    ("name", "kind"),
    [("average", "callback"), ("accumulating", "manager"), ("scaling", "callback")],
)
def test_keras_trains_on_after_a_new_vocabulary(tmp_path, name, kind):
    def build(rows):
        keras.backend.clear_session()
        ids = keras.Input((), dtype="int32")
        words = keras.layers.Embedding(rows, WIDTH, name="words")(ids)
        other = keras.layers.Embedding(ROWS, WIDTH, name="other")(ids * 0)
        model = keras.Model(ids, words * other)
        model.compile(KERAS_OPTIMIZERS[name](), "mse")
        model.optimizer.build(model.trainable_variables)
        return model

    def fit(model, ids):
        model.fit(ids, np.ones((len(ids), WIDTH)), 4, shuffle=False, verbose=0)
        return model.get_layer("words").get_weights()[0]

    model, ids = build(ROWS), np.arange(12)
    fit(model, ids)
    save(model, tmp_path / "in", kind)
    (flag,) = (flag for flag in reshard.inspect(tmp_path / "in").table_flags if "words=" in flag)
    edit = EDIT | {"table": shlex.split(flag)[1:]}
    assert reshard.convert(tmp_path / "in", tmp_path / "out", **edit).verification.ok
    moved = load(build(len(NEW_IDS)), tmp_path / "out", kind)
    new_rows = moved.get_layer("words").get_weights()[0][ROWS:]
    trained = fit(moved, ROWS - 1 - ids)
    unmoved = fit(load(build(ROWS), tmp_path / "in", kind), ids)
    np.testing.assert_allclose(trained[:ROWS], unmoved[::-1], rtol=1e-5)
    np.testing.assert_allclose(trained[ROWS:], new_rows, rtol=1e-5)


def test_a_plain_tables_momentum_crosses_from_linen_to_nnx(tmp_path):
    """NNX's Dropout has variables that Linen's has not, and that are no weights."""
    optimizer = optax.sgd(0.1, momentum=0.9)
    params = {"words": {"embedding": distinct((ROWS, WIDTH), "words")}}
    params["head"] = {"kernel": distinct((WIDTH, 2), "kernel"), "bias": distinct((1, 2), "bias")[0]}
    _, state = optimizer.update(jax.tree.map(lambda p: p * 3, params), optimizer.init(params))
    rngs = nnx.Rngs(0)
    model = nnx.Dict(
        words=nnx.Embed(ROWS, WIDTH, rngs=rngs),
        drop=nnx.Dropout(0.1, rngs=rngs),
        head=nnx.Linear(WIDTH, 2, rngs=rngs),
    )
    host = {"model": nnx.state(model)}
    host["optimizer"] = nnx.state(nnx.Optimizer(model, optimizer, wrt=nnx.Param))
    with ocp.StandardCheckpointer() as saver:
        saver.save(tmp_path / "linen", {"params": params, "opt_state": state, "step": jnp.array(1)})
        saver.save(tmp_path / "nnx", host)
    flags = {"table": TABLE["table"], "key": "model.words.embedding.value", "with_dense": True}
    report = reshard.convert(
        tmp_path / "linen",
        tmp_path / "out",
        into=tmp_path / "nnx",
        verify=True,
        strict=True,
        **flags,
    )
    assert report.verification.ok
    trace = restore(report.destination, host)["optimizer"]["opt_state"][0]["trace"]
    np.testing.assert_array_equal(
        trace["words"]["embedding"][...], state[0].trace["words"]["embedding"]
    )

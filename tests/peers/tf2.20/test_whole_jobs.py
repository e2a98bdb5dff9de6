"""Seeded jobs move by `convert` and by `register()`, and every variable is compared."""

import random

import numpy as np
import pytest
import tensorflow as tf

import reshard
from tests.support.recommender import OPTIMIZERS, SMALL, Run, Tower, legacy
from tests.support.values import assert_same

NAMES = ["user", "item", "zip", "ad", "e", "geo.city", "query/token", "Brand"]
TOPOLOGIES = [(3, 2), (3, 4), (4, 2), (5, 4), (6, 2)]


def random_towers(rng, optimizer):
    towers = {}
    for name in rng.sample(["query", "candidate", "context"], rng.randint(1, 3)):
        first, *rest = rng.sample(NAMES, rng.randint(4, 5))
        tables = {table: (rng.randint(SMALL + 1, 300), rng.choice([3, 8, 8])) for table in rest}
        tables[first] = rng.randint(1, 2 * SMALL), rng.choice([8, 12])
        towers[name] = Tower(tables, optimizer, partial=rng.random() < 0.3)
        optimizer = rng.choice(list(OPTIMIZERS))
    return towers


def target_flags(topology):
    if topology is None:
        return {"to": "unsharded"}
    return {"devices": topology[0], "cores_per_device": topology[1], "tf_version": tf.__version__}


def without_adapters(run):
    """Stock TensorFlow holds every embedding to the first one's layouts. This does not."""
    if len(run.towers) > 1:
        for embedding in run.embeddings.values():
            embedding._checkpoint_adapter = lambda path: None
    return run


def assert_same_job(actual, expected):
    found = actual.tables()
    for tower, tables in expected.tables().items():
        assert_same(found[tower], tables)
    for ours, theirs in zip(actual.dense_state(), expected.dense_state(), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), ours.name)


@pytest.mark.parametrize("seed", range(len(OPTIMIZERS) + 6))
def test_every_variable_arrives(tmp_path, seed):
    rng = random.Random(seed)
    towers = random_towers(rng, list(OPTIMIZERS)[-1 - seed % len(OPTIMIZERS)])
    # Each optimizer goes between two slices. The last seeds go to or from a CPU.
    ends = rng.sample(TOPOLOGIES, 2)
    if seed >= len(OPTIMIZERS):
        ends[rng.randrange(2)] = None
    source = Run(towers, ends[0]).build().fill(seed)
    prefix, built = source.save(tmp_path / "a"), rng.random() < 0.5

    report = reshard.convert(prefix, tmp_path / "b", verify=True, **target_flags(ends[1]))
    assert report.verification.ok
    converted = without_adapters(Run(towers, ends[1]))
    converted.restore(tmp_path / "b", built).assert_consumed()
    assert_same_job(converted, source)

    registered = Run(towers, ends[1])
    with reshard.register():
        registered.restore(prefix, not built).assert_consumed()
    assert_same_job(registered, source)


def move(route, prefix, run, built=False, **edits):
    if route == "register":
        with reshard.register(rename=edits.get("rename")):
            return run.restore(prefix, built)
    flags = target_flags(run.topology) | edits
    assert reshard.convert(prefix, f"{prefix}-moved", verify=True, **flags).verification.ok
    return without_adapters(run).restore(f"{prefix}-moved", built)


def assert_kept_rows_equal(moved, unmoved):
    towers = moved.tables()
    for tower, tables in unmoved.tables().items():
        for table, slots in tables.items():
            for slot, cells in slots.items():
                found = towers[tower][table][slot]
                assert np.isfinite(found).all()
                np.testing.assert_array_equal(found[: len(cells)], cells, f"{table}/{slot}")
    for ours, theirs in zip(moved.dense_state(), unmoved.dense_state(), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), ours.name)


def grown(towers):
    """The towers with 40 more rows in one table, and the flag that says so."""
    name, tower = next(iter(towers.items()))
    table, (rows, width) = next(iter(tower.tables.items()))
    path = f"model/towers/{name}" + "/_tpu_embedding" * (1 + tower.partial)
    bigger = tower.but(tables=tower.tables | {table: (rows + 40, width)})
    return towers | {name: bigger}, {"resize": {f"{path}:{table}": rows + 40}}


@pytest.mark.parametrize("route", ["convert", "register"])
@pytest.mark.parametrize("optimizer", ["keras Adagrad", "keras Adam", "keras Ftrl"])
def test_training_goes_on_after_a_trip_over_two_slices(tmp_path, route, optimizer):
    rng = random.Random(optimizer)
    towers = {n: t.but(optimizer=optimizer) for n, t in random_towers(rng, optimizer).items()}
    unmoved = Run(towers).build().train(range(3))
    prefix = unmoved.save(tmp_path / "cpu")
    for topology in rng.sample(TOPOLOGIES, 2):
        run = Run(towers, topology)
        move(route, prefix, run, built=rng.random() < 0.5)
        with run.strategy.scope():
            for keras_optimizer in run.optimizers.values():
                # A Keras optimizer makes its step counter and its rates at its first step.
                keras_optimizer._create_all_weights([])
        prefix = run.save(tmp_path / "x".join(map(str, topology)))
    bigger, edits = grown(towers)
    moved = Run(bigger)
    move(route, prefix, moved, **edits)
    assert_kept_rows_equal(moved.train(range(3, 6), towers), unmoved.train(range(3, 6)))


@pytest.mark.parametrize(
    ("route", "built"), [("convert", False), ("register", False), ("register", True)]
)
@pytest.mark.parametrize(
    ("optimizer", "trained_by"),
    [
        ("sgd", legacy.Adam),
        ("adagrad", legacy.Adagrad),
        ("tpu Adam", legacy.RMSprop),
        ("sgd", tf.keras.optimizers.Adam),
        ("tpu FTRL", tf.keras.optimizers.Adagrad),
    ],
)
def test_an_optimizer_that_the_layer_does_not_know(tmp_path, route, built, optimizer, trained_by):
    tables = {"user": (50, 8), "item": (50, 8), "zip": (31, 3)}
    towers = {"query": Tower(tables, optimizer, trained_by=trained_by)}
    unmoved = Run(towers).build().train(range(3))
    bigger, edits = grown(towers)
    moved = Run(bigger)
    status = move(route, unmoved.save(tmp_path / "a"), moved, built, **edits)
    assert_kept_rows_equal(moved.train(range(3, 6), towers), unmoved.train(range(3, 6)))
    status.assert_consumed()


TOWER = Tower({"user": (150, 5), "item": (100, 8), "zip": (70, 8), "wide": (33, 12)}, "keras Adam")


def test_a_table_with_two_optimizers_must_choose_one_for_sparsecore(tmp_path):
    towers = {"query": TOWER.but(optimizer="adagrad")}
    source = Run(towers).build().train(range(1))
    prefix, run = source.save(tmp_path / "a"), Run(towers, (3, 4))
    with pytest.raises(reshard.RefusedError, match=r"two optimizers.*--optimizer adagrad"):
        move("convert", prefix, run)
    move("convert", prefix, run, optimizer="adagrad").assert_existing_objects_matched()
    assert_same(run.tables()["query"], source.tables()["query"])


def test_a_keras_optimizers_slots_follow_every_edit(tmp_path):
    source = Run({"query": TOWER}, (3, 4)).build().fill("edits")
    order = np.random.default_rng(0).permutation(100)
    edits = {
        "drop": "zip",
        "rename": "user=account",
        "resize": "user=160",
        "row_map": {"item": order},
    }
    added = {"ad": (20, 8), "broad": (9, 24)}
    tables = {"account": (160, 5), "item": (100, 8), "wide": (33, 12)} | added
    run = Run({"query": TOWER.but(tables=tables)}, (5, 2))
    # The dense layers have another width now.
    run.checkpoint = tf.train.Checkpoint(
        model=tf.train.Checkpoint(towers=run.model.towers), optimizers=run.checkpoint.optimizers
    )
    status = move("convert", source.save(tmp_path / "a"), run, add=added, **edits)
    status.assert_nontrivial_match()
    old, new = source.tables()["query"], run.tables()["query"]
    assert_same({"t": new["wide"]}, {"t": old["wide"]})
    assert_same({"t": new["item"]}, {"t": {s: cells[order] for s, cells in old["item"].items()}})
    assert_same({"t": {s: cells[:150] for s, cells in new["account"].items()}}, {"t": old["user"]})
    assert not new["account"]["velocities"][150:].any()
    keys = [key for key, _ in tf.train.list_variables(str(tmp_path / "a-moved"))]
    assert sum("/broad/.OPTIMIZER_SLOT/optimizers/query/" in key for key in keys) == 2


@pytest.mark.parametrize("route", ["convert", "register"])
def test_another_keras_optimizer_takes_over(tmp_path, route):
    source = Run({"query": TOWER.but(optimizer="keras Adagrad")}, (3, 4)).build().fill("ftrl")
    run = Run({"query": TOWER.but(optimizer="keras Ftrl")}, (4, 2))
    status = move(route, source.save(tmp_path / "a"), run, optimizer="ftrl")
    if route == "convert":
        status.assert_consumed()
    old = source.tables()["query"]
    fresh = {t: s | {"linears": np.zeros_like(s["parameters"])} for t, s in old.items()}
    assert_same(run.tables()["query"], fresh)


@pytest.mark.parametrize("topology", [(3, 4), (4, 2)], ids=["same slice", "another slice"])
@pytest.mark.parametrize("route", ["into", "register"])
@pytest.mark.parametrize("kinds", [("keras Adam", "tpu Adam"), ("tpu Adam", "keras Adam")])
def test_slots_change_hands(tmp_path, route, kinds, topology):
    before, after = ({"query": TOWER.but(optimizer=kind)} for kind in kinds)
    source = Run(before, (3, 4)).build().fill("hands")
    prefix, run = source.save(tmp_path / "a"), Run(after, topology)
    if route == "into":
        host = Run(after, topology).build().save(tmp_path / "job")
        assert reshard.convert(prefix, tmp_path / "b", into=host, verify=True).verification.ok
        run.restore(tmp_path / "b", built=False).assert_consumed()
    else:
        move(route, prefix, run).assert_consumed()
    assert_same(run.tables()["query"], source.tables()["query"])


def test_a_keras_optimizers_slots_cross_formats_by_our_names(tmp_path):
    source = Run({"query": TOWER}, (3, 4)).build().fill("crossing")
    reshard.convert(source.save(tmp_path / "a"), tmp_path / "t.safetensors", format="safetensors")
    run = Run({"query": TOWER}, (4, 2))
    host = Run({"query": TOWER}, (4, 2)).build().save(tmp_path / "job")
    reshard.convert(tmp_path / "t.safetensors", tmp_path / "b", into=host)
    run.restore(tmp_path / "b", built=True).assert_consumed()
    assert_same(run.tables()["query"], source.tables()["query"])


def test_small_tables_are_shown_with_the_flag_that_takes_them(tmp_path, cli):
    tower = Tower(TOWER.tables | {"geo": (SMALL, 8)}, partial=True)
    source = Run({"query": tower}, (3, 4)).build().fill("small")
    prefix, key = source.save(tmp_path / "a"), "model/towers/query/_keras_embedding_layers/geo"
    assert f"--table geo={key}/embeddings" in cli("inspect", prefix)[1]
    weights, adam = source.dense_weights()[0], source.optimizers["dense"]
    with reshard.open(prefix, table=f"geo={key}/embeddings") as opened:
        table = opened.tables["geo"]
        np.testing.assert_array_equal(table[:], weights.numpy())
        np.testing.assert_array_equal(
            table.slots["momenta"][:], adam.get_slot(weights, "m").numpy()
        )

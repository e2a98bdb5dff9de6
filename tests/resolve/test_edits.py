"""The real classes restore each edited checkpoint into the model changed to match."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import reshard
from reshard.errors import RefusedError
from tests.support.tf_job import TABLES, Job
from tests.support.values import assert_same, read_values

TARGET = Job(3, 2)
SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"


@pytest.fixture
def edit(saved, tmp_path):
    """Converts with edits, verifies with the same, and restores into the changed job."""

    def run(job, source=saved[0], **edits):
        report = reshard.convert(source, tmp_path / "b", to="v6e-3", verify=True, **edits)
        assert report.verification.ok
        assert reshard.verify(source, tmp_path / "b", **edits).ok
        assert not reshard.verify(source, tmp_path / "b").ok
        return job.restore(tmp_path / "b"), " ".join(report.changes)

    return run


def grown(slots, rows, **fills):
    return {
        slot: np.concatenate([cells, np.full((rows, cells.shape[1]), fills[slot], np.float32)])
        for slot, cells in slots.items()
    }


def test_resize_both_ways(saved, edit):
    job = TARGET.but(tables=TABLES | {"user": (1000, 5), "zip": (13, 8)})
    found, changes = edit(job, resize={"user": "1k", "zip": 13}, init="zeros")
    old = saved[1]
    shrunk = {slot: cells[:13] for slot, cells in old["zip"].items()}
    user = grown(old["user"], 850, parameters=0, accumulators=0.1)
    assert_same(found, old | {"user": user, "zip": shrunk})
    assert "Added 850 rows" in changes
    assert "Dropped the last 57 rows" in changes


def test_rename_drop_and_add(saved, edit):
    tables = {"viewer": (150, 5), "zip": (100, 8), "item": (70, 8), "ad": (60, 7)}
    renames = {"user": "viewer", "item": "zip", "zip": "item"}
    edits = {"rename": renames, "drop": ["wide"], "add": ["ad=60x7"], "init": "zeros"}
    found, changes = edit(TARGET.but(tables=tables), slot_init={"accumulators": 0.25}, **edits)
    empty = dict.fromkeys(("parameters", "accumulators"), np.zeros((0, 7), np.float32))
    fresh = grown(empty, 60, parameters=0, accumulators=0.25)
    assert_same(found, {new: saved[1][old] for old, new in renames.items()} | {"ad": fresh})
    for words in ("Dropped table 'wide'", "Added table 'ad'", "Renamed table 'user'"):
        assert words in changes


def test_new_rows_from_the_mean(saved, edit):
    job = TARGET.but(tables=TABLES | {"item": (103, 8)})
    found, _ = edit(job, resize="item=103", init="mean")
    mean = saved[1]["item"]["parameters"].mean(axis=0, dtype=np.float64)
    item = grown(saved[1]["item"], 3, parameters=mean, accumulators=0.1)
    assert_same(found, saved[1] | {"item": item})


@pytest.mark.parametrize(("init", "deviation"), [(None, None), ("normal:0.02", 0.02)])
def test_random_rows_have_the_right_spread(saved, edit, init, deviation):
    job = TARGET.but(tables=TABLES | {"item": (20_100, 8)})
    cells = edit(job, resize="item=20_100", init=init)[0]["item"]["parameters"][100:]
    if init:
        reference = tf.random.normal(cells.shape, stddev=deviation, seed=1).numpy()
    else:
        reference = job.features()[1].table.initializer(cells.shape).numpy()
        assert np.abs(cells).max() == pytest.approx(np.abs(reference).max(), rel=0.01)
    quantiles = [np.quantile(c, [0.01, 0.2, 0.5, 0.8, 0.99]) for c in (cells, reference)]
    np.testing.assert_allclose(*quantiles, atol=0.05 * reference.std())
    assert len(np.unique(cells)) > 0.98 * cells.size


def test_random_rows_depend_on_the_seed_alone(saved, tmp_path):
    def rows(name, **options):
        reshard.convert(saved[0], tmp_path / name, resize="item=9000", **options)
        return read_values(tmp_path / name)["item"]["parameters"][100:]

    first = rows("a", to="v6e-3", seed=5, workers=1)
    assert np.array_equal(first, rows("b", to="v5p-14", seed=5, workers=3, memory="64k"))
    assert np.array_equal(first, rows("c", to="unsharded", seed=5))
    assert (first != rows("d", to="v6e-3", seed=6)).mean() > 0.99


@pytest.mark.parametrize("dtype", [np.int64, np.int16])
def test_row_map(saved, edit, tmp_path, dtype):
    ids = np.random.default_rng(0).integers(-1, 150, 400).astype(dtype)
    ids[[0, 399]] = -1
    np.save(tmp_path / "map.npy", ids)
    job = TARGET.but(tables=TABLES | {"user": (405, 5)})
    edits = {"row_map": f"user={tmp_path}/map.npy", "resize": "user=405", "init": "zeros"}
    with_blank = grown(saved[1]["user"], 1, parameters=0, accumulators=0.1)
    user = {slot: cells[[*ids, *[-1] * 5]] for slot, cells in with_blank.items()}
    assert_same(edit(job, **edits)[0], saved[1] | {"user": user})


def test_row_map_on_a_table_larger_than_memory(tmp_path):
    values = Job(5, 2, {"big": (40_000, 16)}).save(tmp_path / "a")
    ids = np.random.default_rng(0).permutation(40_000)
    reshard.convert(tmp_path / "a", tmp_path / "b", to="v6e-3", row_map={"big": ids}, memory="256k")
    found = Job(3, 2, {"big": (40_000, 16)}).restore(tmp_path / "b")
    assert_same(found, {"big": {slot: cells[ids] for slot, cells in values["big"].items()}})


@pytest.mark.parametrize(
    ("old", "new", "kept", "fresh"),
    [
        ("adagrad", "ftrl", ["accumulators"], {"linears": 0}),
        ("adagrad", "adam", [], {"momenta": 0, "velocities": 0}),
        ("adagrad", "adagrad_momentum", ["accumulators"], {"momenta": 0}),
        ("adam", "adagrad_momentum", [], {"accumulators": 0, "momenta": 0}),
        ("ftrl", "adagrad", ["accumulators"], {}),
        ("sgd", "adagrad", [], {"accumulators": 0.1}),
        ("adam", "sgd", [], {}),
    ],
)
def test_another_optimizer(edit, tmp_path, old, new, kept, fresh):
    values = Job(optimizer=old).save(tmp_path / "a")
    found, changes = edit(TARGET.but(optimizer=new), tmp_path / "a", optimizer=new)
    expected = {
        table: {slot: slots[slot] for slot in ("parameters", *kept)}
        | {slot: np.full_like(slots["parameters"], value) for slot, value in fresh.items()}
        for table, slots in values.items()
    }
    assert_same(found, expected)
    for slot in values["user"].keys() - {"parameters", *kept}:
        assert f"Dropped slot {slot!r} of table 'user'" in changes


def test_an_export_without_slots(saved, tmp_path):
    reshard.convert(saved[0], tmp_path / "b", to="unsharded", drop_slots=True)
    expected = {table: {"parameters": slots["parameters"]} for table, slots in saved[1].items()}
    assert_same(Job(None, optimizer=None).restore(tmp_path / "b"), expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_casts_round_as_tensorflow_does(saved, tmp_path, dtype):
    report = reshard.convert(saved[0], tmp_path / "b", to="unsharded", dtype=dtype, verify=True)
    assert report.verification.ok
    for table, slots in saved[1].items():
        found = tf.train.load_variable(str(tmp_path / "b"), f"embedding/{table}{SUFFIX}")
        assert found.tobytes() == tf.cast(slots["parameters"], dtype).numpy().tobytes()


def test_overflow_in_a_cast_is_refused(tmp_path):
    tf.train.Checkpoint(w=tf.Variable([[1.0, np.inf], [7e4, 2.0]])).write(str(tmp_path / "a"))
    with pytest.raises(RefusedError, match=r"70000\.0 would overflow"):
        reshard.convert(tmp_path / "a", tmp_path / "out/b", table="t=w", dtype="float16")
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"drop": "usr"}, "Did you mean 'user'"),
        ({"drop": list(TABLES)}, "no table"),
        ({"drop": "user", "resize": "user=5"}, "also dropped"),
        ({"rename": "user=item"}, "would be named 'item'"),
        ({"add": "user=5x5"}, "would be named 'user'"),
        ({"add": "new=5"}, "ROWSxWIDTH"),
        ({"resize": "user"}, "T=ROWS"),
        ({"resize": "user=0"}, "at least 1"),
        ({"resize": ["user=5", "user=6"]}, "twice"),
        ({"row_map": {"user": [0, 150]}}, "names row 150"),
        ({"row_map": {"user": [0, -2]}}, "holds -2"),
        ({"row_map": {"user": [0.5]}}, "integers"),
        ({"row_map": "user=absent.npy"}, "no file"),
        ({"row_map": {"user": __file__}}, "numpy.save"),
        ({"optimizer": "adgrad"}, "Did you mean 'adagrad'"),
        ({"dtype": "float16"}, "for exports"),
        ({"init": "uniform"}, "--init"),
        ({"slot_init": "accumulator=1"}, "Did you mean 'accumulators'"),
        ({"slot_init": "accumulators=nan"}, "finite"),
        ({"stack": "user,wide"}, "same padded width"),
    ],
)
def test_bad_edits_are_refused_and_nothing_is_written(saved, tmp_path, edits, message):
    with pytest.raises(RefusedError, match=message):
        reshard.convert(saved[0], tmp_path / "b", to="v6e-3", **edits)
    assert not list(tmp_path.iterdir())

"""NumPy, on the logical tables, judges the statistics and the differences."""

import json
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import reshard
from reshard.errors import DamagedError, RefusedError
from tests.support.tf_job import Job, assign, build
from tests.support.values import read_values

JOB = Job(tables={"user": (3001, 5), "item": (1000, 8), "zip": (70, 8), "wide": (33, 12)})
SCALES = {"user": 1, "item": 1e-30, "zip": 1e30, "wide": 0}


def save(job, values, prefix):
    embedding = build(job.embedding())
    assign(embedding, values)
    tf.train.Checkpoint(embedding=embedding).write(str(prefix))
    return prefix


@pytest.fixture(scope="module")
def before(tmp_path_factory):
    """Two rows in three are trained, and a few cells are not finite."""
    rng, values = np.random.default_rng(0), {}
    for name, shape in JOB.tables.items():
        accumulators = np.full(shape, 0.1, np.float32)
        trained = np.flatnonzero(np.arange(shape[0]) % 3)
        accumulators[trained, rng.integers(shape[1], size=len(trained))] += 0.5
        weights = (rng.normal(size=shape) * SCALES[name]).astype(np.float32)
        values[name] = {"parameters": weights, "accumulators": accumulators}
    values["user"]["parameters"][[2999, 17, 400, 401, 1200, 33, 34], 2] = np.nan
    values["user"]["parameters"][3000, :2] = np.inf, -np.inf
    values["zip"]["accumulators"][4, 7] = np.inf
    return save(JOB, values, tmp_path_factory.mktemp("before") / "ckpt"), values


@pytest.fixture(scope="module")
def after(before, tmp_path_factory):
    """On other cores, with some rows moved."""
    rng = np.random.default_rng(1)
    values = {t: {s: cells.copy() for s, cells in slots.items()} for t, slots in before[1].items()}
    for name in ("user", "item", "zip"):
        for slot, cells in values[name].items():
            rows = rng.choice(len(cells), len(cells) // 7, replace=False)
            scale = SCALES[name] if slot == "parameters" else 1
            cells[rows, 1:] += rng.normal(size=(len(rows), cells.shape[1] - 1)) * scale
    values["user"]["parameters"][[5, 17], 2] = np.nan, 1
    prefix = tmp_path_factory.mktemp("after") / "ckpt"
    return save(JOB.but(devices=3, cores=2), values, prefix), values


def assert_stats(found, cells):
    finite = cells[np.isfinite(cells)].astype(np.float64)
    for kind, marked in ("nan", np.isnan(cells)), ("inf", np.isinf(cells)):
        assert getattr(found, kind) == marked.sum()
        assert getattr(found, f"{kind}_rows") == np.flatnonzero(marked.any(axis=1))[:5].tolist()
    assert found.rms == pytest.approx(np.sqrt(np.mean(finite**2)), rel=1e-6, abs=0)
    assert (found.min, found.max) == (finite.min(), finite.max())


def assert_change(found, old, new, top=5):
    old, new = old.astype(np.float64), new.astype(np.float64)
    differs = (old != new) & ~(np.isnan(old) & np.isnan(new))
    finite = np.isfinite(old) & np.isfinite(new)
    old, new = np.where(finite, old, 0), np.where(finite, new, 0)
    distances = np.linalg.norm(new - old, axis=1)
    assert found.rows_changed == differs.any(axis=1).sum()
    assert found.not_finite_changes == (differs & ~finite).sum()
    assert found.max_abs_change == pytest.approx(abs(new - old).max(), rel=1e-6, abs=0)
    relative = np.linalg.norm(distances) / (np.linalg.norm(old) or 1)
    assert found.relative_change == pytest.approx(relative, rel=1e-5, abs=0)
    most = [row for row in np.argsort(-distances, kind="stable")[:top] if distances[row]]
    assert [moved.row for moved in found.moved_most] == most


@pytest.mark.parametrize("memory", [None, "64KiB"])
def test_statistics(before, memory):
    report = reshard.inspect(before[0], stats=True, memory=memory)
    for table in report.tables:
        values = before[1][table.name]
        assert_stats(table.stats, values["parameters"])
        assert_stats(table.stats.slots["accumulators"], values["accumulators"])
        assert table.stats.untouched_rows == len(values["parameters"][::3])
    assert report.warnings[0] == "Table 'user' has 7 NaN cells, first in rows 17, 33, 34, 400, 401."


@pytest.mark.parametrize("name, dtype", [("a.safetensors", "bfloat16"), ("a.pt", "float16")])
def test_an_export_warns_of_what_is_not_finite(before, tmp_path, name, dtype):
    report = reshard.convert(before[0], tmp_path / name, dtype=dtype, drop_slots=True, drop="zip")
    values = {t: slots["parameters"] for t, slots in read_values(tmp_path / name).items()}
    for table in reshard.inspect(tmp_path / name, stats=True).tables:
        cells = values[table.name].astype(np.float32)
        lost = np.count_nonzero(~np.isfinite(cells))
        warned = [line for line in report.warnings if f"table {table.name!r}" in line]
        assert [f"has {lost} values that are not finite" in line for line in warned] == [
            True
        ] * bool(lost)
        assert (table.stats.nan + table.stats.inf, table.stats.untouched_rows) == (lost, None)
    (change,) = reshard.diff(before[0], tmp_path / name, only="us*").tables
    assert_change(change, before[1]["user"]["parameters"], values["user"])


@pytest.mark.parametrize(
    "optimizer, slot, first, untouched",
    [("adam", "velocities", 0, 7), ("adagrad", "accumulators", 0.37, None)],
)
def test_untouched_rows_are_counted_only_where_a_slot_shows_them(
    tmp_path, optimizer, slot, first, untouched
):
    job = Job(devices=None, tables={"user": (20, 4)}, optimizer=optimizer)
    values = job.filled()[1]
    values["user"][slot] += 1
    values["user"][slot][:7] = first
    (table,) = reshard.inspect(save(job, values, tmp_path / "ckpt"), stats=True).tables
    assert table.stats.untouched_rows == untouched


@pytest.mark.parametrize("format", ["tf", "orbax", "dcp"])
def test_differences_across_layouts_and_formats(before, after, tmp_path, format):
    path = after[0]
    if format != "tf":
        to = "v5p-16" if format == "orbax" else "unsharded"
        path = reshard.convert(path, tmp_path / "b", format=format, to=to).destination
    report = reshard.diff(before[0], path, memory="256KiB")
    assert not report.equal and len(report.tables) == 4
    for table in report.tables:
        old, new = before[1][table.name], after[1][table.name]
        assert_change(table, old["parameters"], new["parameters"])
        assert_change(table.slots["accumulators"], old["accumulators"], new["accumulators"])


@pytest.mark.parametrize("top", [0, 40, 5000])
def test_any_number_of_the_rows_that_moved_most(before, after, top):
    (user,) = reshard.diff(before[0], after[0], only="user", top=top, memory="256KiB").tables
    assert_change(user, before[1]["user"]["parameters"], after[1]["user"]["parameters"], top)


def test_rows_that_small_gradients_trained_are_not_claimed_to_be_untouched(cli, tmp_path):
    job = Job(devices=None, tables={"user": (100, 4)})
    values = job.filled()[1]
    values["user"]["accumulators"][:] = 0.1
    first = save(job, values, tmp_path / "ckpt-0")
    gradients = np.float32([1e-1] * 6 + [1e-5] * 81 + [0] * 13)[:, None]
    values["user"]["accumulators"] += gradients**2
    values["user"]["parameters"] *= 1 + gradients
    trained = save(job, values, tmp_path / "ckpt-1")
    report = reshard.inspect(trained, stats=True)
    assert report.tables[0].stats.untouched_rows == 94
    assert [remark.code for remark in report.remarks] == ["untouched-bound"]
    output = cli("inspect", trained, "--stats")[1]
    assert all(words in output for words in ("at most", "upper bound", "checkpoint diff"))
    assert reshard.diff(first, trained).tables[0].rows_changed == 87


def save_with_dense(dense, prefix):
    embedding = build(Job(devices=None, tables={"user": (20, 4)}).embedding())
    assign(embedding, Job(devices=None, tables={"user": (20, 4)}).filled()[1])
    variables = {name: tf.Variable(cells) for name, cells in dense.items()}
    tf.train.Checkpoint(embedding=embedding, **variables).write(str(prefix))
    return prefix


def test_dense_tensors_of_any_rank(cli, tmp_path):
    rng = np.random.default_rng(2)
    shapes = {"scalar": (), "bias": (7,), "kernel": (900, 33), "filter": (3, 5, 2, 4)}
    shapes |= {"logits": (1, 70_001)}
    old = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    old |= {"half": np.float16([1, 2])}
    new = {
        name: np.array(cells * rng.uniform(1, 2, cells.shape), cells.dtype)
        for name, cells in old.items()
    }
    new["bias"], new["filter"][2, 1, 1, 3], new["logits"][0, -1] = old["bias"], np.nan, np.inf
    rest = {"count": np.int64(3), "text": "a", "empty": np.zeros((0, 3), np.float32)}
    a = save_with_dense(old | rest | {"gone": 1.0}, tmp_path / "a")
    b = save_with_dense(new | rest, tmp_path / "b")

    report = reshard.inspect(b, stats=True, memory="1MiB")
    found = {tensor.key.split("/")[0]: tensor.stats for tensor in report.tensors if tensor.stats}
    assert found.keys() == new.keys()
    for name, stats in found.items():
        finite = new[name][np.isfinite(new[name])].astype(np.float64)
        assert (stats.nan, stats.inf) == (name == "filter", name == "logits")
        assert (stats.min, stats.max) == (finite.min(), finite.max())
        assert stats.rms == pytest.approx(np.sqrt(np.mean(finite**2)), rel=1e-6)
    assert cli("inspect", b, "--stats", "--strict")[0] == 1
    assert cli("inspect", b, "--stats", "--strict", "--only", "user")[0] == 0

    report = reshard.diff(a, b, memory="1MiB")
    found = {tensor.key.split("/")[0]: tensor for tensor in report.tensors}
    assert found.keys() == new.keys()
    for name, change in found.items():
        finite = np.isfinite(new[name])
        before, after = old[name][finite].astype(float), new[name][finite].astype(float)
        relative = np.linalg.norm(after - before) / np.linalg.norm(before)
        assert change.relative_change == pytest.approx(relative, rel=1e-5, abs=0)
        assert change.not_finite_changes == change.not_finite == (~finite).sum()
    about = [(remark.code, remark.tensors[0].split("/")[0]) for remark in report.remarks]
    assert about.pop()[0] == "dense-differs"
    assert about == [
        ("not-compared", "gone"),
        ("not-finite", "filter"),
        ("not-finite", "logits"),
    ]
    status, output, _ = cli("diff", a, b)
    assert status == 0 and "Equal tables: " in output and "5 of 6 other tensors changed" in output
    assert cli("diff", a, b, "--strict", "--allow", "not-compared")[0] == 1


def test_a_difference_in_dense_tensors_alone_is_said_and_fails_a_gate(cli, tmp_path):
    a, b = (save_with_dense({"same": 1.0, "bias": n}, tmp_path / str(n)) for n in (1.0, 2.0))
    (remark,) = reshard.diff(a, b).remarks
    assert remark.code == "dense-differs"
    assert [key.split("/")[0] for key in remark.tensors] == ["bias"]
    assert [cli("diff", a, b)[0], cli("diff", a, b, "--strict")[0]] == [0, 1]
    assert cli("diff", a, a, "--strict")[0] == 0


def test_tables_that_came_went_grew_or_were_renamed(before, cli, tmp_path):
    edits = {"drop": "zip", "add": "new=9x8", "resize": "user=4000", "rename": "item=product"}
    reshard.convert(before[0], tmp_path / "b", to="v6e-4", **edits)
    words = "diff", before[0], tmp_path / "b", "--rename", "item=product"
    status, output, _ = cli(*words, "--json")
    report = json.loads(output)
    assert (status, report["only_in_a"], report["only_in_b"]) == (1, ["zip"], ["new"])
    assert {t["name"]: t["rows_changed"] for t in report["tables"]} == {
        "item": 0,
        "user": 0,
        "wide": 0,
    }
    assert "'user' went from 3,001 x 5 to 4,000 x 5" in cli(*words)[1]
    assert cli(*words, "--only", "item,wide")[0] == 0
    with pytest.raises(RefusedError, match="--rename OLD=NEW"):
        reshard.diff(before[0], tmp_path / "b", only="item")


def test_the_terminal_and_strict_json(before, after, cli):
    status, output, errors = cli("inspect", before[0], "--stats", "--only", "user,zip")
    assert status == 0 and "7 (from row 17)" in output and "1,001 (33.4%)" in output
    assert "Slot 'accumulators' of table 'zip' has 1 infinite cell, first in row 4." in errors
    assert "and 2 not finite" in cli("diff", before[0], after[0])[1]
    for words in ("inspect", before[0], "--stats"), ("diff", before[0], after[0]):
        json.loads(cli(*words, "--json")[1], parse_constant=pytest.fail)


def test_other_processes_give_the_same_reports(before, after):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        stats = reshard.inspect(before[0], stats=True, executor=executor)
        changes = reshard.diff(before[0], after[0], executor=executor)
    assert stats == reshard.inspect(before[0], stats=True, workers=1)
    assert changes == reshard.diff(before[0], after[0], workers=1)


def test_damage_is_not_taken_for_a_change(before, tmp_path):
    shutil.copytree(before[0].parent, tmp_path / "copy")
    (data,) = (tmp_path / "copy").glob("*.data-*")
    cell = before[1]["user"]["parameters"][0, 0].tobytes()
    data.write_bytes(data.read_bytes().replace(cell, bytes(4)))
    with pytest.raises(DamagedError):
        reshard.diff(before[0], tmp_path / "copy/ckpt")
    with pytest.raises(DamagedError):
        reshard.inspect(tmp_path / "copy/ckpt", stats=True)

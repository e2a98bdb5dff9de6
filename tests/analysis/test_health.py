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


def assert_change(found, old, new):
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
    most = [row for row in np.argsort(-distances, kind="stable")[:5] if distances[row]]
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

"""Conversions and their options. tests/peers/jax has the real library load the results."""

import multiprocessing
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import reshard
from reshard import formats
from reshard.errors import RefusedError
from reshard.model.history import History
from tests.formats.orbax.fixtures import FIXTURE, STEP, VALUES, layouts_file, open_array
from tests.support.files import contents
from tests.support.samples import sample
from tests.support.stores import bucket  # noqa: F401
from tests.support.tf_job import Job
from tests.support.values import assert_same, load_npz, read_values


def test_other_items_are_copied_and_the_result_is_deterministic(tmp_path):
    for name in "ab":
        reshard.convert(STEP, tmp_path / name, to="v6e-8")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert contents(tmp_path / "a/7/optimizer") == contents(STEP / "optimizer")
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["7"]


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("orbax-0.4-manager/run", "default/params.embedding"),
        ("orbax-aggregated/ckpt", "params.embedding"),
    ],
)
def test_samples_from_older_orbax(tmp_path, name, key):
    source = sample(f"ordinary/{name}")
    (expected,) = np.load(source.with_name("expected.npz")).values()
    reshard.convert(source, tmp_path / "ckpt", format="tf", to="v5p-8", table={"t": key})
    assert_same(read_values(tmp_path / "ckpt"), {"t": {"parameters": expected}})


def test_without_a_spec_no_core_count_is_guessed(cli, tmp_path):
    source, out = FIXTURE / "zarr3", tmp_path / "out"
    status, _, errors = cli("convert", source, out, "--to", "v6e-8")
    assert status == 2
    assert "devices: 3" in errors
    assert "cores_per_device: CORES" in errors
    # The same cores, and so the same shapes, but other rotations.
    with pytest.raises(RefusedError, match="from 3 devices"):
        reshard.open(source, source_layouts=layouts_file(tmp_path, 2, 3))
    reshard.convert(source, out, to="v6e-8", source_layouts=layouts_file(tmp_path))
    assert_same(read_values(out), VALUES)


@pytest.mark.parametrize(
    ("options", "embedding"),
    [({"key": "model/tower/lookup"}, "model/tower/lookup"), ({"key": "sparse"}, "model/sparse")],
)
def test_key_moves_the_layer(tmp_path, options, embedding):
    report = reshard.convert(STEP, tmp_path, to="v6e-8", verify=True, **options)
    assert report.verification.ok
    assert {stack.embedding for stack in report.stacks_after} == {embedding}
    assert_same(read_values(tmp_path), VALUES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": "model/dense/bias/value"}, "something else"),
        ({"key": "../up"}, "give the item"),
        ({"key": "embedding_spec/layer"}, "not a tree"),
        ({"rename": {"wide": "a/../../b"}}, "cannot store"),
        ({"tf_version": "2.21"}, "is for TensorFlow"),
        ({"stack": ["user,wide"]}, "cannot share"),
    ],
)
def test_refusals(tmp_path, options, message):
    with pytest.raises(RefusedError, match=message):
        reshard.convert(STEP, tmp_path / "out", to="v6e-8", **options)
    assert not (tmp_path / "out").exists()


def test_a_row_map_and_a_cast(tmp_path):
    rows = np.array([49, 0, 7])
    reshard.convert(STEP, tmp_path, to="unsharded", row_map={"user": rows}, dtype="bfloat16")
    stored = read_values(tmp_path)["user"]["parameters"]
    assert stored.dtype.name == "bfloat16"
    np.testing.assert_array_equal(stored, VALUES["user"]["parameters"][rows].astype(stored.dtype))


def test_nothing_imports_jax_or_tensorflow(tmp_path):
    script = (
        "import sys, reshard; reshard.convert(*sys.argv[1:], to='v6e-8');"
        "sys.exit(bool({'jax', 'orbax', 'tensorflow'} & sys.modules.keys()))"
    )
    subprocess.run([sys.executable, "-c", script, STEP, tmp_path], check=True)


@pytest.mark.parametrize(
    ("bucket", "source"),
    [("gs", "manager/7"), ("s3", "manager/7"), ("s3", "zarr3")],
    indirect=["bucket"],
)
@pytest.mark.slow
def test_object_stores(bucket, tmp_path, source):  # noqa: F811
    url = bucket.upload(FIXTURE / source, source)
    options = {"source_layouts": layouts_file(tmp_path)}
    report = reshard.convert(url, f"{bucket.url}/out", to="v6e-4", **options)
    assert_same(read_values(f"{bucket.url}/out"), VALUES)
    assert reshard.verify(FIXTURE / source, bucket.download("out", tmp_path / "out"), **options).ok
    key = report.destination.removeprefix(f"{bucket.url}/")
    bucket.put(f"out/.{key[-1]}.reshard/journal/x", b"x")
    bucket.delete(f"{key}/commit_success.txt")
    with pytest.raises(RefusedError, match="saved to the end"):
        reshard.open(f"{bucket.url}/out")


@pytest.mark.parametrize("name", ["shakespeare_2x2x2", "stacked_adam"])
def test_samples(tmp_path, name):
    source = sample(f"jax/{name}")
    stored = load_npz(source / "expected.npz")
    dense = {
        f"{item}/{k}": v for item in ("model", "optimizer") for k, v in stored.pop(item, {}).items()
    }
    slots = {"table": "parameters", "momentum": "momenta", "velocity": "velocities"}
    expected = {t: {slots[slot]: cells for slot, cells in stored[t].items()} for t in stored}
    for to in ("v5p-8", "v6e-16"):
        assert reshard.convert(source, tmp_path / to, to=to, verify=True).verification.ok
        assert_same(read_values(tmp_path / to), expected)
        (step,) = (tmp_path / to).iterdir()
        for key, cells in dense.items():
            item, name = key.split("/")
            np.testing.assert_array_equal(open_array(step / item, name).read().result(), cells)
    reshard.convert(source, tmp_path / "tf/ckpt", format="tf", to="v5p-8", batch_size=16)
    tables = {table: expected[table]["parameters"].shape for table in sorted(expected)}
    assert_same(Job(tables=tables, optimizer="adam").restore(tmp_path / "tf/ckpt"), expected)


def test_two_tensorflow_embeddings_with_the_same_tables(tmp_path):
    job = Job(3, 2, learning_rates={"zip": 0.5})
    other, other_values = job.filled(seed=1)
    values = job.save(tmp_path / "tf/ckpt", other=other)
    report = reshard.convert(tmp_path / "tf", tmp_path / "jax", format="orbax", to="v6e-4")
    assert {stack.name for stack in report.stacks_after} == {"item_user", "wide", "zip"}
    reshard.convert(tmp_path / "jax", tmp_path / "again", to="v5p-8", embedding="model/other")
    expected = {f"model/embedding:{table}": slots for table, slots in values.items()}
    expected |= {f"model/other:{table}": slots for table, slots in other_values.items()}
    assert_same(read_values(tmp_path / "again"), expected)


def test_tasks_can_run_in_other_processes(tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        reshard.convert(STEP, tmp_path, to="v6e-8", executor=executor)
    assert_same(read_values(tmp_path), VALUES)


@pytest.mark.parametrize(("step", "name"), [(None, "ckpt-7"), (9, "ckpt-9")])
def test_tensorflow_gets_the_step(tmp_path, step, name):
    report = reshard.convert(STEP, tmp_path, format="tf", to="v6e-4", step=step)
    assert report.destination == str(tmp_path / name)


def test_an_unknown_array_in_a_stack_is_not_left_in_its_old_order(tmp_path):
    source = shutil.copytree(FIXTURE / "zarr3", tmp_path / "in")
    (slot,) = source.glob("*.slot.accumulator")
    slot.rename(str(slot).replace(".slot.", ".other."))
    metadata = source / "_METADATA"
    text = metadata.read_text().replace("'slot', 'accumulator'", "'other', 'accumulator'")
    metadata.write_text(text.replace('"slot"', '"other"', 1))
    with pytest.raises(RefusedError, match=r"other\.accumulator.*neither its table nor a slot"):
        reshard.open(source, source_layouts=layouts_file(tmp_path))


def test_the_history_note_is_replaced_and_is_no_tensor(tmp_path):
    first = reshard.convert(STEP, tmp_path / "première", to="v6e-4").destination
    for overwrite in (False, True):
        second = reshard.convert(first, tmp_path / "b", to="v6e-8", overwrite=overwrite).destination
    result = formats.read(second)
    assert History.of(result).origins[-1].source == first
    assert result.others.keys() == formats.read(str(STEP)).others.keys()


def test_messages_about_the_host_name_its_flag(tmp_path):
    for layouts in (None, layouts_file(tmp_path, 2, 3)):
        with pytest.raises(RefusedError, match="--layouts") as refusal:
            reshard.convert(STEP, tmp_path / "out", into=FIXTURE / "zarr3", layouts=layouts)
        assert "--source-layouts" not in str(refusal.value)

import json
import math
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import reshard
from reshard import storage
from reshard.analysis import counting
from reshard.errors import DamagedError, RefusedError
from reshard.layout.topology import parse_slice
from tests.support.ids import as_lists, skewed_ids
from tests.support.tf_job import TABLES

# Five such tables with Adagrad take 205 GB, as in Criteo's model.
CRITEO = [word for index in range(5) for word in ("--add", f"big{index}=40Mx128")]


@pytest.fixture
def ids():
    rng = np.random.default_rng(0)
    return {name: skewed_ids(rng, 330, rows) for name, (rows, _) in TABLES.items()}


@pytest.fixture
def fit(saved, tmp_path):
    """Gives the report for these arrays on a v5p-8, where a batch has 64 samples."""

    def run(arrays, to="v5p-8", **options):
        np.savez(tmp_path / "ids.npz", **arrays)
        return reshard.fit(saved[0], to, ids=tmp_path / "ids.npz", **options)

    return run


@pytest.mark.parametrize(
    "shape, name", [("v6e-4x4", "v6e-16"), ("V5P 2x2x1", "v5p-8"), ("tpu7x-2x2x2", "tpu7x-16")]
)
def test_a_slice_by_its_shape(shape, name):
    assert (parse_slice(shape), parse_slice(shape).name) == (parse_slice(name), name)


@pytest.mark.parametrize("shape", ["v5p-4x4", "v6e-2x2x2", "v6e-0x4"])
def test_a_shape_that_no_slice_has(shape):
    with pytest.raises(RefusedError, match="counts chips along"):
        parse_slice(shape)


def test_memory_side_by_side(saved, cli, tmp_path):
    words = "--to", "v6e-4", "--to", "v6e-2x4,tpu7x-8", *CRITEO, "--json"
    status, output, errors = cli("fit", saved[0], *words)
    report = json.loads(output)
    found = [(t["slice"], t["too_large"], t["hbm_bytes"] // 10**9) for t in report["targets"]]
    assert (status, found) == (
        0,
        [("v6e-4", True, 34), ("v6e-8", False, 34), ("tpu7x-8", False, 103)],
    )
    assert report["smallest_slices"] == {"v5p": "v5p-8", "v6e": "v6e-8", "tpu7x": "tpu7x-8"}
    assert "do not fit on v6e-4" in errors and "allow is v6e-8" in errors
    words = "convert", saved[0], tmp_path / "b", *CRITEO, "--dry-run", "--json", "--to"
    plan = json.loads(cli(*words, "v6e-4")[1])
    assert any("do not fit on v6e-4" in line for line in plan["warnings"])
    planned = sum(stack["bytes_per_device"] for stack in plan["stacks_after"])
    assert planned == report["targets"][0]["bytes_per_device"]
    assert "do not fit" not in cli(*words, "v6e-8")[2]


def test_with_no_target_it_shows_the_smallest_slices(saved, cli):
    status, output, _ = cli("fit", saved[0], *CRITEO)
    assert (status, output.splitlines()[2].split()) == (0, ["v5p-8", "v6e-8", "tpu7x-8"])
    assert "never that a job does" in output


def test_it_reads_no_rows(saved, tmp_path):
    for file in saved[0].parent.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (data,) = tmp_path.glob("*.data-*")
    cell = saved[1]["user"]["parameters"][0, 0].tobytes()
    data.write_bytes(data.read_bytes().replace(cell, bytes(4)))
    with pytest.raises(DamagedError):
        reshard.verify(tmp_path / saved[0].name)
    assert not reshard.fit(tmp_path / saved[0].name, "v5p-8").targets[0].too_large


def test_a_core_count_that_the_libraries_refuse(saved):
    report = reshard.fit(saved[0], ["v5p-384", "v5p-256"])
    assert [target.cores_refused for target in report.targets] == [True, False]
    assert ["not a power of two" in line for line in report.warnings] == [True]


def test_plain_tables_are_fitted_to_a_job(saved, tmp_path):
    reshard.convert(saved[0], tmp_path / "a.safetensors")
    (target,) = reshard.fit(tmp_path / "a.safetensors", "v5p-8").targets
    assert target.bytes_per_device == reshard.fit(saved[0], "v5p-8").targets[0].bytes_per_device


def test_the_load_and_the_ids_that_cause_it(fit, ids, monkeypatch):
    ids["user"][:, 1] = 77
    whole = fit(ids).targets[0]
    uses = Counter(
        (table, id)
        for table in ("item", "user", "zip")
        for sample in as_lists(ids[table][:320])
        for id in set(sample)
    )
    load = [0] * 16
    for (table, id), count in uses.items():
        load[(id + {"item": 0, "user": 4, "zip": 8}[table]) % 16] += count
    stack = whole.stacks[0]
    assert (whole.batches, stack.load_per_core) == (5, load)
    assert stack.imbalance == pytest.approx(max(load) / np.mean(load))
    assert (stack.hot_ids[0].table, stack.hot_ids[0].id, stack.hot_ids[0].core) == ("user", 77, 1)
    assert all(hot.count == uses[hot.table, hot.id] for hot in stack.hot_ids)
    monkeypatch.setattr(counting, "_IDS_AT_ONCE", 7)
    monkeypatch.setattr(counting, "_IDS_AT_ONCE_PER_FEATURE", 50)
    assert fit(ids).targets[0] == whole


@pytest.mark.parametrize("headroom", [1.5, "0.5", "50%"])
def test_headroom(fit, ids, headroom):
    for stack in fit(ids, headroom=headroom).targets[0].stacks:
        assert stack.suggested.max_ids_per_partition == math.ceil(stack.max_ids_per_partition * 1.5)
        largest = 16 * 8 * math.ceil(stack.suggested.max_ids_per_partition / 8)
        wanted = 8 * math.ceil(stack.buffer_size_per_core * 1.5 / 8)
        assert stack.suggested.buffer_size_per_core == min(wanted, largest)


@pytest.mark.parametrize(("typed", "added"), [(None, "25%"), (0.9, "90%"), (1, "0%"), (2, "100%")])
def test_the_report_says_what_headroom_added(saved, fit, ids, tmp_path, typed, added):
    flags = {"to": "v5p-8", "ids": tmp_path / "ids.npz", "headroom": typed, "dry_run": True}
    for report in fit(ids, headroom=typed), reshard.convert(saved[0], tmp_path / "b", **flags):
        assert any(f"limits add {added} to" in line for line in report.assumptions)


@pytest.mark.parametrize("format", ["tf", "orbax", "keras", "dcp"])
def test_rows_that_int32_cannot_number(saved, tmp_path, format):
    def tables(rows, **flags):
        report = reshard.fit(saved[0], "v5p-1024", format=format, resize=rows, **flags)
        return [set(r.tables) for r in report.remarks if r.code == "too-many-rows"]

    large = {"user": "1450M", "item": "1450M"}
    # TensorFlow splits such a stack by itself.
    assert tables(large) == ([] if format == "tf" else [{"user", "item", "zip"}])
    assert tables(large, no_stacking=True) == tables(large, stack=["user", "item,zip"]) == []
    assert tables({"wide": 2**31 - 2**14}) == []
    assert tables({"wide": 2**31}) == [{"wide"}]


def test_convert_tells_of_too_many_rows_too(saved, tmp_path):
    flags = {"to": "v5p-8", "format": "orbax", "resize": {"user": "1450M", "item": "1450M"}}
    report = reshard.convert(saved[0], tmp_path / "b", dry_run=True, **flags)
    assert any("2,900,000,128 rows" in line and "stack_tables" in line for line in report.warnings)


def test_every_way_to_save_the_same_ids(saved, fit, ids, tmp_path):
    ids["zip"] = ids["zip"][:, 0]
    expected = fit(ids).targets

    def of(name):
        return reshard.fit(saved[0], "v5p-8", ids=tmp_path / name)

    np.savez_compressed(tmp_path / "a.npz", **{n: a.astype(">i2") for n, a in ids.items()})
    np.savez(tmp_path / "b.npz", **{n: np.asfortranarray(a) for n, a in ids.items()})
    table = pa.table(
        {
            "label": np.ones(330, np.float32),
            "user": pa.array([sample or None for sample in as_lists(ids["user"])]),
            "item": pa.array(ids["item"].tolist(), pa.list_(pa.int32(), 4)),
            "wide": pa.array(as_lists(ids["wide"]), pa.large_list(pa.uint8())),
            "zip": pa.array(ids["zip"], mask=ids["zip"] < 0),
        }
    )
    pq.write_table(table, tmp_path / "c.parquet", row_group_size=50)
    (tmp_path / "d").mkdir()
    (tmp_path / "d/_SUCCESS").touch()
    pq.write_table(table[:101], tmp_path / "d/part-0.parquet")
    pq.write_table(table[101:200], tmp_path / "d/part-1.parq")
    pq.write_table(table[200:], tmp_path / "d/part-2_0")
    for name in ("a.npz", "b.npz", "c.parquet", "d"):
        assert (of(name).targets, of(name).warnings) == (expected, [])
    (tmp_path / "d/part-3.csv").write_text("user\n1\n")
    assert of("d").targets == expected and "'part-3.csv'" in of("d").warnings[0]
    pq.write_table(table.append_column("click", [[1] * 330]), tmp_path / "e.parquet")
    assert of("e.parquet").targets == expected and "'click'" in of("e.parquet").warnings[0]


def test_ids_from_a_bucket_and_limits_to_one(saved, fit, ids, gcs_bucket, tmp_path):
    expected = fit(ids).targets[0].stacks
    pq.write_table(pa.table({name: as_lists(ids[name]) for name in ids}), tmp_path / "ids.parquet")
    for name in ("ids.npz", "ids.parquet"):
        url = f"gs://{gcs_bucket.name}/{name}"
        storage.put(url, (tmp_path / name).read_bytes())
        (target,) = reshard.fit(saved[0], "v5p-8", ids=url, write_limits=f"{url}.limits").targets
        assert target.stacks == expected
        assert all(map(storage.stat, target.files))


def test_each_step_of_a_sequence_is_a_sample(fit, ids):
    """A sample's repeats count once, and a sequence's all count."""
    ids["wide"] = np.zeros((330, 3, 2), int)
    (target,) = fit(ids).targets
    assert target.stacks[1].max_ids_per_partition == 64 // 16 * 3
    assert list(target.config) == ["tensorflow", "jax", "keras"]


def test_ids_follow_the_edits(fit, ids):
    ids["user"][0, 0] = 999
    report = fit(ids, resize={"user": 1000}, rename={"user": "person"}, drop="zip")
    assert ([s.name for s in report.targets[0].stacks], report.warnings) == (
        ["item_person", "wide"],
        [],
    )


@pytest.mark.parametrize(
    "change, options, message",
    [
        ({"user": np.arange(330) // 329 * 150}, {}, "sample 329 of 'user'.* id 150.* 150 rows"),
        ({"user": np.full(330, 2**63, np.uint64)}, {}, "out of range"),
        ({"usr": np.zeros(330, int)}, {}, "Did you mean 'user'"),
        ({"user": np.zeros(330)}, {}, "holds float64"),
        ({"user": np.array([[1], [2, 3]], object)}, {}, "Pad its samples"),
        ({"user": np.array(3)}, {}, "has shape"),
        ({"user": np.zeros(63, int)}, {}, "63 samples, which is less than one batch of 64"),
        ({"user": np.zeros(700, int)}, {}, "the same examples"),
        ({}, {"batch_size": 6}, "multiple of 4"),
        ({}, {"headroom": "20"}, "25%"),
        ({}, {"headroom": -1}, "25%"),
        ({}, {"to": "unsharded"}, "SparseCore slices"),
    ],
)
def test_bad_input(fit, ids, change, options, message):
    with pytest.raises(RefusedError, match=message):
        fit(ids | change, **options)


def test_files_that_are_not_samples(saved, ids, cli, tmp_path):
    np.savez_compressed(tmp_path / "cut.npz", **ids)
    pq.write_table(pa.table({"user": [1] * 64}), tmp_path / "cut.parquet")
    for path in list(tmp_path.iterdir()):
        path.write_bytes(path.read_bytes()[:-30])
    np.save(tmp_path / "one.npy", ids["user"])
    for name, status, words in [
        ("cut.npz", 3, "damaged"),
        ("cut.parquet", 3, "damaged"),
        ("one.npy", 2, "np.savez"),
        ("absent", 2, "there is no file"),
    ]:
        found = cli("fit", saved[0], "v5p-8", "--ids", tmp_path / name)
        assert found[0] == status and words in found[2]


def test_limits_that_lack_a_table_are_not_written(fit, ids, tmp_path):
    del ids["zip"], ids["wide"]
    report = fit(ids)
    assert "no ids for 'zip', 'wide'" in report.warnings[0]
    assert report.targets[0].stacks[1].max_ids_per_partition is None
    with pytest.raises(RefusedError, match="with -1 in every sample"):
        fit(ids, write_limits=tmp_path / "limits")
    assert not (tmp_path / "limits").exists()
    report = fit(
        ids | {"zip": np.full(330, -1)}, ["v5p-8", "v6e-4"], write_limits=tmp_path / "limits"
    )
    assert sorted(path.name for path in (tmp_path / "limits").iterdir()) == ["v5p-8", "v6e-4"]


@pytest.mark.parametrize("flags", [[], ["--no-stacking"]])
def test_a_huge_job_fits_two_screens(saved, cli, tmp_path, flags):
    names = [f"table_{index:03}" for index in range(500)]
    np.savez(tmp_path / "ids.npz", **dict.fromkeys(names, np.arange(8192, dtype=np.int16) % 99))
    words = [f"--add={name}=1Mx8" for name in names] + [f"--drop={name}" for name in TABLES]
    words += ["--batch-size=4", "--ids", tmp_path / "ids.npz", *flags]
    status, output, _ = cli("fit", saved[0], "v5p-4096", *words)
    assert status == 0 and "each bar is the busiest of 128" in output
    assert sum(len(line) // 100 + 1 for line in output.splitlines()) <= 100


def test_convert_says_when_limits_need_retuning(saved, ids, tmp_path):
    def reasons(**options):
        report = reshard.convert(saved[0], tmp_path / "b", dry_run=True, **options)
        return "".join(line for line in report.warnings if "retuning" in line)

    assert "from 16 to 8" in reasons(to="v6e-4")
    assert "'item_person_zip'" in reasons(to="v5p-8", rename={"user": "person"})
    assert not reasons(to="v5p-8") and not reasons(to="unsharded")


def test_convert_reports_the_limits_that_it_cannot_store(saved, fit, ids, tmp_path):
    expected = [stack.suggested.max_ids_per_partition for stack in fit(ids).targets[0].stacks]
    report = reshard.convert(saved[0], tmp_path / "b", to="v5p-8", ids=tmp_path / "ids.npz")
    assert [stack.max_ids_per_partition for stack in report.stacks_after] == expected
    assert any("only a JAX spec stores" in line for line in report.warnings)

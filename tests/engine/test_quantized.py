"""Quantized exports. tests/peers/torch and tests/peers/keras hold them to the real libraries."""

import json
import tracemalloc

import numpy as np
import pytest

import reshard
from reshard.engine import tasks
from reshard.errors import RefusedError
from reshard.plan import scratch_passes
from reshard.resolve.sources import read_checkpoint
from tests.support.files import contents
from tests.support.quantized import BITS, reference
from tests.support.values import read_values

SHAPES = {"a": (700, 8), "b": (9, 6), "c": (301, 8), "d": (50, 28)}
FORMATS = ["torch", "safetensors", "dcp", "torchsnapshot"]


@pytest.fixture(scope="module")
def source(make_checkpoint):
    return make_checkpoint(SHAPES, to="v6e-3")


def weights(path):
    return {name: slots["parameters"] for name, slots in read_values(path).items()}


def stored_bytes(path, name):
    (table,) = (table for table in read_checkpoint(path).tables if table.name == name)
    (chunk,) = table.tensors["parameters"].chunks
    start = chunk.extent.offset + chunk.skip
    return np.memmap(chunk.extent.file, np.uint8, "r+", start, chunk.shape)


def assert_quantized(report, floats, dtype):
    """Holds the bytes, the values that are read back and the report to the reference."""
    found = read_values(report.destination)
    assert sorted(each.table for each in report.quantized) == sorted(floats) == sorted(found)
    for each in report.quantized:
        stored, values = reference(floats[each.table], dtype)
        np.testing.assert_array_equal(stored_bytes(report.destination, each.table), stored)
        np.testing.assert_equal(found[each.table], {"parameters": values})
        errors = values.astype(np.float64) - floats[each.table]
        assert (each.dtype, each.bytes, each.float32_bytes) == (dtype, stored.size, 4 * values.size)
        assert each.max_abs_error == pytest.approx(abs(errors).max(), rel=1e-6)
        assert each.rms_error == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
    assert sum(s.bytes for s in report.stacks_after) == sum(q.bytes for q in report.quantized)


@pytest.mark.parametrize("dtype", BITS)
@pytest.mark.parametrize("format", FORMATS)
def test_an_export_is_verified_inspected_and_compared(source, tmp_path, format, dtype):
    report = reshard.convert(source, tmp_path / "q", format=format, dtype=dtype, verify=True)
    assert report.verification.ok
    assert_quantized(report, weights(source), dtype)
    assert {"quantized", "slot-dropped"} <= {remark.code for remark in report.remarks}
    out = report.destination
    inspected = reshard.inspect(out, stats=True).tables
    assert {t.name: (t.shape, t.dtype) for t in inspected} == {
        name: (shape, dtype) for name, shape in SHAPES.items()
    }
    moved = {table.name: table.max_abs_change for table in reshard.diff(source, out).tables}
    assert moved == {each.table: each.max_abs_error for each in report.quantized}
    assert reshard.diff(out, out).equal
    assert reshard.verify(out, out).ok
    assert reshard.verify(source, out, dtype=dtype).ok
    for other in None, "int4" if dtype == "int8" else "int8":
        differences = reshard.verify(source, out, dtype=other, drop_slots=True).differences
        assert [f"and TorchRec's {dtype}" in each.message for each in differences] == [True] * 4


@pytest.mark.parametrize("byte", [0, 3, 5, 15], ids=["scale", "bias", "code", "padding"])
def test_verify_finds_one_wrong_bit(source, tmp_path, byte):
    good, bad = tmp_path / "good.safetensors", tmp_path / "bad.safetensors"
    for path in good, bad:
        reshard.convert(source, path, dtype="int4")
    stored_bytes(bad, "c")[207, byte] ^= 1
    for report in reshard.verify(source, bad, dtype="int4"), reshard.verify(good, bad):
        (difference,) = report.differences
        assert (difference.table, difference.row) == ("c", 207)


@pytest.mark.parametrize("detour", [False, True])
@pytest.mark.parametrize("dtype", BITS)
def test_the_edits_come_first(source, tmp_path, monkeypatch, dtype, detour):
    if detour:
        monkeypatch.setattr(scratch_passes, "all_but_smallest", lambda moves, _: moves)
        monkeypatch.setattr(
            scratch_passes, "_cores_between", lambda move, *_: move.target_layout.cores == 1 and 2
        )
    (tmp_path / "old").write_text("".join(f"t{i}\n" for i in range(700)))
    (tmp_path / "new").write_text("".join(f"t{i}\n" for i in range(750, 100, -1)))
    edits = {"vocab": {"a": (tmp_path / "old", tmp_path / "new")}, "widen": "b=14", "init": "mean"}
    edits |= {"resize": "c=400", "rename": "d=e", "add": "f=20x4"}
    floats = weights(reshard.convert(source, tmp_path / "floats.pt", **edits).destination)
    report = reshard.convert(source, tmp_path / "q.pt", dtype=dtype, verify=True, **edits)
    assert report.verification.ok
    assert bool(report.scratch_bytes) == detour
    np.testing.assert_array_equal(floats["a"][-1], weights(source)["a"][101])
    assert_quantized(report, floats, dtype)
    again = reshard.convert(source, tmp_path / "q.pt", dtype=dtype, resume=True, **edits)
    assert again.quantized == report.quantized


@pytest.mark.parametrize("stored", ["float16", "bfloat16"])
def test_from_half_precision(source, tmp_path, stored):
    reshard.convert(source, half := tmp_path / "half.pt", dtype=stored)
    floats = {name: rows.astype(np.float32) for name, rows in weights(half).items()}
    assert_quantized(reshard.convert(half, tmp_path / "q.pt", dtype="int8"), floats, "int8")


@pytest.mark.parametrize(
    ("value", "dtype", "reason"),
    [
        (np.nan, "int8", "holds nan"),
        (np.inf, "int4", "holds inf"),
        (-np.inf, "int8", "holds -inf"),
        (-7e4, "int8", "beyond float16"),
        (2e7, "int8", "beyond float16"),
        (1e6, "int4", "beyond float16"),
    ],
)
def test_an_unfit_row_is_refused_and_nothing_is_left(tmp_path, value, dtype, reason):
    rows = np.random.default_rng(0).standard_normal((1000, 8), np.float32)
    np.save(tmp_path / "t.npy", rows)
    reshard.convert(tmp_path / "t.npy", tmp_path / "good.pt", dtype=dtype)
    rows[613, 5] = value
    np.save(tmp_path / "t.npy", rows)
    reshard.convert(tmp_path / "t.npy", tmp_path / "job/ckpt", format="tf", to="v6e-3")
    before = contents(tmp_path)
    for edit, row in ({}, "613"), ({"row_map": {"t": [4, 613]}}, "1 of the result"):
        with pytest.raises(RefusedError, match=f"table 't': row {row} .*{reason}"):
            reshard.convert(tmp_path / "job", tmp_path / "q.pt", dtype=dtype, **edit)
    assert contents(tmp_path) == before
    (difference,) = reshard.verify(tmp_path / "job", tmp_path / "good.pt", dtype=dtype).differences
    assert difference.row == 613
    assert reshard.convert(tmp_path / "job", tmp_path / "q.pt", dtype=dtype, resize="t=613")


def test_a_large_table_streams_and_resumes_with_the_same_report(tmp_path, monkeypatch):
    np.save(big := tmp_path / "t.npy", np.random.default_rng(0).random((100_000, 64), np.float32))
    flags = {"dtype": "int8", "memory": "4M", "workers": 1}
    reshard.convert(big, tmp_path / "imports.pt", resize="t=9", **flags)
    tracemalloc.start()
    whole = reshard.convert(big, tmp_path / "whole.pt", **flags)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 << 20
    done, run_task = [], tasks.run_task

    def fails_later(task):
        if len(done) == 3:
            raise KeyboardInterrupt
        done.append(task)
        return run_task(task)

    with monkeypatch.context() as patch:
        patch.setattr(tasks, "run_task", fails_later)
        with pytest.raises(KeyboardInterrupt):
            reshard.convert(big, tmp_path / "q.pt", **flags)
    resumed = reshard.convert(big, tmp_path / "q.pt", resume=True, **flags)
    assert 0 < resumed.bytes_reused < resumed.bytes_to_move
    finished = reshard.convert(big, tmp_path / "q.pt", resume=True, **flags)
    assert finished.bytes_reused == finished.bytes_to_move
    assert resumed.quantized == finished.quantized == whole.quantized
    assert (tmp_path / "q.pt").read_bytes() == (tmp_path / "whole.pt").read_bytes()


def test_the_report_as_text_and_json(source, tmp_path, cli):
    words = "convert", source, tmp_path / "q.pt", "--dtype=int8", "--only=a"
    planned = json.loads(cli(*words, "--json", "--dry-run")[1])["quantized"]
    sizes = {"table": "a", "dtype": "int8", "bytes": 700 * 16, "float32_bytes": 700 * 32}
    assert planned == [sizes | {"max_abs_error": None, "rms_error": None}]
    (found,) = json.loads(cli(*words, "--json")[1])["quantized"]
    status, text, _ = cli(*words, "--overwrite")
    assert status == 0
    errors = f"{found['max_abs_error']:.3g} {found['rms_error']:.3g}"
    assert f"a 10.9 KiB 50.0% {errors}" in " ".join(text.split())


@pytest.mark.parametrize(
    "target",
    [
        {},
        {"to": "unsharded"},
        {"format": "orbax", "to": "unsharded"},
        {"format": "keras", "to": "unsharded"},
        {"format": "npy"},
        {"format": "dcp", "to": "v6e-2"},
    ],
    ids=str,
)
def test_a_target_that_cannot_hold_them_is_refused(source, tmp_path, target):
    with pytest.raises(RefusedError, match="--to unsharded with --format torch"):
        reshard.convert(source, tmp_path / "q", dtype="int8", **target)
    assert not contents(tmp_path)
    assert reshard.convert(source, tmp_path / "q", dtype="int8", to="unsharded", format="torch")


def test_what_else_is_refused(source, tmp_path):
    out, other = tmp_path / "q.pt", tmp_path / "other.pt"
    with pytest.raises(RefusedError, match="Omit --optimizer"):
        reshard.convert(source, out, dtype="int8", optimizer="adam")
    with pytest.raises(RefusedError, match=r"'b' is 7 wide.*--dtype int8"):
        reshard.convert(source, out, dtype="int4", widen="b=7")
    reshard.convert(source, out, dtype="int8", widen="b=7")
    for flags in {}, {"dtype": "float32"}, {"resize": "a=3"}, {"format": "tf", "to": "v6e-2"}:
        with pytest.raises(RefusedError, match="checkpoint that it was made from"):
            reshard.convert(out, other, **flags)
    with pytest.raises(RefusedError, match="checkpoint that it was made from"):
        reshard.verify(out, out, resize="a=3")
    reshard.convert(source, training := tmp_path / "training.pt")
    with pytest.raises(RefusedError, match="--into, which is not quantized"):
        reshard.convert(source, other, into=training, dtype="int8")


@pytest.mark.parametrize("format", FORMATS)
def test_into_an_earlier_export(source, make_checkpoint, tmp_path, format):
    old = make_checkpoint(SHAPES, to="v6e-2", seed=7)
    host = reshard.convert(old, tmp_path / "host", format=format, dtype="int4").destination
    for dtype in None, "int8", "float32":
        with pytest.raises(RefusedError, match="--dtype int4 quantizes"):
            reshard.convert(source, tmp_path / "q", into=host, dtype=dtype)
    flags = {"into": host, "dtype": "int4", "only": "c"}
    out = reshard.convert(source, tmp_path / "q", **flags).destination
    assert reshard.verify(source, out, **flags).ok
    assert not reshard.verify(source, host, **flags).ok
    expected = weights(host) | {"c": reference(weights(source)["c"], "int4")[1]}
    np.testing.assert_equal(weights(out), expected)


def test_into_a_model_of_floats(source, tmp_path):
    reshard.convert(source, host := tmp_path / "host.safetensors", drop_slots=True)
    flags = {"into": host, "dtype": "int8", "only": "d", "verify": True}
    out = tmp_path / "q.safetensors"
    assert reshard.convert(source, out, **flags).verification.ok
    expected = weights(host) | {"d": reference(weights(source)["d"], "int8")[1]}
    np.testing.assert_equal(weights(out), expected)

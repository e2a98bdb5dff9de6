"""Parquet as a result and as a source. pyarrow reads what we write, and writes what we read."""

import contextlib
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import reshard
from tests.support.faults import Crash, Disk
from tests.support.tf_job import Job, values_of
from tests.support.values import assert_same

VECTORS = np.random.default_rng(0).random((6, 8), np.float32)
WORDS = ["pear", "fig", "naïve", "007", "two words", "=1+1"]


def write(path, ids=WORDS, vectors=VECTORS, names=("id", "embedding"), **options):
    vectors = vectors.tolist() if isinstance(vectors, np.ndarray) else vectors
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = [pa.array(ids), pa.array(vectors, pa.list_(pa.float32()))]
    pq.write_table(pa.table(columns, names=names), path, **options)
    return path


def lines(path, tokens):
    path.write_text("".join(f"{token}\n" for token in tokens))
    return path


def by_id(path):
    return dict(zip(*pq.read_table(path).to_pydict().values(), strict=True))


def codes(report):
    return {remark.code for remark in report.remarks}


def test_an_export_has_row_numbers_and_fixed_size_lists(saved, tmp_path, cli):
    out = tmp_path / "user.parquet"
    assert cli("convert", saved[0], out, "--only=user", "--memory=64KiB", "--verify")[0] == 0
    assert pq.read_schema(out).types == [pa.int64(), pa.list_(pa.float32(), 5)]
    assert by_id(out) == dict(enumerate(saved[1]["user"]["parameters"].tolist()))
    assert reshard.diff(saved[0], out, only="user").equal
    assert "a column of ids" in cli("inspect", out)[1]


def test_a_folder_has_a_file_for_each_table_in_several_row_groups(saved, tmp_path):
    edits = {"resize": "item=20k", "dtype": "float16"}
    reshard.convert(saved[0], tmp_path / "out", format="parquet", memory="1MiB", **edits)
    assert pq.read_metadata(tmp_path / "out/item.parquet").num_row_groups > 1
    for name, slots in saved[1].items():
        cells = pq.read_table(tmp_path / f"out/{name}.parquet")["embedding"].combine_chunks()
        wanted = slots["parameters"].astype(np.float16).ravel()
        np.testing.assert_array_equal(cells.flatten().to_numpy()[: len(wanted)], wanted)
    assert reshard.verify(saved[0], tmp_path / "out", **edits).ok


@pytest.mark.parametrize(
    ("tokens", "kind"),
    [
        ([f"t {n}" for n in range(98)], pa.string()),
        ([2**63 - 1 - 10**17 * n for n in range(98)], pa.int64()),
        ([f"{n:03}" for n in range(98)], pa.string()),
        ([str(2**63 + n) for n in range(98)], pa.string()),
    ],
)
def test_tokens_become_the_ids(saved, tmp_path, tokens, kind):
    flags = {"only": "item", "tokens": {"item": lines(tmp_path / "items.txt", tokens)}}
    out, rows = tmp_path / "item.parquet", saved[1]["item"]["parameters"]
    with pytest.raises(reshard.RefusedError, match="--reserved item=2"):
        reshard.convert(saved[0], out, **flags)
    flags["reserved"] = "item=2"
    report = reshard.convert(saved[0], out, verify=True, **flags)
    assert report.verification.ok
    assert pq.read_schema(out).field("id").type == kind
    assert by_id(out) == dict(zip(tokens, rows[2:].tolist(), strict=True))
    assert reshard.verify(saved[0], out, **flags).ok
    assert reshard.diff(saved[0], out, **flags).equal
    lines(tmp_path / "items.txt", [tokens[1], tokens[0], *tokens[2:]])
    (difference,) = reshard.verify(saved[0], out, **flags).differences
    assert f"(id {tokens[0]!r})" in difference.message
    moved = reshard.diff(saved[0], out, **flags).tables[0].moved_most
    assert {each.row for each in moved} == set(tokens[:2])


def test_pretrained_vectors_warm_start_a_table(tmp_path):
    job = Job(3, 2, {"word": (7, 8), "other": (9, 8), "third": (20, 8)})
    host = job.save(tmp_path / "host")
    for part, rows in enumerate([slice(4), slice(4, 4), slice(4, 6)]):
        path = tmp_path / f"word/day={part}/part-{part}.snappy.parquet"
        write(path, pa.array(WORDS[rows], pa.string()), VECTORS[rows], ("token", "vec"))
    (tmp_path / "word/_SUCCESS").touch()
    flags = {"into": tmp_path / "host", "init": "zeros"}
    with pytest.raises(reshard.RefusedError, match="--tokens word=FILE"):
        reshard.convert(tmp_path / "word", tmp_path / "out", **flags)
    tokens = ["=1+1", "new", "naïve", "pear", "007", "7"]
    flags["tokens"] = {"word": lines(tmp_path / "words.txt", tokens)}
    with pytest.raises(reshard.RefusedError, match="--reserved word=1"):
        reshard.convert(tmp_path / "word", tmp_path / "out", **flags)
    flags["reserved"] = {"word": 1}
    report = reshard.convert(tmp_path / "word", tmp_path / "out", verify=True, **flags)
    assert report.verification.ok
    assert [(c.kept, c.new, c.dropped) for c in report.row_counts] == [(4, 3, 2)]
    assert "columns-chosen" in codes(report)
    wanted = np.vstack([VECTORS, np.zeros((1, 8), np.float32)])[[-1, 5, -1, 2, 0, 3, -1]]
    found = job.restore(tmp_path / "out")
    np.testing.assert_array_equal(found.pop("word")["parameters"], wanted)
    assert_same(found, {name: host[name] for name in found})

    del flags["into"]
    reshard.restore_tables(embedding := job.embedding(), tmp_path / "word", **flags)
    np.testing.assert_array_equal(values_of(embedding)["word"]["parameters"], wanted)
    with pytest.raises(reshard.RefusedError, match="not in the vocabulary"):
        other = {"word": lines(tmp_path / "other.txt", tokens[::-1])}
        reshard.convert(tmp_path / "out", tmp_path / "x", format="parquet", tokens=other)


@pytest.mark.parametrize("ids", [WORDS, [40, -3, 2**62, 0, 7, 12]])
def test_without_tokens_the_vocabulary_is_written_beside_the_result(tmp_path, ids):
    source, out = write(tmp_path / "word.parquet", ids), tmp_path / "rows.npy"
    (file := tmp_path / "rows.npy.word.vocab.txt").write_text("mine")
    with pytest.raises(reshard.RefusedError, match=r"vocab\.txt already exists"):
        reshard.convert(source, out)
    assert str(file) in " ".join(reshard.convert(source, out, overwrite=True).changes)
    found = zip(file.read_text().splitlines(), np.load(out).tolist(), strict=True)
    assert dict(found) == dict(zip(map(str, ids), VECTORS.tolist(), strict=True))
    assert reshard.verify(source, out, tokens={"word": file}).ok


@pytest.mark.slow
def test_a_crash_never_leaves_new_rows_beside_an_old_vocabulary(tmp_path, monkeypatch):
    old, new = (
        write(tmp_path / "a/w.parquet"),
        write(tmp_path / "b/w.parquet", WORDS[::-1], VECTORS[::-1]),
    )
    out, file, disk = tmp_path / "out.npy", tmp_path / "out.npy.w.vocab.txt", Disk(monkeypatch)

    def convert(position=None):
        reshard.convert(old, out, overwrite=True)
        disk.arm(position, position is not None)
        with contextlib.suppress(Crash):
            reshard.convert(new, out, overwrite=True, workers=1)
        return len(disk.log)

    def is_consistent():
        found = zip(file.read_text().splitlines(), np.load(out).tolist(), strict=True)
        return dict(found) == by_id(old)

    operations = convert()
    for position in range(operations // 2, operations):
        convert(position)
        disk.arm()
        assert not file.exists() or is_consistent(), position
        reshard.convert(new, out, overwrite=True, resume=True)
        assert is_consistent() and file.read_text().startswith(WORDS[-1]), position


def test_integer_ids_may_be_the_row_numbers_of_the_target(saved, tmp_path):
    source = write(tmp_path / "item.parquet", [9, 3, 99, 0, 50, 4])
    report = reshard.convert(source, tmp_path / "out", into=saved[0], init="mean", verify=True)
    assert "ids-are-rows" in codes(report)
    found = Job().restore(tmp_path / "out")["item"]["parameters"]
    np.testing.assert_array_equal(found[[9, 3, 99, 0, 50, 4]], VECTORS)
    np.testing.assert_allclose(found[1], VECTORS.mean(axis=0), rtol=1e-6)


ROW = [1.0, 2.0]


@pytest.mark.parametrize(
    ("ids", "vectors", "message"),
    [
        ([1, 2, None], [ROW] * 3, "Row 2 of .* a null id"),
        (["a", "b", "c"], [ROW, ROW, None], "Row 2 of .* a null vector"),
        (["a", "b", "c"], [None, ROW, ROW], "Row 0 of .* no vector"),
        ([1, 2, 3], [ROW, ROW, [1.0, None]], "Row 2 of .* a null in its vector"),
        ([1, 2, 3, 4], [ROW, ROW, [1.0], [1.0] * 3], "Row 2 of .* another length"),
        ([5, 6, 5], [ROW] * 3, "id 5 is in row 0 of .* again in row 2"),
        (["a", "b", "a"], [ROW] * 3, "id 'a' is in row 0 of .* again in row 2"),
        (["a", "b", "c\nd"], [ROW] * 3, "Row 2 of .* a line break"),
        (pa.array([1, 2, 2**63], pa.uint64()), [ROW] * 3, "Row 2 of .* beyond int64"),
        ([1.5, 2.5], [ROW] * 2, "no column that could hold the ids"),
    ],
)
def test_a_bad_row_is_refused_by_its_number(tmp_path, ids, vectors, message):
    source = write(tmp_path / "in.parquet", ids, vectors, row_group_size=2)
    with pytest.raises(reshard.RefusedError, match=message):
        reshard.convert(source, tmp_path / "out.npy")
    with pytest.raises(reshard.RefusedError, match=message):
        reshard.verify(source)
    assert list(tmp_path.iterdir()) == [source]


def test_two_columns_that_fit_one_role_need_a_name(tmp_path):
    lists = pa.array(VECTORS.tolist(), pa.large_list(pa.float64()))
    columns = {"word": pa.array(WORDS).dictionary_encode(), "a": lists[::-1], "b": lists}
    pq.write_table(pa.table(columns), source := tmp_path / "in.parquet", compression="zstd")
    with pytest.raises(reshard.RefusedError, match=r"several columns.*--table NAME=COLUMN"):
        reshard.convert(source, tmp_path / "out.parquet")
    reshard.convert(source, tmp_path / "out.parquet", table="t=b", dtype="float32", verify=True)
    assert by_id(tmp_path / "out.parquet") == dict(zip(WORDS, VECTORS.tolist(), strict=True))
    pq.write_table(pa.table(columns | {"count": range(6)}), source)
    with pytest.raises(reshard.RefusedError, match="several columns that could hold the ids"):
        reshard.inspect(source, table="t=b")


def test_only_changed_rows_whatever_the_layouts(saved, tmp_path):
    rows = np.vstack([saved[1]["item"]["parameters"], VECTORS[:2]])
    rows[[3, 77], [7, 0]] += 1
    np.save(tmp_path / "item.npy", rows)
    now = tmp_path / "now"
    reshard.convert(tmp_path / "item.npy", now, format="tf", to="v5p-32")
    reshard.convert(saved[0], tmp_path / "full.parquet", only="item", dtype="float16")
    changed = [3, 77, 100, 101]
    for number, since in enumerate([saved[0], now]):
        out = tmp_path / f"{number}.parquet"
        assert reshard.convert(now, out, changed_since=since, verify=True).verification.ok
        assert by_id(out) == {row: rows[row].tolist() for row in changed if since != now}
        assert reshard.verify(now, out, changed_since=since).ok
        assert "partial-table" in codes(reshard.inspect(out))
    flags = {"changed_since": tmp_path / "full.parquet", "dtype": "float16"}
    reshard.convert(now, tmp_path / "half.parquet", **flags)
    assert list(by_id(tmp_path / "half.parquet")) == changed
    with pytest.raises(reshard.RefusedError, match="is being read"):
        reshard.convert(now, tmp_path / "full.parquet", overwrite=True, **flags)
    with pytest.raises(reshard.RefusedError, match="needs --format parquet"):
        reshard.convert(now, tmp_path / "out.npy", **flags)


def test_changed_rows_go_by_key(tmp_path):
    vectors = VECTORS.copy()
    vectors[2, 5] = 9
    before = write(tmp_path / "a/w.parquet", WORDS[:5], VECTORS[:5])
    after = write(tmp_path / "b/w.parquet", WORDS[:0:-1], vectors[:0:-1])
    report = reshard.convert(after, tmp_path / "out.parquet", changed_since=before, verify=True)
    assert by_id(tmp_path / "out.parquet") == {WORDS[n]: vectors[n].tolist() for n in (2, 5)}
    assert "ids-gone" in codes(report)
    (change,) = reshard.diff(before, after).tables
    assert (change.rows_changed, change.ids_only_in_a, change.ids_only_in_b) == (1, 1, 1)
    assert not reshard.verify(before, after).ok


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dtype": "bfloat16"}, "--dtype float32"),
        ({"optimizer": "adam"}, "does not apply"),
        ({"to": "v5p-8"}, "holds plain tables"),
        ({"only": "*"}, "can hold one table"),
    ],
)
def test_what_parquet_cannot_hold_is_refused(saved, tmp_path, flags, message):
    with pytest.raises(reshard.RefusedError, match=message):
        reshard.convert(saved[0], tmp_path / "out.parquet", **{"only": "item"} | flags)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n".join(f"{n},w{n}" for n in range(6)), "--vocab-format count-token"),
        ("a\nb\nc \nd\ne\nf", "'c ' on line 3"),
        (json.dumps(dict.fromkeys("abcdef", 1)), "is JSON"),
        ("a\nb\nc\nd\ne\na", "again on line 6"),
    ],
)
def test_tokens_that_would_make_wrong_ids_are_refused(tmp_path, text, message):
    np.save(tmp_path / "t.npy", VECTORS)
    (file := tmp_path / "t.txt").write_text(text)
    with pytest.raises(reshard.RefusedError, match=message):
        reshard.convert(tmp_path / "t.npy", tmp_path / "t.parquet", tokens={"t": file})


def test_tokens_need_keys_on_just_one_side(tmp_path):
    source, tokens = write(tmp_path / "w.parquet"), {"w": lines(tmp_path / "w.txt", WORDS)}
    with pytest.raises(reshard.RefusedError, match="both sides have keys"):
        reshard.convert(source, tmp_path / "out.parquet", tokens=tokens)
    reshard.convert(source, tmp_path / "w.npy", tokens=tokens)
    with pytest.raises(reshard.RefusedError, match="neither side has keys"):
        reshard.convert(tmp_path / "w.npy", tmp_path / "out.npy", tokens=tokens)
    with pytest.raises(reshard.RefusedError, match="--row-map and --vocab do not apply"):
        reshard.convert(source, tmp_path / "out.npy", row_map={"w": [0]})

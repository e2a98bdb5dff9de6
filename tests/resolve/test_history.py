"""A result notes where it came from and its vocabularies, so that no edit applies twice."""

import shlex

import numpy as np
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import reshard
from tests.support.formats import WRITERS

TOKENS = [f"token{n}" for n in range(150)]


def write(path, tokens):
    path.write_text("".join(f"{token}\n" for token in tokens))
    return path


@pytest.fixture
def files(tmp_path):
    orders = TOKENS, TOKENS[::-1], TOKENS[1:] + TOKENS[:1]
    return [write(tmp_path / f"week{n}.txt", tokens) for n, tokens in enumerate(orders)]


@pytest.mark.parametrize("writer", WRITERS)
def test_an_edit_applies_once_in_every_format(saved, tmp_path, files, writer):
    name, flags = WRITERS[writer]
    edits = {"vocab": {"user": files[:2]}, "row_map": {"zip": np.arange(70)[::-1]}}
    first = reshard.convert(saved[0], tmp_path / name, **flags, **edits).destination
    again = tmp_path / "again" / name
    flags = {flag: value for flag, value in flags.items() if flag != "key"} | {"dry_run": True}
    with pytest.raises(reshard.RefusedError, match="has been made already") as refusal:
        reshard.convert(first, again, **flags, **edits)
    assert refusal.value.code == "wrong-vocabulary"
    report = reshard.convert(first, again, **flags, **edits | {"vocab": {"user": files[1:]}})
    assert [remark.tables for remark in report.remarks if remark.code == "edit-repeats"] == [
        ("zip",)
    ]


def test_the_note_follows_a_table_through_a_rename_and_ends_with_a_resize(saved, tmp_path, files):
    reshard.convert(saved[0], tmp_path / "a", vocab={"user": files[:2]})
    reshard.convert(tmp_path / "a", tmp_path / "b.safetensors", rename="user=viewer")
    stale = {"vocab": {"viewer": files[:2]}}
    with pytest.raises(reshard.RefusedError, match="not in the vocabulary"):
        reshard.convert(tmp_path / "b.safetensors", tmp_path / "c.safetensors", **stale)
    reshard.convert(tmp_path / "b.safetensors", tmp_path / "c.safetensors", resize="viewer=151")
    longer = write(tmp_path / "longer.txt", [*TOKENS[::-1], "added"])
    report = reshard.convert(
        tmp_path / "c.safetensors", tmp_path / "d.safetensors", vocab={"viewer": (longer, files[0])}
    )
    assert report.row_counts[0].dropped == 1


class Served(tf.Module):
    def __init__(self, vocabulary):
        initializer = tf.lookup.TextFileInitializer(str(vocabulary), tf.string, -2, tf.int64, -1)
        self.ids = tf.lookup.StaticHashTable(initializer, 0)
        self.rows = tf.Variable(np.arange(300, dtype=np.float32).reshape(150, 2))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def __call__(self, tokens):
        return tf.gather(self.rows, self.ids.lookup(tokens))


@pytest.fixture
def export(tmp_path, files):
    """The flags that ship into an export, and a checkpoint of the model that was exported."""
    model = Served(files[0])
    tf.saved_model.save(model, str(tmp_path / "export"))
    source = tf.train.Checkpoint(rows=model.rows).write(str(tmp_path / "ckpt"))
    return source, {"table": "w=rows", "format": "savedmodel", "into": tmp_path / "export"}


def assert_serves_each_token_its_row(path):
    served = tf.saved_model.load(str(path))(tf.constant(TOKENS))
    np.testing.assert_array_equal(served, np.arange(300).reshape(150, 2))


def test_a_refresh_replaces_the_asset_that_is_the_old_vocabulary(tmp_path, files, export):
    source, flags = export
    files[1].write_bytes(files[1].read_text().replace("\n", "\r\n").encode("utf-16"))
    report = reshard.convert(source, tmp_path / "out", vocab={"w": files[:2]}, strict=True, **flags)
    assert "asset-replaced" in {remark.code for remark in report.remarks}
    assert_serves_each_token_its_row(tmp_path / "out")


def test_shipping_a_refreshed_table_is_refused_until_the_asset_matches(tmp_path, files, export):
    source, flags = export
    reshard.convert(source, tmp_path / "refreshed", table="w=rows", vocab={"w": files[:2]})
    for asset in (None, {"week0.txt": files[2]}):
        with pytest.raises(reshard.RefusedError, match="would serve wrong vectors") as refusal:
            reshard.convert(tmp_path / "refreshed", tmp_path / "out", asset=asset, **flags)
    advice = shlex.split(str(refusal.value).rpartition("--asset")[2])
    reshard.convert(tmp_path / "refreshed", tmp_path / "out", asset=advice, strict=True, **flags)
    assert_serves_each_token_its_row(tmp_path / "out")


def test_an_equal_asset_of_another_table_stays_as_advised(tmp_path, files, export):
    model = Served(files[0])
    model.other = Served(write(tmp_path / "other.txt", TOKENS))
    tf.saved_model.save(model, str(tmp_path / "two"))
    source, flags = export[0], export[1] | {"into": tmp_path / "two", "keep": "other/rows"}
    reshard.convert(source, tmp_path / "refreshed", table="w=rows", vocab={"w": files[:2]})
    paths, asset = (tmp_path / "refreshed", tmp_path / "out"), {"week0.txt": files[1]}
    with pytest.raises(reshard.RefusedError, match="If it serves only other tables"):
        reshard.convert(*paths, asset=asset, **flags)
    reshard.convert(*paths, asset=asset | {"other.txt": files[0]}, strict=True, **flags)
    assert_serves_each_token_its_row(tmp_path / "out")
    served = tf.saved_model.load(str(tmp_path / "out")).other(tf.constant(TOKENS))
    np.testing.assert_array_equal(served, model.other.rows)


def test_changed_rows_are_not_compared_across_a_refresh(saved, tmp_path, files):
    reshard.convert(saved[0], now := tmp_path / "now", vocab={"user": files[:2]})
    flags = {"only": "user", "tokens": {"user": files[1]}}
    with pytest.raises(reshard.RefusedError, match="Give its export instead"):
        reshard.convert(now, tmp_path / "new.parquet", changed_since=saved[0], **flags)
    reshard.convert(
        saved[0], old := tmp_path / "old.parquet", **flags | {"tokens": {"user": files[0]}}
    )
    for name, since in ("a.parquet", old), ("b.parquet", now):
        reshard.convert(now, tmp_path / name, changed_since=since, **flags)
        assert pq.read_table(tmp_path / name).num_rows == 0


def test_an_asset_that_the_model_lacks_is_refused(tmp_path, files, export):
    source, flags = export
    with pytest.raises(reshard.RefusedError, match=r"Did you mean 'week0\.txt'"):
        reshard.convert(source, tmp_path / "out", asset={"week.txt": files[1]}, **flags)


@pytest.mark.parametrize("flag", ["vocab", "tokens"])
def test_other_reserved_rows_than_the_noted_ones_are_refused(saved, tmp_path, flag):
    old, new = write(tmp_path / "a.txt", TOKENS[2:]), write(tmp_path / "b.txt", TOKENS[:1:-1])
    reshard.convert(saved[0], tmp_path / "a", vocab={"user": (old, new)}, reserved="user=2")
    paths = tmp_path / "a", tmp_path / "out.parquet"
    flags = {flag: {"user": (new, old) if flag == "vocab" else new}, "only": "user"}
    with pytest.raises(reshard.RefusedError, match="Pass --reserved user=2"):
        reshard.convert(*paths, reserved="user=1", **flags)
    assert reshard.convert(*paths, reserved="user=2", verify=True, **flags).verification.ok


def test_tokens_after_a_refresh_must_be_the_new_ones(saved, tmp_path, files):
    out, flags = tmp_path / "out.parquet", {"only": "user", "vocab": {"user": files[:2]}}
    with pytest.raises(reshard.RefusedError, match=r"vocabulary of .*week1\.txt"):
        reshard.convert(saved[0], out, tokens={"user": files[0]}, **flags)
    reshard.convert(saved[0], out, tokens={"user": files[1]}, **flags)
    rows = dict(zip(*pq.read_table(out).to_pydict().values(), strict=True))
    np.testing.assert_array_equal([rows[t] for t in TOKENS], saved[1]["user"]["parameters"])


def test_a_rollback_to_before_a_refresh_is_warned_of(saved, tmp_path, files):
    steps = [tmp_path / f"ckpt-{step}" for step in (5, 9, 12)]
    for path in steps:
        reshard.convert(saved[0], path, to="v6e-4")
    refresh, host = {"vocab": {"user": files[:2]}}, tmp_path / "new/ckpt-9"
    reshard.convert(steps[1], host, **refresh)

    def codes(source, **flags):
        report = reshard.convert(source, tmp_path / "out/ckpt", into=host, dry_run=True, **flags)
        return [remark.code for remark in report.remarks if remark.level == "warning"]

    assert codes(steps[0], only="user") == ["refresh-out-of-turn"]
    assert not codes(steps[0], only="user", **refresh)
    assert not codes(steps[0], only="item") and not codes(steps[2], only="user")


def test_two_tables_assets_cannot_be_swapped(tmp_path, files):
    model, others = Served(files[0]), [f"other{n}" for n in range(150)]
    theirs = [
        write(tmp_path / f"other{n}.txt", each) for n, each in enumerate([others, others[::-1]])
    ]
    model.other = Served(theirs[0])
    tf.saved_model.save(model, str(export := tmp_path / "two"))
    tables, refreshed = {"table": ["w=rows", "v=other/rows"]}, tmp_path / "refreshed"
    reshard.convert(export, refreshed, vocab={"w": files[:2], "v": theirs}, **tables)
    flags = {"format": "savedmodel", "into": export, "strict": True, **tables}
    with pytest.raises(reshard.RefusedError, match="would serve wrong vectors"):
        swapped = {"week0.txt": theirs[1], "other0.txt": files[1]}
        reshard.convert(refreshed, tmp_path / "out", asset=swapped, **flags)
    right = {"week0.txt": files[1], "other0.txt": theirs[1]}
    reshard.convert(refreshed, tmp_path / "out", asset=right, **flags)
    assert_serves_each_token_its_row(tmp_path / "out")


def test_a_resize_does_not_excuse_other_tokens_than_the_noted_ones(saved, tmp_path, files):
    reshard.convert(saved[0], tmp_path / "a", vocab={"user": files[:2]})
    stale = write(tmp_path / "stale.txt", [*TOKENS, "added"])
    flags = {"only": "user", "resize": "user=151", "tokens": {"user": stale}}
    with pytest.raises(reshard.RefusedError, match="not in the vocabulary"):
        reshard.convert(tmp_path / "a", tmp_path / "out.parquet", **flags)

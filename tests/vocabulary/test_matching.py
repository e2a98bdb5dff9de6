"""`--vocab`: rows follow their tokens. TensorFlow's lookups say which row a token has."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf

import reshard
from reshard.vocabulary import files as vocabulary_files
from reshard.vocabulary import index
from tests.support.tf_job import TABLES, Job

ODD_TOKENS = [" a", "a ", "A", "a", "a b", "007", "7", "#", "é", "e\u0301", "x\u2028y", "x\x0cy"]


def vocabularies(seed, count):
    draw = random.Random(seed)
    old = ODD_TOKENS + [f"token{n}" for n in range(count - len(ODD_TOKENS))]
    draw.shuffle(old)
    new = draw.sample(old, count * 2 // 3) + [f"new{n}" for n in range(draw.randrange(5, 90))]
    draw.shuffle(new)
    return old, new


def write(folder, old, new, ending="\n", encoding="utf-8"):
    for name, tokens in ("old", old), ("new", new):
        (folder / name).write_bytes("".join(token + ending for token in tokens).encode(encoding))
    return {"user": (folder / "old", folder / "new")}


@pytest.mark.parametrize("seed", range(2))
def test_rows_and_slots_follow_a_string_lookup(saved, tmp_path, seed):
    old, new = vocabularies(seed, 147)
    files = write(tmp_path, old, new)
    before, after = (
        keras.layers.StringLookup(vocabulary=str(path), mask_token="", num_oov_indices=2)
        for path in files["user"]
    )
    with pytest.raises(reshard.RefusedError, match="--reserved user=3"):
        reshard.convert(saved[0], tmp_path / "b", to="v6e-4", vocab=files)
    edits = {"vocab": files, "reserved": {"user": 3}, "init": "zeros"}
    report = reshard.convert(saved[0], tmp_path / "b", to="v6e-4", verify=True, **edits)
    job = Job(4, 2, TABLES | {"user": (after.vocabulary_size(), 5)})
    user = job.restore(tmp_path / "b")["user"]
    kept = [token for token in new if token in old]
    asked = ["", "unknown", "unseen", "other", *kept]
    for slot, rows in saved[1]["user"].items():
        np.testing.assert_array_equal(user[slot][after(asked)], rows[before(asked)])
    fresh = np.asarray(after(sorted(set(new) - set(old))))
    assert not user["parameters"][fresh].any()
    assert (user["accumulators"][fresh] == np.float32(0.1)).all()
    counts = {"table": "user", "kept": len(kept) + 3, "new": len(fresh), "dropped": 147 - len(kept)}
    assert report.to_dict()["row_counts"] == [counts]
    assert report.verification.ok and reshard.verify(saved[0], tmp_path / "b", **edits)


def test_oov_buckets_stay_at_the_end(saved, tmp_path):
    old, new = vocabularies(3, 146)
    files = write(tmp_path, old, new)
    reshard.convert(saved[0], tmp_path / "b", to="unsharded", vocab=files, reserved="user=0")
    asked = tf.constant([*(token for token in new if token in old), *"bcdefghijk"])
    before, after = (
        tf.lookup.StaticVocabularyTable(
            tf.lookup.TextFileInitializer(str(path), tf.string, -2, tf.int64, -1), 4
        )[asked].numpy()
        for path in files["user"]
    )
    rows = reshard.open(tmp_path / "b").tables["user"][after]
    np.testing.assert_array_equal(rows, saved[1]["user"]["parameters"][before])


@pytest.mark.parametrize(
    ("ending", "encoding"), [("\r\n", "utf-8-sig"), ("\r", "utf-8"), ("\r\n", "utf-16")]
)
def test_files_as_people_save_them(saved, tmp_path, monkeypatch, ending, encoding):
    monkeypatch.setattr(vocabulary_files, "_BLOCK_BYTES", 7)
    old, new = vocabularies(4, 149)
    old.insert(20, "")
    files = write(tmp_path, old, ["", *new], ending, encoding)
    reshard.convert(saved[0], tmp_path / "b", to="unsharded", vocab=files)
    row_map = [old.index(token) if token in old else -1 for token in ["", *new]]
    assert reshard.verify(saved[0], tmp_path / "b", row_map={"user": row_map})


def test_tokens_whose_first_hashes_collide_are_told_apart(saved, tmp_path, monkeypatch):
    real = index.hash_tokens
    monkeypatch.setattr(index, "hash_tokens", lambda block: (real(block)[0] % 3, real(block)[1]))
    old, new = vocabularies(5, 150)
    reshard.convert(saved[0], tmp_path / "b", to="unsharded", vocab=write(tmp_path, old, new))
    row_map = [old.index(token) if token in old else -1 for token in new]
    assert reshard.verify(saved[0], tmp_path / "b", row_map={"user": row_map})


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        (b"a\nb\nc\nb\n", "'b' on line 2 and again on line 4"),
        (b"a\rb\nc\n", "lone carriage returns"),
        (b"caf\xe9\n", "not UTF-8"),
        ("ab\n".encode("utf-16-le"), "not UTF-8"),
        (b"", "no tokens"),
    ],
)
def test_a_doubtful_vocabulary_is_refused(saved, tmp_path, new, cause):
    files = write(tmp_path, *vocabularies(0, 150))
    (tmp_path / "new").write_bytes(new)
    with pytest.raises(reshard.RefusedError, match=cause):
        reshard.convert(saved[0], tmp_path / "b", to="unsharded", vocab=files)


def test_a_vocabulary_longer_than_its_table_is_refused(saved, tmp_path):
    files = write(tmp_path, *vocabularies(0, 150))
    with pytest.raises(reshard.RefusedError, match="150 tokens after 1 reserved"):
        reshard.convert(saved[0], tmp_path / "b", to="unsharded", vocab=files, reserved="user=1")


def test_vocabularies_with_no_token_in_common_warn(saved, tmp_path):
    old = vocabularies(0, 148)[0]
    files = write(tmp_path, old, [f"other{number}" for number in range(len(old))])
    edits = {"vocab": files, "reserved": "user=2"}
    report = reshard.convert(saved[0], tmp_path / "b", to="unsharded", dry_run=True, **edits)
    assert any("2 of the 150 rows" in warning for warning in report.warnings)


def test_the_index_finds_tokens_of_any_length():
    draw = random.Random(0)
    tokens = list({"".join(draw.choices("ab", k=draw.randrange(300))) for _ in range(70_000)})
    blocks = [
        "".join(f"{t}\n" for t in tokens[at : at + 999]).encode() for at in range(0, 60_000, 999)
    ]
    found = index.Index(blocks)
    lines = found.lines_of("".join(f"{token}\n" for token in tokens).encode())
    assert found.repeat is None
    assert lines.tolist() == [*range(found.count), *[-1] * (len(tokens) - found.count)]

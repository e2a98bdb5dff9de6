"""Managed collisions: what is inferred, what is refused, and what `verify` notices."""

import contextlib
import re
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

import reshard
from tests.support.collisions import PREFIX, WEIGHTS, by_id, save, tensors_of
from tests.support.faults import Crash, Disk
from tests.support.tf_job import Job

# As a hash size of 1,000 deals them.
IDS = [[3, 100, 260, 499], [500, 620, 999]]
RAW_IDS, ROWS = f"{PREFIX}_mch_sorted_raw_ids", f"{PREFIX}_mch_remapped_ids_mapping"


@pytest.fixture
def source(tmp_path):
    return save(tensors_of(IDS), tmp_path / "in.safetensors")


def test_ids_that_pin_the_hash_size_down_need_no_flag(source, tmp_path, cli):
    out = tmp_path / "out.safetensors"
    status, told, _ = cli("convert", source, out, "--ranks=4", "--strict", "--verify")
    assert (status, "between 999 and 1000" in " ".join(told.split())) == (0, True)
    before, after = by_id(load_file(source)), by_id(load_file(out))
    assert after == {raw: (raw // 250, *rest) for raw, (_, *rest) in before.items()}
    assert cli("diff", source, out)[0] == 0
    assert "managed collisions" in cli("inspect", out)[1]


def test_ids_that_leave_a_choice_need_the_flag(tmp_path, cli):
    source = save(tensors_of([[3, 260], [620, 700]]), tmp_path / "in.safetensors")
    words = "convert", source, tmp_path / "out.safetensors", "--ranks=3"
    status, _, error = cli(*words)
    assert (status, "701 to 1240" in " ".join(error.split())) == (2, True)
    assert cli(*words, "--hash-size=t=1k")[0] == 0
    assert [rank for rank, *_ in by_id(load_file(words[2])).values()] == [0, 0, 1, 2]


def test_another_hash_size_is_reached_by_way_of_one_rank(source, tmp_path):
    one, out = tmp_path / "one.safetensors", tmp_path / "out.safetensors"
    with pytest.raises(reshard.RefusedError, match="--ranks 1 first"):
        reshard.convert(source, out, ranks=2, hash_size=0)
    reshard.convert(source, one, ranks=1)
    reshard.convert(one, out, ranks=2, hash_size=0)
    assert all(rank == raw % 2 for raw, (rank, *_) in by_id(load_file(out)).items())
    assert reshard.diff(source, out).equal


def test_a_keyed_table_goes_to_sparsecore_and_to_parquet(source, tmp_path):
    vectors = {raw: vector for raw, (_, vector, _) in by_id(load_file(source)).items()}
    (tmp_path / "ids.txt").write_bytes("999\r\n5\r\n3\r\n".encode("utf-16"))
    flags = {"tokens": {"t": tmp_path / "ids.txt"}, "init": "mean", "optimizer": "adagrad"}
    reshard.convert(
        source, tmp_path / "tpu", format="tf", to="v5p-8", key="embedding", batch_size=16, **flags
    )
    found = Job(tables={"t": (3, 4)}).restore(tmp_path / "tpu")["t"]["parameters"]
    assert found[[0, 2]].tolist() == [vectors[999], vectors[3]]
    np.testing.assert_allclose(found[1], np.mean([*vectors.values()], axis=0), rtol=1e-6)
    reshard.convert(source, tmp_path / "t.parquet", verify=True)
    assert (
        dict(zip(*pq.read_table(tmp_path / "t.parquet").to_pydict().values(), strict=True))
        == vectors
    )


@pytest.mark.parametrize(
    ("key", "entry", "value", "message"),
    [
        (WEIGHTS, None, 7, r"\(id 100\)"),
        (f"{PREFIX}_mch_counts", 1, 99, "'_mch_counts' at the id 100"),
        (f"{PREFIX}_current_iter_tensor", 0, 0, "_current_iter_tensor"),
        (RAW_IDS, 1, 101, "id 100 only in the first"),
        (RAW_IDS, 2, 101, "id 101 only in the second"),
        (RAW_IDS, slice(2), [100, 3], "would not look for them"),
    ],
)
def test_verify_notices_each_kind_of_loss(source, tmp_path, key, entry, value, message):
    reshard.convert(source, out := tmp_path / "out.safetensors", ranks=4)
    assert reshard.verify(source, out).ok and reshard.verify(out, source).ok
    assert not reshard.verify(source, out, ranks=3).ok
    tensors = load_file(out)
    tensors[key][tensors[ROWS][1] if key == WEIGHTS else entry] = value
    report = reshard.verify(source, save(tensors, out))
    assert any(re.search(message, each.message) for each in report.differences)


@pytest.mark.parametrize(
    ("key", "entry", "value", "message"),
    [
        (RAW_IDS, 8, 3, "the id 3 twice"),
        (ROWS, 0, 15, "each row once"),
        (ROWS, 0, -1, "each row once"),
        (f"{PREFIX}_output_segments_tensor", 2, 17, "do not divide"),
        (f"{PREFIX}_output_segments_tensor", slice(None), -1, "do not divide"),
    ],
)
def test_buffers_that_contradict_themselves_are_damaged(tmp_path, key, entry, value, message):
    tensors = tensors_of(IDS)
    tensors[key][entry] = value
    source = save(tensors, tmp_path / "in.safetensors")
    with pytest.raises(reshard.DamagedError, match=message):
        reshard.convert(source, tmp_path / "out.safetensors", ranks=1)
    with pytest.raises(reshard.DamagedError, match=message):
        reshard.verify(source)


def test_a_buffer_that_we_do_not_know_is_refused(tmp_path):
    tensors = tensors_of(IDS) | {f"{PREFIX}_mch_score": np.arange(16)}
    source = save(tensors, tmp_path / "in.safetensors")
    with pytest.raises(reshard.RefusedError, match="an unknown collision module"):
        reshard.convert(source, tmp_path / "out.safetensors", resize="t=20")


def test_flags_that_would_lose_the_keys(source, tmp_path):
    with pytest.raises(reshard.RefusedError, match="no collision module has its table"):
        reshard.convert(source, tmp_path / "out.safetensors", key="{table}.weight")
    report = reshard.convert(source, tmp_path / "out.npy", ranks=2)
    assert "--ranks" in report.warnings[0]


@pytest.mark.slow
def test_a_crash_at_every_storage_operation(source, tmp_path, monkeypatch):
    disk, out = Disk(monkeypatch), tmp_path / "out/out.safetensors"
    disk.arm()
    reshard.convert(source, out, ranks=4, workers=1)
    operations, whole = len(disk.log), out.read_bytes()
    for position in range(operations):
        shutil.rmtree(out.parent)
        disk.arm(position, True)
        with contextlib.suppress(Crash):
            reshard.convert(source, out, ranks=4, workers=1)
        disk.arm()
        assert not out.exists() or out.read_bytes() == whole
        reshard.convert(source, out, ranks=4, resume=True)
        assert out.read_bytes() == whole

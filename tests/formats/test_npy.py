"""NumPy writes the inputs and loads the outputs."""

import json
import zipfile

import numpy as np
import pytest

import reshard
from tests.support.files import contents
from tests.support.stores import gcs_bucket  # noqa: F401
from tests.support.tf_job import Job, distinct
from tests.support.values import assert_same, read_values

WORDS = distinct((50, 8), "words")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("sparsecore") / "ckpt"
    return prefix, Job(devices=3).save(prefix)


def test_several_tables_make_a_folder_and_come_back(saved, tmp_path):
    prefix, values = saved
    assert reshard.convert(prefix, tmp_path / "out", format="npy", verify=True).verification.ok
    for name, slots in values.items():
        table = np.load(tmp_path / f"out/{name}.npy", mmap_mode="r")
        assert (table.flags.c_contiguous, table.offset % 64) == (True, 0)
        state = np.load(tmp_path / f"out/slots/{name}.accumulators.npy")
        assert_same({name: {"parameters": table, "accumulators": state}}, {name: slots})
    job = {"devices": 4, "cores_per_device": 4, "batch_size": 16, "first_table": "user"}
    reshard.convert(tmp_path / "out", tmp_path / "back", format="tf", **job)
    assert_same(Job().restore(tmp_path / "back"), values)


def test_one_table_makes_a_file(saved, cli, tmp_path):
    (prefix, values), out = saved, tmp_path / "vectors.npy"
    flags = []
    for advice, more in ("--only", ["--only", "user"]), ("--drop-slots", ["--drop-slots"]):
        status, _, error = cli("convert", prefix, out, *flags)
        assert (status, advice in error) == (2, True), error
        flags += more
    assert cli("convert", prefix, out, *flags, "--dtype=float16", "--verify")[0] == 0
    np.testing.assert_array_equal(np.load(out), values["user"]["parameters"].astype("f2"))
    assert cli("verify", prefix, out, *flags, "--dtype=float16")[0] == 0


def test_bfloat16_is_refused_with_a_way_out(saved, tmp_path):
    reshard.convert(saved[0], tmp_path / "in.pt", format="torch", dtype="bfloat16")
    with pytest.raises(reshard.RefusedError, match="--dtype float32"):
        reshard.convert(tmp_path / "in.pt", tmp_path / "out", format="npy")
    reshard.convert(tmp_path / "in.pt", tmp_path / "out", format="npy", dtype="float32")
    expected = read_values(tmp_path / "in.pt")["user"]["parameters"].astype("f4")
    np.testing.assert_array_equal(np.load(tmp_path / "out/user.npy"), expected)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("order", "CF")
def test_tensorflow_restores_an_array(tmp_path, order, version):
    with open(tmp_path / "words.npy", "wb") as file:
        np.lib.format.write_array(file, np.asarray(WORDS, order=order), version)
    job = {"devices": 3, "cores_per_device": 4, "batch_size": 16}
    reshard.convert(tmp_path / "words.npy", tmp_path / "out", format="tf", **job)
    restored = Job(3, 4, {"words": (50, 8)}, "sgd").restore(tmp_path / "out")
    assert_same(restored, {"words": {"parameters": WORDS}})


def test_a_folder_of_someones_arrays_keeps_those_that_are_no_tables(tmp_path):
    arrays = {"words": WORDS, "ids": np.arange(50), "tokens": np.array(["a", None], object)}
    np.savez(tmp_path / "in.npz", **arrays)
    with pytest.raises(reshard.RefusedError, match="Unzip it"):
        reshard.open(tmp_path / "in.npz")
    zipfile.ZipFile(tmp_path / "in.npz").extractall(tmp_path / "in")
    flags = {"table": "w=words", "resize": "w=9", "verify": True}
    assert reshard.convert(tmp_path / "in", tmp_path / "out", **flags).verification.ok
    np.testing.assert_array_equal(np.load(tmp_path / "out/w.npy"), WORDS[:9])
    for name in ("ids.npy", "tokens.npy"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "in" / name).read_bytes()


def test_into_replaces_one_table_of_a_folder(saved, tmp_path):
    reshard.convert(saved[0], tmp_path / "host", format="npy", drop_slots=True)
    np.save(tmp_path / "user.npy", new := saved[1]["user"]["parameters"] + 1)
    flags = {"into": tmp_path / "host", "verify": True}
    assert reshard.convert(tmp_path / "user.npy", tmp_path / "out", **flags).verification.ok
    expected = read_values(tmp_path / "host") | {"user": {"parameters": new}}
    assert_same(read_values(tmp_path / "out"), expected)


def test_any_name_has_a_file(saved, tmp_path):
    names = {"user": "../a/b", "item": "100%", "zip": ".é", "wide": "slots"}
    reshard.convert(saved[0], tmp_path / "out", format="npy", rename=names)
    assert_same(read_values(tmp_path / "out"), {names[t]: v for t, v in saved[1].items()})
    with pytest.raises(reshard.RefusedError, match="--rename"):
        reshard.convert(saved[0], tmp_path / "twins", format="npy", rename="user=ITEM")


def test_an_array_whose_bytes_are_not_its_numbers_is_refused(tmp_path):
    np.save(path := tmp_path / "words.npy", WORDS.astype(">f4"))
    with pytest.raises(reshard.RefusedError, match=r"astype\('<f4'\)"):
        reshard.open(path)
    np.save(path, np.load(path).astype("<f4"))
    assert_same(read_values(path), {"words": {"parameters": WORDS}})
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(reshard.DamagedError, match="after its array"):
        reshard.open(path)


def test_a_record_of_a_later_version_is_refused(saved, tmp_path):
    reshard.convert(saved[0], tmp_path / "out", format="npy")
    marker = tmp_path / "out/reshard_tables.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"version": 2}))
    with pytest.raises(reshard.RefusedError, match="Upgrade"):
        reshard.open(tmp_path / "out")


def test_overwrite_removes_old_tables_and_spares_other_arrays(saved, tmp_path):
    out, flags = tmp_path / "out", {"format": "npy", "overwrite": True, "drop_slots": True}
    reshard.convert(saved[0], out, format="npy")
    reshard.convert(saved[0], out, drop="user", **flags)
    assert sorted(path.stem for path in out.rglob("*.npy")) == ["item", "wide", "zip"]
    np.save(out / "ids.npy", np.arange(3))
    with pytest.raises(reshard.RefusedError, match=r"ids\.npy"):
        reshard.convert(saved[0], out, **flags)


def test_an_interrupted_upload_is_no_checkpoint_and_resumes(saved, tmp_path, gcs_bucket):  # noqa: F811
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    out = f"{gcs_bucket.url}/out"
    with pytest.raises(KeyboardInterrupt):
        reshard.convert(saved[0], out, format="npy", workers=1, progress=interrupt)
    with pytest.raises(reshard.RefusedError):
        reshard.open(out)
    reshard.convert(saved[0], out, format="npy", resume=True)
    reshard.convert(saved[0], tmp_path / "local", format="npy")
    assert contents(gcs_bucket.download("out", tmp_path / "out")) == contents(tmp_path / "local")


def test_a_folder_with_slots_may_be_made_by_hand(tmp_path):
    (tmp_path / "in/slots").mkdir(parents=True)
    arrays = {"a.b": WORDS, "slots/a.b.accumulators": WORDS + 1, "slots/other.momenta": WORDS + 2}
    for name, cells in arrays.items():
        np.save(tmp_path / f"in/{name}.npy", cells)
    expected = {"a.b": {"parameters": WORDS, "accumulators": WORDS + 1}}
    assert_same(read_values(tmp_path / "in"), expected)
    (remark,) = reshard.inspect(tmp_path / "in").remarks
    assert (remark.code, remark.tensors) == ("slots-unclaimed", ("slots/other.momenta",))
    assert not reshard.inspect(tmp_path / "in", slot="a.b:momenta=slots/other.momenta").remarks


def test_an_array_follows_its_table_in_a_folder(tmp_path):
    (tmp_path / "in").mkdir()
    np.save(tmp_path / "in/words.npy", WORDS)
    np.save(tmp_path / "in/counts.npy", np.arange(1, 51))
    flags = {"row_map": {"words": [7, -1, 3]}, "follow": "words=counts", "verify": True}
    assert reshard.convert(tmp_path / "in", tmp_path / "out", **flags).verification.ok
    assert np.load(tmp_path / "out/counts.npy").tolist() == [8, 0, 4]

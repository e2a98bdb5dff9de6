"""What holds for every format of keyed tensors. tests/peers/torch has PyTorch judge the files."""

import posixpath
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

import reshard
from reshard import formats
from reshard.containers.torch import shards
from reshard.model.history import History
from reshard.resolve.sources import read_checkpoint
from tests.support.files import contents
from tests.support.stores import gcs_bucket  # noqa: F401
from tests.support.tf_job import Job
from tests.support.values import assert_same, read_values

NAMES = {"dcp": "out", "torchsnapshot": "out", "torch": "out.pt", "safetensors": "out.safetensors"}
every_format = pytest.mark.parametrize("format", NAMES)
folder_formats = pytest.mark.parametrize("format", ["dcp", "torchsnapshot"])


@pytest.fixture(autouse=True)
def many_shards_and_files(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1500)
    monkeypatch.setattr(shards, "_FILE_BYTES", 9000)


@every_format
def test_there_and_back_needs_no_flags(saved, tmp_path, format):
    out = tmp_path / NAMES[format]
    reshard.convert(saved[0], out, format=format, key="net.{table}.table")
    assert reshard.verify(saved[0], out).ok
    job = {"devices": 4, "cores_per_device": 4, "batch_size": 16, "first_table": "user"}
    reshard.convert(out, tmp_path / "back", format="tf", **job)
    assert_same(Job().restore(tmp_path / "back"), saved[1])
    assert "torch" not in sys.modules


@every_format
def test_odd_names_survive_every_hop(saved, tmp_path, format):
    names = {"user": "a.b/c", "item": "100%", "zip": "é weight", "wide": "state"}
    path = reshard.convert(saved[0], tmp_path / "first", format=format, rename=names).destination
    for other in NAMES:
        report = reshard.convert(path, tmp_path / other, format=other)
        assert_same(read_values(report.destination), {names[t]: v for t, v in saved[1].items()})


@every_format
def test_edits_within_a_format(saved, tmp_path, format):
    path = reshard.convert(saved[0], tmp_path / "in", format=format).destination
    edits = {"drop": "zip", "rename": "user=item2", "resize": "item=7", "add": "new=5x4"}
    reshard.convert(path, tmp_path / "out", **edits)
    assert reshard.verify(path, tmp_path / "out", **edits).ok
    assert not reshard.verify(path, tmp_path / "out").ok
    values = read_values(tmp_path / "out")
    assert sorted(values) == ["item", "item2", "new", "wide"]
    assert_same({"user": values["item2"]}, {"user": saved[1]["user"]})


@every_format
def test_processes_write_the_same_bytes(saved, tmp_path, format, pool):
    reshard.convert(saved[0], tmp_path / "a" / NAMES[format], format=format)
    reshard.convert(saved[0], tmp_path / "b" / NAMES[format], format=format, executor=pool)
    assert contents(tmp_path / "a") == contents(tmp_path / "b") != {}


@every_format
def test_a_resumed_run_writes_the_same_bytes(saved, tmp_path, format):
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    reshard.convert(saved[0], tmp_path / "a" / NAMES[format], format=format)
    out = tmp_path / "b" / NAMES[format]
    with pytest.raises(KeyboardInterrupt):
        reshard.convert(saved[0], out, format=format, progress=interrupt)
    assert not out.exists()
    assert reshard.convert(saved[0], out, format=format, resume=True).bytes_reused
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        yield executor


@every_format
def test_on_an_object_store(saved, tmp_path, format, gcs_bucket):  # noqa: F811
    name, url = NAMES[format], gcs_bucket.url
    reshard.convert(saved[0], f"{url}/a/{name}", format=format)
    reshard.convert(saved[0], tmp_path / "local" / name, format=format)
    assert contents(gcs_bucket.download("a", tmp_path / "a")) == contents(tmp_path / "local")
    only_user = {"drop": ["item", "zip", "wide"], "into": f"{url}/a/{name}"}
    reshard.convert(f"{url}/a/{name}", f"{url}/b/{name}", **only_user)
    assert_same(read_values(f"{url}/b/{name}"), saved[1])


@folder_formats
def test_overwrite_spares_other_files(saved, cli, tmp_path, format):
    command = ["convert", saved[0], tmp_path / "out", "--format", format, "--overwrite"]
    assert cli(*command)[0] == cli(*command, "--drop", "zip")[0] == 0
    assert "zip" not in read_values(tmp_path / "out")
    (tmp_path / "out/notes.txt").write_text("mine")
    before = contents(tmp_path / "out")
    status, _, error = cli(*command)
    assert (status, "notes.txt" in error, contents(tmp_path / "out")) == (2, True, before)


@folder_formats
def test_a_run_folder_means_its_latest_step(saved, tmp_path, format):
    reshard.convert(saved[0], tmp_path / "step_9", format=format, drop="user")
    reshard.convert(saved[0], tmp_path / "step_10", format=format)
    assert_same(read_values(tmp_path), saved[1])


@folder_formats
def test_torchrec_has_no_ftrl(saved, cli, tmp_path, format):
    reshard.convert(saved[0], tmp_path / "in.pt", format="torch", optimizer="ftrl")
    status, _, error = cli("convert", tmp_path / "in.pt", tmp_path / "out", "--format", format)
    assert (status, "--drop-slots" in error, "--optimizer" in error) == (2, True, True)


@pytest.mark.parametrize("key", ["weight", "{name}.weight", ""])
def test_a_key_must_tell_tables_apart(saved, cli, tmp_path, key):
    status, _, error = cli("convert", saved[0], tmp_path / "out", "--format=dcp", f"--key={key}")
    assert (status, "{table}" in error) == (2, True)


@every_format
def test_bags_and_sequence_tables_each_get_their_key(saved, cli, tmp_path, format):
    out = tmp_path / NAMES[format]
    keys = ["--key=ebc.embedding_bags.{table}.weight", "--key=zip=ec.embeddings.{table}.weight"]
    assert cli("convert", saved[0], out, "--format", format, "--drop-slots", *keys)[0] == 0
    stored = {t.name: t.tensors["parameters"].key for t in read_checkpoint(out).tables}
    assert stored["zip"].endswith("ec.embeddings.zip.weight")
    assert stored["user"].endswith("ebc.embedding_bags.user.weight")
    assert_same(read_values(out), {t: {"parameters": v["parameters"]} for t, v in saved[1].items()})


@pytest.mark.parametrize("format", [*NAMES, "npy"])
def test_each_result_has_its_own_history(saved, tmp_path, format):
    first = reshard.convert(saved[0], tmp_path / "first", format=format).destination
    second = reshard.convert(first, tmp_path / "second", resize="item=7").destination
    origins = History.of(formats.read(second)).origins
    assert [posixpath.basename(each.source) for each in origins] == [
        "ckpt",
        posixpath.basename(first),
    ]

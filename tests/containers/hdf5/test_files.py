"""The forms of a Keras checkpoint: a file, a sharded set, an archive and a folder."""

import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest

import reshard
from reshard.containers import zip as zips
from reshard.containers.hdf5 import writer
from reshard.errors import DamagedError, RefusedError
from tests.formats.keras.fixtures import (
    ARCHIVE,
    EXPECTED,
    WEIGHTS,
    members,
    topology_file,
    weights_file,
    write_archive,
)
from tests.support.files import contents
from tests.support.values import assert_same, load_npz, read_values

VALUES = load_npz(EXPECTED)


@pytest.fixture
def convert(tmp_path):
    def run(name, source=ARCHIVE, **flags):
        flags = {"to": "v5p-8", "source_layouts": topology_file(tmp_path)} | flags
        return reshard.convert(source, tmp_path / name, **flags)

    return run


@pytest.fixture
def sharded(tmp_path, convert, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 20_000)
    convert("set/m.weights.json")
    return tmp_path / "set"


@pytest.mark.parametrize("name", ["out.keras", "out.weights.h5", "out.weights.json", "folder"])
def test_the_bytes_do_not_vary_from_run_to_run(tmp_path, convert, name):
    convert(f"first/{name}", workers=1)
    command = [sys.executable, "-m", "reshard", "convert", ARCHIVE, tmp_path / "second" / name]
    command += ["--to=v5p-8", "--memory=64KiB", "--source-layouts", topology_file(tmp_path)]
    subprocess.run(command, check=True, capture_output=True)
    assert contents(tmp_path / "first") == contents(tmp_path / "second")
    assert_same(read_values(tmp_path / "first" / name), VALUES)


def test_everything_else_in_the_archive_is_kept(tmp_path, convert, monkeypatch):
    with h5py.File(weights := weights_file(tmp_path), "a") as file:
        file["extra/words"] = ["é", "b"]
        file["extra/flags"], file["extra/none"] = [True, False], np.zeros((0, 3))
        file["extra/big_endian"] = np.arange(3, dtype=">i4")
        file.create_dataset("extra/packed", data=np.arange(99.0), compression="gzip")
        file["extra"].attrs.update(sizes=[1, 2], names=[b"a", b"bc"], text="é")
    assets = {"assets/a.txt": b"a", "assets/empty": b""}
    source = write_archive(tmp_path / "in.keras", {WEIGHTS: weights.read_bytes(), **assets})
    monkeypatch.setattr(zips, "ZIP64_FROM", 100)
    assert convert("out.keras", source, verify=True).verification.ok
    stored = members(tmp_path / "out.keras")
    (tmp_path / "out.h5").write_bytes(stored.pop(WEIGHTS))
    assert stored == {name: data for name, data in members(source).items() if name != WEIGHTS}
    with h5py.File(weights) as old, h5py.File(tmp_path / "out.h5") as new:
        for group in ("extra", "head/vars", "optimizer/vars"):
            np.testing.assert_equal(dict(new[group].attrs), dict(old[group].attrs))
            np.testing.assert_equal(*({k: v[()] for k, v in f[group].items()} for f in (new, old)))


def test_an_archives_checksum_is_checked_on_every_path(tmp_path, convert):
    convert("host.keras")
    for name, flags in (
        ("bad.keras", {"source": tmp_path / "bad.keras"}),
        (
            "host.keras",
            {"to": None, "into": tmp_path / "host.keras"},
        ),
    ):
        data = (ARCHIVE if name == "bad.keras" else tmp_path / name).read_bytes()
        with h5py.File(weights_file(tmp_path)) as file:
            kernel = file["head/vars/0"][()].tobytes()
        (tmp_path / name).write_bytes(data.replace(kernel, kernel[::-1]))
        with pytest.raises(DamagedError, match="checksum"):
            convert("out.keras", **flags)


def test_a_compressed_archive_reads_once_it_is_unzipped(tmp_path):
    path = write_archive(tmp_path / "m.keras", {}, zipfile.ZIP_DEFLATED)
    with pytest.raises(RefusedError, match="Unzip it"):
        read_values(path)
    with zipfile.ZipFile(path) as archive:
        archive.extractall(tmp_path / "m")
    assert_same(read_values(tmp_path / "m", source_layouts=topology_file(tmp_path)), VALUES)


def test_a_part_of_a_set_is_never_the_whole(sharded):
    shards = sorted(sharded.glob("*.h5"))
    assert len(shards) > 1
    for path in (sharded, *shards):
        assert_same(read_values(path), VALUES)
    data = shards[1].read_bytes()
    shards[1].write_bytes(shards[0].read_bytes())
    with pytest.raises(DamagedError, match="does not fit its files"):
        read_values(sharded)
    shards[1].write_bytes(data)
    (sharded / "m.weights.json").unlink()
    for shard in shards:
        with pytest.raises(RefusedError, match="one shard of a set"):
            read_values(shard)


def test_a_set_is_not_replaced_file_by_file(sharded, convert):
    before = contents(sharded)
    with pytest.raises(RefusedError, match="cannot be replaced in one step"):
        convert("set/m.weights.json", to="v6e-8", overwrite=True)
    assert before.items() <= contents(sharded).items()


def test_a_folder_stands_for_its_latest_epoch(tmp_path, convert):
    convert("run/epoch_00009.weights.h5", drop=["zip"])
    convert("run/epoch_00010.weights.h5")
    assert_same(read_values(tmp_path / "run"), VALUES)


@pytest.mark.parametrize("link", [h5py.SoftLink("/head"), h5py.ExternalLink("other.h5", "/")])
def test_links_are_refused(tmp_path, link):
    with h5py.File(path := weights_file(tmp_path), "a") as file:
        file["link"] = link
    with pytest.raises(RefusedError, match="'link' is a link"):
        read_values(path)


def test_a_zeroed_heap_does_not_hang(tmp_path):
    data = bytearray((path := weights_file(tmp_path)).read_bytes())
    start = data.index(b"GCOL") + 16
    data[start : start + 128] = bytes(128)
    path.write_bytes(data)
    command = [sys.executable, "-m", "reshard", "inspect", path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert "heap of strings is broken" in " ".join(result.stderr.split())


@pytest.mark.parametrize("name", ["m.keras", "m.h5", "m.weights.h5", "m.weights.json"])
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4096\n"
    (tmp_path / name).write_text(pointer)
    with pytest.raises(RefusedError, match="Git LFS pointer"):
        reshard.inspect(tmp_path / name)

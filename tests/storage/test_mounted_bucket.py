"""A mount such as gcsfuse uploads a file at each close. No real one is used: calls are counted."""

import builtins
import contextlib
import errno
import os
from collections import Counter

import numpy as np
import pytest

import reshard
from reshard import storage
from reshard.errors import DamagedError, RefusedError, StorageError
from reshard.storage import local, mounts
from reshard.storage.base import Upload
from reshard.storage.lock import lock
from tests.support.faults import Disk
from tests.support.files import contents
from tests.support.formats import WRITERS, published


@pytest.fixture
def mount(tmp_path, monkeypatch):
    (folder := tmp_path / "mount").mkdir()
    monkeypatch.setenv("RESHARD_BUCKET_MOUNTS", str(folder))
    return folder


def test_the_mount_table_is_read(tmp_path, monkeypatch):
    (tmp_path / "table").write_text(
        "/dev/sda / ext4 rw 0 0\n"
        f"models {tmp_path}/my\\040bucket fuse.gcsfuse rw,nosuid 0 0\n"
        f"tmpfs {tmp_path}/my\\040bucket/ram tmpfs rw 0 0\n"
    )
    monkeypatch.setattr(mounts, "TABLE", tmp_path / "table")
    (tmp_path / "link").symlink_to("my bucket")
    names = ["my bucket", "my bucket/a/b", "link/a", "my bucket-2", "my bucket/ram/a"]
    stores = [storage.store_for(f"{tmp_path}/{name}") for name in names]
    assert [store.seekable for store in stores] == [False, False, False, True, True]
    assert [store.renames_folders for store in stores] == [False, False, False, True, True]

    for name in ("my bucket/ram/file", "disk"):
        local.create(f"{tmp_path}/{name}", 1 << 20)
    assert (tmp_path / "my bucket/ram/file").stat().st_blocks == 0


@pytest.mark.parametrize(
    ("source", "system_type", "is_bucket"),
    [
        ("my-models", "fuse", True),  # gcsfuse on GKE
        ("_", "fuse", True),  # the same, with every bucket
        ("blobfuse2", "fuse", True),
        ("mountpoint-s3", "fuse", True),
        ("s3fs", "fuse.s3fs", True),
        ("/dev/fuse", "fuse", False),
        ("/dev/sdb1", "fuseblk", False),
        ("fusectl", "fusectl", False),
        ("me@host:/data", "fuse.sshfs", False),
        ("JuiceFS:data", "fuse.juicefs", False),
    ],
)
def test_which_mounts_are_buckets(source, system_type, is_bucket, tmp_path, monkeypatch):
    (tmp_path / "table").write_text(f"{source} {tmp_path}/data {system_type} rw,user_id=0 0 0\n")
    monkeypatch.setattr(mounts, "TABLE", tmp_path / "table")
    store = storage.store_for(f"{tmp_path}/data/run/ckpt")
    assert store.seekable == store.renames_folders != is_bucket


def test_a_mount_that_cannot_rename_is_told_before_any_row_moves(steps, mount, monkeypatch):
    def unsupported(path, new_path):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS), path, None, new_path)

    monkeypatch.setattr(os, "replace", unsupported)
    progress = []
    with pytest.raises(StorageError, match=r"cannot rename a file.*bucket's URL"):
        reshard.convert(
            steps[1], mount / "ckpt", to="v6e-1", progress=lambda *p: progress.append(p)
        )
    assert progress == os.listdir(mount) == []


@pytest.mark.parametrize("writer", WRITERS)
def test_each_file_is_written_once_and_no_folder_is_renamed(
    steps, mount, tmp_path, monkeypatch, writer
):
    name, flags = WRITERS[writer]
    reshard.convert(steps[1], tmp_path / "disk" / name, **flags)
    opened, real_open, real_replace = Counter(), os.open, os.replace

    class FrontToBack:
        def __init__(self, path, mode):
            assert mode in ("xb", "wb")
            opened[path] += 1
            file = self._file = builtins.open(path, mode)  # noqa: SIM115
            self.write, self.flush, self.fileno = file.write, file.flush, file.fileno

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self._file.close()

    def only_to_read(path, flags, *rest, **keywords):
        assert flags & os.O_ACCMODE == os.O_RDONLY, path
        return real_open(path, flags, *rest, **keywords)

    def only_files(path, new_path):
        assert os.path.isfile(path)
        opened[new_path] += opened.pop(path)
        real_replace(path, new_path)

    with monkeypatch.context() as patch:
        patch.setattr(local, "open", FrontToBack, raising=False)
        patch.setattr(os, "open", only_to_read)
        patch.setattr(os, "replace", only_files)
        reshard.convert(steps[1], mount / name, **flags)
    files = [str(path) for path in mount.rglob("*") if path.is_file()]
    assert {opened[path] for path in files} == {1}
    assert not any(mount.rglob("*.reshard"))
    np.testing.assert_equal(published(mount / name), published(tmp_path / "disk" / name))


@pytest.mark.parametrize("writer", WRITERS)
def test_a_failed_run_is_resumed(steps, mount, monkeypatch, writer):
    (name, flags), disk = WRITERS[writer], Disk(monkeypatch)
    reshard.convert(steps[1], mount / "whole" / name, workers=1, **flags)
    creations = [at for at, (operation, _) in enumerate(disk.log) if operation == "create"]
    whole = published(mount / "whole" / name)
    for position in {creations[len(creations) // 2], *creations[-3:]}:
        out = mount / str(position) / name
        disk.arm(position)
        with contextlib.suppress(StorageError):
            reshard.convert(steps[1], out, workers=1, **flags)
        disk.arm()
        # Until its marker arrives, a folder is named as incomplete.
        with contextlib.suppress(DamagedError):
            np.testing.assert_equal(published(out) or whole, whole)
        reshard.convert(steps[1], out, resume=True, **flags)
        np.testing.assert_equal(published(out), whole)


def test_a_file_of_several_parts_and_one_that_is_abandoned(mount):
    data, paths = memoryview(os.urandom(1000)), [f"{mount}/sub/{name}" for name in "ab"]
    writer = storage.store_for(paths[0]).writer(dict.fromkeys(paths, Upload(1000, 300)))
    for offset in range(0, 1000, 125):
        writer.write(paths[0], offset, data[offset : offset + 125])
    writer.write(paths[1], 0, data[:500])
    writer.close(failed=True)
    assert list(contents(mount).values()) == [data]


def test_the_lock_is_one_that_other_machines_see(mount):
    with lock(f"{mount}/work"):
        assert len(os.listdir(mount / "work/lock")) == 1
    assert os.listdir(mount) == []


def test_the_whole_mount_can_be_the_destination_but_is_not_replaced(steps, mount):
    reshard.convert(steps[1], mount, format="dcp", verify=True)
    assert os.listdir(mount.parent) == ["mount"]
    before = contents(mount)
    with pytest.raises(RefusedError, match="Write to a new folder"):
        reshard.convert(steps[0], mount, format="dcp", overwrite=True)
    assert contents(mount) == before

"""A run that is killed while it writes a small file leaves no draft of it in the result."""

import contextlib
import os

import numpy as np
import pytest

import reshard
from reshard.storage import local
from tests.support.faults import Crash, Disk
from tests.support.formats import WRITERS
from tests.support.tf_job import Job


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.fixture(params=["disk", "mount"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "mount":
        monkeypatch.setenv("RESHARD_BUCKET_MOUNTS", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.slow
def test_a_kill_before_each_rename(steps, folder, monkeypatch, writer):
    (name, flags), disk = WRITERS[writer], Disk(monkeypatch)
    reshard.convert(steps[1], folder / "run-000" / name, workers=1, **flags)
    renames = [n for n, (operation, _) in enumerate(disk.log) if operation == "replace"]
    assert len(renames) > 3
    for position in renames:
        out = folder / f"run-{position:03}"
        disk.arm(position, crashes=True)
        with contextlib.suppress(Crash):
            reshard.convert(steps[1], out / name, workers=1, **flags)
        disk.arm()
        assert [n for n in names_in(out) if local.is_draft(n) and ".reshard/" not in n] == []
        reshard.convert(steps[1], out / name, resume=True, **flags)
        assert names_in(out) == names_in(folder / "run-000"), position


def test_a_draft_that_an_older_release_left_is_not_published(steps, folder, monkeypatch):
    real_replace = os.replace

    def killed_at_the_marker(path, new_path):
        if new_path.endswith("/.metadata"):
            real_replace(path, new_path.replace("/.metadata", "/..metadata.0123abcd.draft"))
            raise Crash
        real_replace(path, new_path)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(os, "replace", killed_at_the_marker)
        reshard.convert(steps[1], folder / "out", format="dcp")
    assert list(folder.rglob("*.draft"))
    assert reshard.convert(steps[1], folder / "out", format="dcp", resume=True).bytes_reused
    assert not list(folder.rglob("*.draft"))


def export_layouts(source, folder):
    reshard.export_layouts(Job(2, 2).embedding(), folder / "layouts.pbtxt")


def write_limits(source, folder):
    columns = {table.name: np.zeros((16, 1), int) for table in reshard.inspect(source).tables}
    np.savez(ids := folder.parent / "ids.npz", **columns)
    reshard.fit(source, "v6e-4", ids=ids, batch_size=4, write_limits=folder)


@pytest.mark.parametrize("write", [export_layouts, write_limits])
def test_the_next_run_removes_a_draft_from_the_users_folder(steps, tmp_path, monkeypatch, write):
    def killed(*_):
        raise Crash

    out = tmp_path / "out"
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(os, "replace", killed)
        patch.setattr(os, "unlink", killed)
        write(steps[1], out)
    (draft,) = out.rglob("*.draft")
    write(steps[1], out)
    assert draft.exists(), "Another host may still be writing it."
    os.utime(draft, (0, 0))
    write(steps[1], out)
    assert not draft.exists()

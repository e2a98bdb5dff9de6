"""An interrupted run of a release ends in the right result, redone or not."""

import os
import shutil

import pytest

import reshard
from tests.released import cases
from tests.released.releases import EDITS, SECOND, SOURCE, STORED

pytestmark = pytest.mark.skipif(not os.path.isdir(cases.HERE), reason="needs Linux's /proc")


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@cases.for_each(lambda release: release.interrupted)
def test_it_resumes(release, name, tmp_path, monkeypatch):
    options = release.interrupted[name]
    cases.copy_inputs(tmp_path)
    out = shutil.copytree(STORED / release.folder / "interrupted" / name, tmp_path / "out")
    assert list(out.rglob("journal/tasks-0.json"))
    monkeypatch.chdir(tmp_path)

    report = cases.convert_here(options, resume=True)

    released = release.answers("results")[name.removesuffix("-half").removesuffix("-step")]
    assert cases.digests(report.destination) == released["digests"]
    assert reshard.verify(SOURCE, report.destination, **EDITS).ok
    # Nothing of the old run is left. The exception is a run into Orbax with no --step: 4acf160
    # lost the source's step there, so its files lie where step 0 would be.
    if (release.commit, name) != ("4acf160", "orbax"):
        cases.convert(options, tmp_path / "uninterrupted")
        assert files_in(out) == files_in(tmp_path / "uninterrupted")


@pytest.mark.parametrize("name", ["tf", "orbax", "dcp", "npy", "safetensors"])
def test_it_resumes_on_a_mount_that_the_release_took_for_a_disk(name, tmp_path, monkeypatch):
    monkeypatch.setenv("RESHARD_BUCKET_MOUNTS", str(tmp_path))
    test_it_resumes(SECOND, name, tmp_path, monkeypatch)

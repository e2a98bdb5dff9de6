"""A run of release 4acf160 that was interrupted ends in the right result, redone or not."""

import os
import shutil

import pytest

import reshard
from tests.released import cases

pytestmark = pytest.mark.skipif(not os.path.isdir(cases.HERE), reason="needs Linux's /proc")


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.mark.parametrize("name", cases.INTERRUPTED)
def test_it_resumes(name, tmp_path, monkeypatch):
    options = cases.INTERRUPTED[name]
    cases.copy_inputs(tmp_path)
    out = shutil.copytree(cases.STORED / "interrupted" / name, tmp_path / "out")
    assert list(out.rglob("journal/tasks-0.json"))
    monkeypatch.chdir(tmp_path)

    report = cases.convert_here(options, resume=True)

    released = cases.answers("results")[name.partition("-")[0]]
    assert cases.digests(report.destination) == released["digests"]
    assert reshard.verify(cases.SOURCE, report.destination, **cases.EDITS).ok
    # Nothing of the old run is left. The exception is a run into Orbax with no --step: the release
    # lost the source's step there, so its files lie where step 0 would be.
    if name != "orbax":
        cases.convert(options, tmp_path / "uninterrupted/result")
        assert files_in(out) == files_in(tmp_path / "uninterrupted")

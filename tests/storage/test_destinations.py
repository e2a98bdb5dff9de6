"""Every format leaves people's folders as they were."""

import contextlib
import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import reshard
from reshard.errors import RefusedError
from reshard.storage import mounts
from reshard.storage.lock import lock
from tests.support.faults import Crash, Disk
from tests.support.files import contents
from tests.support.formats import WRITERS, published

every_writer = pytest.mark.parametrize("writer", WRITERS)


def convert(source, folder, writer, **more):
    """Gives the result's own path, which for Orbax is a step inside DST."""
    name, flags = WRITERS[writer]
    return Path(reshard.convert(source, folder / name, **flags, **more).destination)


def place_of(source, folder, writer):
    return convert(source, folder, writer, dry_run=True)


@pytest.fixture(scope="module")
def results(steps, tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    return {writer: convert(steps[1], folder / writer, writer) for writer in WRITERS}


@every_writer
def test_overwrite_deletes_no_file_of_the_users(steps, results, tmp_path, writer):
    result = convert(steps[0], tmp_path, writer)
    home = result if result.is_dir() else result.parent
    (home / "notes").mkdir()
    mine = [home / "notes/todo.md", home / "eval.csv"]
    for file in mine:
        file.write_text("mine")
    (home / "link").symlink_to("/nowhere")
    if result.is_dir():
        before = contents(result)
        with pytest.raises(RefusedError, match=r"delete 'eval.csv', 'link', 'notes/todo.md'"):
            convert(steps[1], tmp_path, writer, overwrite=True)
        assert contents(result) == before
        for name in ("notes", "eval.csv", "link"):
            shutil.move(home / name, tmp_path)
        home = tmp_path
    convert(steps[1], tmp_path, writer, overwrite=True)
    assert (home / "notes/todo.md").read_text() == (home / "eval.csv").read_text() == "mine"
    np.testing.assert_equal(published(result), published(results[writer]))


def test_a_file_that_is_saved_during_the_run_is_kept(steps, tmp_path):
    result = convert(steps[0], tmp_path, "dcp")
    save = lambda *_: (result / "notes.txt").write_text("mine")  # noqa: E731
    with pytest.raises(RefusedError, match=r"would delete 'notes\.txt'"):
        convert(steps[1], tmp_path, "dcp", overwrite=True, progress=save)
    (result / "notes.txt").unlink()
    convert(steps[1], tmp_path, "dcp", overwrite=True, resume=True, verify=True)


@every_writer
def test_modes_survive_an_overwrite(steps, tmp_path, writer):
    result = convert(steps[0], tmp_path, writer)
    for path in tmp_path.rglob("*"):
        path.chmod(0o710 if path.is_dir() else 0o600)
    assert convert(steps[1], tmp_path, writer, overwrite=True) == result
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes - {(True, 0o710)} == {(False, 0o600)}


@pytest.mark.parametrize("volume", [False, True])
@every_writer
def test_an_empty_folder_is_filled(steps, results, tmp_path, monkeypatch, writer, volume):
    result = place_of(steps[1], tmp_path / "above", writer)
    home = result if results[writer].is_dir() else result.parent
    home.mkdir(parents=True, mode=0o750)
    if volume:
        (home / "lost+found").mkdir()
        (tmp_path / "table").write_text(f"/dev/sdb {home} ext4 rw 0 0\n")
        monkeypatch.setattr(mounts, "TABLE", tmp_path / "table")
    before, beside = home.stat(), set()
    look = lambda *_: beside.update(os.listdir(home.parent))  # noqa: E731
    convert(steps[1], tmp_path / "above", writer, progress=look)
    assert (home.stat().st_ino, home.stat().st_mode) == (before.st_ino, before.st_mode)
    assert not volume or beside - {"table"} == {home.name}
    assert not any(tmp_path.rglob("*.reshard"))
    np.testing.assert_equal(published(result), published(results[writer]))
    convert(steps[1], tmp_path / "above", writer, resume=True)


def test_the_current_folder_is_filled(steps, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reshard.convert(steps[1], ".", format="dcp")
    assert ".metadata" in os.listdir(".")


@every_writer
def test_a_crash_while_filling_is_resumed(steps, results, tmp_path, monkeypatch, writer):
    if not results[writer].is_dir():
        writer = "dcp"
    disk, result = Disk(monkeypatch), place_of(steps[1], tmp_path, writer)

    def from_empty(position=None):
        shutil.rmtree(result, ignore_errors=True)
        result.mkdir(parents=True)
        disk.arm(position, crashes=position is not None)
        convert(steps[1], tmp_path, writer, workers=1)

    from_empty()
    from_empty()
    moves = [
        at
        for at, (operation, path) in enumerate(disk.log)
        if operation == "replace" and Path(path).parent == result
    ]
    assert moves
    for position in moves[-2:]:
        with pytest.raises(Crash):
            from_empty(position)
        disk.arm()
        convert(steps[1], tmp_path, writer, workers=1, resume=True)
        assert contents(result) == contents(results[writer])


@every_writer
def test_a_destination_inside_the_source_is_refused(results, writer):
    name, flags = WRITERS[writer]
    step = results[writer if writer.startswith("orbax") else "orbax"]
    for source in filter(Path.is_dir, (results[writer], step)):
        before = contents(source)
        with pytest.raises(RefusedError, match="is inside the checkpoint"):
            reshard.convert(source, source / "export" / name, **{"format": writer} | flags)
        assert contents(source) == before


def test_a_jax_step_is_not_turned_into_a_keras_one(results, tmp_path):
    with pytest.raises(RefusedError, match=r"--key leaves no table.*give --into"):
        convert(results["orbax"], tmp_path, "orbax-keras")
    host = results["orbax-keras"]
    report = reshard.convert(results["orbax"], tmp_path / "new", into=host)
    np.testing.assert_equal(published(report.destination), published(host))


@every_writer
def test_an_export_that_becomes_the_latest_says_so(steps, tmp_path, writer):
    (name, flags), run = WRITERS[writer], tmp_path / "run"

    def export(source, step):
        if writer == "orbax":
            return reshard.convert(source, run, step=step, **flags)
        return reshard.convert(source, run / f"model-{step}{Path(name).suffix}", **flags)

    source = export(steps[1], 100).destination
    (run / "checkpoint").unlink(missing_ok=True)
    for step in (50, 200):
        report, latest = export(source, step), None
        with contextlib.suppress(RefusedError):
            latest = reshard.open(run).path
        said = any("is now the latest" in warning for warning in report.warnings)
        assert said == (latest == report.destination)


@every_writer
def test_a_dry_run_shows_the_plan_for_an_existing_destination(steps, results, writer):
    (name, flags), folder = WRITERS[writer], results[writer].parents[writer.startswith("orbax")]
    before = contents(folder)
    report = reshard.convert(steps[0], folder / name, dry_run=True, **flags)
    assert report.bytes_to_move
    assert any("would be refused" in text and "--overwrite" in text for text in report.warnings)
    assert contents(folder) == before


@every_writer
def test_resume_says_that_the_latest_has_moved_on(steps, results, tmp_path, writer):
    (name, flags), run = WRITERS[writer], tmp_path / "run"
    # These two name their result after the source's step.
    out = f"{tmp_path}/out/" if writer in ("tf", "orbax") else tmp_path / name

    def interrupt(*_):
        raise KeyboardInterrupt

    reshard.convert(steps[1], run / "ckpt-100", like=steps[1])
    with pytest.raises(KeyboardInterrupt):
        reshard.convert(run, out, progress=interrupt, **flags)
    [work] = tmp_path.rglob("*.reshard")
    reshard.convert(steps[0], run / "ckpt-200", like=steps[0], set_latest=True)
    try:
        message = " ".join(reshard.convert(run, out, resume=True, **flags).warnings)
    except RefusedError as refusal:
        message = str(refusal)
    assert f"read {run}/ckpt-100, but the source is now {run}/ckpt-200" in message
    assert str(work) in message
    finished = reshard.convert(run / "ckpt-100", out, resume=True, **flags).destination
    np.testing.assert_equal(published(finished), published(results[writer]))
    assert not work.exists()


@every_writer
def test_a_path_that_is_not_utf8(steps, results, tmp_path, writer, caplog):
    # pytest-xdist cannot carry a captured warning that names such a path.
    caplog.set_level("ERROR", "reshard")
    (name, flags), odd = WRITERS[writer], os.fsdecode(b"caf\xe9")
    for folder, file in ((tmp_path / odd, name), (tmp_path / "plain", odd + name)):
        try:
            reshard.convert(steps[1], folder / file, verify=True, **flags)
        except RefusedError as refusal:
            assert "UTF-8" in str(refusal)
            assert published(folder / file) is None
        else:
            np.testing.assert_equal(published(folder / file), published(results[writer]))


def test_an_object_name_that_is_not_utf8(steps):
    with pytest.raises(RefusedError, match="is not UTF-8"):
        reshard.convert(steps[1], os.fsdecode(b"ftp://127.0.0.1/caf\xe9"), to="unsharded")


def test_threads_that_race_for_a_lock_hold_it_or_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    inside = threading.Lock()

    def contend(_):
        with contextlib.suppress(RefusedError), lock(f"{tmp_path}/new/.work"):
            assert inside.acquire(blocking=False)
            os.listdir(tmp_path)
            inside.release()
            return True
        return False

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(contend, range(1000))) == {True, False}

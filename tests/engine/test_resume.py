import errno
import fcntl
import json
import os
import shutil
import threading

import pytest

import reshard
from reshard.engine import journal, tasks
from reshard.errors import RefusedError
from reshard.plan import seeking
from tests.support.faults import Disk
from tests.support.files import contents
from tests.support.values import assert_same, read_values

FLAGS = {"to": "v6e-3", "workers": 1}
SHAPES = {"a": (50_000, 8), "b": (40_000, 8), "c": (9, 5)}


@pytest.fixture(scope="module")
def saved(make_checkpoint):
    """A source that is large enough for several tasks, and its values."""
    prefix = make_checkpoint(SHAPES)
    return prefix, read_values(prefix)


@pytest.fixture
def interrupted(saved, tmp_path, monkeypatch, cli):
    """A source, and a destination on a disk that filled up half-way."""
    source = shutil.copytree(saved[0].parent, tmp_path / "source")
    with monkeypatch.context() as patch:
        disk = Disk(patch)
        reshard.convert(source, tmp_path / "whole/b", **FLAGS)
        limit, real = sum(name == "pwrite" for name, _ in disk.log) // 2, os.pwrite

        def fills_up(*arguments):
            if sum(name == "pwrite" for name, _ in disk.log) >= limit:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*arguments)

        disk.arm()
        patch.setattr(os, "pwrite", fills_up)
        status, _, message = cli("convert", source, tmp_path / "out/b", "--to=v6e-3", "--workers=1")
    assert status == 3
    assert "No space left on device" in message
    assert "--resume" in message
    return source, tmp_path / "out/b"


def test_only_what_is_unfinished_is_done_again(interrupted, saved, tmp_path, monkeypatch):
    done, run_task = [], tasks.run_task
    monkeypatch.setattr(tasks, "run_task", lambda t, *a: done.append(t.nbytes) or run_task(t, *a))
    report = reshard.convert(*interrupted, to="v6e-3", resume=True, workers=2, memory="9M")
    assert 0.3 < report.bytes_reused / report.bytes_to_move < 0.6
    resumed = sum(done)
    reshard.convert(interrupted[0], tmp_path / "again/b", **FLAGS)
    assert resumed < 0.7 * (sum(done) - resumed)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert_same(read_values(report.destination), saved[1])


def test_without_resume_it_starts_over(interrupted, tmp_path):
    assert reshard.convert(*interrupted, **FLAGS).bytes_reused == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize(
    "flags", [{"to": "v6e-4"}, {"slot_init": "accumulators=1"}, {"batch_size": 32}]
)
def test_another_plan_is_refused(interrupted, flags):
    with pytest.raises(RefusedError, match="plan has changed"):
        reshard.convert(*interrupted, resume=True, **FLAGS | flags)
    assert reshard.convert(*interrupted, resume=True, **FLAGS).bytes_reused


def test_the_same_result_in_other_tasks_starts_over(interrupted, tmp_path, monkeypatch):
    monkeypatch.setattr(seeking, "task_bytes", lambda total: total)
    assert reshard.convert(*interrupted, resume=True, **FLAGS).bytes_reused == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_another_source_is_refused(interrupted, make_checkpoint):
    shutil.copytree(make_checkpoint(SHAPES, seed=1).parent, interrupted[0], dirs_exist_ok=True)
    with pytest.raises(RefusedError, match="source has changed"):
        reshard.convert(*interrupted, resume=True, **FLAGS)


@pytest.mark.parametrize("pattern", ["b.data-*", ".b.reshard/journal/tasks-*"])
def test_leftovers_that_were_cut_short_are_not_trusted(interrupted, tmp_path, pattern):
    for path in (tmp_path / "out").glob(pattern):
        os.truncate(path, 100)
    assert reshard.convert(*interrupted, resume=True, **FLAGS).bytes_reused == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_a_journal_of_a_newer_version_is_refused(interrupted, tmp_path):
    header = tmp_path / "out/.b.reshard/journal/run.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"version": journal.VERSION + 1}))
    with pytest.raises(RefusedError, match="newer"):
        reshard.convert(*interrupted, resume=True, **FLAGS)


def test_resuming_what_is_finished_changes_nothing(saved, tmp_path):
    reshard.convert(saved[0], tmp_path / "b", **FLAGS)
    before = contents(tmp_path)
    report = reshard.convert(saved[0], tmp_path / "b", resume=True, **FLAGS)
    assert report.bytes_reused == report.bytes_to_move
    for other in {"to": "v6e-4"}, {"batch_size": 32}, {"key": "elsewhere"}:
        with pytest.raises(RefusedError, match="already exists"):
            reshard.convert(saved[0], tmp_path / "b", resume=True, **FLAGS | other)
    assert contents(tmp_path) == before


def test_a_refusal_keeps_what_was_done(interrupted, monkeypatch):
    def refuse(*_):
        raise RefusedError("denied")

    with monkeypatch.context() as patch, pytest.raises(RefusedError, match="denied"):
        patch.setattr(tasks, "run_task", refuse)
        reshard.convert(*interrupted, resume=True, **FLAGS)
    assert reshard.convert(*interrupted, resume=True, **FLAGS).bytes_reused


@pytest.mark.parametrize("has_locks", [True, False])
def test_two_runs_never_interleave(saved, tmp_path, monkeypatch, has_locks):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", unsupported)
    inside, go_on = threading.Event(), threading.Event()

    def pause(*_):
        inside.set()
        go_on.wait(30)

    arguments = (saved[0], tmp_path / "b")
    first = threading.Thread(
        target=reshard.convert, args=arguments, kwargs=FLAGS | {"progress": pause}
    )
    first.start()
    try:
        assert inside.wait(30)
        for flags in {}, {"resume": True}, {"overwrite": True}:
            with pytest.raises(RefusedError, match="Another run"):
                reshard.convert(*arguments, to="v6e-5", **flags)
    finally:
        go_on.set()
        first.join()
    assert_same(read_values(tmp_path / "b"), saved[1])
    assert not list(tmp_path.glob(".*"))


def test_an_older_version_s_journal_of_another_plan_starts_over(interrupted, saved, caplog):
    header = interrupted[1].with_name(".b.reshard") / "journal/run.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"version": 1}))
    assert reshard.convert(*interrupted, resume=True, to="v6e-4").bytes_reused == 0
    assert "starts over" in caplog.text
    assert_same(read_values(interrupted[1]), saved[1])

"""Whatever fails, and whenever: the source is intact, the destination is absent or whole, and
--resume finishes it."""

import contextlib
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import reshard
from reshard.errors import ReshardError
from tests.support import formats
from tests.support.faults import Crash, Disk
from tests.support.files import contents
from tests.support.formats import published

WRITERS = formats.WRITERS | formats.QUANTIZERS
SHAPES = {"a": (30, 8), "b": (9, 8), "c": (50, 5)}


@pytest.fixture(scope="module")
def steps(make_checkpoint):
    return [make_checkpoint(SHAPES, to="v6e-3", seed=seed).parent for seed in (1, 2)]


def same(left, right):
    try:
        np.testing.assert_equal(left, right)
    except AssertionError:
        return False
    return True


def visible(folder):
    """The work folder, or a small file's draft, may outlast a failure to remove it."""
    files = contents(folder).items()
    return {name: data for name, data in files if not re.search(r"\.reshard/|\.draft$", name)}


@pytest.mark.parametrize(
    ("crashes", "overwrite"),
    [
        pytest.param(True, False, id="crash"),
        pytest.param(True, True, id="crash while overwriting", marks=pytest.mark.slow),
        pytest.param(False, True, id="error while overwriting", marks=pytest.mark.slow),
    ],
)
@formats.sweep_over(WRITERS)
def test_a_failure_at_every_storage_operation(
    steps, tmp_path, monkeypatch, writer, crashes, overwrite
):
    (name, flags), (old, new), out = WRITERS[writer], steps, tmp_path / "out"
    source_before, disk = contents(new), Disk(monkeypatch)
    (start := tmp_path / "start").mkdir()
    if overwrite:
        reshard.convert(old, start / name, **flags)

    def convert(position=None, resume=False):
        if not resume:
            shutil.rmtree(out, ignore_errors=True)
            shutil.copytree(start, out)
        disk.arm(position, crashes and position is not None)
        try:
            reshard.convert(new, out / name, workers=1, overwrite=overwrite, resume=resume, **flags)
            return len(disk.log)
        finally:
            disk.arm()

    operations = convert()
    before, after, files = published(start / name), published(out / name), visible(out)
    assert operations > 50
    assert not same(before, after)
    for position in range(operations):
        with contextlib.suppress(Crash, ReshardError):
            convert(position)
            assert same(published(out / name), after), position
        found = published(out / name)
        assert same(found, before) or same(found, after), position
        # Once the journal is gone the run is over, and --overwrite rightly starts a new one.
        over = overwrite and same(found, after) and not any(out.rglob("run.json"))
        convert(resume=True)
        assert same(published(out / name), after), position
        assert over or visible(out) == files, position
    assert contents(new) == source_before


@pytest.mark.parametrize("writer", WRITERS)
def test_all_data_is_synced_before_it_is_published(steps, tmp_path, monkeypatch, writer):
    (name, flags), disk = WRITERS[writer], Disk(monkeypatch)
    path = reshard.convert(steps[1], tmp_path / name, **flags).destination
    moment = next(
        at
        for at, (operation, subject) in enumerate(disk.log)
        if operation == "replace" and subject in (path, f"{path}.index")
    )
    last_writes = {
        file: at for at, (operation, file) in enumerate(disk.log) if operation == "pwrite"
    }
    assert last_writes
    for file, at in last_writes.items():
        assert ("fsync", file) in disk.log[at:moment]
    assert ("fsync", os.stat(os.path.dirname(path)).st_ino) in disk.log[moment:]


@pytest.fixture(scope="module")
def large(steps, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("large") / "ckpt"
    reshard.convert(steps[1], prefix, to="v5p-6", resize="a=300k")
    return prefix


@pytest.mark.slow
@pytest.mark.parametrize("writer", WRITERS)
def test_a_real_process_killed_at_random_moments(large, tmp_path, writer):
    (name, flags), rng = WRITERS[writer], random.Random(writer)
    words = [f"--{k.replace('_', '-')}={value}".removesuffix("=True") for k, value in flags.items()]
    duration = reshard.convert(large, tmp_path / "whole" / name, **flags).seconds
    source_before, whole = contents(large.parent), published(tmp_path / "whole" / name)
    for attempt, stop in enumerate([signal.SIGKILL, signal.SIGKILL, signal.SIGINT]):
        out = tmp_path / str(attempt)
        command = [sys.executable, "-m", "reshard", "convert", large, out / name, *words]
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        ) as process:
            while not out.exists() and process.poll() is None:
                time.sleep(0.001)
            time.sleep(rng.uniform(0, duration))
            process.send_signal(stop)
            assert b"Traceback" not in process.stderr.read()
        assert (found := published(out / name)) is None or same(found, whole)
        reshard.convert(large, out / name, resume=True, **flags)
        assert visible(out) == visible(tmp_path / "whole")
        shutil.rmtree(out)
    assert contents(large.parent) == source_before

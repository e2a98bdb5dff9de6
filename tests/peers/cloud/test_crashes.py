"""The command, stopped half-way through its uploads."""

import contextlib
import json
import signal
import subprocess
import sys

import pytest

from tests.support.files import contents
from tests.support.values import assert_same


@contextlib.contextmanager
def started(*words):
    command = [sys.executable, "-m", "reshard", *map(str, words)]
    # A shell's background job ignores Ctrl-C, and its children would too.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, handler)
    with process:
        try:
            yield process
        finally:
            process.kill()


def test_kill_and_resume(proxy, job, source, cli, tmp_path):
    bucket, flags = proxy.bucket, ["--devices=16", "--cores-per-device=2", "--workers=1"]
    url = bucket.upload(source[0], "source")
    convert = ["convert", url, f"{bucket.url}/out/ckpt", *flags]
    # Slow enough for the journal to be written on the way.
    proxy.delay = 0.1
    with proxy.holding(lambda r: r.uploads_data, after=14) as held, started(*convert) as run:
        held()
        proxy.delay = 0
        status, _, errors = cli(*convert, "--resume")
        assert (status, "Another run is writing" in errors) == (2, True)
        run.kill()
    assert bucket.keys("out/ckpt.index") == []
    assert bucket.keys("out/.ckpt.reshard/lock")

    uploads = proxy.fail(lambda request: request.uploads_data, None)
    status, report, errors = cli(*convert, "--resume", "--json")
    assert (status, "Waiting" in errors) == (0, False)
    assert json.loads(report)["bytes_reused"] > 0
    assert len(uploads) < 17

    assert cli("convert", url, f"{bucket.url}/whole/ckpt", *flags)[0] == 0
    resumed, whole = (bucket.download(name, tmp_path / name) for name in ("out", "whole"))
    assert contents(resumed) == contents(whole)
    assert_same(job.but(devices=16, cores=2).restore(resumed / "ckpt"), source[1])


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_upload_is_left_open(proxy, source, cli, stop):
    bucket = proxy.bucket
    convert = ["convert", source[0], f"{bucket.url}/ckpt", "--to=unsharded", "--memory=16MiB"]
    with proxy.holding(lambda r: r.uploads_data, after=1) as held, started(*convert) as run:
        held()
        assert bucket.open_uploads()
        run.send_signal(stop)
        # Its request is still held, so it has not simply run to the end of its task.
        errors = run.communicate(timeout=30)[1]
    if stop == signal.SIGKILL:
        assert bucket.open_uploads()
    else:
        assert (run.returncode, "Traceback" in errors) == (130, False)
        assert bucket.open_uploads() == bucket.keys(".ckpt.reshard/lock") == []
    assert cli(*convert, "--resume", "--verify")[0] == 0
    assert bucket.open_uploads() == []


def test_resume_refuses_a_source_that_changed(proxy, job, source, cli, tmp_path):
    bucket = proxy.bucket
    convert = ["convert", bucket.upload(source[0], "source"), f"{bucket.url}/ckpt", "--to=v6e-4"]
    proxy.fail(lambda request: request.uploads_data, 403, times=99, after=3)
    assert cli(*convert)[0] == 3
    proxy.fault = lambda request: None
    job.save(tmp_path / "ckpt", seed=1)
    bucket.upload(tmp_path, "source")
    status, _, errors = cli(*convert, "--resume")
    assert (status, "the source has changed" in errors) == (2, True)

"""A real scheduler and worker processes, all on 127.0.0.1."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import distributed
import numpy as np
import pytest

import reshard
from reshard.engine import cluster
from reshard.errors import DamagedError, RefusedError, StorageError
from tests.support.files import contents
from tests.support.stores import free_port
from tests.support.values import assert_same

TARGET = {"devices": 16, "cores_per_device": 2}
# The dashboard is off, but its port would still serve health checks on every interface.
LOOPBACK = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
only_s3 = pytest.mark.parametrize("bucket", ["s3"], indirect=True)


class Dask:
    def __init__(self, cleanup, folder, workers):
        self._cleanup, self._folder = cleanup, folder
        port = free_port()
        self.address = f"tcp://127.0.0.1:{port}"
        self.scheduler = self._start("scheduler", f"--port={port}")
        worker = [self.address, "--nthreads=1", "--no-nanny", f"--local-directory={folder}"]
        self.workers = [self._start("worker", *worker) for _ in range(workers)]
        self.client = distributed.Client(self.address, timeout=60, set_as_default=False)
        cleanup.callback(self.client.close)
        self.client.wait_for_workers(workers, timeout=60)

    def _start(self, *words):
        process = subprocess.Popen(
            [sys.executable, "-m", "dask", *words, *LOOPBACK],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        return process

    def running(self):
        """How many tasks each worker is in the middle of, by its process id."""
        counts = self.client.run(lambda dask_worker: (os.getpid(), len(dask_worker.active_keys)))
        return dict(counts.values())


@pytest.fixture
def start_dask(tmp_path_factory):
    """The workers get the environment as it is when this is called."""
    with contextlib.ExitStack() as cleanup:
        yield lambda workers=2: Dask(cleanup, tmp_path_factory.mktemp("dask"), workers)


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_the_same_result_as_on_one_machine(start_dask, job, source, cli, tmp_path):
    dask, flags = start_dask(), ["--devices=16", "--cores-per-device=2"]
    assert cli("convert", source[0], tmp_path / "alone/ckpt", *flags)[0] == 0
    remote = ["--dask", dask.address]
    with distributed.get_task_stream(dask.client) as stream:
        assert cli("convert", source[0], tmp_path / "dask/ckpt", *flags, *remote)[0] == 0
        assert cli("verify", source[0], tmp_path / "dask", *remote)[0] == 0
    assert len({task["worker"] for task in stream.data}) == 2
    assert contents(tmp_path / "dask") == contents(tmp_path / "alone")

    # A row map in memory travels apart from the tasks, as large tensors do.
    edit = {"row_map": {"item": np.arange(9_000)[::-1]}, "executor": dask.client}
    reshard.convert(tmp_path / "dask", tmp_path / "edited/ckpt", to="unsharded", **edit)
    reordered = {slot: cells[::-1] for slot, cells in source[1]["item"].items()}
    restored = job.but(devices=None).restore(tmp_path / "edited/ckpt")
    assert_same(restored, source[1] | {"item": reordered})
    assert reshard.verify(tmp_path / "dask", tmp_path / "edited", **edit).ok
    unedited = reshard.verify(tmp_path / "dask", tmp_path / "edited", executor=dask.client)
    assert {difference.table for difference in unedited.differences} == {"item"}

    # The same jobs again must read the files again.
    assert reshard.verify(tmp_path / "dask", executor=dask.client).ok
    data = next((tmp_path / "dask").glob("*.data-*"))
    data.write_bytes(data.read_bytes()[::-1])
    with pytest.raises(DamagedError):
        reshard.verify(tmp_path / "dask", executor=dask.client)


@only_s3
def test_a_shuffle_through_scratch(start_dask, bucket, job, source, tmp_path):
    dask, order = start_dask(), np.random.default_rng(0).permutation(40_000)
    flags = {"row_map": {"user": order}, "memory": "6MiB", "executor": dask.client}
    with distributed.get_task_stream(dask.client) as stream:
        report = reshard.convert(source[0], f"{bucket.url}/out/ckpt", to="v6e-4", **flags)
    assert any("change their order" in reason for reason in report.scratch_reasons)
    assert len({task["worker"] for task in stream.data}) == 2
    result = bucket.download("out", tmp_path / "out") / "ckpt"
    shuffled = {slot: cells[order] for slot, cells in source[1]["user"].items()}
    assert_same(job.but(devices=4, cores=2).restore(result), source[1] | {"user": shuffled})
    assert reshard.verify(source[0], result, **flags).ok


def test_a_worker_is_killed_mid_run(start_dask, proxy, job, source, tmp_path, monkeypatch):
    bucket, dask = proxy.bucket, start_dask()
    url, result = bucket.upload(source[0], "source"), f"{bucket.url}/out/ckpt"
    # This process goes around the proxy, so that whatever passes through it is the workers'.
    for name, value in proxy.environment.items():
        monkeypatch.setenv(name, value.replace(str(proxy.server_port), str(bucket.port)))
    with ThreadPoolExecutor(1) as background:
        with proxy.holding(lambda request: request.uploads_data, after=10) as held:
            run = background.submit(reshard.convert, url, result, **TARGET, dask=dask.address)
            held()
            until(lambda: dask.running()[dask.workers[0].pid])
            dask.workers[0].kill()
        run.result()
    assert sum(request.received for request in proxy.requests) > 12_000_000
    assert reshard.verify(url, result, dask=dask.address).ok
    assert bucket.keys("out/.") == bucket.open_uploads() == []
    assert_same(
        job.but(devices=16, cores=2).restore(bucket.download("out", tmp_path) / "ckpt"), source[1]
    )


@only_s3
def test_workers_stop_when_their_run_is_killed(start_dask, proxy, source):
    dask, bucket = start_dask(1), proxy.bucket
    command = [sys.executable, "-m", "reshard", "convert", source[0], f"{bucket.url}/ckpt"]
    command += ["--to=unsharded", "--memory=16MiB", "--dask", dask.address]
    with proxy.holding(lambda request: request.uploads_data, after=1) as held:
        with subprocess.Popen(command) as run:
            try:
                held()
                assert bucket.open_uploads()
            finally:
                run.kill()
        until(lambda: not any(dask.running().values()))
        assert bucket.open_uploads() == []


@only_s3
def test_a_scheduler_that_dies_is_an_error_to_resume_from(start_dask, proxy, source, monkeypatch):
    dask, result = start_dask(1), f"{proxy.bucket.url}/ckpt"
    dask.client.close()
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 3)
    with (
        ThreadPoolExecutor(1) as background,
        proxy.holding(lambda request: request.uploads_data, after=10) as held,
    ):
        run = background.submit(reshard.convert, source[0], result, **TARGET, dask=dask.address)
        held()
        dask.scheduler.kill()
        with pytest.raises(StorageError, match="--resume"):
            run.result(timeout=60)
    assert reshard.convert(source[0], result, **TARGET, resume=True, verify=True).bytes_reused


def test_a_scheduler_that_is_not_there(source, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 1)
    for address in (f"tcp://127.0.0.1:{free_port()}", "smoke://127.0.0.1:1"):
        words = [source[0], tmp_path / "ckpt", "--to=unsharded", "--dask", address]
        status, _, errors = cli("convert", *words)
        assert (status, "Cannot reach the Dask scheduler" in errors) == (3, True)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("address", ["smoke://127.0.0.1:1", "tls://127.0.0.1:1"])
def test_a_client_that_cannot_start_is_closed(source, address):
    before = set(threading.enumerate())
    with pytest.raises(StorageError, match="Cannot reach the Dask scheduler"):
        reshard.verify(source[0], dask=address)
    assert "IO loop" not in {thread.name for thread in set(threading.enumerate()) - before}


def test_any_executor(job, source, tmp_path):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        report = reshard.convert(source[0], tmp_path / "ckpt", **TARGET, executor=pool, verify=True)
    assert report.verification.ok
    assert_same(job.but(devices=16, cores=2).restore(tmp_path / "ckpt"), source[1])
    with pytest.raises(RefusedError, match="goes in dask="):
        reshard.verify(source[0], executor="tcp://127.0.0.1:1")

"""The lock on an object store."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from reshard import storage
from reshard.errors import RefusedError, StorageError
from reshard.storage import lease
from reshard.storage.lock import lock


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    monkeypatch.setattr(lease, "_LOOK_SECONDS", 0.02)


@pytest.fixture
def far_apart(monkeypatch):
    """No run can see another's process."""
    monkeypatch.setattr(lease, "_machine", lambda: "")


def test_a_second_run_is_refused_and_leaves_nothing(bucket):
    work = f"{bucket.url}/work"
    with lock(work) as confirm:
        with pytest.raises(RefusedError, match="Another run is writing"), lock(work):
            pass
        confirm()
        assert len(bucket.keys()) == 1
    assert bucket.keys() == []


def test_runs_that_start_together_never_overlap(gcs_bucket):
    start, inside, overlaps = threading.Barrier(4), [], []

    def contend(_):
        start.wait()
        with contextlib.suppress(RefusedError), lock(f"{gcs_bucket.url}/work"):
            inside.append(1)
            time.sleep(0.05)
            overlaps.append(len(inside))
            inside.pop()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(contend, range(4)))
    assert set(overlaps) == {1}


@pytest.mark.usefixtures("far_apart")
def test_a_run_elsewhere_keeps_its_lock_by_renewing(gcs_bucket, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    work = f"{gcs_bucket.url}/work"
    with lock(work) as confirm:
        with pytest.raises(RefusedError, match="Another run is writing"), lock(work):
            pass
        confirm()
    assert gcs_bucket.keys() == []


@pytest.mark.usefixtures("far_apart")
def test_a_stalled_run_loses_its_lock_and_writes_no_more(bucket, monkeypatch, caplog):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 3600)
    monkeypatch.setattr(lease, "EXPIRE_SECONDS", 0.3)
    work = f"{bucket.url}/work"

    def take_over():
        with lock(work):
            storage.put(f"{bucket.url}/file", b"the second run's")

    with lock(work) as confirm, ThreadPoolExecutor(1) as elsewhere:
        elsewhere.submit(take_over).result()
        with pytest.raises(StorageError, match="taken over"):
            storage.put(f"{bucket.url}/file", b"the first run's")
        with pytest.raises(StorageError, match="taken over"):
            confirm()
    assert "Waiting up to" in caplog.text
    assert bucket.keys() == ["file"]
    assert bucket.get("file") == b"the second run's"


def test_a_stall_that_nobody_noticed_does_no_harm(gcs_bucket, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRE_SECONDS", 0.2)
    with lock(f"{gcs_bucket.url}/work") as confirm:
        before = gcs_bucket.keys()
        time.sleep(0.2)
        confirm()
        assert len(before) == len(gcs_bucket.keys()) == 1
        assert gcs_bucket.keys() != before


def test_a_ticket_that_was_removed_is_a_lost_lock(gcs_bucket):
    with lock(f"{gcs_bucket.url}/work") as confirm:
        gcs_bucket.delete(*gcs_bucket.keys())
        with pytest.raises(StorageError, match="taken over"):
            confirm()

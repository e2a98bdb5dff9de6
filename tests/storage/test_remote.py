"""The object stores, over real HTTP."""

import os
import random
import re
import sys
import types

import pytest

from reshard import storage
from reshard.errors import DamagedError, RefusedError, StorageError
from reshard.storage import remote, retry, stat_cache
from reshard.storage.base import TransientError, Upload
from reshard.storage.remote import client, s3
from reshard.storage.retry import FIRST_DELAY_SECONDS
from reshard.units import KIB, MIB
from tests.support.proxy import ANSWER_LOST, CUT_SHORT, GARBLED, UNREAD
from tests.support.stores import environment, free_port

DATA = random.Random(0).randbytes(10 * MIB + 12345)
only_gcs = pytest.mark.parametrize("bucket", ["gs"], indirect=True)


def stream(url, data=DATA, step=700_001):
    with storage.store_for(url).writer({url: Upload(len(data), 5 * MIB)}) as writer:
        for offset in range(0, len(data), step):
            writer.write(url, offset, memoryview(data)[offset : offset + step])


def test_files_and_folders(bucket, monkeypatch):
    monkeypatch.setattr(remote, "PAGE_ITEMS", 2)
    odd = "a b#1?generation=2+é%20*"
    for key in ("run/one", f"run/{odd}", "run/sub/deep", "run-2/other"):
        storage.put(f"{bucket.url}/{key}", key.encode())
    storage.put(f"{bucket.url}/run/empty", b"")
    run = f"{bucket.url}/run"

    assert bucket.get(f"run/{odd}") == storage.read_file(f"{run}/{odd}") == f"run/{odd}".encode()
    assert storage.read_file(f"{run}/empty") == b""
    assert storage.children(run) == {
        name: storage.stat(f"{run}/{name}") for name in (odd, "empty", "one", "sub")
    }
    assert storage.stat(f"{run}/one").size == 7
    assert storage.stat(run) is storage.stat(bucket.url) is None
    folders = [run, bucket.url, f"{run}/one", f"{bucket.url}/ru"]
    assert [storage.is_folder(path) for path in folders] == [True, True, False, False]

    storage.remove(run)
    assert bucket.keys() == ["run-2/other"]


def test_the_version_follows_the_contents(bucket):
    bucket.put("file", b"old")
    before = storage.stat(f"{bucket.url}/file")
    bucket.put("file", b"new")
    assert storage.stat(f"{bucket.url}/file") != before


def test_answers_are_recalled_until_we_write(proxy):
    run = f"{proxy.bucket.url}/run"
    proxy.bucket.put("run/one", b"1")
    with stat_cache.remembering():
        assert storage.children(run) == {"one": storage.stat(f"{run}/one")}
        assert not storage.stat(f"{run}/sub/two")
        assert not storage.is_folder(f"{run}/sub")
        assert len(proxy.requests) == 1
        storage.put(f"{run}/sub/two", b"2")
        assert list(storage.children(run)) == ["one", "sub"]
        assert storage.stat(f"{run}/sub/two")
    proxy.bucket.delete("run/one")
    assert not storage.stat(f"{run}/one")


def test_a_folder_marker_is_no_file(s3_bucket):
    s3_bucket.put("run/", b"")
    assert storage.children(f"{s3_bucket.url}/run") == {}
    assert storage.children(s3_bucket.url) == {"run": None}


@pytest.mark.parametrize("offset", [5, 10, 50])
def test_reading_past_the_end_is_damage(bucket, offset):
    bucket.put("file", b"0123456789")
    with pytest.raises(DamagedError, match="file is truncated"):
        storage.read_range(f"{bucket.url}/file", offset, 6)
    with pytest.raises(DamagedError, match="gone is missing"):
        storage.read_range(f"{bucket.url}/gone", offset, 6)


def test_foreseen_ranges_share_requests(proxy):
    url = f"{proxy.bucket.url}/file"
    proxy.bucket.put("file", DATA[:MIB])
    lanes = (0, 500 * KIB)
    spans = [(url, lane + at, 9_000) for at in range(0, 400_000, 10_000) for lane in lanes]
    spans.insert(3, spans[2])
    with storage.store_for(url).reader(spans, 300 * KIB) as reader:
        for _, offset, size in [*spans[:7], (url, 1, 33), *spans[7:]]:
            buffer = bytearray(size)
            reader.read([(url, offset, memoryview(buffer))])
            assert buffer == DATA[offset : offset + size]
    assert len(proxy.requests) == 4 * len(lanes) + 1


def test_an_object_goes_up_in_parts_and_moves(proxy, monkeypatch):
    monkeypatch.setattr(s3, "COPY_PART_BYTES", 6 * MIB)
    url = f"{proxy.bucket.url}/data"
    stream(url)
    assert [r.sent for r in proxy.requests if r.uploads_data] == [5 * MIB, 5 * MIB, 12345]
    storage.store_for(url).move(url, f"{url}-moved")
    assert proxy.bucket.keys() == ["data-moved"]
    assert proxy.bucket.get("data-moved") == DATA


@pytest.mark.parametrize("fault", [503, 429, CUT_SHORT, ANSWER_LOST])
def test_passing_faults_are_retried(proxy, fault):
    url = f"{proxy.bucket.url}/file"
    for action in (
        lambda: storage.put(url, DATA[:100_000]) is None,
        lambda: storage.read_range(url, 5, 90_000) == DATA[5:90_005],
        lambda: list(storage.children(proxy.bucket.url)) == ["file"],
    ):
        seen = proxy.fail(lambda request: True, fault, times=2)
        assert action()
        assert seen


def test_a_failed_part_is_sent_again_alone(proxy):
    parts = proxy.fail(lambda request: request.uploads_data, 500, times=2, after=1)
    stream(f"{proxy.bucket.url}/data")
    assert len(parts) == 3 + 2
    assert proxy.bucket.get("data") == DATA


@pytest.mark.parametrize("size", [len(DATA), 6 * MIB])
def test_an_upload_that_is_not_read_times_out(proxy, monkeypatch, size):
    monkeypatch.setattr(retry, "SILENCE_SECONDS", 1.5)
    parts = proxy.fail(lambda request: request.uploads_data, UNREAD)
    stream(f"{proxy.bucket.url}/data", DATA[:size])
    assert parts[0].sent == parts[1].sent == 5 * MIB
    assert proxy.bucket.get("data") == DATA[:size]


def test_faults_are_retried_for_about_two_minutes(proxy, monkeypatch):
    waits = []
    clock = types.SimpleNamespace(sleep=waits.append, monotonic=lambda: sum(waits))
    monkeypatch.setattr(client, "time", clock)
    monkeypatch.setattr(retry, "FIRST_DELAY_SECONDS", FIRST_DELAY_SECONDS)
    proxy.fail(lambda request: True, 503, times=99)
    with pytest.raises(StorageError, match="It kept failing"):
        storage.stat(f"{proxy.bucket.url}/file")
    assert 120 < sum(waits) < 140
    assert 10 < len(waits) < 30


def test_a_failed_upload_is_aborted(proxy, monkeypatch):
    monkeypatch.setattr(retry, "RETRY_SECONDS", 0.1)
    proxy.fail(lambda request: request.uploads_data, 503, times=9999, after=1)
    with pytest.raises(TransientError, match="--resume"):
        stream(f"{proxy.bucket.url}/data")
    assert proxy.bucket.scheme == "gs" or proxy.requests[-1].method == "DELETE"
    assert proxy.bucket.keys() == proxy.bucket.open_uploads() == []


@only_gcs
def test_cloud_storage_must_receive_what_was_sent(proxy):
    proxy.fail(lambda request: request.uploads_data, GARBLED)
    storage.put(f"{proxy.bucket.url}/data", DATA[:9000])
    assert proxy.bucket.get("data") == DATA[:9000]
    proxy.fail(lambda request: request.uploads_data, GARBLED)
    with pytest.raises(TransientError, match="other bytes"):
        stream(f"{proxy.bucket.url}/data")


def test_only_our_own_abandoned_uploads_are_aborted(s3_bucket):
    for key in ("ckpt-1.data", "ckpt-10.data"):
        s3_bucket._call("POST", f"/{s3_bucket.name}/{key}?uploads", b"")
    ours = [f"{s3_bucket.url}/{key}" for key in ("ckpt-1.data", "ckpt-1x")]
    storage.store_for(s3_bucket.url).abort_uploads(ours)
    assert s3_bucket.open_uploads() == ["ckpt-10.data"]


def test_a_denied_request_is_not_retried(proxy):
    seen = proxy.fail(lambda request: True, 403, times=99)
    with pytest.raises(StorageError, match=r"Cannot write .*/file: access is denied.*permissions"):
        storage.put(f"{proxy.bucket.url}/file", b"x")
    assert len(seen) == 1


@only_gcs
def test_google_credentials_are_sent(proxy, monkeypatch):
    from fsspec.config import conf
    from google.auth.credentials import Credentials

    class Fixed(Credentials):
        def refresh(self, request):
            self.token = "dummy"

    monkeypatch.setitem(conf, "gs", {"token": Fixed()})
    storage.put(f"{proxy.bucket.url}/file", b"x")
    assert [request.headers["Authorization"] for request in proxy.requests] == ["Bearer dummy"]


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
def test_the_settings_of_fsspec_reach_s3(proxy, monkeypatch):
    from fsspec.config import conf

    url, sealed = f"{proxy.bucket.url}/file", {"ServerSideEncryption": "AES256"}
    settings = {"key": "other", "secret": "test", "s3_additional_kwargs": sealed}
    monkeypatch.setitem(conf, "s3", settings)
    remote.RemoteStore("s3").put(url, b"x")
    monkeypatch.setitem(conf, "s3", {"anon": "true"})
    remote.RemoteStore("s3").children(proxy.bucket.url)
    signed, anonymous = (request.headers for request in proxy.requests)
    assert "Credential=other/" in signed["Authorization"]
    assert signed["x-amz-server-side-encryption"] == "AES256"
    assert "Authorization" not in anonymous


def test_missing_aws_credentials_are_named(s3_bucket, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        if not re.search("ENDPOINT|METADATA_DISABLED|CONFIG_FILE|CREDENTIALS_FILE", name):
            monkeypatch.delenv(name)
    with pytest.raises(StorageError, match=r"Unable to locate credentials.*AWS_PROFILE"):
        storage.stat(f"{s3_bucket.url}/file")


def test_a_missing_bucket_is_named(bucket):
    with pytest.raises(RefusedError, match="the bucket 'absent' does not exist"):
        storage.children(f"{bucket.scheme}://absent/run")


@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_an_endpoint_that_is_down(scheme, monkeypatch):
    monkeypatch.setattr("reshard.storage.retry.FIRST_DELAY_SECONDS", 0)
    for name, value in environment(scheme, free_port()).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(StorageError, match=r"127\.0\.0\.1.*Check the network and the endpoint"):
        storage.stat(f"{scheme}://bucket/file")


def test_refusals_that_need_no_server(monkeypatch):
    with pytest.raises(RefusedError, match="ftp:// is not a known kind of storage"):
        storage.stat("ftp://127.0.0.1/file")
    with pytest.raises(RefusedError, match="names no bucket"):
        storage.stat("gs:///file")
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(RefusedError, match=r"sparsecore-reshard\[s3\]"):
        remote.RemoteStore("s3").stat("s3://bucket/file")

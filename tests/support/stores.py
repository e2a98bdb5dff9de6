"""Object stores on 127.0.0.1: moto_server for s3:// and gcp-storage-emulator for gs://.

    def test_something(bucket, tmp_path):    # runs once for each store
        url = bucket.upload(tmp_path / "source", "source")
        reshard.convert(url, f"{bucket.url}/out", ...)
        bucket.download("out", tmp_path / "out")

`gcs_bucket` and `s3_bucket` give one store alone. The fixtures set the environment, so child
processes reach the store too. A Bucket's own methods use plain HTTP and none of our code.
"""

import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote
from xml.etree import ElementTree

import pytest

_COMMANDS = {
    "s3": ["moto.server", "-H", "127.0.0.1", "-p"],
    "gs": ["gcp_storage_emulator", "start", "-H", "127.0.0.1", "--in-memory", "-q", "--port"],
}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# moto checks no signature, but takes a request without one for a stranger's.
_SIGNED = "AWS4-HMAC-SHA256 Credential=test/20260101/us-east-1/s3/aws4_request, Signature=0"


def environment(scheme, port):
    """Points the clients at a port, and keeps them from looking for credentials anywhere."""
    endpoint = f"http://127.0.0.1:{port}"
    if scheme == "gs":
        return {
            "STORAGE_EMULATOR_HOST": endpoint,
            "GOOGLE_APPLICATION_CREDENTIALS": "",
            "NO_GCE_CHECK": "true",
            "GCSFS_NO_TELEMETRY": "true",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        }
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serve(scheme, *flags, **settings):
    """Runs a store in a process of its own, with `settings` in its environment. Gives its port."""
    port = free_port()
    process = subprocess.Popen(
        [sys.executable, "-m", *_COMMANDS[scheme], str(port), *flags],
        env={**os.environ, "AWS_EC2_METADATA_DISABLED": "true", **settings},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        deadline = time.monotonic() + 120
        while True:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            assert process.poll() is None, f"{_COMMANDS[scheme][0]} did not start"
            assert time.monotonic() < deadline, f"{_COMMANDS[scheme][0]} does not answer"
            time.sleep(0.05)
        yield port
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def store_port():
    """Gives the port of a scheme's store, which starts when it is first asked for."""
    with contextlib.ExitStack() as cleanup:
        yield functools.cache(lambda scheme: cleanup.enter_context(serve(scheme)))


@dataclass(frozen=True)
class Bucket:
    scheme: str
    port: int
    name: str

    @classmethod
    def create(cls, scheme, port):
        made = cls(scheme, port, f"test-{uuid.uuid4().hex[:12]}")
        if scheme == "s3":
            made._call("PUT", f"/{made.name}")
        else:
            body = {"name": made.name, "softDeletePolicy": {"retentionDurationSeconds": "0"}}
            made._call("POST", "/storage/v1/b", json.dumps(body).encode(), "application/json")
        return made

    @property
    def url(self):
        return f"{self.scheme}://{self.name}"

    def _call(self, method, path, data=None, kind="application/octet-stream"):
        headers = {"Content-Type": kind, "Authorization": _SIGNED}
        address = f"http://127.0.0.1:{self.port}{path}"
        with _DIRECT.open(urllib.request.Request(address, data, headers, method=method)) as answer:
            return answer.read()

    def _path(self, key):
        if self.scheme == "s3":
            return f"/{self.name}/{quote(key)}"
        return f"/storage/v1/b/{self.name}/o/{quote(key, safe='')}"

    def _s3_keys(self, query):
        listing = ElementTree.fromstring(self._call("GET", f"/{self.name}?{query}"))
        return sorted(key.text for key in listing.iterfind(".//{*}Key"))

    def keys(self, prefix=""):
        if self.scheme == "s3":
            return self._s3_keys(f"list-type=2&max-keys=1000000&prefix={quote(prefix)}")
        listing = self._call("GET", f"/storage/v1/b/{self.name}/o?prefix={quote(prefix)}")
        return sorted(item["name"] for item in json.loads(listing)["items"])

    def begin_upload(self, key):
        """Starts a multipart upload on S3, and leaves it unfinished."""
        self._call("POST", f"{self._path(key)}?uploads", b"")

    def open_uploads(self):
        """The keys of unfinished multipart uploads. Only S3 lists them, or charges for them."""
        return self._s3_keys("uploads") if self.scheme == "s3" else []

    def get(self, key):
        return self._call("GET", self._path(key) + ("?alt=media" if self.scheme == "gs" else ""))

    def put(self, key, data):
        if self.scheme == "s3":
            self._call("PUT", self._path(key), data)
            return
        begin = f"/upload/storage/v1/b/{self.name}/o?name={quote(key, safe='')}&uploadType="
        if data:
            self._call("POST", f"{begin}media", data)
            return
        with _DIRECT.open(f"http://127.0.0.1:{self.port}{begin}resumable", b"") as answer:
            self._call("PUT", answer.headers["Location"].partition(f":{self.port}")[2], b"")

    def delete(self, key):
        self._call("DELETE", self._path(key))

    def upload(self, path, key):
        """Copies a file or a whole folder to `key`, and gives its URL."""
        path = Path(path)
        if path.is_file():
            self.put(key, path.read_bytes())
        for file in filter(Path.is_file, path.rglob("*")):
            self.put(f"{key}/{file.relative_to(path)}", file.read_bytes())
        return f"{self.url}/{key}"

    def download(self, key, path):
        """Copies the object or the whole folder at `key` to `path`, and gives that."""
        for found in self.keys(key):
            if found == key or found.startswith(f"{key}/"):
                file = Path(f"{path}{found.removeprefix(key)}")
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(self.get(found))
        return Path(path)


def _new_bucket(scheme, store_port, monkeypatch):
    port = store_port(scheme)
    for name, value in environment(scheme, port).items():
        monkeypatch.setenv(name, value)
    made = Bucket.create(scheme, port)
    yield made
    if scheme == "gs":
        # The emulator rewrites its whole catalogue for every object.
        made._call("GET", "/wipe")


@pytest.fixture(params=["gs", "s3"])
def bucket(request, store_port, monkeypatch):
    yield from _new_bucket(request.param, store_port, monkeypatch)


@pytest.fixture
def gcs_bucket(store_port, monkeypatch):
    yield from _new_bucket("gs", store_port, monkeypatch)


@pytest.fixture
def s3_bucket(store_port, monkeypatch):
    yield from _new_bucket("s3", store_port, monkeypatch)

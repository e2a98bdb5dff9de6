"""Cloud Storage, through google-cloud-storage."""

from __future__ import annotations

import base64
import contextlib
import io
import mmap
import os
import queue
import threading
from collections.abc import Iterator
from typing import Any

import fsspec.config
import google.auth
from fastcrc import crc32
from google.api_core.exceptions import GoogleAPICallError, RetryError
from google.api_core.retry import Retry
from google.auth.credentials import AnonymousCredentials, Credentials
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
from google.cloud import storage
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse
from urllib3.exceptions import HTTPError

from reshard.errors import StorageError
from reshard.storage import interruption, retry
from reshard.storage.base import FileInfo, Upload
from reshard.storage.remote.client import CONNECTIONS, Listing, RequestError, StoreClient, split
from reshard.units import KIB, MIB, round_up

_SCOPES = ["https://www.googleapis.com/auth/devstorage.read_write"]
_CHUNK_MULTIPLE = 256 * KIB
_LARGEST_PUT = 8 * MIB
# The library copies what it puts in one request, so only a few large puts run at once.
_LARGE_PUTS = threading.Semaphore(4)
# Emulators serve one request at a time, and stall for seconds once their short queue is full.
_EMULATOR_CONNECTIONS = 4


def connect() -> StoreClient:
    settings = {**fsspec.config.conf.get("gs", {}), **fsspec.config.conf.get("gcs", {})}
    # Otherwise each of the library's clients asks for the bucket's location, just to label traces.
    os.environ.setdefault("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
    emulator = os.getenv("STORAGE_EMULATOR_HOST", "")
    if emulator == "default":  # gcsfs's word for the real service.
        emulator, settings = "", {"endpoint_url": "https://storage.googleapis.com", **settings}
    try:
        return GcsClient(_credentials(settings.get("token"), bool(emulator)), emulator, settings)
    except (GoogleAuthError, OSError, ValueError) as error:
        raise StorageError(f"Cannot load Google credentials: {error}") from error


def _credentials(token: Any, emulated: bool) -> Any:
    """Loads credentials by fsspec's `token`: a way to sign in, a key, its file, or credentials."""
    explicit = token or os.getenv("GOOGLE_APPLICATION_CREDENTIALS")
    if isinstance(token, Credentials):
        return token
    if isinstance(token, dict):
        return google.auth.load_credentials_from_dict(token, _SCOPES)[0]
    if token == "anon" or (emulated and not explicit):
        return AnonymousCredentials()
    if token not in (None, "google_default", "cloud", "cache"):
        return google.auth.load_credentials_from_file(token, _SCOPES)[0]
    try:
        return google.auth.default(_SCOPES)[0]
    except DefaultCredentialsError:
        if explicit:
            raise
        return AnonymousCredentials()  # A public bucket can still be read.


class GcsClient(StoreClient):
    credentials_advice = (
        "Check the bucket's permissions, and sign in with `gcloud auth application-default login` "
        "or set GOOGLE_APPLICATION_CREDENTIALS."
    )

    def __init__(self, credentials: Any, emulator: str, settings: dict[str, Any]) -> None:
        endpoint = settings.get("endpoint_url")
        super().__init__(_EMULATOR_CONNECTIONS if emulator and not endpoint else CONNECTIONS)
        if emulator and not endpoint:
            endpoint = emulator if "://" in emulator else f"http://{emulator}"
        self._options = {"credentials": credentials, "client_options": {"api_endpoint": endpoint}}
        payer = settings.get("requester_pays")
        self._payer = settings.get("project") if str(payer).lower() == "true" else payer or None
        self._idle: queue.LifoQueue[Any] = queue.LifoQueue()
        self._once = {"retry": None, "timeout": retry.timeouts()}

    @contextlib.contextmanager
    def _blob(self, url: str) -> Iterator[Any]:
        """Yields the object at `url`, on a client that no other thread is using.

        The library's clients keep too few connections to be shared.
        """
        try:
            client = self._idle.get_nowait()
        except queue.Empty:
            client = storage.Client(project=None, **self._options)
        try:
            bucket, key = split(url)
            yield client.bucket(bucket, user_project=self._payer).blob(key)
        finally:
            self._idle.put(client)

    def stat(self, url: str) -> FileInfo:
        with self._blob(url) as blob:
            blob.reload(**self._once)
        return FileInfo(blob.size, str(blob.generation))

    def list_page(self, prefix: str, deep: bool, token: Any, most: int) -> tuple[Listing, Any]:
        with self._blob(prefix) as blob:
            listing = blob.bucket.list_blobs(
                prefix=blob.name,
                delimiter=None if deep else "/",
                page_token=token,
                page_size=most,
                fields="items(name,size,generation),prefixes,nextPageToken",
                **self._once,
            )
            files = {b.name: FileInfo(b.size, str(b.generation)) for b in next(listing.pages)}
        return {**dict.fromkeys(listing.prefixes), **files}, listing.next_page_token

    def get(self, url: str, offset: int, size: int, file: Any) -> None:
        wanted = {"start": offset, "end": offset + size - 1}
        with self._blob(url) as blob:
            blob.download_to_file(file, **wanted, raw_download=True, checksum=None, **self._once)

    def put(self, url: str, data: bytes) -> None:
        with self._blob(url) as blob:
            blob.upload_from_file(io.BytesIO(data), size=len(data), **self._once)

    def delete(self, url: str) -> None:
        with self._blob(url) as blob:
            blob.delete(**self._once)

    def copy(self, url: str, new_url: str) -> None:
        with self._blob(url) as source, self._blob(new_url) as target:
            patient = self._once | {"retry": self._retry()}
            token = target.rewrite(source, **patient)[0]
            while token:
                token = target.rewrite(source, token, **patient)[0]

    def upload(
        self, url: str, upload: Upload, parts: Iterator[mmap.mmap], undo: contextlib.ExitStack
    ) -> None:
        """Uploads an object. `undo` stays empty, since an unfinished upload is free and expires."""
        if upload.size <= min(upload.part_bytes, _LARGEST_PUT):
            with next(parts) as part:
                large = upload.size > _CHUNK_MULTIPLE
                with _LARGE_PUTS if large else contextlib.nullcontext():
                    self.request("write", url, lambda: self.put(url, part[:]))
            return
        file = _PartsAsFile(parts)
        with self._blob(url) as blob:
            whole = upload.size <= upload.part_bytes
            blob.chunk_size = round_up(upload.size, _CHUNK_MULTIPLE) if whole else upload.part_bytes
            # Told of a small size, the library would wait for the whole object at once.
            size = upload.size if upload.size > _LARGEST_PUT else None
            patient = self._once | {"retry": self._retry()}
            blob.upload_from_file(file, size=size, checksum=None, **patient)
        if blob.crc32c not in (None, base64.b64encode(file.crc.to_bytes(4, "big")).decode()):
            raise RequestError(f"Cannot upload {url}: it received other bytes than were sent.", 400)

    def _retry(self) -> Any:
        """Returns the library's retry policy, for calls in which only it can repeat a request."""
        return Retry(
            lambda error: bool((failure := self.translate(error)) and failure.transient),
            initial=retry.FIRST_DELAY_SECONDS,
            maximum=retry.longest_delay(),
            timeout=retry.RETRY_SECONDS,
            on_error=lambda _: interruption.check(),
        )

    def translate(self, error: Exception) -> RequestError | None:
        error = error.cause if isinstance(error, RetryError) else error
        if isinstance(error, GoogleAPICallError):
            garbled = "match calculated" in error.message
            return RequestError(f"HTTP {error.code}, {error.message}", error.code, garbled)
        if isinstance(error, InvalidResponse):
            return RequestError(f"HTTP {error.response.status_code}", error.response.status_code)
        if isinstance(error, OSError | HTTPError | TransportError | DataCorruption):
            return RequestError(str(error))
        if isinstance(error, GoogleAuthError):
            return RequestError(str(error), 401, transient=self.has_answered)
        if isinstance(error, ValueError):
            # The library refuses a bucket's name, or the store has kept only some of a part.
            return RequestError(str(error), 400)
        return None


class _PartsAsFile:
    """Gives the library one part for each `read`, without copying it."""

    def __init__(self, parts: Iterator[mmap.mmap]) -> None:
        self._parts, self._view = parts, memoryview(b"")
        self._position = self.crc = 0

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> memoryview:
        # The library keeps its last request, which would keep that part in memory.
        self._view.release()
        self._view = memoryview(next(self._parts, b""))
        self._position += len(self._view)
        self.crc = crc32.iscsi(self._view, self.crc)
        return self._view

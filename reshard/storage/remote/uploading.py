"""Streams objects front to back. Full parts go up in the background while the next ones fill."""

from __future__ import annotations

import contextlib
import mmap
import queue
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent import futures

from reshard.storage import interruption
from reshard.storage.base import RangeWriter, TransientError, Upload
from reshard.storage.remote.client import RequestError, StoreClient

_ABORT_SECONDS = 10


class ObjectWriter(RangeWriter):
    """Uploads objects, and buffers no more than their `buffer_bytes` together."""

    def __init__(self, client: StoreClient, uploads: Mapping[str, Upload]) -> None:
        self._streams = {url: _Stream(client, url, upload) for url, upload in uploads.items()}
        self._room = sum(upload.buffer_bytes for upload in uploads.values())
        self._sending: deque[tuple[_Stream, futures.Future[None], int]] = deque()

    def write(self, path: str, offset: int, data: memoryview) -> None:
        stream = self._streams[path]
        if offset != stream.written or offset + len(data) > stream.upload.size:
            raise AssertionError(f"{path} has {stream.written} bytes, and got more at {offset}")
        while data:
            count = min(len(data), stream.lacking)
            while self._sending and (self._room < count or self._sending[0][1].done()):
                oldest, sent, size = self._sending.popleft()
                oldest.wait(sent)
                self._room += size
            self._room -= count
            if full := stream.append(data[:count]):
                self._sending.append((stream, *full))
            data = data[count:]

    def close(self, failed: bool = False) -> None:
        try:
            for stream in () if failed else self._streams.values():
                stream.finish()
        finally:
            aborting = [stream.abandon() for stream in self._streams.values()]
            futures.wait(filter(None, aborting), _ABORT_SECONDS)


class _Stream:
    """One object. From its first byte on, a thread of its own uploads the parts that are full."""

    def __init__(self, client: StoreClient, url: str, upload: Upload) -> None:
        self._client, self._url, self.upload = client, url, upload
        self.written = 0
        self._part: mmap.mmap | None = None
        self._full: queue.SimpleQueue[tuple[mmap.mmap, futures.Future[None]] | None]
        self._full = queue.SimpleQueue()
        self._uploading: futures.Future[None] | None = None
        self._undo = contextlib.ExitStack()

    @property
    def lacking(self) -> int:
        """The bytes that would fill the current part."""
        to_boundary = self.upload.part_bytes - self.written % self.upload.part_bytes
        return min(to_boundary, self.upload.size - self.written)

    def append(self, data: memoryview) -> tuple[futures.Future[None], int] | None:
        """Adds data. If that fills a part, returns a future for its upload, and its size."""
        self._uploading = self._uploading or interruption.start(self._upload)
        # A mapping takes memory only as it fills, and gives all of it back.
        self._part = self._part or mmap.mmap(-1, self.lacking, mmap.MAP_PRIVATE)
        self.written += self._part.write(data)
        if self._part.tell() < len(self._part):
            return None
        sent: futures.Future[None] = futures.Future()
        part, size, self._part = self._part, len(self._part), None
        self._full.put((part, sent))
        return sent, size

    def _upload(self) -> None:
        try:
            self._client.upload(self._url, self.upload, self._parts(), self._undo)
        except Exception as error:
            if failure := self._client.translate(error):
                raise self._client.explain("upload", self._url, failure) from error
            raise

    def _parts(self) -> Iterator[mmap.mmap]:
        for _ in range(0, self.upload.size, self.upload.part_bytes):
            if not (full := self._full.get()):
                raise interruption.CalledOff
            sent = full[1]
            yield full[0]
            full = None
            sent.set_result(None)

    def wait(self, *sent: futures.Future[None]) -> None:
        """Waits until the given part has gone up, or else the whole object."""
        assert self._uploading
        try:
            interruption.wait(self._uploading, *sent)
        except RequestError as error:
            # The store may have dropped the upload, and a new one can still succeed.
            raise error if error.denied else TransientError(str(error)) from error

    def finish(self) -> None:
        if self.written != self.upload.size:
            raise AssertionError(f"{self._url} got {self.written} of {self.upload.size} bytes")
        if self._uploading:
            self.wait()
        else:
            self._client.request("write", self._url, lambda: self._client.put(self._url, b""))

    def abandon(self) -> futures.Future[None] | None:
        """Starts to abort the upload, unless it has finished."""
        self._full.put(None)
        if self._uploading and (self._uploading.cancel() or self._uploading.exception()):
            return interruption.start(self._undo.close)
        return None

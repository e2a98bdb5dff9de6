"""Streams objects front to back. Full parts go up in the background while the next ones fill."""

from __future__ import annotations

import asyncio
import contextlib
import mmap
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent import futures

from reshard.errors import ReshardError
from reshard.storage import interruption
from reshard.storage.base import RangeWriter, TransientError, Upload
from reshard.storage.remote.client import Client, Fault, Session, concurrently

_ABORT_SECONDS = 10


class ObjectWriter(RangeWriter):
    """Holds no more than the `buffer_bytes` of its uploads together."""

    def __init__(self, client: Client, uploads: Mapping[str, Upload]) -> None:
        self._client = client
        self._streams = {url: _Stream(client, url, upload) for url, upload in uploads.items()}
        self._room = sum(upload.buffer_bytes for upload in uploads.values())
        self._sending: deque[tuple[futures.Future[None], int]] = deque()

    def write(self, path: str, offset: int, data: memoryview) -> None:
        stream = self._streams[path]
        if offset != stream.written or offset + len(data) > stream.upload.size:
            raise AssertionError(f"{path} has {stream.written} bytes, and got more at {offset}")
        while data:
            count = min(len(data), stream.lacking)
            while self._sending and (self._room < count or self._sending[0][0].done()):
                self._settle_oldest()
            self._room -= count
            stream.append(data[:count])
            data = data[count:]
            if not stream.lacking:
                self._sending.append(stream.send_part())

    def close(self, failed: bool = False) -> None:
        try:
            if not failed:
                self._finish()
        finally:
            if unfinished := [stream for stream in self._streams.values() if not stream.done]:
                aborting = concurrently(stream.abort() for stream in unfinished)
                futures.wait([self._client.start(aborting)], _ABORT_SECONDS)

    def _finish(self) -> None:
        for url, stream in self._streams.items():
            if stream.written != stream.upload.size:
                raise AssertionError(f"{url} got {stream.written} of {stream.upload.size} bytes")
            if not stream.upload.size:
                self._sending.append(stream.send_part())
        while self._sending:
            self._settle_oldest()

    def _settle_oldest(self) -> None:
        sent, size = self._sending.popleft()
        try:
            interruption.wait(sent)
        except Fault as fault:
            # The store may have dropped the session, and a new one can still succeed.
            raise fault if fault.denied else TransientError(str(fault)) from fault
        self._room += size


class _Stream:
    def __init__(self, client: Client, url: str, upload: Upload) -> None:
        self._client, self._url, self.upload = client, url, upload
        self.written = self._part_start = 0
        self.done = False
        self._part = memoryview(b"")
        self._session: futures.Future[Session] | None = None
        self._sent: list[futures.Future[None]] = []

    @property
    def lacking(self) -> int:
        """The bytes that would fill the current part."""
        return min(self._part_start + self.upload.part_bytes, self.upload.size) - self.written

    def append(self, data: memoryview) -> None:
        if not self.written and self.upload.size > self.upload.part_bytes:
            self._session = self._client.start(self._begin())
        if not self._part:
            # A mapping takes memory only as it fills, and gives all of it back.
            self._part = memoryview(mmap.mmap(-1, self.lacking, mmap.MAP_PRIVATE))
        filled = self.written - self._part_start
        self._part[filled : filled + len(data)] = data
        self.written += len(data)

    def send_part(self) -> tuple[futures.Future[None], int]:
        part, self._part = self._part, memoryview(b"")
        self._sent = [sent for sent in self._sent if not sent.done() or sent is self._sent[-1]]
        self._sent.append(self._client.start(self._send(self._part_start, part, self._sent[-1:])))
        self._part_start = self.written
        return self._sent[-1], len(part)

    async def _begin(self) -> Session:
        client, url = self._client, self._url
        return await client.request("write", url, lambda: client.begin(url, self.upload.size))

    async def _send(
        self, offset: int, part: memoryview, earlier: Iterable[futures.Future[None]]
    ) -> None:
        client, url, last = self._client, self._url, offset + len(part) == self.upload.size
        if self._session is None:
            await client.request("write", url, lambda: client.put(url, part))
        else:
            for sent in earlier:
                await asyncio.wrap_future(sent)
            # Shielded, since `abort` needs the session even if this part is called off.
            session = await asyncio.shield(asyncio.wrap_future(self._session))
            await client.request("upload", url, lambda: session.send(offset, part, last))
        self.done = last

    async def abort(self) -> None:
        for sent in self._sent:
            sent.cancel()
        if self._session:
            with contextlib.suppress(ReshardError):
                await (await asyncio.wrap_future(self._session)).abort()

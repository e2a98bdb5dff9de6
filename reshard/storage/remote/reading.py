"""Ranged reads of objects: concurrent, and merged and fetched early where they are foreseen."""

from __future__ import annotations

import mmap
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from reshard.errors import StorageError
from reshard.storage import interruption
from reshard.storage.base import Range, RangeReader, Span, missing, truncated
from reshard.storage.remote.client import RequestError, StoreClient
from reshard.units import KIB, MIB, ceil_div

_REQUEST_BYTES = 16 * MIB
# Ranges this close share a request. A batch sets as much aside for each range that it holds.
_GAP_BYTES = 4 * KIB


def _fetch(client: StoreClient, ranges: Iterable[Range]) -> None:
    parts = [part for whole in ranges for part in _cut(*whole)]
    interruption.run_each(lambda part: _get(client, *part), parts)


def _cut(path: str, offset: int, buffer: memoryview) -> Iterator[Range]:
    count = ceil_div(len(buffer), _REQUEST_BYTES)
    for index in range(count):
        start, stop = len(buffer) * index // count, len(buffer) * (index + 1) // count
        yield path, offset + start, buffer[start:stop]


def _get(client: StoreClient, path: str, offset: int, buffer: memoryview) -> None:
    def once() -> None:
        file = _BufferAsFile(path, buffer)
        client.get(path, offset, len(buffer), file)
        if file.unfilled:
            # A broken connection raises instead, so this is the end of the object.
            raise truncated(path, offset + len(buffer))

    try:
        client.request("read", path, once)
    except RequestError as error:
        if error.status == 416:
            raise truncated(path, offset + len(buffer)) from error
        if error.status == 404:
            raise missing(path) from error
        raise


@dataclass
class _BufferAsFile:
    """Lets a library download straight into a buffer."""

    path: str
    unfilled: memoryview

    def write(self, block: bytes) -> None:
        if len(block) > len(self.unfilled):
            raise StorageError(f"Cannot read {self.path}: the store ignored the byte range.")
        self.unfilled[: len(block)] = block
        self.unfilled = self.unfilled[len(block) :]


@dataclass(frozen=True)
class _Prefetch:
    """A batch of foreseen spans that is arriving in one buffer."""

    buffer: memoryview
    unread: deque[tuple[Span, int]]
    """The spans still to serve, each with its offset in the buffer."""
    arrival: Future[None]


class ObjectReader(RangeReader):
    """Reads ranges of objects. It serves one batch of foreseen spans while the next arrives.

    `foreseen` has spans in the order in which `read` will be asked for them, none larger than
    `window_bytes`. Other reads may come in between.
    """

    def __init__(
        self, client: StoreClient, foreseen: Iterable[Span] = (), window_bytes: int = 0
    ) -> None:
        self._client, self._window_bytes = client, window_bytes
        self._batches = _batches(foreseen, window_bytes)
        self._prefetches: deque[_Prefetch] = deque()
        for _ in range(2):
            self._fetch_next(None)

    def read(self, ranges: Sequence[Range]) -> None:
        if unforeseen := [wanted for wanted in ranges if not self._serve(*wanted)]:
            _fetch(self._client, unforeseen)

    def close(self, failed: bool = False) -> None:
        while self._prefetches:
            self._prefetches.pop().arrival.cancel()

    def _serve(self, path: str, offset: int, buffer: memoryview) -> bool:
        if not self._prefetches or self._prefetches[0].unread[0][0] != (path, offset, len(buffer)):
            return False
        prefetch = self._prefetches[0]
        interruption.wait(prefetch.arrival)
        place = prefetch.unread.popleft()[1]
        buffer[:] = prefetch.buffer[place : place + len(buffer)]
        if not prefetch.unread:
            self._fetch_next(self._prefetches.popleft().buffer)
        return True

    def _fetch_next(self, buffer: memoryview | None) -> None:
        interruption.check()
        if batch := next(self._batches, None):
            # Unlike the allocator, a mapping gives its memory back when the task ends.
            buffer = buffer or memoryview(mmap.mmap(-1, self._window_bytes, mmap.MAP_PRIVATE))
            places, ranges = _lay_out(batch, buffer)
            unread = deque((span, places[span]) for span in batch)
            arrival = interruption.start(lambda: _fetch(self._client, ranges))
            self._prefetches.append(_Prefetch(buffer, unread, arrival))


def _batches(spans: Iterable[Span], window_bytes: int) -> Iterator[list[Span]]:
    batch: list[Span] = []
    filled = 0
    for span in spans:
        if batch and filled + span[2] > window_bytes:
            yield batch
            batch, filled = [], 0
        batch.append(span)
        filled += span[2] + _GAP_BYTES
    yield batch


def _lay_out(batch: Sequence[Span], buffer: memoryview) -> tuple[dict[Span, int], list[Range]]:
    """Returns each span's offset in the buffer, and the merged ranges that fill the buffer."""
    places: dict[Span, int] = {}
    ranges: list[Range] = []
    used = 0
    for span in sorted(batch):
        path, offset, size = span
        start, length = offset, 0
        if ranges and ranges[-1][0] == path:
            _, last_start, last = ranges[-1]
            if offset <= last_start + len(last) + _GAP_BYTES:
                start, length = last_start, len(ranges.pop()[2])
        base = used - length
        places[span] = base + offset - start
        used = max(used, places[span] + size)
        ranges.append((path, start, buffer[base:used]))
    return places, ranges

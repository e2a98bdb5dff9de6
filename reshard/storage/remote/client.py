"""What Cloud Storage and S3 have in common: the requests we make, their retries and failures."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from reshard.errors import RefusedError, ReshardError, StorageError
from reshard.storage import interruption
from reshard.storage.base import FileInfo, truncated
from reshard.storage.retry import back_off
from reshard.units import KIB

CONNECTIONS = 64
_FAN_OUT = 16
_ATTEMPTS = 7
_ATTEMPTS_AT_FIRST_CONTACT = 3
_SEND_BYTES = 256 * KIB
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)

Result = TypeVar("Result")
Listing = dict[str, FileInfo | None]
"""Objects by key, and common prefixes, which end in a slash, with None."""


class Fault(StorageError):
    """A failed request. Its status is None if no answer came."""

    def __init__(self, message: str, status: int | None = None, passing: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.passing = passing or status is None or status in _PASSING_STATUSES

    @property
    def denied(self) -> bool:
        return self.status in (401, 403)


class Session(ABC):
    """One object, on its way up in parts. Nothing shows until the last has arrived."""

    @abstractmethod
    async def send(self, offset: int, data: memoryview, last: bool) -> None: ...

    @abstractmethod
    async def abort(self) -> None: ...


class Client(ABC):
    """The abstract methods each make one attempt, on fsspec's event loop. `request` retries."""

    credentials_advice: str

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._most_connections, self._connections = CONNECTIONS, asyncio.Semaphore(CONNECTIONS)
        self._has_answered = False

    @abstractmethod
    async def stat(self, url: str) -> FileInfo: ...

    @abstractmethod
    async def list_page(
        self, prefix: str, deep: bool, token: str | None, most: int
    ) -> tuple[Listing, str | None]:
        """Also gives the token of the next page, if there is one."""

    @abstractmethod
    async def get(self, url: str, offset: int, buffer: memoryview) -> None: ...

    @abstractmethod
    async def put(self, url: str, data: memoryview) -> None: ...

    @abstractmethod
    async def delete(self, url: str) -> None: ...

    @abstractmethod
    async def begin(self, url: str, size: int) -> Session: ...

    @abstractmethod
    async def copy(self, url: str, new_url: str) -> None:
        """Within the store. It takes several requests, and retries each of them itself."""

    async def unfinished(self, urls: Collection[str]) -> list[Session]:
        """Uploads to these objects that were left open, where the store charges for them."""
        return []

    def _limit_connections(self, most: int) -> None:
        if most < self._most_connections:
            self._most_connections, self._connections = most, asyncio.Semaphore(most)

    def start(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        interruption.check()
        return interruption.wait(self.start(work()))

    async def request(self, action: str, url: str, once: Callable[[], Awaitable[Result]]) -> Result:
        attempt = 0
        while True:
            try:
                async with self._connections:
                    result = await once()
            except Fault as fault:
                self._has_answered |= fault.status is not None
                # An endpoint that has never answered is more likely wrong than busy.
                attempts = _ATTEMPTS if self._has_answered else _ATTEMPTS_AT_FIRST_CONTACT
                if not fault.passing or attempt + 1 >= attempts:
                    raise self._explain(action, url, fault) from fault
                await asyncio.sleep(back_off(attempt, self._explain(action, url, fault)))
                attempt += 1
            else:
                self._has_answered = True
                return result

    def _explain(self, action: str, url: str, fault: Fault) -> ReshardError:
        cause, advice = " ".join(str(fault).split())[:300].rstrip("."), ""
        if fault.status == 404 and action in ("list", "write"):
            return RefusedError(
                f"Cannot {action} {url}: the bucket {split(url)[0]!r} does not exist. "
                "Check its name, or create it."
            )
        if fault.denied:
            cause, advice = f"access is denied ({cause})", f" {self.credentials_advice}"
        elif fault.passing and self._has_answered:
            advice = " It kept failing. Try again later; a conversion continues with --resume."
        elif fault.passing:
            advice = " Check the network and the endpoint."
        return Fault(f"Cannot {action} {url}: {cause}.{advice}", fault.status, fault.passing)


def split(url: str) -> tuple[str, str]:
    """The bucket and the key."""
    bucket, _, key = url.partition("://")[2].partition("/")
    if not bucket:
        raise RefusedError(f"{url} names no bucket.")
    return bucket, key


async def concurrently(work: Iterable[Awaitable[object]]) -> None:
    """Takes from `work` only as it has room. The first failure cancels the rest."""
    pending = iter(work)

    async def drain() -> None:
        for item in pending:
            await item

    lanes = [asyncio.ensure_future(drain()) for _ in range(_FAN_OUT)]
    try:
        await asyncio.gather(*lanes)
    finally:
        for lane in lanes:
            lane.cancel()


async def receive(
    url: str, offset: int, buffer: memoryview, status: int, read: Callable[[int], Awaitable[bytes]]
) -> None:
    """Fills the buffer from the answer to a ranged request, with no second copy of it."""
    if status != 206 and offset:
        raise Fault("the store ignored the byte range (is the object stored compressed?)", status)
    filled = 0
    while filled < len(buffer):
        block = await read(len(buffer) - filled)
        if not block:
            # A broken connection raises instead, so this is the end of the object.
            raise truncated(url, offset + len(buffer))
        buffer[filled : filled + len(block)] = block
        filled += len(block)


class Body:
    """Bytes to send: a file to botocore, which signs them, and small blocks to aiohttp, which
    would copy whatever the socket does not take at once."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def __len__(self) -> int:
        return len(self._data)

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        block = self._data[self._position :][: size if size >= 0 else None]
        self._position += len(block)
        return bytes(block)

    async def __aiter__(self) -> AsyncIterator[memoryview]:
        for start in range(0, len(self._data), _SEND_BYTES):
            yield self._data[start : start + _SEND_BYTES]

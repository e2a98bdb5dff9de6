"""What we ask of Cloud Storage and of S3, and how a failed request is retried and explained."""

from __future__ import annotations

import functools
import mmap
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from typing import Any

from reshard.errors import RefusedError, ReshardError, StorageError
from reshard.storage import interruption, retry
from reshard.storage.base import FileInfo, Upload

CONNECTIONS = 64
_ATTEMPTS_AT_FIRST_CONTACT = 3
_TRANSIENT_STATUSES = (None, 408, 429, 500, 502, 503, 504)

Listing = dict[str, FileInfo | None]
"""Objects by key, and common prefixes, which end in a slash, with None."""


class RequestError(StorageError):
    """A failed request. Its status is None if no answer came."""

    def __init__(self, message: str, status: int | None = None, transient: bool = False) -> None:
        super().__init__(message)
        self.status, self.denied = status, status in (401, 403)
        self.transient = transient or status in _TRANSIENT_STATUSES


class StoreClient(ABC):
    """One store's requests. They raise their library's errors, so call them through `request`."""

    credentials_advice: str

    def __init__(self, connections: int = CONNECTIONS) -> None:
        self._connections = threading.Semaphore(connections)
        self.has_answered = False

    @abstractmethod
    def stat(self, url: str) -> FileInfo: ...

    @abstractmethod
    def list_page(self, prefix: str, deep: bool, token: Any, most: int) -> tuple[Listing, Any]:
        """Returns one page of a listing, and the token of the next page if there is one."""

    @abstractmethod
    def get(self, url: str, offset: int, size: int, file: Any) -> None: ...

    @abstractmethod
    def put(self, url: str, data: bytes) -> None: ...

    @abstractmethod
    def delete(self, url: str) -> None: ...

    @abstractmethod
    def copy(self, url: str, new_url: str) -> None: ...

    @abstractmethod
    def upload(self, url: str, upload: Upload, parts: Iterator[mmap.mmap], undo: ExitStack) -> None:
        """Sends the parts as they come, with retries. Pushes onto `undo` what would abort it."""

    def abort_uploads(self, urls: Collection[str]) -> None:  # noqa: B027
        """Aborts the unfinished uploads of these objects, if the store charges for them."""

    @abstractmethod
    def translate(self, error: Exception) -> RequestError | None:
        """Returns the failed request that a library's error reports, or None for other errors."""

    def request(self, action: str, url: str, once: Callable[[], Any]) -> Any:
        """Calls `once` until it succeeds or fails for good, and returns its result.

        `action` is the verb for the error message. To "find" or "remove" a missing object is no
        error, and returns None.
        """
        deadline = time.monotonic() + retry.RETRY_SECONDS

        def in_turn() -> Any:
            with self._connections:
                interruption.check()
                return once()

        attempt = 0
        while True:
            try:
                result = interruption.run(in_turn)
            except Exception as error:
                if not (failure := self.translate(error)):
                    raise
                self.has_answered |= failure.status is not None
                if failure.status == 404 and action in ("find", "remove"):
                    return None
                # An endpoint that has never answered is more likely wrong than busy.
                hopeless = not self.has_answered and attempt + 1 >= _ATTEMPTS_AT_FIRST_CONTACT
                if not failure.transient or hopeless or time.monotonic() > deadline:
                    raise self.explain(action, url, failure) from error
                delay = retry.back_off(attempt, self.explain(action, url, failure))
                interruption.run(functools.partial(time.sleep, delay))
                attempt += 1
            else:
                self.has_answered = True
                return result

    def explain(self, action: str, url: str, failure: RequestError) -> ReshardError:
        cause, advice = " ".join(str(failure).split())[:300].rstrip("."), ""
        if failure.status == 404 and action in ("list", "write"):
            return RefusedError(
                f"Cannot {action} {url}: the bucket {split(url)[0]!r} does not exist. "
                "Check its name, or create it."
            )
        if failure.denied:
            cause, advice = f"access is denied ({cause})", f" {self.credentials_advice}"
        elif failure.transient and (self.has_answered or failure.status):
            advice = " It kept failing. Try again later; a conversion continues with --resume."
        elif failure.transient:
            advice = " Check the network and the endpoint."
        return RequestError(f"Cannot {action} {url}: {cause}.{advice}", failure.status)


def split(url: str) -> tuple[str, str]:
    """Returns the bucket and the key of a URL."""
    bucket, _, key = url.partition("://")[2].partition("/")
    if not bucket:
        raise RefusedError(f"{url} names no bucket.")
    return bucket, key

"""Saves asking an object store the same question twice, within one short stretch of work."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from reshard.storage.base import FileInfo


class StatCache:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.files: dict[str, FileInfo | None] = {}
        self.folders: dict[str, dict[str, FileInfo | None]] = {}

    def add_listing(self, folder: str, listing: dict[str, FileInfo | None]) -> None:
        self.folders[folder] = listing
        self.files |= {f"{folder}/{name}": info for name, info in listing.items()}

    def is_absent(self, path: str) -> bool:
        """Returns whether the listing of a folder above `path` showed that nothing is there."""
        while "/" in path:
            path, _, name = path.rpartition("/")
            if path in self.folders:
                return name not in self.folders[path]
        return False


_current: ContextVar[StatCache | None] = ContextVar("stat_cache", default=None)


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Caches answers in a `with` block. Changes by other threads and processes may go unseen."""
    token = _current.set(current())
    try:
        yield
    finally:
        _current.reset(token)


def current() -> StatCache:
    """Returns the cache of the enclosing `remembering`, or else an empty one that is not kept."""
    return _current.get() or StatCache()

"""A file object for the libraries that want to seek in one."""

from __future__ import annotations

import io
from typing import Any

from reshard.storage.base import RangeReader


class Window(io.RawIOBase):
    """`size` bytes of a file on any store, from `offset` on. Wrap it in `io.BufferedReader`."""

    def __init__(self, reader: RangeReader, path: str, offset: int, size: int) -> None:
        self._reader, self._path, self._offset, self._size = reader, path, offset, size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("it points before its own start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        if view:
            self._reader.read([(self._path, self._offset + self._position, view)])
        self._position += len(view)
        return len(view)

"""A bucket that is mounted as a folder, as by gcsfuse.

Such a mount uploads a changed file again each time that it is closed, and renames a folder by
copying its files one by one. So it is written as an object store is.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import BinaryIO

from reshard.storage import local
from reshard.storage.base import RangeWriter, Upload


class MountedBucket(local.LocalStore):
    seekable = renames_folders = False

    def writer(self, uploads: Mapping[str, Upload]) -> RangeWriter:
        return _FrontToBackWriter(uploads)


class _FrontToBackWriter(RangeWriter):
    """Opens a file only once it has a whole part, so that many small ones need no descriptors."""

    def __init__(self, uploads: Mapping[str, Upload]) -> None:
        self._uploads = uploads
        self._written = dict.fromkeys(uploads, 0)
        self._waiting = {path: bytearray() for path in uploads}
        self._open: dict[str, BinaryIO] = {}

    def write(self, path: str, offset: int, data: memoryview) -> None:
        upload, waiting = self._uploads[path], self._waiting[path]
        if offset != self._written[path] or offset + len(data) > upload.size:
            raise AssertionError(f"{path} has {self._written[path]} bytes, not {offset}")
        self._written[path] += len(data)
        if self._written[path] < min(upload.part_bytes, upload.size):
            waiting += data
            return
        with local.reporting("write", path):
            if path not in self._open:
                self._open[path] = local.open_new(path)
                self._open[path].write(waiting)
                waiting.clear()
            self._open[path].write(data)
            if self._written[path] == upload.size:
                # The mount reports a failed upload only now.
                with self._open.pop(path) as file:
                    file.flush()
                    os.fsync(file.fileno())

    def close(self, failed: bool = False) -> None:
        for path, file in self._open.items():
            with contextlib.suppress(OSError), file:
                os.unlink(path)  # First, since closing would upload the unfinished file.
        for path, upload in () if failed else self._uploads.items():
            if self._written[path] != upload.size:
                raise AssertionError(f"{path} got {self._written[path]} of {upload.size} bytes")
            if not upload.size:
                self.write(path, 0, memoryview(b""))

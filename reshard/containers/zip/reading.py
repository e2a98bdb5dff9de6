"""Finds the members of a zip, whether it is a file or part of one."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from reshard import storage
from reshard.containers.parsing import parsing
from reshard.errors import RefusedError
from reshard.model.tensor import Checksum, Extent

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END_BYTES = 1536
_BATCH = 512


def open_zips(extents: Sequence[Extent], kind: str, advice: str) -> Iterator[Zip]:
    """Opens zips in batches, fetching both ends of each, which is all of a small archive.

    `kind` says what they should be, and `advice` what to do about a compressed one.
    """
    for first in range(0, len(extents), _BATCH):
        windows = [_Window(extent) for extent in extents[first : first + _BATCH]]
        ranges = [window.expect(start) for window in windows for start in window.ends]
        with storage.store_for(ranges[0][0]).reader() as reader:
            reader.read(ranges)
        yield from (Zip(window, kind, advice) for window in windows)


def open_zip(extent: Extent, kind: str, advice: str) -> Zip:
    return next(open_zips([extent], kind, advice))


class _Window(io.RawIOBase):
    """An extent as a file, with some ranges of it at hand."""

    def __init__(self, extent: Extent) -> None:
        self.extent, self._position = extent, 0
        self.ends = sorted({0, max(0, extent.size - _END_BYTES)})
        self._held: dict[int, bytearray] = {}

    def expect(self, start: int, size: int = _END_BYTES) -> tuple[str, int, memoryview]:
        """Makes room for a range, and returns the read that fills it."""
        held = self._held[start] = bytearray(min(size, self.extent.size - start))
        return self.extent.file_name, self.extent.offset + start, memoryview(held)

    def holds(self, start: int, size: int) -> bytes | None:
        for first in (start, *self.ends):
            if first in self._held and first <= start <= first + len(self._held[first]) - size:
                return bytes(self._held[first][start - first : start - first + size])
        return None

    def bytes_at(self, start: int, size: int) -> bytes:
        held = self.holds(start, size)
        if held is None:
            return storage.read_range(self.extent.file_name, self.extent.offset + start, size)
        return held

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self.extent.size)[whence]
        if not 0 <= position <= self.extent.size:
            raise OSError("its directory points outside it")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = self.extent.size - self._position
        data = self.bytes_at(self._position, left if size < 0 else min(size, left))
        self._position += len(data)
        return data


class Zip:
    def __init__(self, window: _Window, kind: str, advice: str) -> None:
        self.extent, self.path, self._window = window.extent, window.extent.file_name, window
        with parsing(self.path, kind):
            try:
                listed = zipfile.ZipFile(window).infolist()
            except (zipfile.BadZipFile, NotImplementedError, OSError, struct.error) as error:
                raise ValueError(f"its zip directory is cut off or wrong ({error})") from error
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in listed):
                raise RefusedError(
                    f"{self.path} is compressed, so its rows cannot be read by range. {advice}"
                )
            self._fetch_headers([entry.header_offset for entry in listed])
            self.members = {entry.filename: self._member(entry) for entry in listed}
            """By their full names."""

    def ignore_checksums(self) -> None:
        """Drops the members' checksums, for a writer that can be told to leave them all zero."""
        self.members = {name: replace(m, checksum=None) for name, m in self.members.items()}

    def _fetch_headers(self, starts: Sequence[int]) -> None:
        window = self._window
        if not all(0 <= start <= self.extent.size - _LOCAL_HEADER.size for start in starts):
            raise ValueError("its directory points outside it")
        if absent := [start for start in starts if window.holds(start, _LOCAL_HEADER.size) is None]:
            with storage.store_for(self.path).reader() as reader:
                reader.read([window.expect(start, _LOCAL_HEADER.size) for start in set(absent)])

    def _member(self, entry: zipfile.ZipInfo) -> Extent:
        header = self._window.bytes_at(entry.header_offset, _LOCAL_HEADER.size)
        magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(header)
        start = entry.header_offset + len(header) + name_bytes + extra_bytes
        if magic != b"PK\x03\x04" or start + entry.compress_size > self.extent.size:
            raise ValueError(f"its member {entry.filename!r} is not where its directory says")
        checksum, owner = Checksum("crc32", entry.CRC), self.extent.owner or entry.filename
        return Extent(self.path, self.extent.offset + start, entry.compress_size, checksum, owner)

    def read(self, name: str) -> bytes:
        """Returns a small member. Call it under `parsing`."""
        member = self.members[name]
        data = self._window.bytes_at(member.offset - self.extent.offset, member.size)
        if member.checksum and member.checksum.value != zlib.crc32(data):
            raise ValueError(f"the checksum of its {name} is wrong")
        return data

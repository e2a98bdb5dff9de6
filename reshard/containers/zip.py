"""Zip archives whose members are stored as they are, so that their rows can be read by range.

A zip may be a file or part of one. In a new one, checksums follow the data, so it can be streamed.
"""

from __future__ import annotations

import functools
import io
import struct
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from reshard import storage
from reshard.containers.parsing import parsing
from reshard.engine.checksums import advance
from reshard.errors import RefusedError
from reshard.model.output import Copy, Part, Rows, Trailer, size_of
from reshard.model.tensor import Checksum, Extent

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END_BYTES = 1536
_BATCH = 512
ZIP64_FROM = 0xFFFFFFFF
_SEE_ZIP64 = 0xFFFFFFFF
_ALIGNMENT = 64
_VERSION = 45
_FLAGS = 0x0808  # UTF-8 names, and a descriptor after the data.
_DATE = 0x21  # 1980-01-01
_COMMON = struct.pack("<5H", _VERSION, _FLAGS, 0, 0, _DATE)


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


@dataclass(frozen=True)
class _Piece:
    """One part of a member."""

    checksum: int | None
    part: int
    """Where the checksum is not known yet: the index of the part that will give it."""
    bytes_after: int


@dataclass(frozen=True)
class _Member:
    name: bytes
    offset: int
    size: int
    wide: bool
    pieces: Sequence[_Piece]

    def crc(self, checksums: Mapping[int, int]) -> int:
        crcs = [checksums[p.part] if p.checksum is None else p.checksum for p in self.pieces]
        if len(crcs) == 1:
            return crcs[0]
        distances = np.array([piece.bytes_after for piece in self.pieces], np.int64)
        return int(np.bitwise_xor.reduce(advance("crc32", np.array(crcs, np.uint32), distances)))

    def header(self) -> bytes:
        extra = struct.pack("<HHQQ", 1, 16, 0, 0) if self.wide else b""
        padding = -(self.offset + 30 + len(self.name) + len(extra) + 4) % _ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + bytes(padding)
        size = _SEE_ZIP64 * self.wide
        fields = struct.pack("<IIIHH", 0, size, size, len(self.name), len(extra))
        return b"PK\x03\x04" + _COMMON + fields + self.name + extra

    def descriptor(self, checksums: Mapping[int, int]) -> bytes:
        fields = (b"PK\x07\x08", self.crc(checksums), self.size, self.size)
        return struct.pack("<4sIQQ" if self.wide else "<4sIII", *fields)

    def listing(self, checksums: Mapping[int, int]) -> bytes:
        size, offset, extra = self.size, self.offset, b""
        if self.wide:
            extra = struct.pack("<HHQQQ", 1, 24, size, size, offset)
            size = offset = _SEE_ZIP64
        sizes = (self.crc(checksums), size, size, len(self.name), len(extra))
        fields = struct.pack("<IIIHH10xI", *sizes, offset)
        return b"PK\x01\x02" + struct.pack("<H", _VERSION) + _COMMON + fields + self.name + extra


def zip_parts(
    contents: Mapping[str, Sequence[bytes | Rows | Copy]], first_part: int = 0
) -> list[Part]:
    """Returns an archive's parts, for a file that sums crc32 and has `first_part` before them."""
    parts: list[Part] = []
    members, offset, blank = [], 0, defaultdict[int, int](int)
    for name, data in contents.items():
        size = sum(map(size_of, data))
        pieces = _pieces(data, first_part + len(parts) + 1, size)
        member = _Member(name.encode(), offset, size, max(size, offset) >= ZIP64_FROM, pieces)
        header, descriptor = member.header(), member.descriptor(blank)
        if len(data) == 1 and isinstance(data[0], bytes):
            parts.append(header + data[0] + descriptor)
        else:
            parts += [header, *data, Trailer(len(descriptor), member.descriptor)]
        members.append(member)
        offset += len(header) + size + len(descriptor)
    directory = functools.partial(_directory, members, offset)
    return [*parts, Trailer(len(directory(blank)), directory)]


def _pieces(data: Sequence[bytes | Rows | Copy], first_part: int, size: int) -> list[_Piece]:
    pieces = []
    for index, part in enumerate(data, first_part):
        size -= size_of(part)
        pieces.append(_Piece(zlib.crc32(part) if isinstance(part, bytes) else None, index, size))
    return pieces


def _directory(members: Sequence[_Member], offset: int, checksums: Mapping[int, int]) -> bytes:
    listings = b"".join(member.listing(checksums) for member in members)
    count, size = len(members), len(listings)
    wide = (b"PK\x06\x06", 44, _VERSION, _VERSION, count, count, size, offset)
    narrow = (min(count, 0xFFFF), min(count, 0xFFFF), size, min(offset, _SEE_ZIP64))
    return (
        listings
        + struct.pack("<4sQHH8xQQQQ", *wide)
        + struct.pack("<4s4xQI", b"PK\x06\x07", offset + size, 1)
        + struct.pack("<4s4xHHII2x", b"PK\x05\x06", *narrow)
    )

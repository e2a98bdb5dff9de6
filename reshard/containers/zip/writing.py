"""Describes a zip as parts of a file. Checksums follow the data, so it can be streamed."""

from __future__ import annotations

import functools
import struct
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from reshard.engine.checksums import advance
from reshard.model.output import Copy, Part, Rows, Trailer, size_of

ZIP64_FROM = 0xFFFFFFFF
_SEE_ZIP64 = 0xFFFFFFFF
_ALIGNMENT = 64
_VERSION = 45
_FLAGS = 0x0808  # UTF-8 names, and a descriptor after the data.
_DATE = 0x21  # 1980-01-01
_COMMON = struct.pack("<5H", _VERSION, _FLAGS, 0, 0, _DATE)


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

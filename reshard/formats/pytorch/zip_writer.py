"""Describes the zip that `torch.save` writes. Checksums follow the data, so it can be streamed."""

from __future__ import annotations

import functools
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reshard.formats.pytorch.zip_reader import PICKLE
from reshard.model.output import Copy, Part, Rows, Trailer, size_of

ZIP64_FROM = 0xFFFFFFFF
_SEE_ZIP64 = 0xFFFFFFFF
_ALIGNMENT = 64
_VERSION = 45
_FLAGS = 0x0808  # UTF-8 names, and a descriptor after the data.
_DATE = 0x21  # 1980-01-01
_COMMON = struct.pack("<5H", _VERSION, _FLAGS, 0, 0, _DATE)


@dataclass(frozen=True)
class _Member:
    name: bytes
    offset: int
    size: int
    wide: bool
    checksum: int | None
    part: int
    """Where the checksum is not known yet: the index of the part that will give it."""

    def crc(self, checksums: Mapping[int, int]) -> int:
        return checksums[self.part] if self.checksum is None else self.checksum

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


def archive_parts(
    pickle: bytes, contents: Mapping[str, bytes | Rows | Copy], first_part: int = 0
) -> list[Part]:
    """The parts of one archive, for a file that sums crc32 and has `first_part` parts before."""
    parts: list[Part] = []
    members, offset = [], 0
    for name, data in {
        PICKLE: pickle,
        "byteorder": b"little",
        **contents,
        "version": b"3\n",
    }.items():
        size, known = size_of(data), zlib.crc32(data) if isinstance(data, bytes) else None
        wide, index = max(size, offset) >= ZIP64_FROM, first_part + len(parts) + 1
        member = _Member(f"archive/{name}".encode(), offset, size, wide, known, index)
        header, descriptor = member.header(), member.descriptor({index: 0})
        if isinstance(data, bytes):
            parts.append(header + data + descriptor)
        else:
            parts += [header, data, Trailer(len(descriptor), member.descriptor)]
        members.append(member)
        offset += len(header) + size + len(descriptor)
    directory = functools.partial(_directory, members, offset)
    return [*parts, Trailer(len(directory({member.part: 0 for member in members})), directory)]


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

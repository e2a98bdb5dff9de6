"""The small encodings of a tensor bundle: varints, masked CRCs, slice keys, strings, variants."""

from __future__ import annotations

import struct
from collections.abc import Iterable

from fastcrc import crc32

_MASK_DELTA = 0xA282EAD8
_WORD = 0xFFFFFFFF
WHOLE_AXIS = -1
"""The length of a slice that spans its axis."""


def mask(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & _WORD


def unmask(masked: int) -> int:
    rotated = (masked - _MASK_DELTA) & _WORD
    return (rotated >> 17 | rotated << 15) & _WORD


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def read_varint(data: bytes, position: int) -> tuple[int, int]:
    """Returns a varint and the position after it. Raises IndexError if there is none."""
    value = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        value |= (byte & 0x7F) << shift
        position += 1
        if byte < 0x80:
            return value, position
    raise IndexError("varint too long")


def slice_key(name: bytes, extents: Iterable[tuple[int, int]]) -> bytes:
    """Returns the index key of a slice, from its start and length on each axis."""
    numbers = [_ordered_signed(number) for extent in extents for number in extent]
    escaped = b"\x00\xff".join(part.replace(b"\xff", b"\xff\x00") for part in name.split(b"\x00"))
    rank = len(numbers) // 2
    rank_code = bytes([1, rank]) if rank else b"\x00"
    return b"".join([b"\x00", escaped, b"\x00\x01", rank_code, *numbers])


def _ordered_signed(number: int) -> bytes:
    """Encodes a number so that bytes sort as numbers do: n bytes, with the first n bits flipped."""
    size = (~number if number < 0 else number).bit_length() // 7 + 1
    header = ((1 << size) - 1) << 7 * size
    return ((number % (1 << 8 * size)) ^ header).to_bytes(size, "big")


def encode_string(value: bytes) -> tuple[bytes, int]:
    """Returns the stored bytes of a scalar string, and their checksum."""
    stored = varint(len(value)) + struct.pack("<I", mask(crc32.iscsi(_length(len(value))))) + value
    return stored, string_checksum(1, [memoryview(stored)])


def decode_string(stored: bytes) -> bytes:
    return stored[read_varint(stored, 0)[1] + 4 :]


def _length(size: int) -> bytes:
    return size.to_bytes(4 if size <= _WORD else 9 if size >> 64 else 8, "little")


def string_checksum(count: int, blocks: Iterable[memoryview]) -> int:
    """Returns the checksum of `count` stored strings, or -1 if they are malformed.

    Their lengths are stored as varints, but enter the checksum as fixed-width numbers.
    """
    stream, crc = _Blocks(blocks), 0
    try:
        for _ in range(count):
            crc = crc32.iscsi(_length(stream.varint()), crc)
        return stream.extend(crc, None)
    except (EOFError, OverflowError):
        return -1


def variant_checksum(count: int, blocks: Iterable[memoryview]) -> int:
    """Returns the checksum of `count` stored variants, or -1 if they are malformed.

    Each is stored as a varint length, its bytes, and four bytes of checksum.
    """
    stream, crc = _Blocks(blocks), 0
    try:
        for _ in range(count):
            size = stream.varint()
            crc = stream.extend(crc32.iscsi(size.to_bytes(8, "little"), crc), size + 4)
        return stream.extend(crc, None)
    except (EOFError, OverflowError):
        return -1


class _Blocks:
    def __init__(self, blocks: Iterable[memoryview]) -> None:
        self._blocks, self._block, self._position = iter(blocks), memoryview(b""), 0

    def _refill(self) -> bool:
        if self._position == len(self._block):
            self._block, self._position = next(self._blocks, memoryview(b"")), 0
        return bool(self._block)

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            if not self._refill():
                break
            byte = self._block[self._position]
            self._position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise EOFError

    def extend(self, crc: int, size: int | None) -> int:
        """Extends a CRC over the next `size` bytes, or over all that is left."""
        while size != 0 and self._refill():
            piece = self._block[self._position :][:size]
            crc = crc32.iscsi(piece, crc)
            self._position += len(piece)
            size = None if size is None else size - len(piece)
        if size:
            raise EOFError
        return crc

"""The sorted table, in LevelDB's format, that a bundle's index file is."""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Iterator, Mapping

from fastcrc import crc32

from reshard import limits
from reshard.containers.bundle.encoding import mask, read_varint, varint
from reshard.errors import DamagedError

_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER_BYTES = 48
_TRAILER_BYTES = 5
_PLAIN, _SNAPPY = 0, 1
_MOST_SNAPPY_GROWTH = 32
_BLOCK_BYTES = 256 << 10
_RESTART_INTERVAL = 16
_NOTE = b"reshard.history.1"


def parse(data: bytes, path: str) -> dict[bytes, bytes]:
    with _parsing(data, path):
        return _parse(data, path)


def parse_note(data: bytes, path: str) -> bytes:
    """Returns the note that `serialize` was given.

    It lies in a meta block, which TensorFlow neither reads nor copies when it saves again.
    """
    with _parsing(data, path):
        offset, size, _ = _handle(data[-_FOOTER_BYTES:], 0)
        handle = dict(_entries(_block(data, offset, size, path), path)).get(_NOTE)
        return _block(data, *_handle(handle, 0)[:2], path) if handle else b""


@contextlib.contextmanager
def _parsing(data: bytes, path: str) -> Iterator[None]:
    try:
        if len(data) < _FOOTER_BYTES or not data.endswith(_MAGIC):
            raise ValueError("it is truncated, or it is not a checkpoint's index")
        yield
    except (ValueError, IndexError, struct.error) as error:
        cause = str(error) if isinstance(error, ValueError) else "an offset leads outside it"
        raise DamagedError(f"{path} is damaged: {cause}. Use another copy of it.") from error


def _parse(data: bytes, path: str) -> dict[bytes, bytes]:
    footer = data[-_FOOTER_BYTES:]
    index_at = _handle(footer, 0)[2]
    items: dict[bytes, bytes] = {}
    reached, total, last = 0, 0, None
    for _, handle in _entries(_block(data, *_handle(footer, index_at)[:2], path), path):
        offset, size, _ = _handle(handle, 0)
        if offset < reached:
            raise ValueError("its blocks overlap")
        reached = offset + size
        for key, value in _entries(_block(data, offset, size, path), path):
            if last is not None and key <= last:
                raise ValueError("its keys are out of order")
            items[key], last = value, key
            total += len(key) + len(value)
        limits.require(total, limits.METADATA_BYTES, f"Bytes of metadata in {path}")
    return items


def _handle(data: bytes, position: int) -> tuple[int, int, int]:
    offset, position = read_varint(data, position)
    size, position = read_varint(data, position)
    return offset, size, position


def _block(data: bytes, offset: int, size: int, path: str) -> bytes:
    end = offset + size
    if end + _TRAILER_BYTES > len(data):
        raise IndexError
    kind, checksum = struct.unpack_from("<BI", data, end)
    if mask(crc32.iscsi(data[offset : end + 1])) != checksum:
        raise ValueError(f"the checksum of the block at byte {offset:,} is wrong")
    block = data[offset:end]
    if kind == _PLAIN:
        return block
    unpacked_size = read_varint(block, 0)[0]
    if kind != _SNAPPY or unpacked_size > _MOST_SNAPPY_GROWTH * size:
        raise ValueError(f"the block at byte {offset:,} has an unknown compression")
    limits.require(unpacked_size, limits.METADATA_BYTES, f"Bytes of metadata in {path}")
    import cramjam

    try:
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError as error:
        raise ValueError(f"the block at byte {offset:,} does not decompress") from error


def _entries(block: bytes, path: str) -> Iterator[tuple[bytes, bytes]]:
    (restarts,) = struct.unpack("<I", block[-4:])
    end, position, key, key_bytes = len(block) - 4 * (restarts + 1), 0, b"", 0
    while position < end:
        shared, position = read_varint(block, position)
        added, position = read_varint(block, position)
        size, position = read_varint(block, position)
        start, position = position + added, position + added + size
        if shared > len(key) or position > end:
            raise IndexError
        key = key[:shared] + block[start - added : start]
        # Shared prefixes let a small block stand for a great many long keys.
        if (key_bytes := key_bytes + len(key)) > limits.METADATA_BYTES:
            limits.require(key_bytes, limits.METADATA_BYTES, f"Bytes of keys in {path}")
        yield key, block[start:position]


def serialize(items: Mapping[bytes, bytes], note: bytes = b"") -> bytes:
    file, index = bytearray(), []

    def append_block(contents: bytes) -> bytes:
        block = contents + bytes([_PLAIN])
        handle = varint(len(file)) + varint(len(block) - 1)
        file.extend(block + struct.pack("<I", mask(crc32.iscsi(block))))
        return handle

    pending, size = [], 0
    for count, (key, value) in enumerate(sorted(items.items()), start=1):
        pending.append((key, value))
        size += len(key) + len(value)
        if size >= _BLOCK_BYTES or count == len(items):
            index.append((key, append_block(_encode_block(pending))))
            pending, size = [], 0
    meta_blocks = [(_NOTE, append_block(note))] if note else []
    handles = append_block(_encode_block(meta_blocks)) + append_block(_encode_block(index))
    return bytes(file) + handles.ljust(_FOOTER_BYTES - len(_MAGIC), b"\0") + _MAGIC


def _encode_block(entries: list[tuple[bytes, bytes]]) -> bytes:
    block, restarts, last = bytearray(), [], b""
    for position, (key, value) in enumerate(entries):
        if position % _RESTART_INTERVAL == 0:
            restarts.append(len(block))
            last = b""
        shared = len(os.path.commonprefix([last, key]))  # noqa: RUF071
        block += varint(shared) + varint(len(key) - shared) + varint(len(value))
        block += key[shared:] + value
        last = key
    restarts = restarts or [0]
    return bytes(block) + struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))

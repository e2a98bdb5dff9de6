"""Zarr chunks that are not stored as plain bytes. However large, they decode in a few MiB."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from reshard import storage
from reshard.containers.orbax.stored import KIND, damaged, part_of, read_all, read_into
from reshard.containers.parsing import parsing
from reshard.errors import import_extra
from reshard.model.tensor import Blob, Extent, Packed
from reshard.units import KIB, MIB, ceil_div

_BLOCK_BYTES = 256 * KIB
_LOCAL_READ_BYTES = MIB
_REMOTE_READ_BYTES = 4 * MIB
_PURPOSE = "Reading a compressed Orbax checkpoint"


@dataclass(frozen=True)
class Filled(Blob):
    """A chunk that was left out because each cell equals the array's fill value."""

    name: str
    cell: bytes

    def read_into(self, offset: int, buffer: memoryview) -> None:
        pattern = np.roll(np.frombuffer(self.cell, np.uint8), -offset)
        np.frombuffer(buffer, np.uint8)[:] = np.resize(pattern, len(buffer))


class _ExtentFile:
    """An extent as a file that is read front to back."""

    def __init__(self, extent: Extent) -> None:
        self._extent, self._position = extent, 0
        self._buffer = memoryview(b"")

    def read(self, size: int) -> memoryview:
        """Returns the next bytes. The next call overwrites them."""
        part = part_of(self._extent, self._position, min(size, self._extent.size - self._position))
        self._position += part.size
        if len(self._buffer) < part.size:
            self._buffer = np.empty(part.size, np.uint8).data
        read_into([part], [self._buffer[: part.size]])
        return self._buffer[: part.size]


def _read_bytes(stored: Extent) -> int:
    return _REMOTE_READ_BYTES if storage.store_for(stored.file_name).distant else _LOCAL_READ_BYTES


@dataclass(frozen=True)
class Zstd(Packed):
    name: str
    stored: Extent

    def blocks(self) -> Iterator[bytes]:
        zstandard = import_extra("zstandard", "jax", _PURPOSE)
        decoded = zstandard.ZstdDecompressor().stream_reader(
            _ExtentFile(self.stored), _read_bytes(self.stored), read_across_frames=True
        )
        try:
            while block := decoded.read(_BLOCK_BYTES):
                yield block
        except zstandard.ZstdError as error:
            raise damaged(self.name, str(error)) from error


_BLOSC_HEADER = struct.Struct("<4siii")
_BLOSC_UNCOMPRESSED = 2
_LARGEST_BLOSC_BLOCK = 64 * MIB


@dataclass(frozen=True)
class Blosc(Packed):
    """Its blocks are independent, so a few at a time are framed as a chunk of their own."""

    name: str
    stored: Extent

    def blocks(self) -> Iterator[bytes]:
        with parsing(self.name, KIND):
            stream = _ExtentFile(self.stored)
            header = part_of(self.stored, 0, _BLOSC_HEADER.size)
            settings, size, block, end = _BLOSC_HEADER.unpack(stream.read(header.size))
            if settings[2] & _BLOSC_UNCOMPRESSED:
                yield from iter(lambda: bytes(stream.read(_read_bytes(self.stored))), b"")
                return
            if not 0 < block <= min(size, _LARGEST_BLOSC_BLOCK):
                raise ValueError(f"its blocks cannot have {block:,} bytes")
            table = part_of(self.stored, header.size, 4 * ceil_div(size, block))
            starts = np.frombuffer(read_all([table])[0], "<i4").tolist()
            ends = dict(itertools.pairwise([*sorted(starts), end]))
            # A last, shorter block cannot be framed alone.
            firsts = range(0, size // block, ceil_div(_read_bytes(self.stored), block))
            for first, stop in itertools.pairwise([*firsts, len(starts)]):
                parts = [part_of(self.stored, at, ends[at] - at) for at in starts[first:stop]]
                decoded = min(stop * block, size) - first * block
                yield _decode_blosc(settings, decoded, block, read_all(parts))


def _decode_blosc(settings: bytes, size: int, block: int, blocks: list[bytes]) -> bytes:
    tensorstore = import_extra("tensorstore", "jax", _PURPOSE)
    front = _BLOSC_HEADER.size + 4 * len(blocks)
    *starts, end = itertools.accumulate(map(len, blocks), initial=front)
    header = _BLOSC_HEADER.pack(settings, size, block, end) + np.array(starts, "<i4").tobytes()
    metadata = {"shape": [size], "chunks": [size], "dtype": "|u1", "compressor": {"id": "blosc"}}
    spec = {"driver": "zarr", "kvstore": "memory://", "metadata": metadata}
    array = tensorstore.open(spec, create=True).result()
    array.kvstore["0"] = b"".join((header, *blocks))
    try:
        return bytes(array.read().result())
    except ValueError as error:
        raise ValueError("Blosc cannot decode it") from error

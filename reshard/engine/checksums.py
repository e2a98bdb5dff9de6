"""CRCs of extents that are read or written in pieces, by any task, in any order.

A CRC is linear: that of a whole is the XOR of those of its pieces, each first advanced over the
bytes that follow it. So every task reports one number per extent, and they add up.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from fastcrc import crc32
from numpy.typing import NDArray

from reshard.errors import DamagedError
from reshard.model.tensor import Algorithm, Extent

_FUNCTIONS = {"crc32c": crc32.iscsi, "crc32": crc32.iso_hdlc}
_POLYNOMIALS = {"crc32c": 0x82F63B78, "crc32": 0xEDB88320}
_MOST_OPEN_RUNS = 20_000

Words = NDArray[np.uint32]


class Share(NamedTuple):
    """What some of its bytes contribute to the CRC of the extent at this file and offset."""

    file: str
    offset: int
    crc: int
    size: int


def advance(algorithm: Algorithm, crcs: Words, distances: NDArray[np.int64]) -> Words:
    """Returns what each CRC contributes to that of a message with `distance` more bytes."""
    bits = int(np.bitwise_or.reduce(distances, initial=0))
    for power in range(bits.bit_length()):
        if bits >> power & 1:
            moved = _apply(_advance_table(algorithm, power), crcs)
            crcs = np.where(distances >> power & 1, moved, crcs)
    return crcs


@functools.cache
def _advance_table(algorithm: Algorithm, power: int) -> Words:
    """Returns what each byte of a CRC becomes after 2**power zero bytes."""
    if power:
        half = _advance_table(algorithm, power - 1)
        return _apply(half, half)
    table = np.arange(256, dtype=np.uint32) << np.array([[0], [8], [16], [24]], np.uint32)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * np.uint32(_POLYNOMIALS[algorithm])
    return table.astype(np.uint32)


def _apply(table: Words, crcs: Words) -> Words:
    low = table[0][crcs & 255] ^ table[1][crcs >> 8 & 255]
    return np.asarray(low ^ table[2][crcs >> 16 & 255] ^ table[3][crcs >> 24], np.uint32)


class Ledger:
    """The sum of the shares of each extent."""

    def __init__(self) -> None:
        # Plain tuples, since a result for thousands of cores merges a share for each write.
        self._sums: dict[tuple[str, int], tuple[int, int]] = {}

    def merge(self, shares: Iterable[tuple[str, int, int, int]]) -> None:
        for file, offset, crc, size in shares:
            old_crc, old_size = self._sums.get((file, offset), (0, 0))
            self._sums[file, offset] = crc ^ old_crc, size + old_size

    def shares(self) -> list[Share]:
        return [Share(*address, *sums) for address, sums in self._sums.items()]

    def total(self, extent: Extent) -> int:
        """Returns the extent's checksum. Raises unless just its number of bytes went by."""
        crc, size = self._sums.get(extent.address, (0, 0)) if extent.size else (0, 0)
        if size != extent.size:
            raise AssertionError(f"{size} of {extent.size} bytes were handled at {extent.address}")
        return crc


class Tally:
    """Checksums the pieces that one task handles. Adjacent pieces share one running CRC."""

    def __init__(self) -> None:
        self._runs: dict[tuple[Extent, int], tuple[int, int]] = {}
        self._ledger = Ledger()

    def add(self, extent: Extent, offset: int, data: memoryview) -> None:
        crc, size = self._runs.pop((extent, offset), (0, 0))
        if extent.checksum:
            crc = _FUNCTIONS[extent.checksum.algorithm](data, crc)
        self._runs[extent, offset + len(data)] = crc, size + len(data)
        if len(self._runs) > _MOST_OPEN_RUNS:
            self.settle()

    def settle(self) -> Ledger:
        by_algorithm: dict[Algorithm, list[tuple[Extent, int, int, int]]] = {}
        for (extent, end), (crc, size) in self._runs.items():
            algorithm = extent.checksum.algorithm if extent.checksum else "crc32c"
            by_algorithm.setdefault(algorithm, []).append((extent, crc, extent.size - end, size))
        self._runs.clear()
        for algorithm, runs in by_algorithm.items():
            extents, crcs, distances, sizes = zip(*runs, strict=True)
            moved = advance(algorithm, np.array(crcs, np.uint32), np.array(distances, np.int64))
            self._ledger.merge(
                (extent.file_name, extent.offset, crc, size)
                for extent, crc, size in zip(extents, moved.tolist(), sizes, strict=True)
            )
        return self._ledger


def require_intact(extents: Iterable[Extent], read: Ledger, written: Ledger | None = None) -> None:
    """Raises unless what was read has the stored checksum or, for scratch, that of the writes."""
    for extent in extents:
        expected = extent.checksum.value if extent.checksum else None
        if expected is None and written:
            expected = written.total(extent)
        if read.total(extent) != expected:
            owner = f" ({extent.owner})" if extent.owner else ""
            raise DamagedError(
                f"{extent.file_name} is damaged: the checksum of bytes {extent.offset:,} to "
                f"{extent.offset + extent.size:,}{owner} is wrong. Use another copy of it."
            )

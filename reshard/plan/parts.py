"""The parts of output files as extents, and who checks each stored extent."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from reshard.model.output import Copy, OutputFile, Rows, Trailer
from reshard.model.target import Matrix
from reshard.model.tensor import Checksum, Chunk, Extent, Packed, Tensor
from reshard.plan.work import Put, Transfer
from reshard.units import MIB

_TRANSFER_BYTES = 64 * MIB


def part_extent(file: OutputFile, index: int) -> Extent:
    start, stop = file.offsets[index : index + 2]
    summed = isinstance(file.parts[index], Rows | Copy)
    checksum = Checksum(file.algorithm) if summed and file.algorithm else None
    return Extent(file.path, start, stop - start, checksum)


def matrix_tensors(files: Sequence[OutputFile]) -> dict[Matrix, Tensor]:
    """Each matrix as it will be stored, which a later pass can read as well."""
    chunks: dict[Matrix, list[Chunk]] = {}
    for file in files:
        for index, part in enumerate(file.parts):
            if isinstance(part, Rows):
                shape = (part.stop - part.start, part.matrix.shape[1])
                chunk = Chunk((part.start, 0), shape, part_extent(file, index))
                chunks.setdefault(part.matrix, []).append(chunk)
    return {
        matrix: Tensor.of(matrix.stack, matrix.dtype, matrix.itemsize, matrix.shape, pieces)
        for matrix, pieces in chunks.items()
    }


def put_step(file: OutputFile, index: int, part: bytes | Trailer) -> Put:
    if isinstance(part, bytes):
        return Put(part_extent(file, index), part)
    summed = _SummedParts(file, index)
    return Put(part_extent(file, index), part.render, summed)


class _SummedParts(Mapping[int, Extent]):
    """Looked up on demand: a file with many trailers would otherwise take quadratic memory."""

    def __init__(self, file: OutputFile, stop: int) -> None:
        self._file, self._stop = file, stop

    def __getitem__(self, index: int) -> Extent:
        if not (0 <= index < self._stop and isinstance(self._file.parts[index], Rows | Copy)):
            raise KeyError(index)
        return part_extent(self._file, index)

    def __iter__(self) -> Iterator[int]:
        return (index for index in range(self._stop) if index in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Checker:
    """Makes sure that exactly one reader adds up the checksum of each stored extent."""

    def __init__(self) -> None:
        self._claimed: dict[tuple[str, int], Extent] = {}

    @property
    def checked(self) -> list[Extent]:
        return [extent for extent in self._claimed.values() if extent.checksum]

    def claim_whole(self, tensor: Tensor) -> bool:
        """Claims a tensor for sweeps, if reading each row once reads each stored byte once."""
        extents = {chunk.extent.address: chunk.extent for chunk in tensor.chunks}
        if (
            len(extents) < len(tensor.chunks)
            or not self._claimed.keys().isdisjoint(extents)
            or not all(map(tensor.fills_extent, tensor.chunks))
        ):
            return False
        self._claimed |= extents
        return True

    def copy(self, source: Extent, target: Extent) -> list[Transfer]:
        return _transfers(source, target, self._claim(source))

    def check(self, extents: Iterable[Extent]) -> list[Transfer]:
        """Steps for those that nobody else checks. Decoding is the check on packed bytes."""
        return [
            step
            for extent in extents
            if (extent.checksum or isinstance(extent.file, Packed)) and self._claim(extent)
            for step in _transfers(extent, None, checks=True)
        ]

    def _claim(self, extent: Extent) -> bool:
        if not extent.size or extent.address in self._claimed:
            return False
        self._claimed[extent.address] = extent
        return True


def _transfers(source: Extent, target: Extent | None, checks: bool) -> list[Transfer]:
    in_one_go = isinstance(source.file, Packed) or (source.checksum and source.checksum.framed)
    step = max(1, source.size) if in_one_go else _TRANSFER_BYTES
    return [
        Transfer(source, start, min(start + step, source.size), target, checks)
        for start in range(0, source.size, step)
    ]

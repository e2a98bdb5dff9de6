"""The parts of output files, as extents, tensors and steps."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from reshard.model.output import Copy, OutputFile, Rows, Trailer
from reshard.model.target import Matrix
from reshard.model.tensor import Checksum, Chunk, Extent, Tensor
from reshard.plan.steps import Put

_to_be_computed = functools.cache(Checksum)


def part_extent(file: OutputFile, index: int) -> Extent:
    start, stop = file.offsets[index : index + 2]
    summed = isinstance(file.parts[index], Rows | Copy)
    checksum = _to_be_computed(file.algorithm) if summed and file.algorithm else None
    return Extent(file.path, start, stop - start, checksum)


def matrix_tensors(files: Sequence[OutputFile]) -> dict[Matrix, Tensor]:
    """Returns each matrix as it will be stored, so that a later pass can read it as well."""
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
    return Put(part_extent(file, index), part.render, file)

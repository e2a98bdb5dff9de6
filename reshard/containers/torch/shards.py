"""Cuts matrices into shards, and packs shards into the data files of a folder."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from reshard.model.output import Copy, OutputFile, Part, Rows, size_of
from reshard.model.target import Matrix
from reshard.model.tensor import Algorithm, Extent
from reshard.units import MIB

SHARD_BYTES = 64 * MIB
"""PyTorch reads a whole shard to use any of it."""
_FILE_BYTES = 128 * MIB

Place = tuple[str, int, int]
"""A file's relative path, an offset and a length."""


def cut(matrix: Matrix) -> list[Rows]:
    height, step = matrix.shape[0], max(1, SHARD_BYTES // max(1, matrix.row_bytes))
    return [Rows(matrix, top, min(top + step, height)) for top in range(0, height or 1, step)]


class DataFiles:
    def __init__(self, name_template: str) -> None:
        self._template = name_template
        self._files: list[list[Part]] = [[]]
        self._size = 0

    def add(self, make_parts: Callable[[int], Sequence[Part]]) -> Place:
        """`make_parts` takes the index of its first part."""
        if self._size >= _FILE_BYTES:
            self._files.append([])
            self._size = 0
        parts, offset = make_parts(len(self._files[-1])), self._size
        self._files[-1] += parts
        self._size += sum(map(size_of, parts))
        return self._template.format(len(self._files) - 1), offset, self._size - offset

    def copy(self, whole: Extent, checked: Extent | None = None) -> Place:
        """`checked` is a part of `whole` with a checksum, which is then checked on the way."""
        pieces = [whole]
        if checked:
            end = checked.offset + checked.size
            before = Extent(whole.file, whole.offset, checked.offset - whole.offset)
            pieces = [before, checked, Extent(whole.file, end, whole.offset + whole.size - end)]
        return self.add(lambda _: [Copy(piece) for piece in pieces if piece.size])

    def in_folder(self, folder: str, algorithm: Algorithm | None = None) -> list[OutputFile]:
        return [
            OutputFile(f"{folder}/{self._template.format(number)}", parts, algorithm)
            for number, parts in enumerate(self._files)
        ]

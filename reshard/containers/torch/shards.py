"""Cuts tensors into shards, and packs shards into the data files of a folder."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from reshard.model.output import Copy, NewTensor, OutputFile, Part, Rows, size_of
from reshard.model.tensor import Algorithm, Extent
from reshard.units import MIB

SHARD_BYTES = 64 * MIB
"""PyTorch reads a whole shard to use any of it."""
_FILE_BYTES = 128 * MIB

Location = tuple[str, int, int]
"""A file's relative path, an offset and a length."""


def cut(tensor: NewTensor) -> list[tuple[tuple[int, ...], NewTensor]]:
    """Cuts a tensor along its first axis. Returns each shard, with the position of its start."""
    data, shape = tensor.data, tensor.shape
    if not (isinstance(data, Rows) and data.size and shape) or (data.stop - data.start) % shape[0]:
        return [((0,) * len(shape), tensor)]
    scale, step = (data.stop - data.start) // shape[0], max(1, SHARD_BYTES * shape[0] // data.size)
    shards = []
    for top in range(0, shape[0], step):
        bottom = min(top + step, shape[0])
        rows = Rows(data.matrix, data.start + top * scale, data.start + bottom * scale)
        start = (top, *(0 for _ in shape[1:]))
        shards.append((start, NewTensor((bottom - top, *shape[1:]), tensor.dtype, rows)))
    return shards


class DataFiles:
    """Numbered files, which are filled one after the other."""

    def __init__(self, name_template: str) -> None:
        self._template = name_template
        self._files: list[list[Part]] = [[]]
        self._size = 0

    def add(self, make_parts: Callable[[int], Sequence[Part]]) -> Location:
        """Appends the parts that `make_parts` returns when given the index of their first."""
        if self._size >= _FILE_BYTES:
            self._files.append([])
            self._size = 0
        parts, offset = make_parts(len(self._files[-1])), self._size
        self._files[-1] += parts
        self._size += sum(map(size_of, parts))
        return self._template.format(len(self._files) - 1), offset, self._size - offset

    def copy(self, whole: Extent, checked: Extent | None = None) -> Location:
        """Appends stored bytes. The checksum of their part `checked` is checked on the way."""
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

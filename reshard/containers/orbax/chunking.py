"""Cuts matrices into zarr chunks, and lays keys out over files, with OCDBT or without.

New chunks are not compressed, so that the place of every byte is known before the first is written.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from reshard.containers.orbax import ocdbt
from reshard.containers.orbax.items import CHECKSUMS
from reshard.containers.orbax.stored import read_all, to_json
from reshard.containers.orbax.zarr import ZarrArray
from reshard.errors import RefusedError
from reshard.model.output import Checksums, Copy, OutputFile, Part, Rows, deal_by_core
from reshard.model.target import Matrix
from reshard.model.tensor import Extent, Memory
from reshard.units import MIB, ceil_div

_FILE_BYTES = 256 * MIB
_MOST_LOCAL_FILES = 16
_SMALLEST_LOCAL_FILE = 32 * MIB

Keyed = tuple[str, Sequence[Part]]


def chunk_rows(matrix: Matrix) -> int:
    """Returns the height of a chunk: one core's rows, or an even part of a large plain table."""
    count = matrix.cores if matrix.topology else max(1, ceil_div(matrix.nbytes, _FILE_BYTES))
    return max(1, ceil_div(matrix.shape[0], count))


class ChunkStore:
    def __init__(self, folder: str, uses_ocdbt: bool, streaming: bool) -> None:
        self.files: list[OutputFile] = []
        self._folder, self._uses_ocdbt, self._streaming = folder, uses_ocdbt, streaming
        self._index: dict[str, bytes | ocdbt.Place] = {}
        self._checksums: dict[str, int] = {}
        self._summed: dict[str, tuple[OutputFile, int]] = {}

    def put(self, key: str, value: bytes) -> None:
        if not {"", ".", ".."}.isdisjoint(key.split("/")) or "\0" in key:
            raise RefusedError(f"Orbax cannot store an array as {key!r}. --rename the table.")
        self._index[key] = value

    def put_chunk(self, key: str, data: Rows | Copy) -> None:
        self._add([(key, [data])])
        self._summed[key] = self.files[-1], 0

    def carry(self, values: Mapping[str, Extent], checksums: Mapping[str, int]) -> None:
        """Copies values as they are stored, compressed or not."""
        self._checksums = {key: crc for key, crc in checksums.items() if key in values}
        batches: list[list[Keyed]] = [[]]
        filled = 0
        for key, extent in values.items():
            if isinstance(extent.file, Memory):
                self._index[key] = read_all([extent])[0]
                continue
            if filled >= _FILE_BYTES:
                batches.append([])
                filled = 0
            batches[-1].append((key, [Copy(extent)]))
            filled += extent.size
        for batch in batches:
            self._add(batch)

    def add_matrices(self, arrays: Mapping[Matrix, tuple[str, ZarrArray]]) -> None:
        stored = [matrix for matrix in arrays if matrix.nbytes]
        cut = [matrix for matrix in stored if chunk_rows(matrix) * matrix.cores < matrix.shape[0]]
        dealt = list(deal_by_core((matrix for matrix in stored if matrix not in cut), whole=True))
        for matrix in cut:
            step, height = chunk_rows(matrix), matrix.shape[0]
            dealt += [
                [Rows(matrix, row, min(row + step, height))] for row in range(0, height, step)
            ]
        if not self._streaming:
            total = sum(matrix.nbytes for matrix in stored)
            count = max(1, min(_MOST_LOCAL_FILES, total // _SMALLEST_LOCAL_FILE))
            dealt = [[rows for some in dealt[n::count] for rows in some] for n in range(count)]
        for some in dealt:
            self._add([_chunk(rows, *arrays[rows.matrix]) for rows in some])

    def _add(self, values: Sequence[Keyed]) -> None:
        if not self._uses_ocdbt:
            for value in values:
                self._add_file(value[0], [value])
        elif values:
            self._add_file(ocdbt.data_file(len(self.files)), values)

    def _add_file(self, name: str, values: Sequence[Keyed]) -> None:
        parts = [part for _, some in values for part in some]
        file = OutputFile(f"{self._folder}/{name}", parts, "crc32c")
        self.files.append(file)
        first = 0
        for key, some in values:
            start, stop = file.offsets[first], file.offsets[first + len(some)]
            if self._uses_ocdbt:
                self._index[key] = (name, start, stop - start)
            if isinstance(some[0], Rows):
                self._summed[key] = file, first
            first += len(some)

    def metadata(self, checksums: Checksums) -> dict[str, bytes]:
        sums = self._checksums | {key: checksums(*part) for key, part in self._summed.items()}
        files = {CHECKSUMS: to_json(sums)} if sums else {}
        if self._uses_ocdbt:
            return files | (ocdbt.encode_index(self._index) if self._index else {})
        return files | {
            key: value for key, value in self._index.items() if isinstance(value, bytes)
        }


def _chunk(rows: Rows, name: str, array: ZarrArray) -> Keyed:
    """Returns a chunk's key and parts. A last chunk that lacks rows is padded to full size."""
    height = array.chunk[0]
    padding = bytes(height * rows.matrix.row_bytes - rows.size)
    key = f"{name}/{array.chunk_key([rows.start // height] + [0] * len(array.shape[1:]))}"
    return key, [rows, padding] if padding else [rows]

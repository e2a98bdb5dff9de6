"""Writes bytes and rows to where a plan has put them, and checksums them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from reshard import storage
from reshard.engine.checksums import Tally
from reshard.engine.reader import pieces
from reshard.model.tensor import Extent, Memory, Tensor
from reshard.storage.base import Handles, RangeWriter, Upload


class Writer(Handles):
    """For one thread, and for files on one store."""

    def __init__(self, uploads: Mapping[str, Upload] | None = None) -> None:
        self.tally = Tally()
        self._uploads = uploads or {}
        self._files = self._open(next(iter(self._uploads))) if self._uploads else None

    def _open(self, path: str) -> RangeWriter:
        return storage.store_for(path).writer(self._uploads)

    def close(self, failed: bool = False) -> None:
        if self._files:
            self._files.close(failed)

    def write(self, extent: Extent, offset: int, data: memoryview) -> None:
        self.tally.add(extent, offset, data)
        if isinstance(extent.file, Memory):
            extent.file.write(extent.offset + offset, data)
            return
        self._files = self._files or self._open(extent.file_name)
        self._files.write(extent.file_name, extent.offset + offset, data)

    def write_runs(self, tensor: Tensor, runs: Iterable[tuple[int, int]], data: memoryview) -> None:
        """Each run is a first row and a number of rows. `data` has them one after the other."""
        offset, row_bytes = 0, tensor.row_bytes
        for row, count in runs:
            for piece in pieces(tensor, row, data[offset : offset + count * row_bytes]):
                self.write(*piece)
            offset += count * row_bytes

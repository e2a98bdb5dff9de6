"""Writes bytes and rows to where a plan has put them, and checksums them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from reshard import storage
from reshard.engine.checksums import Ledger, Tally
from reshard.model.output import OutputFile
from reshard.model.tensor import Extent, Memory, Tensor
from reshard.plan.parts import part_extent
from reshard.plan.steps import Put, row_spans
from reshard.storage.base import Handles, RangeWriter, Upload


class Writer(Handles):
    """For one thread, and for files on one store."""

    def __init__(self, uploads: Mapping[str, Upload] | None = None) -> None:
        self.tally = Tally()
        self.not_finite: Counter[str] = Counter()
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

    def write_runs(
        self, tensor: Tensor, firsts: Iterable[int], rows: int, data: memoryview
    ) -> None:
        """Writes `rows` rows from each of the `firsts` on. `data` has one run after the other."""
        done = 0
        for first in firsts:
            for extent, offset, size in row_spans(tensor, first, rows):
                self.write(extent, offset, data[done : done + size])
                done += size

    def put(self, step: Put, written: Ledger | None = None) -> None:
        """`written` has the checksums for a trailer, unless this writer wrote the whole file."""
        data = step.data
        if not isinstance(data, bytes):
            assert step.file
            data = data(_PartChecksums(step.file, written or self.tally.settle()))
        if len(data) != step.target.size:
            raise AssertionError(f"{len(data)} bytes for a part of {step.target.size}")
        if data:
            self.write(step.target, 0, memoryview(data))


class _PartChecksums(dict[int, int]):
    """Looked up on demand, because a file with many trailers would take quadratic time."""

    def __init__(self, file: OutputFile, written: Ledger) -> None:
        self._file, self._written = file, written

    def __missing__(self, index: int) -> int:
        return self._written.total(part_extent(self._file, index))

"""Writes bytes and rows to where a plan has put them, and checksums them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping

from reshard import storage
from reshard.engine.checksums import Ledger, Tally
from reshard.engine.losses import Losses
from reshard.model.output import OutputFile
from reshard.model.tensor import Extent, Memory, Tensor
from reshard.plan.parts import part_extent
from reshard.plan.steps import Put, row_spans
from reshard.storage.base import Handles, RangeWriter, Upload


class Writer(Handles):
    """Writes for one thread, to files on one store. It finishes each set of uploads in turn."""

    def __init__(self, upload_sets: Iterable[Mapping[str, Upload]] = ()) -> None:
        self.tally = Tally()
        self.losses = Losses()
        self._coming = deque(upload_sets)
        self._uploads: Mapping[str, Upload] = {}
        self._files: RangeWriter | None = None

    def _next_uploads(self) -> None:
        files, self._files = self._files, None
        if files:
            files.close()
        self._uploads = self._coming.popleft()
        self._files = storage.store_for(next(iter(self._uploads))).writer(self._uploads)

    def close(self, failed: bool = False) -> None:
        # An empty object gets no write, and comes into being when its upload is closed.
        while self._coming and not failed:
            self._next_uploads()
        if self._files:
            self._files.close(failed)

    def write(self, extent: Extent, offset: int, data: memoryview) -> None:
        if isinstance(extent.file, Memory):
            extent.file.write(extent.offset + offset, data)
            return
        self.tally.add(extent, offset, data)
        path = extent.file_name
        while self._coming and path not in self._uploads:
            self._next_uploads()
        self._files = self._files or storage.store_for(path).writer({})
        self._files.write(path, extent.offset + offset, data)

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
        """Writes the bytes. A trailer's checksums come from `written`, or else from this writer."""
        data = step.data
        if not isinstance(data, bytes):
            assert step.file
            data = data(_PartChecksums(step.file, written or self.tally.settle()))
        if len(data) != step.target.size:
            raise AssertionError(f"{len(data)} bytes for a part of {step.target.size}")
        if data:
            self.write(step.target, 0, memoryview(data))


class _PartChecksums(dict[int, int]):
    """Looks checksums up on demand: a file with many trailers would else take quadratic time."""

    def __init__(self, file: OutputFile, written: Ledger) -> None:
        self._file, self._written = file, written

    def __missing__(self, index: int) -> int:
        return self._written.total(part_extent(self._file, index))

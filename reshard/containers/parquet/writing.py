"""Encodes a file of plain rows as Parquet, a row group at a time."""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from reshard import storage
from reshard.containers.parquet import ID, VECTORS, libraries
from reshard.engine.reader import flat
from reshard.model.keys import KeyList
from reshard.model.output import OutputFile, Trailer
from reshard.plan.streaming import upload
from reshard.storage import interruption, local
from reshard.storage.base import RangeWriter
from reshard.units import KIB, MIB

_LEAST_GROUP_BYTES, _MOST_GROUP_BYTES = 256 * KIB, 64 * MIB
# pyarrow needs a few times a row group's size for the levels of its lists and for its pages.
_GROUPS_IN_MEMORY = 8
_ID_BYTES = 8
_BATCH_CELLS = 1 << 16


@dataclass(frozen=True)
class Encoding:
    """A Parquet file that is to be made of the rows which lie at `rows_path`, in C order."""

    rows_path: str
    shape: tuple[int, int]
    dtype: str
    keys: KeyList | None
    """Those of the rows, in their order. With none, the ids are the row numbers."""
    notes: Mapping[bytes, bytes]

    def write(self, path: str, memory: int) -> None:
        store = storage.store_for(path)
        if store.seekable:
            with local.reporting("write", path), local.open_new(path) as file:
                self._encode(file, memory)
            local.sync(path)
            return
        # An upload must know its size first, and only encoding the rows tells that.
        counter = libraries()[0].MockOutputStream()
        self._encode(counter, memory)
        sized = OutputFile(path, [Trailer(counter.size(), lambda _: b"")])
        with store.writer({path: upload(sized, 1, memory // 2)}) as writer:
            self._encode(_Uploading(writer, path), memory)

    def _encode(self, sink: Any, memory: int) -> None:
        arrow, parquet = libraries()
        (rows, width), dtype = self.shape, np.dtype(self.dtype)
        id_type = (
            arrow.string() if self.keys and isinstance(self.keys.ids, bytes) else arrow.int64()
        )
        columns = {ID: id_type, VECTORS: arrow.list_(arrow.from_numpy_dtype(dtype), width)}
        schema = arrow.schema(columns, metadata=self.notes)
        row_bytes = width * dtype.itemsize
        group_bytes = min(max(memory // _GROUPS_IN_MEMORY, _LEAST_GROUP_BYTES), _MOST_GROUP_BYTES)
        step = max(1, group_bytes // (row_bytes + _ID_BYTES))
        buffer = np.empty(min(step, rows) * width, dtype)
        # Trained vectors neither repeat nor compress, and trying takes most of the time.
        writer = parquet.ParquetWriter(
            sink,
            schema,
            use_dictionary=False,
            compression="none",
            write_statistics=[ID],
            write_page_checksum=True,
            write_batch_size=_BATCH_CELLS,
        )
        with storage.store_for(self.rows_path).reader() as reader, writer:
            for start in range(0, rows, step):
                interruption.check()
                stop = min(rows, start + step)
                cells = buffer[: (stop - start) * width]
                reader.read([(self.rows_path, start * row_bytes, flat(cells))])
                ids = self.keys.between(start, stop) if self.keys else np.arange(start, stop)
                id_column = ids.decode().split("\n")[:-1] if isinstance(ids, bytes) else ids
                vectors = arrow.FixedSizeListArray.from_arrays(cells, width)
                writer.write_table(arrow.table([id_column, vectors], schema=schema), stop - start)


class _Uploading(io.RawIOBase):
    """A file object that streams to an object store."""

    def __init__(self, writer: RangeWriter, path: str) -> None:
        self._writer, self._path, self._size = writer, path, 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._writer.write(self._path, self._size, memoryview(data))
        self._size += len(data)
        return len(data)

"""Encodes a file of plain rows as Parquet, a row group at a time."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from reshard import storage
from reshard.containers.parquet import ID, VECTORS, libraries
from reshard.engine.reader import flat
from reshard.model.keys import KeyList
from reshard.model.output import OutputFile, Trailer
from reshard.model.tensor import Array
from reshard.plan.streaming import upload
from reshard.storage import interruption, local
from reshard.storage.base import RangeWriter
from reshard.units import KIB, MIB

_LEAST_GROUP_BYTES, _MOST_GROUP_BYTES = 256 * KIB, 64 * MIB
# pyarrow needs a few times a row group's size for the levels of its lists and for its pages.
_GROUPS_IN_MEMORY = 8
_ID_BYTES = 8
# A page stays in the cache while it is encoded, and a few pages make one write.
_BATCH_CELLS, _PAGE_BYTES, _WRITE_BYTES = 1 << 14, 256 * KIB, MIB

_Group = tuple[Array | list[str], Array]
"""The ids of some rows, and their cells."""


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
                self._encode_to(file.write, memory)
            local.sync(path)
            return
        # An upload must know its size first, and only encoding the rows tells that.
        counter = libraries()[0].MockOutputStream()
        self._encode(counter, memory)
        sized = OutputFile(path, [Trailer(counter.size(), lambda _: b"")])
        with store.writer({path: upload(sized, 1, memory // 2)}) as writer:
            self._encode_to(_Appender(writer, path).write, memory)

    def _encode_to(self, write: Callable[[bytes], object], memory: int) -> None:
        with ThreadPoolExecutor(1) as behind:
            sink = _WritingBehind(write, behind)
            with libraries()[0].output_stream(sink, buffer_size=_WRITE_BYTES) as buffered:
                self._encode(buffered, memory)
            sink.wait()

    def _encode(self, sink: Any, memory: int) -> None:
        arrow, parquet = libraries()
        width, dtype = self.shape[1], np.dtype(self.dtype)
        id_type = (
            arrow.string() if self.keys and isinstance(self.keys.ids, bytes) else arrow.int64()
        )
        columns = {ID: id_type, VECTORS: arrow.list_(arrow.from_numpy_dtype(dtype), width)}
        schema = arrow.schema(columns, metadata=self.notes)
        # Trained vectors neither repeat nor compress, and trying takes most of the time.
        writer = parquet.ParquetWriter(
            sink,
            schema,
            use_dictionary=False,
            compression="none",
            write_statistics=[ID],
            write_page_checksum=True,
            write_batch_size=_BATCH_CELLS,
            data_page_size=_PAGE_BYTES,
        )
        with writer:
            for ids, cells in self._groups(memory):
                interruption.check()
                vectors = arrow.FixedSizeListArray.from_arrays(cells, width)
                writer.write_table(arrow.table([ids, vectors], schema=schema), len(ids))

    def _groups(self, memory: int) -> Iterator[_Group]:
        """Yields each row group, and meanwhile reads the next. pyarrow encodes on one thread."""
        (rows, width), dtype = self.shape, np.dtype(self.dtype)
        row_bytes = width * dtype.itemsize
        group_bytes = min(max(memory // _GROUPS_IN_MEMORY, _LEAST_GROUP_BYTES), _MOST_GROUP_BYTES)
        step = max(1, group_bytes // (row_bytes + _ID_BYTES))
        buffers = np.empty((2, min(step, rows) * width), dtype)

        def read(start: int) -> _Group:
            stop = min(rows, start + step)
            cells = buffers[start // step % 2, : (stop - start) * width]
            reader.read([(self.rows_path, start * row_bytes, flat(cells))])
            ids = self.keys.between(start, stop) if self.keys else np.arange(start, stop)
            return ids.decode().split("\n")[:-1] if isinstance(ids, bytes) else ids, cells

        with storage.store_for(self.rows_path).reader() as reader, ThreadPoolExecutor(1) as ahead:
            reads = (ahead.submit(read, start) for start in range(0, rows, step))
            coming = next(reads, None)
            while coming:
                group, coming = coming.result(), next(reads, None)
                yield group


class _WritingBehind(io.RawIOBase):
    """A file object that writes on another thread, while the next pages are being encoded."""

    def __init__(self, write: Callable[[bytes], object], thread: Executor) -> None:
        self._write, self._thread = write, thread
        self._last: Future[object] | None = None

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.wait()
        # pyarrow reuses its buffer, so this takes a copy.
        self._last = self._thread.submit(self._write, bytes(data))
        return len(data)

    def wait(self) -> None:
        if self._last:
            self._last.result()


class _Appender:
    """Streams to an object store."""

    def __init__(self, writer: RangeWriter, path: str) -> None:
        self._writer, self._path, self._size = writer, path, 0

    def write(self, data: bytes) -> None:
        self._writer.write(self._path, self._size, memoryview(data))
        self._size += len(data)

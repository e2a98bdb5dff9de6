"""Presents the vectors of Parquet files as one tensor, and their ids as its keys."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from reshard import limits, storage
from reshard.containers.parquet import HISTORY, ID, NOTE, VECTORS, libraries
from reshard.errors import DamagedError, RefusedError, listing
from reshard.model.keys import KeyList, StoredKeys
from reshard.model.tensor import Array, Chunk, Extent, Packed, Tensor
from reshard.storage.window import Window
from reshard.units import MIB
from reshard.vocabulary.index import Index

_MAGIC = b"PAR1"
_BLOCK_BYTES = MIB
_BLOCK_IDS = 1 << 16
# Each run of row groups parses the file's footer again.
_LEAST_RUN_BYTES, _MOST_RUNS = 16 * MIB, 64


def is_parquet(path: str, size: int) -> bool:
    """Knows a file by its content too, since Hive gives it no suffix and others vary that."""
    if path.lower().endswith(".parquet"):
        return True
    return size >= len(_MAGIC) and storage.read_range(path, 0, len(_MAGIC)) == _MAGIC


def find_files(folder: str) -> tuple[list[str], list[str]]:
    """Returns the names of the Parquet files below a folder, and those of any other files."""
    found, others = list[str](), list[str]()
    for name, info in sorted(storage.walk(folder).items()):
        # Spark and Dask keep their own notes under such names.
        if not any(part.startswith(("_", ".")) for part in name.split("/")):
            (found if is_parquet(f"{folder}/{name}", info.size) else others).append(name)
    return found, others


@contextlib.contextmanager
def _opened(path: str, size: int) -> Iterator[Any]:
    arrow, parquet = libraries()
    try:
        with storage.store_for(path).reader() as reader:
            yield parquet.ParquetFile(
                Window(reader, path, 0, size),
                buffer_size=_BLOCK_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
    except (arrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise DamagedError(
            f"{path} is damaged, or is not Parquet: {str(error)[:300].strip().rstrip('.')}. Use "
            "another copy of it."
        ) from error


def _batches(
    file: Any, column: str, rows: int, groups: Sequence[int] | None = None
) -> Iterator[Any]:
    for batch in file.iter_batches(rows, groups, [column], use_threads=False):
        yield batch.column(column)


def _refuse_rows(path: str, first_row: int, is_bad: Any, fault: str) -> None:
    if (bad := np.asarray(is_bad)).any():
        raise RefusedError(
            f"Row {first_row + int(bad.argmax()):,} of {path}, counted from 0, has {fault}. Mend "
            "that row, or leave it out.",
            code="bad-row",
        )


@dataclass(frozen=True)
class File:
    """What the footer and the first row of a file say."""

    path: str
    size: int
    notes: Mapping[bytes, bytes]
    id_column: str
    vector_column: str
    other_columns: Sequence[str]
    has_text_ids: bool
    dtype: str
    width: int | None
    """None for plain lists in a file with no rows."""
    group_rows: Sequence[int]

    @classmethod
    def read(cls, path: str, size: int, preferred: Sequence[str]) -> File:
        """The vectors are in the first of the `preferred` columns that there is, if any."""
        types = libraries()[0].types

        def is_text(kind: Any) -> bool:
            kind = kind.value_type if types.is_dictionary(kind) else kind
            return str(kind) in ("string", "large_string", "string_view")

        def is_vectors(kind: Any) -> bool:
            lists = (types.is_list, types.is_large_list, types.is_fixed_size_list)
            return any(is_list(kind) for is_list in lists) and types.is_floating(kind.value_type)

        with _opened(path, size) as file:
            schema = file.schema_arrow
            if len(set(schema.names)) < len(schema.names):
                raise RefusedError(f"Two columns of {path} have the same name.")
            ids = _choose(path, schema, [ID], lambda t: is_text(t) or types.is_integer(t), "ids")
            vectors = _choose(path, schema, [*preferred, VECTORS], is_vectors, "vectors")
            width = getattr(vectors.type, "list_size", None)
            if width is None and (first := next(_batches(file, vectors.name, 1), None)):
                _refuse_rows(path, 0, [not first[0].as_py()], "no vector")
                width = len(first[0])
            limits.require(width or 0, limits.WIDTH, f"Width of the vectors in {path}")
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            return cls(
                path=path,
                size=size,
                notes={k: v for k, v in (schema.metadata or {}).items() if k in (NOTE, HISTORY)},
                id_column=ids.name,
                vector_column=vectors.name,
                other_columns=[
                    name for name in schema.names if name not in (ids.name, vectors.name)
                ],
                has_text_ids=is_text(ids.type),
                dtype=f"float{vectors.type.value_type.bit_width}",
                width=width,
                group_rows=[group.num_rows for group in groups],
            )

    def ids(self) -> Iterator[Array | bytes]:
        """Yields the ids, as `KeyList` holds them."""
        row = 0
        with _opened(self.path, self.size) as file:
            for column in _batches(file, self.id_column, _BLOCK_IDS):
                if column.null_count:
                    _refuse_rows(self.path, row, column.is_null(), "a null id")
                if self.has_text_ids:
                    texts = column.to_pylist()
                    lines = "\n".join([*texts, ""]).encode()
                    if lines.count(b"\n") > len(texts) or b"\r" in lines:
                        has_break = ["\n" in text or "\r" in text for text in texts]
                        _refuse_rows(self.path, row, has_break, "a line break in its id")
                    yield lines
                else:
                    numbers = column.to_numpy()
                    if numbers.dtype == np.uint64:
                        _refuse_rows(self.path, row, numbers >> 63, "an id beyond int64")
                    yield numbers.astype(np.int64)
                row += len(column)
        if row != sum(self.group_rows):
            raise DamagedError(f"{self.path} is damaged: it has {row:,} ids, and not one per row.")


def _choose(
    path: str, schema: Any, names: Sequence[str], fits: Callable[[Any], bool], role: str
) -> Any:
    """Returns the column with one of these names, or else the only one that fits the role."""
    named = [schema.field(name) for name in names if name in schema.names][:1]
    # pandas stores an index that has no name as such a column.
    fitting = [each for each in named or schema if fits(each.type)]
    fitting = [each for each in fitting if not each.name.startswith("__index_level_")] or fitting
    if len(fitting) != 1:
        columns = listing(f"{each.name}: {each.type}" for each in fitting or named or schema)
        advice = " --table NAME=COLUMN chooses one." if fitting and role == "vectors" else ""
        raise RefusedError(
            f"{path} has {'several columns that' if fitting else 'no column that'} could hold the "
            f"{role}, among {columns}. It needs a column {ID!r} of integers or strings, and a "
            f"column {VECTORS!r} with lists of floats.{advice}",
            code="unclear-columns",
        )
    return fitting[0]


@dataclass(frozen=True)
class _Vectors(Packed):
    """The cells of some consecutive row groups."""

    name: str
    file: File
    groups: range
    width: int

    def blocks(self) -> Iterator[bytes]:
        path, width, row = (
            self.file.path,
            self.width,
            sum(self.file.group_rows[: self.groups.start]),
        )
        at_once = max(1, _BLOCK_BYTES // (width * np.dtype(self.file.dtype).itemsize))
        with _opened(path, self.file.size) as file:
            for lists in _batches(file, self.file.vector_column, at_once, self.groups):
                if lists.null_count:
                    _refuse_rows(path, row, lists.is_null(), "a null vector")
                start = lists.offset * width
                if hasattr(lists, "offsets"):
                    edges = lists.offsets.to_numpy()
                    fault = f"a vector of another length than the first row's {width}"
                    _refuse_rows(path, row, np.diff(edges) != width, fault)
                    start = int(edges[0])
                cells = lists.values.slice(start, len(lists) * width)
                if cells.null_count:
                    has_null = np.asarray(cells.is_null()).reshape(-1, width).any(axis=1)
                    _refuse_rows(path, row, has_null, "a null in its vector")
                yield cells.to_numpy().tobytes()
                row += len(lists)


@dataclass(frozen=True, eq=False)
class IdColumn(StoredKeys):
    files: Sequence[File]
    vectors: Tensor
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    scheme = "a column of ids"

    def load(self, read: Callable[[Tensor], Array]) -> KeyList:
        """Also decodes the vectors, so that a bad row is refused before anything is written."""
        blocks: Iterator[Any] = (block for file in self.files for block in file.ids())
        if self.files[0].has_text_ids:
            keys = KeyList(b"".join(blocks), np.arange(self.vectors.shape[0]))
            repeat = Index(keys.lines()).repeat
        else:
            ids = np.concatenate([np.zeros(0, np.int64), *blocks])
            order = np.argsort(ids, kind="stable")
            keys = KeyList(ids := ids[order], order)
            twins = np.flatnonzero(ids[1:] == ids[:-1])
            repeat = (int(twins[0]), int(twins[0]) + 1) if len(twins) else None
        if repeat:
            first, again = (self._where(int(keys.rows[position])) for position in repeat)
            raise RefusedError(
                f"The id {keys.at(repeat[0])!r} is in {first} and again in {again}, counted from "
                "0. Keep one of the two.",
                code="repeated-id",
            )
        for extent in (chunk.extent for chunk in self.vectors.chunks):
            assert isinstance(extent.file, Packed)
            if sum(map(len, extent.file.blocks())) != extent.size:
                raise DamagedError(f"{extent.file_name} is damaged: it has too few vectors.")
        return keys

    def _where(self, row: int) -> str:
        starts = np.cumsum([0, *(sum(file.group_rows) for file in self.files)])
        index = int(np.searchsorted(starts, row, "right")) - 1
        return f"row {row - starts[index]:,} of {self.files[index].path}"


def join(files: Sequence[File], key: str) -> IdColumn:
    """Returns the ids and the vectors of these files, which are parts of one table."""
    files = [file for file in files if any(file.group_rows)] or files[:1]
    first, chunks, row = files[0], [], 0
    if not first.width:
        raise RefusedError(f"{first.path} has no vectors.")
    row_bytes = first.width * np.dtype(first.dtype).itemsize
    for file in files:
        kinds = [(f.id_column, f.has_text_ids, f.vector_column, f.dtype) for f in (first, file)]
        if kinds[0] != kinds[1]:
            raise RefusedError(f"{file.path} has other columns or types than {first.path}.")
        for groups in _runs(file.group_rows, row_bytes):
            rows, name = (
                sum(file.group_rows[groups.start : groups.stop]),
                f"{file.path}#{groups[0]}",
            )
            if file.width != first.width:
                fault = f"a vector of {file.width} numbers, where {first.path} has {first.width}"
                _refuse_rows(file.path, 0, [True], fault)
            extent = Extent(_Vectors(name, file, groups, first.width), 0, rows * row_bytes)
            chunks.append(Chunk((row, 0), (rows, first.width), extent))
            row += rows
    limits.require(row, limits.ROWS, f"Rows in {first.path}")
    shape = (row, first.width)
    return IdColumn(files, Tensor.of(key, first.dtype, row_bytes // first.width, shape, chunks))


def _runs(group_rows: Sequence[int], row_bytes: int) -> Iterator[range]:
    least = max(_LEAST_RUN_BYTES // row_bytes, sum(group_rows) // _MOST_RUNS)
    start = rows = 0
    for stop, more in enumerate(group_rows, 1):
        rows += more
        if rows >= least or stop == len(group_rows):
            yield range(start, stop)
            start, rows = stop, 0

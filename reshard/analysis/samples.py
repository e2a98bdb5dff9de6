"""Streams a sample of ids from an .npz file, a Parquet file or a folder of Parquet files.

An array is `[samples]`, `[samples, k]` or, for a sequence, `[examples, steps, k]`. In Parquet a row
is a sample, and a column holds integers or lists of them.
"""

from __future__ import annotations

import contextlib
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from reshard import storage
from reshard.errors import DamagedError, RefusedError, import_extra
from reshard.remarks import Listed, Remarks
from reshard.remarks.analysis import FILES_NOT_COUNTED
from reshard.storage.base import RangeReader
from reshard.storage.window import Window

_ZIP_MAGIC, _PARQUET_MAGIC = b"PK", b"PAR1"
_NPZ_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    ValueError,
    EOFError,
    RuntimeError,
)
_BLOCK_IDS = 1 << 14
_DISTANT_BLOCK_IDS = 1 << 18
_BLOCK_ROWS = 1 << 13
_BUFFER_BYTES = 1 << 18

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Block:
    """The ids of consecutive samples."""

    ids: NDArray[Any]
    lengths: Integers
    """How many of `ids` each sample has."""


@dataclass(frozen=True)
class Column:
    """The ids of one feature."""

    samples: int
    blocks: Iterator[Block]
    steps: int = 1
    """The samples that each example has, which is more than one for a sequence."""
    sequence_length: int | None = None
    """For a sequence, the most ids that an example can have."""
    fault: str | None = None
    """Why it cannot hold ids, if it cannot."""
    optional: bool = False
    """Whether its file may well have other columns too, such as labels."""


class Cursor:
    """Cuts a column's blocks into pieces of any number of samples."""

    def __init__(self, column: Column) -> None:
        self._blocks = column.blocks
        self._rest: Block | None = None

    def take(self, samples: int) -> Block:
        ids, lengths = [], []
        while samples:
            block = self._rest or next(self._blocks)
            lengths.append(block.lengths[:samples])
            taken, count = len(lengths[-1]), int(lengths[-1].sum())
            ids.append(block.ids[:count])
            rest = Block(block.ids[count:], block.lengths[taken:])
            self._rest = rest if len(rest.lengths) else None
            samples -= taken
        return Block(np.concatenate(ids), np.concatenate(lengths))


@contextlib.contextmanager
def open_columns(path: str, remarks: Remarks) -> Iterator[Mapping[str, Column]]:
    """Gives each array or column by its name, ready to be read once from front to back."""
    with storage.store_for(path).reader() as reader:
        if not storage.stat(path):
            yield _parquet_columns(path, _parquet_files(path, reader, remarks), reader)
        elif (magic := _open(path, reader).read(4)).startswith(_ZIP_MAGIC):
            yield _npz_columns(path, reader)
        elif magic == _PARQUET_MAGIC:
            yield _parquet_columns(path, [path], reader)
        else:
            raise RefusedError(
                f"--ids: {path} is neither an .npz file nor Parquet. Save an array for each "
                "table, as in np.savez('ids.npz', user=user_ids, item=item_ids)."
            )


def _parquet_files(folder: str, reader: RangeReader, remarks: Remarks) -> list[str]:
    """Finds Parquet files by their content, since Hive gives them no suffix and others vary it."""
    found, skipped = [], []
    for name in storage.walk(folder):
        path = f"{folder}/{name}"
        # Spark and Dask keep their own notes under such names.
        if any(part.startswith(("_", ".")) for part in name.split("/")):
            continue
        if name.endswith(".parquet") or _open(path, reader).read(4) == _PARQUET_MAGIC:
            found.append(path)
        else:
            skipped.append(name)
    if not found:
        raise RefusedError(f"--ids: there is no file, and no folder of Parquet, at {folder}.")
    if skipped:
        remarks.add(FILES_NOT_COUNTED(folder=folder, files=Listed(skipped)))
    return found


def _open(path: str, reader: RangeReader) -> Window:
    """Opens a whole file for a library that wants to seek in it."""
    info = storage.stat(path)
    return Window(reader, path, 0, info.size if info else 0)


@contextlib.contextmanager
def _reading(path: str, errors: tuple[type[Exception], ...]) -> Iterator[None]:
    expected: tuple[type[Exception], ...] = (OSError, *errors)
    try:
        yield
    except expected as error:
        raise DamagedError(f"--ids: {path} is damaged ({error}). Save it again.") from error


def _npz_columns(path: str, reader: RangeReader) -> dict[str, Column]:
    # The archive holds nothing open but `reader`, so it needs no closing.
    with _reading(path, _NPZ_ERRORS):
        archive = zipfile.ZipFile(_open(path, reader))
        return {
            name.removesuffix(".npy"): _npz_column(archive.open(name), path)
            for name in archive.namelist()
            if name.endswith(".npy")
        }


def _npz_column(member: IO[bytes], path: str) -> Column:
    is_first_version = npy.read_magic(member) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, by_column, dtype = read_header(member)
    if dtype.kind == "O":
        fault = "holds Python objects. Pad its samples to one length with -1, or use Parquet"
    elif dtype.kind not in "iu":
        fault = f"holds {dtype}, and ids are integers"
    elif not 1 <= len(shape) <= 3 or min(shape) < 0:
        fault = f"has shape {shape}, and ids are [samples], [samples, k] or [examples, steps, k]"
    else:
        samples, width = (math.prod(shape[:-1]), shape[-1]) if shape[1:] else (shape[0], 1)
        blocks = _npz_blocks(member, dtype, samples, width, shape if by_column else None, path)
        if len(shape) < 3:
            return Column(samples, blocks)
        return Column(samples, blocks, max(1, shape[1]), max(1, shape[1] * width))
    return Column(0, iter(()), fault=fault)


def _npz_blocks(
    member: IO[bytes],
    dtype: np.dtype[Any],
    samples: int,
    width: int,
    transposed: tuple[int, ...] | None,
    path: str,
) -> Iterator[Block]:
    ids_at_once = _DISTANT_BLOCK_IDS if storage.store_for(path).distant else _BLOCK_IDS
    step = max(1, ids_at_once // max(1, width))
    with _reading(path, _NPZ_ERRORS):
        if transposed:
            # Each sample of a column-major array is spread over all of it, so it is read whole.
            whole = np.frombuffer(member.read(), dtype).reshape(transposed, order="F")
            yield Block(whole.ravel(), np.full(samples, width))
            return
        for start in range(0, samples, step):
            count = min(step, samples - start)
            data = member.read(count * width * dtype.itemsize)
            yield Block(np.frombuffer(data, dtype, count * width), np.full(count, width))


def _parquet_errors() -> tuple[type[Exception], ...]:
    import pyarrow

    return (pyarrow.ArrowException,)


def _parquet_columns(origin: str, paths: Sequence[str], reader: RangeReader) -> dict[str, Column]:
    """Returns the columns, each with the rows of one file after another."""
    library = import_extra("pyarrow.parquet", "parquet", "Reading ids from Parquet")
    with _reading(origin, _parquet_errors()):
        files = [
            library.ParquetFile(_open(path, reader), buffer_size=_BUFFER_BYTES, pre_buffer=False)
            for path in paths
        ]
    schema = files[0].schema_arrow
    for path, file in zip(paths, files, strict=True):
        if not file.schema_arrow.equals(schema):
            raise RefusedError(f"--ids: {path} has other columns than {paths[0]}.")
    if len(set(schema.names)) < len(schema.names):
        raise RefusedError(f"--ids: two columns of {origin} have the same name.")
    rows = sum(file.metadata.num_rows for file in files)
    return {
        field.name: Column(
            rows,
            _parquet_blocks(files, field.name, origin),
            fault=_parquet_fault(field.type),
            optional=True,
        )
        for field in schema
        if not field.name.startswith("__index_level_")
    }


def _is_list(kind: Any) -> bool:
    from pyarrow import types

    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _parquet_fault(kind: Any) -> str | None:
    from pyarrow import types

    inner = kind.value_type if _is_list(kind) else kind
    if types.is_integer(inner) or types.is_null(inner):
        return None
    fault = f"holds {kind}, and ids are integers or lists of integers"
    if types.is_floating(kind):
        return f"{fault}. In pandas, astype('Int64') keeps a column with gaps whole"
    return fault


def _parquet_blocks(files: Sequence[Any], name: str, origin: str) -> Iterator[Block]:
    with _reading(origin, _parquet_errors()):
        for file in files:
            for batch in file.iter_batches(_BLOCK_ROWS, columns=[name], use_threads=False):
                yield _parquet_block(batch.column(name))
    raise DamagedError(f"--ids: column {name!r} of {origin} ends early. Save it again.")


def _parquet_block(values: Any) -> Block:
    """Converts an Arrow array, in which a null stands for no id."""
    from pyarrow import compute

    lengths = np.ones(len(values), np.int64)
    if _is_list(values.type):
        lengths = compute.list_value_length(values).fill_null(0).to_numpy().astype(np.int64)
        values = values.flatten()
    if values.null_count or not len(values):
        values = values.cast("int64").fill_null(-1)
    return Block(values.to_numpy(), lengths)

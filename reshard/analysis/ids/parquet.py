"""Ids in Parquet: a row is a sample, and a column holds integers or lists of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from reshard.analysis.ids.column import Block, Column, open_stored
from reshard.errors import DamagedError, RefusedError, import_extra
from reshard.storage.base import RangeReader

_BLOCK_ROWS = 1 << 13
_BUFFER_BYTES = 1 << 18


def read_columns(origin: str, paths: Sequence[str], reader: RangeReader) -> dict[str, Column]:
    """The rows of all the files, one file after another."""
    library = import_extra("pyarrow.parquet", "parquet", "Reading ids from Parquet")
    with _reading(origin):
        files = [
            library.ParquetFile(
                open_stored(path, reader), buffer_size=_BUFFER_BYTES, pre_buffer=False
            )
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
            rows, _blocks(files, field.name, origin), fault=_fault(field.type), optional=True
        )
        for field in schema
        if not field.name.startswith("__index_level_")
    }


@contextlib.contextmanager
def _reading(origin: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        raise DamagedError(f"--ids: {origin} is damaged ({error}). Save it again.") from error


def _is_list(kind: Any) -> bool:
    from pyarrow import types

    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _fault(kind: Any) -> str | None:
    from pyarrow import types

    inner = kind.value_type if _is_list(kind) else kind
    if types.is_integer(inner) or types.is_null(inner):
        return None
    hint = ". In pandas, astype('Int64') keeps a column with gaps whole" * types.is_floating(kind)
    return f"holds {kind}, and ids are integers or lists of integers{hint}"


def _blocks(files: Sequence[Any], name: str, origin: str) -> Iterator[Block]:
    with _reading(origin):
        for file in files:
            for batch in file.iter_batches(_BLOCK_ROWS, columns=[name], use_threads=False):
                yield _block(batch.column(name))
    raise DamagedError(f"--ids: column {name!r} of {origin} ends early. Save it again.")


def _block(values: Any) -> Block:
    """A null is no id."""
    from pyarrow import compute

    lengths = np.ones(len(values), np.int64)
    if _is_list(values.type):
        lengths = compute.list_value_length(values).fill_null(0).to_numpy().astype(np.int64)
        values = values.flatten()
    if values.null_count or not len(values):
        values = values.cast("int64").fill_null(-1)
    return Block(values.to_numpy(), lengths)

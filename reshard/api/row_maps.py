"""Loads `--row-map` files by range, so that a map may be larger than memory too."""

from __future__ import annotations

import io
import os
import tokenize
import warnings

import numpy as np

from reshard import storage
from reshard.engine.reader import Reader
from reshard.errors import RefusedError
from reshard.model.tensor import Chunk, Extent, Tensor
from reshard.resolve.edits import RowMap
from reshard.storage.base import FileInfo, truncated

_HEADER_BYTES = 10_000
_SCAN_ROWS = 1 << 19


def load_row_map(table: str, rows: object, files: dict[str, FileInfo]) -> RowMap:
    """`rows` is a path or an array. A file is added to `files`."""
    if isinstance(rows, str | os.PathLike):
        tensor = _open_npy(storage.normalize(rows), files)
    else:
        array = np.asarray(rows)
        _require_ids(array.shape, array.dtype.newbyteorder("<"), f"The row map of {table!r}")
        little_endian = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        tensor = Tensor.in_memory(f"the row map of {table!r}", little_endian)
    highest, fresh = -1, 0
    with Reader() as reader:
        for start in range(0, tensor.shape[0], _SCAN_ROWS):
            stop = min(start + _SCAN_ROWS, tensor.shape[0])
            ids = reader.rows(tensor, start, stop).view(tensor.dtype)
            if ids.min() < -1:
                raise RefusedError(
                    f"--row-map: {tensor.key} holds {ids.min()}. A row is an old row's id, or -1 "
                    "for a new one."
                )
            highest, fresh = max(highest, int(ids.max())), fresh + int((ids < 0).sum())
    return RowMap(tensor, highest, fresh)


def _open_npy(path: str, files: dict[str, FileInfo]) -> Tensor:
    info = storage.stat(path)
    if info is None:
        raise RefusedError(f"--row-map: there is no file at {path}.")
    files[path] = info
    header = io.BytesIO(storage.read_range(path, 0, min(info.size, _HEADER_BYTES)))
    npy = np.lib.format
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            old = npy.read_magic(header) == (1, 0)
            shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(
                header
            )
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise RefusedError(f"--row-map: {path} is not an array saved by numpy.save.") from error
    _require_ids(shape, dtype, f"--row-map: {path}")
    extent = Extent(path, header.tell(), shape[0] * dtype.itemsize)
    if extent.offset + extent.size > info.size:
        raise truncated(path, extent.offset + extent.size)
    return Tensor.of(path, dtype.name, dtype.itemsize, shape, [Chunk((0,), shape, extent)])


def _require_ids(shape: tuple[int, ...], dtype: np.dtype[np.generic], subject: str) -> None:
    if len(shape) != 1 or shape[0] < 1 or dtype.kind not in "iu" or dtype.byteorder == ">":
        raise RefusedError(
            f"{subject} must be a 1-D array of little-endian integers, not empty, but it is "
            f"{dtype} of shape {shape}."
        )

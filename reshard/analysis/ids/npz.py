"""Ids in an .npz file: `[samples]`, `[samples, k]` or, for a sequence, `[examples, steps, k]`."""

from __future__ import annotations

import contextlib
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from reshard import storage
from reshard.analysis.ids.column import Block, Column, open_stored
from reshard.errors import DamagedError
from reshard.storage.base import RangeReader

_FORMAT_ERRORS = zipfile.BadZipFile, zlib.error, tokenize.TokenError
_BLOCK_IDS = 1 << 14
_DISTANT_BLOCK_IDS = 1 << 18


def read_columns(path: str, reader: RangeReader) -> dict[str, Column]:
    """The archive holds nothing open but `reader`, so it needs no closing."""
    with _reading(path):
        archive = zipfile.ZipFile(open_stored(path, reader))
        return {
            name.removesuffix(".npy"): _column(archive.open(name), path)
            for name in archive.namelist()
            if name.endswith(".npy")
        }


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (*_FORMAT_ERRORS, ValueError, EOFError, OSError, RuntimeError) as error:
        raise DamagedError(f"--ids: {path} is damaged ({error}). Save it again.") from error


def _column(member: IO[bytes], path: str) -> Column:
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
        blocks = _blocks(member, dtype, samples, width, shape if by_column else None, path)
        return Column(samples, blocks, steps=max(1, shape[1]) if shape[2:] else 1)
    return Column(0, iter(()), fault=fault)


def _blocks(
    member: IO[bytes],
    dtype: np.dtype[Any],
    samples: int,
    width: int,
    transposed: tuple[int, ...] | None,
    path: str,
) -> Iterator[Block]:
    ids_at_once = _DISTANT_BLOCK_IDS if storage.store_for(path).distant else _BLOCK_IDS
    step = max(1, ids_at_once // max(1, width))
    with _reading(path):
        if transposed:
            # Each sample of a column-major array is spread over all of it, so it is read whole.
            whole = np.frombuffer(member.read(), dtype).reshape(transposed, order="F")
            yield Block(whole.ravel(), np.full(samples, width))
            return
        for start in range(0, samples, step):
            count = min(step, samples - start)
            data = member.read(count * width * dtype.itemsize)
            yield Block(np.frombuffer(data, dtype, count * width), np.full(count, width))

"""`.npy` files, whose headers NumPy itself reads and writes."""

from __future__ import annotations

import io
import math
import tokenize
import warnings

import numpy as np

from reshard import storage
from reshard.containers.parsing import counts, opaque, parsing
from reshard.errors import DamagedError
from reshard.model.output import NewTensor, Part
from reshard.model.tensor import Chunk, Extent, Tensor
from reshard.storage.base import truncated

_HEADER_BYTES = 10_012
"""NumPy's own limit, with the bytes before the header."""


def read_header(path: str, size: int) -> tuple[tuple[int, ...], bool, np.dtype[np.generic], int]:
    """Returns the shape, whether the order is by column, the dtype, and the data's offset."""
    file, npy = io.BytesIO(storage.read_range(path, 0, min(size, _HEADER_BYTES))), np.lib.format
    with parsing(path, "what numpy.save writes"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        old = npy.read_magic(file) == (1, 0)
        try:
            header = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
        except (SyntaxError, tokenize.TokenError) as error:
            raise ValueError("its header cannot be parsed") from error
        return counts(header[0]), header[1], header[2], file.tell()


def read_array(path: str, size: int, key: str) -> tuple[Tensor, str | None]:
    """Returns the array, and the reason if its bytes cannot be read as numbers."""
    shape, by_column, dtype, start = read_header(path, size)
    extent = Extent(path, start, size - start, owner=key)
    needed = math.prod(shape) * dtype.itemsize
    if extent.size < needed and not dtype.hasobject:
        raise truncated(path, extent.offset + needed)
    if dtype.kind not in "biufc" or dtype.byteorder == ">":
        why = f"{path} holds {dtype.str}, and a table holds little-endian floats. Save it with "
        return opaque(key, extent, f"{dtype.str}{list(shape)}"), f"{why}.astype('<f4')."
    if extent.size > needed:
        raise DamagedError(
            f"{path} has {extent.size - needed:,} bytes after its array. If several arrays were "
            "saved into it, save each to a file of its own."
        )
    steps = tuple(math.prod(shape[:axis]) * dtype.itemsize for axis in range(len(shape)))
    chunk = Chunk((0,) * len(shape), shape, extent, strides=steps if by_column else None)
    return Tensor.of(key, dtype.name, dtype.itemsize, shape, [chunk]), None


def array_parts(tensor: NewTensor) -> list[Part]:
    """Returns the whole file of an array in C order."""
    fields = {"descr": np.dtype(tensor.dtype).newbyteorder("<").str, "fortran_order": False}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), fields | {"shape": tensor.shape})
    return [file.getvalue(), tensor.data]

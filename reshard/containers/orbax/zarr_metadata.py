"""The description of an array, in zarr 2 or zarr 3."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from reshard.containers.orbax.stored import Json, to_json
from reshard.errors import RefusedError
from reshard.model.tensor import numpy_dtype

Sizes = tuple[int, ...]
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_ONE_BYTE_TYPES = ("float8_", "float6_", "float4_", "int4", "int2", "uint4", "uint2")


@dataclass(frozen=True)
class ZarrArray:
    zarr3: bool
    shape: Sizes
    dtype: str
    chunk: Sizes
    """The cells that each key holds."""
    compressor: str | None = None
    inner_chunk: Sizes | None = None
    """Set where each key holds a shard: chunks of this shape, and after them their index."""
    separator: str = ""
    fill: Any = 0

    @property
    def itemsize(self) -> int:
        return 1 if self.dtype.startswith(_ONE_BYTE_TYPES) else numpy_dtype(self.dtype).itemsize

    @property
    def fill_bytes(self) -> bytes:
        if not self.fill:
            return bytes(self.itemsize)
        value = float(self.fill) if isinstance(self.fill, str) else self.fill
        return np.array(value, numpy_dtype(self.dtype)).tobytes()

    def chunk_key(self, index: Sequence[int]) -> str:
        if self.zarr3:
            return (self.separator or "/").join(["c", *map(str, index)])
        return (self.separator or ".").join(map(str, index)) or "0"

    def encode(self) -> bytes:
        """For an array of plain chunks."""
        if self.zarr3:
            grid = {"name": "regular", "configuration": {"chunk_shape": self.chunk}}
            return to_json(
                {"zarr_format": 3, "node_type": "array", "shape": self.shape, "chunk_grid": grid}
                | {"chunk_key_encoding": {"name": "default"}, "codecs": [_BYTES]}
                | {"data_type": self.dtype, "fill_value": 0.0}
            )
        dtype = self.dtype if self.dtype == "bfloat16" else np.dtype(self.dtype).str
        return to_json(
            {"zarr_format": 2, "shape": self.shape, "chunks": self.chunk, "dtype": dtype}
            | {"order": "C", "dimension_separator": "."}
            | dict.fromkeys(("compressor", "filters", "fill_value"))
        )


def file_name(zarr3: bool) -> str:
    return "zarr.json" if zarr3 else ".zarray"


def decode(data: bytes, zarr3: bool, what: str) -> ZarrArray:
    """Malformed input raises one of the errors that `parsing` reports."""
    array, unusual = (_decode3 if zarr3 else _decode2)(json.loads(data))
    if array.compressor not in (None, "zstd", "blosc"):
        unusual = array.compressor
    if unusual:
        raise RefusedError(
            f"{what} is stored with {str(unusual)[:200]}, which Orbax does not write. "
            "If the file is not damaged, restore and save it again with Orbax."
        )
    inner = array.inner_chunk or array.chunk
    sizes = zip(array.shape, array.chunk, inner, strict=True)
    if any(not small or not chunk or chunk % small for _, chunk, small in sizes):
        raise ValueError(f"its chunks cannot have the shape {array.chunk}")
    return array


def _sizes(stored: Any) -> Sizes:
    if len(stored) > 32 or not all(type(size) is int and 0 <= size < 1 << 62 for size in stored):
        raise ValueError(f"{stored} is not a shape")
    return tuple(stored)


def parse_dtype(stored: str) -> str:
    if stored == "bfloat16" or stored.startswith(_ONE_BYTE_TYPES):
        return stored
    # NumPy would evaluate a name with commas or brackets.
    if not stored.lstrip("<>|").isalnum() or np.dtype(stored).kind not in "biufc":
        raise ValueError(f"{stored!r} is not a type of numbers")
    return np.dtype(stored).name


def _decode2(stored: Json) -> tuple[ZarrArray, object]:
    array = ZarrArray(
        zarr3=False,
        shape=_sizes(stored["shape"]),
        dtype=parse_dtype(stored["dtype"]),
        chunk=_sizes(stored["chunks"]),
        compressor=stored["compressor"]["id"] if stored["compressor"] else None,
        separator=stored.get("dimension_separator", ""),
        fill=stored["fill_value"],
    )
    big_endian = stored["dtype"].startswith(">") and "big-endian numbers"
    return array, big_endian or stored["filters"] or (stored["order"] != "C" and "Fortran order")


def _decode3(stored: Json) -> tuple[ZarrArray, object]:
    codecs, naming, inner, unusual = stored["codecs"], stored["chunk_key_encoding"], None, None
    if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
        shard = codecs[0]["configuration"]
        codecs, inner = shard["codecs"], _sizes(shard["chunk_shape"])
        usual_index = shard["index_codecs"] == [_BYTES, {"name": "crc32c"}]
        if not usual_index or shard.get("index_location", "end") != "end":
            unusual = "another kind of shard index"
    if codecs[0] not in (_BYTES, {"name": "bytes"}) or len(codecs) > 2:
        unusual = f"the codecs {codecs}"
    array = ZarrArray(
        zarr3=True,
        shape=_sizes(stored["shape"]),
        dtype=parse_dtype(stored["data_type"]),
        chunk=_sizes(stored["chunk_grid"]["configuration"]["chunk_shape"]),
        compressor=codecs[1]["name"] if codecs[1:] else None,
        inner_chunk=inner,
        separator=naming.get("configuration", {}).get("separator", ""),
        fill=stored["fill_value"],
    )
    return array, unusual or (naming["name"] != "default" and f"the chunk names {naming}")

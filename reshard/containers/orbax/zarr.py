"""Zarr 2 and zarr 3: the description of an array, and which stored bytes hold each chunk."""

from __future__ import annotations

import itertools
import json
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from fastcrc import crc32

from reshard import limits
from reshard.containers.orbax import codecs
from reshard.containers.orbax.stored import KIND, Json, damaged, part_of, read_all, to_json
from reshard.containers.parsing import counts, parsing
from reshard.errors import RefusedError
from reshard.model.tensor import Checksum, Chunk, Extent, Tensor, dense_strides, numpy_dtype
from reshard.units import ceil_div

Sizes = tuple[int, ...]
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_ONE_BYTE_TYPES = ("float8_", "float6_", "float4_", "int4", "int2", "uint4", "uint2")
_NAMED_TYPES = ("bfloat16", *_ONE_BYTE_TYPES)
"""NumPy has no code for these, so zarr 2 stores their names."""
_INDEX_ENTRY = struct.Struct("<QQ")
_ABSENT = (1 << 64) - 1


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
        """Returns the stored description of an array whose chunks are not compressed."""
        if self.zarr3:
            grid = {"name": "regular", "configuration": {"chunk_shape": self.chunk}}
            zero = {"bool": False, "complex": [0.0, 0.0]}.get(self.dtype.rstrip("0123456789"), 0.0)
            return to_json(
                {"zarr_format": 3, "node_type": "array", "shape": self.shape, "chunk_grid": grid}
                | {"chunk_key_encoding": {"name": "default"}, "codecs": [_BYTES]}
                | {"data_type": self.dtype, "fill_value": zero}
            )
        dtype = self.dtype if self.dtype.startswith(_NAMED_TYPES) else np.dtype(self.dtype).str
        return to_json(
            {"zarr_format": 2, "shape": self.shape, "chunks": self.chunk, "dtype": dtype}
            | {"order": "C", "dimension_separator": "."}
            | dict.fromkeys(("compressor", "filters", "fill_value"))
        )


def file_name(zarr3: bool) -> str:
    return "zarr.json" if zarr3 else ".zarray"


def decode(data: bytes, zarr3: bool, what: str) -> ZarrArray:
    """Parses a description. Malformed input raises an error that `parsing` reports."""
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


def parse_dtype(stored: str) -> str:
    if stored.startswith(_NAMED_TYPES):
        return stored
    # NumPy would evaluate a name with commas or brackets.
    if not stored.lstrip("<>|").isalnum() or np.dtype(stored).kind not in "biufc":
        raise ValueError(f"{stored!r} is not a type of numbers")
    return np.dtype(stored).name


def _decode2(stored: Json) -> tuple[ZarrArray, object]:
    array = ZarrArray(
        zarr3=False,
        shape=counts(stored["shape"]),
        dtype=parse_dtype(stored["dtype"]),
        chunk=counts(stored["chunks"]),
        compressor=stored["compressor"]["id"] if stored["compressor"] else None,
        separator=stored.get("dimension_separator", ""),
        fill=stored["fill_value"],
    )
    big_endian = stored["dtype"].startswith(">") and "big-endian numbers"
    return array, big_endian or stored["filters"] or (stored["order"] != "C" and "Fortran order")


def _decode3(stored: Json) -> tuple[ZarrArray, object]:
    chain, naming, inner, unusual = stored["codecs"], stored["chunk_key_encoding"], None, None
    if [codec["name"] for codec in chain] == ["sharding_indexed"]:
        shard = chain[0]["configuration"]
        chain, inner = shard["codecs"], counts(shard["chunk_shape"])
        usual_index = shard["index_codecs"] == [_BYTES, {"name": "crc32c"}]
        if not usual_index or shard.get("index_location", "end") != "end":
            unusual = "another kind of shard index"
    if chain[0] not in (_BYTES, {"name": "bytes"}) or len(chain) > 2:
        unusual = f"the codecs {chain}"
    array = ZarrArray(
        zarr3=True,
        shape=counts(stored["shape"]),
        dtype=parse_dtype(stored["data_type"]),
        chunk=counts(stored["chunk_grid"]["configuration"]["chunk_shape"]),
        compressor=chain[1]["name"] if chain[1:] else None,
        inner_chunk=inner,
        separator=naming.get("configuration", {}).get("separator", ""),
        fill=stored["fill_value"],
    )
    return array, unusual or (naming["name"] != "default" and f"the chunk names {naming}")


@dataclass(frozen=True)
class StoredArray:
    tensor: Tensor
    keys: list[str]
    """The keys that hold its description and its chunks."""


@dataclass
class ArrayReader:
    folder: str
    values: Mapping[str, Extent]
    zarr3: bool
    complete: bool
    """Whether the writer stored every chunk, even those equal to the fill value."""
    checksums: Mapping[str, int]
    filled: list[str] = field(default_factory=list)
    """The chunks that were not stored."""

    def read(self, labels: Mapping[str, str]) -> dict[str, StoredArray]:
        """Reads descriptions. `labels` maps each array's stored name to its tensor's key."""
        keys = {name: f"{name}/{file_name(self.zarr3)}" for name in labels}
        for key in keys.values():
            if key not in self.values:
                raise damaged(self.folder, f"{key} is missing")
        descriptions = read_all([self.values[key] for key in keys.values()])
        arrays = {}
        for (name, key), description in zip(keys.items(), descriptions, strict=True):
            what = f"Array {name!r} in {self.folder}"
            with parsing(what, KIND):
                array = decode(description, self.zarr3, what)
                starts = {f"{name}/{array.chunk_key(index)}": index for index in _grid(array, what)}
                chunks = list(self._chunks(array, starts, labels[name]))
                tensor = Tensor.of(labels[name], array.dtype, array.itemsize, array.shape, chunks)
            arrays[name] = StoredArray(tensor, [key, *(k for k in starts if k in self.values)])
        return arrays

    def _chunks(self, array: ZarrArray, indices: dict[str, Sizes], owner: str) -> Iterator[Chunk]:
        shape = array.inner_chunk or array.chunk
        per_axis = [outer // inner for outer, inner in zip(array.chunk, shape, strict=True)]
        present = {key: self.values[key] for key in indices if key in self.values}
        if array.inner_chunk is None:
            pieces: dict[str, list[Extent | None]] = {
                key: [extent] for key, extent in present.items()
            }
        else:
            pieces = _open_shards(present, math.prod(per_axis))
        for key, index in indices.items():
            for number, place in enumerate(itertools.product(*map(range, per_axis))):
                axes = zip(index, array.chunk, place, shape, strict=True)
                start = tuple(i * outer + j * inner for i, outer, j, inner in axes)
                if all(first < size for first, size in zip(start, array.shape, strict=True)):
                    stored = pieces[key][number] if key in pieces else None
                    name = f"{key}#{number}" if number else key
                    yield self._chunk(array, name, start, stored, owner)

    def _chunk(
        self, array: ZarrArray, key: str, start: Sizes, stored: Extent | None, owner: str
    ) -> Chunk:
        full, name = array.inner_chunk or array.chunk, f"{self.folder}/{key}"
        # A chunk at the edge is stored at full size.
        shape = tuple(
            min(n, size - first) for n, size, first in zip(full, array.shape, start, strict=True)
        )
        size, used = (math.prod(sizes) * array.itemsize for sizes in (full, shape))
        if stored is None:
            if self.complete:
                raise ValueError(f"its chunk {key} is missing")
            self.filled.append(name)
            return Chunk(start, shape, Extent(codecs.Filled(name, array.fill_bytes), 0, used))
        strides = dense_strides(full, array.itemsize)
        gaps = shape[1:] != full[1:]
        if array.compressor:
            codec = codecs.Zstd if array.compressor == "zstd" else codecs.Blosc
            extent = Extent(codec(name, stored), 0, size, owner=owner)
        elif stored.size != size:
            raise ValueError(f"its chunk {key} has {stored.size:,} bytes instead of {size:,}")
        else:
            checksum = Checksum("crc32c", self.checksums[key]) if key in self.checksums else None
            extent = Extent(stored.file, stored.offset, size if gaps else used, checksum, owner)
        return Chunk(start, shape, extent, strides=strides if gaps else None)


def _grid(array: ZarrArray, what: str) -> Iterator[Sizes]:
    if 0 in array.shape:
        return iter(())
    per_axis = list(map(ceil_div, array.shape, array.chunk))
    per_key = math.prod(array.chunk) // math.prod(array.inner_chunk or array.chunk)
    limits.require(math.prod(per_axis) * per_key, limits.DATA_FILES, f"{what}, number of chunks")
    return itertools.product(*map(range, per_axis))


def _open_shards(shards: Mapping[str, Extent], count: int) -> dict[str, list[Extent | None]]:
    size = count * _INDEX_ENTRY.size + 4
    indexes = read_all([part_of(shard, shard.size - size, size) for shard in shards.values()])
    chunks = {}
    for (key, shard), index in zip(shards.items(), indexes, strict=True):
        if crc32.iscsi(index[:-4]) != int.from_bytes(index[-4:], "little"):
            raise ValueError(f"the index of its shard {key} has a wrong checksum")
        entries = _INDEX_ENTRY.iter_unpack(index[:-4])
        chunks[key] = [
            None if offset == _ABSENT else part_of(shard, offset, n) for offset, n in entries
        ]
    return chunks

"""Zarr arrays as tensors: which stored bytes hold each chunk."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from fastcrc import crc32

from reshard import limits
from reshard.containers.orbax import codecs, zarr_metadata
from reshard.containers.orbax.stored import damaged, parsing, part_of, read_all
from reshard.containers.orbax.zarr_metadata import Sizes, ZarrArray
from reshard.model.tensor import Checksum, Chunk, Extent, Tensor
from reshard.units import ceil_div

_INDEX_ENTRY = struct.Struct("<QQ")
_ABSENT = (1 << 64) - 1


@dataclass(frozen=True)
class StoredArray:
    tensor: Tensor
    keys: list[str]
    """Its description and its chunks."""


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
        """`labels` gives each array's name in the store, and the key that its tensor will have."""
        keys = {name: f"{name}/{zarr_metadata.file_name(self.zarr3)}" for name in labels}
        for key in keys.values():
            if key not in self.values:
                raise damaged(self.folder, f"{key} is missing")
        descriptions = read_all([self.values[key] for key in keys.values()])
        arrays = {}
        for (name, key), description in zip(keys.items(), descriptions, strict=True):
            what = f"Array {name!r} in {self.folder}"
            with parsing(what):
                array = zarr_metadata.decode(description, self.zarr3, what)
                starts = {f"{name}/{array.chunk_key(at)}": at for at in _grid(array, what)}
                chunks = list(self._chunks(array, starts, labels[name]))
                tensor = Tensor.of(labels[name], array.dtype, array.itemsize, array.shape, chunks)
            arrays[name] = StoredArray(tensor, [key, *(k for k in starts if k in self.values)])
        return arrays

    def _chunks(self, array: ZarrArray, indices: dict[str, Sizes], owner: str) -> Iterator[Chunk]:
        shape = array.inner_chunk or array.chunk
        counts = [outer // inner for outer, inner in zip(array.chunk, shape, strict=True)]
        present = {key: self.values[key] for key in indices if key in self.values}
        if array.inner_chunk is None:
            pieces: dict[str, list[Extent | None]] = {key: [at] for key, at in present.items()}
        else:
            pieces = _open_shards(present, math.prod(counts))
        for key, index in indices.items():
            for number, place in enumerate(itertools.product(*map(range, counts))):
                axes = zip(index, array.chunk, place, shape, strict=True)
                start = tuple(i * outer + j * inner for i, outer, j, inner in axes)
                if all(at < size for at, size in zip(start, array.shape, strict=True)):
                    stored = pieces[key][number] if key in pieces else None
                    name = f"{key}#{number}" if number else key
                    yield self._chunk(array, name, start, stored, owner)

    def _chunk(
        self, array: ZarrArray, key: str, start: Sizes, stored: Extent | None, owner: str
    ) -> Chunk:
        full, name = array.inner_chunk or array.chunk, f"{self.folder}/{key}"
        # A chunk at the edge is stored at full size.
        shape = tuple(
            min(n, size - at) for n, size, at in zip(full, array.shape, start, strict=True)
        )
        size, used = (math.prod(sizes) * array.itemsize for sizes in (full, shape))
        if stored is None:
            if self.complete:
                raise ValueError(f"its chunk {key} is missing")
            self.filled.append(name)
            return Chunk(start, shape, Extent(codecs.Filled(name, array.fill_bytes), 0, used))
        strides = tuple(math.prod(full[axis + 1 :]) * array.itemsize for axis in range(len(full)))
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
    counts = list(map(ceil_div, array.shape, array.chunk))
    per_key = math.prod(array.chunk) // math.prod(array.inner_chunk or array.chunk)
    limits.require(math.prod(counts) * per_key, limits.DATA_FILES, f"{what}, number of chunks")
    return itertools.product(*map(range, counts))


def _open_shards(shards: Mapping[str, Extent], count: int) -> dict[str, list[Extent | None]]:
    size = count * _INDEX_ENTRY.size + 4
    indexes = read_all([part_of(shard, shard.size - size, size) for shard in shards.values()])
    chunks = {}
    for (key, shard), index in zip(shards.items(), indexes, strict=True):
        if crc32.iscsi(index[:-4]) != int.from_bytes(index[-4:], "little"):
            raise ValueError(f"the index of its shard {key} has a wrong checksum")
        entries = _INDEX_ENTRY.iter_unpack(index[:-4])
        chunks[key] = [None if at == _ABSENT else part_of(shard, at, n) for at, n in entries]
    return chunks

"""Reading small stored values, and reporting those that make no sense."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from reshard import limits, storage
from reshard.containers.parsing import parsing
from reshard.errors import DamagedError
from reshard.model.tensor import Blob, Chunk, Extent, Memory, Tensor

Json = dict[str, Any]
TreePath = tuple[str, ...]
"""The keys that lead to a leaf of a tree."""
Leaves = dict[str, dict[str, TreePath]]
"""Paths in groups, such as by stack and then by slot."""
KIND = "as Orbax writes it"
SEQUENCE_KEY, MAPPING_KEY = 1, 2


def damaged(what: str, cause: str) -> DamagedError:
    shown = " ".join(cause.split())[:300].rstrip(".")
    return DamagedError(f"{what} is damaged: {shown}. Use another copy of the checkpoint.")


def read_json(path: str) -> Json:
    with parsing(path, KIND):
        return {**json.loads(storage.read_file(path))}


def to_json(value: Json) -> bytes:
    return json.dumps(value).encode()


def in_memory(name: str, data: bytes) -> Extent:
    return Extent(Memory(name, np.frombuffer(data, np.uint8)), 0, len(data))


def part_of(extent: Extent, start: int, size: int) -> Extent:
    if not 0 <= start <= start + size <= extent.size:
        raise ValueError(f"it has {extent.size:,} bytes, too few for {size:,} at {start:,}")
    return Extent(extent.file, extent.offset + start, size)


def read_all(extents: Sequence[Extent]) -> list[bytes]:
    """Reads small extents in one batch, which an object store serves concurrently."""
    total = sum(extent.size for extent in extents)
    limits.require(total, limits.METADATA_BYTES, "Bytes of array metadata")
    buffers = [memoryview(bytearray(extent.size)) for extent in extents]
    read_into(extents, buffers)
    return [buffer.tobytes() for buffer in buffers]


def read_into(extents: Sequence[Extent], buffers: Sequence[memoryview]) -> None:
    """Fills each buffer from its extent, in one batch."""
    ranges = []
    for extent, buffer in zip(extents, buffers, strict=True):
        if isinstance(extent.file, Blob):
            extent.file.read_into(extent.offset, buffer)
        elif buffer:
            ranges.append((extent.file_name, extent.offset, buffer))
    if ranges:
        with storage.store_for(ranges[0][0]).reader() as reader:
            reader.read(ranges)


def raw_bytes(key: str, extent: Extent) -> Tensor:
    """Returns a tensor of bytes that are only copied and compared."""
    return Tensor.of(key, "uint8", 1, [extent.size], [Chunk((0,), (extent.size,), extent)])

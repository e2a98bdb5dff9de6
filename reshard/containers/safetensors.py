"""Safetensors files: the JSON header that says where each tensor lies, and sets of such files.

PyTorch's HuggingFaceStorageWriter has each rank save its own rows. Those files have no index and
no whole shapes, and each header says where its tensors begin.
"""

from __future__ import annotations

import json
import math
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from reshard import storage
from reshard.containers.parsing import counts, expect, json_object, opaque, parsing, text
from reshard.containers.weight_index import refuse_lfs_pointer
from reshard.errors import DamagedError, RefusedError
from reshard.model.output import Copy, NewTensor, Part, Rows
from reshard.model.tensor import Chunk, Extent, Tensor, numpy_dtype, shape_around
from reshard.storage.base import truncated
from reshard.units import GIB

SHARD_BYTES = GIB
_METADATA = "__metadata__"
_LARGEST_HEADER = 100_000_000
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CODES = {name: code for code, name in _DTYPES.items()}
_COPIED_ONLY = ("F4", "F6_E2M3", "F6_E3M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ")
OFFSETS = "DCP_SHARDING_INFO"
RANK_FILE = re.compile(r"shard-(?P<rank>\d{1,9})-model-\d+-of-\d+\.safetensors")


@dataclass(frozen=True)
class Entry:
    key: str
    code: str
    shape: tuple[int, ...]
    data: Sequence[Rows | Copy]
    """Several, where its rows come from the files of several ranks."""

    @classmethod
    def of(cls, key: str, tensor: NewTensor) -> Entry:
        return cls(key, _CODES[tensor.dtype], tensor.shape, [tensor.data])

    @property
    def size(self) -> int:
        return sum(part.size for part in self.data)

    @property
    def itemsize(self) -> int:
        return numpy_dtype(_DTYPES[self.code]).itemsize if self.code in _DTYPES else 0

    def tensor(self) -> Tensor:
        (stored,) = self.data
        assert isinstance(stored, Copy)
        if self.code in _COPIED_ONLY:
            return opaque(self.key, stored.extent, f"{self.code}{list(self.shape)}")
        if math.prod(self.shape) * self.itemsize != self.size:
            raise ValueError(f"the shape and dtype of {self.key!r} do not fit its bytes")
        chunk = Chunk((0,) * len(self.shape), self.shape, stored.extent)
        return Tensor.of(self.key, _DTYPES[self.code], self.itemsize, self.shape, [chunk])


@dataclass(frozen=True)
class Header:
    entries: Sequence[Entry]
    metadata: Mapping[str, str]

    def parts(self) -> list[Part]:
        """Returns the whole file. Wider elements go first, so that each tensor is aligned."""
        fields: dict[str, object] = {_METADATA: self.metadata} if self.metadata else {}
        entries, end = sorted(self.entries, key=lambda entry: -entry.itemsize), 0
        for entry in entries:
            if entry.key == _METADATA:
                raise RefusedError(f"safetensors keeps {_METADATA} for itself. Change --key.")
            span = [end, end := end + entry.size]
            fields[entry.key] = {"dtype": entry.code, "shape": entry.shape, "data_offsets": span}
        encoded = json.dumps(fields, separators=(",", ":")).encode()
        encoded += b" " * (-len(encoded) % 8)
        data = (part for entry in entries for part in entry.data)
        return [len(encoded).to_bytes(8, "little") + encoded, *data]


def read_header(path: str, size: int) -> tuple[Header, dict[str, Tensor]]:
    head = storage.read_range(path, 0, max(8, min(size, 32)))
    refuse_lfs_pointer(path, head)
    start = 8 + int.from_bytes(head[:8], "little")
    with parsing(path, "a safetensors file"):
        if start > min(size, _LARGEST_HEADER):
            raise ValueError(f"it has {size:,} bytes, and claims a header of {start:,}")
        fields = json_object(storage.read_range(path, 8, start - 8))
        metadata = expect(fields.pop(_METADATA, None) or {}, dict)
        spans = sorted((counts(field["data_offsets"]), key) for key, field in fields.items())
        entries, end = [], 0
        for (first, last), key in spans:
            code = text(fields[key]["dtype"])
            if first != end or last < first:
                raise ValueError(f"there is a gap or an overlap where {key!r} begins")
            if code not in _DTYPES and code not in _COPIED_ONLY:
                raise ValueError(f"{key!r} has the unknown dtype {code!r}")
            extent, end = Extent(path, start + first, last - first, owner=key), last
            entries.append(Entry(key, code, counts(fields[key]["shape"]), [Copy(extent)]))
        if start + end > size:
            raise truncated(path, start + end)
        if start + end < size:
            raise ValueError(f"its last {size - start - end:,} bytes belong to no tensor")
        header = Header(entries, {name: text(value) for name, value in metadata.items()})
        return header, {entry.key: entry.tensor() for entry in entries}


def rank_files(path: str) -> list[str]:
    """Returns the names of the files of all ranks, given the path of one."""
    folder = posixpath.dirname(path)
    found = [match for name in storage.children(folder) if (match := RANK_FILE.fullmatch(name))]
    ranks = {int(match["rank"]) for match in found}
    if len(ranks) < max(ranks):
        absent = next(rank for rank in range(1, max(ranks)) if rank not in ranks)
        raise DamagedError(
            f"{folder} has a file for each rank, but shard-{absent:05} is missing. Copy the "
            "checkpoint again, with all its files."
        )
    if len(ranks) == 1:
        raise RefusedError(
            f"{path} is the first rank's part of a checkpoint, and no other rank's file is beside "
            "it. Put all of them in one folder. If the job had just one rank, copy this file to "
            "model.safetensors."
        )
    return sorted(match[0] for match in found)


def placed(path: str, header: Header, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors of a file, with their chunks at the offsets that its header gives."""
    if OFFSETS not in header.metadata:
        return dict(tensors)
    with parsing(path, f"the shard that its {OFFSETS} describes"):
        offsets = json_object(header.metadata[OFFSETS])
        starts = {key: counts(offsets[key]["saved_offsets"]) for key in tensors if key in offsets}
    return dict(tensors) | {
        key: replace(tensors[key], chunks=(replace(tensors[key].chunks[0], start=start),))
        for key, start in starts.items()
        if any(start) and tensors[key].chunks
    }


def require_whole(path: str, tensors: Mapping[str, Tensor]) -> None:
    for key, tensor in tensors.items():
        if tensor.chunks and any(start := tensor.chunks[0].start):
            raise RefusedError(
                f"{path} has only the part of {key!r} that begins at {start}, as its {OFFSETS} "
                "says. Put the files of all ranks in one folder, under the names that they were "
                "saved with."
            )


def join(path: str, held: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    parts: dict[str, list[Tensor]] = {}
    for tensors in held:
        for key, tensor in tensors.items():
            parts.setdefault(key, []).append(tensor)
    with parsing(posixpath.dirname(path), "a set of the files of a job's ranks"):
        return {key: _whole(key, some) for key, some in parts.items()}


def _whole(key: str, parts: list[Tensor]) -> Tensor:
    first = parts[0]
    if any(part.dtype != first.dtype for part in parts):
        raise ValueError(f"the ranks disagree on the dtype of {key!r}")
    chunks: list[Chunk] = [chunk for part in parts for chunk in part.chunks]
    shape = shape_around(chunks) if chunks else first.shape
    return Tensor.of(key, first.dtype, first.itemsize, shape, chunks)


def joined_header(
    headers: Iterable[Header], tensors: Mapping[str, Tensor], removed: Collection[str]
) -> Header:
    """Returns the header of one file that holds each tensor whole."""
    entries: dict[str, Entry] = {}
    metadata: dict[str, str] = {}
    for header in headers:
        metadata |= header.metadata
        entries |= {entry.key: entry for entry in header.entries}
    for key, entry in entries.items():
        tensor = tensors[key]
        if tensor.row_starts is None and key not in removed:
            raise RefusedError(
                f"The ranks share out the columns of {key!r}, so it cannot be copied into one "
                f"file. If it is a matrix of floats, --table NAME={key} joins it."
            )
        data = [Copy(chunk.extent) for chunk in tensor.chunks]
        entries[key] = replace(entry, shape=tensor.shape or entry.shape, data=data)
    return Header(list(entries.values()), metadata)


def deal(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Deals entries out over files. A tensor cannot span files, so a large one has its own."""
    groups: list[list[Entry]] = [[]]
    filled = 0
    for entry in entries:
        if groups[-1] and filled + entry.size > SHARD_BYTES:
            groups.append([])
            filled = 0
        groups[-1].append(entry)
        filled += entry.size
    return groups

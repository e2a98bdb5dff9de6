"""A tensor bundle: an index of entries, and the data files that they point into."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from google.protobuf.message import DecodeError, Message

from reshard import limits, storage
from reshard.containers.bundle import encoding, sstable
from reshard.errors import DamagedError, RefusedError
from reshard.model.tensor import FLOAT_DTYPES, Array, Checksum, Chunk, Extent, Tensor, numpy_dtype
from reshard.protos.bundle_pb2 import BundleEntry, BundleHeader
from reshard.storage.base import FileInfo, missing, truncated

VERSION = 1
STRING, VARIANT = 7, 21
_SAMPLE_CELLS = 1 << 14

# TensorFlow's number for each dtype: its name, and the bytes of an element.
DTYPES = {
    1: ("float32", 4),
    2: ("float64", 8),
    3: ("int32", 4),
    4: ("uint8", 1),
    5: ("int16", 2),
    6: ("int8", 1),
    STRING: ("string", 0),
    8: ("complex64", 8),
    9: ("int64", 8),
    10: ("bool", 1),
    11: ("qint8", 1),
    12: ("quint8", 1),
    13: ("qint32", 4),
    14: ("bfloat16", 2),
    15: ("qint16", 2),
    16: ("quint16", 2),
    17: ("uint16", 2),
    18: ("complex128", 16),
    19: ("float16", 2),
    VARIANT: ("variant", 0),
    22: ("uint32", 4),
    23: ("uint64", 8),
    24: ("float8_e5m2", 1),
    25: ("float8_e4m3fn", 1),
}
DTYPE_NUMBERS = {name: number for number, (name, _) in DTYPES.items()}
_FRAMINGS = {STRING: encoding.string_checksum, VARIANT: encoding.variant_checksum}


@dataclass(frozen=True)
class Bundle:
    tensors: Mapping[str, Tensor]
    entries: Mapping[bytes, BundleEntry]
    """Of tensors and of slices, by index key."""
    extents: Mapping[bytes, Extent]
    """The bytes of each entry that has any."""
    files: Mapping[str, FileInfo]
    parts: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """The variable of each tensor that holds a slot for only some of its partitions."""
    history: str | None = field(default=None, kw_only=True)

    def read_string(self, key: str) -> bytes:
        """Reads a scalar string, and checks its checksum."""
        tensor = self.tensors.get(key)
        if tensor is None or tensor.dtype != "string" or tensor.shape:
            raise DamagedError(f"{next(iter(self.files))} is damaged: {key!r} is not a string.")
        extent = tensor.chunks[0].extent
        stored = storage.read_range(extent.file_name, extent.offset, extent.size)
        assert extent.checksum
        if encoding.string_checksum(1, [memoryview(stored)]) != extent.checksum.value:
            raise DamagedError(
                f"{extent.file_name} is damaged: the checksum of {key!r} is wrong. "
                "Use another copy of it."
            )
        return encoding.decode_string(stored)

    def first_rows(self, tensor: Tensor) -> Array:
        """Reads a sample from the start of a matrix of floats, as float64."""
        if not tensor.chunks or tensor.dtype not in FLOAT_DTYPES:
            return np.zeros(0)
        extent = tensor.chunks[0].extent
        size = min(extent.size, _SAMPLE_CELLS * tensor.itemsize)
        stored = storage.read_range(extent.file_name, extent.offset, size)
        return np.frombuffer(stored, numpy_dtype(tensor.dtype)).astype(np.float64)

    def entry_keys(self, key: str) -> list[bytes]:
        """Returns the index keys of a tensor, and then of its slices."""
        name = index_key(key)
        return [name, *slice_keys(name, self.entries[name])] if name in self.entries else []


def has_unknown_fields(message: Message) -> bool:
    known = type(message)()
    known.CopyFrom(message)
    known.DiscardUnknownFields()
    return known.ByteSize() != message.ByteSize()


def data_path(prefix: str, shard: int, count: int) -> str:
    return f"{prefix}.data-{shard:05d}-of-{count:05d}"


def index_key(key: str) -> bytes:
    return key.encode("utf-8", "surrogateescape")


def slice_keys(name: bytes, entry: BundleEntry) -> list[bytes]:
    return [encoding.slice_key(name, _bounds(piece)) for piece in entry.slices]


def _bounds(piece: BundleEntry.Slice) -> list[tuple[int, int]]:
    return [
        (axis.start, axis.length if axis.HasField("length") else encoding.WHOLE_AXIS)
        for axis in piece.extent[:255]
    ]


def read_index(prefix: str) -> tuple[BundleHeader, dict[bytes, BundleEntry]]:
    path = f"{prefix}.index"
    return _parse_index(storage.read_file(path), path)


def _parse_index(data: bytes, path: str) -> tuple[BundleHeader, dict[bytes, BundleEntry]]:
    items = sstable.parse(data, path)
    try:
        header = BundleHeader.FromString(items.pop(b""))
        entries = {key: BundleEntry.FromString(value) for key, value in items.items()}
    except (KeyError, DecodeError) as error:
        raise DamagedError(f"{path} is damaged: it holds no valid entries.") from error
    if header.endianness or header.version.min_consumer > VERSION or has_unknown_fields(header):
        raise RefusedError(f"{path} is big-endian, or in a newer format than this tool knows.")
    limits.require(header.num_shards, limits.DATA_FILES, f"Data files of {path}")
    return header, entries


def read_bundle(prefix: str) -> Bundle:
    path = f"{prefix}.index"
    index_info = storage.stat(path)
    index = storage.read_file(path)
    header, entries = _parse_index(index, path)
    paths = [data_path(prefix, shard, header.num_shards) for shard in range(header.num_shards)]
    found = storage.stat_all(paths)
    extents: dict[bytes, Extent] = {}

    def chunk(key: bytes, name: str, start: tuple[int, ...], shape: tuple[int, ...]) -> Chunk:
        entry = entries.get(key)
        if entry is None or entry.slices or not 0 <= entry.shard_id < len(paths):
            raise DamagedError(f"{path} is damaged: a piece of {name!r} is in no data file.")
        file, itemsize = paths[entry.shard_id], DTYPES.get(entry.dtype, ("", 0))[1]
        count = math.prod(shape)
        if min(entry.offset, entry.size) < 0 or (itemsize and entry.size != count * itemsize):
            raise DamagedError(f"{path} is damaged: {name!r} has the wrong size for its shape.")
        if entry.dtype != entries[index_key(name)].dtype:
            raise DamagedError(f"{path} is damaged: the slices of {name!r} differ in dtype.")
        _require_bytes(file, found[file], entry.offset + entry.size if entry.size else 0)
        framing = _FRAMINGS.get(entry.dtype)
        framed = functools.partial(framing, count) if framing else None
        checksum = Checksum("crc32c", encoding.unmask(entry.crc32c), framed)
        extents[key] = Extent(file, entry.offset, entry.size, checksum, name)
        return Chunk(start, shape, extents[key])

    tensors, parts = {}, {}
    for key, entry in entries.items():
        if key.startswith(b"\0"):
            continue
        name, shape = key.decode("utf-8", "surrogateescape"), tuple(d.size for d in entry.shape.dim)
        chunks = [] if entry.slices else [chunk(key, name, (0,) * len(shape), shape)]
        for bounds in map(_bounds, entry.slices):
            if len(bounds) != len(shape):
                raise DamagedError(f"{path} is damaged: a slice of {name!r} has another rank.")
            start = tuple(first for first, _ in bounds)
            sizes = tuple(
                whole if n < 0 else n for (_, n), whole in zip(bounds, shape, strict=True)
            )
            chunks.append(chunk(encoding.slice_key(key, bounds), name, start, sizes))
        dtype, itemsize = DTYPES.get(entry.dtype, (f"dtype {entry.dtype}", 0))
        if variable := _partly_covered(name, entry, entries):
            parts[name] = variable
            shape, chunks = _end_to_end(chunks)
        tensors[name] = Tensor.of(name, dtype, itemsize, shape, chunks)
    _require_disjoint(extents, path)
    files = {file: info for file, info in {path: index_info, **found}.items() if info}
    history = sstable.parse_note(index, path).decode("utf-8", "surrogateescape") or None
    return Bundle(tensors, entries, extents, files, parts=parts, history=history)


def _partly_covered(name: str, entry: BundleEntry, entries: Mapping[bytes, BundleEntry]) -> str:
    """Returns the variable for some of whose partitions this tensor is a slot, or else "".

    Under a variable scope, TensorFlow 1 gives each partition's slot a name of its own, such as
    `VARIABLE/art_0/Adagrad`, and yet the shape of the whole.
    """
    if not (entry.slices and entry.shape.dim and re.search(r"\d/[^/]+$", name)):
        return ""
    words, ours = name.rsplit("/", limits.NESTING), {tuple(_bounds(s)) for s in entry.slices}
    for variable in ("/".join(words[:cut]) for cut in range(1, len(words) - 1)):
        whole = entries.get(index_key(variable), BundleEntry())
        if whole.shape == entry.shape and ours < {tuple(_bounds(s)) for s in whole.slices}:
            return variable
    return ""


def _end_to_end(chunks: list[Chunk]) -> tuple[tuple[int, ...], list[Chunk]]:
    rows, placed = 0, []
    for chunk in chunks:
        placed.append(replace(chunk, start=(rows, *(0 for _ in chunk.start[1:]))))
        rows += chunk.shape[0]
    return (rows, *chunks[0].shape[1:]), placed


def _require_bytes(path: str, info: FileInfo | None, needed: int) -> None:
    if needed and info is None:
        raise missing(path)
    if info and info.size < needed:
        raise truncated(path, needed)


def _require_disjoint(extents: Mapping[bytes, Extent], path: str) -> None:
    file, reached = "", 0
    for extent in sorted((e for e in extents.values() if e.size), key=lambda e: e.address):
        if extent.file_name == file and extent.offset < reached:
            raise DamagedError(f"{path} is damaged: {extent.owner!r} overlaps another tensor.")
        file, reached = extent.file_name, extent.offset + extent.size

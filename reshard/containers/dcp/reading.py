"""Reads the metadata of a distributed checkpoint, and finds the cells of each shard.

Each shard is a little zip of `torch.save`. Under `use_collectives=False`, each rank has written a
metadata file of its own, and these are joined.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from reshard import storage
from reshard.containers.dcp import METADATA, SUFFIX
from reshard.containers.parsing import count, counts, expect, opaque, parsing, text
from reshard.containers.paths import require_files
from reshard.containers.torch.archive import open_archives, shard_in
from reshard.containers.torch.pickled import DTYPE_SIZES, Call, Name, made_by
from reshard.containers.torch.unpickler import unpickle
from reshard.errors import DamagedError, RefusedError, listing
from reshard.model.tensor import Chunk, Extent, Tensor
from reshard.storage.base import FileInfo, truncated
from reshard.units import MIB

KIND = "the metadata of a distributed checkpoint"
_NOTES = ("reshard_tables", "reshard_layouts", "reshard_history")
"""Our own fields of the metadata, which PyTorch ignores."""
MARKER = "sparsecore"
"""What SparseCoreSavePlanner adds to the planner's data."""

_KNOWN_FIELDS = {
    "Metadata": {
        *("state_dict_metadata", "planner_data", "storage_data", "storage_meta", "version"),
        *_NOTES,
    },
    "MetadataIndex": {"fqn", "offset", "index"},
    "_StorageInfo": {"relative_path", "offset", "length", "transform_descriptors"},
    "TensorStorageMetadata": {"properties", "size", "chunks"},
    "ChunkStorageMetadata": {"offsets", "sizes"},
}

Start = tuple[int, ...]
_OF_A_RANK = re.compile(rf"__(\d{{1,6}})(?:(\{METADATA})|_\d+\{SUFFIX})")


@dataclass
class StorageEntry:
    """One entry of `storage_data`: a shard, or an object that is not a tensor."""

    key: str
    index: Call
    extent: Extent
    chunk: Chunk | None = None
    """Its cells, if it is a shard that has any."""


@dataclass
class Metadata:
    fields: dict[str, Any] = field(default_factory=dict)
    """Those of the pickled object."""
    described: dict[str, Call] = field(default_factory=dict)
    """Its `state_dict_metadata`."""
    kinds: dict[str, tuple[str, tuple[int, ...]]] = field(default_factory=dict)
    """The dtype and shape of each key that is a tensor."""
    items: dict[tuple[str, Start | None], StorageEntry] = field(default_factory=dict)
    paths: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """Where each key was in the nested state dict."""
    marker: object = None
    notes: dict[str, str] = field(default_factory=dict)
    files: dict[str, FileInfo] = field(default_factory=dict)
    unknown: list[str] = field(default_factory=list)
    """What a planner or a newer PyTorch added, which could give the rows another meaning."""

    def tensors(self) -> dict[str, Tensor]:
        chunks: dict[str, list[Chunk]] = {key: [] for key in self.kinds}
        for item in self.items.values():
            if item.chunk:
                chunks[item.key].append(item.chunk)
        tensors = {}
        for key in self.described:
            if key in self.kinds:
                dtype, shape = self.kinds[key]
                tensors[key] = Tensor.of(key, dtype, DTYPE_SIZES[dtype], shape, chunks[key])
            else:
                tensors[key] = opaque(key, self.items[key, None].extent)
        return tensors


def _read_metadata(folder: str, name: str) -> Metadata:
    path = f"{folder}/{name}"
    found = Metadata(files=require_files([path]))
    with parsing(path, KIND):
        found.fields = _fields(unpickle(storage.read_file(path)), "Metadata", found)
        version = text(found.fields.get("version") or "1")
        if version.partition(".")[0] != "1":
            found.unknown.append(f"version {version}")
        notes = {name: found.fields.get(name) for name in _NOTES}
        found.notes = {name: text(note) for name, note in notes.items() if note is not None}
        _read_planner_data(found.fields.get("planner_data") or {}, found)
        _read_items(expect(found.fields["storage_data"], dict), folder, found)
        _read_shards(expect(found.fields["state_dict_metadata"], dict), found)
    for key, _ in found.items:
        if key not in found.described:
            raise DamagedError(f"{path} stores {key!r} but does not list it. Use another copy.")
    return found


def not_understood(folder: str, unknown: Collection[str]) -> str:
    return (
        f"{folder} has {listing(dict.fromkeys(unknown))} in its metadata, which this release does "
        "not know and which could change the meaning of its rows. Load it with the code that "
        "wrote it, and save it with PyTorch's default planner or with SparseCoreSavePlanner."
    )


def _fields(value: object, kind: str, found: Metadata) -> dict[str, Any]:
    fields: dict[str, Any] = expect(made_by(value, kind).state, dict)
    found.unknown += [f"{kind}.{text(name)}" for name in fields if name not in _KNOWN_FIELDS[kind]]
    return fields


def _size(value: object) -> tuple[int, ...]:
    return counts(made_by(value, "Size").arguments[0])


def _read_planner_data(data: object, found: Metadata) -> None:
    if not isinstance(data, dict):
        found.unknown.append("planner_data")
        return
    for key, value in data.items():
        steps = value if isinstance(value, tuple) else ()
        if all(isinstance(step, str | int) for step in steps) and ".".join(map(str, steps)) == key:
            found.paths[text(key)] = steps
        elif key == MARKER:
            found.marker = value
        else:
            found.unknown.append(f"planner_data[{text(key)}]")


def _read_items(stored: Mapping[Any, Any], folder: str, found: Metadata) -> None:
    for index, value in stored.items():
        what, where = _fields(index, "MetadataIndex", found), _fields(value, "_StorageInfo", found)
        key, offset = text(what["fqn"]), what.get("offset")
        if where.get("transform_descriptors"):
            raise RefusedError(
                f"{key!r} in {folder} is compressed, so its rows cannot be read by range. Save it "
                "without _extensions."
            )
        path = storage.inside(folder, text(where["relative_path"]))
        extent = Extent(path, count(where["offset"]), count(where["length"]), owner=key)
        found.items[key, None if offset is None else _size(offset)] = StorageEntry(
            key, index, extent
        )
    extents = [item.extent for item in found.items.values()]
    found.files |= require_files(extent.file_name for extent in extents)
    for extent in extents:
        if extent.offset + extent.size > found.files[extent.file_name].size:
            raise truncated(extent.file_name, extent.offset + extent.size)


def _read_shards(described: Mapping[Any, Any], found: Metadata) -> None:
    shards: list[tuple[StorageEntry, Start, Sequence[int]]] = []
    for key, value in described.items():
        found.described[text(key)] = expect(value, Call)
        if value.maker == Name("torch.distributed.checkpoint.metadata", "BytesStorageMetadata"):
            if (key, None) not in found.items:
                raise ValueError(f"{key!r} is in no file")
            continue
        fields = _fields(value, "TensorStorageMetadata", found)
        state = made_by(fields["properties"], "TensorProperties").state
        dtype = expect(state["dtype"] if isinstance(state, dict) else state[0], Name).name
        if dtype not in DTYPE_SIZES:
            raise ValueError(f"{key!r} has the unknown dtype {dtype!r}")
        found.kinds[key] = dtype, _size(fields["size"])
        seen = set()
        for chunk in expect(fields["chunks"], list):
            box = _fields(chunk, "ChunkStorageMetadata", found)
            start, shape = _size(box["offsets"]), _size(box["sizes"])
            if 0 in shape:
                continue
            if (key, start) not in found.items:
                raise ValueError(f"the shard of {key!r} at {start} is in no file")
            if start in seen:
                raise ValueError(f"the shards of {key!r} overlap at {start}")
            seen.add(start)
            shards.append((found.items[key, start], start, shape))
    archives = open_archives([item.extent for item, _, _ in shards])
    for (item, start, sizes), archive in zip(shards, archives, strict=True):
        item.chunk = shard_in(archive, found.kinds[item.key][0], start, tuple(sizes))


def read_all(folder: str) -> tuple[Metadata, list[str]]:
    """Returns the metadata of all ranks as one, and the keys whose values differ between them."""
    names = () if storage.stat(f"{folder}/{METADATA}") else storage.children(folder)
    matches = [match for name in names if (match := _OF_A_RANK.fullmatch(name))]
    if not any(match[2] for match in matches):
        return _read_metadata(folder, METADATA), []
    whole, differing = _read_metadata(folder, f"__0{METADATA}"), list[str]()
    for rank in range(1, max(int(match[1]) for match in matches) + 1):
        differing += _join(whole, _read_metadata(folder, f"__{rank}{METADATA}"))
    # A rank names the tables of which it holds nothing, too.
    if lost := [key for key in whole.paths if key not in whole.described]:
        raise DamagedError(
            f"No rank's files in {folder} hold {listing(lost)}. Copy the checkpoint again, with "
            "the files of all its ranks."
        )
    return whole, list(dict.fromkeys(differing))


def _join(whole: Metadata, part: Metadata) -> list[str]:
    """Adds one rank's entries to `whole`. Returns the keys for which it has other values."""
    differing = [
        key
        for key in part.described
        if key in whole.described and whole.kinds.get(key) != part.kinds.get(key)
    ]
    fresh = set()
    for place, item in part.items.items():
        first = whole.items.get(place)
        if item.key in differing or (item.key in part.kinds and not item.chunk):
            continue
        if first is None or (item.chunk and not first.chunk):
            whole.items[place] = item
            fresh.add(place)
        elif not _same(first, item):
            differing.append(item.key)
    for key, value in part.described.items():
        if key not in whole.described:
            whole.described[key] = value
            whole.kinds |= {key: part.kinds[key]} if key in part.kinds else {}
        elif key in part.kinds and key not in differing:
            new = [box for box in value.state["chunks"] if (key, _start(box)) in fresh]
            starts = set(map(_start, new))
            listed = whole.described[key].state["chunks"]
            listed[:] = [box for box in listed if _start(box) not in starts] + new
    whole.paths |= part.paths
    whole.files |= part.files
    whole.unknown += part.unknown
    return differing


def _start(chunk: Call) -> tuple[int, ...]:
    return tuple(chunk.state["offsets"].arguments[0])


def _same(first: StorageEntry, second: StorageEntry) -> bool:
    """Tells whether two ranks stored the same: by checksums, or else by all their bytes."""
    if first.chunk and second.chunk and first.chunk.extent.checksum:
        views = {
            (c.shape, c.skip, c.strides, c.extent.checksum) for c in (first.chunk, second.chunk)
        }
        return len(views) == 1
    size = first.extent.size

    def block(extent: Extent, offset: int) -> bytes:
        return storage.read_range(extent.file_name, extent.offset + offset, min(MIB, size - offset))

    return size == second.extent.size and all(
        block(first.extent, offset) == block(second.extent, offset)
        for offset in range(0, size, MIB)
    )

"""Reads one metadata file, and finds each shard's rows inside the little zip that holds it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from reshard import storage
from reshard.containers.parsing import count, counts, expect, opaque, parsing, text
from reshard.containers.paths import require_files
from reshard.containers.torch.pickled import DTYPE_SIZES, Call, Name, made_by
from reshard.containers.torch.tensors import shard_in
from reshard.containers.torch.unpickler import unpickle
from reshard.containers.torch.zip_reader import open_archives
from reshard.errors import DamagedError, RefusedError, listing
from reshard.formats.keyed.record import RECORD
from reshard.model.tensor import Chunk, Extent, Tensor
from reshard.storage.base import FileInfo, truncated

KIND = "the metadata of a distributed checkpoint"
LAYOUTS = "reshard_layouts"
"""A field of ours, which PyTorch ignores: a layouts file. The marker cannot tell two collections'
stacks of one name apart, and has no checksum."""
MARKER = "sparsecore"
"""What SparseCoreSavePlanner adds to the planner's data."""

_KNOWN_FIELDS = {
    "Metadata": {
        *("state_dict_metadata", "planner_data", "storage_data", "storage_meta", "version"),
        *(RECORD, LAYOUTS),
    },
    "MetadataIndex": {"fqn", "offset", "index"},
    "_StorageInfo": {"relative_path", "offset", "length", "transform_descriptors"},
    "TensorStorageMetadata": {"properties", "size", "chunks"},
    "ChunkStorageMetadata": {"offsets", "sizes"},
}

Start = tuple[int, ...]


@dataclass
class Item:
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
    items: dict[tuple[str, Start | None], Item] = field(default_factory=dict)
    paths: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """Where each key was in the nested state dict."""
    marker: object = None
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


def read_metadata(folder: str, name: str) -> Metadata:
    path = f"{folder}/{name}"
    found = Metadata(files=require_files([path]))
    with parsing(path, KIND):
        found.fields = _fields(unpickle(storage.read_file(path)), "Metadata", found)
        version = text(found.fields.get("version") or "1")
        if version.partition(".")[0] != "1":
            found.unknown.append(f"version {version}")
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
        found.items[key, None if offset is None else _size(offset)] = Item(key, index, extent)
    extents = [item.extent for item in found.items.values()]
    found.files |= require_files(extent.file_name for extent in extents)
    for extent in extents:
        if extent.offset + extent.size > found.files[extent.file_name].size:
            raise truncated(extent.file_name, extent.offset + extent.size)


def _read_shards(described: Mapping[Any, Any], found: Metadata) -> None:
    shards: list[tuple[Item, Start, Sequence[int]]] = []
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

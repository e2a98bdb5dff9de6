"""Reads `.metadata`, and finds each shard's rows inside the little zip that holds it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reshard import storage
from reshard.errors import DamagedError, RefusedError
from reshard.formats.keyed.finding import KeyedCheckpoint, find_tables
from reshard.formats.keyed.parsing import count, counts, expect, opaque, parsing, text
from reshard.formats.keyed.paths import require_files
from reshard.formats.keyed.record import RECORD
from reshard.formats.pytorch.dcp import MARKER
from reshard.formats.pytorch.pickled import DTYPE_SIZES, Call, Name, made_by
from reshard.formats.pytorch.tensors import shard_in
from reshard.formats.pytorch.unpickler import unpickle
from reshard.formats.pytorch.zip_reader import open_archives
from reshard.model.checkpoint import ReadOptions
from reshard.model.tensor import Chunk, Extent, Tensor
from reshard.storage.base import truncated

Start = tuple[int, ...]


@dataclass
class Item:
    """One entry of `storage_data`: a shard, or an object that is not a tensor."""

    key: str
    index: Call
    extent: Extent
    cells: Extent | None = None
    """The part of `extent` that has a checksum."""


@dataclass(frozen=True, eq=False, kw_only=True)
class DcpCheckpoint(KeyedCheckpoint):
    fields: Mapping[str, Any]
    """Those of the pickled Metadata."""
    items: Sequence[Item]


def read(folder: str, notes: list[str], options: ReadOptions) -> DcpCheckpoint:
    marker = f"{folder}/{MARKER}"
    files = require_files([marker])
    with parsing(marker, "the metadata of a distributed checkpoint"):
        fields = _fields(unpickle(storage.read_file(marker), marker), "Metadata")
        expect(fields.get("planner_data") or {}, dict)
        items = _items(expect(fields["storage_data"], dict), folder)
        files |= require_files(item.extent.file_name for item in items.values())
        for extent in (item.extent for item in items.values()):
            if extent.offset + extent.size > files[extent.file_name].size:
                raise truncated(extent.file_name, extent.offset + extent.size)
        tensors = _tensors(expect(fields["state_dict_metadata"], dict), items)
    for key, _ in items:
        if key not in tensors:
            raise DamagedError(f"{marker} stores {key!r} but does not list it. Use another copy.")
    return DcpCheckpoint(
        format="dcp",
        files=files,
        fields=fields,
        items=list(items.values()),
        **find_tables(folder, tensors, fields.get(RECORD), options, notes),
    )


def _fields(value: object, kind: str) -> dict[str, Any]:
    fields: dict[str, Any] = expect(made_by(value, kind).state, dict)
    return fields


def _size(value: object) -> tuple[int, ...]:
    return counts(made_by(value, "Size").arguments[0])


def _items(stored: Mapping[Any, Any], folder: str) -> dict[tuple[str, Start | None], Item]:
    items = {}
    for index, value in stored.items():
        what, where = _fields(index, "MetadataIndex"), _fields(value, "_StorageInfo")
        key, offset = text(what["fqn"]), what.get("offset")
        if where.get("transform_descriptors"):
            raise RefusedError(
                f"{key!r} in {folder} is compressed, so its rows cannot be read by range. Save it "
                "without _extensions."
            )
        path = storage.inside(folder, text(where["relative_path"]))
        extent = Extent(path, count(where["offset"]), count(where["length"]), owner=key)
        items[key, None if offset is None else _size(offset)] = Item(key, index, extent)
    return items


def _tensors(
    described: Mapping[Any, Any], items: Mapping[tuple[str, Start | None], Item]
) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    kinds: dict[str, tuple[str, tuple[int, ...]]] = {}
    shards: list[tuple[Item, Start, tuple[int, ...]]] = []
    for key, value in described.items():
        if expect(value, Call).maker.name == "BytesStorageMetadata":
            tensors[key] = opaque(text(key), items[key, None].extent)
            continue
        fields = _fields(value, "TensorStorageMetadata")
        state = made_by(fields["properties"], "TensorProperties").state
        dtype = expect(state["dtype"] if isinstance(state, dict) else state[0], Name).name
        kinds[text(key)] = dtype, _size(fields["size"])
        for chunk in expect(fields["chunks"], list):
            box = _fields(chunk, "ChunkStorageMetadata")
            start, shape = _size(box["offsets"]), _size(box["sizes"])
            if 0 in shape:
                continue
            if (key, start) not in items:
                raise ValueError(f"the shard of {key!r} at {start} is in no file")
            shards.append((items[key, start], start, shape))
    chunks: dict[str, list[Chunk]] = {key: [] for key in kinds}
    archives = open_archives([item.extent for item, _, _ in shards])
    for (item, start, shape), archive in zip(shards, archives, strict=True):
        chunks[item.key].append(shard_in(archive, kinds[item.key][0], start, shape))
        item.cells = chunks[item.key][-1].extent
    for key, (dtype, shape) in kinds.items():
        tensors[key] = Tensor.of(key, dtype, DTYPE_SIZES[dtype], shape, chunks[key])
    return tensors

"""Writes tensors as row-wise shards, which `dcp.load` deals out to any sharding."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from reshard.containers.dcp import SUFFIX
from reshard.containers.dcp.reading import Metadata, StorageEntry
from reshard.containers.torch import shards
from reshard.containers.torch.archive import archive_parts, record_of
from reshard.containers.torch.pickled import Call, Name
from reshard.containers.torch.pickler import Extended, Pickle, Repeated
from reshard.containers.torch.shards import Location
from reshard.model.output import Copy, NewTensor, OutputFile, Part, Rows, deal_by_core, size_of
from reshard.model.target import Matrix
from reshard.model.tensor import Array

_METADATA = "torch.distributed.checkpoint.metadata"
Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Written:
    """A tensor whose bytes have their place in the files. Several keys may list it."""

    dtype: str
    shape: Sizes
    shards: list[tuple[Sizes, Sizes, Location]]
    """The start, the shape and the location of each."""


class NewCheckpoint:
    """Copies all of `old` but the `removed` keys, and takes new tensors."""

    def __init__(self, folder: str, old: Metadata, removed: Collection[str]) -> None:
        self._folder, self._old = folder, old
        self._data = shards.DataFiles("__{}_0" + SUFFIX)
        self._stack_files: list[OutputFile] = []
        self._frames: dict[object, tuple[list[Part], list[Part], int]] = {}
        self.kept = {key: entry for key, entry in old.described.items() if key not in removed}
        self.new: dict[str, Written] = {}
        self._kept_items: dict[Call, Call] = {}
        copied: dict[tuple[str, int], Location] = {}
        for item in (item for item in old.items.values() if item.key not in removed):
            if item.extent.address not in copied:
                copied[item.extent.address] = self._copy(item)
            self._kept_items[item.index] = _storage_info(*copied[item.extent.address])

    @property
    def files(self) -> list[OutputFile]:
        return [*self._data.in_folder(self._folder, "crc32"), *self._stack_files]

    def write(self, tensor: NewTensor) -> Written:
        written = Written(tensor.dtype, tensor.shape, [])
        for start, shard in shards.cut(tensor):
            archive = functools.partial(_archive, shard.shape, shard.dtype, shard.data)
            written.shards.append((start, shard.shape, self._data.add(archive)))
        return written

    def replace_number(self, key: str, number: int) -> None:
        """Puts a Python integer in the place of the one that `old` has at a removed key."""
        location = self._data.add(functools.partial(archive_parts, Pickle(number).data, {}))
        self.kept[key] = self._old.described[key]
        self._kept_items[self._old.items[key, None].index] = _storage_info(*location)

    def write_scalar(self, value: Array) -> Written:
        archive = functools.partial(_archive, (), value.dtype.name, value.tobytes())
        return Written(value.dtype.name, (), [((), (), self._data.add(archive))])

    def copy_scalar(self, item: StorageEntry, dtype: str) -> Written:
        return Written(dtype, (), [((), (), self._copy(item))])

    def write_sharded(self, matrices: Collection[Matrix]) -> dict[Matrix, Written]:
        """Gives the matrices files of their own, cut by core so that they can be streamed."""
        written = {matrix: Written(matrix.dtype, matrix.shape, []) for matrix in matrices}
        for pieces in deal_by_core(matrices, by_device=matrices):
            name, parts, offset = f"__{len(self._stack_files)}_1{SUFFIX}", list[Part](), 0
            for rows in pieces:
                shape = (rows.stop - rows.start, rows.matrix.shape[1])
                before, after, size = self._frame(rows, shape, len(parts))
                written[rows.matrix].shards.append(((rows.start, 0), shape, (name, offset, size)))
                parts += [*before, rows, *after]
                offset += size
            self._stack_files.append(OutputFile(f"{self._folder}/{name}", parts, "crc32"))
        return written

    def _frame(self, rows: Rows, shape: Sizes, first: int) -> tuple[list[Part], list[Part], int]:
        """Returns the parts of a shard's zip before and after its rows, and the size of the zip.

        They are the same on every core, so a large slice needs them just once.
        """
        kind = (shape, rows.matrix.dtype, first)
        if kind not in self._frames:
            parts = _archive(shape, rows.matrix.dtype, rows, first)
            index = parts.index(rows)
            self._frames[kind] = parts[:index], parts[index + 1 :], sum(map(size_of, parts))
        return self._frames[kind]

    def _copy(self, item: StorageEntry) -> Location:
        return self._data.copy(item.extent, item.chunk.extent if item.chunk else None)

    def metadata(self, planner_data: Mapping[str, Any], notes: Mapping[str, str]) -> bytes:
        runs = [_items(key, tensor) for key, tensor in self.new.items()]
        fields = {
            "state_dict_metadata": self.kept | {k: _described(t) for k, t in self.new.items()},
            "planner_data": planner_data,
            "storage_data": Extended(self._kept_items, runs),
            "storage_meta": self._old.fields.get("storage_meta"),
            "version": self._old.fields.get("version") if self._old.fields else "1.0.0",
            **notes,
        }
        return Pickle(_object("Metadata", fields)).data


def _archive(shape: Sizes, dtype: str, data: bytes | Rows | Copy, first_part: int) -> list[Part]:
    return archive_parts(Pickle(record_of(shape, dtype, "0")).data, {"data/0": data}, first_part)


def _described(tensor: Written) -> Call:
    def chunk(*numbers: int) -> list[Call]:
        start, shape = numbers[: len(tensor.shape)], numbers[len(tensor.shape) :]
        return [_object("ChunkStorageMetadata", {"offsets": _size(start), "sizes": _size(shape)})]

    layout = Call(Name("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Call(Name(_METADATA, "_MEM_FORMAT_ENCODING"), (0,))
    properties = (Name("torch", tensor.dtype), layout, False, contiguous, False)
    fields = {
        "properties": _object("TensorProperties", properties),
        "size": _size(tensor.shape),
        "chunks": Extended(
            [], [Repeated(chunk, (start + shape for start, shape, _ in tensor.shards))]
        ),
    }
    return _object("TensorStorageMetadata", fields)


def _items(key: str, tensor: Written) -> Repeated:
    def item(number: int, *rest: Any) -> list[Call]:
        index = {"fqn": key, "index": number, "offset": _size(rest[:-3])}
        return [_object("MetadataIndex", index), _storage_info(*rest[-3:])]

    numbered = enumerate(tensor.shards)
    return Repeated(
        item, ((number, *start, *location) for number, (start, _, location) in numbered)
    )


def _object(kind: str, state: Any) -> Call:
    return Call(Name(_METADATA, kind), state=state, new=True)


def _storage_info(name: str, offset: int, length: int) -> Call:
    maker = Name("torch.distributed.checkpoint.filesystem", "_StorageInfo")
    return Call(maker, state={"relative_path": name, "offset": offset, "length": length}, new=True)


def _size(sizes: Sizes) -> Call:
    return Call(Name("torch", "Size"), (sizes,))

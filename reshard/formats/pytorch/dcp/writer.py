"""Writes tables as row-wise shards, which `dcp.load` deals out to any sharding."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from reshard.containers.dcp.metadata import LAYOUTS, MARKER, Item, Metadata
from reshard.containers.torch import shards
from reshard.containers.torch.pickled import Call, Name, Stored, ordered_dict
from reshard.containers.torch.pickler import Pickle
from reshard.containers.torch.tensors import record_of
from reshard.containers.torch.zip_writer import archive_parts
from reshard.conventions.torchrec import marker as markers
from reshard.conventions.torchrec.stack_keys import DEFAULT_RATE, Path, StackKeys, optimizer_root
from reshard.errors import RefusedError
from reshard.formats.keyed.folders import KeyedFolder
from reshard.formats.keyed.placing import Placement, Style
from reshard.formats.keyed.record import RECORD
from reshard.formats.pytorch.dcp import METADATA, SUFFIX
from reshard.formats.pytorch.dcp.reader import DcpCheckpoint
from reshard.model.output import (
    Checksums,
    OutputFile,
    Part,
    Rows,
    WriteRequest,
    deal_by_core,
    size_of,
)
from reshard.model.target import Matrix
from reshard.model.tensor import Tensor

_METADATA = "torch.distributed.checkpoint.metadata"
_NESTED = re.compile(r"(model)\.(.+)|(.+?)\.(state)\.(.*weight)\.(.+)", re.DOTALL)

Shard = tuple[tuple[int, ...], tuple[int, ...], shards.Place]
"""Its start, its shape and where it is stored."""


class DcpOutput(KeyedFolder):
    def __init__(self, request: WriteRequest) -> None:
        base = request.base
        assert base is None or isinstance(base, DcpCheckpoint)
        super().__init__(request.destination, METADATA)
        plain = replace(request, stacks=[stack for stack in request.stacks if not stack.topology])
        root = ".".join(map(str, optimizer_root(request.source)))
        placement, stacks = Placement(plain, Style(optimizer=root)), StackKeys(request, base)
        self.adopt(placement)
        self.matrix_keys = [*self.matrix_keys, *stacks.keys.values()]
        self._data = shards.DataFiles("__{}_0" + SUFFIX)
        self._stored: dict[Call, Call] = {}
        self._described: dict[str, Call] = {}
        self._paths: dict[str, Path] = {}
        old = base.metadata if base else Metadata()
        self._keep(old, placement.removed | stacks.removed)
        for matrix, key in placement.keys.items():
            self._list(key, matrix.dtype, matrix.shape, list(map(self._add, shards.cut(matrix))))
        stack_files = self._add_stacks(stacks, request)
        self.files = [*self._data.in_folder(self.draft, "crc32"), *stack_files]
        self._fields: dict[str, Any] = {
            "state_dict_metadata": self._described,
            "planner_data": self._planner_data(old),
            "storage_data": self._stored,
            "storage_meta": old.fields.get("storage_meta"),
            "version": old.fields.get("version") if base else "1.0.0",
            RECORD: placement.record,
        }
        self._mark(stacks, old)

    def _keep(self, old: Metadata, removed: set[str]) -> None:
        self._described |= {key: kept for key, kept in old.described.items() if key not in removed}
        places: dict[tuple[str, int], shards.Place] = {}
        for item in (item for item in old.items.values() if item.key not in removed):
            if item.extent.address not in places:
                places[item.extent.address] = self._copy(item)
            self._stored[item.index] = _where(places[item.extent.address])

    def _copy(self, item: Item) -> shards.Place:
        return self._data.copy(item.extent, item.chunk.extent if item.chunk else None)

    def _add(self, rows: Rows) -> Shard:
        return _shard(rows, self._data.add(functools.partial(_archive, rows)))

    def _add_stacks(self, stacks: StackKeys, request: WriteRequest) -> list[OutputFile]:
        """Stacks get files of their own, cut by core so that they can be streamed."""
        files: list[OutputFile] = []
        found: dict[Matrix, list[Shard]] = {matrix: [] for matrix in stacks.keys}
        for pieces in deal_by_core(stacks.keys, by_device=stacks.keys):
            name, parts, offset = f"__{len(files)}_1{SUFFIX}", list[Part](), 0
            for rows in pieces:
                archive = _archive(rows, len(parts))
                size = sum(map(size_of, archive))
                found[rows.matrix].append(_shard(rows, (name, offset, size)))
                parts += archive
                offset += size
            files.append(OutputFile(f"{self.draft}/{name}", parts, "crc32"))
        for matrix, key in stacks.keys.items():
            self._list(key, matrix.dtype, matrix.shape, found[matrix])
        # The fused optimizer's entries point at the bytes of the slots, which are stored once.
        for path, matrix in stacks.fused.items():
            key = ".".join(map(str, path))
            self._list(key, matrix.dtype, matrix.shape, found[matrix])
            self._paths[key] = path
        for key, rate in stacks.rates.items():
            self._add_rate(key, rate, request)
        return files

    def _add_rate(self, key: str, rate: Tensor | None, request: WriteRequest) -> None:
        owner = request.base if request.into else request.source
        if rate and not rate.shape and rate.itemsize and isinstance(owner, DcpCheckpoint):
            place, dtype = self._copy(owner.metadata.items[rate.key, ()]), rate.dtype
        else:
            place, dtype = self._data.add(functools.partial(_scalar, DEFAULT_RATE)), "float32"
        self._list(key, dtype, (), [((), (), place)])

    def _list(self, key: str, dtype: str, shape: tuple[int, ...], stored: Sequence[Shard]) -> None:
        if key in self._described:
            raise RefusedError(
                f"Two tensors would have the key {key!r}. Choose another --key, or --rename a "
                "table. To replace a tensor of another checkpoint, use --into."
            )
        chunks = []
        for number, (first, sizes, place) in enumerate(stored):
            start = _size(*first)
            chunks.append(
                _object("ChunkStorageMetadata", {"offsets": start, "sizes": _size(*sizes)})
            )
            index = _object("MetadataIndex", {"fqn": key, "index": number, "offset": start})
            self._stored[index] = _where(place)
        layout = Call(Name("torch.serialization", "_get_layout"), ("torch.strided",))
        contiguous = Call(Name(_METADATA, "_MEM_FORMAT_ENCODING"), (0,))
        state = (Name("torch", dtype), layout, False, contiguous, False)
        fields = {"properties": _object("TensorProperties", state), "size": _size(*shape)}
        self._described[key] = _object("TensorStorageMetadata", {**fields, "chunks": chunks})

    def _planner_data(self, old: Metadata) -> dict[str, Any]:
        known = old.paths | self._paths
        roots = {path[0] for path in old.paths.values() if len(path) == 2}
        return {key: known.get(key) or _nested_path(key, roots) for key in self._described}

    def _mark(self, stacks: StackKeys, old: Metadata) -> None:
        planner_data = self._fields["planner_data"]
        if not (stacks.members or stacks.removed):
            planner_data |= {MARKER: old.marker} if old.marker else {}
            self._fields |= {LAYOUTS: old.fields[LAYOUTS]} if LAYOUTS in old.fields else {}
        elif marked := stacks.marker():
            from reshard.layout.file import format_layouts

            planner_data[MARKER] = markers.serialize(marked[0])
            self._fields[LAYOUTS] = format_layouts(marked[1]).decode()

    def owns(self, name: str) -> bool:
        return name.endswith((METADATA, SUFFIX))

    def metadata(self, checksums: Checksums) -> Mapping[str, bytes]:
        return {METADATA: Pickle(_object("Metadata", self._fields)).data}


def _archive(rows: Rows, first_part: int) -> list[Part]:
    return archive_parts(Pickle(record_of(rows, "0")).data, {"data/0": rows}, first_part)


def _scalar(value: float, first_part: int) -> list[Part]:
    storage = Stored(("storage", Name("torch", "FloatStorage"), "0", "cpu", 1))
    arguments = (storage, 0, (), (), False, ordered_dict({}))
    pickle = Pickle(Call(Name("torch._utils", "_rebuild_tensor_v2"), arguments)).data
    return archive_parts(pickle, {"data/0": struct.pack("<f", value)}, first_part)


def _shard(rows: Rows, place: shards.Place) -> Shard:
    return (rows.start, 0), (rows.stop - rows.start, rows.matrix.shape[1]), place


def _object(kind: str, state: Any) -> Call:
    return Call(Name(_METADATA, kind), state=state, new=True)


def _where(place: shards.Place) -> Call:
    fields = dict(zip(("relative_path", "offset", "length"), place, strict=True))
    maker = Name("torch.distributed.checkpoint.filesystem", "_StorageInfo")
    return Call(maker, state=fields, new=True)


def _size(*sizes: int) -> Call:
    return Call(Name("torch", "Size"), (sizes,))


def _nested_path(key: str, roots: set[str]) -> Path:
    """Where `dcp_to_torch_save` is to put a key: {"model": ..., "optim": {"state": ...}}."""
    if match := _NESTED.fullmatch(key):
        return tuple(filter(None, match.groups()))
    root, _, rest = key.partition(".")
    return (root, rest) if rest and root in roots else (key,)

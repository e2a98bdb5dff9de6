"""Writes tables as row-wise shards, which `dcp.load` deals out to any sharding."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

from reshard.formats.keyed.folders import KeyedFolder
from reshard.formats.keyed.placing import Placement, Style
from reshard.formats.keyed.record import RECORD
from reshard.formats.pytorch import shards
from reshard.formats.pytorch.dcp import MARKER, SUFFIX
from reshard.formats.pytorch.dcp.reader import DcpCheckpoint
from reshard.formats.pytorch.pickled import Call, Name
from reshard.formats.pytorch.pickler import Pickle
from reshard.formats.pytorch.tensors import record_of
from reshard.formats.pytorch.zip_writer import archive_parts
from reshard.model.output import Checksums, WriteRequest
from reshard.model.target import Matrix

_METADATA = "torch.distributed.checkpoint.metadata"
_NESTED = re.compile(r"(model)\.(.+)|(.+?)\.(state)\.(.*weight)\.(.+)", re.DOTALL)


class DcpOutput(KeyedFolder):
    def __init__(self, request: WriteRequest) -> None:
        base = request.base
        assert base is None or isinstance(base, DcpCheckpoint)
        super().__init__(request.destination, MARKER)
        self.adopt(placement := Placement(request, Style(optimizer="optim")))
        self._data = shards.DataFiles("__{}_0" + SUFFIX)
        self._stored: dict[Call, Call] = {}
        old = base.fields if base else {}
        old_paths = old.get("planner_data") or {}
        described = old.get("state_dict_metadata", {})
        described = {key: kept for key, kept in described.items() if key not in placement.removed}
        for item in base.items if base else ():
            if item.key not in placement.removed:
                self._stored[item.index] = _where(self._data.copy(item.extent, item.cells))
        described |= {key: self._add(key, matrix) for matrix, key in placement.keys.items()}
        self._fields = {
            "state_dict_metadata": described,
            "planner_data": {key: old_paths.get(key) or _nested_path(key) for key in described},
            "storage_data": self._stored,
            "storage_meta": old.get("storage_meta"),
            "version": old.get("version") if base else "1.0.0",
            RECORD: placement.record,
        }
        self.files = self._data.in_folder(self.draft, "crc32")

    def _add(self, key: str, matrix: Matrix) -> Call:
        chunks = []
        for number, rows in enumerate(shards.cut(matrix)):
            start, shape = _size(rows.start, 0), _size(rows.stop - rows.start, matrix.shape[1])
            chunks.append(_object("ChunkStorageMetadata", {"offsets": start, "sizes": shape}))
            index = _object("MetadataIndex", {"fqn": key, "index": number, "offset": start})
            pickle = Pickle(record_of(rows, "0")).data
            parts = functools.partial(archive_parts, pickle, {"data/0": rows})
            self._stored[index] = _where(self._data.add(parts))
        layout = Call(Name("torch.serialization", "_get_layout"), ("torch.strided",))
        contiguous = Call(Name(_METADATA, "_MEM_FORMAT_ENCODING"), (0,))
        state = (Name("torch", matrix.dtype), layout, False, contiguous, False)
        fields = {"properties": _object("TensorProperties", state), "size": _size(*matrix.shape)}
        return _object("TensorStorageMetadata", {**fields, "chunks": chunks})

    def owns(self, name: str) -> bool:
        return name == MARKER or name.endswith(SUFFIX)

    def metadata(self, checksums: Checksums) -> Mapping[str, bytes]:
        return {MARKER: Pickle(_object("Metadata", self._fields)).data}


def _object(kind: str, state: Any) -> Call:
    return Call(Name(_METADATA, kind), state=state, new=True)


def _where(place: shards.Place) -> Call:
    fields = dict(zip(("relative_path", "offset", "length"), place, strict=True))
    maker = Name("torch.distributed.checkpoint.filesystem", "_StorageInfo")
    return Call(maker, state=fields, new=True)


def _size(*sizes: int) -> Call:
    return Call(Name("torch", "Size"), (sizes,))


def _nested_path(key: str) -> tuple[str, ...]:
    """Where `dcp_to_torch_save` is to put a key: {"model": ..., "optim": {"state": ...}}."""
    match = _NESTED.fullmatch(key)
    return tuple(filter(None, match.groups())) if match else (key,)

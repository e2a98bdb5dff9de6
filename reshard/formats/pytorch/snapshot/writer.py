"""Writes a snapshot of one rank, which restores at any size, or a copy with all its ranks."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cached_property
from urllib.parse import unquote

from reshard import storage
from reshard.containers.parsing import json_object, parsing
from reshard.containers.snapshot.manifest import (
    CHUNKED,
    DICTS,
    RECORD_PATH,
    SHARDED,
    Entry,
    extent_of,
    stored_parts,
)
from reshard.containers.torch import shards
from reshard.errors import DamagedError, RefusedError
from reshard.formats.keyed.folders import KeyedFolder
from reshard.formats.keyed.placing import Placement, Style
from reshard.formats.pytorch.snapshot import MARKER
from reshard.formats.pytorch.snapshot.reader import SnapshotCheckpoint
from reshard.layout.optimizers import PARAMETERS
from reshard.model.output import Checksums, Copy, OutputFile, Rows, WriteRequest
from reshard.model.target import Matrix

_STYLE = Style(separator="/", model="model", optimizer="optimizer")
_FOLDERS = ("batched", "sharded", "replicated", "replicated_sharded")


class SnapshotOutput(KeyedFolder):
    def __init__(self, request: WriteRequest) -> None:
        base = request.base
        assert base is None or isinstance(base, SnapshotCheckpoint)
        super().__init__(request.destination, MARKER)
        self.adopt(placement := Placement(request, _STYLE))
        self._data = shards.DataFiles("batched/{:05}")
        self._version = base.version if base else "0.1.0"
        self._ranks: list[dict[str, Entry]] = [{}]
        self._objects: list[OutputFile] = []
        if base:
            with parsing(f"{base.path}/{MARKER}", "the manifest of a snapshot"):
                self._carry_over(base, placement)
        for matrix, key in placement.keys.items():
            self._add(key, matrix)
        if placement.record:
            fields = {"serialized_value": placement.record, "replicated": False, "readable": None}
            _insert(self._ranks[0], RECORD_PATH, {"type": "str", **fields})
        if not base and any(matrix.slot != PARAMETERS for matrix in placement.keys):
            request.remarks.warnings.append(
                "The slots are stored, but torchsnapshot cannot restore TorchRec's fused optimizer "
                "state: restore the model alone. --drop-slots leaves them out."
            )
        self.files = self._data.in_folder(self.draft) + self._objects

    def _carry_over(self, base: SnapshotCheckpoint, placement: Placement) -> None:
        self._ranks = json.loads(json.dumps(base.ranks))
        dropped = placement.removed - set(placement.keys.values())
        places: dict[object, shards.Place] = {}
        for rank in self._ranks:
            for key in rank.keys() & dropped:
                _remove(rank, key)
            for key, entry in rank.items():
                for part in stored_parts(entry) if key not in placement.removed else ():
                    extent = extent_of(part, base.path, base.files)
                    # The library reads an object as a whole file, whatever range is given.
                    if entry["type"] == "object":
                        part["location"] = f"batched/object-{len(self._objects):05}"
                        self._objects.append(
                            OutputFile(f"{self.draft}/{part['location']}", [Copy(extent)])
                        )
                        continue
                    source = (extent.address, extent.size)
                    places[source] = places.get(source) or self._data.copy(extent)
                    part["location"], start, size = places[source]
                    part["byte_range"] = [start, start + size]

    def _add(self, key: str, matrix: Matrix) -> None:
        pieces = [self._piece(rows) for rows in shards.cut(matrix)]
        holders = [rank for rank in self._ranks if key in rank]
        old = holders[0][key] if holders else None
        # One sharded tensor below the top of a state dict would tie it to its number of ranks.
        if old["type"] == SHARDED if old else matrix.slot == PARAMETERS:
            for number, rank in enumerate(holders or self._ranks):
                _insert(rank, key, {"type": SHARDED, "shards": [] if number else pieces})
            return
        whole: Entry = {"type": CHUNKED, "dtype": f"torch.{matrix.dtype}", "shape": matrix.shape}
        whole |= {"chunks": pieces, "replicated": bool(old and old.get("replicated"))}
        for rank in holders or self._ranks:
            _insert(rank, key, whole)

    def _piece(self, rows: Rows) -> Entry:
        location, start, size = self._data.add(lambda _: [rows])
        shape = [rows.stop - rows.start, rows.matrix.shape[1]]
        tensor = {
            "type": "Tensor",
            "location": location,
            "serializer": "buffer_protocol",
            "dtype": f"torch.{rows.matrix.dtype}",
            "shape": shape,
            "replicated": False,
            "byte_range": [start, start + size],
        }
        return {"offsets": [rows.start, 0], "sizes": shape, "tensor": tensor}

    def owns(self, name: str) -> bool:
        folder, slash, _ = name.partition("/")
        if slash and folder.isdigit():
            # Named after a rank, or just as well someone's step.
            return name in self._listed_before
        return name == MARKER or (bool(slash) and folder in _FOLDERS)

    @cached_property
    def _listed_before(self) -> set[str]:
        try:
            with parsing(self.marker, "the manifest of a snapshot"):
                entries = json_object(storage.read_file(self.marker))["manifest"].values()
                return {part["location"] for entry in entries for part in stored_parts(entry)}
        except DamagedError:
            return set()

    def metadata(self, checksums: Checksums) -> Mapping[str, bytes]:
        manifest = {
            f"{number}/{key}": entry
            for number, rank in enumerate(self._ranks)
            for key, entry in rank.items()
        }
        whole = {"version": self._version, "world_size": len(self._ranks), "manifest": manifest}
        return {MARKER: json.dumps(whole, indent=2).encode()}


def _insert(rank: dict[str, Entry], path: str, entry: Entry) -> None:
    parent, _, name = path.rpartition("/")
    if parent and path not in rank:
        if parent not in rank:
            _insert(rank, parent, {"type": "dict", "keys": []})
        if rank[parent]["type"] not in DICTS:
            raise RefusedError(f"{path!r} cannot be stored: {parent!r} is no dict. Change --key.")
        if unquote(name) not in rank[parent]["keys"]:
            rank[parent]["keys"].append(unquote(name))
    elif path in rank and rank[path]["type"] in (*DICTS, "list"):
        raise RefusedError(f"{path!r} holds other entries of the snapshot. Change --key.")
    rank[path] = entry


def _remove(rank: dict[str, Entry], path: str) -> None:
    del rank[path]
    parent, _, name = path.rpartition("/")
    if "keys" in rank.get(parent, ()):
        rank[parent]["keys"] = [key for key in rank[parent]["keys"] if str(key) != unquote(name)]

"""Writes a snapshot of one rank, which restores at any size, or a copy with all its ranks."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from urllib.parse import unquote

from reshard import storage
from reshard.containers.parsing import json_object, parsing
from reshard.containers.snapshot.reading import (
    CHUNKED,
    DICTS,
    KIND,
    MARKER,
    NOTE_PATHS,
    SHARDED,
    Entry,
    Snapshot,
    extent_of,
    stored_parts,
)
from reshard.containers.torch import shards
from reshard.errors import DamagedError, RefusedError
from reshard.model.output import Copy, NewTensor, OutputFile


class NewSnapshot:
    """Copies all of `old` but the `removed` keys. The `replaced` among those keep their places."""

    def __init__(
        self, folder: str, old: Snapshot | None, removed: Collection[str], replaced: Collection[str]
    ) -> None:
        self._folder, self._data = folder, shards.DataFiles("batched/{:05}")
        self._version = old.version if old else "0.1.0"
        self._ranks: list[dict[str, Entry]] = json.loads(json.dumps(old.ranks)) if old else [{}]
        self._objects: list[OutputFile] = []
        for rank in self._ranks:
            for key in (rank.keys() & {*removed, *NOTE_PATHS.values()}) - set(replaced):
                _remove(rank, key)
        if old:
            with parsing(f"{old.folder}/{MARKER}", KIND):
                self._copy(old, removed)

    @property
    def files(self) -> list[OutputFile]:
        return self._data.in_folder(self._folder) + self._objects

    def _copy(self, old: Snapshot, removed: Collection[str]) -> None:
        copied: dict[object, shards.Location] = {}
        entries = (e for rank in self._ranks for key, e in rank.items() if key not in removed)
        for entry in entries:
            for part in stored_parts(entry):
                extent = extent_of(part, old.folder, old.files)
                # The library reads an object as a whole file, whatever range is given.
                if entry["type"] == "object":
                    name = part["location"] = f"batched/object-{len(self._objects):05}"
                    self._objects.append(OutputFile(f"{self._folder}/{name}", [Copy(extent)]))
                    continue
                source = (extent.address, extent.size)
                copied[source] = copied.get(source) or self._data.copy(extent)
                part["location"], start, size = copied[source]
                part["byte_range"] = [start, start + size]

    def add(self, key: str, tensor: NewTensor, sharded: bool) -> None:
        """Stores a tensor as its key was stored. `sharded` decides for a new key."""
        pieces: list[Entry] = [
            {"offsets": start, "sizes": shard.shape, "tensor": self._stored(shard)}
            for start, shard in shards.cut(tensor)
        ]
        holders = [rank for rank in self._ranks if key in rank]
        old = holders[0][key] if holders else None
        if old["type"] == SHARDED if old else sharded:
            for number, rank in enumerate(holders or self._ranks):
                _insert(rank, key, {"type": SHARDED, "shards": [] if number else pieces})
            return
        chunked = {"type": CHUNKED, "dtype": f"torch.{tensor.dtype}", "shape": tensor.shape}
        whole: Entry = chunked | {"chunks": pieces} if tensor.shape else dict(pieces[0]["tensor"])
        whole["replicated"] = bool(old and old.get("replicated"))
        for rank in holders or self._ranks:
            _insert(rank, key, whole)

    def add_notes(self, notes: Mapping[str, str]) -> None:
        for name, note in notes.items():
            entry = {"type": "str", "serialized_value": note, "replicated": False, "readable": None}
            _insert(self._ranks[0], NOTE_PATHS[name], entry)

    def _stored(self, shard: NewTensor) -> Entry:
        location, start, size = self._data.add(lambda _: [shard.data])
        return {
            "type": "Tensor",
            "location": location,
            "serializer": "buffer_protocol",
            "dtype": f"torch.{shard.dtype}",
            "shape": shard.shape,
            "replicated": False,
            "byte_range": [start, start + size],
        }

    def manifest(self) -> bytes:
        manifest = {
            f"{number}/{key}": entry
            for number, rank in enumerate(self._ranks)
            for key, entry in rank.items()
        }
        whole = {"version": self._version, "world_size": len(self._ranks), "manifest": manifest}
        return json.dumps(whole, indent=2).encode()


def listed_files(manifest: str) -> set[str]:
    """Returns the files that a stored manifest names, and none if it is damaged."""
    try:
        with parsing(manifest, KIND):
            entries = json_object(storage.read_file(manifest))["manifest"].values()
            return {part["location"] for entry in entries for part in stored_parts(entry)}
    except DamagedError:
        return set()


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
    """Removes an entry, and a dict that it leaves empty, such as a renamed parameter's state."""
    del rank[path]
    parent, _, name = path.rpartition("/")
    if "keys" in rank.get(parent, ()):
        rank[parent]["keys"] = [key for key in rank[parent]["keys"] if str(key) != unquote(name)]
        # The first two levels are the job's app state and its state dicts, which a restore needs.
        if not rank[parent]["keys"] and parent.count("/") > 1:
            _remove(rank, parent)

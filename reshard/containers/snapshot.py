"""The folders of torchsnapshot: a manifest with the entries of each rank, and their data files.

No entry has the whole shape of a sharded tensor, so its last shards could be lost without a gap.
The reader therefore checks the manifest against the files. A new snapshot has one rank, which
restores at any size, and a copy keeps all its ranks.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from reshard import limits, storage
from reshard.containers.parsing import count, counts, expect, json_object, opaque, parsing, text
from reshard.containers.paths import require_files
from reshard.containers.torch import shards
from reshard.containers.torch.pickled import DTYPE_SIZES
from reshard.errors import DamagedError, RefusedError
from reshard.model.output import Copy, NewTensor, OutputFile
from reshard.model.tensor import Chunk, Extent, Tensor, shape_around
from reshard.storage.base import FileInfo, truncated

Entry = dict[str, Any]
SHARDED, CHUNKED = "ShardedTensor", "ChunkedTensor"
DICTS = ("dict", "OrderedDict")
MARKER, KIND = ".snapshot_metadata", "the manifest of a snapshot"
NOTE_PATHS = {"reshard_tables": "reshard_tables/json", "reshard_history": "reshard_tables/history"}
"""Where our own notes lie. No job has that name in its app state, so none restores them."""
_PIECES = {SHARDED: "shards", CHUNKED: "chunks"}
_WITHOUT_BYTES = (*DICTS, "list", "int", "str", "bool", "bytes", "float")
_SHARD_FILE = re.compile(r"(.*)_(\d{1,18})_(\d{1,18})", re.DOTALL)


@dataclass(frozen=True)
class Snapshot:
    folder: str
    version: object
    ranks: list[dict[str, Entry]]
    """The entries of each rank, by logical path."""
    files: Mapping[str, FileInfo]
    tensors: Mapping[str, list[Tensor]]
    """For each key: the whole of a sharded tensor, or else the tensor that each rank saved."""
    notes: Mapping[str, str]


def read_snapshot(folder: str) -> Snapshot:
    marker = f"{folder}/{MARKER}"
    files, data = require_files([marker]), storage.read_file(marker)
    if data.startswith(b"version:"):
        raise RefusedError(f"{marker} is YAML. Take the snapshot again with torchsnapshot 0.1.")
    with parsing(marker, KIND):
        metadata = json_object(data)
        ranks = _by_rank(metadata)
        parts = [part for rank in ranks for entry in rank.values() for part in stored_parts(entry)]
        files |= require_files(storage.inside(folder, text(part["location"])) for part in parts)
        by_key: dict[str, dict[int, Entry]] = {}
        for number, rank in enumerate(ranks):
            for key, entry in rank.items():
                if entry["type"] not in _WITHOUT_BYTES:
                    by_key.setdefault(key, {})[number] = entry
        copies = {key: _copies(key, entries, folder, files) for key, entries in by_key.items()}
        firsts = {key: tensors[0] for key, tensors in copies.items()}
        _require_all_listed(parts, firsts, folder, files)
        stored = {name: ranks[0][path] for name, path in NOTE_PATHS.items() if path in ranks[0]}
        notes = {name: text(entry["serialized_value"]) for name, entry in stored.items()}
    return Snapshot(folder, metadata.get("version"), ranks, files, copies, notes)


def stored_parts(entry: Entry) -> Iterator[Entry]:
    """Yields those parts of an entry that name a file."""
    if entry["type"] in _PIECES:
        yield from (expect(piece["tensor"], dict) for piece in entry[_PIECES[entry["type"]]])
    elif entry["type"] in ("Tensor", "object"):
        yield entry
    elif entry["type"] not in _WITHOUT_BYTES:
        raise RefusedError(
            f"The snapshot has an entry of the type {text(entry['type'])!r}, which torchsnapshot "
            "0.1 does not write. Restore it with the library, and save it with dcp.save."
        )


def extent_of(part: Entry, folder: str, files: Mapping[str, FileInfo]) -> Extent:
    path = storage.inside(folder, part["location"])
    start, stop = counts(part.get("byte_range") or (0, files[path].size))
    if stop > files[path].size:
        raise truncated(path, stop)
    return Extent(path, start, count(stop - start))


def _by_rank(metadata: Mapping[str, Any]) -> list[dict[str, Entry]]:
    size = count(metadata["world_size"])
    limits.require(size, limits.CORES, "Ranks of a snapshot")
    ranks: list[dict[str, Entry]] = [{} for _ in range(size)]
    for path, entry in expect(metadata["manifest"], dict).items():
        rank, key = path.split("/", 1)
        ranks[count(int(rank))][key] = expect(entry, dict)
    for number, entries in enumerate(ranks):
        if not entries:
            raise ValueError(f"it has nothing of rank {number}")
        dicts = {key: entry for key, entry in entries.items() if entry["type"] in DICTS}
        listed = {(key, str(name)) for key, d in dicts.items() for name in expect(d["keys"], list)}
        for parent, _, name in (key.rpartition("/") for key in entries):
            unlisted = parent in dicts and not listed & {(parent, name), (parent, unquote(name))}
            if unlisted or (parent and parent not in entries):
                raise ValueError(f"{parent!r} of rank {number} does not list its entry {name!r}")
    return ranks


def _require_all_listed(
    parts: Sequence[Entry],
    tensors: Mapping[str, Tensor],
    folder: str,
    files: Mapping[str, FileInfo],
) -> None:
    """Raises if the folder has the bytes of a shard that the manifest does not list."""
    reached: dict[str, int] = {}
    for extent in sorted(
        (extent_of(part, folder, files) for part in parts), key=lambda e: e.offset
    ):
        if extent.offset <= (end := reached.setdefault(extent.file_name, 0)):
            reached[extent.file_name] = max(end, extent.offset + extent.size)
    for path, end in reached.items():
        if end < files[path].size:
            raise ValueError(f"it leaves a gap: nothing lists byte {end:,} of {path}")
    for name in storage.walk(f"{folder}/sharded"):
        shard = _SHARD_FILE.fullmatch(name)
        if shard and (tensor := tensors.get(shard[1])) and f"{folder}/sharded/{name}" not in files:
            # A file within the shape is left over from an earlier snapshot in the same folder.
            starts = zip(map(int, shard.group(2, 3)), tensor.shape, strict=False)
            if any(start >= size for start, size in starts):
                raise ValueError(f"it leaves a gap: nothing lists the shard sharded/{name}")


def _copies(
    key: str, entries: Mapping[int, Entry], folder: str, files: Mapping[str, FileInfo]
) -> list[Tensor]:
    """Returns one tensor from the shards of all ranks, or else the one that each rank saved."""
    if any(entry["type"] == SHARDED for entry in entries.values()):
        shards = [shard for entry in entries.values() for shard in entry["shards"]]
        return [_tensor(key, shards, None, folder, files)]
    copies: list[Tensor] = []
    for rank, entry in entries.items():
        name = f"{key} (rank {rank})" if copies else key
        if entry["type"] == CHUNKED:
            copies.append(_tensor(name, entry["chunks"], counts(entry["shape"]), folder, files))
        elif entry["serializer"] == "buffer_protocol":
            shape = counts(entry["shape"])
            whole = {"offsets": [0] * len(shape), "sizes": shape, "tensor": entry}
            copies.append(_tensor(name, [whole], shape, folder, files))
        else:
            copies.append(opaque(name, extent_of(entry, folder, files)))
    return copies


def _tensor(
    key: str,
    pieces: list[Entry],
    shape: tuple[int, ...] | None,
    folder: str,
    files: Mapping[str, FileInfo],
) -> Tensor:
    dtypes = {text(piece["tensor"]["dtype"]).removeprefix("torch.") for piece in pieces}
    if len(dtypes) != 1:
        raise ValueError(f"{key!r} has no shards, or shards of several dtypes")
    dtype, chunks = dtypes.pop(), []
    for piece in pieces:
        part, sizes = piece["tensor"], counts(piece["sizes"])
        if part["serializer"] != "buffer_protocol":
            raise RefusedError(
                f"The shards of {key!r} in {folder} are not raw bytes. Save them unquantized."
            )
        extent, size = extent_of(part, folder, files), math.prod(sizes) * DTYPE_SIZES[dtype]
        if extent.size < size and not part.get("byte_range"):
            raise truncated(extent.file_name, size)
        if extent.size != size or counts(part["shape"]) != sizes:
            raise ValueError(f"a shard of {key!r} does not fit its bytes in {extent.file_name}")
        chunks.append(Chunk(counts(piece["offsets"]), sizes, extent))
    shape = shape_around(chunks) if shape is None else shape
    return Tensor.of(key, dtype, DTYPE_SIZES[dtype], shape, chunks)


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

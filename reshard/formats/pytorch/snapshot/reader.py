"""Merges the manifests of all ranks into whole tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from reshard import storage
from reshard.containers.parsing import counts, json_object, opaque, parsing, text
from reshard.containers.paths import require_files
from reshard.containers.snapshot import manifest
from reshard.containers.snapshot.manifest import CHUNKED, SHARDED, Entry, extent_of
from reshard.containers.torch.pickled import DTYPE_SIZES
from reshard.errors import RefusedError
from reshard.formats.keyed.finding import KeyedCheckpoint
from reshard.formats.keyed.ranks import find_among_ranks
from reshard.formats.pytorch.snapshot import MARKER
from reshard.model.checkpoint import ReadOptions
from reshard.model.tensor import Chunk, Tensor
from reshard.storage.base import FileInfo, truncated


@dataclass(frozen=True, eq=False, kw_only=True)
class SnapshotCheckpoint(KeyedCheckpoint):
    version: object
    ranks: list[dict[str, Entry]]
    """The entries of each rank, by logical path."""


def read(folder: str, notes: list[str], options: ReadOptions) -> SnapshotCheckpoint:
    marker = f"{folder}/{MARKER}"
    files, data = require_files([marker]), storage.read_file(marker)
    if data.startswith(b"version:"):
        raise RefusedError(f"{marker} is YAML. Take the snapshot again with torchsnapshot 0.1.")
    with parsing(marker, "the manifest of a snapshot"):
        metadata = json_object(data)
        ranks = manifest.by_rank(metadata)
        parts = [
            part
            for rank in ranks
            for entry in rank.values()
            for part in manifest.stored_parts(entry)
        ]
        files |= require_files(storage.inside(folder, text(part["location"])) for part in parts)
        by_key: dict[str, dict[int, Entry]] = {}
        for number, rank in enumerate(ranks):
            for key, entry in rank.items():
                if entry["type"] not in manifest.WITHOUT_BYTES:
                    by_key.setdefault(key, {})[number] = entry
        copies = {key: _copies(key, entries, folder, files) for key, entries in by_key.items()}
        firsts = {key: tensors[0] for key, tensors in copies.items()}
        manifest.require_all_listed(parts, firsts, folder, files)
        record = ranks[0].get(manifest.RECORD_PATH, {}).get("serialized_value")
    pickled = {
        key: f"{key!r} in {folder} is pickled, as a quantized tensor or a subclass is, so its rows "
        "cannot be read. Take the snapshot with a plain tensor or a ShardedTensor there."
        for key, tensor in firsts.items()
        if not tensor.itemsize
    }
    found, spare = find_among_ranks(folder, copies, record, options, notes, pickled)
    return SnapshotCheckpoint(
        format="torchsnapshot",
        files=files,
        version=metadata.get("version"),
        ranks=ranks,
        bookkeeping=spare,
        **found,
    )


def _copies(
    key: str, entries: Mapping[int, Entry], folder: str, files: Mapping[str, FileInfo]
) -> list[Tensor]:
    """One tensor from the shards of all ranks, or else the one that each rank saved."""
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
    if shape is None:
        ends = [map(sum, zip(chunk.start, chunk.shape, strict=True)) for chunk in chunks]
        shape = tuple(map(max, zip(*ends, strict=True)))
    return Tensor.of(key, dtype, DTYPE_SIZES[dtype], shape, chunks)

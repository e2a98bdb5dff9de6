"""The files of PyTorch's HuggingFaceStorageWriter, in which each rank saves its own rows.

They have no index and no whole shapes. Each header says where its tensors begin.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from reshard import storage
from reshard.containers.parsing import counts, json_object, parsing
from reshard.containers.safetensors.header import Entry, Header
from reshard.errors import DamagedError, RefusedError
from reshard.model.output import Copy
from reshard.model.tensor import Chunk, Tensor

OFFSETS = "DCP_SHARDING_INFO"
RANK_FILE = re.compile(r"shard-(?P<rank>\d{1,9})-model-\d+-of-\d+\.safetensors")


def rank_files(path: str) -> tuple[list[str], list[str]]:
    """The names of the files of all ranks beside this one, and a note on them."""
    folder = posixpath.dirname(path)
    found = [match for name in storage.children(folder) if (match := RANK_FILE.fullmatch(name))]
    ranks = {int(match["rank"]) for match in found}
    if len(ranks) < max(ranks):
        absent = next(rank for rank in range(1, max(ranks)) if rank not in ranks)
        raise DamagedError(
            f"{folder} has a file for each rank, but shard-{absent:05} is missing. Copy the "
            "checkpoint again, with all its files."
        )
    if len(ranks) == 1:
        raise RefusedError(
            f"{path} is the first rank's part of a checkpoint, and no other rank's file is beside "
            "it. Put all of them in one folder. If the job had just one rank, copy this file to "
            "model.safetensors."
        )
    note = (
        f"Joined the files of {len(ranks)} ranks in {folder}. They do not say how many ranks the "
        "job had: if it had more, the last rows are missing."
    )
    return sorted(match[0] for match in found), [note]


def placed(path: str, header: Header, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors of a file, with their chunks at the offsets that its header gives."""
    if OFFSETS not in header.metadata:
        return dict(tensors)
    with parsing(path, f"the shard that its {OFFSETS} describes"):
        offsets = json_object(header.metadata[OFFSETS])
        starts = {key: counts(offsets[key]["saved_offsets"]) for key in tensors if key in offsets}
    return dict(tensors) | {
        key: replace(tensors[key], chunks=(replace(tensors[key].chunks[0], start=start),))
        for key, start in starts.items()
        if any(start) and tensors[key].chunks
    }


def require_whole(path: str, tensors: Mapping[str, Tensor]) -> None:
    for key, tensor in tensors.items():
        if tensor.chunks and any(start := tensor.chunks[0].start):
            raise RefusedError(
                f"{path} has only the part of {key!r} that begins at {start}, as its {OFFSETS} "
                "says. Put the files of all ranks in one folder, under the names that they were "
                "saved with."
            )


def join(path: str, held: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    parts: dict[str, list[Tensor]] = {}
    for tensors in held:
        for key, tensor in tensors.items():
            parts.setdefault(key, []).append(tensor)
    with parsing(posixpath.dirname(path), "a set of the files of a job's ranks"):
        return {key: _whole(key, some) for key, some in parts.items()}


def _whole(key: str, parts: list[Tensor]) -> Tensor:
    first = parts[0]
    if any(part.dtype != first.dtype for part in parts):
        raise ValueError(f"the ranks disagree on the dtype of {key!r}")
    chunks: list[Chunk] = [chunk for part in parts for chunk in part.chunks]
    ends = [map(sum, zip(chunk.start, chunk.shape, strict=True)) for chunk in chunks]
    shape = tuple(map(max, zip(*ends, strict=True))) if chunks else first.shape
    return Tensor.of(key, first.dtype, first.itemsize, shape, chunks)


def joined_header(
    headers: Iterable[Header], tensors: Mapping[str, Tensor], removed: Collection[str]
) -> Header:
    """The header of one file that holds each tensor whole."""
    entries: dict[str, Entry] = {}
    metadata: dict[str, str] = {}
    for header in headers:
        metadata |= header.metadata
        entries |= {entry.key: entry for entry in header.entries}
    for key, entry in entries.items():
        tensor = tensors[key]
        if tensor.row_starts is None and key not in removed:
            raise RefusedError(
                f"The ranks share out the columns of {key!r}, so it cannot be copied into one "
                f"file. If it is a matrix of floats, --table NAME={key} joins it."
            )
        data = [Copy(chunk.extent) for chunk in tensor.chunks]
        entries[key] = replace(entry, shape=tensor.shape or entry.shape, data=data)
    return Header(list(entries.values()), metadata)

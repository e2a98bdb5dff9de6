"""The entries of a snapshot's manifest, and checks that none has gone missing.

No entry has the whole shape of a sharded tensor, so its last shards could be lost without a gap.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from reshard import limits, storage
from reshard.containers.parsing import count, counts, expect, text
from reshard.errors import RefusedError
from reshard.formats.keyed.record import RECORD
from reshard.model.tensor import Extent, Tensor
from reshard.storage.base import FileInfo, truncated

Entry = dict[str, Any]
SHARDED, CHUNKED = "ShardedTensor", "ChunkedTensor"
DICTS = ("dict", "OrderedDict")
RECORD_PATH = f"{RECORD}/json"
_PIECES = {SHARDED: "shards", CHUNKED: "chunks"}
WITHOUT_BYTES = (*DICTS, "list", "int", "str", "bool", "bytes", "float")
_SHARD_FILE = re.compile(r"(.*)_(\d{1,18})_(\d{1,18})", re.DOTALL)


def stored_parts(entry: Entry) -> Iterator[Entry]:
    """Those parts of an entry that name a file."""
    if entry["type"] in _PIECES:
        yield from (expect(piece["tensor"], dict) for piece in entry[_PIECES[entry["type"]]])
    elif entry["type"] in ("Tensor", "object"):
        yield entry
    elif entry["type"] not in WITHOUT_BYTES:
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


def by_rank(metadata: Mapping[str, Any]) -> list[dict[str, Entry]]:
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


def require_all_listed(
    parts: Sequence[Entry],
    tensors: Mapping[str, Tensor],
    folder: str,
    files: Mapping[str, FileInfo],
) -> None:
    """The bytes of a shard that the manifest has lost are still in the folder."""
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

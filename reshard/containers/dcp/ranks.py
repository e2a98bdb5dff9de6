"""Joins the metadata that each rank writes for itself under `use_collectives=False`."""

from __future__ import annotations

import re

from reshard import storage
from reshard.containers.dcp.metadata import Item, Metadata, read_metadata
from reshard.containers.torch.pickled import Call
from reshard.errors import DamagedError, listing
from reshard.formats.pytorch.dcp import METADATA, SUFFIX
from reshard.units import MIB

_OF_A_RANK = re.compile(rf"__(\d{{1,6}})(?:(\{METADATA})|_\d+\{SUFFIX})")


def read_all(folder: str) -> tuple[Metadata, list[str]]:
    """The checkpoint as one, and the keys for which the ranks hold different values."""
    names = () if storage.stat(f"{folder}/{METADATA}") else storage.children(folder)
    matches = [match for name in names if (match := _OF_A_RANK.fullmatch(name))]
    if not any(match[2] for match in matches):
        return read_metadata(folder, METADATA), []
    whole, differing = read_metadata(folder, f"__0{METADATA}"), list[str]()
    for rank in range(1, max(int(match[1]) for match in matches) + 1):
        differing += _join(whole, read_metadata(folder, f"__{rank}{METADATA}"))
    # A rank names the tables of which it holds nothing, too.
    if lost := [key for key in whole.paths if key not in whole.described]:
        raise DamagedError(
            f"No rank's files in {folder} hold {listing(lost)}. Copy the checkpoint again, with "
            "the files of all its ranks."
        )
    return whole, list(dict.fromkeys(differing))


def _join(whole: Metadata, part: Metadata) -> list[str]:
    differing = [
        key
        for key in part.described
        if key in whole.described and whole.kinds.get(key) != part.kinds.get(key)
    ]
    fresh = set()
    for place, item in part.items.items():
        first = whole.items.get(place)
        if item.key in differing or (item.key in part.kinds and not item.chunk):
            continue
        if first is None or (item.chunk and not first.chunk):
            whole.items[place] = item
            fresh.add(place)
        elif not _same(first, item):
            differing.append(item.key)
    for key, value in part.described.items():
        if key not in whole.described:
            whole.described[key] = value
            whole.kinds |= {key: part.kinds[key]} if key in part.kinds else {}
        elif key in part.kinds and key not in differing:
            new = [at for at in value.state["chunks"] if (key, _start(at)) in fresh]
            starts = set(map(_start, new))
            listed = whole.described[key].state["chunks"]
            listed[:] = [at for at in listed if _start(at) not in starts] + new
    whole.paths |= part.paths
    whole.files |= part.files
    whole.unknown += part.unknown
    return differing


def _start(chunk: Call) -> tuple[int, ...]:
    return tuple(chunk.state["offsets"].arguments[0])


def _same(first: Item, second: Item) -> bool:
    """Judges copies by their checksums, or else by their first bytes."""
    if first.chunk and second.chunk and first.chunk.extent.checksum:
        ours, theirs = first.chunk, second.chunk
        return (ours.shape, ours.extent.checksum) == (theirs.shape, theirs.extent.checksum)
    starts = {
        storage.read_range(extent.file_name, extent.offset, min(extent.size, MIB))
        for extent in (first.extent, second.extent)
    }
    return len(starts) == 1 and first.extent.size == second.extent.size

"""Finds the files of a safetensors checkpoint, and holds them to their index."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass

from reshard import storage
from reshard.errors import DamagedError
from reshard.formats import series
from reshard.formats.keyed import paths
from reshard.formats.keyed.finding import KeyedCheckpoint, find_tables
from reshard.formats.keyed.parsing import expect, json_object, parsing, text
from reshard.formats.keyed.record import RECORD
from reshard.formats.safetensors import INDEX, INDEX_SUFFIX, SINGLE, SUFFIX
from reshard.formats.safetensors.header import Header, read_header
from reshard.model.checkpoint import ReadOptions
from reshard.model.tensor import Tensor

SHARD = re.compile(r"(.*)-\d+-of-\d+\.safetensors", re.DOTALL)


@dataclass(frozen=True, eq=False, kw_only=True)
class SafetensorsCheckpoint(KeyedCheckpoint):
    headers: Mapping[str, Header]
    """By file name."""
    index: Mapping[str, object] | None
    folder: str | None
    """Set for a Hugging Face folder, whose other files belong with the weights."""


def read(path: str, options: ReadOptions) -> SafetensorsCheckpoint:
    file, notes = _resolve(path)
    folder, name = posixpath.split(file)
    files, index, homes = paths.require_files([file]), None, {}
    if name.endswith(INDEX_SUFFIX):
        with parsing(file, "a safetensors index"):
            index = json_object(storage.read_file(file))
            expect(index.get("metadata", {}), dict)
            homes = {key: text(home) for key, home in expect(index["weight_map"], dict).items()}
    names = [name] if index is None else sorted(set(homes.values()))
    places = {name: storage.inside(folder, name) for name in names}
    files |= paths.require_files(places.values())
    headers: dict[str, Header] = {}
    tensors: dict[str, Tensor] = {}
    for shard, place in places.items():
        headers[shard], held = read_header(place, files[place].size)
        for key in held:
            if key in tensors or homes.get(key, shard) != shard:
                raise _disagreement(file, f"{key!r} is in {shard}, where it does not belong")
        tensors |= held
    for key in sorted(homes.keys() - tensors.keys()):
        raise _disagreement(file, f"{key!r} is not in {homes[key]}")
    records = (h.metadata[RECORD] for h in headers.values() if RECORD in h.metadata)
    return SafetensorsCheckpoint(
        format="safetensors",
        files=files,
        headers=headers,
        index=index,
        folder=folder if name == INDEX or (name == SINGLE and path != file) else None,
        **find_tables(file, tensors, next(records, None), options, notes),
    )


def _disagreement(index: str, fault: str) -> DamagedError:
    return DamagedError(f"{index} does not fit its files: {fault}. Copy the checkpoint again.")


def _resolve(path: str) -> tuple[str, list[str]]:
    """The index, or else the only file."""
    if storage.stat(path):
        shard = SHARD.fullmatch(path)
        if shard and storage.stat(shard[1] + INDEX_SUFFIX):
            return shard[1] + INDEX_SUFFIX, [f"{path} is one shard, so its whole set is read."]
        return path, []
    found = paths.files_ending(path, (SUFFIX, INDEX_SUFFIX))
    # A shard stands for its index, even a missing one: alone it would pass for the whole.
    names = {shard[1] + INDEX_SUFFIX if (shard := SHARD.fullmatch(n)) else n for n in found}
    for name in (INDEX, SINGLE):
        if name in found:
            return f"{path}/{name}", []
    return series.latest(path, sorted([n for n in names if n.endswith(INDEX_SUFFIX)] or names))

"""Opens a Keras file, sharded set, archive or folder as one tree."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from reshard import storage
from reshard.containers import paths, series
from reshard.containers import zip as zips
from reshard.containers.hdf5.reader import read_hdf5
from reshard.containers.hdf5.tree import VARS, Tree
from reshard.containers.parsing import expect, json_object, parsing, text
from reshard.errors import DamagedError, RefusedError
from reshard.formats.keras import ARCHIVE, FORMAT, INDEX, WEIGHTS
from reshard.model.tensor import Extent, Tensor
from reshard.storage.base import FileInfo

MODEL_WEIGHTS, CONFIG, METADATA = f"model{WEIGHTS}", "config.json", "metadata.json"
SHARD = re.compile(r"(?P<stem>.*)_(?P<number>\d{5})\.weights\.h5", re.DOTALL)


@dataclass
class Stored:
    path: str
    files: dict[str, FileInfo]
    tree: Tree
    tensors: dict[str, Tensor]
    notes: list[str] = field(default_factory=list)
    companions: Mapping[str, Extent] = field(default_factory=dict)
    """What a whole model has beside its weights: its config, its metadata and its assets."""
    config: bytes | None = None
    weights: Extent | None = None
    """In an archive, the member whose checksum covers every dataset."""
    shard_bytes: int | None = None
    """In a sharded set, the most that one file holds."""


def shard_name(index: str, number: int) -> str:
    """As Keras names it, which always opens shard 0 under this name."""
    stem = posixpath.basename(index).removesuffix(".json").replace(".weights", "")
    return f"{stem}_{number:05}{WEIGHTS}"


def open_stored(path: str) -> Stored:
    file, notes = _resolve(path)
    if file.endswith(ARCHIVE):
        stored = _open_archive(file)
    elif file.endswith(INDEX):
        stored = _open_set(file)
    else:
        stored = _open_file(file)
    stored.notes += notes
    return stored


def _resolve(path: str) -> tuple[str, list[str]]:
    if storage.stat(path):
        index = _index_of(path)
        return (index, [f"{path} is one shard, so its whole set is read."]) if index else (path, [])
    found = paths.files_ending(path, FORMAT.suffixes)
    if MODEL_WEIGHTS in found:
        return f"{path}/{MODEL_WEIGHTS}", []
    shards = {n for n in found if (m := SHARD.fullmatch(n)) and m["stem"] + INDEX in found}
    names = sorted(set(found) - shards)
    suffix = next(suffix for suffix in FORMAT.suffixes if names[0].endswith(suffix))
    if not all(name.endswith(suffix) for name in names):
        return series.latest(path, names)
    # The 5 of ".h5" would pass for the number in the series.
    stem, _ = series.latest(path, [name.removesuffix(suffix) for name in names])
    return series.chosen(stem + suffix, path)


def _index_of(path: str) -> str | None:
    shard = SHARD.fullmatch(path)
    index = shard["stem"] + INDEX if shard else ""
    listed = index and storage.stat(index) and posixpath.basename(path) in _read_index(index)
    return index if listed else None


def _open_file(path: str) -> Stored:
    files = paths.require_files([path])
    stored = Stored(path, files, *read_hdf5(Extent(path, 0, files[path].size)))
    shard = SHARD.fullmatch(path)
    # Only a set's first shard holds the model's own group, and epochs are counted from 1.
    if shard and (not int(shard["number"]) or VARS not in stored.tree.groups):
        raise RefusedError(
            f"{path} looks like one shard of a set, but {shard['stem']}{INDEX} is missing or does "
            "not list it. Copy the whole set again. If the file is a whole model, rename it."
        )
    folder, name = posixpath.split(path)
    if name == MODEL_WEIGHTS and all(storage.stat(f"{folder}/{n}") for n in (CONFIG, METADATA)):
        # This is what `model.save(folder, zipped=False)` leaves.
        assets = [f"assets/{name}" for name in storage.walk(f"{folder}/assets")]
        places = {name: f"{folder}/{name}" for name in (METADATA, CONFIG, *assets)}
        files |= paths.require_files(places.values())
        stored.companions = {name: Extent(at, 0, files[at].size) for name, at in places.items()}
        stored.config = storage.read_file(places[CONFIG])
    return stored


def _open_archive(path: str) -> Stored:
    files = paths.require_files([path])
    kind, advice = "a Keras archive", "Unzip it into a folder, and name that."
    archive = zips.open_zip(Extent(path, 0, files[path].size), kind, advice)
    with parsing(path, kind):
        members = dict(archive.members)
        weights, config = members.pop(MODEL_WEIGHTS), archive.read(CONFIG)
    tree, tensors = read_hdf5(weights)
    return Stored(path, files, tree, tensors, [], members, config, weights)


def _read_index(index: str) -> dict[str, set[str]]:
    """The groups that have variables in each shard."""
    groups: dict[str, set[str]] = {}
    with parsing(index, "the index of a sharded set of weights"):
        for group, names in expect(
            json_object(storage.read_file(index))["weight_map"], dict
        ).items():
            for name in names if isinstance(names, list) else [names]:
                groups.setdefault(text(name), set()).add(group.strip("/"))
    return groups


def _open_set(index: str) -> Stored:
    folder = posixpath.dirname(index)
    # The first shard has no variables if the first variable alone fills a file.
    listed = {shard_name(index, 0): set[str]()} | _read_index(index)
    places = {storage.inside(folder, name): groups for name, groups in sorted(listed.items())}
    stored = Stored(index, paths.require_files([index, *places]), Tree(), {})
    for place, groups in places.items():
        tree, tensors = read_hdf5(Extent(place, 0, stored.files[place].size))
        held = {posixpath.dirname(path) for path in tensors}
        if held != groups or not stored.tensors.keys().isdisjoint(tensors):
            raise DamagedError(
                f"{index} does not fit its files: {place} holds other variables than it says. "
                "Copy the checkpoint again."
            )
        for path, attributes in tree.groups.items():
            stored.tree.groups[path] = {**stored.tree.groups.get(path, {}), **attributes}
        stored.tree.datasets |= tree.datasets
        stored.tensors |= tensors
        size = sum(dataset.nbytes for dataset in tree.datasets.values())
        stored.shard_bytes = max(stored.shard_bytes or 0, size)
    return stored

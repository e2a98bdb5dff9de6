"""Opens a Keras file, sharded set, archive or folder as one tree."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from reshard import storage
from reshard.containers import paths
from reshard.containers import zip as zips
from reshard.containers.hdf5 import ARCHIVE, INDEX, SUFFIXES, WEIGHTS
from reshard.containers.hdf5.reader import read_hdf5
from reshard.containers.hdf5.tree import VARS, Tree, layer_of, variable_path
from reshard.containers.parsing import expect, json_object, parsing, text
from reshard.containers.weight_index import refuse_lfs_pointer
from reshard.engine.reader import Reader, flat
from reshard.errors import DamagedError, RefusedError
from reshard.model.output import Copy
from reshard.model.tensor import Array, Extent, Tensor, numpy_dtype
from reshard.storage.base import FileInfo
from reshard.units import KIB

MODEL_WEIGHTS, CONFIG, METADATA = f"model{WEIGHTS}", "config.json", "metadata.json"
ASSETS = "assets/"
LEGACY_CONFIG = "model_config"
"""The attribute of the root in which a whole model of the legacy form has its config."""
SHARD = re.compile(r"(?P<stem>.*)_(?P<number>\d{5})\.weights\.h5", re.DOTALL)
_SAMPLE_CELLS = 4096
_VARIABLE = re.compile(r"(?:.*/)?vars/(\d{1,9})", re.DOTALL)


@dataclass
class ModelFiles:
    """The contents of the files of one saved model."""

    path: str
    files: dict[str, FileInfo]
    tree: Tree
    tensors: dict[str, Tensor]
    companions: Mapping[str, Extent] = field(default_factory=dict)
    """What a whole model has beside its weights: its config, its metadata and its assets."""
    config: bytes | None = None
    weights: Extent | None = None
    """In an archive, the member whose checksum covers every dataset."""
    shard_bytes: int | None = None
    """In a sharded set, the most that one file holds."""

    @property
    def assets(self) -> dict[str, Extent]:
        found = self.companions.items()
        return {name.removeprefix(ASSETS): file for name, file in found if name.startswith(ASSETS)}

    def variables(self) -> dict[str, list[Tensor]]:
        """Returns the numbered list of variables of each layer and optimizer, by its path."""
        lists: dict[str, list[Tensor]] = {}
        numbers = {key: int(m[1]) for key in self.tensors if (m := _VARIABLE.fullmatch(key))}
        for key in sorted(numbers, key=lambda key: (layer_of(key), numbers[key])):
            own = lists.setdefault(layer := layer_of(key), [])
            if key != variable_path(layer, len(own)):
                raise DamagedError(
                    f"{self.path} is damaged: a variable of {layer!r} is missing from its numbered "
                    "list. Use another copy of it."
                )
            own.append(self.tensors[key])
        return lists

    def first_rows(self, tensor: Tensor) -> Array:
        """Reads the start of a matrix of numbers, as float64."""
        rows, width = tensor.shape
        rows = min(rows, max(1, _SAMPLE_CELLS // max(1, width)))
        cells = np.empty((rows, width), numpy_dtype(tensor.dtype))
        if isinstance(data := self.tree.datasets[tensor.key].data, Copy):
            with Reader() as reader:
                reader.read([(data.extent, 0, flat(cells))])
        return cells.astype(np.float64)


def shard_name(index: str, number: int) -> str:
    """Returns the name that Keras gives a shard. It always opens shard 0 under this name."""
    stem = posixpath.basename(index).removesuffix(".json").replace(".weights", "")
    return f"{stem}_{number:05}{WEIGHTS}"


def open_model(path: str) -> ModelFiles:
    """Opens what a path stands for: a file, the set of a shard, or the latest file in a folder."""
    file = (_index_of(path) or path) if storage.stat(path) else _latest_in(path)
    if file.endswith(ARCHIVE):
        return _open_archive(file)
    return _open_set(file) if file.endswith(INDEX) else _open_file(file)


def _latest_in(folder: str) -> str:
    found = paths.files_ending(folder, SUFFIXES)
    if MODEL_WEIGHTS in found:
        return f"{folder}/{MODEL_WEIGHTS}"
    shards = {n for n in found if (m := SHARD.fullmatch(n)) and m["stem"] + INDEX in found}
    names = sorted(set(found) - shards)
    suffix = next(suffix for suffix in SUFFIXES if names[0].endswith(suffix))
    if not all(name.endswith(suffix) for name in names):
        return paths.latest_path(folder, names)
    # The 5 of ".h5" would pass for the number in the series.
    return paths.latest_path(folder, [name.removesuffix(suffix) for name in names]) + suffix


def _index_of(path: str) -> str | None:
    """Returns the index that lists a file as a shard, if there is one."""
    shard = SHARD.fullmatch(path)
    index = shard["stem"] + INDEX if shard else ""
    listed = index and storage.stat(index) and posixpath.basename(path) in _read_index(index)
    return index if listed else None


def _whole_file(path: str, files: Mapping[str, FileInfo]) -> Extent:
    # Only a tiny file can be a pointer, so no other costs a further request.
    if files[path].size < KIB:
        refuse_lfs_pointer(path, storage.read_file(path))
    return Extent(path, 0, files[path].size)


def _open_file(path: str) -> ModelFiles:
    files = paths.require_files([path])
    stored = ModelFiles(path, files, *read_hdf5(_whole_file(path, files)))
    shard = SHARD.fullmatch(path)
    # Only a set's first shard holds the model's own group, and epochs are counted from 1.
    if shard and (not int(shard["number"]) or VARS not in stored.tree.groups):
        raise RefusedError(
            f"{path} looks like one shard of a set, but {shard['stem']}{INDEX} is missing or does "
            "not list it. Copy the whole set again. If the file is a whole model, rename it."
        )
    if config := stored.tree.attribute("", LEGACY_CONFIG):
        stored.config = config.encode()
    folder, name = posixpath.split(path)
    if name == MODEL_WEIGHTS and all(storage.stat(f"{folder}/{n}") for n in (CONFIG, METADATA)):
        # This is what `model.save(folder, zipped=False)` leaves.
        assets = [ASSETS + name for name in storage.walk(f"{folder}/assets")]
        places = {name: f"{folder}/{name}" for name in (METADATA, CONFIG, *assets)}
        files |= paths.require_files(places.values())
        stored.companions = {name: Extent(f, 0, files[f].size) for name, f in places.items()}
        stored.config = storage.read_file(places[CONFIG])
    return stored


def _open_archive(path: str) -> ModelFiles:
    files = paths.require_files([path])
    kind, advice = "a Keras archive", "Unzip it into a folder, and name that."
    (archive,) = zips.open_zips([_whole_file(path, files)], kind, advice)
    with parsing(path, kind):
        members = dict(archive.members)
        weights, config = members.pop(MODEL_WEIGHTS), archive.read(CONFIG)
    tree, tensors = read_hdf5(weights)
    return ModelFiles(path, files, tree, tensors, members, config, weights)


def _read_index(index: str) -> dict[str, set[str]]:
    """Returns the groups that have variables in each shard."""
    groups: dict[str, set[str]] = {}
    data = storage.read_file(index)
    refuse_lfs_pointer(index, data)
    with parsing(index, "the index of a sharded set of weights"):
        for group, names in expect(json_object(data)["weight_map"], dict).items():
            for name in names if isinstance(names, list) else [names]:
                groups.setdefault(text(name), set()).add(group.strip("/"))
    return groups


def _open_set(index: str) -> ModelFiles:
    folder = posixpath.dirname(index)
    # The first shard has no variables if the first variable alone fills a file.
    listed = {shard_name(index, 0): set[str]()} | _read_index(index)
    places = {storage.inside(folder, name): groups for name, groups in sorted(listed.items())}
    stored = ModelFiles(index, paths.require_files([index, *places]), Tree(), {})
    for place, groups in places.items():
        tree, tensors = read_hdf5(_whole_file(place, stored.files))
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

"""Writes a tree as one file, as a sharded set, as an archive or as a folder, by the name given."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace

from reshard import storage
from reshard.containers import zip as zips
from reshard.containers.destinations import FileOutput
from reshard.containers.hdf5.files import CONFIG, MODEL_WEIGHTS, SHARD, shard_name
from reshard.containers.hdf5.tree import Tree
from reshard.containers.hdf5.writer import hdf5_parts
from reshard.conventions.keras.config_edits import edited_model_config
from reshard.errors import RefusedError, listing
from reshard.formats.keras import ARCHIVE, INDEX, LEGACY, WEIGHTS
from reshard.formats.keras.placement import Placement
from reshard.formats.keras.reader import KerasCheckpoint
from reshard.model.output import Checksums, Copy, Output, OutputFile, Part, Rows, WriteRequest
from reshard.storage import local
from reshard.units import GIB

SHARD_BYTES = 5 * GIB
Contents = Sequence[bytes | Rows | Copy]


def write(request: WriteRequest) -> Output:
    base = request.base
    assert base is None or isinstance(base, KerasCheckpoint)
    placement = Placement(request, base)
    output = _output(request, base, placement)
    output.table_keys, output.matrix_keys = placement.table_keys, placement.matrix_keys
    output.uses_step = placement.uses_step
    if base and base.stored.weights:
        first, *rest = output.files
        output.files = [replace(first, also_checked=[base.stored.weights]), *rest]
    if base is None:
        request.remarks.warnings.append(
            f"{output.path} holds only the tables, so a model with other weights cannot load it "
            "as it is. --into puts them among the weights that a model saved."
        )
    return output


def _output(request: WriteRequest, base: KerasCheckpoint | None, placement: Placement) -> Output:
    path, tree = request.destination, placement.tree
    name = "" if request.names_folder else posixpath.basename(path)
    is_legacy = bool(base and base.is_legacy)
    if is_legacy != (name.endswith(LEGACY) and not name.endswith(WEIGHTS)):
        endings = ".h5 without .weights" if is_legacy else f"{WEIGHTS}, {INDEX} or {ARCHIVE}"
        raise RefusedError(f"Keras picks its loader by a file's name. End {path} in {endings}.")
    if name.endswith((*LEGACY, INDEX)):
        if base and base.stored.companions:
            left = listing(base.stored.companions, len(base.stored.companions))
            request.remarks.changes.append(f"Left out, since only a {ARCHIVE} has room: {left}.")
        if name.endswith(INDEX):
            return _sharded_set(path, tree, (base and base.stored.shard_bytes) or SHARD_BYTES)
        if (shard := SHARD.fullmatch(name)) and not int(shard["number"]):
            raise RefusedError(f"{path} would pass for one shard of a set. Choose another name.")
        return _File(path, hdf5_parts(tree))
    members = {**_companions(request, base, placement), MODEL_WEIGHTS: hdf5_parts(tree)}
    if name.endswith(ARCHIVE):
        if CONFIG not in members:
            raise RefusedError(
                f"A {ARCHIVE} file holds a model's config, and the source has none. Write a "
                f"{WEIGHTS} file, or pass a {ARCHIVE} file of the model as --into."
            )
        return _File(path, zips.zip_parts(members), checksummed=True)
    if storage.stat(path):
        raise RefusedError(f"{path} is a file. Name a folder, or end it in {WEIGHTS} or {ARCHIVE}.")
    if len(members) == 1:
        return _File(f"{path}/{MODEL_WEIGHTS}", members[MODEL_WEIGHTS])
    return _Files(path, members, MODEL_WEIGHTS)


def _companions(
    request: WriteRequest, base: KerasCheckpoint | None, placement: Placement
) -> dict[str, Contents]:
    if base is None or base.stored.config is None:
        return {}
    companions: dict[str, Contents] = {
        name: [Copy(extent) if extent.size else b""]
        for name, extent in base.stored.companions.items()
    }
    if not request.into:
        companions[CONFIG] = [edited_model_config(base, placement, request)]
    return companions


def _sharded_set(index: str, tree: Tree, limit: int) -> Output:
    """A variable cannot span files, so a larger one has a file to itself."""
    shards, filled = [Tree(dict(tree.groups))], 0
    homes: dict[str, list[str]] = {}
    for path, dataset in tree.datasets.items():
        if filled and filled + dataset.nbytes > limit:
            shards.append(Tree())
            filled = 0
        shards[-1].datasets[path] = dataset
        filled += dataset.nbytes
        names = homes.setdefault(f"/{posixpath.dirname(path)}", [])
        if (name := shard_name(index, len(shards) - 1)) not in names:
            names.append(name)
    total = sum(dataset.nbytes for dataset in tree.datasets.values())
    weight_map = {group: names if names[1:] else names[0] for group, names in homes.items()}
    listed = json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=4)
    files: dict[str, Contents] = {shard_name(index, n): hdf5_parts(s) for n, s in enumerate(shards)}
    folder, name = posixpath.split(index)
    return _Files(folder, files | {name: [listed.encode()]}, name)


class _File(FileOutput):
    def __init__(self, path: str, parts: Sequence[Part], checksummed: bool = False) -> None:
        super().__init__(path)
        self.files = [OutputFile(self.draft, parts, "crc32" if checksummed else None)]


class _Files(Output):
    """Several files that may share a folder with others. The marker is moved into place last."""

    def __init__(self, folder: str, contents: Mapping[str, Contents], marker: str) -> None:
        self.path = self.marker = f"{folder}/{marker}"
        names = sorted(contents, key=lambda name: name == marker)
        self._places = {
            f"{self.work}/draft-{n}": storage.inside(folder, name) for n, name in enumerate(names)
        }
        self.files = list(map(OutputFile, self._places, map(contents.__getitem__, names)))
        self.replaces = [
            path for path, info in storage.stat_all(self._places.values()).items() if info
        ]

    def prepare(self) -> None:
        if storage.stat(self.marker):
            raise RefusedError(
                f"{self.path} is one of several files, which cannot be replaced in one step: a "
                "crash half-way would leave neither checkpoint. Choose a new name."
            )

    def discard(self) -> None:
        """Whatever an unfinished run moved into place is replaced by `commit`."""

    def commit(self, checksums: Checksums) -> None:
        store = storage.store_for(self.path)
        for draft, place in self._places.items():
            if store.renames_folders:
                local.make_folders(posixpath.dirname(place))
            store.move(draft, place)

"""Writes a tree as one file, a sharded set, an archive or a folder.

h5py lays out each file with its datasets left hollow, and the engine fills them.
"""

from __future__ import annotations

import io
import json
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from reshard import storage
from reshard.containers import zip as zips
from reshard.containers.destinations import FileOutput
from reshard.containers.hdf5.files import MODEL_WEIGHTS, SHARD, shard_name
from reshard.containers.hdf5.reader import h5py
from reshard.containers.hdf5.tree import Attributes, Dataset, Tree
from reshard.errors import RefusedError
from reshard.model.output import Checksums, Copy, Output, OutputFile, Part, Rows
from reshard.storage import local
from reshard.units import GIB, KIB, MIB

SHARD_BYTES = 5 * GIB
_PAGE_BYTES = 4 * KIB

Contents = Sequence[bytes | Rows | Copy]


def single_file(path: str, tree: Tree) -> Output:
    if (shard := SHARD.fullmatch(path)) and not int(shard["number"]):
        raise RefusedError(f"{path} would pass for one shard of a set. Choose another name.")
    return _OneFile(path, hdf5_parts(tree))


def archive(path: str, tree: Tree, companions: Mapping[str, Contents]) -> Output:
    members = {**companions, MODEL_WEIGHTS: hdf5_parts(tree)}
    return _OneFile(path, zips.zip_parts(members), checksummed=True)


def unzipped(folder: str, tree: Tree, companions: Mapping[str, Contents]) -> Output:
    if not companions:
        return single_file(f"{folder}/{MODEL_WEIGHTS}", tree)
    return _SeveralFiles(folder, {**companions, MODEL_WEIGHTS: hdf5_parts(tree)}, MODEL_WEIGHTS)


def sharded_set(index: str, tree: Tree, limit: int | None) -> Output:
    """Spreads the datasets over files of `limit` bytes. A larger one has a file to itself."""
    shards, filled = [Tree(dict(tree.groups))], 0
    homes: dict[str, list[str]] = {}
    for path, dataset in tree.datasets.items():
        if filled and filled + dataset.nbytes > (limit or SHARD_BYTES):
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
    return _SeveralFiles(folder, files | {name: [listed.encode()]}, name)


class _OneFile(FileOutput):
    def __init__(self, path: str, parts: Sequence[Part], checksummed: bool = False) -> None:
        super().__init__(path)
        self.files = [OutputFile(self.draft, parts, "crc32" if checksummed else None)]


class _SeveralFiles(Output):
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
        """Does nothing, since `commit` replaces what an unfinished run moved into place."""

    def commit(self, checksums: Checksums) -> None:
        store = storage.store_for(self.path)
        for draft, place in self._places.items():
            if store.renames_folders:
                local.make_folders(posixpath.dirname(place))
            store.move(draft, place)


class _SparseFile(io.RawIOBase):
    """A file in memory that keeps only the pages that are written to, however far apart."""

    def __init__(self) -> None:
        self.size, self._position = 0, 0
        self._pages: dict[int, bytearray] = defaultdict(lambda: bytearray(_PAGE_BYTES))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def write(self, data: Any) -> int:
        for stored, given in self._advance(data):
            stored[:] = given
        self.size = max(self.size, self._position)
        return len(data)

    def readinto(self, buffer: Any) -> int:
        for stored, wanted in self._advance(buffer):
            wanted[:] = stored
        return len(buffer)

    def _advance(self, buffer: Any) -> Iterator[tuple[memoryview, memoryview]]:
        """Moves on by a buffer's length, and pairs each piece of a page with that of the buffer."""
        rest = memoryview(buffer).cast("B")
        while rest:
            page, start = divmod(self._position, _PAGE_BYTES)
            stored = memoryview(self._pages[page])[start : start + len(rest)]
            yield stored, rest[: len(stored)]
            self._position += len(stored)
            rest = rest[len(stored) :]


def hdf5_parts(tree: Tree) -> Contents:
    """Returns the parts of an HDF5 file. It records no times, so a tree always gives the same."""
    layout = _SparseFile()
    hollows: dict[int, Rows | Copy] = {}
    # Large datasets start on a page, where the system writes them fastest.
    with h5py.File(layout, "w", alignment_threshold=MIB, alignment_interval=_PAGE_BYTES) as file:
        for path, attributes in sorted(tree.groups.items()):
            _set_attributes(file.require_group(path or "/"), attributes)
        for path, dataset in tree.datasets.items():
            if dataset.data and dataset.data.size:
                made = _create_hollow(file, path, dataset)
                hollows[made.id.get_offset()] = dataset.data
            else:
                shape, dtype, value = dataset.shape, dataset.dtype, dataset.value
                made = file.create_dataset(path, shape, dtype, value, track_times=False)
            _set_attributes(made, dataset.attributes)
    parts: list[bytes | Rows | Copy] = []
    layout.seek(0)
    for offset, data in sorted(hollows.items()):
        parts += [layout.read(offset - layout.tell()), data]
        layout.seek(offset + data.size)
    parts.append(layout.read(layout.size - layout.tell()))
    return [part for part in parts if part]


def _create_hollow(file: Any, path: str, dataset: Dataset) -> Any:
    """Creates a dataset whose space is reserved at once, and writes nothing there."""
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    properties.set_obj_track_times(False)
    group, _, name = path.rpartition("/")
    kind = h5py.h5t.py_create(dataset.dtype, logical=True)
    space = h5py.h5s.create_simple(dataset.shape)
    parent = file.require_group(group or "/")
    return h5py.Dataset(h5py.h5d.create(parent.id, name.encode(), kind, space, dcpl=properties))


def _set_attributes(owner: Any, attributes: Attributes) -> None:
    for name, (value, dtype) in attributes.items():
        owner.attrs.create(name, value, dtype=dtype)

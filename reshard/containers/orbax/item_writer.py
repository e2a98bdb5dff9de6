"""Writes one changed tree of arrays: its metadata, and its zarr chunks, with OCDBT or without.

New chunks are not compressed, so that the place of every byte is known before the first is written.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from reshard.containers.orbax import aggregated, ocdbt, shardings, zarr
from reshard.containers.orbax.items import ARRAY_METADATA, CHECKSUMS, Item, array_name, sharding_key
from reshard.containers.orbax.step_folders import TREE_METADATA
from reshard.containers.orbax.stored import KIND, Json, TreePath, read_all, read_json, to_json
from reshard.containers.orbax.zarr import ZarrArray
from reshard.containers.parsing import parsing
from reshard.errors import RefusedError
from reshard.model.output import Checksums, Copy, NewTensor, OutputFile, Part, Rows, deal_by_core
from reshard.model.target import Matrix
from reshard.model.tensor import Extent, Memory
from reshard.units import MIB, ceil_div

_FILE_BYTES = 256 * MIB
_MOST_LOCAL_FILES = 16
_SMALLEST_LOCAL_FILE = 32 * MIB

Keyed = tuple[str, Sequence[Part]]


def chunk_rows(matrix: Matrix) -> int:
    """Returns the height of a chunk: one core's rows, or an even part of a large plain table."""
    count = matrix.cores if matrix.topology else max(1, ceil_div(matrix.nbytes, _FILE_BYTES))
    return max(1, ceil_div(matrix.shape[0], count))


class ChunkStore:
    def __init__(self, folder: str, uses_ocdbt: bool, streaming: bool) -> None:
        self.files: list[OutputFile] = []
        self._folder, self._uses_ocdbt, self._streaming = folder, uses_ocdbt, streaming
        self._index: dict[str, bytes | ocdbt.Place] = {}
        self._checksums: dict[str, int] = {}
        self._summed: dict[str, tuple[OutputFile, int]] = {}

    def put(self, key: str, value: bytes) -> None:
        if not {"", ".", ".."}.isdisjoint(key.split("/")) or "\0" in key:
            raise RefusedError(f"Orbax cannot store an array as {key!r}. --rename the table.")
        self._index[key] = value

    def put_chunk(self, key: str, data: Rows | Copy) -> None:
        self._add([(key, [data])])
        self._summed[key] = self.files[-1], 0

    def carry(self, values: Mapping[str, Extent], checksums: Mapping[str, int]) -> None:
        """Copies values as they are stored, compressed or not."""
        self._checksums = {key: crc for key, crc in checksums.items() if key in values}
        batches: list[list[Keyed]] = [[]]
        filled = 0
        for key, extent in values.items():
            if isinstance(extent.file, Memory):
                self._index[key] = read_all([extent])[0]
                continue
            if filled >= _FILE_BYTES:
                batches.append([])
                filled = 0
            batches[-1].append((key, [Copy(extent)]))
            filled += extent.size
        for batch in batches:
            self._add(batch)

    def add_matrices(self, arrays: Mapping[Matrix, tuple[str, ZarrArray]]) -> None:
        stored = [matrix for matrix in arrays if matrix.nbytes]
        cut = [matrix for matrix in stored if chunk_rows(matrix) * matrix.cores < matrix.shape[0]]
        dealt = list(deal_by_core((matrix for matrix in stored if matrix not in cut), whole=True))
        for matrix in cut:
            step, height = chunk_rows(matrix), matrix.shape[0]
            dealt += [
                [Rows(matrix, row, min(row + step, height))] for row in range(0, height, step)
            ]
        if not self._streaming:
            total = sum(matrix.nbytes for matrix in stored)
            count = max(1, min(_MOST_LOCAL_FILES, total // _SMALLEST_LOCAL_FILE))
            dealt = [[rows for some in dealt[n::count] for rows in some] for n in range(count)]
        for some in dealt:
            self._add([_chunk(rows, *arrays[rows.matrix]) for rows in some])

    def _add(self, values: Sequence[Keyed]) -> None:
        if not self._uses_ocdbt:
            for value in values:
                self._add_file(value[0], [value])
        elif values:
            self._add_file(ocdbt.data_file(len(self.files)), values)

    def _add_file(self, name: str, values: Sequence[Keyed]) -> None:
        parts = [part for _, some in values for part in some]
        file = OutputFile(f"{self._folder}/{name}", parts, "crc32c")
        self.files.append(file)
        first = 0
        for key, some in values:
            start, stop = file.offsets[first], file.offsets[first + len(some)]
            if self._uses_ocdbt:
                self._index[key] = (name, start, stop - start)
            if isinstance(some[0], Rows):
                self._summed[key] = file, first
            first += len(some)

    def metadata(self, checksums: Checksums) -> dict[str, bytes]:
        sums = self._checksums | {key: checksums(*part) for key, part in self._summed.items()}
        files = {CHECKSUMS: to_json(sums)} if sums else {}
        if self._uses_ocdbt:
            return files | (ocdbt.encode_index(self._index) if self._index else {})
        return files | {
            key: value for key, value in self._index.items() if isinstance(value, bytes)
        }


def _chunk(rows: Rows, name: str, array: ZarrArray) -> Keyed:
    """Returns a chunk's key and parts. A last chunk that lacks rows is padded to full size."""
    height = array.chunk[0]
    padding = bytes(height * rows.matrix.row_bytes - rows.size)
    key = f"{name}/{array.chunk_key([rows.start // height] + [0] * len(array.shape[1:]))}"
    return key, [rows, padding] if padding else [rows]


@dataclass(frozen=True)
class NewArray:
    shape: tuple[int, ...]
    dtype: str
    data: Matrix | Rows | Copy
    """A matrix has a row for each entry of the first axis, and is cut into chunks."""

    @classmethod
    def of(cls, contents: Matrix | NewTensor) -> NewArray:
        data = contents if isinstance(contents, Matrix) else contents.data
        if isinstance(data, Rows) and data.matrix.shape[:1] == contents.shape[:1]:
            data = data.matrix
        return cls(contents.shape, contents.dtype, data)

    @property
    def chunk(self) -> tuple[int, ...]:
        whole = tuple(max(1, size) for size in self.shape)
        return (chunk_rows(self.data), *whole[1:]) if isinstance(self.data, Matrix) else whole


class ItemEdit:
    def __init__(self, item: Item) -> None:
        self.item = item
        self.leaves = dict(item.leaves)
        self._shardings = dict(item.shardings)
        self._removed: set[TreePath] = set()
        self._arrays: dict[TreePath, NewArray] = {}
        self._groups: dict[TreePath, TreePath] = {}

    def remove(self, paths: Iterable[TreePath]) -> None:
        for path in paths:
            self.leaves.pop(path, None)
            self._shardings.pop(sharding_key(path), None)
            self._removed.add(path)

    def add_leaf(self, path: TreePath, leaf: Json, group: TreePath) -> None:
        """Adds a leaf. The leaves of one `group`, a prefix of their paths, stay together."""
        self.leaves[path], self._groups[path] = leaf, group

    def fill(self, path: TreePath, array: NewArray, sharding: str | None) -> None:
        """Stores an array at a leaf. It loses a sharding that does not divide its shape."""
        self._arrays[path] = array
        old, value = self.item.arrays.get(path), self.leaves[path]["value_metadata"]
        share = shardings.device_shape(array.shape, sharding) if sharding else None
        if sharding and share is not None:
            self._shardings[sharding_key(path)] = sharding
            value = {"value_type": "jax.Array", "write_shape": share}
        elif not (value and old and old.keys and old.tensor.shape == array.shape):
            value = {"value_type": "np.ndarray"}
        described = {"value_metadata": {**value, "skip_deserialize": False}}
        self.leaves[path] = self.leaves[path] | described

    def replace(self, path: TreePath, array: NewArray, sharding: str | None) -> None:
        """Stores an array in place of the tree's own at that path."""
        self.remove([path])
        self.add_leaf(path, self.item.leaves[path], path)
        self.fill(path, array, sharding)

    def move_mesh(self, parent: TreePath, axis: str, devices: int) -> None:
        """Puts those kept arrays of `parent` whose mesh has just this axis on other devices."""
        for path in self.item.arrays.keys() - self._removed:
            old = self.item.sharding(path)
            with parsing(self.item.label(shardings.FILE), KIND):
                on_mesh = path[:-1] == parent and shardings.count_mesh(old, axis)
            if on_mesh:
                self._shardings[sharding_key(path)] = shardings.over_devices(devices, old)

    def aggregate_file(self, old_folder: str, size: int, folder: str) -> OutputFile:
        inline = self.item.inline
        moved = {array_name(path): inline[path] for path in self._removed & inline.keys()}
        parts = aggregated.with_placeholders(f"{old_folder}/{aggregated.FILE}", size, moved)
        return OutputFile(f"{folder}/{aggregated.FILE}", parts)

    def store(self, folder: str, streaming: bool) -> ChunkStore:
        """Lays the kept and the new chunks out over files."""
        item = self.item
        paths = [path for path in item.arrays if path not in self._removed] + [*self._arrays]
        if len(set(map(array_name, paths))) < len(paths):
            raise RefusedError("Two arrays would be stored under one name. --rename a table.")
        removed = (item.arrays[path] for path in self._removed & item.arrays.keys())
        gone = {key for array in removed for key in array.keys}
        store = ChunkStore(folder, item.uses_ocdbt, streaming)
        store.carry({key: v for key, v in item.values.items() if key not in gone}, item.checksums)
        matrices = {}
        for path, new in self._arrays.items():
            name = array_name(path)
            array = zarr.ZarrArray(item.zarr3, new.shape, new.dtype, new.chunk)
            store.put(f"{name}/{zarr.file_name(item.zarr3)}", array.encode())
            if isinstance(new.data, Matrix):
                matrices[new.data] = name, array
            elif new.data.size:
                store.put_chunk(f"{name}/{array.chunk_key([0] * len(new.shape))}", new.data)
        store.add_matrices(matrices)
        return store

    def metadata(self, old_folder: str) -> dict[str, bytes]:
        """Returns the files that describe the tree, by their path below the item's folder."""
        # A tree with the original container types is optional, and would describe the old stacks.
        settings = {k: v for k, v in self.item.settings.items() if k != "value_metadata_tree"}
        leaves = {str(path): self.leaves[path] for path in self._in_order()}
        files = {TREE_METADATA: to_json({"tree_metadata": leaves, **settings})}
        if self._shardings:
            files[shardings.FILE] = to_json(self._shardings)
        for file in sorted(self.item.files):
            if file.startswith(ARRAY_METADATA):
                files[file] = self._array_metadata(f"{old_folder}/{file}")
        return files

    def _in_order(self) -> list[TreePath]:
        """Sorts new leaves in where the old ones were, since Orbax rebuilds lists in that order."""
        places: dict[TreePath, int] = {}
        for place, path in enumerate(self.item.leaves):
            for depth in range(len(path) + 1):
                places.setdefault(path[:depth], place)

        def place_of(path: TreePath) -> int:
            group = self._groups.get(path, path)
            known = (group[:n] for n in range(len(group), 0, -1) if group[:n] in places)
            return places.get(next(known, path), len(self.item.leaves))

        return sorted(self.leaves, key=place_of)

    def _array_metadata(self, file: str) -> bytes:
        stored, gone = read_json(file), set(map(array_name, self._removed))
        with parsing(file, KIND):
            entries = stored["array_metadatas"]
            entries = [e for e in entries if e["array_metadata"]["param_name"] not in gone]
        for path, array in self._arrays.items():
            if sharding_key(path) in self._shardings:
                share = self.leaves[path]["value_metadata"]["write_shape"]
                entry = {"param_name": array_name(path), "write_shape": share}
                shapes = {"chunk_shape": array.chunk, "ext_metadata": None}
                entries.append({"array_metadata": entry | shapes})
        return to_json({**stored, "array_metadatas": entries})

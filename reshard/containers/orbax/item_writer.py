"""The changes to one tree of arrays, and the files of the changed tree."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from reshard.containers.orbax import aggregated, shardings, zarr
from reshard.containers.orbax.chunking import ChunkStore, chunk_rows
from reshard.containers.orbax.items import ARRAY_METADATA, Item, array_name, sharding_key
from reshard.containers.orbax.steps import TREE_METADATA
from reshard.containers.orbax.stored import KIND, Json, TreePath, read_json, to_json
from reshard.containers.parsing import parsing
from reshard.errors import RefusedError
from reshard.model.output import Copy, NewTensor, OutputFile, Rows
from reshard.model.target import Matrix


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

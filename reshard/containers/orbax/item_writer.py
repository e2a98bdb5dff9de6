"""Writes an item again with some leaves exchanged. All others keep their stored bytes."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping

from reshard.containers.orbax import aggregated, items, zarr_metadata
from reshard.containers.orbax.chunking import ChunkStore, chunk_rows
from reshard.containers.orbax.items import Item, array_name, count_devices, count_mesh, sharding_key
from reshard.containers.orbax.steps import TREE_METADATA
from reshard.containers.orbax.stored import Json, Path, parsing, read_json, to_json
from reshard.containers.orbax.zarr_metadata import ZarrArray
from reshard.conventions.jax import trees
from reshard.errors import RefusedError
from reshard.formats.orbax import keras_trees
from reshard.model.output import OutputFile
from reshard.model.target import Matrix
from reshard.storage.base import FileInfo


class ItemEdit:
    def __init__(self, item: Item) -> None:
        self.item = item
        self.leaves = dict(item.leaves)
        self._shardings = dict(item.shardings)
        self._removed: set[Path] = set()
        self._matrices: dict[Path, Matrix] = {}

    def remove(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self.leaves.pop(path, None)
            self._shardings.pop(sharding_key(path), None)
            self._removed.add(path)

    def add(
        self, path: Path, leaf: Json, matrix: Matrix | None = None, sharding: str | None = None
    ) -> None:
        """`sharding` is that of the arrays that were here before."""
        if matrix is None:
            self.leaves[path] = leaf
            return
        self._matrices[path] = matrix
        old = self.item.arrays.get(path)
        if matrix.topology:
            sharding = _sharding(matrix.topology.devices, sharding)
            value = {"value_type": "jax.Array", "write_shape": _device_shape(matrix)}
        elif leaf["value_metadata"] and old and old.keys and old.tensor.shape == matrix.shape:
            value = leaf["value_metadata"]
        else:
            sharding, value = None, {"value_type": "np.ndarray"}
        self.leaves[path] = {**leaf, "value_metadata": {**value, "skip_deserialize": False}}
        if sharding:
            self._shardings[sharding_key(path)] = sharding

    def move_mesh(self, layer: Path, devices: int) -> None:
        """Keras restores with no target, so the layer's other arrays must name the new devices."""
        for path in self.item.arrays.keys() - self._removed:
            old = self.item.sharding(path)
            with parsing(self.item.label(items.SHARDING)):
                on_mesh = path[:-1] == layer and count_mesh(old, keras_trees.MESH_AXIS)
            if on_mesh:
                self._shardings[sharding_key(path)] = _sharding(devices, old)

    def aggregate_file(
        self, old_folder: str, files: Mapping[str, FileInfo], folder: str
    ) -> list[OutputFile]:
        if aggregated.FILE not in self.item.files:
            return []
        old = f"{old_folder}/{aggregated.FILE}"
        moved = {array_name(at): v for at, v in self.item.inline.items() if at in self._removed}
        parts = aggregated.with_placeholders(old, files[old].size, moved)
        return [OutputFile(f"{folder}/{aggregated.FILE}", parts)]

    def store(self, folder: str, streaming: bool) -> ChunkStore:
        item = self.item
        arrays = [path for path in item.arrays if path not in self._removed] + [*self._matrices]
        names = [array_name(path) for path in arrays]
        if len(set(names)) < len(names):
            raise RefusedError("Two arrays would be stored under one name. --rename a table.")
        gone = {key for at in self._removed & item.arrays.keys() for key in item.arrays[at].keys}
        store = ChunkStore(folder, item.uses_ocdbt, streaming)
        store.carry({key: at for key, at in item.values.items() if key not in gone}, item.checksums)
        described = {}
        for path, matrix in self._matrices.items():
            array = ZarrArray(item.zarr3, matrix.shape, matrix.dtype, _chunk_shape(matrix))
            store.put(f"{array_name(path)}/{zarr_metadata.file_name(item.zarr3)}", array.encode())
            described[matrix] = array_name(path), array
        store.add_matrices(described)
        return store

    def metadata(self, old_folder: str | None) -> dict[str, bytes]:
        # A tree with the original container types is optional, and would describe the old stacks.
        settings = {k: v for k, v in self.item.settings.items() if k != "value_metadata_tree"}
        leaves = {str(path): self.leaves[path] for path in self._in_order()}
        files = {TREE_METADATA: to_json({"tree_metadata": leaves, **settings})}
        if self._shardings:
            files[items.SHARDING] = to_json(self._shardings)
        for file in sorted(self.item.files):
            if file.startswith(items.ARRAY_METADATA):
                files[file] = self._array_metadata(f"{old_folder}/{file}")
        return files

    def _in_order(self) -> list[Path]:
        """Orbax rebuilds lists in the order of the leaves, so new ones go where the old were."""
        places: dict[Path, int] = {}
        for place, path in enumerate(self.item.leaves):
            for depth in range(len(path) + 1):
                places.setdefault(path[:depth], place)

        def place_of(path: Path) -> int:
            if path in self.item.leaves and path not in self._removed:
                return places[path]
            stack = trees.stack_of(path)
            known = (stack[:n] for n in range(len(stack), 0, -1) if stack[:n] in places)
            return places.get(next(known, path), len(self.item.leaves))

        return sorted(self.leaves, key=place_of)

    def _array_metadata(self, path: str) -> bytes:
        stored, gone = read_json(path), set(map(array_name, self._removed))
        with parsing(path):
            entries = stored["array_metadatas"]
            entries = [at for at in entries if at["array_metadata"]["param_name"] not in gone]
        for at, matrix in self._matrices.items():
            if sharding_key(at) in self._shardings:
                entry = {"param_name": array_name(at), "write_shape": _device_shape(matrix)}
                shapes = {"chunk_shape": _chunk_shape(matrix), "ext_metadata": None}
                entries.append({"array_metadata": entry | shapes})
        return to_json({**stored, "array_metadatas": entries})


def _device_shape(matrix: Matrix) -> tuple[int, int]:
    return matrix.shape[0] // (matrix.topology.devices if matrix.topology else 1), matrix.shape[1]


def _chunk_shape(matrix: Matrix) -> tuple[int, int]:
    return chunk_rows(matrix), max(1, matrix.shape[1])


def _sharding(devices: int, old: str | None) -> str:
    """Only a restore that is given no target reads this."""
    with parsing(items.SHARDING):
        counted = count_mesh(old, keras_trees.MESH_AXIS) or count_devices(old)
    if old and counted == devices:
        return old
    stored = json.loads(old) if old and counted else {}
    if len(stored.get("axis_names", ())) != 1:
        stored = {"axis_names": ["device"], "partition_spec": ["device", None]}
    stored["device_mesh"] = {"mesh": [{"id": device} for device in range(devices)]}
    return json.dumps({**stored, "sharding_type": "NamedSharding", "shape": [devices]})

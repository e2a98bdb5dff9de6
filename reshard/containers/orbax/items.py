"""An item of a step that holds a tree of arrays."""

from __future__ import annotations

import base64
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field

from reshard.containers.orbax import aggregated, ocdbt, zarr
from reshard.containers.orbax.shardings import FILE as SHARDING
from reshard.containers.orbax.step_folders import TREE_METADATA
from reshard.containers.orbax.stored import KIND, Json, TreePath, damaged, raw_bytes, read_json
from reshard.containers.orbax.zarr import ArrayReader, StoredArray
from reshard.containers.parsing import parsing
from reshard.errors import listing
from reshard.model.tensor import Extent
from reshard.storage.base import FileInfo

STRINGS = "_strings.json"
ARRAY_METADATA = "array_metadatas/"
CHECKSUMS = "_reshard_crc32c"
"""Our file of the chunks' checksums. Orbax keeps none, and ignores it."""
_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")


@dataclass(frozen=True, eq=False)
class Item:
    name: str
    """Its folder. Empty where the step is the tree itself."""
    settings: Json
    """All of its metadata but the leaves."""
    leaves: Mapping[TreePath, Json] = field(default_factory=dict)
    arrays: Mapping[TreePath, StoredArray] = field(default_factory=dict)
    values: Mapping[str, Extent] = field(default_factory=dict)
    """What is stored under each key."""
    shardings: Mapping[str, str] = field(default_factory=dict)
    checksums: Mapping[str, int] = field(default_factory=dict)
    files: frozenset[str] = frozenset()
    """The files that hold all this, relative to the item."""
    filled_chunks: tuple[str, ...] = ()
    """The chunks that are not stored, and so read as the fill value."""
    inline: Mapping[TreePath, aggregated.Value] = field(default_factory=dict)
    """The leaves whose values lie in the aggregate file, and not in zarr."""

    @property
    def uses_ocdbt(self) -> bool:
        return bool(self.settings["use_ocdbt"])

    @property
    def zarr3(self) -> bool:
        return bool(self.settings.get("use_zarr3"))

    def label(self, name: str) -> str:
        """Returns the name of one of its files or arrays as seen from the step."""
        return f"{self.name}/{name}" if self.name else name

    def sharding(self, path: TreePath) -> str | None:
        return self.shardings.get(sharding_key(path))


def array_name(path: TreePath) -> str:
    return ".".join(path)


def sharding_key(path: TreePath) -> str:
    return base64.urlsafe_b64encode(array_name(path).encode()).decode()


def read_item(step: str, name: str, files: Mapping[str, FileInfo]) -> Item:
    """Reads the metadata of one tree. `files` go by their path below the item's folder."""
    folder = f"{step}/{name}".rstrip("/")
    settings, leaves, structure = _read_structure(folder, files)
    inline = {path: value for path, value in structure.items() if value.kind in ("array", "other")}
    shardings = read_json(f"{folder}/{SHARDING}") if SHARDING in files else {}
    checksums = read_json(f"{folder}/{CHECKSUMS}") if CHECKSUMS in files else {}
    uses_ocdbt = settings.setdefault("use_ocdbt", ocdbt.MANIFEST in files)
    zarr3 = bool(settings.get("use_zarr3"))
    with parsing(f"{folder}/{TREE_METADATA}", KIND):
        elsewhere = {
            path: leaf["value_metadata"] for path, leaf in leaves.items() if path not in inline
        }
        typed = {
            path: value for path, value in elsewhere.items() if value["value_type"] in _ARRAY_TYPES
        }
        lost = [array_name(path) for path, value in typed.items() if value["skip_deserialize"]]
    if lost:
        raise damaged(folder, f"{listing(lost)} is missing from its file {aggregated.FILE!r}")
    if not uses_ocdbt:
        values = {key: Extent(f"{folder}/{key}", 0, info.size) for key, info in files.items()}
    else:
        values = ocdbt.read_index(folder, files) if typed or ocdbt.MANIFEST in files else {}
    # A job's own type handler may give its arrays any type name.
    described = f"/{zarr.file_name(zarr3)}"
    paths = [path for path in elsewhere if path in typed or array_name(path) + described in values]
    labels = {
        array_name(path): posixpath.join(name, array_name(path)) for path in (*paths, *inline)
    }
    if len(labels) < len(paths) + len(inline):
        raise damaged(f"{folder}/{TREE_METADATA}", "two of its arrays have one name")
    complete = bool(settings.get("store_array_data_equal_to_fill_value"))
    reader = ArrayReader(folder, values, zarr3, complete, checksums)
    by_name = reader.read({stored: labels[stored] for stored in map(array_name, paths)})
    if not uses_ocdbt:
        values = {key: values[key] for array in by_name.values() for key in array.keys}
    for path, value in inline.items():
        key = labels[array_name(path)]
        tensor = value.tensor(key) if value.cells else raw_bytes(key, value.stored)
        by_name[array_name(path)] = StoredArray(tensor, [])
    own = {key for key in files if key.startswith(ARRAY_METADATA)}
    own |= {TREE_METADATA, SHARDING, CHECKSUMS, *([aggregated.FILE] if structure else [])}
    own |= set(filter(ocdbt.is_part, files) if uses_ocdbt else values)
    arrays = {path: by_name[array_name(path)] for path in leaves if array_name(path) in by_name}
    filled = tuple(reader.filled)
    return Item(
        name, settings, leaves, arrays, values, shardings, checksums, frozenset(own), filled, inline
    )


def _read_structure(
    folder: str, files: Mapping[str, FileInfo]
) -> tuple[Json, dict[TreePath, Json], dict[TreePath, aggregated.Value]]:
    """Returns an item's settings, its leaves, and the values that an older Orbax aggregated."""
    structure, file = {}, f"{folder}/{aggregated.FILE}"
    if aggregated.FILE in files and aggregated.starts_a_tree(file):
        structure = aggregated.read_tree(file, files[aggregated.FILE].size)
    if structure and TREE_METADATA not in files:
        return {}, {path: _leaf_of(value) for path, value in structure.items()}, structure
    settings = read_json(f"{folder}/{TREE_METADATA}")
    with parsing(f"{folder}/{TREE_METADATA}", KIND):
        leaves = _leaves(settings.pop("tree_metadata"))
    return settings, leaves, {path: value for path, value in structure.items() if path in leaves}


def _leaf_of(value: aggregated.Value) -> Json:
    types = {"array": "np.ndarray", "placeholder": "np.ndarray", "other": "scalar"}
    described = {"value_type": types.get(value.kind, value.kind)}
    skipped = {"skip_deserialize": value.kind != "placeholder"}
    return {"key_metadata": value.keys, "value_metadata": described | skipped}


def _leaves(stored: Json) -> dict[TreePath, Json]:
    leaves = {}
    for title, leaf in stored.items():
        path = tuple(str(key["key"]) for key in leaf["key_metadata"])
        if title != str(path):
            raise ValueError(f"its leaf {title} is also called {path}")
        leaves[path] = leaf
    return leaves

"""An item of a step that holds a tree of arrays."""

from __future__ import annotations

import base64
import json
import math
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field

from reshard.formats.orbax import ocdbt
from reshard.formats.orbax.arrays import ArrayReader, StoredArray
from reshard.formats.orbax.steps import TREE_METADATA
from reshard.formats.orbax.stored import Json, parsing, read_json
from reshard.model.tensor import Extent
from reshard.storage.base import FileInfo

SHARDING = "_sharding"
ARRAY_METADATA = "array_metadatas/"
CHECKSUMS = "_reshard_crc32c"
"""Ours, and ignored by Orbax, which keeps no checksum of a chunk."""
_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")

Path = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Item:
    name: str
    """Its folder. Empty where the step is the tree itself."""
    settings: Json
    """All of its metadata but the leaves."""
    leaves: Mapping[Path, Json] = field(default_factory=dict)
    arrays: Mapping[Path, StoredArray] = field(default_factory=dict)
    values: Mapping[str, Extent] = field(default_factory=dict)
    """What is stored under each key."""
    shardings: Mapping[str, str] = field(default_factory=dict)
    checksums: Mapping[str, int] = field(default_factory=dict)
    files: frozenset[str] = frozenset()
    """The files that hold all this, relative to the item."""
    notes: tuple[str, ...] = ()

    @property
    def uses_ocdbt(self) -> bool:
        return bool(self.settings["use_ocdbt"])

    @property
    def zarr3(self) -> bool:
        return bool(self.settings.get("use_zarr3"))

    def label(self, name: str) -> str:
        return f"{self.name}/{name}" if self.name else name

    def sharding(self, path: Path) -> str | None:
        return self.shardings.get(sharding_key(path))


def array_name(path: Path) -> str:
    return ".".join(path)


def sharding_key(path: Path) -> str:
    return base64.urlsafe_b64encode(array_name(path).encode()).decode()


def count_devices(sharding: str | None) -> int | None:
    """Over how many devices the rows of an array were spread, if its sharding says."""
    stored = json.loads(sharding or "{}")
    axes = next(iter(stored.get("partition_spec") or ()), None)
    if not axes:
        return None
    sizes = dict(zip(stored["axis_names"], stored["shape"], strict=True))
    return math.prod(int(sizes[axis]) for axis in ([axes] if isinstance(axes, str) else axes))


def read_item(step: str, name: str, files: Mapping[str, FileInfo]) -> Item:
    """`files` are those below the item's folder, by relative path."""
    folder = f"{step}/{name}".rstrip("/")
    settings = read_json(f"{folder}/{TREE_METADATA}")
    with parsing(f"{folder}/{TREE_METADATA}"):
        leaves = _leaves(settings.pop("tree_metadata"))
        paths = [path for path, leaf in leaves.items() if _is_array(leaf["value_metadata"])]
        labels = {array_name(path): posixpath.join(name, array_name(path)) for path in paths}
        if len(labels) < len(paths):
            raise ValueError("two of its arrays have one name")
    shardings = read_json(f"{folder}/{SHARDING}") if SHARDING in files else {}
    checksums = read_json(f"{folder}/{CHECKSUMS}") if CHECKSUMS in files else {}
    uses_ocdbt = settings.setdefault("use_ocdbt", ocdbt.MANIFEST in files)
    if not uses_ocdbt:
        values = {key: Extent(f"{folder}/{key}", 0, info.size) for key, info in files.items()}
    else:
        values = ocdbt.read_index(folder, files) if paths or ocdbt.MANIFEST in files else {}
    complete = bool(settings.get("store_array_data_equal_to_fill_value"))
    reader = ArrayReader(folder, values, bool(settings.get("use_zarr3")), complete, checksums)
    by_name = reader.read(labels)
    if not uses_ocdbt:
        values = {key: values[key] for array in by_name.values() for key in array.keys}
    own = {key for key in files if key.startswith(ARRAY_METADATA)}
    own |= {TREE_METADATA, SHARDING, CHECKSUMS}
    own |= set(filter(ocdbt.is_part, files) if uses_ocdbt else values)
    arrays = {path: by_name[array_name(path)] for path in paths}
    notes = tuple(
        f"{len(reader.filled):,} chunks, such as {chunk}, are not stored and read as zeros. Older "
        "Orbax leaves out chunks of zeros, so a lost one would look the same."
        for chunk in reader.filled[:1]
    )
    return Item(name, settings, leaves, arrays, values, shardings, checksums, frozenset(own), notes)


def _leaves(stored: Json) -> dict[Path, Json]:
    leaves = {}
    for title, leaf in stored.items():
        path = tuple(str(key["key"]) for key in leaf["key_metadata"])
        if title != str(path):
            raise ValueError(f"its leaf {title} is also called {path}")
        leaves[path] = leaf
    return leaves


def _is_array(value: Json) -> bool:
    return value["value_type"] in _ARRAY_TYPES and not value["skip_deserialize"]

"""Reads the metadata of one step: its trees, and its other files as plain bytes."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from reshard import limits, storage
from reshard.containers.orbax import aggregated, ocdbt, step_folders
from reshard.containers.orbax.items import Item, read_item
from reshard.containers.orbax.step_folders import PROTO_FILE, SPEC_ITEM, STEP_METADATA
from reshard.containers.orbax.stored import KIND, Json, TreePath, damaged, raw_bytes, read_json
from reshard.containers.parsing import parsing
from reshard.model.tensor import Extent, Tensor
from reshard.storage.base import FileInfo

_TREE_HANDLERS = ("StandardCheckpointHandler", "PyTreeCheckpointHandler", ".PyTreeHandler")


@dataclass(frozen=True, eq=False)
class StoredStep:
    path: str
    files: Mapping[str, FileInfo]
    """Every file, by its path below the step."""
    metadata: Json
    items: Mapping[str, Item]
    """The items that are trees of arrays, by name."""
    missing_items: Sequence[str]
    """People delete items to save room, and Orbax restores those that remain."""

    @cached_property
    def places(self) -> dict[str, tuple[Item, TreePath]]:
        """The item and the path of each array, by its key."""
        return {
            array.tensor.key: (item, path)
            for item in self.items.values()
            for path, array in item.arrays.items()
        }

    def read(self, file: str) -> bytes | None:
        """Returns the contents of a small file, if the step has it."""
        return storage.read_file(f"{self.path}/{file}") if file in self.files else None

    def tensors(self) -> dict[str, Tensor]:
        """Returns the arrays, and as plain bytes every other value and file of the job's."""
        tensors: dict[str, Tensor] = {}
        known: set[str] = set()
        for item in self.items.values():
            tensors |= {array.tensor.key: array.tensor for array in item.arrays.values()}
            known |= set(map(item.label, item.files))
            used = {key for array in item.arrays.values() for key in array.keys}
            for key in sorted(item.values.keys() - used):
                tensors[item.label(key)] = raw_bytes(item.label(key), item.values[key])
        for file, info in self.files.items():
            folder, name = posixpath.split(file)
            is_mark = name in (STEP_METADATA, step_folders.COMMIT_FILE) or folder.endswith(
                "descriptor"
            )
            if not (file in known or is_mark or file in step_folders.NOTES):
                tensors[file] = raw_bytes(file, Extent(f"{self.path}/{file}", 0, info.size))
        return tensors


def read_step(path: str) -> StoredStep:
    files = storage.walk(path)
    limits.require(len(files), limits.DATA_FILES, f"Files in {path}")
    metadata = read_json(f"{path}/{STEP_METADATA}") if STEP_METADATA in files else {}
    by_folder: dict[str, dict[str, FileInfo]] = {"": dict(files)}
    for file, info in files.items():
        folder, _, rest = file.partition("/")
        if rest:
            by_folder.setdefault(folder, {})[rest] = info
    with parsing(f"{path}/{STEP_METADATA}", KIND):
        stored = metadata.get("item_handlers") or {}
        handlers = {"": stored} if isinstance(stored, str) else dict(stored)
        trees = {name for name, handler in handlers.items() if handler.endswith(_TREE_HANDLERS)}
    if SPEC_ITEM in by_folder and SPEC_ITEM in handlers and PROTO_FILE not in by_folder[SPEC_ITEM]:
        raise damaged(path, f"{SPEC_ITEM}/{PROTO_FILE} is missing")
    missing = [name for name in handlers if name not in by_folder and name not in files]
    trees -= set(missing)
    for name, inside in by_folder.items():
        aggregate = posixpath.join(path, name, aggregated.FILE)
        is_old = aggregated.FILE in inside and aggregated.starts_a_tree(aggregate)
        if is_old or step_folders.TREE_METADATA in inside or ocdbt.MANIFEST in inside:
            trees.add(name)
    names = [""] if "" in trees else sorted(trees)
    items = {name: read_item(path, name, by_folder.get(name, {})) for name in names}
    return StoredStep(path, files, metadata, items, missing)

"""Writes one step: the trees and small files that change, and all else as the base has it."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from functools import cached_property

from reshard import storage
from reshard.containers.destinations import FolderOutput
from reshard.containers.orbax import aggregated, items, ocdbt, shardings, step_folders, zarr
from reshard.containers.orbax.item_writer import ItemEdit
from reshard.containers.orbax.items import Item
from reshard.containers.orbax.reader import StoredStep
from reshard.containers.orbax.step_folders import COMMIT_FILE, STEP_METADATA
from reshard.containers.orbax.stored import Json, read_json, to_json
from reshard.errors import DamagedError
from reshard.model.output import Checksums, Copy, OutputFile
from reshard.model.tensor import Extent

_HANDLERS = "orbax.checkpoint._src.handlers"
_TREE_HANDLER = f"{_HANDLERS}.standard_checkpoint_handler.StandardCheckpointHandler"
_PROTO_HANDLER = f"{_HANDLERS}.proto_checkpoint_handler.ProtoCheckpointHandler"
_COMMITTED = b"Checkpoint commit was successful"
_MARKS = {STEP_METADATA, COMMIT_FILE, *step_folders.NOTES}
_TREE_FILES = {
    step_folders.TREE_METADATA,
    shardings.FILE,
    items.CHECKSUMS,
    items.STRINGS,
    aggregated.FILE,
}
_TREE_FOLDERS = (items.ARRAY_METADATA, "descriptor/")
_ARRAY_FILES = (zarr.file_name(zarr3=False), zarr.file_name(zarr3=True))


class StepEdit:
    """How a new step differs from `base`. Our notes in the base are never carried over."""

    def __init__(self, base: StoredStep | None) -> None:
        self.base = base
        self.items: dict[str, ItemEdit] = {}
        self.files: dict[str, bytes] = {}
        """Small files to add or replace, by their path below the step."""
        blank: Json = {"metrics": {}, "performance_metrics": {}, "custom_metadata": {}}
        self.metadata = dict(base.metadata) if base and base.metadata else blank

    def of(self, item: Item) -> ItemEdit:
        """Returns the edit of one tree, which is then written anew."""
        if item.name not in self.items:
            self.items[item.name] = ItemEdit(item)
        return self.items[item.name]


class StepOutput(FolderOutput):
    uses_step = True

    def __init__(self, path: str, edit: StepEdit, streaming: bool) -> None:
        # On a disk, older Orbax writes no commit file, and its steps can be replaced too.
        super().__init__(path, COMMIT_FILE if streaming else STEP_METADATA)
        base = edit.base or StoredStep("", {}, {}, {}, ())
        self._base, self._old_files = base, _StepFiles(self.path)
        self._small, self._stores = dict(edit.files), {}
        files, stale = [], set(step_folders.NOTES)
        for tree in edit.items.values():
            item = tree.item
            old, new = (f"{step}/{item.name}".rstrip("/") for step in (base.path, self.draft))
            self._small |= {item.label(name): data for name, data in tree.metadata(old).items()}
            self._stores[item] = tree.store(new, streaming)
            if aggregated.FILE in item.files:
                size = base.files[item.label(aggregated.FILE)].size
                files.append(tree.aggregate_file(old, size, new))
            stale |= set(map(item.label, item.files))
        self._small |= _marks(edit)
        files += [file for store in self._stores.values() for file in store.files]
        for name, info in base.files.items():
            if name not in stale and name not in self._small:
                extent = Extent(f"{base.path}/{name}", 0, info.size)
                files.append(OutputFile(f"{self.draft}/{name}", [Copy(extent)]))
        self.files = files

    def owns(self, name: str) -> bool:
        """Counts the files that come along from the base too, since this run writes them again."""
        return name in self._base.files or self._old_files.owns(name)

    def metadata(self, checksums: Checksums) -> Mapping[str, bytes]:
        files = {
            item.label(name): data
            for item, store in self._stores.items()
            for name, data in store.metadata(checksums).items()
        }
        files |= self._small
        # These say which files the step owns, so a run that is killed among the rest can resume.
        first = (STEP_METADATA, step_folders.TREE_METADATA)
        return {name: files[name] for name in sorted(files, key=lambda n: not n.endswith(first))}


def _marks(edit: StepEdit) -> dict[str, bytes]:
    """Returns the commit files of the step and of its items, and the step's metadata."""
    kept = edit.base.files if edit.base else {}
    handlers = dict.fromkeys(edit.items, _TREE_HANDLER)
    protos = (file for file in edit.files if file.endswith(f"/{step_folders.PROTO_FILE}"))
    handlers |= {posixpath.dirname(file): _PROTO_HANDLER for file in protos}
    old = edit.metadata.get("item_handlers") or {}
    if "" in handlers:
        folders, listed = set(), old or _TREE_HANDLER
    else:
        folders = {*handlers, *(name.partition("/")[0] for name in kept if "/" in name)}
        listed = None if edit.base and not old else handlers | old
    commits = (f"{folder}/{COMMIT_FILE}" for folder in sorted(folders, reverse=True))
    marks = {file: _COMMITTED for file in commits if file not in kept} | {COMMIT_FILE: _COMMITTED}
    return marks | {STEP_METADATA: to_json({**edit.metadata, "item_handlers": listed})}


class _StepFiles:
    """Tells which files in a step's folder are the checkpoint's, which `--overwrite` may delete.

    It goes by their names, since a damaged step must be replaceable too.
    """

    def __init__(self, step: str) -> None:
        self._step = step

    def owns(self, name: str) -> bool:
        item, _, rest = name.partition("/")
        if name in _MARKS or self._is_in_tree("", name):
            return True
        if not rest or not (
            item in self._handlers or f"{item}/{step_folders.TREE_METADATA}" in self._files
        ):
            return False
        if rest in _MARKS or self._is_in_tree(item, rest):
            return True
        if item == step_folders.SPEC_ITEM:
            return rest == step_folders.PROTO_FILE
        # Nothing says which files any other kind of item has.
        return item in self._handlers and not self._is_tree(item)

    @cached_property
    def _files(self) -> set[str]:
        return set(storage.walk(self._step))

    @cached_property
    def _handlers(self) -> dict[str, object]:
        try:
            stored = read_json(f"{self._step}/{step_folders.STEP_METADATA}").get("item_handlers")
        except DamagedError:
            return {step_folders.SPEC_ITEM: None}
        return stored if isinstance(stored, dict) else {}

    def _is_tree(self, item: str) -> bool:
        signs = (step_folders.TREE_METADATA, ocdbt.MANIFEST)
        return any(posixpath.join(item, sign) in self._files for sign in signs)

    def _is_in_tree(self, item: str, name: str) -> bool:
        if not self._is_tree(item):
            return False
        if name in _TREE_FILES or name.startswith(_TREE_FOLDERS) or ocdbt.is_part(name):
            return True
        parts = name.split("/")
        arrays = (posixpath.join(item, *parts[:depth]) for depth in range(1, len(parts)))
        return any(f"{array}/{file}" in self._files for array in arrays for file in _ARRAY_FILES)

"""Which files in a step's folder are the checkpoint's own, which `--overwrite` may delete."""

from __future__ import annotations

import posixpath
from functools import cached_property

from reshard import storage
from reshard.containers.orbax import aggregated, items, ocdbt, steps, zarr_metadata
from reshard.containers.orbax.stored import read_json
from reshard.conventions.jax import spec
from reshard.errors import DamagedError
from reshard.formats.orbax.own_layouts import LAYOUTS

_MARKS = {steps.STEP_METADATA, steps.COMMIT_FILE, LAYOUTS}
_TREE_FILES = {steps.TREE_METADATA, items.SHARDING, items.CHECKSUMS, items.STRINGS, aggregated.FILE}
_TREE_FOLDERS = (items.ARRAY_METADATA, "descriptor/")
_ARRAY_FILES = (zarr_metadata.file_name(zarr3=False), zarr_metadata.file_name(zarr3=True))


class StepFiles:
    """Goes by names and not by reading the step, since a damaged one must be replaceable too."""

    def __init__(self, step: str) -> None:
        self._step = step

    def owns(self, name: str) -> bool:
        item, _, rest = name.partition("/")
        if name in _MARKS or self._is_in_tree("", name):
            return True
        if not rest or not (
            item in self._handlers or f"{item}/{steps.TREE_METADATA}" in self._files
        ):
            return False
        if rest in _MARKS or self._is_in_tree(item, rest):
            return True
        if item == spec.ITEM:
            return rest == spec.FILE
        # Nothing says which files any other kind of item has.
        return item in self._handlers and not self._is_tree(item)

    @cached_property
    def _files(self) -> set[str]:
        return set(storage.walk(self._step))

    @cached_property
    def _handlers(self) -> dict[str, object]:
        try:
            stored = read_json(f"{self._step}/{steps.STEP_METADATA}").get("item_handlers")
        except DamagedError:
            return {spec.ITEM: None}
        return stored if isinstance(stored, dict) else {}

    def _is_tree(self, item: str) -> bool:
        signs = (steps.TREE_METADATA, ocdbt.MANIFEST)
        return any(posixpath.join(item, sign) in self._files for sign in signs)

    def _is_in_tree(self, item: str, name: str) -> bool:
        if not self._is_tree(item):
            return False
        if name in _TREE_FILES or name.startswith(_TREE_FOLDERS) or ocdbt.is_part(name):
            return True
        parts = name.split("/")
        arrays = (posixpath.join(item, *parts[:depth]) for depth in range(1, len(parts)))
        return any(f"{array}/{file}" in self._files for array in arrays for file in _ARRAY_FILES)

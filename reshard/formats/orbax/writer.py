"""Writes one step into a manager's folder: new stacks, a spec to match, and all else as it was."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping

from reshard import storage
from reshard.containers.destinations import FolderOutput
from reshard.containers.orbax import steps
from reshard.containers.orbax.ownership import StepFiles
from reshard.containers.orbax.steps import COMMIT_FILE, STEP_METADATA
from reshard.containers.orbax.stored import Json, to_json
from reshard.errors import RefusedError
from reshard.formats.orbax.own_layouts import LAYOUTS
from reshard.formats.orbax.placement import Placement
from reshard.formats.orbax.reader import StepCheckpoint
from reshard.formats.orbax.write_spec import keras_config, own_layouts, spec_files
from reshard.model.output import Checksums, Copy, OutputFile, WriteRequest
from reshard.model.tensor import Extent

_HANDLERS = "orbax.checkpoint._src.handlers"
_TREE_HANDLER = f"{_HANDLERS}.standard_checkpoint_handler.StandardCheckpointHandler"
_PROTO_HANDLER = f"{_HANDLERS}.proto_checkpoint_handler.ProtoCheckpointHandler"
_COMMITTED = b"Checkpoint commit was successful"


class StepOutput(FolderOutput):
    uses_step = True

    def __init__(self, request: WriteRequest) -> None:
        base = request.base
        assert base is None or isinstance(base, StepCheckpoint)
        # On a disk, older Orbax writes no commit file, and its steps can be replaced too.
        super().__init__(_step_path(request), COMMIT_FILE if request.streaming else STEP_METADATA)
        placement = Placement(request, base)
        self.table_keys, self.slot_keys = placement.table_keys, placement.slot_keys
        specs, described = spec_files(request, base, placement)
        self.uses_id_limits = bool(described & placement.stacks.keys())
        small = specs | own_layouts(base, placement, described)
        small |= keras_config(request, base, placement)
        self._stores, stale, self.files = {}, {LAYOUTS}, []
        for edit in placement.edits.values():
            item = edit.item
            old_folder = f"{base.path}/{item.name}".rstrip("/") if base else None
            small |= {item.label(name): data for name, data in edit.metadata(old_folder).items()}
            folder = f"{self.draft}/{item.name}".rstrip("/")
            self._stores[item] = edit.store(folder, request.streaming)
            if base and old_folder:
                self.files += edit.aggregate_file(old_folder, base.files, folder)
            stale |= set(map(item.label, item.files))
        handlers = dict.fromkeys(placement.edits, _TREE_HANDLER)
        handlers |= {posixpath.dirname(file): _PROTO_HANDLER for file in specs}
        kept = {path[len(base.path) + 1 :]: path for path in base.files} if base else {}
        self._carried, self._old_files = kept.keys(), StepFiles(self.path)
        folders = {"", *handlers, *(name.partition("/")[0] for name in kept if "/" in name)}
        for folder in sorted(folders if "" not in handlers else {""}, reverse=True):
            if not folder or f"{folder}/{COMMIT_FILE}" not in kept:
                small[posixpath.join(folder, COMMIT_FILE)] = _COMMITTED
        self._small = small | {STEP_METADATA: _step_metadata(base, handlers)}
        self.files += [file for store in self._stores.values() for file in store.files]
        self.files += [
            OutputFile(f"{self.draft}/{name}", [Copy(Extent(path, 0, base.files[path].size))])
            for name, path in kept.items()
            if base and name not in stale and name not in self._small
        ]

    def owns(self, name: str) -> bool:
        """A file that came along from the source counts too, since this run writes it again."""
        return name in self._carried or self._old_files.owns(name)

    def metadata(self, checksums: Checksums) -> Mapping[str, bytes]:
        files = {
            item.label(name): data
            for item, store in self._stores.items()
            for name, data in store.metadata(checksums).items()
        }
        return files | self._small


def _step_path(request: WriteRequest) -> str:
    folder = request.destination
    origins = (at.path for at in (request.base, request.source) if isinstance(at, StepCheckpoint))
    name = next(filter(steps.split_name, map(posixpath.basename, origins)), "0")
    prefix, number = (steps.split_name(name) or ("", 0))[0], request.step
    digits = name.removeprefix(prefix)
    name = f"{prefix}{number:0{len(digits) if digits.startswith('0') else 0}}"
    if steps.is_step(folder):
        raise RefusedError(
            f"{folder} is a step. Name the manager's folder that the new step goes into."
        )
    if storage.stat(folder):
        raise RefusedError(f"{folder} is a file, and Orbax steps go into a folder.")
    for latest in steps.numbered(folder)[:1]:
        if (steps.split_name(latest) or ("", 0))[1] > number:
            request.remarks.warnings.append(
                f"{folder} holds the later step {latest}, so a job would resume from that and not "
                f"from {name}. --step chooses the number."
            )
    return f"{folder}/{name}"


def _step_metadata(base: StepCheckpoint | None, handlers: dict[str, str]) -> bytes:
    blank: Json = {"metrics": {}, "performance_metrics": {}, "custom_metadata": {}}
    stored = base.metadata if base and base.metadata else blank
    old = stored.get("item_handlers") or {}
    if "" in handlers:
        return to_json({**stored, "item_handlers": old or _TREE_HANDLER})
    if base and not old:
        return to_json({**stored, "item_handlers": None})
    return to_json({**stored, "item_handlers": handlers | old})

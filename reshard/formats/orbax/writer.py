"""Writes one step into a manager's folder: new stacks, a spec to match, and all else as it was."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from dataclasses import replace

from google.protobuf import text_format

from reshard import storage
from reshard.errors import RefusedError
from reshard.formats.destinations import FolderOutput
from reshard.formats.orbax import spec, steps
from reshard.formats.orbax.descriptions import LAYOUTS
from reshard.formats.orbax.history import History
from reshard.formats.orbax.placement import Placement
from reshard.formats.orbax.reader import StepCheckpoint
from reshard.formats.orbax.spec_writer import describe_stacks
from reshard.formats.orbax.steps import COMMIT_FILE, STEP_METADATA
from reshard.formats.orbax.stored import Json, to_json
from reshard.layout.file import format_layouts
from reshard.layout.topology import Topology
from reshard.model.output import Checksums, Copy, OutputFile, WriteRequest
from reshard.model.tensor import Extent
from reshard.protos.embedding_spec_pb2 import EmbeddingSpec, StackSpec

_HANDLERS = "orbax.checkpoint._src.handlers"
_TREE_HANDLER = f"{_HANDLERS}.standard_checkpoint_handler.StandardCheckpointHandler"
_PROTO_HANDLER = f"{_HANDLERS}.proto_checkpoint_handler.ProtoCheckpointHandler"
_COMMITTED = b"Checkpoint commit was successful"


class StepOutput(FolderOutput):
    def __init__(self, request: WriteRequest) -> None:
        base = request.base
        assert base is None or isinstance(base, StepCheckpoint)
        # On a disk, older Orbax writes no commit file, and its steps can be replaced too.
        super().__init__(_step_path(request), COMMIT_FILE if request.streaming else STEP_METADATA)
        placement = Placement(request, base)
        self.table_keys = placement.table_keys
        specs, described = _specs(request, base, placement)
        small = specs | _own_layouts(base, placement, described)
        self._stores, stale = {}, {LAYOUTS}
        for edit in placement.edits.values():
            item = edit.item
            old_folder = f"{base.path}/{item.name}".rstrip("/") if base else None
            small |= {item.label(name): data for name, data in edit.metadata(old_folder).items()}
            folder = f"{self.draft}/{item.name}".rstrip("/")
            self._stores[item] = edit.store(folder, request.streaming)
            stale |= set(map(item.label, item.files))
        handlers = dict.fromkeys(placement.edits, _TREE_HANDLER)
        handlers |= {posixpath.dirname(file): _PROTO_HANDLER for file in specs}
        kept = {path[len(base.path) + 1 :]: path for path in base.files} if base else {}
        folders = {"", *handlers, *(name.partition("/")[0] for name in kept if "/" in name)}
        for folder in sorted(folders if "" not in handlers else {""}, reverse=True):
            if not folder or f"{folder}/{COMMIT_FILE}" not in kept:
                small[posixpath.join(folder, COMMIT_FILE)] = _COMMITTED
        self._small = small | {STEP_METADATA: _step_metadata(base, handlers)}
        self.files = [file for store in self._stores.values() for file in store.files]
        self.files += [
            OutputFile(f"{self.draft}/{name}", [Copy(Extent(path, 0, base.files[path].size))])
            for name, path in kept.items()
            if base and name not in stale and name not in self._small
        ]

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
    prefix, number = steps.split_name(name) or ("", 0)
    if request.step is not None:
        digits = name.removeprefix(prefix)
        number, width = request.step, len(digits) if digits.startswith("0") else 0
        name = f"{prefix}{number:0{width}}"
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


def _specs(
    request: WriteRequest, base: StepCheckpoint | None, placement: Placement
) -> tuple[dict[str, bytes], set[str]]:
    """The spec files that change, and the new embeddings that a spec describes."""
    old = {name: at for name, at in base.descriptions.items() if at.spec_file} if base else {}
    if request.into:
        return {}, set(old)
    history, described = History(request.source), set()
    files: dict[str, dict[str, StackSpec]] = {}
    for file in {old[name].spec_file or "" for name in placement.left if name in old}:
        assert base
        gone = {s.stack_name for name in placement.left if name in old for s in old[name].specs}
        gone -= {s.stack_name for n in old.keys() - placement.left for s in old[n].specs}
        stacks = base.spec_files[file].stacked_table_specs
        files[file] = {stack.stack_name: stack for stack in stacks if stack.stack_name not in gone}
    for number, (embedding, new) in enumerate(placement.stacks.items()):
        homes = [t.source.embedding for stack in new for t, _ in stack.members if t.source]
        target = next((old[name].spec_file for name in (embedding, *homes) if name in old), None)
        if base is None:
            target = f"{spec.ITEM}{f'_{number + 1}' if number else ''}/{spec.FILE}"
        for stack in describe_stacks(new, history) if target else ():
            described.add(embedding)
            if files.setdefault(target or "", {}).setdefault(stack.stack_name, stack) != stack:
                raise RefusedError(
                    f"{target} would describe stack {stack.stack_name!r} in two ways, since "
                    f"{embedding!r} shares it with another embedding. Convert both alike."
                )
    for file in (file for file, stacks in files.items() if not stacks):
        raise RefusedError(f"No table would be left for {file} to describe.")
    messages = {file: EmbeddingSpec(stacked_table_specs=at.values()) for file, at in files.items()}
    return {f: text_format.MessageToString(m).encode() for f, m in messages.items()}, described


def _own_layouts(
    base: StepCheckpoint | None, placement: Placement, described: set[str]
) -> dict[str, bytes]:
    """Needed where there is no spec, or where it could be taken for another embedding's."""
    kept = base.descriptions.keys() - placement.left if base else ()
    layouts = {name: base.descriptions[name].layouts for name in sorted(kept) if base}
    layouts |= {n: [at for s in new for at in s.layouts] for n, new in placement.stacks.items()}
    if not layouts or (len(layouts) == 1 and layouts.keys() <= described):
        return {}
    on_cores = {
        name: [replace(at, topology=at.topology or Topology(1, 1)) for at in group]
        for name, group in layouts.items()
    }
    # With a second entry, even a single embedding is named in the file.
    return {LAYOUTS: format_layouts({**on_cores, "": []})}


def _step_metadata(base: StepCheckpoint | None, handlers: dict[str, str]) -> bytes:
    blank: Json = {"metrics": {}, "performance_metrics": {}, "custom_metadata": {}}
    stored = base.metadata if base and base.metadata else blank
    old = stored.get("item_handlers") or {}
    if "" in handlers:
        return to_json({**stored, "item_handlers": old or _TREE_HANDLER})
    if base and not old:
        return to_json({**stored, "item_handlers": None})
    return to_json({**stored, "item_handlers": handlers | old})

"""Reads one step: its items, its embeddings, and whatever else it holds."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from reshard import limits, storage
from reshard.errors import DamagedError, RefusedError, listing
from reshard.formats.orbax import items as tree_items
from reshard.formats.orbax import ocdbt, spec, steps
from reshard.formats.orbax.find_layouts import LAYOUTS, Describer, Description
from reshard.formats.orbax.items import Item
from reshard.formats.orbax.stored import Json, damaged, opaque, parsing, read_json
from reshard.formats.orbax.trees import Home, find_homes
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Checkpoint, ReadOptions, Table
from reshard.model.tensor import Extent, Tensor
from reshard.protos.embedding_spec_pb2 import EmbeddingSpec
from reshard.storage.base import FileInfo

_TREE_HANDLERS = ("StandardCheckpointHandler", "PyTreeCheckpointHandler")
_BOOKKEEPING = (steps.STEP_METADATA, steps.COMMIT_FILE, LAYOUTS)


@dataclass(frozen=True, eq=False, kw_only=True)
class StepCheckpoint(Checkpoint):
    metadata: Json
    items: Mapping[str, Item]
    homes: Mapping[str, Home]
    descriptions: Mapping[str, Description]
    """By embedding, as `homes` is. An embedding that cannot be read has none."""
    spec_files: Mapping[str, EmbeddingSpec]


def read(path: str, options: ReadOptions) -> StepCheckpoint:
    step, note = steps.resolve(path)
    files = storage.walk(step)
    limits.require(len(files), limits.DATA_FILES, f"Files in {step}")
    metadata = read_json(f"{step}/{steps.STEP_METADATA}") if steps.STEP_METADATA in files else {}
    items = _read_items(step, files, metadata)
    notes = [*filter(None, [note]), *(note for item in items.values() for note in item.notes)]
    candidates = (file for file in files if file.partition("/")[2] == spec.FILE)
    parsed = {file: spec.read_spec(f"{step}/{file}", notes) for file in candidates}
    spec_files = {file: found for file, found in parsed.items() if found is not None}
    describer = Describer(step, dict(spec_files), _own_layouts(step, files), options, notes)
    homes = find_homes(items.values())
    descriptions = {n: d for n, home in homes.items() if (d := describer.describe(n, home))}
    _require_specs_fit(step, spec_files, homes, descriptions)
    try:
        tables = [
            Table(name, layout, homes[name].stacks[layout.stack])
            for name, description in descriptions.items()
            for layout in description.layouts
        ]
    except DamagedError as error:
        raise DamagedError(f"{step}: {error}") from error
    used = {tensor.key for table in tables for tensor in table.all_tensors}
    others = _all_tensors(step, files, items, spec_files)
    others = {key: tensor for key, tensor in others.items() if key not in used}
    plain = {name: key for name, key in options.tables.items() if key not in used}
    for name, tensor in replace(options, tables=plain).find_tables(others, ".value").items():
        tables.append(Table.from_tensor(name, tensor))
        others.pop(tensor.key, None)
    return StepCheckpoint(
        format="orbax",
        path=step,
        tables=tables,
        others=others,
        files={f"{step}/{file}": info for file, info in files.items()},
        notes=notes,
        obstacles=describer.obstacles,
        used_given_layouts=describer.used_given_layouts,
        knows_devices=all(description.knows_devices for description in descriptions.values()),
        metadata=metadata,
        items=items,
        homes=homes,
        descriptions=descriptions,
        spec_files=spec_files,
    )


def _read_items(step: str, files: Mapping[str, FileInfo], metadata: Json) -> dict[str, Item]:
    by_folder: dict[str, dict[str, FileInfo]] = {"": dict(files)}
    for file, info in files.items():
        folder, _, rest = file.partition("/")
        if rest:
            by_folder.setdefault(folder, {})[rest] = info
    with parsing(f"{step}/{steps.STEP_METADATA}"):
        stored = metadata.get("item_handlers") or {}
        handlers = {"": stored} if isinstance(stored, str) else dict(stored)
        trees = {name for name, handler in handlers.items() if handler.endswith(_TREE_HANDLERS)}
    lost = [name for name in handlers if name not in by_folder]
    lost += [f"{name}/{spec.FILE}" for name in {spec.ITEM} & handlers.keys() - set(lost)]
    if lost := [name for name in lost if name not in files]:
        raise damaged(step, f"{listing(lost)} is missing")
    signs = {steps.TREE_METADATA, ocdbt.MANIFEST}
    trees |= {name for name, inside in by_folder.items() if not signs.isdisjoint(inside)}
    names = [""] if "" in trees else sorted(trees)
    return {name: tree_items.read_item(step, name, by_folder[name]) for name in names}


def _own_layouts(step: str, files: Mapping[str, FileInfo]) -> Mapping[str, Sequence[TableLayout]]:
    if LAYOUTS not in files:
        return {}
    from reshard.layout.file import parse_layouts

    try:
        return parse_layouts(storage.read_file(f"{step}/{LAYOUTS}"), f"{step}/{LAYOUTS}")
    except RefusedError as error:
        raise DamagedError(str(error)) from error


def _require_specs_fit(
    step: str,
    spec_files: Mapping[str, EmbeddingSpec],
    homes: Mapping[str, Home],
    descriptions: Mapping[str, Description],
) -> None:
    """Each stack of a spec is stored, and with the shape that it has there."""
    stored = {
        (stack, tensor.shape[-1:], tensor.nbytes // tensor.itemsize)
        for home in homes.values()
        for stack, slots in home.stacks.items()
        for tensor in slots.values()
    }
    for file, message in spec_files.items():
        used = {s.stack_name for d in descriptions.values() if d.spec_file == file for s in d.specs}
        if not message.stacked_table_specs:
            raise damaged(f"{step}/{file}", "it describes no stack")
        for stack in message.stacked_table_specs:
            name, rows, width = stack.stack_name, stack.stack_vocab_size, stack.stack_embedding_dim
            if name not in used and (name, (width,), rows * width) not in stored:
                cause = (
                    f"it describes a stack {name!r} of shape {(rows, width)}, and none is stored"
                )
                raise damaged(f"{step}/{file}", cause)


def _all_tensors(
    step: str,
    files: Mapping[str, FileInfo],
    items: Mapping[str, Item],
    spec_files: Mapping[str, EmbeddingSpec],
) -> dict[str, Tensor]:
    """The arrays, and as plain bytes every other value and file, such as a JSON item."""
    tensors: dict[str, Tensor] = {}
    known = set(spec_files)
    for item in items.values():
        tensors |= {array.tensor.key: array.tensor for array in item.arrays.values()}
        known |= set(map(item.label, item.files))
        spare = item.values.keys() - {key for array in item.arrays.values() for key in array.keys}
        tensors |= {item.label(k): opaque(item.label(k), item.values[k]) for k in sorted(spare)}
    for file, info in files.items():
        folder, name = posixpath.split(file)
        if not (file in known or name in _BOOKKEEPING or folder.endswith("descriptor")):
            tensors[file] = opaque(file, Extent(f"{step}/{file}", 0, info.size))
    return tensors

"""Each matrix of floats is a table, named after its file unless the folder's record names it."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, replace

from reshard import storage
from reshard.containers.npy.header import read_array
from reshard.containers.parsing import json_object, parsing
from reshard.containers.paths import files_ending, require_files
from reshard.errors import RefusedError
from reshard.formats.keyed import record, runs
from reshard.formats.npy import MARKER, SLOTS, SUFFIX
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import DEFAULT_EMBEDDING, Checkpoint, ReadOptions, Table
from reshard.model.tensor import FLOAT_DTYPES, Tensor

VERSION = 1


@dataclass(frozen=True, eq=False, kw_only=True)
class NpyCheckpoint(Checkpoint):
    loose_tables = True

    paths: Mapping[str, str]
    """The file of each array, by its key: its relative path, less the extension."""


def read(path: str, options: ReadOptions) -> NpyCheckpoint:
    if path.endswith(".npz") and storage.stat(path):
        raise RefusedError(
            f"{path} is a NumPy archive, which is not read. Unzip it into a folder, and name that."
        )
    stored, marker, lone_name = None, f"{path}/{MARKER}", None
    if storage.stat(path):
        lone_name = options.lone_name
        paths = {posixpath.basename(path).removesuffix(SUFFIX): path}
    else:
        slots = [f"{SLOTS}/{name}" for name in files_ending(f"{path}/{SLOTS}", (SUFFIX,))]
        names = sorted([*files_ending(path, (SUFFIX,)), *slots])
        paths = {name.removesuffix(SUFFIX): f"{path}/{name}" for name in names}
        # Only the record says whose a slot is.
        stored = _read_record(marker) if slots or storage.stat(marker) else None
    files = require_files([*paths.values(), *([marker] if stored else [])])
    arrays = {key: read_array(file, files[file].size, key) for key, file in paths.items()}
    tensors = {key: tensor for key, (tensor, _) in arrays.items()}
    tables = {}
    for entry in record.parse(stored, tensors, path):
        held = {slot: tensors[key] for slot, key in entry.keys.items()}
        table = Table.from_tensor(entry.name, held[PARAMETERS])
        tables[held[PARAMETERS].key] = replace(table, embedding=entry.embedding, tensors=held)
    taken = {tensor.key for table in tables.values() for tensor in table.all_tensors}
    for key, tensor in tensors.items():
        spoken_for = key in taken or key in options.keep or key in options.slots.values()
        if _is_matrix(tensor) and not spoken_for:
            tables[key] = Table.from_tensor(lone_name or key, tensor)
    tables = {key: replace(table, plain=False) for key, table in tables.items()}
    for name, tensor in options.find_tables(tensors).items():
        known = tables.get(tensor.key) or Table.from_tensor(name, tensor)
        layout = replace(known.layout, name=name, stack=name)
        tables[tensor.key] = replace(known, embedding=DEFAULT_EMBEDDING, layout=layout, plain=True)
    taken = {tensor.key for table in tables.values() for tensor in table.all_tensors}
    faults = [why for _, why in arrays.values() if why]
    parts = [] if stored else [file for file in paths.values() if runs.numbered_part(file)]
    return NpyCheckpoint(
        format="npy",
        path=path,
        paths=paths,
        files=files,
        tables=sorted(tables.values(), key=lambda table: (table.embedding, table.name)),
        others={key: tensor for key, tensor in tensors.items() if key not in taken},
        notes=runs.part_warning(parts[0]) if parts else [],
        obstacles=[] if tables else faults,
    )


def _is_matrix(tensor: Tensor) -> bool:
    return len(tensor.shape) == 2 and tensor.dtype in FLOAT_DTYPES


def _read_record(path: str) -> str:
    with parsing(path, "the record of a folder of arrays"):
        stored = storage.read_file(path).decode()
        version = json_object(stored)["version"]
    if version != VERSION:
        raise RefusedError(f"{path} has version {version!r}. Upgrade sparsecore-reshard.")
    return stored

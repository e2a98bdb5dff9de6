"""NumPy's arrays: one table in a file, or a folder with a file for each table.

Each matrix of floats is a table, named after its file unless the folder's record names it. Tables
and slots are written in C order, ready for `np.load(mmap_mode="r")`.
"""

from __future__ import annotations

import json
import posixpath
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from reshard import storage
from reshard.containers import runs
from reshard.containers.destinations import FileOutput, FolderOutput
from reshard.containers.npy import array_parts, read_array
from reshard.containers.parsing import json_object, parsing, text
from reshard.containers.paths import files_ending, require_files
from reshard.errors import DamagedError, RefusedError, listing
from reshard.formats.base import Format
from reshard.formats.keyed import record
from reshard.formats.keyed.reading import add_named, flagged_keys, recorded_table
from reshard.formats.keyed.record import Recorded
from reshard.formats.keyed.writing import whole
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import DEFAULT_EMBEDDING, Checkpoint, ReadOptions, Table
from reshard.model.names import Names
from reshard.model.output import (
    Checksums,
    Copy,
    Output,
    OutputFile,
    Part,
    WriteRequest,
    work_folder,
)
from reshard.model.tensor import FLOAT_DTYPES, Extent, Tensor
from reshard.remarks.torch import NAMED_LIKE_PART, SLOTS_UNCLAIMED

SUFFIX = ".npy"
MARKER = "reshard_tables.json"
SLOTS = "slots"
"""The subfolder that keeps slots apart from the tables."""
_VERSION = 1
_KIND = "the record of a folder of arrays"


@dataclass(frozen=True, eq=False, kw_only=True)
class NpyCheckpoint(Checkpoint):
    loose_tables = True

    paths: Mapping[str, str]
    """The file of each array, by its key: its relative path, less the extension."""


class Npy(Format):
    name = "npy"
    suffixes = (SUFFIX,)

    def recognizes(self, path: str) -> bool:
        if storage.stat(path):
            return path.endswith((SUFFIX, ".npz", f"/{MARKER}"))
        if storage.stat(f"{path}/{MARKER}"):
            return True
        # A bucket or a volume shows the files of an unfinished run, which are no checkpoint yet.
        unfinished = (work_folder(path), f"{path}/.reshard")
        return bool(files_ending(path, (SUFFIX,))) and not any(map(storage.is_folder, unfinished))

    def read(self, path: str, options: ReadOptions) -> NpyCheckpoint:
        path = path.removesuffix(f"/{MARKER}")
        paths, marker, is_file = _array_paths(path), f"{path}/{MARKER}", bool(storage.stat(path))
        stored, history = _read_marker(marker) if storage.stat(marker) else (None, None)
        files = require_files([*paths.values(), *([marker] if stored else [])])
        arrays = {key: read_array(file, files[file].size, key) for key, file in paths.items()}
        tensors = {key: tensor for key, (tensor, _) in arrays.items()}
        recorded = record.parse(stored, tensors, path)
        spoken_for = {key for entry in recorded for key in entry.keys.values()}
        spoken_for |= {*options.keep, *flagged_keys(options)}
        free = {key: t for key, t in tensors.items() if _is_matrix(t) and key not in spoken_for}
        recorded += _by_file_name(free, options.lone_name if is_file else None)
        tables = {
            entry.keys[PARAMETERS]: replace(
                recorded_table(entry, tensors, ()), external_slots=frozenset()
            )
            for entry in recorded
        }
        add_named(tables, options.find_tables(tensors))
        taken = {tensor.key for table in tables.values() for tensor in table.all_tensors}
        others = {key: tensor for key, tensor in tensors.items() if key not in taken}
        parts = [] if stored else list(filter(runs.is_numbered_part, paths.values()))
        notes = [NAMED_LIKE_PART(path=parts[0])] if parts else []
        if strays := [k for k in others if k.startswith(f"{SLOTS}/") and k not in spoken_for]:
            notes.append(SLOTS_UNCLAIMED(tensors=strays))
        return NpyCheckpoint(
            format=self.name,
            path=path,
            paths=paths,
            files=files,
            tables=sorted(tables.values(), key=lambda table: (table.embedding, table.name)),
            others=others,
            history=history,
            notes=notes,
            obstacles=[] if tables else [why for _, why in arrays.values() if why],
        )

    def write(self, request: WriteRequest) -> Output:
        if (request.key is not None or request.table_keys) and not request.into:
            raise RefusedError(
                "--key does not apply to npy, whose files are named after the tables."
            )
        for matrix in (matrix for stack in request.stacks for matrix in stack.matrices):
            if matrix.dtype == "bfloat16":
                raise RefusedError(
                    f"Table {matrix.stack!r} would hold bfloat16, which NumPy cannot load. --dtype "
                    "float32 keeps its values exactly, and --drop-slots leaves its slots out."
                )
        if request.destination.endswith(SUFFIX) and not request.names_folder:
            return _File(request)
        return _Folder(request)


FORMAT = Npy()


def _array_paths(path: str) -> dict[str, str]:
    if not storage.stat(path):
        slots = [f"{SLOTS}/{name}" for name in files_ending(f"{path}/{SLOTS}", (SUFFIX,))]
        names = sorted([*files_ending(path, (SUFFIX,)), *slots])
        return {name.removesuffix(SUFFIX): f"{path}/{name}" for name in names}
    if path.endswith(".npz"):
        raise RefusedError(
            f"{path} is a NumPy archive, which is not read. Unzip it into a folder, and name that."
        )
    return {posixpath.basename(path).removesuffix(SUFFIX): path}


def _is_matrix(tensor: Tensor) -> bool:
    return len(tensor.shape) == 2 and tensor.dtype in FLOAT_DTYPES


def _by_file_name(matrices: Mapping[str, Tensor], lone_name: str | None) -> list[Recorded]:
    """Returns the tables that no record lists, each with its files slots/TABLE.SLOT.npy."""
    tables = {key: {PARAMETERS: key} for key in matrices if not key.startswith(f"{SLOTS}/")}
    for key in sorted(matrices.keys() - tables.keys()):
        table, _, slot = key.removeprefix(f"{SLOTS}/").rpartition(".")
        if table in tables and matrices[key].shape == matrices[table].shape:
            tables[table].setdefault(slot, key)
    return [Recorded(DEFAULT_EMBEDDING, lone_name or key, keys) for key, keys in tables.items()]


def _read_marker(path: str) -> tuple[str, str | None]:
    """Returns the record, and the history within it."""
    with parsing(path, _KIND):
        stored = storage.read_file(path).decode()
        fields = json_object(stored)
        if (version := fields["version"]) != _VERSION:
            raise RefusedError(f"{path} has version {version!r}. Upgrade sparsecore-reshard.")
        return stored, text(fields["history"]) if "history" in fields else None


def _other_arrays(request: WriteRequest) -> dict[str, list[Part]]:
    """Returns the files of the result that are neither tables nor slots that it writes, by key."""
    base = request.base
    paths = base.paths.items() if isinstance(base, NpyCheckpoint) else ()
    copied: dict[str, list[Part]] = {
        key: [Copy(Extent(path, 0, base.files[path].size))]
        for key, path in paths
        if base and key not in request.removed
    }
    return copied | {key: array_parts(tensor) for key, tensor in request.put.items()}


class _File(FileOutput):
    def __init__(self, request: WriteRequest) -> None:
        super().__init__(request.destination)
        held = [*(stack.name for stack in request.stacks), *_other_arrays(request)]
        if len(held) > 1:
            raise RefusedError(
                f"{self.path} can hold one array, and not all of {listing(held)}. Name a folder "
                "with --format npy, or choose a table with --only."
            )
        weights, *slots = request.stacks[0].matrices
        if slots:
            raise RefusedError(
                f"{self.path} can hold table {weights.stack!r}, but not its slots. Leave them "
                "behind with --drop-slots, or name a folder with --format npy."
            )
        self.table_keys = {weights.stack: self.path.rpartition("/")[2].removesuffix(SUFFIX)}
        self.files = [OutputFile(self.draft, array_parts(whole(weights)))]


class _Folder(FolderOutput):
    def __init__(self, request: WriteRequest) -> None:
        super().__init__(request.destination, MARKER)
        files, tables = _other_arrays(request), [stack.first for stack in request.stacks]
        old = request.base.tables if request.base else []
        staying = [table for table in old if table not in request.replaced]
        recorded = [Recorded(t.embedding, t.name, _stored_keys(t)) for t in staying]
        names, new = Names(tables), []
        for stack, table in zip(request.stacks, tables, strict=True):
            stem = escaped(names.label(table))
            keys = {PARAMETERS: stem} | {s: f"{SLOTS}/{stem}.{escaped(s)}" for s in table.slots}
            if request.into and table.replaces:
                keys = _stored_keys(table.replaces)
            recorded.append(Recorded(table.embedding, table.name, keys))
            new += [(keys[matrix.slot], array_parts(whole(matrix))) for matrix in stack.matrices]
        # Some file systems take names that differ only in case for one.
        uses = Counter(key.casefold() for key in (*files, *(key for key, _ in new)))
        if twice := [key for key, count in uses.items() if count > 1]:
            raise RefusedError(f"Two arrays would be named {twice[0]!r}. --rename a table.")
        self.matrix_keys = [key for key, _ in new]
        self._names = {key + SUFFIX: parts for key, parts in (files | dict(new)).items()}
        self.files = [OutputFile(f"{self.draft}/{n}", parts) for n, parts in self._names.items()]
        self._record = {"version": _VERSION, "tables": [table.fields() for table in recorded]}
        self._record |= {"history": request.history} if request.history else {}

    def owns(self, name: str) -> bool:
        return name == MARKER or name in self._names or name in self._listed_before

    @cached_property
    def _listed_before(self) -> set[str]:
        try:
            with parsing(self.marker, _KIND):
                tables = json_object(storage.read_file(self.marker))["tables"]
                keys = [key for table in tables for key in dict(table["keys"]).values()]
                return {key + SUFFIX for key in keys}
        except DamagedError:
            return set()

    def metadata(self, checksums: Checksums) -> Mapping[str, bytes]:
        return {MARKER: json.dumps(self._record, indent=2).encode()}


def _stored_keys(table: Table) -> dict[str, str]:
    return {slot: tensor.key for slot, tensor in table.tensors.items()}


def escaped(name: str) -> str:
    """Makes a name safe for a file that is not hidden, on a disk and in a URL."""
    return re.sub(r"^\.|[\x00-\x1f/\\%?#*\[\]]", lambda found: f"%{ord(found[0]):02X}", name)

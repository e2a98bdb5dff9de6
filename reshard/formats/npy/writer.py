"""Writes each table and slot as an array in C order, ready for `np.load(mmap_mode="r")`."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property

from reshard import storage
from reshard.containers.destinations import FileOutput
from reshard.containers.npy.header import header_of
from reshard.containers.parsing import json_object, parsing
from reshard.errors import DamagedError, RefusedError, listing
from reshard.formats.keyed.folders import KeyedFolder
from reshard.formats.npy import MARKER, SLOTS, SUFFIX
from reshard.formats.npy.reader import VERSION, NpyCheckpoint
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.names import Named, Names
from reshard.model.output import Checksums, Copy, Output, OutputFile, Part, Rows, WriteRequest
from reshard.model.target import Matrix
from reshard.model.tensor import Extent


def write(request: WriteRequest) -> Output:
    if request.key is not None and not request.into:
        raise RefusedError("--key does not apply to npy, whose files are named after the tables.")
    if request.destination.endswith(SUFFIX) and not request.names_folder:
        return _File(request)
    return _Folder(request)


def _array(matrix: Matrix) -> list[Part]:
    return [header_of(matrix), Rows(matrix, 0, matrix.shape[0])]


def _staying(request: WriteRequest) -> dict[str, list[Part]]:
    """The files of the base that are copied as they are, by key."""
    if not isinstance(base := request.base, NpyCheckpoint):
        return {}
    removed = request.keys_leaving()
    paths = {key: path for key, path in base.paths.items() if key not in removed}
    return {key: [Copy(Extent(path, 0, base.files[path].size))] for key, path in paths.items()}


class _File(FileOutput):
    def __init__(self, request: WriteRequest) -> None:
        super().__init__(request.destination)
        held = [*(stack.name for stack in request.stacks), *_staying(request)]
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
        self.files = [OutputFile(self.draft, _array(weights))]


class _Folder(KeyedFolder):
    def __init__(self, request: WriteRequest) -> None:
        super().__init__(request.destination, MARKER)
        files, tables = _staying(request), [stack.members[0][0] for stack in request.stacks]
        old = request.base.tables if request.base else []
        self._tables = [_entry(t, _stored_keys(t)) for t in old if t not in request.replaced]
        homes = {(t.embedding, t.name): t for t in request.replaced} if request.into else {}
        names, new = Names(tables), []
        for stack, table in zip(request.stacks, tables, strict=True):
            stem = _escaped(names.label(table))
            keys = {PARAMETERS: stem} | {s: f"{SLOTS}/{stem}.{_escaped(s)}" for s in table.slots}
            if home := homes.get((table.embedding, table.name)):
                keys = _stored_keys(home)
            self._tables.append(_entry(table, keys))
            new += [(keys[matrix.slot], _array(matrix)) for matrix in stack.matrices]
        # Some file systems take names that differ only in case for one.
        uses = Counter(key.casefold() for key in (*files, *(key for key, _ in new)))
        if twice := [key for key, count in uses.items() if count > 1]:
            raise RefusedError(f"Two arrays would be named {twice[0]!r}. --rename a table.")
        self.matrix_keys = [key for key, _ in new]
        self._names = {key + SUFFIX: parts for key, parts in (files | dict(new)).items()}
        self.files = [OutputFile(f"{self.draft}/{n}", parts) for n, parts in self._names.items()]

    def owns(self, name: str) -> bool:
        return name == MARKER or name in self._names or name in self._listed_before

    @cached_property
    def _listed_before(self) -> set[str]:
        try:
            with parsing(self.marker, "the record of a folder of arrays"):
                tables = json_object(storage.read_file(self.marker))["tables"]
                return {key + SUFFIX for table in tables for key in dict(table["keys"]).values()}
        except DamagedError:
            return set()

    def metadata(self, checksums: Checksums) -> Mapping[str, bytes]:
        return {MARKER: json.dumps({"version": VERSION, "tables": self._tables}, indent=2).encode()}


def _stored_keys(table: Table) -> dict[str, str]:
    return {slot: tensor.key for slot, tensor in table.tensors.items()}


def _entry(table: Named, keys: Mapping[str, str]) -> dict[str, object]:
    return {"embedding": table.embedding, "name": table.name, "keys": keys}


def _escaped(name: str) -> str:
    """Safe as the name of a file that is not hidden, on a disk and in a URL."""
    return re.sub(r"^\.|[\x00-\x1f/\\%?#*\[\]]", lambda found: f"%{ord(found[0]):02X}", name)

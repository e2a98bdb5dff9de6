"""Parquet: a table is a column of ids beside a column of vectors, in one file or in a folder.

The engine writes the rows into the work folder, as it would any result, and publishing encodes
them. So checksums, row maps, casts and `--resume` work as they do for every other format.
"""

from __future__ import annotations

import json
import posixpath
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

from reshard import storage
from reshard.containers.destinations import FileOutput, FolderOutput
from reshard.containers.parquet import HISTORY, ID, NOTE, VECTORS, libraries
from reshard.containers.parquet.reading import File, find_files, is_parquet, join
from reshard.containers.parquet.writing import Encoding
from reshard.containers.parsing import expect, json_object, parsing, text
from reshard.containers.paths import files_ending, require_files
from reshard.errors import DamagedError, RefusedError, listing
from reshard.formats.base import Format
from reshard.formats.npy import escaped
from reshard.model.checkpoint import DEFAULT_EMBEDDING, Checkpoint, ReadOptions, Table
from reshard.model.names import Names
from reshard.model.output import Checksums, Output, OutputFile, Rows, WriteRequest, work_folder
from reshard.remarks import Listed, Remark
from reshard.remarks import keys as kinds
from reshard.storage import local

SUFFIX = ".parquet"
MARKER = "_reshard_tables.json"
"""Lists the files of a folder that we wrote. Other readers of Parquet pass over such a name."""
_VERSION = 1
_KIND = "a Parquet export"


class Parquet(Format):
    name = "parquet"
    suffixes = (SUFFIX,)
    stores_keys = True

    def recognizes(self, path: str) -> bool:
        if info := storage.stat(path):
            return is_parquet(path, info.size)
        children = storage.children(path)
        # Hive's partitions are folders such as day=3, and Spark leaves _SUCCESS beside its parts.
        has_parts = "_SUCCESS" in children or any("=" in name for name in children)
        # A bucket or a volume shows the files of an unfinished run, which are no result yet.
        if MARKER in children or storage.is_folder(work_folder(path)) or ".reshard" in children:
            return MARKER in children
        return bool(files_ending(path, (SUFFIX,)) or (has_parts and find_files(path)[0]))

    def read(self, path: str, options: ReadOptions) -> Checkpoint:
        notes: list[Remark] = []
        files = require_files(_paths(path, notes))
        preferred = list(options.tables.values())
        parts: dict[bytes | None, list[File]] = {}
        for name, info in files.items():
            file = File.read(name, info.size, preferred)
            parts.setdefault(file.notes.get(NOTE), []).append(file)
        if None in parts:
            parts = {None: [file for group in parts.values() for file in group]}
        tables = [_table(path, group, note, options, notes) for note, group in parts.items()]
        columns = {file.vector_column for group in parts.values() for file in group}
        if not options.tables_optional and (unknown := set(preferred) - columns):
            raise RefusedError(f"--table: {path} has no column of vectors {listing(unknown)}.")
        with parsing(path, _KIND):
            histories = {file.notes.get(HISTORY, b"").decode() for file in chain(*parts.values())}
        return Checkpoint(
            format=self.name,
            path=path,
            files=files,
            tables=sorted(tables, key=lambda table: (table.embedding, table.name)),
            others={},
            history=(histories.pop() or None) if len(histories) == 1 else None,
            notes=notes,
        )

    def write(self, request: WriteRequest) -> Output:
        libraries()
        for matrix in (stack.matrices[0] for stack in request.stacks):
            if matrix.dtype not in ("float16", "float32", "float64"):
                raise RefusedError(
                    f"Table {matrix.stack!r} would hold {matrix.dtype}, which Parquet does not "
                    "have. Use --dtype float32."
                )
        if request.destination.lower().endswith(SUFFIX) and not request.names_folder:
            return _File(request)
        return _Folder(request)


FORMAT = Parquet()


def _paths(path: str, notes: list[Remark]) -> list[str]:
    if storage.stat(path):
        return [path]
    found, others = find_files(path)
    if others:
        notes.append(kinds.FILES_UNREAD(folder=path, files=Listed(others)))
    listed = _listed(f"{path}/{MARKER}") if storage.stat(f"{path}/{MARKER}") else []
    return [storage.inside(path, name) for name in (*listed, *found)]


def _versioned(data: bytes, path: str) -> Mapping[str, object]:
    fields = json_object(data)
    if (version := fields["version"]) != _VERSION:
        raise RefusedError(f"{path} has version {version!r}. Upgrade sparsecore-reshard.")
    return fields


def _listed(marker: str) -> list[str]:
    with parsing(marker, _KIND):
        return list(map(text, expect(_versioned(storage.read_file(marker), marker)["files"], list)))


def _table(
    path: str, files: list[File], note: bytes | None, options: ReadOptions, notes: list[Remark]
) -> Table:
    """Returns the table of these files. `--table` names it, or else our note, or else the path."""
    first, fields = files[0], dict[str, object]()
    with parsing(first.path, _KIND):
        fields |= _versioned(note, first.path) if note else {}
        embedding = text(fields.get("embedding", DEFAULT_EMBEDDING))
        name = text(fields.get("name", options.lone_name or posixpath.basename(path).split(".")[0]))
    name = next((n for n, column in options.tables.items() if column == first.vector_column), name)
    column = join(files, f"{name}/{first.vector_column}")
    if (first.id_column, first.vector_column) != (ID, VECTORS):
        chosen = {"ids": first.id_column, "vectors": first.vector_column}
        notes.append(kinds.COLUMNS_CHOSEN(table=name, **chosen))
    if first.other_columns:
        notes.append(kinds.COLUMNS_UNREAD(columns=Listed(first.other_columns), path=path))
    if since := fields.get("changed_since"):
        notes.append(kinds.HAS_ONLY_CHANGED(table=name, path=since))
    table = Table.from_tensor(name, column.vectors)
    return replace(table, embedding=embedding, plain=False, keys=column)


def _encodings(request: WriteRequest, work: str) -> tuple[list[Encoding], list[OutputFile]]:
    """Returns an encoding for each table, and the files of plain rows that they start from."""
    encodings, files = [], []
    for number, stack in enumerate(request.stacks):
        table, matrix, path = stack.first, stack.matrices[0], f"{work}/rows-{number}"
        note = {"version": _VERSION, "embedding": table.embedding, "name": table.name}
        note |= {"changed_since": request.changed_since} if request.changed_since else {}
        keys = table.rekeying.keys if table.rekeying else None
        notes = {NOTE: json.dumps(note).encode(), HISTORY: (request.history or "").encode()}
        encodings.append(Encoding(path, matrix.shape, matrix.dtype, keys, notes))
        files.append(OutputFile(path, [Rows(matrix, 0, matrix.shape[0])], is_read_again=True))
    return encodings, files


class _File(FileOutput):
    def __init__(self, request: WriteRequest) -> None:
        super().__init__(request.destination)
        if len(request.stacks) > 1:
            raise RefusedError(
                f"{self.path} can hold one table, and not all of "
                f"{listing(stack.name for stack in request.stacks)}. Name a folder with --format "
                "parquet, or choose a table with --only."
            )
        (self._encoding,), self.files = _encodings(request, self.work)
        self._memory = request.memory

    def commit(self, checksums: Checksums) -> None:
        self._encoding.write(self.draft, self._memory)
        local.copy_access(self.path, self.draft)
        super().commit(checksums)


class _Folder(FolderOutput):
    def __init__(self, request: WriteRequest) -> None:
        super().__init__(request.destination, MARKER)
        self._encodings, self.files = _encodings(request, self.work)
        tables = [stack.first for stack in request.stacks]
        self._names = [escaped(label) + SUFFIX for label in map(Names(tables).label, tables)]
        self._memory = request.memory
        # Some file systems take names that differ only in case for one.
        if twice := [n for n, uses in Counter(map(str.casefold, self._names)).items() if uses > 1]:
            raise RefusedError(f"Two files would be named {twice[0]!r}. --rename a table.")

    def owns(self, name: str) -> bool:
        try:
            return name in (MARKER, *self._names) or name in _listed(self.marker)
        except DamagedError:
            return False

    def metadata(self, checksums: Checksums) -> Mapping[str, bytes]:
        return {MARKER: json.dumps({"version": _VERSION, "files": self._names}, indent=2).encode()}

    def commit(self, checksums: Checksums) -> None:
        for name, encoding in zip(self._names, self._encodings, strict=True):
            encoding.write(f"{self.draft}/{name}", self._memory)
        super().commit(checksums)

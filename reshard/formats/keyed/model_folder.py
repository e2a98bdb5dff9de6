"""A Hugging Face folder in either format of weights: finding them, and writing a copy of it."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from reshard import storage
from reshard.containers import runs
from reshard.containers.weight_index import INDEX_SUFFIX, index_of, whole_set
from reshard.conventions import huggingface
from reshard.formats.keyed.staying import moves_rows
from reshard.formats.keyed.writing import Changes, KeyedFolder
from reshard.layout.optimizers import PARAMETERS
from reshard.model.output import Checksums, Copy, OutputFile, Part, WriteRequest
from reshard.model.target import tables_in
from reshard.model.tensor import Algorithm, Extent
from reshard.remarks import Listed, Remark
from reshard.remarks.torch import (
    CONFIG_STALE,
    FILES_LEFT_OUT,
    NAMED_LIKE_PART,
    TOKENIZER_STALE,
    TRAINER_STATE_LEFT_OUT,
    TRAINER_STATE_STALE,
    TWO_SAVES,
    WHOLE_SET,
)
from reshard.storage import local

Located = tuple[str, list[Remark]]
"""The file that a path stands for, with remarks on how it was chosen."""


def file_or_set(path: str) -> Located:
    """Returns the index of a file that is one shard, or else the file itself."""
    found = whole_set(path)
    return found, [] if found == path else [WHOLE_SET(path=path)]


def weights_in(folder: str, names: Collection[str], singles: Sequence[str]) -> Located | None:
    """Returns the index or the one file of a model's weights. `singles` are that file's names."""
    for single in singles:
        index = single + INDEX_SUFFIX
        if index in names:
            both = TWO_SAVES(folder=folder, index=index, single=single)
            return f"{folder}/{index}", [both] if single in names else []
        if single in names:
            return f"{folder}/{single}", []
    return None


def remarks_on_name(path: str) -> list[Remark]:
    """Warns of a file that says nothing of other files, though its name does."""
    return [NAMED_LIKE_PART(path=path)] if runs.is_numbered_part(path) else []


def read_config(folder: str) -> dict[str, Any] | None:
    path = f"{folder}/{huggingface.CONFIG}"
    try:
        config = json.loads(storage.read_file(path)) if storage.stat(path) else None
    except (ValueError, RecursionError):
        return None  # It is someone else's file, and no model loads from it.
    return config if isinstance(config, dict) else None


def companions(request: WriteRequest, folder: str | None, one_file: bool) -> dict[str, Copy]:
    """Returns the folder's other files that the result takes, and reports what is stale or left."""
    if request.base is None or folder is None:
        return {}
    tables = tables_in(request.stacks)
    moved = not request.into and any(table.source and moves_rows(table) for table in tables)
    copies, left, stale = {}, [], []
    for name, info in storage.walk(folder).items():
        path = f"{folder}/{name}"
        inside_result = path.startswith(f"{request.destination}/")
        if path in request.base.files or "/." in f"/{name}" or inside_result:
            continue
        if one_file or huggingface.MODEL_COPY.fullmatch(name):
            left.append(name)
        elif moved and huggingface.TRAINER_STATE.fullmatch(name):
            stale.append(name)
        else:
            copies[name] = Copy(Extent(path, 0, info.size))
    if left:
        request.remarks.add(FILES_LEFT_OUT(folder=folder, files=Listed(left, most=None)))
    if stale:
        request.remarks.add(TRAINER_STATE_LEFT_OUT(files=Listed(stale)))
    _warn_of_stale_copies(request, folder, list(copies))
    return copies


def _warn_of_stale_copies(request: WriteRequest, folder: str, copied: Sequence[str]) -> None:
    if request.into and (state := list(filter(huggingface.TRAINER_STATE.fullmatch, copied))):
        request.remarks.add(TRAINER_STATE_STALE(files=Listed(state)))
    config, fields, renumbered = read_config(folder), [], []
    for table in tables_in(request.stacks):
        if not (old := table.replaces):
            continue
        key = old.tensors[PARAMETERS].key
        if table.shape[0] != old.shape[0]:
            fields.append(huggingface.rows_field(key, config))
        if table.shape[1] != old.shape[1]:
            fields.append("hidden size")
        if huggingface.goes_by_tokens(key) and (table.row_map or table.shape[0] < old.shape[0]):
            renumbered.append(table.name)
    if fields and huggingface.CONFIG in copied:
        changed = " and ".join(dict.fromkeys(fields))
        request.remarks.add(CONFIG_STALE(file=huggingface.CONFIG, fields=changed))
    if renumbered and (files := sorted(filter(huggingface.TOKENIZER.fullmatch, copied))):
        request.remarks.add(TOKENIZER_STALE(tables=renumbered, files=Listed(files)))


class ModelFolder(KeyedFolder):
    """Publishes weights with their index, if they have one, and the folder's other files."""

    def __init__(
        self,
        path: str,
        changes: Changes,
        single: str,
        shards: Mapping[str, Sequence[Part]],
        index: bytes | None,
        companions: Mapping[str, Copy],
        algorithm: Algorithm | None = None,
    ) -> None:
        """`single` is the name that the weights have when they are one file, with no index."""
        self._single, self._index_name = single, single + INDEX_SUFFIX
        there = [name for name in (self._index_name, single) if storage.stat(f"{path}/{name}")]
        super().__init__(
            path, there[0] if there else self._index_name if index else single, changes
        )
        self._index, self._names, self._companions = index, list(shards), companions
        # With no index, the weights mark the folder as whole, so they must arrive last.
        self._late = None if index else f"{self.work}/weights"
        self.files = [
            OutputFile(self._late or f"{self.draft}/{name}", parts, algorithm)
            for name, parts in shards.items()
        ]
        self.files += [
            OutputFile(f"{self.draft}/{n}", [c]) for n, c in companions.items() if c.size
        ]

    def owns(self, name: str) -> bool:
        ours = (self._single, self._index_name, *self._names, *self._companions)
        return name in ours or index_of(name) == self._index_name

    def metadata(self, checksums: Checksums) -> Mapping[str, bytes]:
        return {self._index_name: self._index} if self._index else {}

    def commit(self, checksums: Checksums) -> None:
        for name in (name for name, copy in self._companions.items() if not copy.size):
            storage.put(f"{self.draft}/{name}", b"")
        if self._late:
            if storage.store_for(self.draft).renames_folders:
                local.make_folders(self.draft)
            storage.store_for(self._late).move(self._late, f"{self.draft}/{self._single}")
        super().commit(checksums)

"""Flattens a saved state dict, joining the keys of nested containers with dots."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from reshard import limits, storage
from reshard.errors import RefusedError
from reshard.formats.keyed.finding import KeyedCheckpoint, find_tables
from reshard.formats.keyed.parsing import opaque, parsing, text
from reshard.formats.keyed.paths import require_files
from reshard.formats.keyed.record import RECORD
from reshard.formats.pytorch.pickled import DTYPE_SIZES, Call
from reshard.formats.pytorch.state_dict import LEGACY_MAGIC
from reshard.formats.pytorch.tensors import view_of
from reshard.formats.pytorch.zip_reader import KIND, Archive, open_archives
from reshard.model.checkpoint import ReadOptions
from reshard.model.tensor import Extent, Tensor

_LONE_KEY = "tensor"
"""The key of a tensor that was saved by itself."""


@dataclass(frozen=True, eq=False, kw_only=True)
class StateDictCheckpoint(KeyedCheckpoint):
    archive: Archive


class Tree:
    """What an archive holds, with the place of each tensor, so that a writer can change it."""

    def __init__(self, root: object, archive: Archive | None = None) -> None:
        self.holder: list[Any] = [root]
        self.tensors: dict[str, Tensor] = {}
        self.places: dict[str, tuple[Any, Any]] = {}
        """The container of each tensor, and its key or index there."""
        self.dicts: dict[str, dict[Any, Any]] = {}
        """By the prefix of the keys in them."""
        self._archive = archive
        self._seen: set[int] = set()
        self._visit(self.holder, 0, ())

    def _visit(self, container: Any, index: Any, path: tuple[str, ...]) -> None:
        value, key = container[index], ".".join(path)
        if view := self._archive and view_of(value, self._archive):
            (dtype, chunk), key = view, key if path else _LONE_KEY
            if key in self.tensors:
                raise RefusedError(
                    f"Two tensors of {chunk.extent.file_name} have the key {key!r} once nested "
                    "keys are joined with dots. Save it with one of them renamed."
                )
            self.tensors[key] = Tensor.of(key, dtype, DTYPE_SIZES[dtype], chunk.shape, [chunk])
            self.places[key] = container, index
            return
        inner = value.items if isinstance(value, Call) else value
        if not isinstance(inner, dict | list | tuple) or id(inner) in self._seen:
            return
        self._seen.add(id(inner))
        limits.require(len(path), limits.NESTING, "Nested containers in a state dict")
        if isinstance(inner, dict):
            self.dicts[f"{key}." if path else ""] = inner
        for name in inner if isinstance(inner, dict) else range(len(inner)):
            if isinstance(name, str | int):
                self._visit(inner, name, (*path, text(str(name))))


def read(path: str, notes: list[str], options: ReadOptions) -> StateDictCheckpoint:
    files = require_files([path])
    if storage.read_range(path, 0, len(LEGACY_MAGIC)) == LEGACY_MAGIC:
        raise RefusedError(
            f"{path} has the format of PyTorch before 1.6. Load it, and torch.save it again."
        )
    (archive,) = open_archives([Extent(path, 0, files[path].size)])
    with parsing(path, KIND):
        tensors = Tree(archive.load(), archive).tensors
        record = archive.read(RECORD).decode() if RECORD in archive.members else None
    used = {chunk.extent for tensor in tensors.values() for chunk in tensor.chunks}
    return StateDictCheckpoint(
        format="torch",
        files=files,
        archive=archive,
        bookkeeping=[opaque(name, at) for name, at in archive.members.items() if at not in used],
        **find_tables(path, tensors, record, options, notes),
    )

"""Publishes weights in a Hugging Face folder, with their index and the folder's other files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from reshard import storage
from reshard.conventions.huggingface import INDEX_SUFFIX, index_of
from reshard.formats.keyed.folders import KeyedFolder
from reshard.formats.keyed.placing import Placement
from reshard.model.output import Checksums, Copy, OutputFile, Part
from reshard.model.tensor import Algorithm
from reshard.storage import local


class ModelFolder(KeyedFolder):
    def __init__(
        self,
        path: str,
        placement: Placement,
        single: str,
        shards: Mapping[str, Sequence[Part]],
        index: bytes | None,
        companions: Mapping[str, Copy],
        algorithm: Algorithm | None = None,
    ) -> None:
        """`single` is the name that the weights have when they are one file, with no index."""
        self._single, self._index_name = single, single + INDEX_SUFFIX
        there = [name for name in (self._index_name, single) if storage.stat(f"{path}/{name}")]
        super().__init__(path, there[0] if there else self._index_name if index else single)
        self.adopt(placement)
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

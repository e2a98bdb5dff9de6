"""Weights that are split over several files with an index, as Hugging Face folders have them."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from reshard import storage
from reshard.containers.parsing import expect, json_object, parsing, text
from reshard.errors import DamagedError, RefusedError
from reshard.model.tensor import Tensor

INDEX_SUFFIX = ".index.json"
_SHARD = re.compile(r"(?P<stem>.*)-\d+-of-(?P<count>\d+)(?P<suffix>\.\w+)", re.DOTALL)
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class WeightIndex:
    path: str
    fields: Mapping[str, Any]
    homes: Mapping[str, str]
    """The name of each tensor's file."""

    @classmethod
    def read(cls, path: str) -> WeightIndex:
        with parsing(path, "the index of a set of weights"):
            fields = json_object(storage.read_file(path))
            expect(fields.get("metadata", {}), dict)
            homes = {key: text(home) for key, home in expect(fields["weight_map"], dict).items()}
            if not homes:
                raise ValueError("it lists no tensor")
        return cls(path, fields, homes)

    @property
    def files(self) -> dict[str, str]:
        """The path of each shard, by its name."""
        folder = posixpath.dirname(self.path)
        return {name: storage.inside(folder, name) for name in sorted(set(self.homes.values()))}

    def join(self, held: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """Returns the tensors of all shards, each of which must be where the index says."""
        tensors: dict[str, Tensor] = {}
        for name, some in held.items():
            for key in some:
                if key in tensors or self.homes.get(key, name) != name:
                    raise self._disagreement(f"{key!r} is in {name}, where it does not belong")
            tensors |= some
        if lost := sorted(self.homes.keys() - tensors.keys()):
            raise self._disagreement(f"{lost[0]!r} is not in {self.homes[lost[0]]}")
        return tensors

    def _disagreement(self, fault: str) -> DamagedError:
        return DamagedError(
            f"{self.path} does not fit its files: {fault}. Copy the checkpoint again."
        )


def serialize_index(old: WeightIndex | None, homes: Mapping[str, str], size: int) -> bytes:
    fields = old.fields if old else {}
    metadata = fields.get("metadata", {}) | {"total_size": size}
    index = {**fields, "metadata": metadata, "weight_map": dict(sorted(homes.items()))}
    return json.dumps(index, indent=2).encode() + b"\n"


def index_of(name: str) -> str | None:
    """Returns the name of a shard's index, whether or not that exists, or None for other files."""
    shard = _SHARD.fullmatch(name)
    return shard["stem"] + shard["suffix"] + INDEX_SUFFIX if shard else None


def whole_set(path: str) -> str:
    """Returns the index of a file that is one shard, or else the file itself."""
    shard, index = _SHARD.fullmatch(path), index_of(path)
    if index and storage.stat(index):
        return index
    if shard and int(shard["count"]) > 1:
        raise RefusedError(
            f"{path} is one of {int(shard['count'])} shards, and their index, {index}, is not "
            "there. Fetch the whole set. If this file has all that you need, copy it to a name "
            "with no shard numbers."
        )
    return path


def refuse_lfs_pointer(path: str, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise RefusedError(
            f"{path} is a Git LFS pointer, and not the weights. Run `git lfs pull` in its folder."
        )

"""A Hugging Face folder, in either format of weights: its index, its config and its other files."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reshard import storage
from reshard.containers.parsing import expect, json_object, parsing, text
from reshard.errors import DamagedError, RefusedError, listing
from reshard.formats.keyed.leftovers import moves_rows
from reshard.model.output import Copy, WriteRequest
from reshard.model.tensor import Extent, Tensor

INDEX_SUFFIX = ".index.json"
SHARD = re.compile(r"(?P<stem>.*)-\d+-of-(?P<count>\d+)(?P<suffix>\.\w+)", re.DOTALL)
_TRAINER_STATE = re.compile(r"optimizer\.(pt|bin)|global_step\d+/.*", re.DOTALL)
_MODEL_COPY = re.compile(
    r"((pytorch_|tf_|flax_|rust_)?model|consolidated)[^/]*"
    r"\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot)(\.index\.json)?"
    r"|(onnx|openvino|original|checkpoint-\d+)/.*|.*\.(gguf|onnx|onnx_data)",
    re.DOTALL,
)
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Index:
    path: str
    fields: Mapping[str, Any]
    homes: Mapping[str, str]
    """The name of each tensor's file."""

    @classmethod
    def read(cls, path: str) -> Index:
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
        """The tensors of all shards, each of which must be where the index says."""
        tensors: dict[str, Tensor] = {}
        for name, some in held.items():
            for key in some:
                if key in tensors or self.homes.get(key, name) != name:
                    raise self._disagreement(f"{key!r} is in {name}, where it does not belong")
            tensors |= some
        for key in sorted(self.homes.keys() - tensors.keys()):
            raise self._disagreement(f"{key!r} is not in {self.homes[key]}")
        return tensors

    def _disagreement(self, fault: str) -> DamagedError:
        return DamagedError(
            f"{self.path} does not fit its files: {fault}. Copy the checkpoint again."
        )


def serialize_index(old: Index | None, homes: Mapping[str, str], size: int) -> bytes:
    fields = old.fields if old else {}
    metadata = fields.get("metadata", {}) | {"total_size": size}
    index = {**fields, "metadata": metadata, "weight_map": dict(sorted(homes.items()))}
    return json.dumps(index, indent=2).encode() + b"\n"


def index_of(name: str) -> str | None:
    """The index that a shard stands for, even a missing one: alone it would pass for the whole."""
    shard = SHARD.fullmatch(name)
    return shard["stem"] + shard["suffix"] + INDEX_SUFFIX if shard else None


def whole_set(path: str) -> tuple[str, list[str]]:
    """The index of a file that is one shard, or else the file itself."""
    shard, index = SHARD.fullmatch(path), index_of(path)
    if index and storage.stat(index):
        return index, [f"{path} is one shard, so its whole set is read."]
    if shard and int(shard["count"]) > 1:
        raise RefusedError(
            f"{path} is one of {int(shard['count'])} shards, and their index, {index}, is not "
            "there. Fetch the whole set. If this file has all that you need, copy it to a name "
            "with no shard numbers."
        )
    return path, []


def weights_in(folder: str, names: Collection[str], single: str) -> tuple[str, list[str]] | None:
    """The index or the one file of a model's folder, if it has either."""
    index = single + INDEX_SUFFIX
    if index not in names:
        return (f"{folder}/{single}", []) if single in names else None
    both = (
        f"{folder} has both {index}, which is read, and {single}, which transformers would load. "
        "One may be left from an earlier save: name the file that you mean."
    )
    return f"{folder}/{index}", [both] if single in names else []


def refuse_lfs_pointer(path: str, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise RefusedError(
            f"{path} is a Git LFS pointer, and not the weights. Run `git lfs pull` in its folder."
        )


def config_ties(folder: str) -> bool | None:
    """Whether the model's config ties its output layer to its table. Most do, unless it says no."""
    path = f"{folder}/config.json"
    try:
        config = json.loads(storage.read_file(path)) if storage.stat(path) else None
    except (ValueError, RecursionError):
        return None  # It is someone else's file, and no model loads from it.
    return bool(config.get("tie_word_embeddings", True)) if isinstance(config, dict) else None


def companions(request: WriteRequest, folder: str | None, one_file: bool) -> dict[str, Copy]:
    """The config, the tokenizer and the like. Copies of the model would hold the old tables."""
    if request.base is None or folder is None:
        return {}
    tables = [stack.members[0][0] for stack in request.stacks]
    moved = not request.into and any(table.source and moves_rows(table) for table in tables)
    copies, left, stale = {}, [], []
    for name, info in storage.walk(folder).items():
        path = f"{folder}/{name}"
        inside_result = path.startswith(f"{request.destination}/")
        if path in request.base.files or "/." in f"/{name}" or inside_result:
            continue
        if one_file or _MODEL_COPY.fullmatch(name):
            left.append(name)
        elif moved and _TRAINER_STATE.fullmatch(name):
            stale.append(name)
        else:
            copies[name] = Copy(Extent(path, 0, info.size))
    resized = any(table.source and table.source.shape != table.shape for table in tables)
    _report(request, folder, list(copies), left, stale, resized)
    return copies


def _report(
    request: WriteRequest,
    folder: str,
    copied: Sequence[str],
    left: Sequence[str],
    stale: Sequence[str],
    resized: bool,
) -> None:
    remarks = request.remarks
    if left:
        remarks.changes.append(f"Not copied from {folder}: {listing(left, len(left))}.")
    if stale:
        remarks.warnings.append(
            f"{listing(stale)} is not copied, since its state is for the old rows. A Trainer that "
            "resumes from the result starts its optimizer afresh."
        )
    if request.into and (state := [name for name in copied if _TRAINER_STATE.fullmatch(name)]):
        remarks.warnings.append(f"{listing(state)} is copied as it is, with the old tables' state.")
    if resized and "config.json" in copied and not request.into:
        remarks.warnings.append("config.json is copied as it is. Update its vocab_size.")

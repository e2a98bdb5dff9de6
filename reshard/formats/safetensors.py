"""One safetensors file, or a Hugging Face folder of them with an index."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass

from reshard import storage
from reshard.containers import runs, safetensors
from reshard.containers.paths import files_ending, require_files
from reshard.containers.safetensors import OFFSETS, RANK_FILE, Entry, Header
from reshard.containers.weight_index import INDEX_SUFFIX, WeightIndex, index_of, serialize_index
from reshard.errors import RefusedError
from reshard.formats.base import Format
from reshard.formats.keyed import model_folder
from reshard.formats.keyed.model_folder import Located, ModelFolder
from reshard.formats.keyed.naming import Style
from reshard.formats.keyed.reading import Contents, KeyedCheckpoint, find_tables
from reshard.formats.keyed.record import HISTORY, RECORD
from reshard.formats.keyed.writing import Changes, KeyedFile
from reshard.model.checkpoint import ReadOptions
from reshard.model.output import Output, WriteRequest
from reshard.remarks.requests import LATEST_CHOSEN
from reshard.remarks.torch import RANKS_UNCOUNTED, WRITTEN_BY_RANK

_SUFFIX = ".safetensors"
_ENDINGS = (_SUFFIX, _SUFFIX + INDEX_SUFFIX)
_SINGLES = ("model.safetensors", "adapter_model.safetensors")
"""The weights of a Hugging Face model and of a PEFT adapter, where they are one file."""


@dataclass(frozen=True, eq=False, kw_only=True)
class SafetensorsCheckpoint(KeyedCheckpoint):
    headers: Mapping[str, Header]
    """By file name."""
    index: WeightIndex | None
    by_rank: bool
    """Whether each file has one rank's part of the tensors."""
    folder: str | None
    """Set for a Hugging Face folder, whose other files belong with the weights."""

    @property
    def step(self) -> int | None:
        return None if self.by_rank else runs.step_of_file(self.path)


class Safetensors(Format):
    name = "safetensors"
    holds_quantized = True
    suffixes = (_SUFFIX,)

    def recognizes(self, path: str) -> bool:
        if info := storage.stat(path):
            named = path.endswith(_ENDINGS)
            return named or (info.size > 10 and storage.read_range(path, 4, 6) == b'\0\0\0\0{"')
        folders = filter(None, (path, runs.trainer_step(path)))
        return any(files_ending(folder, _ENDINGS) for folder in folders)

    def read(self, path: str, options: ReadOptions) -> SafetensorsCheckpoint:
        file, remarks = _locate(path)
        folder, name = posixpath.split(file)
        files = require_files([file])
        index = WeightIndex.read(file) if name.endswith(INDEX_SUFFIX) else None
        by_rank = bool(RANK_FILE.fullmatch(name))
        if by_rank:
            paths = {name: f"{folder}/{name}" for name in safetensors.rank_files(file)}
            remarks = [RANKS_UNCOUNTED(ranks=len({n.split("-")[1] for n in paths}), folder=folder)]
        else:
            paths = index.files if index else {name: file}
            remarks += model_folder.remarks_on_name(file)
        files |= require_files(paths.values())
        headers, held = {}, {}
        for shard, shard_path in paths.items():
            headers[shard], tensors = safetensors.read_header(shard_path, files[shard_path].size)
            held[shard] = safetensors.placed(shard_path, headers[shard], tensors)
            if not by_rank:
                safetensors.require_whole(shard_path, held[shard])
        if by_rank:
            tensors = safetensors.join(file, held.values())
        else:
            tensors = index.join(held) if index else held[name]
            if not index and OFFSETS in headers[name].metadata:
                remarks.append(WRITTEN_BY_RANK(path=file))
        notes = {k: v for header in reversed(headers.values()) for k, v in header.metadata.items()}
        is_model = name.removesuffix(INDEX_SUFFIX) in _SINGLES
        config = model_folder.read_config(folder) if is_model else None
        return SafetensorsCheckpoint(
            format=self.name,
            files=files,
            headers=headers,
            index=index,
            by_rank=by_rank,
            folder=folder if is_model and (index or path != file) else None,
            **find_tables(Contents(file, tensors, notes, config=config), options, remarks),
        )

    def write(self, request: WriteRequest) -> Output:
        base, path = request.base, request.destination
        assert base is None or isinstance(base, SafetensorsCheckpoint)
        if path.endswith(_SUFFIX + INDEX_SUFFIX):
            raise RefusedError(f"{path} is an index. Name its folder, or one {_SUFFIX} file.")
        changes, folder = Changes(request, Style()), base.folder if base else None
        is_adapter = base is not None and posixpath.basename(base.path) == _SINGLES[1]
        single = _SINGLES[1] if is_adapter else _SINGLES[0]
        one_file = path.endswith(_SUFFIX) and not request.names_folder
        # PEFT loads an adapter only from one file.
        shards = _shards(changes, base, single, one_file or is_adapter)
        companions = model_folder.companions(request, folder, one_file)
        if one_file:
            return KeyedFile(path, changes, shards[single].parts())
        # A lone file can join a folder, or replace its like there, and leave the rest untouched.
        lone = single in shards and not companions
        if lone and not (storage.stat(f"{path}/{single}{INDEX_SUFFIX}") or storage.stat(path)):
            return KeyedFile(f"{path}/{single}", changes, shards[single].parts())
        entries = [(entry, name) for name, header in shards.items() for entry in header.entries]
        index = None
        if single not in shards:
            homes, size = {e.key: name for e, name in entries}, sum(e.size for e, _ in entries)
            index = serialize_index(base.index if base else None, homes, size)
        parts = {name: header.parts() for name, header in shards.items()}
        return ModelFolder(path, changes, single, parts, index, companions)


FORMAT = Safetensors()


def _locate(path: str) -> Located:
    """Returns the index, or else the only file, or else one rank's file."""
    if storage.stat(path):
        by_rank = RANK_FILE.fullmatch(posixpath.basename(path))
        return (path, []) if by_rank else model_folder.file_or_set(path)
    found = sorted(files_ending(path, _ENDINGS))
    if weights := model_folder.weights_in(path, found, _SINGLES):
        return weights
    if name := next(filter(RANK_FILE.fullmatch, found), None):
        return f"{path}/{name}", []
    if not found and (step := runs.trainer_step(path)):
        file, remarks = _locate(step)
        return file, [LATEST_CHOSEN(path=step, folder=path), *remarks]
    names = {index_of(name) or name for name in found}
    file = runs.latest_file(path, sorted([n for n in names if n.endswith(INDEX_SUFFIX)] or names))
    return file, [LATEST_CHOSEN(path=file, folder=path)]


def _shards(
    changes: Changes, base: SafetensorsCheckpoint | None, single: str, one_file: bool
) -> dict[str, Header]:
    """Returns the header of each file, by name. Tensors stay in their files unless some are new."""
    new = {key: Entry.of(key, tensor) for key, tensor in changes.put.items()}
    old = list(base.headers.values()) if base else []
    if base and base.by_rank:
        old = [safetensors.joined_header(old, base.tensors, changes.removed)]
    groups = [
        [new.pop(e.key, e) for e in header.entries if e.key in new or e.key not in changes.removed]
        for header in old
    ]
    if base and base.index and not one_file and not new:
        groups = [group for group in groups if group]
    else:
        entries = [*(entry for group in groups for entry in group), *new.values()]
        groups = [entries] if one_file else safetensors.deal(entries)
    stale = (RECORD, HISTORY, OFFSETS)
    shared = {k: v for header in old for k, v in header.metadata.items() if k not in stale}
    metadata = shared if base else {"format": "pt"}
    names = [f"model-{n + 1:05}-of-{len(groups):05}{_SUFFIX}" for n in range(len(groups))]
    headers = [Header(g, metadata if n else metadata | changes.notes) for n, g in enumerate(groups)]
    return dict(zip(names if len(groups) > 1 else [single], headers, strict=True))

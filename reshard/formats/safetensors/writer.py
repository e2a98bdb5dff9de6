"""Deals tensors out over safetensors files, and copies the rest of a Hugging Face folder."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence

from reshard import storage
from reshard.errors import RefusedError, listing
from reshard.formats.destinations import FileOutput
from reshard.formats.keyed.folders import KeyedFolder
from reshard.formats.keyed.placing import KeyedOutput, Placement, Style
from reshard.formats.keyed.record import RECORD
from reshard.formats.safetensors import INDEX, INDEX_SUFFIX, SINGLE, SUFFIX
from reshard.formats.safetensors.header import Entry, Header
from reshard.formats.safetensors.reader import SHARD, SafetensorsCheckpoint
from reshard.model.output import Checksums, Copy, Output, OutputFile, Rows, WriteRequest
from reshard.model.tensor import Extent
from reshard.storage import local
from reshard.units import GIB

SHARD_BYTES = GIB
_MODEL_COPY = re.compile(
    r"((pytorch_|tf_|flax_|rust_)?model|consolidated)[^/]*"
    r"\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot)(\.index\.json)?"
    r"|(onnx|openvino|original)/.*|.*\.(gguf|onnx|onnx_data)",
    re.DOTALL,
)


def write(request: WriteRequest) -> Output:
    base, path = request.base, request.destination
    assert base is None or isinstance(base, SafetensorsCheckpoint)
    if path.endswith(INDEX_SUFFIX):
        raise RefusedError(f"{path} is an index. Name its folder, or one {SUFFIX} file.")
    placement = Placement(request, Style())
    one_file = path.endswith(SUFFIX) and not request.names_folder
    shards = _shards(placement, base, one_file)
    companions = _companions(request, base, one_file)
    if one_file:
        return _File(path, placement, shards[SINGLE])
    # A lone file can join a folder, or replace its like there, and leave the rest untouched.
    lone = list(shards) == [SINGLE] and not companions and not storage.stat(f"{path}/{INDEX}")
    if lone and not storage.stat(path):
        return _File(f"{path}/{SINGLE}", placement, shards[SINGLE])
    return _Folder(path, placement, shards, companions, base.index if base else None)


def _shards(
    placement: Placement, base: SafetensorsCheckpoint | None, one_file: bool
) -> dict[str, Header]:
    new = {
        key: Entry.of_rows(key, Rows(matrix, 0, matrix.shape[0]))
        for matrix, key in placement.keys.items()
    }
    old = base.headers if base else {}
    groups = [
        [
            new.pop(e.key, e)
            for e in header.entries
            if e.key in new or e.key not in placement.removed
        ]
        for header in old.values()
    ]
    if base and base.index and not one_file and not new:
        groups = [group for group in groups if group]
    else:
        entries = [*(entry for group in groups for entry in group), *new.values()]
        groups = [entries] if one_file else _deal(entries)
    shared = {k: v for h in old.values() for k, v in h.metadata.items() if k != RECORD}
    metadata = shared if base else {"format": "pt"}
    first = metadata | ({RECORD: placement.record} if placement.record else {})
    names = [f"model-{n + 1:05}-of-{len(groups):05}{SUFFIX}" for n in range(len(groups))]
    headers = [Header(group, metadata if n else first) for n, group in enumerate(groups)]
    return dict(zip(names if len(groups) > 1 else [SINGLE], headers, strict=True))


def _deal(entries: Sequence[Entry]) -> list[list[Entry]]:
    """A tensor cannot span files, so a larger one has a file to itself."""
    groups: list[list[Entry]] = [[]]
    filled = 0
    for entry in entries:
        if groups[-1] and filled + entry.data.size > SHARD_BYTES:
            groups.append([])
            filled = 0
        groups[-1].append(entry)
        filled += entry.data.size
    return groups


def _companions(
    request: WriteRequest, base: SafetensorsCheckpoint | None, one_file: bool
) -> dict[str, Copy]:
    """The config, the tokenizer and the like. Copies of the model would hold the old tables."""
    if base is None or base.folder is None:
        return {}
    copies, left = {}, []
    for name, info in storage.walk(base.folder).items():
        path = f"{base.folder}/{name}"
        if path in base.files or "/." in f"/{name}" or path.startswith(f"{request.destination}/"):
            continue
        if one_file or _MODEL_COPY.fullmatch(name):
            left.append(name)
        else:
            copies[name] = Copy(Extent(path, 0, info.size))
    if left:
        request.remarks.changes.append(
            f"Not copied from {base.folder}: {listing(left, len(left))}."
        )
    tables = [stack.members[0][0] for stack in request.stacks]
    resized = any(table.source and table.source.shape != table.shape for table in tables)
    if resized and "config.json" in copies and not request.into:
        request.remarks.warnings.append("config.json is copied as it is. Update its vocab_size.")
    return copies


class _File(KeyedOutput, FileOutput):
    def __init__(self, path: str, placement: Placement, header: Header) -> None:
        super().__init__(path)
        self.adopt(placement)
        self.files = [OutputFile(self.draft, header.parts())]


class _Folder(KeyedFolder):
    def __init__(
        self,
        path: str,
        placement: Placement,
        shards: Mapping[str, Header],
        companions: Mapping[str, Copy],
        old_index: Mapping[str, object] | None,
    ) -> None:
        ours = SINGLE if SINGLE in shards else INDEX
        there = [name for name in (INDEX, SINGLE) if storage.stat(f"{path}/{name}")]
        super().__init__(path, there[0] if there else ours)
        self.adopt(placement)
        self._shards, self._companions = shards, companions
        self._old_index = old_index or {}
        places = {name: f"{self.draft}/{name}" for name in shards}
        # With no index, the weights mark the folder as whole, so they must arrive last.
        self._late = f"{self.work}/weights" if ours == SINGLE else None
        self.files = [OutputFile(self._late or places[n], h.parts()) for n, h in shards.items()]
        self.files += [
            OutputFile(f"{self.draft}/{n}", [c]) for n, c in companions.items() if c.size
        ]

    def owns(self, name: str) -> bool:
        shard = SHARD.fullmatch(name)
        return name in (SINGLE, INDEX, *self._companions) or bool(shard and shard[1] == "model")

    def metadata(self, checksums: Checksums) -> Mapping[str, bytes]:
        if self._late:
            return {}
        entries = [
            (entry, name) for name, header in self._shards.items() for entry in header.entries
        ]
        old = self._old_index.get("metadata")
        total = {"total_size": sum(entry.data.size for entry, _ in entries)}
        index = {
            **self._old_index,
            "metadata": (old if isinstance(old, dict) else {}) | total,
            "weight_map": dict(sorted((entry.key, name) for entry, name in entries)),
        }
        return {INDEX: json.dumps(index, indent=2).encode() + b"\n"}

    def commit(self, checksums: Checksums) -> None:
        for name in (name for name, copy in self._companions.items() if not copy.size):
            storage.put(f"{self.draft}/{name}", b"")
        if self._late:
            if storage.store_for(self.draft).renames_folders:
                local.make_folders(self.draft)
            storage.store_for(self._late).move(self._late, f"{self.draft}/{SINGLE}")
        super().commit(checksums)

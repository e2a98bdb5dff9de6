"""Deals tensors out over safetensors files, and copies the rest of a Hugging Face folder."""

from __future__ import annotations

from collections.abc import Sequence

from reshard import storage
from reshard.containers.destinations import FileOutput
from reshard.containers.safetensors import distributed
from reshard.containers.safetensors.header import Entry, Header
from reshard.conventions import huggingface as hugging_face
from reshard.errors import RefusedError
from reshard.formats.keyed.model_folder import ModelFolder
from reshard.formats.keyed.placing import KeyedOutput, Placement, Style
from reshard.formats.keyed.record import RECORD
from reshard.formats.safetensors import INDEX, INDEX_SUFFIX, SINGLE, SUFFIX
from reshard.formats.safetensors.reader import SafetensorsCheckpoint
from reshard.model.output import Output, OutputFile, Rows, WriteRequest
from reshard.units import GIB

SHARD_BYTES = GIB


def write(request: WriteRequest) -> Output:
    base, path = request.base, request.destination
    assert base is None or isinstance(base, SafetensorsCheckpoint)
    if path.endswith(INDEX_SUFFIX):
        raise RefusedError(f"{path} is an index. Name its folder, or one {SUFFIX} file.")
    placement = Placement(request, Style())
    one_file = path.endswith(SUFFIX) and not request.names_folder
    shards = _shards(placement, base, one_file)
    companions = hugging_face.companions(request, base.folder if base else None, one_file)
    if one_file:
        return _File(path, placement, shards[SINGLE])
    # A lone file can join a folder, or replace its like there, and leave the rest untouched.
    lone = list(shards) == [SINGLE] and not companions and not storage.stat(f"{path}/{INDEX}")
    if lone and not storage.stat(path):
        return _File(f"{path}/{SINGLE}", placement, shards[SINGLE])
    entries = [(entry, name) for name, header in shards.items() for entry in header.entries]
    index = None
    if SINGLE not in shards:
        homes, size = {e.key: name for e, name in entries}, sum(e.size for e, _ in entries)
        index = hugging_face.serialize_index(base.index if base else None, homes, size)
    parts = {name: header.parts() for name, header in shards.items()}
    return ModelFolder(path, placement, SINGLE, parts, index, companions)


def _shards(
    placement: Placement, base: SafetensorsCheckpoint | None, one_file: bool
) -> dict[str, Header]:
    new = {
        key: Entry.of_rows(key, Rows(matrix, 0, matrix.shape[0]))
        for matrix, key in placement.keys.items()
    }
    old = base.headers if base else {}
    if base and base.by_rank:
        old = {SINGLE: distributed.joined_header(old.values(), base.tensors, placement.removed)}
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
    stale = (RECORD, distributed.OFFSETS)
    shared = {k: v for h in old.values() for k, v in h.metadata.items() if k not in stale}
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
        if groups[-1] and filled + entry.size > SHARD_BYTES:
            groups.append([])
            filled = 0
        groups[-1].append(entry)
        filled += entry.size
    return groups


class _File(KeyedOutput, FileOutput):
    def __init__(self, path: str, placement: Placement, header: Header) -> None:
        super().__init__(path)
        self.adopt(placement)
        self.files = [OutputFile(self.draft, header.parts())]

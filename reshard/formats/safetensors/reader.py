"""Finds the files of a safetensors checkpoint, and joins their tensors."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass

from reshard import storage
from reshard.containers import paths, series
from reshard.containers.safetensors import distributed
from reshard.containers.safetensors.header import Header, read_header
from reshard.conventions import huggingface as hugging_face
from reshard.conventions.huggingface import Index
from reshard.formats.keyed import runs
from reshard.formats.keyed.finding import KeyedCheckpoint, find_tables
from reshard.formats.keyed.record import RECORD
from reshard.formats.safetensors import INDEX, INDEX_SUFFIX, SINGLE, SUFFIX
from reshard.model.checkpoint import ReadOptions


@dataclass(frozen=True, eq=False, kw_only=True)
class SafetensorsCheckpoint(KeyedCheckpoint):
    headers: Mapping[str, Header]
    """By file name."""
    index: Index | None
    by_rank: bool
    """Whether each file has one rank's part of the tensors."""
    folder: str | None
    """Set for a Hugging Face folder, whose other files belong with the weights."""

    @property
    def step(self) -> int | None:
        return None if self.by_rank else runs.step_of_file(self.path)


def read(path: str, options: ReadOptions) -> SafetensorsCheckpoint:
    file, notes = _resolve(path)
    folder, name = posixpath.split(file)
    files = paths.require_files([file])
    index = Index.read(file) if name.endswith(INDEX_SUFFIX) else None
    by_rank = bool(distributed.RANK_FILE.fullmatch(name))
    if by_rank:
        names, notes = distributed.rank_files(file)
        places = {name: f"{folder}/{name}" for name in names}
    else:
        places, notes = index.files if index else {name: file}, notes + runs.part_warning(file)
    files |= paths.require_files(places.values())
    headers, held = {}, {}
    for shard, place in places.items():
        headers[shard], tensors = read_header(place, files[place].size)
        held[shard] = distributed.placed(place, headers[shard], tensors)
        if not by_rank:
            distributed.require_whole(place, held[shard])
    if not (by_rank or index) and distributed.OFFSETS in headers[name].metadata:
        notes.append(
            f"{file} has {distributed.OFFSETS}, so a rank of a job wrote it. If there were other "
            "ranks, it has only the first rows: use their files, under their own names."
        )
    if by_rank:
        tensors = distributed.join(file, held.values())
    else:
        tensors = index.join(held) if index else held[name]
    records = (h.metadata[RECORD] for h in headers.values() if RECORD in h.metadata)
    ties = hugging_face.config_ties(folder) if name in (INDEX, SINGLE) else None
    return SafetensorsCheckpoint(
        format="safetensors",
        files=files,
        headers=headers,
        index=index,
        by_rank=by_rank,
        folder=folder if name == INDEX or (name == SINGLE and path != file) else None,
        **find_tables(file, tensors, next(records, None), options, notes, config_ties=ties),
    )


def _resolve(path: str) -> tuple[str, list[str]]:
    """The index, or else the only file, or else one rank's."""
    if storage.stat(path):
        by_rank = distributed.RANK_FILE.fullmatch(posixpath.basename(path))
        return (path, []) if by_rank else hugging_face.whole_set(path)
    found = sorted(paths.files_ending(path, (SUFFIX, INDEX_SUFFIX)))
    if weights := hugging_face.weights_in(path, found, SINGLE):
        return weights
    if name := next(filter(distributed.RANK_FILE.fullmatch, found), None):
        return f"{path}/{name}", []
    if not found and (step := runs.trainer_step(path)):
        file, notes = _resolve(step)
        return file, series.chosen(step, path)[1] + notes
    names = {hugging_face.index_of(name) or name for name in found}
    return runs.latest_file(path, sorted([n for n in names if n.endswith(INDEX_SUFFIX)] or names))

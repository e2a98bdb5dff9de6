"""Joins the tensors of one file, of a Hugging Face set, or of the files of a job's ranks."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from reshard.containers.parsing import opaque
from reshard.containers.paths import require_files
from reshard.containers.torch import files
from reshard.containers.torch.pickled import DTYPE_SIZES
from reshard.conventions import huggingface as hugging_face
from reshard.conventions.huggingface import Index
from reshard.conventions.torch_optim import Parameter
from reshard.errors import DamagedError
from reshard.formats.keyed import runs
from reshard.formats.keyed.finding import Found, KeyedCheckpoint, find_tables
from reshard.formats.keyed.ranks import find_among_ranks
from reshard.formats.pytorch.state_dict import SINGLE
from reshard.formats.pytorch.state_dict.contents import Contents
from reshard.model.checkpoint import ReadOptions
from reshard.model.tensor import Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class StateDictCheckpoint(KeyedCheckpoint):
    saved: Sequence[Contents]
    """One file, or else those of the index or of the ranks, in order."""
    index: Index | None
    parameters: Mapping[str, Parameter]

    @property
    def step(self) -> int | None:
        return None if self.saved[0].ranks > 1 else runs.step_of_file(self.path)


def read(path: str, options: ReadOptions) -> StateDictCheckpoint:
    path, notes = files.resolve(path)
    index = Index.read(path) if path.endswith(hugging_face.INDEX_SUFFIX) else None
    saved = [files.open_file(file) for file in (index.files.values() if index else [path])]
    if saved[0].ranks > 1 and not index:
        saved = files.all_ranks(saved[0])
        path = saved[0].archive.path
        notes.append(f"{path} is one rank's file, so those of all {len(saved)} ranks are read.")
        found = _find_among_ranks(path, saved, options, notes)
    else:
        found = _find(path, saved, index, options, [*notes, *runs.part_warning(path)])
    tensors = (*found["tensors"].values(), *found["others"].values())
    used = {chunk.extent for tensor in tensors for chunk in tensor.chunks}
    members = (member for file in saved for member in file.archive.members.items())
    return StateDictCheckpoint(
        format="torch",
        files=require_files([path, *(file.archive.path for file in saved)]),
        saved=saved,
        index=index,
        parameters=saved[0].parameters,
        bookkeeping=[opaque(name, at) for name, at in members if at not in used],
        **found,
    )


def _find(
    path: str, saved: list[Contents], index: Index | None, options: ReadOptions, notes: list[str]
) -> Found:
    held = [file.tensors | _joined([file]) for file in saved]
    folder, name = posixpath.split(path)
    return find_tables(
        path,
        index.join(dict(zip(index.files, held, strict=True))) if index else held[0],
        next((file.record for file in saved if file.record), None),
        options,
        notes,
        unreadable=_unreadable(saved),
        parameters=saved[0].parameters,
        config_ties=hugging_face.config_ties(folder) if index or name == SINGLE else None,
    )


def _find_among_ranks(
    path: str, ranks: list[Contents], options: ReadOptions, notes: list[str]
) -> Found:
    saved = {key: [tensor] for key, tensor in _joined(ranks).items()}
    for file in ranks:
        for key, tensor in file.tensors.items():
            name = f"{key} (rank {file.rank})" if key in saved else key
            if key not in saved or not _same_member(saved[key][0], tensor):
                saved.setdefault(key, []).append(replace(tensor, key=name))
    unreadable, parameters = _unreadable(ranks), ranks[0].parameters
    return find_among_ranks(path, saved, None, options, notes, unreadable, parameters)[0]


def _same_member(first: Tensor, second: Tensor) -> bool:
    """Whether their checksums show that two ranks saved the same, as they do a dense layer."""

    def summary(tensor: Tensor) -> object:
        chunks = [(c.skip, c.strides, c.extent.size, c.extent.checksum) for c in tensor.chunks]
        return tensor.dtype, tensor.shape, chunks

    return summary(first) == summary(second) and all(c.extent.checksum for c in first.chunks)


def _unreadable(saved: Iterable[Contents]) -> dict[str, str]:
    return {key: why for file in saved for key, why in file.unreadable.items()}


def _joined(ranks: Sequence[Contents]) -> dict[str, Tensor]:
    """Each ShardedTensor, from the shards of all ranks."""
    tensors = {}
    for key in dict.fromkeys(key for file in ranks for key in file.sharded):
        views = [file.sharded[key] for file in ranks if key in file.sharded]
        if any(key in file.unreadable for file in ranks):
            continue
        dtype, shape = views[0].dtype, views[0].shape
        if any((view.dtype, view.shape) != (dtype, shape) for view in views):
            raise DamagedError(
                f"The ranks beside {ranks[0].archive.path} disagree on the shape or the dtype of "
                f"{key!r}. Use the files of one step of one job."
            )
        chunks = [chunk for view in views for chunk in view.chunks]
        tensors[key] = Tensor.of(key, dtype, DTYPE_SIZES[dtype], shape, chunks)
    return tensors

"""What `torch.save` wrote: one file, a file for each rank, or a Hugging Face set with an index."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from reshard import storage
from reshard.containers import runs
from reshard.containers.parsing import opaque
from reshard.containers.paths import files_ending, latest_path, require_files
from reshard.containers.torch.reading import (
    LEGACY_MAGIC,
    START_BYTES,
    ZIP_MAGIC,
    SavedFile,
    all_ranks,
    have_same_member,
    join_shards,
    open_file,
)
from reshard.containers.torch.writing import NewFile
from reshard.containers.weight_index import INDEX_SUFFIX, WeightIndex, index_of, serialize_index
from reshard.conventions.torch_optim import Parameter, describe_parameters
from reshard.conventions.torchrec.names import split_fused_key
from reshard.errors import RefusedError, listing
from reshard.formats.base import Format
from reshard.formats.keyed import model_folder
from reshard.formats.keyed.model_folder import Located, ModelFolder
from reshard.formats.keyed.naming import Style
from reshard.formats.keyed.reading import Contents, KeyedCheckpoint, find_among_ranks, find_tables
from reshard.formats.keyed.writing import Changes, KeyedFile
from reshard.layout.optimizers import ACCUMULATORS
from reshard.model.checkpoint import ReadOptions
from reshard.model.output import Output, Part, WriteRequest
from reshard.model.target import tables_in
from reshard.model.tensor import Tensor
from reshard.remarks.requests import LATEST_CHOSEN
from reshard.remarks.torch import ALL_RANKS, OTHER_INITIAL_SUM, RANKS_JOINED

_SINGLES = ("pytorch_model.bin", "adapter_model.bin")
"""The weights of a Hugging Face model and of a PEFT adapter, where they are one file."""
_SUFFIXES = (".pt", ".pth", ".pth.tar", *_SINGLES)
_FILE_ENDINGS = (*_SUFFIXES, ".bin", ".ckpt")


@dataclass(frozen=True, eq=False, kw_only=True)
class TorchCheckpoint(KeyedCheckpoint):
    saved: Sequence[SavedFile]
    """One file, or else those of the index or of the ranks, in order."""
    index: WeightIndex | None
    parameters: Mapping[str, Parameter]
    folder: str | None
    """Set for a Hugging Face folder, whose other files belong with the weights."""

    @property
    def step(self) -> int | None:
        return None if self.saved[0].ranks > 1 else runs.step_of_file(self.path)


class TorchSave(Format):
    name = "torch"
    holds_quantized = True
    suffixes = _SUFFIXES

    def recognizes(self, path: str) -> bool:
        if info := storage.stat(path):
            start = storage.read_range(path, 0, min(START_BYTES, info.size))
            zipped = start.startswith(ZIP_MAGIC) and not path.endswith((".npz", ".zip", ".keras"))
            named = path.endswith((*_SUFFIXES, ".bin.index.json"))
            return named or zipped or LEGACY_MAGIC in start
        step = runs.trainer_step(path)
        return bool(
            _saved_files(path) or (step and _saved_files(step)) or runs.lightning_folder(path)
        )

    def read(self, path: str, options: ReadOptions) -> TorchCheckpoint:
        file, remarks = _locate(path)
        index = WeightIndex.read(file) if file.endswith(INDEX_SUFFIX) else None
        saved = list(map(open_file, index.files.values() if index else [file]))
        by_rank = saved[0].ranks > 1 and not index
        if by_rank:
            saved = all_ranks(saved[0])
            file = saved[0].archive.path
        tree, (folder, name) = saved[0].tree, posixpath.split(file)
        parameters = describe_parameters(
            tree.lists_named("param_groups"), tree.entries_of_tensors()
        )
        unreadable = {key: why for each in saved for key, why in each.unreadable.items()}
        if by_rank:
            copies = _tensors_of_ranks(saved)
            firsts = {key: tensors[0] for key, tensors in copies.items()}
            remarks.append(ALL_RANKS(path=file, ranks=len(saved)))
            contents = Contents(file, firsts, {}, unreadable, parameters)
            found, _ = find_among_ranks(contents, copies, options, remarks)
        else:
            held = [each.tensors | join_shards([each]) for each in saved]
            tensors = index.join(dict(zip(index.files, held, strict=True))) if index else held[0]
            notes = {name: note for each in reversed(saved) for name, note in each.notes.items()}
            config = model_folder.read_config(folder) if index or name in _SINGLES else None
            four_bit = {key for each in saved for key in each.four_bit}
            contents = Contents(file, tensors, notes, unreadable, parameters, config, four_bit)
            found = find_tables(contents, options, remarks + model_folder.remarks_on_name(file))
        listed = (*found["tensors"].values(), *found["others"].values())
        used = {chunk.extent for tensor in listed for chunk in tensor.chunks}
        members = (member for each in saved for member in each.archive.members.items())
        is_model = name.removesuffix(INDEX_SUFFIX) in _SINGLES and (index or path != file)
        return TorchCheckpoint(
            format=self.name,
            files=require_files([file, *(each.archive.path for each in saved)]),
            saved=saved,
            index=index,
            parameters=parameters,
            folder=folder if is_model and not by_rank else None,
            bookkeeping=[opaque(name, extent) for name, extent in members if extent not in used],
            **found,
        )

    def write(self, request: WriteRequest) -> Output:
        base, path = request.base, request.destination
        assert base is None or isinstance(base, TorchCheckpoint)
        if base and base.index:
            return _write_set(request, base, base.index)
        first = base.saved[0] if base else None
        nested = first.tree.nested() if first else ()
        changes = Changes(request, Style(shares_storage=True, nested=nested))
        name = posixpath.basename(base.path) if base and len(base.saved) == 1 else "model.pt"
        if base and len(base.saved) > 1:
            _require_one_file_holds_all(base, changes)
            request.remarks.add(RANKS_JOINED(ranks=len(base.saved)))
        if base and not request.into:
            _warn_of_initial_sums(request, base)
        file = NewFile(first.archive if first else None)
        _change_with_entries(file, changes)
        parts = file.parts(changes.notes)
        one_file = not request.names_folder and (
            path.endswith(_FILE_ENDINGS) or bool(storage.stat(path))
        )
        if companions := model_folder.companions(request, base.folder if base else None, one_file):
            return ModelFolder(path, changes, name, {name: parts}, None, companions, "crc32")
        return KeyedFile(
            f"{path}/{name}" if request.names_folder else path, changes, parts, "crc32"
        )


FORMAT = TorchSave()


def _saved_files(folder: str) -> list[str]:
    found = files_ending(folder, (*_SUFFIXES, ".bin", ".bin.index.json"))
    return [n for n in found if not n.endswith(".bin") or n.endswith(_SINGLES) or "-of-" in n]


def _locate(path: str) -> Located:
    """Returns the file or the index that a path stands for."""
    if storage.stat(path):
        return model_folder.file_or_set(path)
    names = _saved_files(path)
    if weights := model_folder.weights_in(path, names, _SINGLES):
        return weights
    if not names and (step := runs.trainer_step(path)) and _saved_files(step):
        file, remarks = _locate(step)
        return file, [LATEST_CHOSEN(path=step, folder=path), *remarks]
    if not names and (folder := runs.lightning_folder(path)):
        file = runs.latest_lightning_file(folder)
        return file, [LATEST_CHOSEN(path=file, folder=path)]
    names = sorted({index_of(name) or name for name in names})
    several = len(names) > 1 and not names[-1].endswith(INDEX_SUFFIX)
    if several and (of_rank := _latest_of_ranks(path, names)):
        return of_rank
    file = runs.latest_file(path, names)
    return file, [LATEST_CHOSEN(path=file, folder=path)]


def _latest_of_ranks(folder: str, names: list[str]) -> Located | None:
    """Returns a file of the latest set, if each rank of the job saved its own shards here."""
    if not all(map(runs.is_numbered_part, names)):
        return None
    sets = {runs.without_part_number(name): name for name in reversed(names)}
    path = f"{folder}/{sets[posixpath.basename(latest_path(folder, sorted(sets)))]}"
    if open_file(path).ranks < 2:
        return None
    return path, [LATEST_CHOSEN(path=path, folder=folder)] if len(sets) > 1 else []


def _tensors_of_ranks(ranks: Sequence[SavedFile]) -> dict[str, list[Tensor]]:
    """Returns for each key the whole of a ShardedTensor, or else the ranks' distinct tensors."""
    saved = {key: [tensor] for key, tensor in join_shards(ranks).items()}
    for file in ranks:
        for key, tensor in file.tensors.items():
            name = f"{key} (rank {file.rank})" if key in saved else key
            if key not in saved or not have_same_member(saved[key][0], tensor):
                saved.setdefault(key, []).append(replace(tensor, key=name))
    return saved


def _change_with_entries(file: NewFile, changes: Changes) -> None:
    """Applies the changes, and keeps a fused optimizer at one dict for each table of the model.

    A renamed table needs a new one, and so does a table of which the first rank held no part.
    """
    for optimizer, parameter, _ in filter(None, map(split_fused_key, changes.put)):
        file.add_dict(f"{optimizer}.state.", parameter)
    file.change(changes.put, changes.removed, changes.aliases)
    gone = changes.removed - {*changes.put, *changes.aliases}
    for optimizer, parameter, _ in filter(None, map(split_fused_key, gone)):
        if any(key.endswith(parameter) for key in gone):
            file.remove_empty_dict(f"{optimizer}.state.", parameter)


def _warn_of_initial_sums(request: WriteRequest, base: TorchCheckpoint) -> None:
    for table in tables_in(request.stacks):
        sums = table.contents.get(ACCUMULATORS)
        if not (sums and sums.source and table.may_have_new_rows):
            continue
        group = base.parameters.get(sums.source.key.removesuffix(".sum"))
        if group and group.initial_sum and not sums.new_rows.value:
            request.remarks.add(OTHER_INITIAL_SUM(value=group.initial_sum))


def _require_one_file_holds_all(base: TorchCheckpoint, changes: Changes) -> None:
    """Raises if the first rank's file, which is rewritten, cannot stand for all of them."""
    first = base.saved[0]
    staying = {**base.tensors, **base.others}.keys() - changes.removed
    replaced = base.tensors.keys() & changes.put.keys()
    sharded = {key for rank in base.saved for key in rank.sharded}
    lost = sorted((staying | (replaced - sharded)) - first.tensors.keys())
    if lost:
        raise RefusedError(
            f"One file cannot hold {listing(lost)}, which the ranks beside {base.path} share out. "
            "Choose --format dcp or --format safetensors, which take just the tables."
        )


def _write_set(request: WriteRequest, base: TorchCheckpoint, index: WeightIndex) -> Output:
    path = request.destination
    if not request.names_folder and path.endswith((*_SUFFIXES, INDEX_SUFFIX)):
        raise RefusedError(f"{base.path} is a set of files, and so is its copy. Name a folder.")
    changes, first = Changes(request, Style(nested=())), next(iter(index.files))
    homes = {key: name for key, name in index.homes.items() if key not in changes.removed}
    homes |= {key: index.homes.get(key, first) for key in changes.put}
    shards: dict[str, list[Part]] = {}
    for name, old in zip(index.files, base.saved, strict=True):
        file = NewFile(old.archive)
        file.change({k: t for k, t in changes.put.items() if homes[k] == name}, changes.removed, {})
        if name in homes.values():
            shards[name] = file.parts({} if shards else changes.notes)
    size = sum(tensor.data.size for tensor in changes.put.values())
    size += sum(t.nbytes for key, t in base.tensors.items() if key not in changes.removed)
    single = posixpath.basename(base.path).removesuffix(INDEX_SUFFIX)
    companions = model_folder.companions(request, base.folder, one_file=False)
    listed = serialize_index(index, homes, size)
    return ModelFolder(path, changes, single, shards, listed, companions, "crc32")

"""Puts tables into a state dict, a new one or a copy, and saves it as `torch.save` would."""

from __future__ import annotations

import itertools
import posixpath
from collections.abc import Mapping, Sequence

from reshard.containers.destinations import FileOutput
from reshard.containers.parsing import parsing
from reshard.containers.torch.pickled import Call, ordered_dict
from reshard.containers.torch.pickler import Pickle
from reshard.containers.torch.tensors import member_of, overwrite, record_of
from reshard.containers.torch.tree import Tree
from reshard.containers.torch.zip_reader import KIND, Archive
from reshard.containers.torch.zip_writer import archive_parts
from reshard.conventions import huggingface as hugging_face
from reshard.errors import RefusedError, listing
from reshard.formats.keyed.model_folder import ModelFolder
from reshard.formats.keyed.placing import KeyedOutput, Placement, Style
from reshard.formats.keyed.record import RECORD
from reshard.formats.pytorch.state_dict import FORMAT, SINGLE
from reshard.formats.pytorch.state_dict.reader import StateDictCheckpoint
from reshard.layout.optimizers import ACCUMULATORS
from reshard.model.output import Copy, Output, OutputFile, Part, Rows, WriteRequest
from reshard.model.target import Matrix


def write(request: WriteRequest) -> Output:
    base, path = request.base, request.destination
    assert base is None or isinstance(base, StateDictCheckpoint)
    if base and base.index:
        return _write_set(request, base, base.index)
    placement = Placement(request, Style(shares_storage=True))
    name = posixpath.basename(base.path) if base else "model.pt"
    if base and len(base.saved) > 1:
        _require_one_file_holds_all(base, placement)
        request.remarks.changes.append(
            f"Joined the files of {len(base.saved)} ranks into one, with whole tables."
        )
        name = "model.pt"
    if base and not request.into:
        _warn_of_initial_sums(request, base)
    file = _File(base.saved[0].archive if base else None)
    file.put({key: matrix for matrix, key in placement.keys.items()}, placement)
    path = f"{path}/{name}" if request.names_folder else path
    return _Output(path, placement, file.parts(placement.record))


def _warn_of_initial_sums(request: WriteRequest, base: StateDictCheckpoint) -> None:
    for table in (stack.members[0][0] for stack in request.stacks):
        sums = table.contents.get(ACCUMULATORS)
        if not (sums and sums.source and (table.row_map or table.kept_rows < table.shape[0])):
            continue
        group = base.parameters.get(sums.source.key.removesuffix(".sum"))
        if group and group.initial_sum and not sums.new_rows.value:
            request.remarks.warnings.append(
                f"New rows start their accumulators at 0, but the job's Adagrad starts them at "
                f"{group.initial_sum:g}. --slot-init {ACCUMULATORS}={group.initial_sum} does too."
            )


def _require_one_file_holds_all(base: StateDictCheckpoint, placement: Placement) -> None:
    """The first rank's file is rewritten, and only tables and slots can be made whole in it."""
    first = base.saved[0]
    staying = {**base.tensors, **base.others}.keys() - placement.removed
    replaced = base.tensors.keys() & set(placement.keys.values())
    lost = sorted((staying - first.tensors.keys()) | (replaced - {*first.tensors, *first.sharded}))
    if lost:
        raise RefusedError(
            f"One file cannot hold {listing(lost)}, which the ranks beside {base.path} share out. "
            "Choose --format dcp or --format safetensors, which take just the tables."
        )


def _write_set(
    request: WriteRequest, base: StateDictCheckpoint, index: hugging_face.Index
) -> Output:
    path = request.destination
    if not request.names_folder and path.endswith((*FORMAT.suffixes, hugging_face.INDEX_SUFFIX)):
        raise RefusedError(f"{base.path} is a set of files, and so is its copy. Name a folder.")
    placement = Placement(request, Style())
    files = {name: _File(old.archive) for name, old in zip(index.files, base.saved, strict=True)}
    first = next(iter(files))
    homes = {key: name for key, name in index.homes.items() if key not in placement.removed}
    homes |= {key: index.homes.get(key, first) for key in placement.keys.values()}
    shards: dict[str, list[Part]] = {}
    for name, file in files.items():
        file.put({key: m for m, key in placement.keys.items() if homes[key] == name}, placement)
        if name in homes.values():
            shards[name] = file.parts(None if shards else placement.record)
    size = sum(matrix.nbytes for matrix in placement.keys)
    size += sum(t.nbytes for key, t in base.tensors.items() if key not in placement.removed)
    folder, name = posixpath.split(base.path)
    single = name.removesuffix(hugging_face.INDEX_SUFFIX)
    companions = hugging_face.companions(request, folder if single == SINGLE else None, False)
    listed = hugging_face.serialize_index(index, homes, size)
    return ModelFolder(path, placement, single, shards, listed, companions, "crc32")


class _Output(KeyedOutput, FileOutput):
    def __init__(self, path: str, placement: Placement, parts: Sequence[Part]) -> None:
        super().__init__(path)
        self.adopt(placement)
        self.files = [OutputFile(self.draft, parts, "crc32")]


class _File:
    """The records of one archive, while they are changed."""

    def __init__(self, archive: Archive | None) -> None:
        self._path, self._stored = (archive.path, archive.members) if archive else ("", {})
        self._tree = Tree(archive.load() if archive else ordered_dict({}), self._path)
        self._new: dict[str, Rows] = {}
        self._overwritten: dict[Call, Matrix] = {}
        self._staying: set[Call] = set()

    def put(self, matrices: Mapping[str, Matrix], placement: Placement) -> None:
        places = self._tree.places
        aliases = {key: matrices[shared] for key, shared in placement.aliases.items()}
        for key in (places.keys() & placement.removed) - matrices.keys() - aliases.keys():
            self._set(key, None)
        self._staying = {at.record for key, at in places.items() if key not in placement.removed}
        free = (str(n) for n in itertools.count() if f"data/{n}" not in self._stored)
        storages = dict(zip(matrices.values(), free, strict=False))
        for key, matrix in {**matrices, **aliases}.items():
            rows = self._new[f"data/{storages[matrix]}"] = Rows(matrix, 0, matrix.shape[0])
            record = record_of(rows, storages[matrix])
            if key in places:
                self._replace(key, matrix, record)
            else:
                self._insert(key, record)

    def _replace(self, key: str, matrix: Matrix, record: Call) -> None:
        old = self._tree.places[key].record
        if old in self._staying or self._overwritten.setdefault(old, matrix) != matrix:
            # Another key has the very same object, and is to hold something else.
            old = Call(old.maker, old.arguments)
            self._set(key, old)
        overwrite(old, record)
        module = self._tree.fields.get(key.removesuffix("weight"), {})
        for name, size in zip(("num_embeddings", "embedding_dim"), matrix.shape, strict=True):
            if name in module:
                module[name] = size

    def _set(self, key: str, record: Call | None) -> None:
        place = self._tree.places[key]
        if isinstance(place.container, tuple):
            raise RefusedError(
                f"{key!r} is in a tuple, which cannot be changed. Save it in a dict."
            )
        if record is None and isinstance(place.container, dict):
            place.container.pop(place.index, None)
        else:
            place.container[place.index] = record

    def _insert(self, key: str, record: Call) -> None:
        dicts = self._tree.dicts
        prefix = max(filter(key.startswith, dicts), key=len, default="")
        if (holder := dicts.get(prefix)) is None:
            raise RefusedError(f"There is no dict to hold the new key {key!r}. Save a state dict.")
        holder[key.removeprefix(prefix)] = record

    def parts(self, record: str | None) -> list[Part]:
        pickle = Pickle(self._tree.holder[0])
        contents: dict[str, bytes | Rows | Copy]
        with parsing(self._path, KIND):
            names = dict.fromkeys(map(member_of, pickle.references))
            contents = {name: self._new.get(name) or Copy(self._stored[name]) for name in names}
        if record:
            contents[RECORD] = record.encode()
        return archive_parts(pickle.data, contents)

"""Puts tables into a state dict, a new one or a copy, and saves it as `torch.save` would."""

from __future__ import annotations

import itertools
import posixpath
from typing import Any

from reshard.errors import RefusedError, listing
from reshard.formats.destinations import FileOutput
from reshard.formats.keyed.parsing import parsing
from reshard.formats.keyed.placing import KeyedOutput, Placement, Style
from reshard.formats.keyed.record import RECORD
from reshard.formats.pytorch.pickled import ordered_dict
from reshard.formats.pytorch.pickler import Pickle
from reshard.formats.pytorch.state_dict.reader import StateDictCheckpoint, Tree
from reshard.formats.pytorch.tensors import member_of, record_of
from reshard.formats.pytorch.zip_reader import KIND
from reshard.formats.pytorch.zip_writer import archive_parts
from reshard.model.output import Copy, OutputFile, Rows, WriteRequest


class StateDictOutput(KeyedOutput, FileOutput):
    def __init__(self, request: WriteRequest) -> None:
        base, path = request.base, request.destination
        assert base is None or isinstance(base, StateDictCheckpoint)
        if request.names_folder:
            path += "/" + (posixpath.basename(base.path) if base else "model.pt")
        super().__init__(path)
        self.adopt(placement := Placement(request, Style()))
        tree = Tree(base.archive.load(), base.archive) if base else Tree(ordered_dict({}))
        stored = base.archive.members if base else {}
        new = _put_tables(tree, placement, set(stored))
        pickle = Pickle(tree.holder[0])
        with parsing(base.path if base else path, KIND):
            names = dict.fromkeys(map(member_of, pickle.references))
            contents: dict[str, bytes | Rows | Copy]
            contents = {name: new.get(name) or Copy(stored[name]) for name in names}
        if placement.record:
            contents[RECORD] = placement.record.encode()
        self.files = [OutputFile(self.draft, archive_parts(pickle.data, contents), "crc32")]
        _warn_of_ties(tree, placement, request)


def _put_tables(tree: Tree, placement: Placement, taken: set[str]) -> dict[str, Rows]:
    """Gives the rows that each new member of the archive holds."""
    for key in placement.removed - set(placement.keys.values()):
        container, index = _changeable(tree, key)
        if isinstance(container, dict):
            del container[index]
        else:
            container[index] = None
    free = (str(number) for number in itertools.count() if f"data/{number}" not in taken)
    members = {}
    for (matrix, key), storage_key in zip(placement.keys.items(), free, strict=False):
        rows = members[f"data/{storage_key}"] = Rows(matrix, 0, matrix.shape[0])
        if key in tree.places:
            container, index = _changeable(tree, key)
            container[index] = record_of(rows, storage_key, like=container[index])
        elif (prefix := max(filter(key.startswith, tree.dicts), key=len, default=None)) is not None:
            tree.dicts[prefix][key.removeprefix(prefix)] = record_of(rows, storage_key)
        else:
            raise RefusedError(f"There is no dict to hold the new key {key!r}. Save a state dict.")
    return members


def _changeable(tree: Tree, key: str) -> tuple[Any, Any]:
    if isinstance(tree.places[key][0], tuple):
        raise RefusedError(f"{key!r} is in a tuple, which cannot be changed. Save it in a dict.")
    return tree.places[key]


def _warn_of_ties(tree: Tree, placement: Placement, request: WriteRequest) -> None:
    twins: dict[object, list[str]] = {}
    for key, tensor in tree.tensors.items():
        twins.setdefault(tensor.chunks or key, []).append(key)
    for keys in twins.values():
        replaced = [key for key in keys if key in placement.removed]
        if replaced and (kept := [key for key in keys if key not in placement.removed]):
            request.remarks.warnings.append(
                f"{listing(kept)} was tied to {replaced[0]!r}, and keeps the old values in a "
                "storage of its own. A model that ties them takes whichever it loads last."
            )

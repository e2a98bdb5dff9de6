"""Puts tensors into a state dict, a new one or a copy, and saves it as `torch.save` would."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping

from reshard.containers.parsing import parsing
from reshard.containers.torch.archive import (
    KIND,
    Archive,
    archive_parts,
    member_of,
    overwrite,
    record_of,
)
from reshard.containers.torch.numbers import number_in
from reshard.containers.torch.pickled import Call, ordered_dict
from reshard.containers.torch.pickler import Pickle
from reshard.containers.torch.tree import PickledTree
from reshard.errors import RefusedError
from reshard.model.output import Copy, NewTensor, Part, Rows

_SIZE_FIELDS = (("num_embeddings", "out_features"), ("embedding_dim", "in_features"))
"""The attributes in which a module that was saved whole repeats each size of its weight."""


class NewFile:
    """The records of one archive, while they are changed."""

    def __init__(self, archive: Archive | None) -> None:
        self._path, self._stored = (archive.path, archive.members) if archive else ("", {})
        self._tree = PickledTree(archive.load() if archive else ordered_dict({}), self._path)
        self._new: dict[str, Rows | Copy] = {}
        self._overwritten: dict[Call, str] = {}
        self._staying: set[Call] = set()

    def add_dict(self, parent: str, name: str) -> None:
        """Makes sure that the dict whose keys begin with `parent`, if any, has a dict `name`."""
        if (holder := self._tree.dicts.get(parent)) is not None and name not in holder:
            self._tree.dicts[f"{parent}{name}."] = holder[name] = {}

    def remove_empty_dict(self, parent: str, name: str) -> None:
        if (holder := self._tree.dicts.get(parent)) and holder.get(name) == {}:
            del holder[name]

    def change(
        self, put: Mapping[str, NewTensor], removed: Collection[str], aliases: Mapping[str, str]
    ) -> None:
        """Applies the changes. Each of the `aliases` shares the storage of a key of `put`."""
        places, integers = self._tree.places, self._tree.integers()
        for key in integers.keys() & put.keys():
            holder, name = integers[key]
            holder[name] = number_in(put[key])
        put = {key: tensor for key, tensor in put.items() if key not in integers}
        for key in (places.keys() & removed) - put.keys() - aliases.keys():
            self._set(key, None)
        self._staying = {place.record for key, place in places.items() if key not in removed}
        free = (str(n) for n in itertools.count() if f"data/{n}" not in self._stored)
        storages = dict(zip(put, free, strict=False))
        for key in (*put, *aliases):
            tensor, storage = put[aliases.get(key, key)], storages[aliases.get(key, key)]
            self._new[f"data/{storage}"] = tensor.data
            record = record_of(tensor.shape, tensor.dtype, storage)
            if key in places:
                self._replace(key, record, storage)
                self._update_module(key, tensor.shape)
            else:
                self._insert(key, record)

    def _replace(self, key: str, record: Call, storage: str) -> None:
        old = self._tree.places[key].record
        if old in self._staying or self._overwritten.setdefault(old, storage) != storage:
            # Another key has the very same object, and is to hold something else.
            old = Call(old.maker, old.arguments)
            self._set(key, old)
        overwrite(old, record)

    def _update_module(self, key: str, shape: tuple[int, ...]) -> None:
        module = self._tree.fields.get(key.removesuffix("weight"), {})
        for names, size in zip(_SIZE_FIELDS, shape, strict=False):
            module.update({name: size for name in names if name in module})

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

    def parts(self, notes: Mapping[str, str]) -> list[Part]:
        """Returns the whole file, with each note as a member that PyTorch ignores."""
        pickle = Pickle(self._tree.holder[0])
        contents: dict[str, bytes | Rows | Copy]
        with parsing(self._path, KIND):
            names = dict.fromkeys(map(member_of, pickle.references))
            contents = {name: self._new.get(name) or Copy(self._stored[name]) for name in names}
        contents |= {name: note.encode() for name, note in notes.items()}
        return archive_parts(pickle.data, contents)

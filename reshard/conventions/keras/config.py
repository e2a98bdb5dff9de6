"""The config of a whole Keras model: its layers' sizes, its optimizers and its vocabularies."""

from __future__ import annotations

import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from reshard.containers.parsing import objects
from reshard.model.tensor import Extent

Json = dict[str, Any]

_INTEGER = re.compile(r"-?[0-9]+")
_USUAL_RESERVED = ("", "[UNK]", "0", "-1")
"""The tokens that a lookup layer may have reserved, where its settings are not stored."""
_LOOKUPS = ("StringLookup", "IntegerLookup", "TextVectorization")
# The fields that give the shape of a layer's first variable, in an Embedding, in a table that
# keras-rs keeps off SparseCore, and in a Dense layer, which takes its rows from its input.
_SIZES = (("input_dim", "output_dim"), ("vocabulary_size", "embedding_dim"), (None, "units"))


class ModelConfig:
    """A config, which the methods change in place. A file with none has an empty one."""

    def __init__(self, stored: bytes | str | None) -> None:
        self._stored = stored or "{}"
        self._model = json.loads(self._stored)
        self._by_name: dict[str, list[Json]] = {}
        self._classes: list[tuple[str, Json]] = []
        for entry in objects(self._model):
            if isinstance(name := entry.get("name"), str):
                self._by_name.setdefault(name, []).append(entry)
            if isinstance(entry.get("class_name"), str) and isinstance(entry.get("config"), dict):
                self._classes.append((entry["class_name"], entry["config"]))

    @property
    def is_changed(self) -> bool:
        return bool(self._model != json.loads(self._stored))

    def serialize(self) -> bytes:
        return json.dumps(self._model).encode()

    def classes_of(self, name: str) -> list[str]:
        """Returns the class of the layer with this name, if all layers of the name have one."""
        kinds = {kind for kind, own in self._classes if own.get("name") == name}
        return list(kinds) if len(kinds) == 1 else []

    def layers_of_class(self, classes: Collection[str]) -> list[str]:
        """Returns the names of the layers that have one of these classes."""
        return [str(own.get("name")) for kind, own in self._classes if kind in classes]

    @cached_property
    def positions(self) -> dict[str, int]:
        """The place of each layer in a functional or sequential model, if its name is its own."""
        names = list(_listed_layers(self._model))
        uses = Counter(names)
        return {name: position for position, name in enumerate(names) if uses[name] == 1}

    def is_embedding(self, name: str) -> bool:
        return any(entry.keys() >= set(_SIZES[0]) for entry in self._by_name.get(name, ()))

    def may_have_width(self, name: str, width: int) -> bool:
        """Tells whether an embedding layer has this width, or the config does not say."""
        return all(entry.get("output_dim", width) == width for entry in self._by_name.get(name, ()))

    def optimizers(self) -> list[tuple[str, Json]]:
        """Returns the class and the settings of each optimizer that keeps state of its own."""
        return [
            (kind, settings)
            for kind, settings in self._classes
            if "learning_rate" in settings and "inner_optimizer" not in settings
        ]

    def resize(self, name: str, old: Sequence[int], new: Sequence[int]) -> bool:
        """Gives the named layer the sizes of its new matrix. Returns whether it was found."""
        found = [
            (entry, fields)
            for entry in self._by_name.get(name, ())
            for fields in _SIZES
            if len(old) == len(fields)
            and all(
                entry.get(field) == before if field else before == after
                for field, before, after in zip(fields, old, new, strict=True)
            )
        ]
        if len(found) == 1:
            entry, fields = found[0]
            entry.update({field: size for field, size in zip(fields, new, strict=True) if field})
        return len(found) == 1

    def lookups(self) -> list[LookupLayer]:
        return [
            LookupLayer(settings, is_integer=kind == "IntegerLookup")
            for kind, settings in self._classes
            if kind in _LOOKUPS
        ]

    def listed_vocabularies(self) -> dict[str, Extent]:
        """Returns the vocabularies in the config as assets, to be checked and replaced as such."""
        found = {}
        for lookup in self.lookups():
            if name := lookup.listed_asset:
                found[name] = Extent.in_memory(name, as_asset(lookup.tokens()))
        return found

    def embeddings_fed_by(self, name: str) -> set[str]:
        """Returns the layers that take a layer's output, if those are all embedding layers.

        The result is empty otherwise, and for a subclassed model, whose config shows no calls.
        """
        fed = self._callers.get(name, set())
        return fed if all(map(self.is_embedding, fed)) else set()

    def encodings_fed_by(self, name: str) -> list[str]:
        """Returns the layers that make a vector with a place for each of a layer's ids."""
        reached = [name]
        for source in reached:
            callers = self._callers.get(source, set()) - set(reached)
            reached += sorted(each for each in callers if each and not self.is_embedding(each))
        return [each for each in reached if self.classes_of(each) == ["CategoryEncoding"]]

    def own_fields_with(self, tokens: Callable[[], Iterator[str]]) -> list[str]:
        """Returns the fields that list just these tokens, outside any lookup layer.

        A subclassed model or layer may keep a vocabulary there, for a lookup that it makes itself.
        """
        return [
            field
            for kind, settings in self._classes
            for field, value in (() if kind in _LOOKUPS else settings.items())
            if isinstance(value, list) and value
            if all(str(a) == b for a, b in itertools.zip_longest(value, tokens(), fillvalue=()))
        ]

    @cached_property
    def _callers(self) -> dict[object, set[str]]:
        """The layers that take the output of each layer. "" stands for a model's own output."""
        callers: dict[object, set[str]] = {}
        for kind, model in self._classes:
            layers, previous = model.get("layers"), None
            for layer in layers if isinstance(layers, list) else ():
                name = str(layer["config"].get("name"))
                inputs = [previous] if kind == "Sequential" else _leaves(layer.get("inbound_nodes"))
                for source in inputs:
                    callers.setdefault(source, set()).add(name)
                previous = name
            for source in _leaves(model.get("output_layers")):
                callers.setdefault(source, set()).add("")
        return callers


def _listed_layers(model: Json) -> Iterator[str]:
    """Yields the names of a model's layers, each followed by those of the layers inside it."""
    if model.get("class_name") in ("Functional", "Sequential"):
        for layer in model["config"]["layers"]:
            yield str(layer["config"].get("name"))
            yield from _listed_layers(layer)


def _leaves(value: object) -> list[object]:
    """Returns the plain values in nested JSON. Keras 2 and 3 nest a layer's inputs differently."""
    if isinstance(value, dict):
        value = list(value.values())
    return (
        [leaf for each in value for leaf in _leaves(each)] if isinstance(value, list) else [value]
    )


@dataclass(frozen=True)
class LookupLayer:
    """A lookup layer. One that was given a list has it in its settings, and others in an asset."""

    settings: Json
    is_integer: bool = False

    @classmethod
    def unlisted(cls, name: str) -> LookupLayer:
        """Stands for a layer that has an asset, and that a subclassed model's config leaves out."""
        return cls({"name": name, "mask_token": None, "num_oov_indices": 0})

    @property
    def name(self) -> str:
        return str(self.settings.get("name"))

    @property
    def gives_ids(self) -> bool:
        """False for a layer that gives counts or one-hot vectors, which no table looks up."""
        return bool(self.settings.get("output_mode", "int") == "int")

    @property
    def _listed(self) -> list[str] | None:
        stored = self.settings.get("vocabulary")
        if isinstance(stored, dict):
            stored = stored["config"]["value"]  # A tuple or an array.
        return [str(token) for token in stored] if isinstance(stored, list) else None

    @property
    def _reserved(self) -> list[str]:
        """The mask and the tokens for unknown words, which have the first ids."""
        # A TextVectorization has no such settings, and always reserves these two.
        mask, unknown = self.settings.get("mask_token", ""), self.settings.get("oov_token", "[UNK]")
        unknowns: list[str] = [str(unknown)] * self.settings.get("num_oov_indices", 1)
        return unknowns if mask is None else [str(mask), *unknowns]

    @property
    def listed_asset(self) -> str | None:
        """The name by which `--asset` knows a vocabulary of ids that lies in the settings."""
        return f"config/{self.name}" if self.gives_ids and self._listed is not None else None

    def tokens(self, asset: bytes | None = None) -> list[str]:
        """Returns the token of each id, from an asset or else from the settings."""
        found, reserved = self._listed or [], self._reserved
        if asset is not None:
            found = asset.decode("utf-8-sig", "surrogateescape").rstrip("\r\n").splitlines()
        return found if found[: len(reserved)] == reserved else [*reserved, *found]

    def successor(self, tokens: list[str], old: list[str], new: Iterable[str]) -> list[str] | None:
        """Returns the tokens with `new` in place of `old`, or None if that cannot be done."""
        first = tokens[: -len(old)]
        if [*first, *old] != tokens or not set(first) <= set(self._reserved or _USUAL_RESERVED):
            return None
        result = [*first, *new]
        return result if old and self.can_hold(result) else None

    def can_hold(self, tokens: list[str]) -> bool:
        reserved, own = self._reserved, tokens[len(self._reserved) :]
        if tokens[: len(reserved)] != reserved or not set(reserved).isdisjoint(own):
            return False
        if self.is_integer:
            return all(map(_INTEGER.fullmatch, own))
        # Keras splits an asset at any kind of line break.
        return self._listed is not None or "\n".join(tokens).splitlines() == tokens

    def replace(self, tokens: Sequence[str]) -> None:
        """Sets the token of each id in the settings, as far as they hold it or its size."""
        if self.settings.get("vocabulary_size") is not None:
            self.settings["vocabulary_size"] = len(tokens)
        if self.settings.get("max_tokens") is not None:
            self.settings["max_tokens"] = max(self.settings["max_tokens"], len(tokens))
        if self._listed is not None:
            own = tokens[len(self._reserved) :]
            self.settings["vocabulary"] = list(map(int, own)) if self.is_integer else list(own)


def as_asset(tokens: Iterable[str]) -> bytes:
    """Returns a vocabulary as Keras stores it in a file."""
    return "\n".join(tokens).encode(errors="surrogateescape")

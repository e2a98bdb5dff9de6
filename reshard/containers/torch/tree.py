"""Gives a key to each tensor that was saved, by joining the names on the way to it with dots."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from reshard import limits
from reshard.containers.parsing import text
from reshard.containers.torch.archive import unwrapped
from reshard.containers.torch.pickled import Call
from reshard.errors import RefusedError

_LONE_KEY = "tensor"
"""The key of a tensor that was saved by itself."""
_MODULE_LEVELS = ("_parameters", "_buffers", "_modules")
"""A module's state dict has no level for these."""
_CONTAINERS = (dict, list, tuple, Call)


@dataclass(frozen=True)
class Place:
    record: Call
    container: Any
    index: Any


class PickledTree:
    """What a pickle holds, with the place of each tensor, so that a writer can change it."""

    def __init__(self, root: object, path: str) -> None:
        self.holder: list[Any] = [root]
        self.places: dict[str, Place] = {}
        self.dicts: dict[str, dict[Any, Any] | None] = {}
        """By the prefix of the keys in them. None for an object, which can take no new key."""
        self.fields: dict[str, dict[Any, Any]] = {}
        """The attributes of each module, by the same prefix."""
        self._path = path
        self._seen: set[int] = set()
        self._visit(self.holder, 0, ())

    def _visit(self, container: Any, index: Any, path: tuple[str, ...]) -> None:
        value, key = container[index], ".".join(path)
        if unwrapped(value):
            key = key if path else _LONE_KEY
            if self.places.setdefault(key, Place(value, container, index)).record is not value:
                raise RefusedError(
                    f"Two tensors of {self._path} have the key {key!r} once nested keys are "
                    "joined with dots. Save it with one of them renamed."
                )
        elif id(value) not in self._seen:
            self._seen.add(id(value))
            limits.require(len(path), limits.NESTING, "Nested containers in a state dict")
            for inner, name, label in self._children(value, f"{key}." if path else ""):
                if isinstance(inner[name], _CONTAINERS):
                    self._visit(inner, name, (*path, text(label)))

    def _children(self, value: object, prefix: str) -> Iterator[tuple[Any, Any, str]]:
        """Yields the container, the index and the label of each child."""
        if isinstance(value, dict):
            self.dicts[prefix] = value
        if not isinstance(value, Call):
            yield from _entries(value)
            return
        self.dicts[prefix] = value.items if value.items or "Dict" in value.maker.name else None
        yield from _entries(value.items)
        yield from _entries(value.appended)
        yield from _entries({"arguments": value.arguments, "keywords": value.keywords})
        if value.setter:
            yield from _entries({"state": value.setter.arguments[1:]})
        for part in value.state if isinstance(value.state, tuple) else (value.state,):
            if not isinstance(part, dict | None):
                yield from _entries({"state": value.state})
                return
        for part in value.state if isinstance(value.state, tuple) else (value.state,):
            for fields, name, label in _entries(part):
                if name in _MODULE_LEVELS:
                    self.fields[prefix] = fields
                    yield from _entries(_items(fields[name]))
                else:
                    yield fields, name, label

    def nested(self) -> set[str]:
        """Returns the keys of the tensors that lie in a dict within the saved dict."""
        root = self.dicts.get("")
        return {k for k, place in self.places.items() if root and place.container is not root}

    def lists_named(self, name: str) -> dict[str, list[dict[Any, Any]]]:
        """Returns each list of dicts that has this name, by the prefix of its key."""
        found = {prefix: _items(entries).get(name) for prefix, entries in self.dicts.items()}
        return {
            prefix: list(map(_items, value))
            for prefix, value in found.items()
            if isinstance(value, list)
        }

    def integers(self) -> dict[str, tuple[dict[Any, Any], str]]:
        """Returns the dict and the name of each Python integer, by its key."""
        return {
            prefix + name: (entries or {}, name)
            for prefix, entries in self.dicts.items()
            for name, value in (entries or {}).items()
            if isinstance(name, str) and type(value) is int
        }

    def entries_of_tensors(self) -> dict[str, str]:
        """Returns the entries whose key in their dict is a tensor, each with that tensor's key."""
        keys = {place.record: key for key, place in reversed(self.places.items())}
        return {
            f"{prefix}{position}": keys[name]
            for prefix, entries in self.dicts.items()
            for position, name in enumerate(entries or ())
            if isinstance(name, Call) and name in keys
        }


def _items(value: object) -> dict[Any, Any]:
    found = value.items if isinstance(value, Call) else value
    return found if isinstance(found, dict) else {}


def _entries(container: object) -> Iterator[tuple[Any, Any, str]]:
    """Yields the entries. A key that is no string or integer is labelled with its position."""
    if isinstance(container, dict):
        for position, name in enumerate(container):
            unnamed = str(position) if unwrapped(name) else f"#{position}"
            yield container, name, str(name) if isinstance(name, str | int) else unnamed
    elif isinstance(container, list | tuple):
        for position, item in enumerate(container):
            if isinstance(item, _CONTAINERS):
                yield container, position, str(position)

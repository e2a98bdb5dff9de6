"""The groups and datasets of an HDF5 file, and the paths at which Keras stores variables."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from reshard.model.output import Copy, Rows

VARS = "vars"

Attributes = Mapping[str, tuple[Any, "np.dtype[Any]"]]
"""Each attribute's value, with the type in which it is stored."""


@dataclass(frozen=True)
class Dataset:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    data: Copy | Rows | None
    """None for text, which HDF5 keeps in a heap of its own, and for a dataset with no cells."""
    attributes: Attributes = field(default_factory=dict)
    value: Any = None
    """The cells themselves, where `data` is None."""

    @classmethod
    def of(cls, shape: tuple[int, ...], dtype: str, data: Copy | Rows) -> Dataset:
        if dtype == "bfloat16":
            # HDF5 has no such type, so Keras stores raw bytes and names the type beside them.
            return cls(shape, np.dtype("V2"), data, {"dtype": _text_attribute("bfloat16")})
        return cls(shape, np.dtype(dtype), data)

    @property
    def nbytes(self) -> int:
        return self.data.size if self.data else 0


@dataclass
class Tree:
    groups: dict[str, Attributes] = field(default_factory=dict)
    """The attributes of each group, by its path. The root's path is ""."""
    datasets: dict[str, Dataset] = field(default_factory=dict)

    def attribute(self, group: str, name: str) -> str | None:
        """Returns an attribute of a group, if it is there and is text."""
        return next(iter(self.texts(group, name)), None)

    def texts(self, group: str, name: str) -> list[str]:
        """Returns the text in an attribute of a group, which may be a list."""
        value = self.groups.get(group, {}).get(name, (None,))[0]
        entries = value.ravel() if isinstance(value, np.ndarray) else [value]
        found = (e.decode(errors="replace") if isinstance(e, bytes) else e for e in entries)
        return [entry for entry in found if isinstance(entry, str)]

    def set_attribute(self, group: str, name: str, text: str | None) -> None:
        """Sets an attribute of a group, or removes it if `text` is None."""
        attributes = self.groups[group] = dict(self.groups.get(group, {}))
        if text is None:
            attributes.pop(name, None)
        else:
            attributes[name] = _text_attribute(text)

    def layer_name(self, layer: str) -> str | None:
        """Returns the name that the job gave a layer. Its path comes from an attribute or class."""
        return self.attribute(join(layer, VARS), "name")

    @property
    def is_legacy(self) -> bool:
        """Whether the file has the form of Keras 2, which names variables and numbers none."""
        return any("layer_names" in self.groups.get(path, {}) for path in ("", "model_weights"))


def _text_attribute(text: str) -> tuple[str, np.dtype[Any]]:
    return text, np.dtype(object, metadata={"vlen": str})


def join(*parts: object) -> str:
    return "/".join(str(part) for part in parts if part != "")


def variable_path(layer: str, index: int) -> str:
    return join(layer, VARS, index)


def layer_of(path: str) -> str:
    """Returns the path of the layer that owns the numbered variable at `path`."""
    return path.rpartition("/")[0].removesuffix(VARS).removesuffix("/")

"""What an HDF5 file holds, and how Keras arranges a model's variables in it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from reshard.model.output import Copy, Rows
from reshard.model.target import Matrix
from reshard.model.tensor import Tensor

VARS = "vars"
OFF_SPARSECORE = "_default_device_embedding_layers"
"""Below a `DistributedEmbedding`, the ordinary layers that hold its other tables."""
_VARIABLE = re.compile(r"(?:(.*)/)?vars/(\d{1,9})", re.DOTALL)

Attributes = Mapping[str, tuple[Any, "np.dtype[Any]"]]
"""Each value, with the type in which it is stored."""


@dataclass(frozen=True)
class Dataset:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    data: Copy | Rows | None
    """None for text, which HDF5 keeps in a heap of its own, and for a dataset with no cells."""
    attributes: Attributes = field(default_factory=dict)
    value: Any = None
    """Stands in for `data`."""

    @classmethod
    def of(cls, matrix: Matrix) -> Dataset:
        rows = Rows(matrix, 0, matrix.shape[0])
        if matrix.dtype == "bfloat16":
            # HDF5 has no such type, so Keras stores raw bytes and names the type beside them.
            return cls(matrix.shape, np.dtype("V2"), rows, {"dtype": text_attribute("bfloat16")})
        return cls(matrix.shape, np.dtype(matrix.dtype), rows)

    @property
    def nbytes(self) -> int:
        return self.data.size if self.data else 0


@dataclass
class Tree:
    groups: dict[str, Attributes] = field(default_factory=dict)
    """By path. The root's is ""."""
    datasets: dict[str, Dataset] = field(default_factory=dict)

    def attribute(self, group: str, name: str) -> str | None:
        value = self.groups.get(group, {}).get(name, (None,))[0]
        return value if isinstance(value, str) else None

    def layer_name(self, layer: str) -> str | None:
        """The name that the job gave it. Its path comes from an attribute or a class instead."""
        return self.attribute(join(layer, VARS), "name")


def text_attribute(text: str) -> tuple[str, np.dtype[Any]]:
    return text, np.dtype(object, metadata={"vlen": str})


def join(*parts: object) -> str:
    return "/".join(str(part) for part in parts if part != "")


def variable_path(layer: str, index: int) -> str:
    return join(layer, VARS, index)


def variables_by_layer(tensors: Mapping[str, Tensor]) -> dict[str, list[Tensor]]:
    """The variables that each layer or optimizer owns itself, in the order of its own list."""
    numbered: dict[str, dict[int, Tensor]] = {}
    for path, tensor in tensors.items():
        if match := _VARIABLE.fullmatch(path):
            numbered.setdefault(match[1] or "", {})[int(match[2])] = tensor
    return {layer: [found[n] for n in sorted(found)] for layer, found in numbered.items()}


def is_optimizer(variables: list[Tensor]) -> bool:
    """Every Keras optimizer begins its list with a count of steps."""
    return variables[0].shape == () and variables[0].dtype.startswith("int")

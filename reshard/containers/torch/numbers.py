"""Python's integers in a state dict, such as a job's step, which we pass around as tensors."""

from __future__ import annotations

import numpy as np

from reshard.model.output import Copy, NewTensor
from reshard.model.tensor import Memory, Tensor

_DTYPE = np.dtype("<i8")


def as_tensor(key: str, value: object) -> Tensor | None:
    """Returns a scalar with the value, if that is an integer."""
    if type(value) is not int or value.bit_length() >= 8 * _DTYPE.itemsize:
        return None
    return Tensor.in_memory(key, np.array(value, _DTYPE))


def number_in(tensor: NewTensor) -> int:
    """Returns the value of a scalar that is to replace an integer."""
    assert isinstance(tensor.data, Copy)
    assert isinstance(tensor.data.extent.file, Memory)
    return int(tensor.data.extent.file.bytes.view(_DTYPE)[0])

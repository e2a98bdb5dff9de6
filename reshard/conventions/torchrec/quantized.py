"""Finds the tables in the state dict of TorchRec's quantized modules."""

from __future__ import annotations

from collections.abc import Mapping

from reshard.model.checkpoint import Table
from reshard.model.quantizers import SplitTorchRec, TorchRec
from reshard.model.tensor import Tensor

_SPLIT_SUFFIXES = ("_qscale", "_qbias")


def holds_codes(tensor: Tensor) -> bool:
    return tensor.dtype == "uint8" and len(tensor.shape) == 2


def quantized_table(
    name: str, width: int, codes: Tensor, is_four_bit: bool, tensors: Mapping[str, Tensor]
) -> Table | None:
    """Returns the table, if `codes` and any scales beside it can hold rows of this width.

    Rows of either dtype may have the same size, so only TorchRec's wrapper shows four bits.
    """
    scales = [tensors[key] for end in _SPLIT_SUFFIXES if (key := codes.key + end) in tensors]
    quantizer = (SplitTorchRec if scales else TorchRec)("int4" if is_four_bit else "int8")
    parts = [codes, *scales]
    return Table.quantized(name, width, quantizer, parts) if quantizer.fits(width, parts) else None

"""How TorchRec and Keras turn rows into small integers, to the bit, and how they read them back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from reshard.model.tensor import Array, Tensor
from reshard.units import ceil_div, round_up

BITS = {"int8": 8, "int4": 4}
"""The values of `--dtype` that quantize."""

_SCALE_AND_BIAS_BYTES = 4
_ROW_ALIGNMENT = 16
_VECTOR_LANES = 8
_KERAS_LARGEST_CODE = np.float32(127)
_KERAS_EPSILON = np.float32(1e-7)


class UnfitRow(Exception):
    """The row at `position` has no quantized form."""

    def __init__(self, rows: Array, fits: Array) -> None:
        self.position = int(fits.argmin())
        row = rows[self.position]
        if np.isfinite(row).all():
            reason = f"runs from {row.min():g} to {row.max():g}, which is beyond float16"
        else:
            reason = f"holds {row[~np.isfinite(row)][0]}"
        super().__init__(reason)


class PartFormat(NamedTuple):
    """What one of a quantized table's tensors holds for each row."""

    dtype: str
    width: int
    is_vector: bool = False
    """Whether it is stored with one axis, and not as a column."""

    def shape(self, rows: int) -> tuple[int, ...]:
        return (rows,) if self.is_vector else (rows, self.width)


@dataclass(frozen=True)
class Quantizer(ABC):
    """Stores a table as one or more tensors, its parts. The first has the codes."""

    dtype: str
    """A key of `BITS`."""
    library: ClassVar[str] = "TorchRec"

    def __str__(self) -> str:
        return f"{self.library}'s {self.dtype}"

    def fits(self, width: int, tensors: Sequence[Tensor]) -> bool:
        """Tells whether these tensors can be the parts of a table of this width."""
        rows = tensors[0].shape[0]
        wanted = [(part.shape(rows), part.dtype) for part in self.parts(width)]
        return wanted == [(tensor.shape, tensor.dtype) for tensor in tensors]

    def nbytes(self, shape: tuple[int, int]) -> int:
        """Returns the size of all the parts of a table of this shape."""
        rows, width = shape
        return rows * sum(part.width * np.dtype(part.dtype).itemsize for part in self.parts(width))

    @abstractmethod
    def parts(self, width: int) -> Sequence[PartFormat]:
        """Returns the format of each part, for a table of this width."""

    @abstractmethod
    def encode(self, rows: Array) -> Sequence[Array]:
        """Returns the parts of float32 rows, each as a matrix. Raises UnfitRow."""

    @abstractmethod
    def decode(self, parts: Sequence[Array], width: int) -> Array:
        """Returns the float32 rows that a lookup gives."""


@dataclass(frozen=True)
class SplitTorchRec(Quantizer):
    """TorchRec's codes, with a float16 scale and bias for each row in two more tensors."""

    def parts(self, width: int) -> Sequence[PartFormat]:
        codes = PartFormat("uint8", ceil_div(width * BITS[self.dtype], 8))
        return codes, PartFormat("float16", 1), PartFormat("float16", 1)

    def encode(self, rows: Array) -> Sequence[Array]:
        largest_code = np.float32(2 ** BITS[self.dtype] - 1)
        low, high = _extremes(rows)
        _sign_zeros_as_fbgemm(rows, low)
        with np.errstate(all="ignore"):
            bias = low.astype(np.float16)
            low = bias.astype(np.float32)
            scale = ((high - low) / largest_code).astype(np.float16)
        if not (fits := np.isfinite(scale)).all():
            raise UnfitRow(rows, fits)
        scale[scale == 0] = 1
        steps = rows - low
        steps *= 1 / scale.astype(np.float32)
        codes = np.rint(steps, out=steps).clip(0, largest_code, out=steps).astype(np.uint8)
        if self.dtype == "int4":
            pairs = codes.view("<u2")
            codes = (pairs | pairs >> 4).astype(np.uint8)
        return codes, scale, bias

    def decode(self, parts: Sequence[Array], width: int) -> Array:
        codes, scale, bias = parts
        if self.dtype == "int4":
            pairs = codes.astype("<u2")
            codes = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
        rows = codes[:, :width].astype(np.float32)
        with np.errstate(all="ignore"):
            rows *= scale.astype(np.float32)
            rows += bias.astype(np.float32)
        return rows


@dataclass(frozen=True)
class TorchRec(Quantizer):
    """TorchRec's usual rows: the scale, the bias, the codes, and zeros up to the alignment.

    FBGEMM's operator puts the scale and bias last. TorchRec would load that and misread it.
    """

    def parts(self, width: int) -> Sequence[PartFormat]:
        used = _SCALE_AND_BIAS_BYTES + SplitTorchRec(self.dtype).parts(width)[0].width
        return [PartFormat("uint8", round_up(used, _ROW_ALIGNMENT))]

    def encode(self, rows: Array) -> Sequence[Array]:
        codes, scale, bias = SplitTorchRec(self.dtype).encode(rows)
        stored = np.zeros((len(rows), self.parts(rows.shape[1])[0].width), np.uint8)
        halves = stored.view(np.float16)
        halves[:, :1], halves[:, 1:2] = scale, bias
        stored[:, _SCALE_AND_BIAS_BYTES : _SCALE_AND_BIAS_BYTES + codes.shape[1]] = codes
        return [stored]

    def decode(self, parts: Sequence[Array], width: int) -> Array:
        (stored,) = parts
        halves, codes = stored.view(np.float16), stored[:, _SCALE_AND_BIAS_BYTES:]
        return SplitTorchRec(self.dtype).decode([codes, halves[:, :1], halves[:, 1:2]], width)


@dataclass(frozen=True)
class Keras(Quantizer):
    """Keras's signed codes, with a float32 divisor for each row in a second tensor."""

    library = "Keras"

    def parts(self, width: int) -> Sequence[PartFormat]:
        return PartFormat("int8", width), PartFormat("float32", 1, is_vector=True)

    def encode(self, rows: Array) -> Sequence[Array]:
        low, high = _extremes(rows)
        largest = np.maximum(-low, high)
        if not (fits := np.isfinite(largest)).all():
            raise UnfitRow(rows, fits)
        scale = _KERAS_LARGEST_CODE / (largest + _KERAS_EPSILON)
        steps = rows * scale
        return np.rint(steps, out=steps).astype(np.int8), scale

    def decode(self, parts: Sequence[Array], width: int) -> Array:
        codes, scale = parts
        with np.errstate(all="ignore"):
            return np.asarray(codes.astype(np.float32) / scale)


def _extremes(rows: Array) -> tuple[Array, Array]:
    """Returns the least and the greatest value of each row, each as a column. NaN is both."""
    # NumPy reduces many short rows several times as slowly as it transposes them.
    columns = np.ascontiguousarray(rows.T)
    return columns.min(axis=0)[:, None], columns.max(axis=0)[:, None]


def _sign_zeros_as_fbgemm(rows: Array, low: Array) -> None:
    """Gives a least value of zero the sign that FBGEMM finds, where a row has both 0 and -0.

    On x86 it keeps the last least value of each vector lane, and then the first of those.
    """
    if len(places := np.flatnonzero(low == 0)):
        columns = np.arange(rows.shape[1])
        in_vectors = len(columns) - len(columns) % _VECTOR_LANES
        by_lane = columns[:in_vectors].reshape(-1, _VECTOR_LANES)[::-1].T.reshape(-1)
        ordered = rows[places].take(np.concatenate([by_lane, columns[in_vectors:]]), axis=1)
        low[places, 0] = ordered[np.arange(len(places)), ordered.argmin(axis=1)]


@dataclass(frozen=True)
class Coding:
    """Says that a matrix holds one part of its table's quantized rows."""

    quantizer: Quantizer
    part: int = 0

    def format(self, width: int) -> PartFormat:
        return self.quantizer.parts(width)[self.part]


class RoundingError(NamedTuple):
    """How far some quantized rows are from their values."""

    largest: float = 0.0
    sum_of_squares: float = 0.0

    @classmethod
    def of(cls, quantizer: Quantizer, parts: Sequence[Array], rows: Array) -> RoundingError:
        errors = quantizer.decode(parts, rows.shape[1])
        errors -= rows
        largest = float(max(errors.max(initial=0), -errors.min(initial=0)))
        if not 1e-12 < largest < 1e12:
            # Their squares would leave the range of float32.
            errors = errors.astype(np.float64)
        return cls(largest, float(np.einsum("ij,ij->i", errors, errors).sum(dtype=np.float64)))

    def plus(self, other: RoundingError) -> RoundingError:
        return RoundingError(
            max(self.largest, other.largest), self.sum_of_squares + other.sum_of_squares
        )

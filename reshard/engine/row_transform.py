"""Turns gathered source rows into target rows: width, dtype, padding and new cells."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from reshard.engine.initializers import new_cells
from reshard.engine.losses import Losses
from reshard.errors import RefusedError
from reshard.model.quantizers import Coding, RoundingError, UnfitRow
from reshard.model.tensor import Array, numpy_dtype
from reshard.plan.work import Move


class Overflow(RefusedError):
    """A stored value does not fit the dtype, however often it is tried."""


def transform(
    move: Move,
    stored: NDArray[np.uint8],
    ids: NDArray[np.int64] | None = None,
    unfilled: NDArray[np.bool_] | None = None,
    losses: Losses | None = None,
) -> Array:
    """The target's rows, from the bytes of the source's, which it may change.

    The `unfilled` rows hold junk, and their `ids` tell new rows from padding. Both may be left out
    if every cell comes from the source and none is quantized. It adds what it loses to `losses`.
    """
    contents, (row_count, width) = move.contents, move.shape
    dtype = numpy_dtype(contents.dtype if contents.coding else move.target.dtype)
    if move.keeps_row_format:
        rows = stored.view(dtype)
    else:
        rows = np.empty((len(stored), width if contents.coding else move.target.shape[1]), dtype)
        if contents.source:
            if unfilled is not None:
                stored[unfilled] = 0
            cells = stored.view(numpy_dtype(contents.source.dtype))
            # A single column is broadcast over the row.
            count = _cast(move, cells[:, : move.kept_width], rows[:, : move.kept_width])
            if count and losses:
                losses.not_finite[move.label] += count
    if contents.scale != 1:
        rows *= dtype.type(contents.scale)
    if contents.floor:
        with np.errstate(invalid="ignore"):
            rows[rows == 0] = contents.floor
    if width < rows.shape[1]:
        rows[:, width:] = contents.padding
    if ids is not None and unfilled is not None:
        padding = ids >= row_count
        rows[padding] = contents.padding
        _initialize(move, rows, ids, np.flatnonzero(unfilled & ~padding), first_column=0)
        if move.kept_width < width:
            _initialize(move, rows, ids, np.flatnonzero(~unfilled), move.kept_width)
    if contents.coding:
        assert ids is not None
        return _quantize(move, contents.coding, rows, ids, losses)
    return rows


def _quantize(
    move: Move, coding: Coding, rows: Array, ids: NDArray[np.int64], losses: Losses | None
) -> Array:
    try:
        parts = coding.quantizer.encode(rows)
    except UnfitRow as unfit:
        numbering = " of the result" if move.lookups else ""
        raise Overflow(
            f"Cannot quantize {move.label}: row {ids[unfit.position]}{numbering} "
            f"{unfit}. Export a checkpoint from before that row went astray, or leave --dtype out.",
            code="row-not-quantizable",
        ) from None
    if losses and coding.part == 0:
        losses.add_rounding(move.table, RoundingError.of(coding.quantizer, parts, rows))
    return parts[coding.part]


def _initialize(
    move: Move, rows: Array, ids: NDArray[np.int64], places: NDArray[np.intp], first_column: int
) -> None:
    if len(places):
        values = new_cells(move.contents.new_rows, ids[places], move.shape[1], first_column)
        cast = values if values.dtype == rows.dtype else np.empty(values.shape, rows.dtype)
        if cast is not values:
            _cast(move, values, cast)
        rows[places, first_column : move.shape[1]] = cast


def _cast(move: Move, values: Array, into: Array) -> int:
    """Gives the number of cells that are not finite, if it is a cast to fewer bits."""
    with np.errstate(all="ignore"):
        np.copyto(into, values, casting="unsafe")
        if values.dtype == into.dtype or into.itemsize > values.itemsize:
            return 0
        finite = np.isfinite(into)
        if finite.all():
            return 0
        overflowed = np.isfinite(values) & ~finite[:, : values.shape[1]]
    if overflowed.any():
        raise Overflow(
            f"Cannot cast {move.label} to {into.dtype}: {values[overflowed][0]} "
            "would overflow. Choose a --dtype with more range."
        )
    return finite.size - int(np.count_nonzero(finite))

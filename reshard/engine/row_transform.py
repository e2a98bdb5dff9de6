"""Turns gathered source rows into target rows: width, dtype, padding and new rows."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from reshard.engine.initializers import fresh_rows
from reshard.errors import RefusedError
from reshard.model.tensor import Array, numpy_dtype
from reshard.plan.work import Move

_FRESH_CELLS = 1 << 13


class Overflow(RefusedError):
    """A stored value does not fit the dtype, however often it is tried."""


class Finisher:
    def __init__(self, move: Move) -> None:
        self._move, source = move, move.contents.source
        self._dtype = numpy_dtype(move.target.dtype)
        self._width, self._stored_width = move.shape[1], move.target.shape[1]
        self._source_dtype = numpy_dtype(source.dtype) if source else self._dtype
        self._casts = self._source_dtype != self._dtype
        self._in_place = bool(source and not self._casts and source.shape[1] == self._stored_width)

    @property
    def bytes_per_row(self) -> int:
        """The memory that it needs."""
        masks = 3 * self._width * bool(self._casts or self._move.contents.floor)
        return masks + (0 if self._in_place else self._move.target.row_bytes)

    def finish(
        self,
        block: Array | None,
        ids: NDArray[np.int64] | None,
        unfilled: NDArray[np.bool_] | None,
        count: int,
    ) -> Array:
        """`block` may be changed. Its `unfilled` rows hold garbage, and `ids` tells new rows from
        padding among them. Both are None if there are no such rows."""
        contents, width = self._move.contents, self._width
        cells = None if block is None else block.view(self._source_dtype)
        if cells is not None and self._in_place:
            rows = cells
        else:
            rows = np.empty((count, self._stored_width), self._dtype)
            if cells is not None:
                if unfilled is not None and self._casts:
                    cells[unfilled] = 0
                self._cast(cells[:, :width], rows[:, :width])
        if contents.floor:
            with np.errstate(invalid="ignore"):
                rows[rows == 0] = contents.floor
        if width < self._stored_width:
            rows[:, width:] = contents.padding
        if ids is not None and unfilled is not None:
            padding = ids >= self._move.shape[0]
            rows[padding] = contents.padding
            self._fill(rows, ids, np.flatnonzero(unfilled & ~padding))
        return rows

    def _fill(self, rows: Array, ids: NDArray[np.int64], places: NDArray[np.intp]) -> None:
        step = max(1, _FRESH_CELLS // max(1, self._width))
        for start in range(0, len(places), step):
            some = places[start : start + step]
            values = fresh_rows(self._move.contents.new_rows, ids[some], self._width)
            cast = np.empty(values.shape, self._dtype)
            self._cast(values, cast)
            rows[some, : self._width] = cast

    def _cast(self, values: Array, into: Array) -> None:
        with np.errstate(all="ignore"):
            np.copyto(into, values, casting="unsafe")
            if values.dtype == into.dtype or into.itemsize > values.itemsize:
                return
            overflowed = np.isinf(into)
            if overflowed.any() and (overflowed := overflowed & np.isfinite(values)).any():
                raise Overflow(
                    f"Cannot cast {self._move.label} to {into.dtype}: {values[overflowed][0]} "
                    "would overflow. Choose a --dtype with more range."
                )

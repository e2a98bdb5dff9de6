"""The values of new cells. Each depends on its position alone, so any tiling gives the same.

Users rely on a seed to give the same values in every release, so the arithmetic must not change.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from reshard.model.target import Initializer

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_TRUNCATION = 2.0
# Enough cells to spend little time in Python, and few enough to stay in cache.
_BLOCK_CELLS = 1 << 15

Words = NDArray[np.uint64]


def new_cells(
    initializer: Initializer, rows: NDArray[np.int64], width: int, first_column: int = 0
) -> NDArray[np.float32]:
    """Returns the columns from `first_column` on, of these rows of a table that is `width` wide."""
    shape = (len(rows), width - first_column)
    if initializer.kind == "constant":
        return np.broadcast_to(np.float32(initializer.value), shape)
    if initializer.kind == "row":
        return np.broadcast_to(np.array(initializer.row[first_column:], np.float32), shape)
    # Cell number n starts from the state n * gamma + seed.
    by_row = (rows * width).astype(np.uint64) * _GOLDEN_GAMMA + np.uint64(initializer.seed)
    by_column = np.arange(first_column, width, dtype=np.uint64) * _GOLDEN_GAMMA
    cells, step = np.empty(shape, np.float32), max(1, _BLOCK_CELLS // max(1, shape[1]))
    for top in range(0, len(rows), step):
        states = _mix(np.add.outer(by_row[top : top + step], by_column).reshape(-1))
        values = _normal(states)
        if initializer.kind == "truncated_normal":
            _draw_outliers_again(values, states)
        values *= initializer.value
        cells[top : top + step].reshape(-1)[:] = values
    return cells


def _draw_outliers_again(values: NDArray[np.float64], states: Words) -> None:
    places = np.flatnonzero(np.abs(values) > _TRUNCATION)
    states = states[places]
    while len(places):
        states = _mix(states + _GOLDEN_GAMMA)
        values[places] = drawn = _normal(states)
        outside = np.abs(drawn) > _TRUNCATION
        places, states = places[outside], states[outside]


def _mix(states: Words) -> Words:
    """Applies SplitMix64's finalizer in place. NumPy's generators cannot jump to any cell."""
    states ^= states >> np.uint64(30)
    states *= np.uint64(0xBF58476D1CE4E5B9)
    states ^= states >> np.uint64(27)
    states *= np.uint64(0x94D049BB133111EB)
    states ^= states >> np.uint64(31)
    return states


def _normal(states: Words) -> NDArray[np.float64]:
    """Returns normal values, by Box-Muller on the two halves of each word."""
    low, high = states.view("<u4").reshape(-1, 2).T
    radius = np.sqrt(-2 * np.log((high + 0.5) * 2.0**-32))
    return np.asarray(radius * np.cos(low * (2 * np.pi / 2**32)), np.float64)

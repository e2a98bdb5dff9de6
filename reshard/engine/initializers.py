"""The values of new rows. A cell depends on its position alone, so any tiling gives the same."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from reshard.model.target import Initializer

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_TRUNCATION = 2.0


def fresh_rows(
    initializer: Initializer, rows: NDArray[np.int64], width: int
) -> NDArray[np.float32]:
    shape = (len(rows), width)
    if initializer.kind == "constant":
        return np.broadcast_to(np.float32(initializer.value), shape)
    if initializer.kind == "row":
        return np.broadcast_to(np.array(initializer.row, np.float32), shape)
    cells = (rows[:, None] * width + np.arange(width)).astype(np.uint64).reshape(-1)
    state = _mix(cells * np.uint64(_GOLDEN_GAMMA) + np.uint64(initializer.seed))
    values = _normal(state)
    while initializer.kind == "truncated_normal":
        again = np.flatnonzero(np.abs(values) > _TRUNCATION)
        if not len(again):
            break
        state[again] = _mix(state[again] + np.uint64(_GOLDEN_GAMMA))
        values[again] = _normal(state[again])
    return (values * initializer.value).astype(np.float32).reshape(shape)


def _mix(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finalizer. NumPy's generators cannot jump to scattered positions in bulk."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def _normal(state: NDArray[np.uint64]) -> NDArray[np.float64]:
    """Box-Muller, on the two halves of each word."""
    radius = np.sqrt(-2 * np.log(((state >> np.uint64(32)) + 0.5) / 2**32))
    angle = (state & np.uint64(0xFFFFFFFF)) * (2 * np.pi / 2**32)
    return np.asarray(radius * np.cos(angle), np.float64)

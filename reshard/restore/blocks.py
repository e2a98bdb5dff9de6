"""Makes part of one table a block at a time, for a job that copies rows into tensors it has."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from reshard.layout.table import TableLayout
from reshard.model.target import EditedTable, Matrix
from reshard.model.tensor import Array, Tensor, numpy_dtype
from reshard.plan.work import Move
from reshard.restore.filling import Part, ShardFiller, unplaced
from reshard.units import MIB

_BLOCK_BYTES = 32 * MIB
_DISTANT_BLOCK_BYTES = 256 * MIB


def blocks(
    table: EditedTable,
    layout: TableLayout,
    matrix: Matrix,
    cores: range,
    depths: range,
    memory: int,
    into: Array | None = None,
) -> Iterator[tuple[range, Array]]:
    """Yields the table's rows at these depths of these cores, as [core, depth, width].

    A plain table is all on core 0, where a row's depth is its id. Each block overwrites the last.
    Given `into`, the array where all these rows belong, it fills that and yields nothing.
    """
    move = Move.of(table, matrix.slot, unplaced(matrix), layout)
    rows = range(layout.offset + depths.start, layout.offset + depths.stop)
    if into is not None:
        list(
            ShardFiller().fill([move], [Part(cores, rows)], lambda _: into[:, : len(rows)], memory)
        )
        return
    step = max(1, _block_bytes(move, memory) // max(1, len(cores) * matrix.row_bytes))
    parts = [Part(cores, rows[top : top + step]) for top in range(0, len(rows), step)]
    room = np.empty((len(cores), len(rows[:step]), matrix.shape[1]), numpy_dtype(matrix.dtype))
    for part in ShardFiller().fill(
        [move], parts, lambda part: room[:, : len(part.rows)], memory // 2
    ):
        top = part.rows.start - layout.offset
        yield range(top, top + len(part.rows)), room[:, : len(part.rows)]


def check(tensors: Iterable[Tensor], memory: int) -> None:
    """Reads the tensors once more, and raises if a checksum is wrong."""
    ShardFiller().check(tensors, memory)


def _block_bytes(move: Move, memory: int) -> int:
    source = move.contents.source
    # A compressed chunk is decoded from its start for each block, so those should be few.
    if source and source.packed:
        return memory // 2
    return min(memory // 2, _DISTANT_BLOCK_BYTES if source and source.distant else _BLOCK_BYTES)

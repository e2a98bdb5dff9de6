"""Fills shards in memory from compressed chunks, with no scratch file.

The mover reads from many places at once, which a compressed chunk cannot serve. Here each chunk is
decoded once, front to back, and its rows are dealt out to the shards as they go by.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from reshard.engine.reader import Reader
from reshard.engine.row_transform import transform
from reshard.model.tensor import Array, Memory, Tensor, numpy_dtype
from reshard.plan.steps import Scan
from reshard.plan.work import Move
from reshard.units import MIB, ceil_div

_BLOCK_BYTES = MIB
_BLOCK_COPIES = 4


def is_packed(move: Move) -> bool:
    return bool(move.in_order and move.contents.source and move.contents.source.packed)


def decoding_steps(moves: Sequence[Move]) -> list[Scan]:
    """They fill the chunks that each move's target has, which must be whole cores in memory."""
    dealers = [_Dealer(move) for move in moves]
    by_chunk: dict[tuple[Tensor, int], list[tuple[range, _Dealer]]] = {}
    for dealer in dealers:
        for rows in dealer.needed_rows():
            # Chunks that lie side by side are decoded together.
            chunks = dealer.source.chunks_in_rows(rows.start, rows.stop)
            for top, height in {(chunk.start[0], chunk.shape[0]) for chunk in chunks}:
                inside = range(max(top, rows.start), min(top + height, rows.stop))
                by_chunk.setdefault((dealer.source, top), []).append((inside, dealer))
    return [*map(_FillNewRows, dealers), *map(_Decode, by_chunk.values())]


@dataclass(frozen=True, eq=False)
class _Decode(Scan):
    runs: Sequence[tuple[range, _Dealer]]
    """The stored rows that are wanted of one chunk. Each run is of one table on one core."""

    @property
    def nbytes(self) -> int:
        return sum(len(rows) * dealer.source.row_bytes for rows, dealer in self.runs)

    def run(self, reader: Reader, budget: int) -> None:
        for rows, dealer in sorted(self.runs, key=lambda run: run[0].start):
            step = dealer.block_rows(budget)
            for top in rows[::step]:
                dealer.deal(top, reader.rows(dealer.source, top, min(top + step, rows.stop)))


@dataclass(frozen=True, eq=False)
class _FillNewRows(Scan):
    dealer: _Dealer

    @property
    def nbytes(self) -> int:
        move = self.dealer.move
        return move.nbytes - move.kept_rows * move.target.row_bytes

    def run(self, reader: Reader, budget: int) -> None:
        self.dealer.fill_new_rows(self.dealer.block_rows(budget))


class _Dealer:
    """Puts the rows of one move on the target cores that are wanted."""

    def __init__(self, move: Move) -> None:
        assert move.in_order and move.contents.source
        self.move, self._old, self._new = move, move.in_order, move.target_layout
        self.source = move.contents.source
        self._lanes: dict[int, Array] = {}
        """The table's rows on each wanted core, by the first id there."""
        depth = self._new.stack_rows_per_core
        for chunk in move.target.chunks:
            assert isinstance(chunk.extent.file, Memory)
            cells = chunk.extent.file.bytes.view(numpy_dtype(move.target.dtype)).reshape(
                chunk.shape
            )
            for top in range(0, len(cells), depth):
                lane = ((chunk.start[0] + top) // depth - self._new.rotation) % self._new.cores
                self._lanes[lane] = cells[top + self._new.offset :][: self._new.rows_per_core]

    def block_rows(self, budget: int) -> int:
        size = min(_BLOCK_BYTES, budget // _BLOCK_COPIES)
        return max(1, size // max(1, self.source.row_bytes, self.move.target.row_bytes))

    def needed_rows(self) -> Iterator[range]:
        """Two cores share rows only if their first ids are equal modulo this number of classes."""
        classes = math.gcd(self._old.cores, self._new.cores)
        wanted = {lane % classes for lane in self._lanes}
        for lane, _, count, row in self._old.runs(1, 0, 0, self.move.kept_rows):
            if lane % classes in wanted:
                yield range(row, row + count)

    def deal(self, stored_row: int, stored: Array) -> None:
        old, new = self._old, self._new
        core, depth = divmod(stored_row, old.stack_rows_per_core)
        first = (core - old.rotation) % old.cores + (depth - old.offset) * old.cores
        ids = first + old.cores * np.arange(len(stored))
        rows = transform(self.move, stored, ids, np.zeros(len(ids), bool))
        period = math.lcm(old.cores, new.cores)
        for start, row_id in enumerate(ids[: period // old.cores].tolist()):
            if (lane := self._lanes.get(row_id % new.cores)) is not None:
                dealt = rows[start :: period // old.cores]
                lane[row_id // new.cores :: period // new.cores][: len(dealt)] = dealt

    def fill_new_rows(self, step: int) -> None:
        """And the padding after them."""
        cores = self._new.cores
        for lane, cells in self._lanes.items():
            kept = max(0, ceil_div(self.move.kept_rows - lane, cores))
            for top in range(kept, len(cells), step):
                ids = lane + cores * np.arange(top, min(top + step, len(cells)))
                blank = np.zeros((len(ids), self.source.row_bytes), np.uint8)
                cells[top : top + len(ids)] = transform(self.move, blank, ids, ids >= 0)

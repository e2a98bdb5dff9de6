"""Moves rows, a tile at a time.

A tile is one range from each source core, gathered into one range for each target core. It is
gathered in pieces that stay in cache for the checksum and the write.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from reshard.engine.reader import Reader, flat
from reshard.engine.row_transform import transform
from reshard.engine.shuffler import pick
from reshard.engine.writer import Writer
from reshard.layout.table import Run, TableLayout
from reshard.model.tensor import Array
from reshard.plan.steps import Ids
from reshard.plan.sweeps import Batch, Sweep, Tile, piece_rows
from reshard.storage import interruption
from reshard.units import ceil_div


class Mover:
    """Runs one sweep. Its tiles share their buffers and, as a rule, their gather index."""

    def __init__(self, sweep: Sweep, reader: Reader, writer: Writer, budget: int) -> None:
        self._sweep, self._move = sweep, sweep.move
        self._reader, self._writer, self._budget = reader, writer, budget
        self._target_lanes = sweep.move.target_layout.cores // sweep.stride
        self._piece_rows = piece_rows(sweep.move, budget)
        self._buffers: dict[str, NDArray[np.uint8]] = {}
        self._indexes: dict[object, Ids] = {}
        self._replies = iter(sweep.replies)

    def run(self) -> None:
        for tile in self._sweep.tiles(self._budget):
            interruption.check()
            if self._move.lookups:
                self._move_mapped(tile)
            else:
                self._move_in_order(tile)

    def _move_in_order(self, tile: Tile) -> None:
        move, runs = self._move, self._sweep.target_runs(tile)
        stored = self._read(tile)
        only_copies = tile.residue + tile.stride * (tile.stop - 1) < move.kept_rows
        only_copies &= not move.always_needs_ids
        index = self._gather_index(tile, runs, stored) if runs else None
        stored_rows = stored.reshape(len(stored) * stored.shape[1], move.source_row_bytes)
        for lanes, depths in self._pieces(runs):
            if index is None:
                rows = stored[0, depths]
            else:
                places = index[lanes, depths].reshape(-1)
                rows = self._buffer("gathered", len(places))
                # Any mode but "raise" writes straight into `out`.
                stored_rows.take(places, axis=0, out=rows, mode="clip")
            if only_copies:
                rows = self._transform(rows)
            else:
                ids = self._ids(tile, runs[lanes], depths).reshape(-1)
                rows = self._transform(rows, ids, ids >= move.kept_rows)
            self._write(runs[lanes], depths, rows)

    def _move_mapped(self, tile: Tile) -> None:
        if not (runs := self._sweep.target_runs(tile)):
            return
        picks = self._sweep.mapped(tile, runs)
        room = self._buffer("read", picks.count)
        picked, done = pick(self._reader, picks, next(self._replies, None), room), 0
        for lanes, depths in self._pieces(runs):
            count = len(runs[lanes]) * (depths.stop - depths.start)
            piece = slice(done, done + count)
            rows = picked.take(piece, self._buffer("gathered", count))
            if picked.missing[piece].any() or self._move.always_needs_ids:
                ids = self._ids(tile, runs[lanes], depths).reshape(-1)
                rows = self._transform(rows, ids, picked.missing[piece])
            else:
                rows = self._transform(rows)
            self._write(runs[lanes], depths, rows)
            done += count

    def _transform(
        self, stored: Array, ids: Ids | None = None, unfilled: NDArray[np.bool_] | None = None
    ) -> Array:
        return transform(self._move, stored, ids, unfilled, self._writer.losses)

    def _read(self, tile: Tile) -> Array:
        """Reads the tile as [lane, depth, bytes]. The rows that the source lacks are junk."""
        move = self._move
        lanes = move.in_order.cores // tile.stride if move.in_order else 1
        top = tile.start // lanes
        depth = ceil_div(tile.stop, lanes) - top
        stored = self._buffer("read", lanes * depth)
        if move.contents.source and stored.size:
            view, size, wanted = flat(stored), move.source_row_bytes, []
            for run in self._sweep.source_runs(tile):
                offset = (run.lane * depth + run.depth - top) * size
                wanted.append((run.row, view[offset : offset + run.rows * size]))
            self._reader.read_runs(move.contents.source, wanted, self._sweep.checks and move.checks)
        return stored.reshape(lanes, depth, move.source_row_bytes)

    def _gather_index(self, tile: Tile, runs: Sequence[Run], stored: Array) -> Ids | None:
        """Returns where each target row is in `stored`, by [run, depth], or None if in order."""
        source_lanes, source_depth = stored.shape[:2]
        if source_lanes == self._target_lanes == 1:
            return None
        first, lanes = tile.start % source_lanes, tuple(run.lane for run in runs)
        key = (source_depth, first, lanes, runs[0].rows)
        if key not in self._indexes:
            self._indexes.clear()
            index = np.add.outer(lanes, first + np.arange(runs[0].rows) * self._target_lanes)
            if source_lanes > 1:
                source_lane = index % source_lanes
                index //= source_lanes
                source_lane *= source_depth
                index += source_lane
            self._indexes[key] = index
        return self._indexes[key]

    def _pieces(self, runs: Sequence[Run]) -> Iterator[tuple[slice, slice]]:
        """Yields the runs and the depths of each piece: several whole runs, or a part of one."""
        depth = runs[0].rows if runs else 1
        together = max(1, self._piece_rows // depth)
        for lane in range(0, len(runs), together):
            for top in range(0, depth, self._piece_rows):
                yield slice(lane, lane + together), slice(top, min(top + self._piece_rows, depth))

    def _ids(self, tile: Tile, runs: Sequence[Run], depths: slice) -> Ids:
        """Returns the logical id of each of these rows, by [run, depth]."""
        firsts = np.array([tile.residue + tile.stride * (tile.start + run.lane) for run in runs])
        steps = np.arange(depths.start, depths.stop) * self._move.target_layout.cores
        return np.asarray(firsts[:, None] + steps, np.int64)

    def _write(self, runs: Sequence[Run], depths: slice, rows: Array) -> None:
        firsts = [run.row + depths.start for run in runs]
        self._writer.write_runs(self._move.target, firsts, depths.stop - depths.start, flat(rows))

    def _buffer(self, name: str, rows: int) -> NDArray[np.uint8]:
        """Returns room for so many source rows, which is reused under that name."""
        if name not in self._buffers or len(self._buffers[name]) < rows:
            self._buffers.pop(name, None)
            self._buffers[name] = np.empty((rows, self._move.source_row_bytes), np.uint8)
        return self._buffers[name][:rows]


def move_batch(batch: Batch, reader: Reader, writer: Writer) -> None:
    moves = [sweep.move for sweep in batch.sweeps]
    source, target = moves[0].contents.source, moves[0].target
    assert source
    layouts = [move.in_order for move in moves if move.in_order]
    firsts, depth = _band(layouts)
    stored = np.empty((len(firsts), depth, source.row_bytes), np.uint8)
    reader.read_runs(source, zip(firsts, map(flat, stored), strict=True), moves[0].checks)
    target_firsts, target_depth = _band([move.target_layout for move in moves])
    result = np.empty((len(target_firsts), target_depth, target.row_bytes), np.uint8)
    for move, layout in zip(moves, layouts, strict=True):
        # The layout of the table in `stored`, which is a stack of just these tables.
        here = replace(layout, stack_rows_per_core=depth, offset=layout.offset - layouts[0].offset)
        ids = move.target_layout.ids_by_core().reshape(-1)
        places = here.locate(np.minimum(ids, move.kept_rows - 1))
        rows = stored.reshape(-1, source.row_bytes).take(places, axis=0)
        rows = transform(move, rows, ids, ids >= move.kept_rows, writer.losses).view(np.uint8)
        top = move.target_layout.offset - moves[0].target_layout.offset
        bottom = top + move.target_layout.rows_per_core
        result[:, top:bottom] = rows.reshape(len(result), bottom - top, target.row_bytes)
    writer.write_runs(target, target_firsts, target_depth, flat(result))


def _band(neighbours: Sequence[TableLayout]) -> tuple[range, int]:
    """Returns the first row that these tables have on each core, and how many they have on each."""
    first = neighbours[0]
    firsts = range(first.offset, first.stack_shape[0], first.stack_rows_per_core)
    return firsts, sum(layout.rows_per_core for layout in neighbours)

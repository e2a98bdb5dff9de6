"""The row mover. A tile is one range from each source core, gathered into one range for each target
core. It is gathered in pieces that stay in cache for the checksum and the write."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from reshard.engine.reader import Reader, flat
from reshard.engine.row_transform import Finisher
from reshard.engine.writer import Writer
from reshard.errors import DamagedError, RefusedError
from reshard.layout.table import Run, TableLayout
from reshard.model.tensor import Array, Tensor, numpy_dtype
from reshard.plan.work import Move, Sweep
from reshard.units import KIB, MIB, ceil_div, format_size

_PIECE_BYTES = MIB
_RANGE_BYTES = 512 * KIB
_INDEX_BYTES = 8
_POSITION_BYTES = 40
_LOOKUP_BYTES = 100

Ids = NDArray[np.int64]


def work_bytes(move: Move) -> int:
    """What a row needs from the gather on."""
    source = move.contents.source
    gathered = source.row_bytes if source else 0
    return gathered + Finisher(move).bytes_per_row + _POSITION_BYTES


def _piece_rows(move: Move, budget: int) -> int:
    in_cache = _PIECE_BYTES // max(1, move.target.row_bytes)
    return max(1, min(in_cache, budget // 4 // work_bytes(move)))


def tile_rows(move: Move, stride: int, budget: int) -> int:
    """How many rows of one class a tile takes, within `budget` bytes."""
    source = move.contents.source
    source_bytes = source.row_bytes if source else 0
    if move.lookups:
        cost, piece = source_bytes + work_bytes(move) + _LOOKUP_BYTES, 0
    else:
        cost, piece = source_bytes + _INDEX_BYTES, _piece_rows(move, budget) * work_bytes(move)
    lanes = move.lanes(stride)
    # A tile that does not end on a period has up to two more rows on each lane.
    rows = (budget - piece) // cost - 2 * lanes
    if rows < lanes:
        raise RefusedError(
            f"Moving {move.label} needs {format_size(4 * lanes * cost + piece)} per worker, but "
            f"--memory leaves {format_size(budget)}. Raise --memory, or lower --workers."
        )
    if not (move.lookups or (source and source.distant)):
        wanted = max(_PIECE_BYTES, lanes * _RANGE_BYTES)
        rows = min(rows, max(lanes, wanted // max(source_bytes, move.target.row_bytes, 1)))
    period = move.period(stride)
    return rows - rows % period if rows >= period else rows


class Mover:
    """Runs sweeps on one thread, reusing its buffers."""

    def __init__(self, reader: Reader, writer: Writer, budget: int) -> None:
        self._reader, self._writer, self._budget = reader, writer, budget
        self._buffers: dict[str, NDArray[np.uint8]] = {}
        self._indexes: list[Ids] = []
        self._indexes_key: object = None
        self._piece_rows = 1
        self._row_bytes: tuple[int, int] | None = None

    def run(self, sweep: Sweep) -> None:
        move, source = sweep.move, sweep.move.contents.source
        row_bytes = (source.row_bytes if source else 0, move.target.row_bytes)
        if row_bytes != self._row_bytes or move.lookups:
            # Buffers that grew for rows of another shape could add up to more than the budget.
            self.release()
            self._row_bytes = row_bytes
        finisher = Finisher(move)
        step = tile_rows(move, sweep.stride, self._budget)
        self._piece_rows = _piece_rows(move, self._budget)
        for residue in sweep.residues:
            for start in range(sweep.start, sweep.stop, step):
                self._tile(sweep, finisher, residue, start, min(start + step, sweep.stop))

    def release(self) -> None:
        self._buffers.clear()
        self._indexes_key, self._indexes = None, []

    def _tile(self, sweep: Sweep, finisher: Finisher, residue: int, start: int, stop: int) -> None:
        move, stride, layout = sweep.move, sweep.stride, sweep.move.target_layout
        source, source_layout = move.contents.source, move.in_order
        read = None
        if source and source_layout:
            read = self._read(sweep, source, source_layout, residue, start, stop)
        runs = list(layout.runs(stride, residue, start, stop))
        if sweep.cores is not None:
            runs = [run for run in runs if run[3] // layout.stack_rows_per_core in sweep.cores]
        if not runs:
            return
        lanes = layout.cores // stride
        # Scattered reads gain from being many, so a row map's tile is not cut.
        most = stop - start if move.lookups else self._piece_rows
        plain = residue + stride * (stop - 1) < move.kept_rows and not move.lookups
        if read is not None:
            self._keep_indexes(read, runs, lanes, start, most)
        for number, piece in enumerate(_pieces(runs, most)):
            ids = None if plain else residue + stride * _positions(piece, lanes)
            block, fresh = None, None if ids is None else ids >= move.kept_rows
            if read is not None:
                block = self._gather(read, number, piece, lanes, start)
            elif source and ids is not None and fresh is not None:
                block = self._look_up(move, source, ids, fresh)
            data = flat(finisher.finish(block, ids, fresh, sum(run[2] for run in piece)))
            self._writer.write_runs(move.target, [(row, n) for _, _, n, row in piece], data)

    def _read(
        self, sweep: Sweep, source: Tensor, layout: TableLayout, residue: int, start: int, stop: int
    ) -> Array:
        """The tile's source rows, as [lane, depth, bytes]."""
        lanes, row_bytes = layout.cores // sweep.stride, source.row_bytes
        top = start // lanes
        depths = ceil_div(stop, lanes) - top
        buffer = self._buffer("read", lanes * depths * row_bytes)
        view, wanted = buffer.data, []
        for lane, depth, count, row in layout.runs(sweep.stride, residue, start, stop):
            offset = (lane * depths + depth - top) * row_bytes
            wanted.append((row, view[offset : offset + count * row_bytes]))
        self._reader.read_runs(source, wanted, sweep.checks and sweep.move.checks)
        return buffer.reshape(lanes, depths, row_bytes)

    def _keep_indexes(
        self, read: Array, runs: Sequence[Run], lanes: int, start: int, most: int
    ) -> None:
        """Tiles that start on a period gather alike, so indexes are rarely made again."""
        origin = start - start % len(read)
        key = (read.shape, lanes, most, [(a + d * lanes - origin, n) for a, d, n, _ in runs])
        if key != self._indexes_key:
            self._indexes_key, self._indexes = key, []

    def _gather(
        self, read: Array, number: int, piece: Sequence[Run], lanes: int, start: int
    ) -> Array:
        """The rows of the piece's runs, one run after the other."""
        source_lanes, depths, row_bytes = read.shape
        rows = read.reshape(-1, row_bytes)
        if source_lanes == lanes == 1:
            return rows[piece[0][1] - start :][: piece[0][2]]
        if number == len(self._indexes):
            origin = start - start % source_lanes
            depth, lane = np.divmod(_positions(piece, lanes) - origin, source_lanes)
            self._indexes.append(lane * depths + depth)
        index = self._indexes[number]
        gathered = self._buffer("gathered", len(index) * row_bytes).reshape(-1, row_bytes)
        # Any mode but "raise" writes straight into `out`.
        return np.take(rows, index, axis=0, out=gathered, mode="clip")

    def _look_up(self, move: Move, source: Tensor, ids: Ids, fresh: NDArray[np.bool_]) -> Array:
        """Follows row maps. Marks the rows that they make new in `fresh`."""
        assert move.source_layout
        places, stored_rows = np.flatnonzero(~fresh), move.source_layout.shape[0]
        rows = ids[places]
        for lookup in move.lookups:
            rows = self._reader.take(lookup, rows).astype(np.int64)
            if lookup is move.row_index and ((rows < 0) | (rows >= stored_rows)).any():
                raise DamagedError(
                    f"{lookup.key!r} names rows that {move.label} does not have. Save it again."
                )
            fresh[places[rows < 0]] = True
            places, rows = places[rows >= 0], rows[rows >= 0]
        if len(rows) and rows.max() >= stored_rows:
            raise DamagedError(f"The row map of {move.label} changed while it was in use.")
        found = self._reader.take(source, move.source_layout.locate(rows))
        if len(places) == len(ids):
            return found
        block = np.zeros((len(ids), source.shape[1]), numpy_dtype(source.dtype))
        block[places] = found
        return block

    def _buffer(self, name: str, size: int) -> NDArray[np.uint8]:
        if len(self._buffers.get(name, ())) < size:
            self._buffers.pop(name, None)
            self._buffers[name] = np.empty(size, np.uint8)
        return self._buffers[name][:size]


def _pieces(runs: Sequence[Run], most: int) -> Iterator[list[Run]]:
    """Groups of at most `most` rows. Only a run that is longer than that is cut."""
    piece: list[Run] = []
    filled = 0
    for lane, depth, count, row in runs:
        for done in range(0, count, most):
            size = min(most, count - done)
            if filled + size > most:
                yield piece
                piece, filled = [], 0
            piece.append((lane, depth + done, size, row + done))
            filled += size
    yield piece


def _positions(runs: Sequence[Run], lanes: int) -> Ids:
    """The j of each row of these runs."""
    lane, depth, count, _ = np.array(runs, np.int64).T
    before = np.cumsum(count) - count
    firsts = np.repeat(lane + (depth - before) * lanes, count)
    return np.asarray(firsts + np.arange(len(firsts)) * lanes, np.int64)
